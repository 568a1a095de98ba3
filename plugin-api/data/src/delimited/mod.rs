//! CSV and its relatives, read as a stream.

mod layout;
mod rows;
pub mod stream;

use std::io::{self, BufReader};
use std::path::Path;

use layout::Layout;
use rows::Rows;
use sconce_plugin::options::require;
use sconce_plugin::{Error, Result};

use crate::builder::Builder;
use crate::numbers::NumberFormat;

const SAMPLE_BYTES: u64 = 1 << 18;

pub fn read(path: &Path, builder: &mut Builder<'_>) -> Result<()> {
    let failed = |cause: io::Error| Error::reading(path, cause);
    let mut notes = Vec::new();
    let stream = stream::open(path, builder.dialect.encoding.as_deref(), &mut notes)?;
    let (sample, stream) = stream::peek(stream, SAMPLE_BYTES).map_err(failed)?;
    let layout = layout_of(path, &sample, builder, &mut notes)?;
    builder.set_format(layout.format);
    notes.into_iter().for_each(|note| builder.note(note));

    let mut rows = Rows::new(BufReader::with_capacity(1 << 16, stream), layout.delimiter);
    while rows.advance().map_err(failed)? && rows.line < layout.header_line {}
    let mut names: Vec<_> = rows.cells().map(|name| builder.decode(name).into_owned()).collect();
    // A delimiter at the end of each line makes no column.
    while names.pop_if(|name| name.is_empty()).is_some() {}
    let width = names.len();
    builder.header(names, |_| false)?;

    while rows.advance().map_err(failed)? {
        if rows.len() < width || (rows.len() > width && rows.cells().skip(width).any(|cell| !cell.is_empty()))
        {
            let (path, line, cells) = (path.display(), rows.line, rows.len());
            return Err(Error::input(format!(
                "{path}, line {line}: {cells} cells, but the header names {width} columns"
            ))
            .with_help("look for a stray delimiter or quote, a note below the table, or a file cut short"));
        }
        let row = builder.add_line(rows.line)?;
        builder.put_texts(row, rows.cells())?;
    }
    Ok(())
}

fn layout_of(path: &Path, sample: &[u8], builder: &Builder<'_>, notes: &mut Vec<String>) -> Result<Layout> {
    let dialect = builder.dialect;
    let usable = |delimiter: char| delimiter.is_ascii() && !matches!(delimiter, '"' | '\n' | '\r');
    require(
        dialect.delimiter.is_none_or(usable),
        "delimiter",
        "one ASCII character",
        dialect.delimiter.unwrap_or(','),
    )?;
    require(
        matches!(dialect.decimal, None | Some('.' | ',')),
        "decimal",
        "`.` or `,`",
        dialect.decimal.unwrap_or('.'),
    )?;
    if sample.contains(&0) {
        return Err(Error::reading(path, "it is neither text nor a known binary format")
            .with_help("the formats are CSV and TSV (gzipped too), Parquet, .npy, .npz and safetensors"));
    }

    let cut_short = sample.len() as u64 == SAMPLE_BYTES;
    let last_break = sample.iter().rposition(|&byte| byte == b'\n').filter(|_| cut_short);
    let sample = &sample[..last_break.unwrap_or(sample.len())];
    let delimiter = dialect.delimiter.map(|delimiter| delimiter as u8);
    let mut layout = layout::detect(sample, delimiter, dialect.skip_rows, &builder.plan.expected())
        .ok_or_else(|| Error::input(format!("{} has no header and no rows", path.display())))?;
    if let Some(decimal) = dialect.decimal {
        layout.format = NumberFormat::Known { decimal: decimal as u8, grouped: true };
    }

    if layout.delimiter != b',' {
        notes.push(format!("cells separated by {:?}", char::from(layout.delimiter)));
    }
    if matches!(layout.format, NumberFormat::Known { decimal: b',', .. }) {
        notes.push("decimal commas".to_owned());
    }
    if layout.header_line > 1 {
        notes.push(format!("the header is on line {}, and what is above it is left out", layout.header_line));
    }
    Ok(layout)
}
