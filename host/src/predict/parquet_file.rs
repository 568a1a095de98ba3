//! Predictions as Parquet.

use std::fs::File;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, FloatType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use sconce_plugin::Result;

use super::Sink;
use super::rows::{Column, Rows};

/// The cells that are held in memory before they are written as a row group.
const GROUP_CELLS: usize = 4 << 20;

pub struct Parquet {
    /// The writer takes it once the columns are known.
    file: Option<File>,
    writer: Option<SerializedFileWriter<File>>,
    held: Vec<Rows>,
    held_cells: usize,
}

impl Parquet {
    pub fn new(file: File) -> Self {
        Self { file: Some(file), writer: None, held: Vec::new(), held_cells: 0 }
    }

    fn write_group(&mut self) -> Result<()> {
        let (Some(writer), false) = (&mut self.writer, self.held.is_empty()) else { return Ok(()) };
        let mut group = writer.next_row_group()?;
        for index in 0.. {
            let Some(mut column) = group.next_column()? else { break };
            for rows in &self.held {
                match &rows.columns[index] {
                    Column::Integers(cells) => column.typed::<Int64Type>().write_batch(cells, None, None),
                    Column::Floats(cells) => column.typed::<FloatType>().write_batch(cells, None, None),
                    Column::Doubles(cells) => column.typed::<DoubleType>().write_batch(cells, None, None),
                    Column::Text(cells) => {
                        let cells: Vec<_> = cells.iter().map(|cell| ByteArray::from(cell.as_str())).collect();
                        column.typed::<ByteArrayType>().write_batch(&cells, None, None)
                    }
                }?;
            }
            column.close()?;
        }
        group.close()?;
        (self.held, self.held_cells) = (Vec::new(), 0);
        Ok(())
    }
}

impl Sink for Parquet {
    fn write(&mut self, rows: Rows) -> Result<()> {
        if let Some(file) = self.file.take() {
            let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
            self.writer =
                Some(SerializedFileWriter::new(file, Arc::new(schema(&rows)?), Arc::new(properties))?);
        }
        self.held_cells += rows.len() * rows.columns.len();
        self.held.push(rows);
        if self.held_cells >= GROUP_CELLS { self.write_group() } else { Ok(()) }
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.write_group()?;
        Ok(self.writer.map(SerializedFileWriter::close).transpose().map(drop)?)
    }
}

fn schema(rows: &Rows) -> parquet::errors::Result<Type> {
    let field = |(name, column): (&String, &Column)| {
        let (physical, logical) = match column {
            Column::Text(_) => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
            Column::Integers(_) => (Physical::INT64, None),
            Column::Floats(_) => (Physical::FLOAT, None),
            Column::Doubles(_) => (Physical::DOUBLE, None),
        };
        let field = Type::primitive_type_builder(name, physical).with_logical_type(logical);
        field.with_repetition(Repetition::REQUIRED).build().map(Arc::new)
    };
    let fields = rows.names.iter().zip(&rows.columns).map(field).collect::<Result<_, _>>()?;
    Type::group_type_builder("predictions").with_fields(fields).build()
}
