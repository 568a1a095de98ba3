//! Checkpoints, in the format that `docs/checkpoints.md` defines.

mod manifest;
pub mod pieces;
pub mod store;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use manifest::{Manifest, SavedComponent};
use sconce_plugin::{Error, Result, Schema, State, Tensors};
use sconce_tensor_file::{self as tensor_file, Mapping};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::pieces::{Pieces, Seal, Stored};
use self::store::Retention;
use crate::files::Replacement;
use crate::run_folder::{self, CHECKPOINTS};
use crate::training::changes::Stamp;
use crate::training::progress::Progress;
use crate::training::provenance::Provenance;

/// What the names of pieces of weights start with, as those of state do with their component's key.
pub const MODEL: &str = "weights";
const WEIGHTS: &str = "model.safetensors";
const STATE: &str = "state.safetensors";
/// The tensor of `STATE` that holds the running metrics.
const RUNNING: &str = "trainer/running";
/// The key in an exported file's metadata that holds the fitted preprocessing.
const EXPORTED_DATA: &str = "sconce.data";

/// The content of a checkpoint. Its tensors are shared with whatever they were taken from.
#[derive(Clone)]
pub struct Snapshot {
    /// Where it came from, for messages.
    pub source: String,
    pub weights: Tensors,
    /// Each component's name and state, by its key.
    pub states: BTreeMap<String, (String, State)>,
    /// A plain file of weights has none.
    pub record: Option<Record>,
    /// The weights and state that are in parts, and so in neither of the above.
    pub pieces: Pieces,
    /// The checkpoint that it is, from which another rank can read it.
    pub folder: Option<PathBuf>,
    pub mappings: Vec<Mapping>,
}

/// What the host itself keeps.
#[derive(Clone, Deserialize, Serialize)]
pub struct Record {
    pub progress: Progress,
    pub retention: Retention,
    pub config: Map<String, Value>,
    pub schema: Schema,
    pub fingerprint: String,
    pub train_batches: usize,
    pub schedule: Stamp,
    /// What the strategy wants back on resume.
    pub plan: Option<String>,
    pub plugins: Provenance,
}

impl Snapshot {
    pub fn new(source: String, weights: Tensors) -> Self {
        Self {
            source,
            weights,
            states: BTreeMap::new(),
            record: None,
            pieces: Pieces::new(),
            folder: None,
            mappings: Vec::new(),
        }
    }

    /// The weights, under [`MODEL`], or the tensors of the component with that key.
    pub fn tensors(&self, key: &str) -> Vec<(&str, Stored<'_>)> {
        let wholes = if key == MODEL {
            Some(&self.weights)
        } else {
            self.states.get(key).map(|(_, state)| &state.tensors)
        };
        let wholes =
            wholes.into_iter().flat_map(Tensors::iter).map(|(name, tensor)| (name, Stored::Whole(tensor)));
        let pieces = self.pieces.iter().filter_map(|(name, pieces)| {
            Some((name.strip_prefix(key)?.strip_prefix('/')?, Stored::Pieces(pieces)))
        });
        wholes.chain(pieces).collect()
    }

    /// With nothing in parts.
    pub fn joined(&self) -> Result<Self> {
        let join = |key: &str| {
            self.tensors(key)
                .into_iter()
                .map(|(name, stored)| Ok((name.to_owned(), stored.whole()?)))
                .collect::<Result<_>>()
        };
        let mut joined = Self { weights: join(MODEL)?, pieces: Pieces::new(), ..self.clone() };
        joined
            .states
            .iter_mut()
            .try_for_each(|(key, (_, state))| join(key).map(|tensors| state.tensors = tensors))?;
        Ok(joined)
    }

    /// Lets go of the pages of its files that have been read.
    pub fn release(&self) {
        self.mappings.iter().for_each(Mapping::release);
    }

    /// Reads a safetensors file, a checkpoint, or the best checkpoint of a run folder.
    pub fn open(path: &Path) -> Result<Self> {
        match path.metadata().map_err(|cause| Error::reading(path, cause))? {
            found if !found.is_dir() => Self::read_export(path),
            _ if path.join(CHECKPOINTS).is_dir() => Self::read(&store::locate(path, "best")?),
            _ => Self::read(path),
        }
    }

    /// Reads a checkpoint folder, and checks every byte of it but those of pieces, which are checked when used.
    pub fn read(link: &Path) -> Result<Self> {
        // A run that is still going on may swap the link, and remove what it named, at any moment.
        loop {
            let folder = link.canonicalize().map_err(|cause| Error::reading(link, cause))?;
            let read = Self::read_folder(&folder, true);
            if read.is_ok() || link.canonicalize().is_ok_and(|now| now == folder) {
                return read;
            }
        }
    }

