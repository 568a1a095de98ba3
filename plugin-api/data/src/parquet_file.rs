//! Parquet, a column at a time.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use parquet::basic::{ConvertedType, LogicalType, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;
use sconce_plugin::{Error, Result};

use crate::builder::{Builder, Cell};
use crate::{Role, limits};

const ROWS_AT_ONCE: usize = 1 << 11;

pub fn read(path: &Path, builder: &mut Builder<'_>) -> Result<()> {
    // The parquet crate panics on some damaged files.
    panic::catch_unwind(AssertUnwindSafe(|| read_columns(path, builder)))
        .unwrap_or_else(|_| Err(Error::reading(path, "the Parquet data is damaged")))
}

fn read_columns(path: &Path, builder: &mut Builder<'_>) -> Result<()> {
    let failed = |cause| Error::reading(path, cause);
    let file =
        SerializedFileReader::new(File::open(path).map_err(|e| Error::reading(path, e))?).map_err(failed)?;
    let schema = file.metadata().file_metadata().schema_descr();
    // pandas stores an index that it was given no name for under this one.
    let name =
        |name: &str| if name == "__index_level_0__" { "Unnamed: 0".to_owned() } else { name.to_owned() };
    builder
        .header(schema.root_schema().get_fields().iter().map(|field| name(field.name())).collect(), |_| {
            false
        })?;
    let unpacked =
        file.metadata().row_groups().iter().map(|group| group.total_byte_size().unsigned_abs() as u128);
    limits::check(builder.source(), "bytes once unpacked", unpacked.sum(), limits::BYTES.into())?;

    let mut leaves = Vec::new();
    for (leaf, descriptor) in schema.columns().iter().enumerate() {
        let column = schema.get_column_root_idx(leaf);
        if builder.role(column) == Role::Skip {
            continue;
        }
        if let Some(what) = unusable(descriptor, builder.role(column)) {
            let name = schema.get_column_root(leaf).name();
            return Err(Error::input(format!("column `{name}` of {} holds {what}", path.display()))
                .with_help("turn it into plain numbers or categories, or list it in `exclude`"));
        }
        leaves.push((leaf, column, descriptor));
    }

    for group in 0..file.num_row_groups() {
        let group = file.get_row_group(group).map_err(failed)?;
        let readers = leaves.iter().map(|(leaf, ..)| group.get_column_reader(*leaf).map_err(failed));
        let mut readers = readers.collect::<Result<Vec<_>>>()?;
        // Rows are added as they are decoded, so a footer that claims more than there are costs no memory.
        let claimed = usize::try_from(group.metadata().num_rows()).unwrap_or(usize::MAX);
        for start in (0..claimed).step_by(ROWS_AT_ONCE) {
            let count = ROWS_AT_ONCE.min(claimed - start);
            let first = builder.add_rows(count)?;
            for (reader, &(_, column, descriptor)) in readers.iter_mut().zip(&leaves) {
                Slab { path, builder, descriptor, column, first, count }.read(reader)?;
            }
        }
    }
    Ok(())
}

fn unusable(descriptor: &ColumnDescriptor, role: Role) -> Option<&'static str> {
    let logical = descriptor.logical_type_ref();
    let is_time =
        matches!(logical, Some(LogicalType::Date | LogicalType::Time { .. } | LogicalType::Timestamp { .. }));
    if descriptor.max_rep_level() > 0 || descriptor.path().parts().len() > 1 {
        Some("lists or structures")
    } else if descriptor.physical_type() == Physical::INT96 || (is_time && role != Role::Text) {
        Some("dates or times")
    } else if descriptor.converted_type() == ConvertedType::DECIMAL && descriptor.type_length() > 16 {
        Some("decimals of over 128 bits")
    } else {
        None
    }
}

