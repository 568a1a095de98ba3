//! A value and its tensors, on their way to another process, as one safetensors file.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use sconce_plugin::{Error, Result, State, Tensor, Tensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use sconce_tensor_file as tensor_file;

use crate::checkpoint::{Record, Snapshot};

const VALUE: &str = "sconce.parcel";
const IN_MEMORY: &str = "a message between ranks";

pub struct Parcel<T> {
    pub value: T,
    pub tensors: Tensors,
}

impl<T: Serialize + DeserializeOwned> Parcel<T> {
    pub fn write(&self, to: impl Write, path: &Path) -> Result<()> {
        tensor_file::write(to, path, &self.tensors, &[(VALUE, serde_json::to_string(&self.value)?)]).map(drop)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes, Path::new(IN_MEMORY)).map(|()| bytes)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::open(tensor_file::read(path, None)?)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::open(tensor_file::from_bytes(bytes, Path::new(IN_MEMORY))?)
    }

    fn open((tensors, metadata): (Tensors, HashMap<String, String>)) -> Result<Self> {
        let value = metadata.get(VALUE).ok_or_else(|| Error::failure("a parcel has no value"))?;
        Ok(Self { value: serde_json::from_str(value)?, tensors })
    }
}

/// Adds `part` to `all`, under `folder`.
pub fn file_under(all: &mut Tensors, folder: &str, part: &Tensors) {
    part.iter().for_each(|(name, tensor)| all.push(format!("{folder}/{name}"), tensor.clone()));
}

/// Takes back what [`file_under`] added.
pub fn filed_under(all: &Tensors, folder: &str) -> Tensors {
    let own = |(name, tensor): (&str, &Tensor)| {
        Some((name.strip_prefix(folder)?.strip_prefix('/')?.to_owned(), tensor.clone()))
    };
    all.iter().filter_map(own).collect()
}

/// A snapshot without its tensors.
#[derive(Deserialize, Serialize)]
pub struct Packed {
    source: String,
    record: Option<Record>,
    /// Each component's key, name, format and JSON.
    states: Vec<(String, String, u32, String)>,
}

impl Snapshot {
    pub fn pack(&self) -> Result<Parcel<Packed>> {
        if !self.pieces.is_empty() {
            return self.joined()?.pack();
        }
        let (mut tensors, mut states) = (Tensors::new(), Vec::new());
        file_under(&mut tensors, "weights", &self.weights);
        for (key, (name, state)) in &self.states {
            file_under(&mut tensors, &format!("state/{key}"), &state.tensors);
            states.push((key.clone(), name.clone(), state.version, state.json.clone()));
        }
        if let Some(record) = &self.record {
            tensors.push("running", record.progress.running.to_tensor()?);
        }
        Ok(Parcel {
            value: Packed { source: self.source.clone(), record: self.record.clone(), states },
            tensors,
        })
    }

    pub fn unpack(
        Parcel { value: Packed { source, mut record, states }, tensors }: Parcel<Packed>,
    ) -> Result<Self> {
        if let Some(record) = &mut record {
            record.progress.running = postcard::from_bytes(&tensors.get("running")?.bytes()?)?;
        }
        let state = |(key, name, version, json): (String, String, u32, String)| {
            let mut state =
                State::new(version, &())?.with_tensors(filed_under(&tensors, &format!("state/{key}")));
            state.json = json;
            Ok((key, (name, state)))
        };
        let states = states.into_iter().map(state).collect::<Result<_>>()?;
        Ok(Self { states, record, ..Self::new(source, filed_under(&tensors, "weights")) })
    }
}
