//! Works out a text file's delimiter, header and number format from its first rows.

use std::collections::HashSet;

use super::rows::Rows;
use crate::numbers::NumberFormat;

const DELIMITERS: [u8; 4] = [b',', b'\t', b';', b'|'];
const SAMPLED_ROWS: usize = 2000;
/// The most rows of title that are looked past.
const TITLE_ROWS: usize = 50;

pub struct Layout {
    pub delimiter: u8,
    pub header_line: u64,
    pub format: NumberFormat,
}

struct Row {
    line: u64,
    cells: Vec<Vec<u8>>,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

/// `expected` are names that the header should have. With `skip_rows`, it is the first row after those lines.
pub fn detect(
    sample: &[u8],
    delimiter: Option<u8>,
    skip_rows: Option<usize>,
    expected: &[&str],
) -> Option<Layout> {
    // Excel's own hint.
    let hint = sample
        .strip_prefix(b"sep=")
        .and_then(|rest| rest.first().copied().filter(|_| rest.get(1) == Some(&b'\n')));
    let after_line = skip_rows.unwrap_or(usize::from(hint.is_some())) as u64;
    let expected: HashSet<_> = expected.iter().map(|name| name.trim().to_lowercase()).collect();

    let candidate = |delimiter: u8| {
        let mut reader = Rows::new(sample, delimiter);
        let mut rows = Vec::new();
        while rows.len() < SAMPLED_ROWS && reader.advance().unwrap_or(false) {
            if reader.line > after_line {
                rows.push(Row { line: reader.line, cells: reader.cells().map(<[u8]>::to_vec).collect() });
            }
        }
        let candidates = if skip_rows.is_some() { 1 } else { TITLE_ROWS };
        let (header, named) = find_header(&rows, candidates, &expected)?;
        let (width, body) = (rows[header].cells.len(), &rows[header + 1..]);
        let regular = 2 * body.iter().filter(|row| row.cells.len() == width).count() >= body.len();
        let cells = body.iter().flat_map(|row| row.cells.iter().map(Vec::as_slice));
        let format = NumberFormat::detect(cells, delimiter == b';');
        Some((
            (named, regular && width > 1, width),
            Layout { delimiter, header_line: rows[header].line, format },
        ))
    };
    let given = delimiter.or(hint);
    let delimiters = given.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
    // Reversed, so that a tie goes to the commoner delimiter.
    delimiters
        .iter()
        .rev()
        .filter_map(|&delimiter| candidate(delimiter))
        .max_by_key(|(score, _)| *score)
        .map(|(_, layout)| layout)
}

/// The header among the first `candidates` rows, and how many expected names it has.
///
/// A title has few filled cells, even when a spreadsheet pads it to the table's width.
fn find_header(rows: &[Row], candidates: usize, expected: &HashSet<String>) -> Option<(usize, usize)> {
    let mut filled: Vec<_> = rows.iter().map(Row::filled).collect();
    filled.sort_unstable();
    let usual = *filled.get(filled.len() / 2)?;
    let score = |row: &Row| {
        let is_expected = |cell: &&Vec<u8>| expected.contains(&String::from_utf8_lossy(cell).to_lowercase());
        let is_wide = row.filled() >= usual || (row.filled() + 1 == usual && row.cells[0].is_empty());
        (row.cells.iter().filter(is_expected).count().min(expected.len()), is_wide)
    };
    let scored = rows.iter().take(candidates).map(score).enumerate();
    scored.rev().max_by_key(|(_, score)| *score).map(|(index, (named, _))| (index, named))
}
