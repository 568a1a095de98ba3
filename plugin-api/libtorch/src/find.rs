//! Looks for a libtorch that is already on the machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{LIBRARY, Result, VERSION};

/// A libtorch of the pinned version.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Libtorch {
    /// The folder that holds `lib/` and `include/`.
    pub folder: PathBuf,
    /// How it was found.
    pub source: &'static str,
}

impl Libtorch {
    /// The path of [`LIBRARY`].
    pub fn library(&self) -> PathBuf {
        self.folder.join("lib").join(LIBRARY)
    }

    /// The libtorch in `folder`, if it has the pinned version.
    pub fn at(folder: &Path, source: &'static str) -> Result<Self> {
        let found = Self { folder: folder.canonicalize().unwrap_or_else(|_| folder.to_owned()), source };
        if !found.library().is_file() {
            return Err(format!("{} does not exist", found.library().display()));
        }
        match version_of(folder) {
            Some(version) if version == VERSION => Ok(found),
            Some(version) => Err(format!("{} holds libtorch {version}, not {VERSION}", folder.display())),
            None => Err(format!("{} has neither `version.py` nor `build-version`", folder.display())),
        }
    }
}

/// A wheel states its version in `version.py`, and a libtorch archive in `build-version`.
fn version_of(folder: &Path) -> Option<String> {
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
    let version = read("build-version").or_else(|| {
        let source = read("version.py")?;
        let line = source.lines().find(|line| line.starts_with("__version__"))?;
        Some(line.split(['\'', '"']).nth(1)?.to_owned())
    })?;
    version.trim().split('+').next().map(str::to_owned)
}

/// `SCONCE_HOME`, or else `~/.sconce`.
pub fn home() -> Option<PathBuf> {
    setting("SCONCE_HOME").or_else(|| Some(env::home_dir()?.join(".sconce")))
}

/// Where fetched wheels are unpacked, keyed so that other versions and machines can share the home folder.
pub(crate) fn cache() -> Option<PathBuf> {
    Some(home()?.join("libtorch").join(format!("{}-{VERSION}", env::consts::ARCH)))
}

/// Looks at `SCONCE_LIBTORCH`, beside the running program, in the cache, and in the active Python.
///
/// Only a wrong `SCONCE_LIBTORCH` is an error: what the user asked for is never passed over.
pub fn find() -> Result<Option<Libtorch>> {
    if let Some(folder) = setting("SCONCE_LIBTORCH") {
        let found = Libtorch::at(&folder, "SCONCE_LIBTORCH");
        return found.map(Some).map_err(|why| format!("SCONCE_LIBTORCH is wrong: {why}"));
    }
    let within = |folder: Option<PathBuf>, source| Libtorch::at(&folder?, source).ok();
    Ok(within(
        env::current_exe().ok().map(|program| program.with_file_name("libtorch")),
        "beside the command",
    )
    .or_else(|| within(cache().map(|cache| cache.join("torch")), "the cache"))
    .or_else(|| within(python_package(), "the active Python")))
}

fn setting(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Asks where `torch` is without importing it, and never looks in the working folder.
pub(crate) fn python_package() -> Option<PathBuf> {
    const SCRIPT: &str = "import sys; sys.path = [p for p in sys.path if p]\n\
                          import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])";
    let output = Command::new("python3").args(["-c", SCRIPT]).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}
