//! The `checkpoints` folder of a run: which checkpoints stay, and the links `last` and `best`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use sconce_plugin::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::pieces::Seal;
use crate::files;
use crate::run_folder::{CHECKPOINTS, REPLACED};

const PREFIX: &str = "step-";
const PARTIAL: &str = ".partial";

/// The checkpoints that are worth their space. Each is held by a callback, named by its key.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Retention {
    /// The folder of the latest checkpoint.
    pub last: Option<String>,
    pub best: Option<(String, u64)>,
    pub kept: BTreeSet<(String, u64)>,
}

impl Retention {
    pub fn best_folder(&self) -> Option<String> {
        self.best.as_ref().map(|(_, step)| folder_name(*step, true)).or_else(|| self.last.clone())
    }
}

/// A step whose validation was interrupted is saved again once that is done, so it needs two names.
pub fn folder_name(step: u64, is_validated: bool) -> String {
    format!("{PREFIX}{step}{}", if is_validated { "" } else { "-unvalidated" })
}

/// The link `last` or `best` of a run. With no best checkpoint, that is the last.
pub fn locate(run: &Path, link: &str) -> Result<PathBuf> {
    let candidates = [link, "last"].map(|name| run.join(CHECKPOINTS).join(name));
    candidates.into_iter().find(|path| path.symlink_metadata().is_ok()).ok_or_else(|| {
        Error::input(format!("{} has no checkpoint", run.display()))
            .with_help("the run ended before its first save, or had `enable_checkpointing = false`")
    })
}

/// The checkpoint to resume from, if the run has one.
pub fn latest(run: &Path) -> Option<PathBuf> {
    // A folder has its name only once it is whole, so it can be trusted even if its link was never made.
    locate(run, "last").ok().or_else(|| {
        let order = |name: &str| {
            let number = name.strip_prefix(PREFIX)?;
            Some((number.split('-').next()?.parse::<u64>().ok()?, !number.contains('-')))
        };
        let found = fs::read_dir(run.join(CHECKPOINTS)).ok()?.flatten();
        let found = found.filter_map(|entry| Some((order(entry.file_name().to_str()?)?, entry.path())));
        found.max().map(|(_, path)| path)
    })
}

/// Writes checkpoints. Flushing one to disk overlaps with the training that follows it.
pub struct Store {
    run: PathBuf,
    flushing: Option<JoinHandle<Result<()>>>,
}

impl Store {
    /// Finishes whatever a killed process left half done.
    pub fn open(run: &Path, retention: &Retention) -> Result<Self> {
        let folder = run.join(CHECKPOINTS);
        if let (Some(last), true) = (&retention.last, folder.is_dir()) {
            // A copy that followed links has made them folders, which cannot be swapped.
            for (link, name) in [("last", Some(last.clone())), ("best", retention.best_folder())] {
                let (link, target) = (folder.join(link), folder.join(name.unwrap_or_default()));
                if link.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                    files::remove(&folder.join(PARTIAL))?;
                    let aside = if target.exists() { folder.join(PARTIAL) } else { target };
                    fs::rename(&link, aside).map_err(|cause| Error::writing(&link, cause))?;
                }
            }
            settle(&folder, retention)?;
        }
        Ok(Self { run: run.to_owned(), flushing: None })
    }

    /// Makes the empty folder that the next checkpoint is written in.
    pub fn begin(&mut self) -> Result<PathBuf> {
        self.wait()?;
        let partial = self.run.join(CHECKPOINTS).join(PARTIAL);
        files::remove(&partial)?;
        fs::create_dir_all(&partial).map_err(|cause| Error::writing(&partial, cause))?;
        Ok(partial)
    }

    /// Completes what was begun, given how the ranks' shards went. Returns once the tensors are free to change again.
    pub fn save(
        &mut self,
        snapshot: &Snapshot,
        shards: Result<Vec<Seal>>,
        retention: &Retention,
    ) -> Result<()> {
        let (run, retention) = (self.run.clone(), retention.clone());
        let folder = run.join(CHECKPOINTS);
        let (partial, whole) =
            (folder.join(PARTIAL), folder.join(retention.last.as_deref().unwrap_or_default()));
        let written = shards
            .and_then(|shards| snapshot.write(&partial, shards))
            .inspect_err(|_| _ = files::remove(&partial))?;

        let flush = move || {
            // The logs first: a checkpoint must not outlive the rows that led up to it.
            let flushed =
                logs_of(&run).iter().chain(&written).chain([&partial]).try_for_each(|path| files::sync(path));
            flushed.inspect_err(|_| _ = files::remove(&partial))?;
            files::remove(&whole)?;
            fs::rename(&partial, &whole).map_err(|cause| Error::writing(&whole, cause))?;
            settle(&folder, &retention)?;
            files::remove(&run.join(REPLACED))
        };
        self.flushing = Some(thread::Builder::new().name("checkpoint".to_owned()).spawn(flush)?);
        Ok(())
    }

    /// Reports a flush that has failed, without waiting for one that goes on.
    pub fn poll(&mut self) -> Result<()> {
        if self.flushing.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    /// Returns once the latest checkpoint is on disk.
    pub fn wait(&mut self) -> Result<()> {
        let Some(flushing) = self.flushing.take() else { return Ok(()) };
        flushing.join().unwrap_or_else(|_| Err(Error::failure("flushing a checkpoint panicked")))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        _ = self.wait();
    }
}

/// Points the links at their checkpoints, and only when that is on disk removes those that nothing holds.
fn settle(folder: &Path, retention: &Retention) -> Result<()> {
    let mut held: BTreeSet<_> = retention.kept.iter().map(|(_, step)| folder_name(*step, true)).collect();
    let best = retention.best_folder().filter(|best| folder.join(best).exists()).or(retention.last.clone());
    for (name, target) in [("last", retention.last.clone()), ("best", best)] {
        let (Some(target), link, fresh) = (target, folder.join(name), folder.join(".link")) else { continue };
        if !fs::read_link(&link).is_ok_and(|old| old == Path::new(&target)) {
            files::remove(&fresh)?;
            symlink(&target, &fresh)
                .and_then(|()| fs::rename(&fresh, &link))
                .map_err(|cause| Error::writing(&link, cause))?;
        }
        held.insert(target);
    }
    files::sync(folder)?;

    files::remove(&folder.join(PARTIAL))?;
    for entry in fs::read_dir(folder).map_err(|cause| Error::writing(folder, cause))?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let step = name.strip_prefix(PREFIX).map(|rest| rest.trim_end_matches("-unvalidated"));
        if step.is_some_and(|step| step.parse::<u64>().is_ok()) && !held.contains(&name) {
            // Renamed first, so that a half-removed checkpoint never has a checkpoint's name.
            fs::rename(entry.path(), folder.join(PARTIAL))
                .map_err(|cause| Error::writing(&entry.path(), cause))?;
            files::remove(&folder.join(PARTIAL))?;
        }
    }
    Ok(())
}

/// The files that callbacks have written, in the run folder and one level below it.
fn logs_of(run: &Path) -> Vec<PathBuf> {
    let list = |folder: &Path| -> Vec<_> {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    };
    let mut paths = list(run);
    paths.retain(|path| !path.ends_with(CHECKPOINTS));
    paths.extend(paths.clone().iter().flat_map(|path| list(path)));
    let is_log = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        (name.ends_with(".csv") || name.contains("tfevents")) && fs::File::open(path).is_ok()
    };
    paths.into_iter().filter(|path| path.is_file()).filter(is_log).collect()
}
