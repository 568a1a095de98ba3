//! `manifest.json`: all of a checkpoint that is not a tensor, under a checksum of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use sconce_plugin::{Error, Result, State};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Record;
use super::pieces::Seal;
use sconce_tensor_file::{Digest, damaged};

const NAME: &str = "manifest.json";
const FORMAT: u32 = 1;
/// The file ends with the checksum of all that comes before it, in eight hexadecimal digits, and then this.
const ENDING: &str = "\"\n}\n";

#[derive(Deserialize, Serialize)]
pub struct Manifest {
    format: u32,
    /// The version that wrote it, for people.
    sconce: String,
    #[serde(rename = "run")]
    pub record: Record,
    pub components: BTreeMap<String, SavedComponent>,
    pub files: BTreeMap<String, Digest>,
    /// By rank.
    pub shards: Vec<Seal>,
}

#[derive(Deserialize, Serialize)]
pub struct SavedComponent {
    pub name: String,
    pub version: u32,
    pub state: Box<RawValue>,
}

impl SavedComponent {
    pub fn new(name: &str, state: &State) -> Result<Self> {
        let json = RawValue::from_string(state.json.clone())
            .map_err(|cause| Error::failure(format!("the state of `{name}` is not JSON: {cause}")))?;
        Ok(Self { name: name.to_owned(), version: state.version, state: json })
    }
}

impl Manifest {
    pub fn new(
        record: Record,
        components: BTreeMap<String, SavedComponent>,
        files: BTreeMap<String, Digest>,
        shards: Vec<Seal>,
    ) -> Self {
        Self {
            format: FORMAT,
            sconce: env!("CARGO_PKG_VERSION").to_owned(),
            record,
            components,
            files,
            shards,
        }
    }

    pub fn write(&self, folder: &Path) -> Result<PathBuf> {
        let json = serde_json::to_string_pretty(self)?;
        let body = format!("{},\n  \"crc32\": \"", json.strip_suffix("\n}").unwrap_or(&json));
        let path = folder.join(NAME);
        fs::write(&path, [body.as_bytes(), seal(body.as_bytes()).as_bytes()].concat())
            .map_err(|cause| Error::writing(&path, cause))?;
        Ok(path)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
            sconce: String,
        }

        let path = folder.join(NAME);
        let bytes = fs::read(&path).map_err(|cause| {
            Error::reading(&path, cause)
                .with_help("name a run folder, a checkpoint folder or a safetensors file")
        })?;
        let (body, ending) = bytes.split_at(bytes.len().saturating_sub(8 + ENDING.len()));
        if ending != seal(body).as_bytes() {
            return Err(damaged(&path, "its checksum is wrong"));
        }
        match serde_json::from_slice(&bytes).map_err(|cause| damaged(&path, cause))? {
            Head { format: FORMAT, .. } => {
                serde_json::from_slice(&bytes).map_err(|cause| damaged(&path, cause))
            }
            Head { format, sconce } => {
                Err(Error::reading(&path, format!("it has format {format}, not {FORMAT}"))
                    .with_help(format!("use Sconce {sconce}, which wrote it, or a later version")))
            }
        }
    }
}

fn seal(body: &[u8]) -> String {
    format!("{:08x}{ENDING}", crc32fast::hash(body))
}
