//! Splits text into rows of cells, and knows the line that each starts on.

use std::io::{self, BufRead};

use csv_core::{ReadRecordResult, Reader, ReaderBuilder, Terminator};

use crate::limits;

pub struct Rows<R> {
    input: R,
    parser: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    cells: usize,
    /// The bytes of `text` between one cell and the next.
    gap: usize,
    delimiter: u8,
    /// The line on which the current row starts, from 1.
    pub line: u64,
}

impl<R: BufRead> Rows<R> {
    pub fn new(input: R, delimiter: u8) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter).terminator(Terminator::Any(b'\n')).build();
        Self {
            input,
            parser,
            text: vec![0; 1 << 12],
            ends: vec![0; 1 << 6],
            cells: 0,
            gap: 0,
            delimiter,
            line: 1,
        }
    }

    /// Moves to the next row that has a cell which is not blank.
    pub fn advance(&mut self) -> io::Result<bool> {
        while self.read_row()? {
            if self.cells().any(|cell| !cell.is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn len(&self) -> usize {
        self.cells
    }

    /// The current row's cells, without the spaces around them.
    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        self.ends[..self.cells].iter().scan(0, |start, &end| {
            let cell = &self.text[std::mem::replace(start, end + self.gap)..end];
            let trimmed = cell.trim_ascii();
            // After a space the parser takes a quote for text, as in `1, "two"`.
            Some(match trimmed {
                [b'"', inner @ .., b'"'] if cell[0] != b'"' => inner.trim_ascii(),
                _ => trimmed,
            })
        })
    }

    /// Takes a whole line that has no quote without the parser, which is several times as fast.
    fn read_plain_row(&mut self) -> io::Result<bool> {
        let input = self.input.fill_buf()?;
        let end =
            memchr::memchr2(b'\n', b'"', input).filter(|&end| input[end] == b'\n' && end < limits::COLUMNS);
        let Some(end) = end else { return Ok(false) };
        self.text.resize(self.text.len().max(end), 0);
        self.ends.resize(self.ends.len().max(end + 1), 0);
        self.text[..end].copy_from_slice(&input[..end]);
        let (ends, mut cells) = (&mut self.ends[..=end], 0);
        for (index, block) in input[..end].chunks(64).enumerate() {
            let mut found = positions(block, self.delimiter);
            while found != 0 {
                ends[cells] = 64 * index + found.trailing_zeros() as usize;
                (cells, found) = (cells + 1, found & (found - 1));
            }
        }
        ends[cells] = end;
        (self.cells, self.gap) = (cells + 1, 1);
        self.input.consume(end + 1);
        self.parser.set_line(self.line + 1);
        Ok(true)
    }

    fn read_row(&mut self) -> io::Result<bool> {
        // The parser would pass over empty lines itself, and the row would seem to start on the first.
        while self.input.fill_buf()?.first() == Some(&b'\n') {
            self.input.consume(1);
            self.parser.set_line(self.parser.line() + 1);
        }
        (self.line, self.cells, self.gap) = (self.parser.line(), 0, 0);
        if self.read_plain_row()? {
            return Ok(true);
        }
        let mut len = 0;
        loop {
            let input = self.input.fill_buf()?;
            let at_end = input.is_empty();
            let (result, read, written, ended) =
                self.parser.read_record(input, &mut self.text[len..], &mut self.ends[self.cells..]);
            self.input.consume(read);
            (len, self.cells) = (len + written, self.cells + ended);
            let fault = |what: String| Err(io::Error::other(format!("the row on line {} {what}", self.line)));
            match result {
                ReadRecordResult::Record if at_end && self.text[..len].ends_with(b"\n") => {
                    return fault("opens a quote that is never closed".to_owned());
                }
                ReadRecordResult::Record => return Ok(true),
                ReadRecordResult::End => return Ok(false),
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull if len as u64 >= limits::ROW_BYTES => {
                    return fault(format!(
                        "is over the limit of {} bytes; is a quote left open?",
                        limits::ROW_BYTES
                    ));
                }
                ReadRecordResult::OutputEndsFull if self.cells >= limits::COLUMNS => {
                    return fault(format!("has over {} columns, which is the limit", limits::COLUMNS));
                }
                ReadRecordResult::OutputFull => self.text.resize(2 * self.text.len(), 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.ends.len(), 0),
            }
        }
    }
}

/// One bit for each of up to 64 bytes, set where it is `wanted`. The comparisons vectorise.
#[inline]
fn positions(block: &[u8], wanted: u8) -> u64 {
    /// Moves the lowest bit of each of eight bytes into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut matches = [0; 64];
    matches.iter_mut().zip(block).for_each(|(flag, byte)| *flag = u8::from(*byte == wanted));
    let bytes =
        matches.as_chunks().0.iter().map(|eight| u64::from_le_bytes(*eight).wrapping_mul(GATHER) >> 56);
    bytes.rev().fold(0, |bits, byte| bits << 8 | byte)
}
