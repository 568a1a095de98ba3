//! Files of arrays as tensors, for data that is not a table.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::{MmapMut, MmapOptions};
use sconce_plugin::{DType, Error, Memory, Result, Tensor, Tensors};

use super::array::{Class, Format};
use super::{Array, open_npy, open_npz};
use crate::builder::Cell;

/// The arrays of a .npy, .npz or safetensors file, or of a folder of .npy files, by name.
///
/// Those that need no conversion are mapped, copy-on-write. Other floats become `float32`, and the rest `int64`.
pub fn tensors(path: &Path) -> Result<Tensors> {
    let name_of = |file: &Path| file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let has_ending = |file: &Path, ending: &str| file.extension().is_some_and(|own| own == ending);
    if path.is_dir() {
        let mut files: Vec<_> = path
            .read_dir()
            .map_err(|cause| Error::reading(path, cause))?
            .flatten()
            .map(|entry| entry.path())
            .collect();
        files.sort();
        files
            .iter()
            .filter(|file| has_ending(file, "npy"))
            .map(|file| Ok((name_of(file), npy(file)?)))
            .collect()
    } else if has_ending(path, "npy") {
        Ok(Tensors::new().with(name_of(path), npy(path)?))
    } else if has_ending(path, "npz") {
        open_npz(path)?.into_iter().map(|(name, array)| Ok((name, convert(&array, path)?))).collect()
    } else {
        Ok(sconce_tensor_file::read(path, None)?.0)
    }
}

struct Mapped(MmapMut, Range<usize>);

impl Memory for Mapped {
    fn bytes(&mut self) -> &mut [u8] {
        self.0.get_mut(self.1.clone()).unwrap_or_default()
    }
}

#[allow(unsafe_code)]
fn npy(path: &Path) -> Result<Tensor> {
    let array = open_npy(path)?;
    let dtype = match array.format {
        Format { class: Class::Float, size: 4, big_endian: false, column_major: false, .. } => DType::F32,
        Format { class: Class::Signed, size: 8, big_endian: false, column_major: false, .. } => DType::I64,
        _ => return convert(&array, path),
    };
    // SAFETY: the mapping is private, and the manual says that a file must not be rewritten while in use.
    let map =
        File::open(path).and_then(|file| unsafe { MmapOptions::new().no_reserve_swap().map_copy(&file) });
    Tensor::from_memory(
        Mapped(map.map_err(|cause| Error::reading(path, cause))?, array.range.clone()),
        dtype,
        array.shape(),
    )
}

fn convert(array: &Array, path: &Path) -> Result<Tensor> {
    let (shape, width, mut text) = (array.shape(), array.width(), String::new());
    if array.is_text() || shape.is_empty() {
        return Err(Error::reading(path, "it holds an array that is text, or a single value"));
    } else if matches!(array.format.class, Class::Float | Class::BrainFloat) {
        let mut values = vec![0.0; shape[0] * width];
        values.chunks_mut(width.max(1)).enumerate().for_each(|(row, values)| array.read_row(row, values));
        return Tensor::from_vec(values, shape);
    }
    let integer = |at: usize| match array.cell(at / width, at % width, &mut text) {
        Cell::Integer(value) => value as i64,
        other => matches!(other, Cell::Bool(true)).into(),
    };
    Tensor::from_vec((0..shape[0] * width).map(integer).collect(), shape)
}
