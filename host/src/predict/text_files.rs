//! Predictions as CSV and as JSON Lines.

use std::fs::File;
use std::io::{BufWriter, Write};

use sconce_plugin::Result;

use super::Sink;
use super::rows::{Column, Rows};

pub struct Csv {
    writer: csv::Writer<File>,
    has_header: bool,
}

impl Csv {
    pub fn new(file: File, delimiter: u8) -> Self {
        Self { writer: csv::WriterBuilder::new().delimiter(delimiter).from_writer(file), has_header: false }
    }
}

impl Sink for Csv {
    fn write(&mut self, rows: Rows) -> Result<()> {
        if !std::mem::replace(&mut self.has_header, true) {
            self.writer.write_record(rows.names.iter().cloned().map(inert))?;
        }
        for row in 0..rows.len() {
            let cell = |column: &Column| {
                if let Column::Text(_) = column { inert(column.text(row)) } else { column.text(row) }
            };
            self.writer.write_record(rows.columns.iter().map(cell))?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.writer.flush()?)
    }
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula. A signed number is no formula.
fn inert(text: String) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula && !text.parse().is_ok_and(f64::is_finite) { format!("'{text}") } else { text }
}

pub struct JsonLines(BufWriter<File>);

impl JsonLines {
    pub fn new(file: File) -> Self {
        Self(BufWriter::new(file))
    }
}

impl Sink for JsonLines {
    fn write(&mut self, rows: Rows) -> Result<()> {
        Ok((0..rows.len()).try_for_each(|row| writeln!(self.0, "{}", rows.json(row)))?)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.0.flush()?)
    }
}
