//! Tensors that ranks saved in parts, and the files that hold them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use sconce_plugin::{DType, Error, Part, Result, Tensor, Tensors};
use sconce_tensor_file::{self as tensor_file, Mapping, damaged};
use serde::{Deserialize, Serialize};

/// The key in a shard's metadata that says what each of its tensors is a part of.
const PARTS: &str = "sconce.parts";

#[derive(Clone)]
pub struct Piece {
    pub part: Part,
    pub tensor: Tensor,
    /// Its file and its checksum, which is checked when it is used, so that no rank reads more than it needs.
    origin: Option<(PathBuf, u32)>,
}

impl Piece {
    pub fn new(part: Part, tensor: Tensor) -> Self {
        Self { part, tensor, origin: None }
    }

    fn checked(&self) -> Result<&Tensor> {
        match &self.origin {
            Some((path, crc32)) if crc32fast::hash(&self.tensor.bytes()?) != *crc32 => {
                Err(damaged(path, "a checksum is wrong"))
            }
            _ => Ok(&self.tensor),
        }
    }
}

/// A saved tensor: whole, or in pieces that are not yet joined.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Whole(&'a Tensor),
    Pieces(&'a [Piece]),
}

impl Stored<'_> {
    pub fn shape(self) -> Vec<usize> {
        match self {
            Self::Whole(tensor) => tensor.shape(),
            Self::Pieces(pieces) => pieces[0].part.whole.clone(),
        }
    }

    pub fn dtype(self) -> Result<DType> {
        match self {
            Self::Whole(tensor) => tensor.dtype(),
            Self::Pieces(pieces) => pieces[0].tensor.dtype(),
        }
    }

    pub fn whole(self) -> Result<Tensor> {
        match self {
            Self::Whole(tensor) => Ok(tensor.clone()),
            Self::Pieces(_) => self.part(&Part::new(&self.shape(), None), &self.shape()),
        }
    }

    /// The elements of `part`, as a tensor of `shape`.
    pub fn part(self, part: &Part, shape: &[usize]) -> Result<Tensor> {
        let (dtype, len) = (self.dtype()?, part.elements.len());
        let mut bytes = vec![0u8; len * dtype.size()];
        let copied = match self {
            Self::Whole(tensor) => part.copy_from(&mut bytes, &Part::new(&tensor.shape(), None), tensor)?,
            Self::Pieces(pieces) => {
                let needed = pieces.iter().filter(|piece| !part.overlaps(&piece.part).is_empty());
                needed
                    .map(|piece| part.copy_from(&mut bytes, &piece.part, piece.checked()?))
                    .sum::<Result<_>>()?
            }
        };
        if copied != len {
            return Err(Error::input(format!(
                "the saved parts of a tensor of shape {:?} do not cover it once",
                part.whole
            )));
        }
        Tensor::from_memory(bytes, dtype, shape)
    }
}

/// What proves a shard's length and its list of parts. That list proves the rest.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Seal {
    bytes: u64,
    parts_crc32: u32,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    #[serde(flatten)]
    part: Part,
    dtype: DType,
    crc32: u32,
}

/// The pieces of each tensor, under `weights/<name>` or `<component>/<name>`. No list is empty.
pub type Pieces = BTreeMap<String, Vec<Piece>>;

pub fn shard_name(rank: usize) -> String {
    format!("shard-{rank}.safetensors")
}

/// Writes one rank's pieces.
pub fn write(pieces: &Pieces, path: &Path) -> Result<Seal> {
    let (mut entries, mut tensors) = (BTreeMap::new(), Tensors::new());
    for (name, Piece { part, tensor, .. }) in pieces.iter().map(|(name, pieces)| (name, &pieces[0])) {
        entries.insert(
            name,
            Entry { part: part.clone(), dtype: tensor.dtype()?, crc32: crc32fast::hash(&tensor.bytes()?) },
        );
        tensors.push(name.clone(), tensor.clone());
    }
    let parts = serde_json::to_string(&entries)?;
    let file = File::create(path)
        .map_err(|cause| Error::writing(path, cause).with_help("every rank must see the run folder"))?;
    let parts_crc32 = crc32fast::hash(parts.as_bytes());
    tensor_file::write(&file, path, &tensors, &[(PARTS, parts)])?;
    Ok(Seal { bytes: file.metadata()?.len(), parts_crc32 })
}

/// Adds a shard's pieces, and reads only its header.
pub fn read(pieces: &mut Pieces, path: &Path, seal: Seal) -> Result<Mapping> {
    let bytes = path.metadata().map_err(|cause| Error::reading(path, cause))?.len();
    if bytes != seal.bytes {
        return Err(damaged(path, format!("it has {bytes} bytes, not {}", seal.bytes)));
    }
    let (tensors, metadata, mapping) = tensor_file::map(path, None)?;
    let parts = metadata.get(PARTS).filter(|parts| crc32fast::hash(parts.as_bytes()) == seal.parts_crc32);
    let entries: BTreeMap<String, Entry> =
        serde_json::from_str(parts.ok_or_else(|| damaged(path, "its checksum is wrong"))?)
            .map_err(|why| damaged(path, why))?;
    let tensors: BTreeMap<_, _> = tensors.iter().collect();
    for (name, Entry { part, dtype, crc32 }) in entries {
        part.check().map_err(|why| damaged(path, why))?;
        let fits = |tensor: &&&Tensor| {
            tensor.elements() == part.elements.len() && tensor.dtype().is_ok_and(|found| found == dtype)
        };
        let tensor = (*tensors
            .get(&*name)
            .filter(fits)
            .ok_or_else(|| damaged(path, format!("`{name}` is not as it is listed")))?)
        .clone();
        pieces.entry(name).or_default().push(Piece { part, tensor, origin: Some((path.to_owned(), crc32)) });
    }
    Ok(mapping)
}
