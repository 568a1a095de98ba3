//! A table in memory.

use crate::numbers::NumberFormat;
use crate::{Array, find_column};

/// Strings in one allocation.
#[derive(Clone, Debug, Default)]
pub struct Texts {
    text: String,
    ends: Vec<usize>,
}

impl Texts {
    pub(crate) fn push(&mut self, text: &str) {
        self.text.push_str(text);
        self.ends.push(self.text.len());
    }

    /// The text of a row.
    pub fn get(&self, row: usize) -> &str {
        &self.text[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    /// The text of each row.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.ends.len()).map(|row| self.get(row))
    }
}

/// What a column holds. A `slot` is a position in [`Table::row`], where NaN stands for a missing value.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Values {
    /// It was not read.
    Skipped,
    /// Numbers.
    Numbers { slot: usize },
    /// Positions in `labels`.
    Categories { slot: usize, labels: Vec<String> },
    /// Each cell's text, without the spaces around it.
    Text(Texts),
    /// Several numbers for each row.
    Array(Array),
}

/// A named column.
#[derive(Debug)]
#[non_exhaustive]
pub struct Column {
    /// Its name in the header. One with none is `Unnamed: N`, counted from 0.
    pub name: String,
    /// Its content.
    pub values: Values,
}

/// The rows of a file.
#[derive(Debug, Default)]
pub struct Table {
    pub(crate) source: String,
    pub(crate) columns: Vec<Column>,
    pub(crate) rows: usize,
    pub(crate) width: usize,
    /// Row-major, `width` to a row.
    pub(crate) cells: Vec<f32>,
    /// The line of each row of a text file.
    pub(crate) lines: Vec<u64>,
    pub(crate) format: NumberFormat,
    pub(crate) missing: Vec<String>,
    pub(crate) notes: Vec<String>,
}

impl Table {
    /// Where it came from, for messages.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The columns, in the file's order.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The column that [`find_column`] finds.
    pub fn column(&self, name: &str) -> Option<&Column> {
        let names: Vec<_> = self.columns.iter().map(|column| &column.name).collect();
        find_column(&names, name).map(|index| &self.columns[index])
    }

    /// The numbers and category codes of a row.
    pub fn row(&self, row: usize) -> &[f32] {
        &self.cells[row * self.width..][..self.width]
    }

    /// The number that a text cell spells, by this file's conventions.
    pub fn number(&self, text: &str) -> Option<f64> {
        self.format.parse(text.as_bytes())
    }

    /// Whether a text cell stands for a missing value.
    pub fn is_missing(&self, text: &str) -> bool {
        text.is_empty() || self.missing.iter().any(|marker| marker == text)
    }

    /// The file, line and column of a cell, for messages.
    pub fn place(&self, row: usize, column: &str) -> String {
        match self.lines.get(row) {
            Some(line) => format!("{}, line {line}, column `{column}`", self.source),
            None => format!("{}, row {}, column `{column}`", self.source, row + 1),
        }
    }

    /// What had to be worked out in order to read the file.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// A checksum of all that was read. It does not depend on how a text file was saved.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(bytemuck::cast_slice(&self.cells));
        for column in &self.columns {
            match &column.values {
                Values::Categories { labels, .. } => hasher.update(labels.join("\0").as_bytes()),
                Values::Text(texts) => hasher.update(texts.text.as_bytes()),
                Values::Array(array) => hasher.update(array.bytes()),
                Values::Skipped | Values::Numbers { .. } => {}
            }
        }
        hasher.finalize()
    }
}
