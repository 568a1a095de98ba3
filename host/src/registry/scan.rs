//! Finds plugin libraries, and reads their records.

use std::path::{Path, PathBuf};
use std::{env, fs};

use sconce_plugin::internal::{Registration, abi};
use sconce_plugin::{Error, Result};

use super::elf;

/// One component, as its library's record describes it.
pub struct Entry {
    pub kind: String,
    pub name: String,
    pub version: String,
    pub aliases: Vec<String>,
    /// The library; none for a component that is linked into this program.
    pub path: Option<PathBuf>,
    /// The libtorch version that it needs.
    pub libtorch: Option<String>,
    /// Why it cannot be used.
    pub unusable: Option<String>,
}

impl Entry {
    pub fn linked(registration: &Registration) -> Self {
        Self::new(registration.kind, registration.name, registration.version, registration.aliases)
    }

    fn new(kind: &str, name: &str, version: &str, aliases: &str) -> Self {
        let aliases = aliases.split(',').filter(|alias| !alias.is_empty()).map(String::from).collect();
        let (kind, name, version) = (kind.to_owned(), name.to_owned(), version.to_owned());
        Self { kind, name, version, aliases, path: None, libtorch: None, unusable: None }
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    pub fn place(&self) -> String {
        self.path.as_ref().map_or("this program".to_owned(), |path| path.display().to_string())
    }
}

/// The places to search, first to last. Each is a folder or a library.
pub fn search_path(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut places = Vec::new();
    for path in given {
        places.push(path.canonicalize().map_err(|cause| {
            Error::input(format!("cannot search {} for plugins: {cause}", path.display()))
        })?);
    }
    let variable = env::var_os("SCONCE_PLUGIN_PATH").unwrap_or_default();
    // In PATH an empty part means the working folder. Here it must not.
    for path in env::split_paths(&variable).filter(|path| !path.as_os_str().is_empty()) {
        match path.canonicalize() {
            Ok(path) => places.push(path),
            Err(cause) => tracing::warn!("cannot search {}, of SCONCE_PLUGIN_PATH: {cause}", path.display()),
        }
    }
    let home = sconce_libtorch::home().map(|home| home.join("plugins"));
    let beside = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    places.extend(home.into_iter().chain(beside).filter_map(|path| path.canonicalize().ok()));
    let mut seen = std::collections::HashSet::new();
    places.retain(|place| seen.insert(place.clone()));
    Ok(places)
}

/// The libraries in one place, by name.
pub fn libraries(place: &Path) -> Result<Vec<PathBuf>, String> {
    if !place.is_dir() {
        return Ok(vec![place.to_owned()]);
    }
    let listing = fs::read_dir(place).map_err(|cause| format!("it cannot be listed: {cause}"))?;
    let mut files: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "so"));
    files.sort();
    Ok(files)
}

/// The components of one library, or why it has none.
pub fn entries(path: &Path) -> Result<Vec<Entry>, String> {
    let library = elf::read(path)?;
    let lines: Vec<Vec<_>> = library.records.lines().map(|line| line.split('\t').collect()).collect();
    let libtorch = lines.iter().find_map(|fields| match fields[..] {
        ["libtorch", version, ..] => Some(version),
        _ => None,
    });
    let links_libtorch =
        library.needed.iter().any(|name| name.starts_with("libtorch") || name == "libc10.so");
    let major = |version: &str| version.split('.').next().map(str::to_owned);
    let unusable = |abi_version: &str| match libtorch {
        _ if major(abi_version) != major(abi::VERSION) => {
            Some(format!("it is built for plugin ABI {abi_version}, and this host has {}", abi::VERSION))
        }
        Some(version) if version != sconce_libtorch::VERSION => Some(format!(
            "it is built for libtorch {version}, and this host runs {}",
            sconce_libtorch::VERSION
        )),
        None if links_libtorch => Some("it links a libtorch, but not through `sconce-torch`".to_owned()),
        _ => None,
    };
    let entry = |fields: &Vec<&str>| match fields[..] {
        ["component", abi_version, kind, name, version, aliases, ..] => Some(Entry {
            path: Some(path.to_owned()),
            libtorch: libtorch.map(String::from),
            unusable: unusable(abi_version),
            ..Entry::new(kind, name, version, aliases)
        }),
        _ => None,
    };
    let entries: Vec<_> = lines.iter().filter_map(entry).collect();
    if entries.is_empty() {
        Err("it is not a Sconce plugin: it registers no component".to_owned())
    } else {
        Ok(entries)
    }
}
