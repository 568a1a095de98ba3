//! Checkpoints, in the format that `docs/checkpoints.md` defines.

mod manifest;
pub mod store;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use manifest::{Manifest, SavedComponent};
use sconce_plugin::{Error, Result, Schema, State, Tensors};
use sconce_tensor_file as tensor_file;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::store::Retention;
use crate::files::Replacement;
use crate::run_folder::{self, CHECKPOINTS};
use crate::training::changes::Stamp;
use crate::training::progress::Progress;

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
}

impl Snapshot {
    /// Reads a safetensors file, a checkpoint, or the best checkpoint of a run folder.
    pub fn open(path: &Path) -> Result<Self> {
        match path.metadata().map_err(|cause| Error::reading(path, cause))? {
            found if !found.is_dir() => Self::read_export(path),
            _ if path.join(CHECKPOINTS).is_dir() => Self::read(&store::locate(path, "best")?),
            _ => Self::read(path),
        }
    }

    /// Reads a checkpoint folder, and checks every byte of it.
    pub fn read(link: &Path) -> Result<Self> {
        // A run that is still going on may swap the link, and remove what it named, at any moment.
        loop {
            let folder = link.canonicalize().map_err(|cause| Error::reading(link, cause))?;
            let read = Self::read_folder(&folder);
            if read.is_ok() || link.canonicalize().is_ok_and(|now| now == folder) {
                return read;
            }
        }
    }

    fn read_folder(folder: &Path) -> Result<Self> {
        let Manifest { mut record, components, files, .. } = Manifest::read(folder)?;
        let read = |name: &str| {
            let digest =
                files.get(name).ok_or_else(|| Error::reading(folder, format!("it lists no {name}")))?;
            Ok::<_, Error>(tensor_file::read(&folder.join(name), Some(digest))?.0)
        };
        let (weights, tensors) = (read(WEIGHTS)?, read(STATE)?);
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
        Ok(Self { source: folder.display().to_string(), weights, states, record: Some(record) })
    }

    /// Fills `folder`, which must exist, and returns the files that are yet to be flushed.
    pub fn write(&self, folder: &Path) -> Result<[PathBuf; 3]> {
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
        Ok([
            folder.join(WEIGHTS),
            folder.join(STATE),
            Manifest::new(record, components, files).write(folder)?,
        ])
    }

    /// Writes the weights to one file, with the fitted preprocessing in its metadata.
    pub fn export(&self, path: &Path) -> Result<()> {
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
        tensor_file::write(file, path, &self.weights, metadata.map(|data| (EXPORTED_DATA, data)).as_slice())?;
        replacement.commit()
    }

    fn read_export(path: &Path) -> Result<Self> {
        let (weights, metadata) = tensor_file::read(path, None)?;
        let mut states = BTreeMap::new();
        if let Some(text) = metadata.get(EXPORTED_DATA) {
            let saved: SavedComponent =
                serde_json::from_str(text).map_err(|cause| Error::reading(path, cause))?;
            states.insert("data".to_owned(), (saved.name, State::new(saved.version, &saved.state)?));
        }
        Ok(Self { source: path.display().to_string(), weights, states, record: None })
    }
}
