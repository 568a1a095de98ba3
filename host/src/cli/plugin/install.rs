//! `sconce plugin install` and `remove`, which manage `plugins` in Sconce's home folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use sconce_plugin::{Error, Result, options};
use serde_json::json;

use super::build::{build, run};
use crate::cli::arguments::PluginSource;
use crate::cli::report::Report;
use crate::files;
use crate::registry::{Entry, Registry, scan};

pub fn home() -> Result<PathBuf> {
    sconce_libtorch::home()
        .ok_or_else(|| Error::input("there is no home folder").with_help("set SCONCE_HOME"))
}

fn installed(folder: &Path) -> Vec<Entry> {
    let libraries = scan::libraries(folder).unwrap_or_default();
    libraries.iter().flat_map(|library| scan::entries(library).unwrap_or_default()).collect()
}

pub fn install(PluginSource { file, path, git }: PluginSource, plugin_path: &[PathBuf]) -> Result<Report> {
    let folder = home()?.join("plugins");
    files::create_folder(&folder)?;
    let (folder, mut scratch) = (folder.canonicalize()?, None);
    let libraries = match (path, git) {
        (Some(path), _) => build(&path)?,
        (_, Some(url)) => {
            // Not in /tmp, which may be too small for a build.
            let scratch = scratch.insert(tempfile::Builder::new().prefix(".build").tempdir_in(&folder)?);
            let mut clone = Command::new("git");
            run(clone
                .args(["clone", "--quiet", "--depth=1", "--recurse-submodules", "--", &url])
                .arg(scratch.path()))?;
            build(scratch.path())?
        }
        _ => Vec::from_iter(file),
    };

    // Machines that share the folder take turns, and every library is judged before any is installed.
    let lock = folder.with_extension("lock");
    let _turn = File::create(&lock)
        .and_then(|file| file.lock().map(|()| file))
        .map_err(|cause| Error::writing(&lock, cause))?;
    let (before, mut added) = (installed(&folder), Vec::new());
    let target = |library: &Path| folder.join(library.file_name().unwrap_or_default());
    for library in &libraries {
        let refuse = |why: &str| Error::input(format!("cannot install {}: {why}", library.display()));
        for entry in scan::entries(library).map_err(|why| refuse(&why))? {
            let is_replaced =
                |other: &Entry| libraries.iter().any(|library| other.path == Some(target(library)));
            let rival = before
                .iter()
                .find(|other| other.kind == entry.kind && other.name == entry.name && !is_replaced(other));
            if let Some(why) = &entry.unusable {
                return Err(refuse(why));
            } else if library.extension().is_none_or(|extension| extension != "so") {
                return Err(refuse("its name must end in `.so`"));
            } else if let Some(rival) = rival {
                return Err(refuse(&format!(
                    "{} already has the {} `{}`",
                    rival.place(),
                    entry.kind,
                    entry.name
                ))
                .with_help(format!("run `sconce plugin remove {}` first", entry.name)));
            }
            added.push(Entry { path: Some(target(library)), ..entry });
        }
    }
    for library in &libraries {
        // A running job keeps the file that it has loaded, and a starting one never sees a part.
        files::replace(&target(library), fs::read(library).map_err(|cause| Error::reading(library, cause))?)?;
    }
    let registry = Registry::discover(plugin_path)?;
    for entry in &added {
        for other in registry
            .entries
            .iter()
            .filter(|other| other.kind == entry.kind && other.name == entry.name && other.path != entry.path)
        {
            tracing::warn!(
                "{} has the {} `{}` too; `sconce plugin list` shows which comes first",
                other.place(),
                entry.kind,
                entry.name
            );
        }
    }
    Ok(report("installed", &added))
}

/// Removes each library that has a component of that name, and so its other components too.
pub fn remove(name: &str) -> Result<Report> {
    let folder = home()?.join("plugins");
    let mut entries = installed(&folder);
    let mut files = Vec::from_iter(
        entries.iter().filter(|entry| entry.is_called(name)).filter_map(|entry| entry.path.clone()),
    );
    files.dedup();
    if files.is_empty() {
        let names = Vec::from_iter(entries.iter().map(|entry| &entry.name));
        let help = if names.is_empty() { "nothing is".to_owned() } else { options::suggest(name, &names) };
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
