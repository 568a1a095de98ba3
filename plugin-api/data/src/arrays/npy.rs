//! NumPy's `.npy` format: a magic string, a version, a header that is a Python dictionary, then the elements.

use std::ops::Range;

use super::array::{Array, Bytes, Class, Format};

/// Reads the array that takes up `range` of `bytes`.
pub fn parse(bytes: Bytes, range: Range<usize>) -> Result<Array, String> {
    let file = (*bytes).as_ref().get(range.clone()).ok_or("it is cut short")?;
    let (header_len, rest) =
        match file.strip_prefix(b"\x93NUMPY").ok_or("it is not in NumPy's .npy format")? {
            [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
            [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
            _ => return Err("its .npy version is unknown".to_owned()),
        };
    let (header, data) = rest.split_at_checked(header_len as usize).ok_or("its header is cut short")?;
    let format = format_of(&String::from_utf8_lossy(header))?;
    if format.bytes() != Some(data.len()) {
        let (shape, size, held) = (&format.shape, format.size, data.len());
        return Err(format!(
            "its header claims shape {shape:?} of {size}-byte elements, but it holds {held} bytes"
        ));
    }
    let range = range.end - data.len()..range.end;
    Ok(Array { bytes, range, format })
}

fn format_of(header: &str) -> Result<Format, String> {
    let damaged = || "its header is damaged".to_owned();
    let after = |key: &str| {
        let (_, rest) =
            header.split_once(&format!("'{key}'")).or_else(|| header.split_once(&format!("\"{key}\"")))?;
        Some(rest.trim_start().strip_prefix(':')?.trim_start())
    };
    let descr = after("descr").ok_or_else(damaged)?.strip_prefix(['\'', '"']);
    let descr =
        descr.and_then(|rest| rest.split(['\'', '"']).next()).ok_or("it holds records, not plain values")?;
    let (order, code) =
        descr.split_at_checked(1).filter(|(order, _)| "<>|=".contains(order)).ok_or_else(damaged)?;
    let (letter, count) = code.split_at_checked(1).ok_or_else(damaged)?;
    let (class, size) = match (letter, count.parse::<u16>().map(usize::from)) {
        ("f", Ok(size @ (2 | 4 | 8))) => (Class::Float, size),
        ("i", Ok(size @ (1 | 2 | 4 | 8))) => (Class::Signed, size),
        ("u", Ok(size @ (1 | 2 | 4 | 8))) => (Class::Unsigned, size),
        ("b", Ok(1)) => (Class::Bool, 1),
        ("U", Ok(characters @ 1..)) => (Class::Unicode, 4 * characters),
        ("S", Ok(size @ 1..)) => (Class::Ascii, size),
        ("O", _) => {
            return Err(
                "it holds pickled objects, which are never run; save it with a plain dtype".to_owned()
            );
        }
        _ => return Err(format!("its dtype `{descr}` is neither numbers nor text")),
    };
    let column_major = match after("fortran_order") {
        Some(rest) if rest.starts_with("True") => true,
        Some(rest) if rest.starts_with("False") => false,
        _ => return Err(damaged()),
    };
    let (sides, _) =
        after("shape").and_then(|rest| rest.strip_prefix('(')?.split_once(')')).ok_or_else(damaged)?;
    let sides =
        sides.split(',').map(|side| side.trim().trim_end_matches('L')).filter(|side| !side.is_empty());
    let shape = sides.map(|side| side.parse().map_err(|_| damaged())).collect::<Result<_, _>>()?;
    Ok(Format { class, size, big_endian: order == ">", column_major, shape })
}
