//! One table, saved in every way that people save them.

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::json;

use crate::lab::Lab;
use crate::tables::{PETS, pets, pets_lab};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// All that comes of a file: trained on, and then predicted.
fn outcome(lab: &Lab, file: &str, options: &str) -> String {
    lab.fit("run", &format!("--overwrite {PETS} trainer.max_epochs=1 data.path={file} {options}")).succeeds();
    lab.run("predict run --to p.csv").succeeds();
    lab.read("p.csv")
}

#[test]
fn every_way_of_saving_text_gives_the_result_of_the_clean_file() {
    let (lab, clean) = (pets_lab(), pets());
    let european = clean.replace(',', ";").replace('.', ",");
    let utf16 = |text: String, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let latin = |text: &str| text.chars().map(|letter| letter as u8).collect::<Vec<_>>();
    let quoted = |line: &str| format!("\"{}\"\n", line.replace(',', "\",\""));
    let forms: [(&str, Vec<u8>); 16] = [
        ("bom.csv", format!("\u{feff}{clean}").into()),
        ("crlf.csv", clean.replace('\n', "\r\n").into()),
        ("cr.csv", clean.replace('\n', "\r").into()),
        (
            "unicode.txt",
            utf16(format!("\u{feff}{}", clean.replace(',', "\t").replace('\n', "\r\n")), u16::to_le_bytes),
        ),
        ("big-endian.csv", utf16(format!("\u{feff}{clean}"), u16::to_be_bytes)),
        ("windows.csv", latin(&clean)),
        ("european.csv", european.clone().into()),
        ("title.csv", format!("Pets, by kind\nExported on Monday,,,,\n\n{clean}").into()),
        ("empty-rows.csv", clean.replace("dog\n", "dog\n\n,,,,\n").into()),
        ("spaces.csv", clean.replace(',', " , ").replace('\n', " \n ").into()),
        ("case.csv", clean.replacen("id,weight,colour,age,kind", "ID,Weight,COLOUR,Age,Kind", 1).into()),
        ("quoted.csv", clean.lines().map(quoted).collect::<String>().into()),
        ("na.csv", clean.replace(",,", ",NA,").trim_end().into()),
        ("tabs.tsv", clean.replace(',', "\t").into()),
        ("tabs.tsv.gz", gzip(clean.replace(',', "\t").as_bytes())),
        ("all.csv.gz", gzip(&latin(&format!("Pets;;;;\n{european}").replace('\n', "\r\n")))),
    ];
    let expected = outcome(&lab, "pets.csv", "");
    for (file, bytes) in forms {
        lab.write(file, bytes);
        assert!(outcome(&lab, file, "") == expected, "{file}");
    }
}

#[test]
fn a_comma_that_could_be_either_mark_is_an_error_that_names_the_option() {
    let lab = Lab::new();
    lab.write("t.tsv", "a\ty\n1,234\tx\n2,500\ty\n");
    let check = "check digits.toml data.path=t.tsv data.target=y data.split=[1.0]";
    lab.run(check).fails(2, &["line 2, column `a`", "decimal"]);
    lab.run(&format!("{check} data.decimal=,")).succeeds().prints(&["decimal commas"]);
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn parquet_and_arrays_give_the_result_of_the_same_numbers_in_text() {
    let lab = pets_lab();
    lab.python("write_tables.py").succeeds();
    let expected = outcome(&lab, "pets.csv", "");
    for file in ["snappy.parquet", "zstd.parquet", "categories.parquet"] {
        assert!(outcome(&lab, file, "") == expected, "{file}");
    }
    let expected = outcome(&lab, "digits.csv", "data.target=label");
    for file in ["images.npz", "packed.npz", "images.safetensors", "folder"] {
        assert!(outcome(&lab, file, "data.target=label") == expected, "{file}");
    }
    assert!(outcome(&lab, "matrix.npy", "data.target=64") == expected);
    let report = lab.run("check digits.toml --json data.path=images.npz").json();
    assert_eq!(report["data"]["columns"], json!(["label: the target", "x: arrays of shape [1, 8, 8]"]));
    lab.run("check digits.toml data.path=pickled.npz").fails(2, &["pickled.npz", "`label`"]);
}

#[test]
fn a_file_past_a_limit_or_short_of_its_header_is_refused_at_once() {
    let lab = Lab::new();
    let npy = "{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000000, 64), }\n";
    let tensors = r#"{"x":{"dtype":"F32","shape":[1000000000,64],"data_offsets":[0,256000000000]}}"#;
    let many_classes: String = (0..100_002).map(|row| format!("1,c{row}\n")).collect();
    let cases: [(&str, Vec<u8>, &str); 6] = [
        (
            "t.npy",
            [b"\x93NUMPY\x01\x00", &(npy.len() as u16).to_le_bytes()[..], npy.as_bytes(), &[0; 64]].concat(),
            "t.npy",
        ),
        (
            "t.safetensors",
            [&(tensors.len() as u64).to_le_bytes(), tensors.as_bytes()].concat(),
            "t.safetensors",
        ),
        ("t.parquet", [b"PAR1\x15", &[0; 20][..], &u32::MAX.to_le_bytes(), b"PAR1"].concat(), "t.parquet"),
        ("wide.csv", format!("label{}\n1\n", ",x".repeat(1 << 20)).into(), "1048576 columns"),
        ("classes.csv", format!("a,label\n{many_classes}").into(), "100000"),
        ("bomb.csv.gz", [gzip(b"a,label\n"), gzip(&[b'\n'; 1 << 24]).repeat(400)].concat(), "bomb.csv.gz"),
    ];
    for (file, bytes, words) in cases {
        lab.write(file, bytes);
        lab.run(&format!("schedule digits.toml data.path={file}")).fails(2, &[words]);
    }
}
