//! An array whose elements stay in the file, and are decoded when they are read.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::builder::Cell;

pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Float,
    BrainFloat,
    Signed,
    Unsigned,
    Bool,
    /// Zero-padded UTF-32.
    Unicode,
    /// Zero-padded bytes.
    Ascii,
}

/// How the elements are stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub class: Class,
    /// The bytes of one element.
    pub size: usize,
    pub big_endian: bool,
    pub column_major: bool,
    pub shape: Vec<usize>,
}

impl Format {
    /// The bytes of all elements, if that can be counted.
    pub fn bytes(&self) -> Option<usize> {
        let span = self.shape.iter().try_fold(self.size, |bytes, &side| bytes.checked_mul(side.max(1)))?;
        Some(if self.shape.contains(&0) { 0 } else { span })
    }
}

/// An array of any rank whose first dimension is the rows.
#[derive(Clone)]
pub struct Array {
    pub(super) bytes: Bytes,
    pub(super) range: Range<usize>,
    pub(super) format: Format,
}

impl Array {
    pub(crate) fn from_rows(values: &[f32], rows: usize) -> Self {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let shape = vec![rows, values.len() / rows];
        let format = Format { class: Class::Float, size: 4, big_endian: false, column_major: false, shape };
        Self { range: 0..bytes.len(), bytes: Arc::new(bytes), format }
    }

    /// Its whole shape.
    pub fn shape(&self) -> &[usize] {
        &self.format.shape
    }

    /// The number of values in one row.
    pub fn width(&self) -> usize {
        self.shape().iter().skip(1).product()
    }

    /// Fills `values`, of [`width`](Self::width), with one row in row-major order.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        if let Format { class: Class::Float, size: 4, big_endian: false, column_major: false, .. } =
            self.format
        {
            let (stored, _) = self.bytes()[row * values.len() * 4..].as_chunks();
            return values
                .iter_mut()
                .zip(stored)
                .for_each(|(value, bytes)| *value = f32::from_le_bytes(*bytes));
        }
        let mut unused = String::new();
        for (index, value) in values.iter_mut().enumerate() {
            *value = match self.cell(row, index, &mut unused) {
                Cell::Single(number) => number,
                Cell::Double(number) => number as f32,
                Cell::Integer(number) => number as f32,
                Cell::Bool(truth) => f32::from(truth),
                Cell::Text(_) | Cell::Missing => f32::NAN,
            };
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &(*self.bytes).as_ref()[self.range.clone()]
    }

    pub(super) fn is_text(&self) -> bool {
        matches!(self.format.class, Class::Unicode | Class::Ascii)
    }

    /// Element `index`, in row-major order, of `row`. Decoded text goes in `text`.
    pub(super) fn cell<'a>(&'a self, row: usize, index: usize, text: &'a mut String) -> Cell<'a> {
        let Format { class, size, big_endian, column_major, ref shape } = self.format;
        let position = if column_major {
            let reverse = |(rest, position), &side: &usize| (rest / side, position * side + rest % side);
            shape[1..].iter().rev().fold((index, 0), reverse).1 * shape[0] + row
        } else {
            row * self.width() + index
        };
        let bytes = &self.bytes()[position * size..][..size];
        let word = |bytes: &[u8]| {
            let push = |word: u64, byte: &u8| (word << 8) | u64::from(*byte);
            if big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
        };
        match (class, size) {
            (Class::Float, 2) => Cell::Single(f16::from_bits(word(bytes) as u16).into()),
            (Class::Float, 4) => Cell::Single(f32::from_bits(word(bytes) as u32)),
            (Class::Float, _) => Cell::Double(f64::from_bits(word(bytes))),
            (Class::BrainFloat, _) => Cell::Single(bf16::from_bits(word(bytes) as u16).into()),
            (Class::Unsigned, _) => Cell::Integer(word(bytes).into()),
            (Class::Signed, _) => {
                Cell::Integer(((word(bytes) << (64 - 8 * size)) as i64 >> (64 - 8 * size)).into())
            }
            (Class::Bool, _) => Cell::Bool(bytes[0] != 0),
            (Class::Ascii, _) => Cell::Text(bytes.split(|&byte| byte == 0).next().unwrap_or_default()),
            (Class::Unicode, _) => {
                let codes = bytes.chunks_exact(4).map(word).take_while(|&code| code != 0);
                *text = codes.map(|code| char::from_u32(code as u32).unwrap_or('\u{fffd}')).collect();
                Cell::Text(text.as_bytes())
            }
        }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.format.fmt(f)
    }
}