    /// Without `checks`, another rank must have checked the whole files.
    pub fn read_folder(folder: &Path, checks: bool) -> Result<Self> {
        let Manifest { mut record, components, files, shards, .. } = Manifest::read(folder)?;
        let (mut pieces, mut mappings) = (Pieces::new(), Vec::new());
        let mut read = |name: &str| {
            let digest =
                files.get(name).ok_or_else(|| Error::reading(folder, format!("it lists no {name}")))?;
            let (tensors, _, mapping) = tensor_file::map(&folder.join(name), checks.then_some(digest))?;
            mappings.push(mapping);
            Ok::<_, Error>(tensors)
        };
        let (weights, tensors) = (read(WEIGHTS)?, read(STATE)?);
        for (rank, seal) in shards.into_iter().enumerate() {
            mappings.push(pieces::read(&mut pieces, &folder.join(pieces::shard_name(rank)), seal)?);
        }
        record.progress.running = postcard::from_bytes(&tensors.get(RUNNING)?.bytes()?)
            .map_err(|cause| Error::reading(&folder.join(STATE), cause))?;
        let state = |(key, saved): (String, SavedComponent)| {
            let own = tensors.iter().filter_map(|(name, tensor)| {
                Some((name.strip_prefix(&key)?.strip_prefix('/')?.to_owned(), tensor.clone()))
            });
            let state = State::new(saved.version, &saved.state)?.with_tensors(own.collect());
            Ok((key, (saved.name, state)))
        };
        let states = components.into_iter().map(state).collect::<Result<_>>()?;
        let (source, folder) = (folder.display().to_string(), Some(folder.to_owned()));
        Ok(Self { source, weights, states, record: Some(record), pieces, folder, mappings })
    }

    /// Fills `folder`, which holds the `shards` already, and returns the files that are yet to be flushed.
    pub fn write(&self, folder: &Path, shards: Vec<Seal>) -> Result<Vec<PathBuf>> {
        let record = self.record.clone().ok_or_else(|| Error::failure("weights alone make no checkpoint"))?;
        let mut tensors = Tensors::new().with(RUNNING, record.progress.running.to_tensor()?);
        let mut components = BTreeMap::new();
        for (key, (name, state)) in &self.states {
            components.insert(key.clone(), SavedComponent::new(name, state)?);
            state
                .tensors
                .iter()
                .for_each(|(name, tensor)| tensors.push(format!("{key}/{name}"), tensor.clone()));
        }
        let mut files = BTreeMap::new();
        for (name, tensors) in [(WEIGHTS, &self.weights), (STATE, &tensors)] {
            let path = folder.join(name);
            let file = File::create(&path).map_err(|cause| Error::writing(&path, cause))?;
            files.insert(name.to_owned(), tensor_file::write(file, &path, tensors, &[])?);
        }
        let names = (0..shards.len()).map(pieces::shard_name).chain([WEIGHTS, STATE].map(str::to_owned));
        let manifest = Manifest::new(record, components, files, shards).write(folder)?;
        Ok(names.map(|name| folder.join(name)).chain([manifest]).collect())
    }

    /// Writes the weights to one file, one at a time, with the fitted preprocessing in its metadata. Counts them.
    pub fn export(&self, path: &Path) -> Result<usize> {
        let data = self.states.get("data").filter(|(_, state)| state.tensors.is_empty());
        let data = data.map(|(name, state)| SavedComponent::new(name, state)).transpose()?;
        let metadata = data.map(|data| serde_json::to_string(&data)).transpose()?;
        run_folder::refuse_own_file(path)?;
        if path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && tensor_file::read(path, None).is_err()
        {
            return Err(Error::input(format!("{} exists, and is not a safetensors file", path.display()))
                .with_help("choose another name"));
        }
        let (replacement, file) = Replacement::create(path)?;
        let weights = self.tensors(MODEL);
        let listed = weights
            .iter()
            .map(|(name, stored)| Ok((stored.dtype()?, *name, stored.shape())))
            .collect::<Result<_>>()?;
        let make = |index: usize| {
            self.release();
            weights[index].1.whole()
        };
        tensor_file::write_each(
            file,
            path,
            listed,
            make,
            metadata.map(|data| (EXPORTED_DATA, data)).as_slice(),
        )?;
        replacement.commit().map(|()| weights.len())
    }

    fn read_export(path: &Path) -> Result<Self> {
        let (weights, metadata, mapping) = tensor_file::map(path, None)?;
        let mut states = BTreeMap::new();
        if let Some(text) = metadata.get(EXPORTED_DATA) {
            let saved: SavedComponent =
                serde_json::from_str(text).map_err(|cause| Error::reading(path, cause))?;
            states.insert("data".to_owned(), (saved.name, State::new(saved.version, &saved.state)?));
        }
        Ok(Self { states, mappings: vec![mapping], ..Self::new(path.display().to_string(), weights) })
    }
}
