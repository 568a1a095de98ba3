//! Properties of each reader: what is written is read back, and what is broken never panics.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use sconce::Config;
use sconce_data::{Dialect, Plan, Role, Table, Values};
use sconce_plugin::Result;
use serde_json::json;

use crate::lab::properties;
use crate::table_formats::gzip;
use crate::tables::{pets, pets_lab};

/// Reads `id` as text, and all else as what it holds.
struct Everything;

impl Plan for Everything {
    fn expected(&self) -> Vec<&str> {
        vec!["id"]
    }

    fn roles(&self, header: &[String]) -> Result<Vec<Role>> {
        Ok(header.iter().map(|name| if name == "id" { Role::Text } else { Role::Infer }).collect())
    }
}

fn read(extension: &str, bytes: &[u8]) -> Result<Table> {
    let file = tempfile::NamedTempFile::with_suffix(format!(".{extension}"))?;
    std::fs::write(&file, bytes)?;
    sconce_data::read(file.path(), &Dialect::default(), &Everything)
}

/// Fails unless the file is read, or is refused as bad input.
fn read_or_refuse(extension: &str, bytes: &[u8]) -> Result<(), TestCaseError> {
    match read(extension, bytes) {
        Ok(table) => {
            prop_assert!((0..table.rows()).flat_map(|row| table.row(row)).all(|cell| !cell.is_infinite()))
        }
        Err(error) => prop_assert!(error.is_input() && error.message().contains(extension), "{error}"),
    }
    Ok(())
}

type Damage = (Vec<(Index, u8)>, Option<Index>);

fn damage() -> impl Strategy<Value = Damage> {
    let byte = prop_oneof![any::<u8>(), select(&b"\",;\n\r\0.-e9()[]{}'= \xff"[..])];
    (prop::collection::vec((any::<Index>(), byte), 1..5), prop::option::weighted(0.2, any::<Index>()))
}

fn damaged(whole: &[u8], (changes, cut): Damage) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    changes.into_iter().for_each(|(at, byte)| bytes[at.index(whole.len())] = byte);
    bytes.truncate(cut.map_or(whole.len(), |cut| cut.index(whole.len())));
    bytes
}

fn npy(shape: &[usize], is_fortran: bool, is_big_endian: bool, values: &[f32]) -> Vec<u8> {
    let shape: String = shape.iter().map(|side| format!("{side}, ")).collect();
    let (order, fortran) = (if is_big_endian { '>' } else { '<' }, if is_fortran { "True" } else { "False" });
    let header = format!("{{'descr': '{order}f4', 'fortran_order': {fortran}, 'shape': ({shape}), }}\n");
    let data =
        values.iter().flat_map(|value| if is_big_endian { value.to_be_bytes() } else { value.to_le_bytes() });
    [
        b"\x93NUMPY\x01\x00",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        &data.collect::<Vec<_>>(),
    ]
    .concat()
}

static BINARY_FILES: LazyLock<Vec<(&str, Vec<u8>)>> = LazyLock::new(|| {
    let lab = pets_lab();
    lab.python("write_tables.py small").succeeds();
    let files = [
        "snappy.parquet",
        "zstd.parquet",
        "categories.parquet",
        "images.npz",
        "packed.npz",
        "images.safetensors",
    ];
    files.map(|file| (file.split_once('.').unwrap().1, std::fs::read(lab.path(file)).unwrap())).into()
});