/// The text of a date or a timestamp, if the column holds those.
fn iso_time(descriptor: &ColumnDescriptor, ticks: i128) -> Option<String> {
    use parquet::basic::TimeUnit;
    let nanoseconds = match descriptor.logical_type_ref()? {
        LogicalType::Date => 86_400_000_000_000,
        LogicalType::Timestamp(timestamp) => match timestamp.unit {
            TimeUnit::MILLIS => 1_000_000,
            TimeUnit::MICROS => 1000,
            TimeUnit::NANOS => 1,
        },
        _ => return None,
    };
    let (seconds, rest) =
        ((ticks * nanoseconds).div_euclid(1_000_000_000), (ticks * nanoseconds).rem_euclid(1_000_000_000));
    Some(jiff::Timestamp::new(seconds.try_into().ok()?, rest as i32).ok()?.to_string())
}

/// Some rows of one column.
struct Slab<'a, 'b> {
    path: &'a Path,
    builder: &'a mut Builder<'b>,
    descriptor: &'a ColumnDescriptor,
    column: usize,
    first: usize,
    count: usize,
}

impl Slab<'_, '_> {
    fn read(self, reader: &mut ColumnReader) -> Result<()> {
        let converted = self.descriptor.converted_type();
        let scale = (converted == ConvertedType::DECIMAL).then(|| self.descriptor.type_scale());
        let unsigned = matches!(converted, ConvertedType::UINT_32 | ConvertedType::UINT_64);
        let half = matches!(self.descriptor.logical_type_ref(), Some(LogicalType::Float16));
        match reader {
            ColumnReader::BoolColumnReader(reader) => self.put(reader, |&value| Cell::Bool(value)),
            ColumnReader::FloatColumnReader(reader) => self.put(reader, |&value| Cell::Single(value)),
            ColumnReader::DoubleColumnReader(reader) => self.put(reader, |&value| Cell::Double(value)),
            ColumnReader::Int32ColumnReader(reader) => self.put(reader, |&value| {
                scaled(if unsigned { (value as u32).into() } else { value.into() }, scale)
            }),
            ColumnReader::Int64ColumnReader(reader) => self.put(reader, |&value| {
                scaled(if unsigned { (value as u64).into() } else { value.into() }, scale)
            }),
            ColumnReader::ByteArrayColumnReader(reader) => {
                self.put(reader, |value| binary(value.data(), scale))
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                self.put(reader, |value| match value.data() {
                    &[low, high] if half => Cell::Single(half::f16::from_le_bytes([low, high]).into()),
                    bytes => binary(bytes, scale),
                })
            }
            ColumnReader::Int96ColumnReader(reader) => self.put(reader, |_| Cell::Missing),
        }
    }

    fn put<T: DataType>(
        self,
        reader: &mut ColumnReaderImpl<T>,
        cell: impl Fn(&T::T) -> Cell<'_>,
    ) -> Result<()> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        let read = reader.read_records(self.count, Some(&mut levels), None, &mut values);
        if read.map_err(|cause| Error::reading(self.path, cause))?.0 != self.count {
            return Err(Error::reading(self.path, "its footer claims more rows than it holds"));
        }
        let mut values = values.iter();
        (0..self.count).try_for_each(|index| {
            let present = levels.get(index).is_none_or(|&level| level == self.descriptor.max_def_level());
            let value = if present { values.next().map(&cell) } else { None };
            let time =
                if let Some(Cell::Integer(ticks)) = value { iso_time(self.descriptor, ticks) } else { None };
            let value = time.as_ref().map(|time| Cell::Text(time.as_bytes())).or(value);
            self.builder.put(self.first + index, self.column, value.unwrap_or(Cell::Missing))
        })
    }
}

fn scaled(value: i128, scale: Option<i32>) -> Cell<'static> {
    match scale {
        Some(scale @ 1..) => Cell::Double(value as f64 / 10f64.powi(scale)),
        _ => Cell::Integer(value),
    }
}

/// Text, or a decimal in big-endian two's complement.
fn binary(bytes: &[u8], scale: Option<i32>) -> Cell<'_> {
    if scale.is_none() {
        return Cell::Text(bytes.trim_ascii());
    }
    let sign = if bytes.first().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    scaled(bytes.iter().fold(sign, |value, &byte| (value << 8) | i128::from(byte)), scale)
}
