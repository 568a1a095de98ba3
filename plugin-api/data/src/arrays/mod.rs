//! Files of named arrays, read as tables: an array with one value a row is a column like any other.

mod array;
mod npy;
mod tensors;

use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

pub use array::Array;
use array::{Bytes, Class, Format};
use safetensors::{Dtype, SafeTensors};
use sconce_plugin::{Error, Result};
pub use tensors::tensors;

use crate::builder::Builder;
use crate::{Role, limits};

/// A lone array is the input `x`. If the columns asked for are numbers, it is a matrix of columns `0`, `1`...
pub fn read_npy(path: &Path, builder: &mut Builder<'_>) -> Result<()> {
    let array = open_npy(path)?;
    let by_number = builder.plan.expected().iter().any(|name| name.parse::<usize>().is_ok());
    let (&[rows, columns], true) = (array.shape(), by_number) else {
        return fill(builder, vec![("x".to_owned(), array)]).map_err(|error| match error.option_key() {
            Some("target") => error.with_help(
                "a .npy file holds one array: give `path` as a folder with x.npy and y.npy, or `target` as the \
                 number of a column",
            ),
            _ => error,
        });
    };
    limits::check(builder.source(), "columns", columns as u128, limits::COLUMNS as u128)?;
    builder.header((0..columns).map(|column| column.to_string()).collect(), |_| false)?;
    builder.add_rows(rows)?;
    let mut text = String::new();
    (0..rows * columns).try_for_each(|at| {
        builder.put(at / columns, at % columns, array.cell(at / columns, at % columns, &mut text))
    })
}

pub fn read_folder(folder: &Path, builder: &mut Builder<'_>) -> Result<()> {
    let mut arrays = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| Error::reading(folder, cause))?.flatten() {
        if let Some(name) =
            entry.file_name().to_string_lossy().strip_suffix(".npy").filter(|name| !name.starts_with('.'))
        {
            arrays.push((name.to_owned(), open_npy(&entry.path())?));
        }
    }
    if arrays.is_empty() {
        return Err(
            Error::reading(folder, "it is a folder with no .npy file").with_help("name the table's file")
        );
    }
    fill(builder, arrays)
}

/// Stored members are mapped in place, and compressed ones unpacked into memory.
pub fn read_npz(path: &Path, builder: &mut Builder<'_>) -> Result<()> {
    fill(builder, open_npz(path)?)
}

fn open_npz(path: &Path) -> Result<Vec<(String, Array)>> {
    let (file, failed) = (map(path)?, |cause| Error::reading(path, cause));
    let mut archive = zip::ZipArchive::new(Cursor::new((*file).as_ref())).map_err(failed)?;
    limits::check(
        &path.display().to_string(),
        "bytes once unpacked",
        archive.decompressed_size().unwrap_or(0),
        limits::BYTES.into(),
    )?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(failed)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let Some(name) = name.strip_suffix(".npy") else {
            return Err(Error::reading(
                path,
                format!("it is a zip archive, and its `{name}` is not a .npy file"),
            ));
        };
        let (size, damaged) =
            (member.size(), |cause| Error::reading(path, format!("array `{name}`: {cause}")));
        let array =
            match member.data_start().filter(|_| member.compression() == zip::CompressionMethod::Stored) {
                Some(start) => {
                    let range = start as usize..start.saturating_add(size) as usize;
                    if (*file).as_ref().get(range.clone()).map(crc32fast::hash) != Some(member.crc32()) {
                        return Err(damaged("its checksum is wrong".to_owned()));
                    }
                    npy::parse(file.clone(), range)
                }
                None => {
                    let mut bytes = Vec::new();
                    member
                        .by_ref()
                        .take(size.saturating_add(1))
                        .read_to_end(&mut bytes)
                        .map_err(|e| damaged(e.to_string()))?;
                    let range = 0..bytes.len();
                    npy::parse(Arc::new(bytes), range)
                }
            };
        arrays.push((name.to_owned(), array.map_err(damaged)?));
    }
    Ok(arrays)
}

pub fn read_safetensors(path: &Path, builder: &mut Builder<'_>) -> Result<()> {
    let file = map(path)?;
    let (header_len, metadata) =
        SafeTensors::read_metadata((*file).as_ref()).map_err(|e| Error::reading(path, e))?;
    let mut arrays = Vec::new();
    for (name, info) in metadata.tensors() {
        let class = match info.dtype {
            Dtype::F16 | Dtype::F32 | Dtype::F64 => Class::Float,
            Dtype::BF16 => Class::BrainFloat,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Class::Signed,
            Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Class::Unsigned,
            Dtype::BOOL => Class::Bool,
            other => return Err(Error::reading(path, format!("`{name}` has the unsupported type {other}"))),
        };
        let (size, shape) = (info.dtype.bitsize() / 8, info.shape.clone());
        let format = Format { class, size, big_endian: false, column_major: false, shape };
        if format.bytes().is_none() {
            return Err(Error::reading(path, format!("`{name}` has an impossible shape")));
        }
        let start = size_of::<u64>() + header_len;
        let range = start + info.data_offsets.0..start + info.data_offsets.1;
        arrays.push((name, Array { bytes: file.clone(), range, format }));
    }
    fill(builder, arrays)
}

fn open_npy(path: &Path) -> Result<Array> {
    let file = map(path)?;
    let range = 0..(*file).as_ref().len();
    npy::parse(file, range).map_err(|cause| Error::reading(path, cause))
}

#[allow(unsafe_code)]
fn map(path: &Path) -> Result<Bytes> {
    // SAFETY: the map is only read, and the manual says that a file must not be rewritten in place while in use.
    let map = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    Ok(Arc::new(map.map_err(|cause| Error::reading(path, cause))?))
}

fn fill(builder: &mut Builder<'_>, mut arrays: Vec<(String, Array)>) -> Result<()> {
    // Not every format keeps an order, and all must give the same columns.
    arrays.sort_by(|one, other| one.0.cmp(&other.0));
    builder.header(arrays.iter().map(|(name, _)| name.clone()).collect(), |column| {
        arrays[column].1.width() != 1
    })?;

    let (mut first, mut text): (Option<(String, usize)>, _) = (None, String::new());
    for (column, (name, array)) in arrays.into_iter().enumerate() {
        if builder.role(column) == Role::Skip {
            continue;
        }
        let place = format!("`{name}` in {}", builder.source());
        let unusable = |why: String| {
            Err(Error::input(format!("{place} {why}")).with_help("list it in `exclude`, if it is not data"))
        };
        let rows = match (array.shape().first(), &first) {
            _ if array.width() == 0 || (array.width() > 1 && array.is_text()) => {
                return unusable(format!("has shape {:?}, and holds no numbers", array.shape()));
            }
            (None, _) => return unusable("is a single value".to_owned()),
            (Some(rows), Some((other, expected))) if rows != expected => {
                return unusable(format!("has {rows} rows, but `{other}` has {expected}"));
            }
            (Some(&rows), _) => rows,
        };
        limits::check(&place, "values a row", array.width() as u128, limits::COLUMNS as u128)?;
        if first.is_none() {
            builder.add_rows(rows)?;
            first = Some((name, rows));
        }
        if array.width() == 1 {
            (0..rows).try_for_each(|row| builder.put(row, column, array.cell(row, 0, &mut text)))?;
        } else {
            builder.put_array(column, array)?;
        }
    }
    Ok(())
}
