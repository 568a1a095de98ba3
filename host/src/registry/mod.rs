//! Finds components by kind and name, and loads the libraries of those that are asked for.

pub mod elf;
pub mod scan;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

pub use scan::Entry;
use sconce_plugin::internal::{self, abi};
use sconce_plugin::{Error, Result, options};
use serde_json::Value;

use crate::{logs, runtime};

/// All the components that could be found. No code of theirs has run.
pub struct Registry {
    pub places: Vec<PathBuf>,
    /// In the order of the search, so the first of a kind and name hides the others.
    pub entries: Vec<Entry>,
    /// The files that hold no component, each with the reason.
    pub rejected: Vec<(PathBuf, String)>,
}

impl Registry {
    pub fn discover(plugin_path: &[PathBuf]) -> Result<Self> {
        let places = scan::search_path(plugin_path)?;
        let mut entries: Vec<_> = internal::registered().map(Entry::linked).collect();
        let mut rejected = Vec::new();
        for place in &places {
            let files = scan::libraries(place).map_err(|why| rejected.push((place.clone(), why)));
            for file in files.unwrap_or_default() {
                match scan::entries(&file) {
                    Ok(found) => entries.extend(found),
                    Err(why) => rejected.push((file, why)),
                }
            }
        }
        Ok(Self { places, entries, rejected })
    }

    /// The first component of that kind and name. If that one is unusable, no later one stands in for it.
    pub fn find(&self, kind: &str, name: &str) -> Result<&Entry> {
        match self.entries.iter().find(|entry| entry.kind == kind && entry.is_called(name)) {
            Some(entry @ Entry { unusable: Some(why), .. }) => {
                Err(Error::input(format!("cannot use {kind} `{name}` from {}: {why}", entry.place()))
                    .with_help("rebuild it for this version of Sconce, or remove that file"))
            }
            Some(entry) => Ok(entry),
            None => Err(self.unknown(kind, name)),
        }
    }

    fn unknown(&self, kind: &str, name: &str) -> Error {
        let mut names: Vec<_> =
            self.entries.iter().filter(|entry| entry.kind == kind).map(|entry| &entry.name).collect();
        names.sort();
        names.dedup();
        let mut help = options::suggest(name, &names);
        if names.is_empty() {
            let places: Vec<_> = self.places.iter().map(|place| place.display().to_string()).collect();
            help = format!("no {kind} is in {}; add a folder to SCONCE_PLUGIN_PATH.", places.join(", "));
        }
        if self.entries.iter().all(|entry| entry.path.is_none()) {
            help += " After `cargo install --git URL`, run `sconce plugin install --git URL` for the standard plugins.";
        }
        help += match self.rejected.len() {
            0 => " `sconce plugin list` shows all components",
            _ => " `sconce plugin list` shows all components, and the files that could not be used",
        };
        let message = match self.entries.iter().find(|entry| entry.is_called(name)) {
            Some(other) => format!("`{name}` is of the kind {}, not {kind}", other.kind),
            None => format!("unknown {kind} `{name}`"),
        };
        Error::input(message).with_help(help)
    }

    /// Loads the component's library, and before it libtorch, if it needs that.
    pub fn load(&self, entry: &Entry) -> Result<Factory> {
        let factories = match &entry.path {
            Some(path) => open(path, entry.libtorch.is_some())?,
            None => internal::registered().map(|linked| abi::RArc::new(linked.factory())).collect(),
        };
        let is_it = |factory: &abi::RArc<abi::FactoryBox>| {
            factory.kind() == *entry.kind && factory.name() == *entry.name
        };
        factories.into_iter().find(is_it).map(Factory).ok_or_else(|| {
            Error::input(format!(
                "{} lists `{}` in its record, but does not offer it",
                entry.place(),
                entry.name
            ))
        })
    }
}

/// A library is never unloaded, so each is opened once for the whole process.
fn open(path: &Path, needs_libtorch: bool) -> Result<Vec<abi::RArc<abi::FactoryBox>>> {
    type Opened = HashMap<PathBuf, Vec<abi::RArc<abi::FactoryBox>>>;
    static OPENED: Mutex<Option<Opened>> = Mutex::new(None);
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    let opened = opened.get_or_insert_default();
    if !opened.contains_key(path) {
        if needs_libtorch {
            runtime::load()?;
        }
        tracing::debug!("loading {}", path.display());
        let factories = abi::open(path, logs::plugin_logger()).map_err(|why| {
            Error::input(format!("cannot load {}: {why}", path.display()))
                .with_help("rebuild it for this version of Sconce, or remove that file")
        })?;
        opened.insert(path.to_owned(), factories.into_iter().map(abi::RArc::new).collect());
    }
    Ok(opened[path].clone())
}

/// Makes one component.
pub struct Factory(abi::RArc<abi::FactoryBox>);

impl Factory {
    pub fn schema(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.0.schema().into_result().map_err(Error::from_abi)?)?)
    }

    pub fn example(&self) -> Result<abi::Example> {
        let offered = self.0.extension(abi::Example::ID.into()).into_option();
        offered.map_or(Ok(abi::Example::default()), |example| example.take().map_err(Error::failure))
    }

    pub fn validate(&self, options: &Value) -> Result<()> {
        self.0.validate(options.to_string().as_str().into()).into_result().map_err(Error::from_abi)
    }

    pub fn create(&self, options: &str, host: abi::HostRef) -> Result<abi::ComponentRef> {
        self.0.create(options.into(), host).into_result().map_err(Error::from_abi)
    }
}
