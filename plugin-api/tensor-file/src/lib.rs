//! Safetensors files, written from the tensors' own memory and read by mapping.

// Mapping a file, and sharing the mapping among its tensors.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};
use safetensors::{Dtype, SafeTensors};
use sconce_plugin::{DType, Error, Memory, Result, Tensor, Tensors};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Small enough to be still in the cache when it is written, after its checksum was taken.
const PIECE: usize = 512 << 10;

const DTYPES: [(DType, Dtype); 13] = [
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

/// What proves a file whole.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Digest {
    bytes: u64,
    crc32: u32,
}

/// The error for a file of a checkpoint that is not as it was written.
#[doc(hidden)]
pub fn damaged(path: &Path, why: impl Display) -> Error {
    Error::input(format!("{} is damaged: {why}", path.display()))
        .with_help("use another checkpoint, or a backup of this one")
}

/// Writes contiguous CPU tensors. `path` is for messages.
pub fn write(
    file: impl Write,
    path: &Path,
    tensors: &Tensors,
    metadata: &[(&str, String)],
) -> Result<Digest> {
    let listed = tensors.iter().map(|(name, tensor)| Ok((tensor.dtype()?, name, tensor.shape())));
    let all: Vec<_> = tensors.iter().map(|(_, tensor)| tensor).collect();
    write_each(file, path, listed.collect::<Result<_>>()?, |index| Ok(all[index].clone()), metadata)
}

/// As [`write`], of tensors that are listed by type, name and shape, and that `make` gives one at a time.
#[doc(hidden)]
pub fn write_each(
    file: impl Write,
    path: &Path,
    listed: Vec<(DType, &str, Vec<usize>)>,
    mut make: impl FnMut(usize) -> Result<Tensor>,
    metadata: &[(&str, String)],
) -> Result<Digest> {
    let mut typed: Vec<_> = listed.into_iter().enumerate().collect();
    // The widest first, so that each tensor is aligned when the file is mapped.
    typed.sort_by_key(|(_, (dtype, ..))| std::cmp::Reverse(dtype.size()));

    let metadata = metadata.iter().map(|(key, text)| (*key, text.as_str()));
    let mut header =
        Map::from_iter([("__metadata__".to_owned(), Value::from_iter(metadata.chain([("format", "pt")])))]);
    let mut end = 0;
    for &(_, (dtype, name, ref shape)) in &typed {
        let offsets = [end, end + shape.iter().product::<usize>() * dtype.size()];
        let dtype = DTYPES.iter().find(|(ours, _)| *ours == dtype).map(|(_, theirs)| theirs);
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        if header.insert(name.to_owned(), entry).is_some() {
            return Err(Error::writing(path, format!("two tensors are named `{name}`")));
        }
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let (mut file, mut crc) = (BufWriter::with_capacity(PIECE / 4, file), crc32fast::Hasher::new());
    let mut put = |bytes: &[u8]| {
        let written = bytes.chunks(PIECE).try_for_each(|piece| {
            crc.update(piece);
            file.write_all(piece)
        });
        written.map_err(|cause| Error::writing(path, cause))
    };
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    typed.iter().try_for_each(|(index, _)| put(&make(*index)?.bytes()?))?;
    file.flush().map_err(|cause| Error::writing(path, cause))?;
    Ok(Digest { bytes: (8 + header.len() + end) as u64, crc32: crc.finalize() })
}

/// The tensors of a file, in the order in which they lie in it, and its metadata.
pub fn read(path: &Path, digest: Option<&Digest>) -> Result<(Tensors, HashMap<String, String>)> {
    map(path, digest).map(|(tensors, metadata, _)| (tensors, metadata))
}

/// The memory of a file's tensors.
#[derive(Clone)]
#[doc(hidden)]
pub struct Mapping(Arc<MmapRaw>);

impl Mapping {
    /// Lets go of the pages that have been read. Whatever was written to the tensors is lost with them.
    pub fn release(&self) {
        // SAFETY: the mapping is of a file, so its pages come back as the file has them.
        _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

/// As [`read`], and also gives the mapping.
#[doc(hidden)]
pub fn map(path: &Path, digest: Option<&Digest>) -> Result<(Tensors, HashMap<String, String>, Mapping)> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Error::reading(path, "it is not a plain file"));
    }
    // SAFETY: the mapping is private, and Sconce never changes a file of tensors in place.
    let map =
        File::open(path).and_then(|file| unsafe { MmapOptions::new().no_reserve_swap().map_copy(&file) });
    let map = map.map_err(|cause| Error::reading(path, cause))?;
    match digest {
        Some(Digest { bytes, .. }) if *bytes != map.len() as u64 => {
            return Err(damaged(path, format!("it has {} bytes, not {bytes}", map.len())));
        }
        Some(Digest { crc32, .. }) if *crc32 != checksum(&map) => {
            return Err(damaged(path, "its checksum is wrong"));
        }
        _ => {}
    }
    parse(map, path)
}

/// Of a file that was just mapped, without keeping it all in memory.
fn checksum(map: &MmapMut) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    for piece in map.chunks(16 * PIECE) {
        crc.update(piece);
        // SAFETY: nothing has been written, so the pages come back as they were.
        _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
    crc.finalize()
}

/// As [`read`], of a file that is in memory.
pub fn from_bytes(bytes: &[u8], path: &Path) -> Result<(Tensors, HashMap<String, String>)> {
    let mut map = MmapMut::map_anon(bytes.len())?;
    map.copy_from_slice(bytes);
    parse(map, path).map(|(tensors, metadata, _)| (tensors, metadata))
}

fn parse(map: MmapMut, path: &Path) -> Result<(Tensors, HashMap<String, String>, Mapping)> {
    let (header_len, header) = SafeTensors::read_metadata(&map)
        .map_err(|cause| Error::reading(path, format!("it is not a whole safetensors file ({cause})")))?;

    let (map, start) = (Arc::new(MmapRaw::from(map)), 8 + header_len);
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let mut tensors = Tensors::new();
    for (name, entry) in entries {
        let unknown = || Error::reading(path, format!("`{name}` has the unsupported type {:?}", entry.dtype));
        let (dtype, _) = DTYPES.iter().find(|(_, theirs)| *theirs == entry.dtype).ok_or_else(unknown)?;
        let part =
            Part { map: map.clone(), range: start + entry.data_offsets.0..start + entry.data_offsets.1 };
        let tensor =
            Tensor::from_memory(part, *dtype, &entry.shape).map_err(|error| Error::reading(path, error))?;
        tensors.push(name, tensor);
    }
    Ok((tensors, header.metadata().clone().unwrap_or_default(), Mapping(map)))
}

/// One tensor's share of a mapped file.
struct Part {
    map: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Memory for Part {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `read_metadata` checked that the ranges lie within the file and do not overlap.
        unsafe {
            std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.range.start), self.range.len())
        }
    }
}