proptest! {
    #![proptest_config(properties(512))]

    #[test]
    fn a_text_table_is_read_back_exactly(
        rows in prop::collection::vec(("[a-zé]([a-z,;\"\t |\n]{0,6}[a-z])?", prop::option::of(-1e9..1e9f32), any::<i32>()), 1..30),
        delimiter in select(&b",;\t|"[..]),
        terminator in select(&[csv::Terminator::CRLF, csv::Terminator::Any(b'\n')][..]),
        is_gzipped: bool,
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).terminator(terminator).from_writer(Vec::new());
        writer.write_record(["id", "float", "integer"]).unwrap();
        for (id, float, integer) in &rows {
            writer.write_record([id, &float.map(|float| format!("{float:.4e}")).unwrap_or_default(), &integer.to_string()]).unwrap();
        }
        let text = writer.into_inner().unwrap();
        let table = read("csv", &if is_gzipped { gzip(&text) } else { text }).unwrap();
        prop_assert_eq!(table.rows(), rows.len());
        let Values::Text(ids) = &table.columns()[0].values else { panic!("the id is not text") };
        for (row, (id, float, integer)) in rows.iter().enumerate() {
            let float = float.map(|float| format!("{float:.4e}").parse::<f64>().unwrap() as f32);
            let cells = table.row(row);
            prop_assert_eq!((ids.get(row), Some(cells[0]).filter(|cell| !cell.is_nan()), cells[1]), (id.as_str(), float, *integer as f32));
        }
    }

    #[test]
    fn a_number_has_one_value_with_either_decimal_mark(text in "-?[1-9][0-9]{0,20}\\.[0-9]{4,22}(e-?[0-9])?|-?[0-9]{0,5}\\.[0-9]{4,11}") {
        let expected = text.parse::<f64>().unwrap() as f32;
        prop_assert_eq!(read("csv", format!("id,a\nx,{text}\n").as_bytes()).unwrap().row(0)[0], expected);
        prop_assert_eq!(read("csv", format!("id;a\nx;{}\n", text.replace('.', ",")).as_bytes()).unwrap().row(0)[0], expected);
    }

    #[test]
    fn a_short_cell_is_a_number_exactly_if_rust_reads_it_as_one(text in "-?[0-9]{0,4}[0-9./:]{0,2}[0-9]{1,4}") {
        let table = read("csv", b"id,a\nx,1\n").unwrap();
        prop_assert_eq!(table.number(&text), text.parse().ok());
    }

    #[test]
    fn an_array_is_read_back_in_either_order(sides in prop::collection::vec(2..4usize, 2..5), is_fortran: bool, is_big_endian: bool) {
        let count: usize = sides.iter().product();
        // Each element holds its own row-major position.
        let position = |stored: usize| {
            let place = |(rest, position): (usize, usize), side: &usize| (rest / side, position * side + rest % side);
            if is_fortran { sides.iter().fold((stored, 0), place).1 } else { stored }
        };
        let values: Vec<_> = (0..count).map(|stored| position(stored) as f32).collect();
        let table = read("npy", &npy(&sides, is_fortran, is_big_endian, &values)).unwrap();
        let Values::Array(array) = &table.columns()[0].values else { panic!("it is not an array") };
        let mut found = vec![0.0; count];
        found.chunks_mut(array.width()).enumerate().for_each(|(row, values)| array.read_row(row, values));
        prop_assert_eq!(found, (0..count).map(|position| position as f32).collect::<Vec<_>>());
    }

    #[test]
    fn damaged_text_and_npy_files_are_read_or_refused(damage in damage()) {
        let text = &pets().into_bytes()[..400];
        for (extension, whole) in [("csv", text.to_vec()), ("gz", gzip(text)), ("npy", npy(&[2, 3], false, false, &[1.0; 6]))] {
            read_or_refuse(extension, &damaged(&whole, damage.clone()))?;
        }
    }

    #[test]
    #[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
    fn damaged_parquet_npz_and_safetensors_files_are_read_or_refused(damage in damage()) {
        for (extension, whole) in &*BINARY_FILES {
            read_or_refuse(extension, &damaged(whole, damage.clone()))?;
        }
    }

    #[test]
    fn a_damaged_config_is_read_or_refused_with_a_line(damage in damage()) {
        let bytes = damaged(include_bytes!("../../examples/digits.toml").split_at(300).1, damage);
        if let Err(error) = Config::parse(&String::from_utf8_lossy(&bytes)) {
            prop_assert!(error.is_input() && error.message().contains("--> line "), "{}", error);
        }
    }

    #[test]
    fn a_key_that_is_set_reads_back_or_is_refused(keys in prop::collection::vec("[ab01.]{0,6}", 1..8)) {
        let mut config = Config::parse("a = [1, { b = 2 }]").unwrap();
        for (value, key) in keys.iter().enumerate() {
            match config.set(key, value) {
                Ok(config) => prop_assert_eq!(config.get(key), Some(&json!(value))),
                Err(error) => prop_assert!(error.is_input()),
            }
        }
    }
}
