//! The config: its values, and where each of them came from.

pub(crate) mod defaults;
mod overrides;
pub(crate) mod precision;
pub(crate) mod resolve;
pub(crate) mod settings;
mod toml_file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce_plugin::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// How deep tables and lists may nest.
const MOST_DEPTH: usize = 32;

/// The description of a run, as `docs/config.md` defines it.
#[derive(Clone, Debug, Default)]
pub struct Config {
    values: Map<String, Value>,
    /// By dotted key. A key that is absent takes the origin of the nearest table above it.
    origins: BTreeMap<String, Origin>,
    file: Option<PathBuf>,
    /// Whether a run wrote it, so that its defaults are spelt out though the user never chose them.
    is_resolved: bool,
}

/// How a config travels to a rank. `Config` does not derive these, so that the form is no promise.
#[derive(Deserialize, Serialize)]
#[serde(remote = "Config")]
pub(crate) struct Sent {
    values: Map<String, Value>,
    origins: BTreeMap<String, Origin>,
    file: Option<PathBuf>,
    is_resolved: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
enum Origin {
    File { line: usize, column: usize },
    Set { assignment: String },
    Program,
}

impl Config {
    /// A config with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a TOML file. Paths in it are relative to it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        toml_file::read(path.as_ref())
    }

    /// Reads TOML text. Paths in it are relative to the working folder.
    pub fn parse(text: &str) -> Result<Self> {
        toml_file::parse(text, None)
    }

    /// The value at a dotted key, such as `optimizer.lr` or `callbacks.0.name`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let mut parts = key.split('.');
        let first = self.values.get(parts.next()?)?;
        parts.try_fold(first, |value, part| match value {
            Value::Array(items) => items.get(part.parse::<usize>().ok()?),
            other => other.get(part),
        })
    }

    pub(crate) fn values(&self) -> &Map<String, Value> {
        &self.values
    }

    pub(crate) fn from_values(values: Map<String, Value>) -> Self {
        Self { values, is_resolved: true, ..Self::default() }
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    pub(crate) fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string(&self.values)?)
    }

    /// Whether the key's value was given after the file was read.
    pub(crate) fn is_overridden(&self, key: &str) -> bool {
        matches!(self.origin(key), Some(Origin::Set { .. } | Origin::Program))
    }

    /// Points an error about an option of `section` at the place where that option was written.
    pub(crate) fn blame(&self, section: &str, error: Error) -> Error {
        let Some(option) = error.option_key() else { return error };
        let place = match (self.origin(&join(section, option)), &self.file) {
            (Some(Origin::File { line, column }), Some(file)) => {
                format!("{}:{line}:{column}", file.display())
            }
            (Some(Origin::File { line, column }), None) => format!("line {line}, column {column}"),
            (Some(Origin::Set { assignment }), _) => format!("--set {assignment}"),
            (None, Some(file)) => file.display().to_string(),
            _ => join(section, option),
        };
        error.reword(|message| format!("{message}\n  --> {place}")).at_option("")
    }

    /// An error about `key`, pointed at the place where it was written.
    pub(crate) fn fault(&self, key: &str, message: impl std::fmt::Display) -> Error {
        self.blame("", Error::option(key, message))
    }

    fn origin(&self, key: &str) -> Option<&Origin> {
        std::iter::successors(Some(key), |key| Some(key.rsplit_once('.')?.0))
            .find_map(|key| self.origins.get(key))
    }
}

/// The dotted key of `key` within `parent`, which may be the top.
pub(crate) fn join(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }
}

/// Every value that is not a table, by dotted key. Lists of tables count as tables.
pub(crate) fn flatten(values: &Map<String, Value>) -> BTreeMap<String, &Value> {
    fn walk<'a>(key: String, value: &'a Value, flat: &mut BTreeMap<String, &'a Value>) {
        match value {
            Value::Object(table) => {
                table.iter().for_each(|(name, value)| walk(join(&key, name), value, flat))
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                items.iter().enumerate().for_each(|(index, item)| walk(format!("{key}.{index}"), item, flat));
            }
            _ => _ = flat.insert(key, value),
        }
    }
    let mut flat = BTreeMap::new();
    values.iter().for_each(|(key, value)| walk(key.clone(), value, &mut flat));
    flat
}
