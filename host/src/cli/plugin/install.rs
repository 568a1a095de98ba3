//! `sconce plugin install` and `remove`, which manage `plugins` in Sconce's home folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use sconce_plugin::{Error, Result, options};
use serde_json::json;
use tempfile::TempDir;

use super::build::{build, run};
use crate::cli::arguments::PluginSource;
use crate::cli::report::Report;
use crate::registry::{Entry, Registry, scan};
use crate::{files, logs};

pub fn home() -> Result<PathBuf> {
    sconce_libtorch::home()
        .ok_or_else(|| Error::input("there is no home folder").with_help("set SCONCE_HOME"))
}

fn installed(folder: &Path) -> Vec<Entry> {
    let libraries = scan::libraries(folder).unwrap_or_default();
    libraries.iter().flat_map(|library| scan::entries(library).unwrap_or_default()).collect()
}

pub fn install(PluginSource { file, path, git }: PluginSource, plugin_path: &[PathBuf]) -> Result<Report> {
    if let Some(source) = file.as_ref().filter(|file| file.join("Cargo.toml").is_file()) {
        return Err(Error::input(format!("{} is a crate, not a built library", source.display()))
            .with_help("put `--path` before it"));
    }
    let mut libraries = path.map_or(Ok(Vec::from_iter(file)), |path| build(&path))?;
    let folder = home()?.join("plugins");
    files::create_folder(&folder)?;
    let folder = folder.canonicalize()?;
    let _turn = take_turn(&folder)?;
    let clone = git.map(|url| clone(&url, &folder)).transpose()?;
    if let Some(clone) = &clone {
        libraries = build(clone.path())?;
    }

    let added = judge(&libraries, &folder)?;
    for library in &libraries {
        // A running job keeps the file that it has loaded, and a starting one never sees a part.
        let content = fs::read(library).map_err(|cause| Error::reading(library, cause))?;
        files::replace(&target(library, &folder), content)?;
    }
    let registry = Registry::discover(plugin_path)?;
    for entry in &added {
        let rivals = Vec::from_iter(registry.entries.iter().filter(|other| are_namesakes(entry, other)));
        for hidden in rivals.iter().skip(1) {
            tracing::warn!(
                "the {} `{}` of {} now hides that of {}",
                entry.kind,
                entry.name,
                rivals[0].place(),
                hidden.place()
            );
        }
    }
    Ok(report("installed", &added))
}

/// Machines that share the folder take turns, for as long as the file is open.
fn take_turn(folder: &Path) -> Result<File> {
    let path = folder.with_extension("lock");
    let lock = File::create(&path).map_err(|cause| Error::writing(&path, cause))?;
    if lock.try_lock().is_err() {
        logs::tell("INFO", format_args!("waiting for another install into {}", folder.display()));
        lock.lock().map_err(|cause| Error::writing(&path, cause))?;
    }
    Ok(lock)
}

/// Not in /tmp, which may be too small for a build. It replaces what an interrupted install left.
fn clone(url: &str, folder: &Path) -> Result<TempDir> {
    const NAME: &str = ".build";
    files::remove(&folder.join(NAME))?;
    let clone = tempfile::Builder::new().prefix(NAME).rand_bytes(0).tempdir_in(folder)?;
    let arguments = ["clone", "--quiet", "--depth=1", "--recurse-submodules", "--", url];
    run(Command::new("git").args(arguments).arg(clone.path())).map(|_| clone)
}

fn target(library: &Path, folder: &Path) -> PathBuf {
    folder.join(library.file_name().unwrap_or_default())
}

fn are_namesakes(one: &Entry, other: &Entry) -> bool {
    one.kind == other.kind && one.name == other.name
}

/// The components that the folder would gain. Fails if one is unusable or there already, or if another would be lost.
fn judge(libraries: &[PathBuf], folder: &Path) -> Result<Vec<Entry>> {
    let is_replaced = |old: &Entry| libraries.iter().any(|library| old.path == Some(target(library, folder)));
    let (replaced, kept): (Vec<_>, Vec<_>) = installed(folder).into_iter().partition(is_replaced);
    let remove_first = |old: &Entry| format!("run `sconce plugin remove {}` first", old.name);
    let mut added = Vec::new();
    for library in libraries {
        let refuse = |why: &str| Error::input(format!("cannot install {}: {why}", library.display()));
        for entry in scan::entries(library).map_err(|why| refuse(&why))? {
            if let Some(why) = &entry.unusable {
                return Err(refuse(why));
            } else if library.extension().is_none_or(|extension| extension != "so") {
                return Err(refuse("its name must end in `.so`"));
            } else if let Some(old) = kept.iter().find(|old| are_namesakes(old, &entry)) {
                let why = format!("{} already has the {} `{}`", old.place(), old.kind, old.name);
                return Err(refuse(&why).with_help(remove_first(old)));
            }
            added.push(Entry { path: Some(target(library, folder)), ..entry });
        }
    }
    match replaced.iter().find(|old| !added.iter().any(|new| are_namesakes(old, new))) {
        Some(old) => Err(Error::input(format!(
            "the {} `{}` would be lost, since the library that replaces {} does not have it",
            old.kind,
            old.name,
            old.place()
        ))
        .with_help(remove_first(old) + ", or give the new library another name")),
        None => Ok(added),
    }
}

/// Removes each library that has a component of that name, and so its other components too.
pub fn remove(name: &str, plugin_path: &[PathBuf]) -> Result<Report> {
    let folder = home()?.join("plugins");
    let mut entries = installed(&folder);
    let mut files = Vec::from_iter(
        entries.iter().filter(|entry| entry.is_called(name)).filter_map(|entry| entry.path.clone()),
    );
    files.dedup();
    if files.is_empty() {
        let names = Vec::from_iter(entries.iter().map(|entry| &entry.name));
        let registry = Registry::discover(plugin_path)?;
        let help = match registry.entries.iter().find(|entry| entry.is_called(name)) {
            Some(other) => format!("it comes from {}, and only installed plugins are removed", other.place()),
            None if names.is_empty() => "that folder has no plugin".to_owned(),
            None => options::suggest(name, &names),
        };
        return Err(Error::input(format!("no `{name}` is installed in {}", folder.display())).with_help(help));
    }
    for file in &files {
        fs::remove_file(file)
            .map_err(|cause| Error::input(format!("cannot remove {}: {cause}", file.display())))?;
    }
    entries.retain(|entry| entry.path.as_ref().is_some_and(|path| files.contains(path)));
    Ok(report("removed", &entries))
}

fn report(verb: &str, entries: &[Entry]) -> Report {
    let listed = entries.iter().map(|entry| json!({"name": entry.name, "kind": entry.kind, "version": entry.version, "path": entry.place()}));
    let lines = entries.iter().map(|entry| {
        format!("{verb} the {} `{}` {}: {}\n", entry.kind, entry.name, entry.version, entry.place())
    });
    Report::new(json!({"status": "finished", verb: Vec::from_iter(listed)}), String::from_iter(lines))
}
