//! The run folder: who may write to it, and what lies in it.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use sconce_plugin::{Error, Result};

use crate::config::resolve::Resolved;
use crate::{Config, Summary, files};

pub const CONFIG: &str = "config.toml";
const SUMMARY: &str = "summary.json";
pub const CHECKPOINTS: &str = "checkpoints";
/// Holds a run that is being overwritten, until the new one has a checkpoint or has ended.
pub const REPLACED: &str = ".replaced";
const LOCK: &str = ".lock";

/// All that `--overwrite` removes. The config goes last, since it is the proof that the rest is a run's.
const CONTENT: [&str; 5] = [SUMMARY, CHECKPOINTS, "metrics.csv", "tensorboard", CONFIG];

/// The first line of a run's config, which tells it from a user's own file of that name.
pub const MARK: &str =
    "# Written by Sconce, with every value resolved. `sconce fit` on this file repeats the run.";

/// A killed process may take a moment to die, and its successor may already be here.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// What to do with a run that the folder already holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub enum Existing {
    #[default]
    Refuse,
    Resume,
    Overwrite,
}

/// A run folder that this process alone may write to.
pub struct RunFolder {
    pub path: PathBuf,
    existing: Existing,
    /// Whether the folder was made here and nothing has been put in it yet.
    is_blank: bool,
    _lock: File,
}

impl RunFolder {
    /// Locks the folder and changes nothing in it.
    pub fn claim(resolved: &Resolved, existing: Existing) -> Result<Self> {
        let blame = |error: Error| resolved.config.blame("", error.at_option("output"));
        let (path, is_blank) = match &resolved.settings.output {
            Some(output) => {
                let is_new = !output.exists();
                fs::create_dir_all(&**output).map_err(|cause| blame(unwritable(output, cause)))?;
                (output.to_path_buf(), is_new)
            }
            None if existing == Existing::Resume => {
                return Err(Error::input("there is no `output`, so there is no folder to resume in")
                    .with_help("set `output` in the config, or pass `--set output=FOLDER`"));
            }
            None => (numbered(&resolved.config)?, true),
        };
        let folder = Self { _lock: lock(&path)?, path, existing, is_blank };

        let Some(found) = CONTENT.into_iter().rfind(|name| folder.path.join(name).symlink_metadata().is_ok())
        else {
            return Ok(folder);
        };
        let is_run = fs::read_to_string(folder.path.join(CONFIG)).is_ok_and(|text| text.starts_with(MARK));
        let shown = folder.path.display();
        match existing {
            Existing::Resume if found != CONFIG && folder.path.join(CHECKPOINTS).join("last").exists() => {
                Ok(folder)
            }
            _ if !is_run => {
                Err(Error::input(format!("{shown} holds a `{found}` that is not a run's, and would lose it"))
                    .with_help("choose another `output`"))
            }
            Existing::Refuse => Err(Error::input(format!("{shown} already holds a run"))
                .with_help("pass `--resume` to go on with it, or `--overwrite` to replace it")),
            _ => Ok(folder),
        }
    }

    /// Makes way for the run, once all that could refuse it has been checked.
    pub fn begin(&mut self, config: &Config) -> Result<()> {
        let replaced = self.path.join(REPLACED);
        files::remove(&replaced)?;
        if self.existing == Existing::Overwrite && self.path.join(CONFIG).exists() {
            fs::create_dir(&replaced).map_err(|cause| Error::writing(&replaced, cause))?;
            move_content(&self.path, &replaced)?;
        }
        files::remove(&self.path.join(SUMMARY))?;
        self.is_blank = false;
        // With its `output`, the file could not repeat the run: that folder is taken.
        let mut config = config.clone();
        config.put("output", serde_json::Value::Null)?;
        files::replace(&self.path.join(CONFIG), format!("{MARK}\n{}", config.to_toml()?))
    }

    /// Brings back the run that was being overwritten, if the new one has not yet taken its place.
    pub fn take_back(&self) -> Result<bool> {
        let replaced = self.path.join(REPLACED);
        if !replaced.exists() {
            return Ok(false);
        }
        CONTENT.iter().try_for_each(|name| files::remove(&self.path.join(name)))?;
        move_content(&replaced, &self.path)?;
        files::remove(&replaced).map(|()| true)
    }

    pub fn end(&self, summary: &Summary) -> Result<()> {
        files::remove(&self.path.join(REPLACED))?;
        files::replace(&self.path.join(SUMMARY), serde_json::to_string_pretty(summary)? + "\n")
    }
}

fn move_content(from: &Path, to: &Path) -> Result<()> {
    let mut present = CONTENT.iter().filter(|name| from.join(name).symlink_metadata().is_ok());
    present.try_for_each(|name| {
        fs::rename(from.join(name), to.join(name)).map_err(|cause| Error::writing(&to.join(name), cause))
    })
}

/// Refuses to write over a part of a run or of a checkpoint.
pub fn refuse_own_file(path: &Path) -> Result<()> {
    let is_of_run = CONTENT.iter().any(|name| path.ends_with(name)) && path.with_file_name(LOCK).exists();
    let is_of_checkpoint =
        ["manifest.json", "state.safetensors"].iter().all(|name| path.with_file_name(name).exists());
    if is_of_run || is_of_checkpoint {
        return Err(Error::input(format!("{} would overwrite a part of a run", path.display()))
            .with_help("choose another place"));
    }
    Ok(())
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if self.is_blank {
            _ = fs::remove_file(self.path.join(LOCK));
            _ = fs::remove_dir(&self.path);
        }
    }
}

/// Makes the next folder under `runs/<config name>/`. Jobs that start together get different ones.
fn numbered(config: &Config) -> Result<PathBuf> {
    let program = std::env::current_exe().ok();
    let name = config.file().or(program.as_deref()).and_then(Path::file_stem).unwrap_or("run".as_ref());
    let parent = path::absolute(Path::new("runs").join(name))?;
    let taken = fs::create_dir_all(&parent).and_then(|()| fs::read_dir(&parent));
    let taken = taken.map_err(|cause| unwritable(&parent, cause))?.flatten();
    let mut number =
        taken.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()).max().map_or(0, u64::from);
    loop {
        number += 1;
        let path = parent.join(number.to_string());
        match fs::create_dir(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|()| path.clone()).map_err(|cause| unwritable(&path, cause)),
        }
    }
}

/// The kernel drops the lock when its holder dies, however that happens.
fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(LOCK);
    let opened = File::options().create(true).append(true).open(&path);
    let mut file = opened.map_err(|cause| unwritable(folder, cause))?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(LOCK_PATIENCE / 100)
            }
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(&path).unwrap_or_default();
                return Err(Error::input(format!(
                    "{} is in use by another run (process {holder})",
                    folder.display()
                ))
                .with_help("wait for it to end, or choose another `output`"));
            }
            Err(TryLockError::Error(cause)) => {
                tracing::warn!(
                    "cannot lock {}, so nothing keeps a second run out: {cause}",
                    folder.display()
                );
                break;
            }
        }
    }
    file.set_len(0)
        .and_then(|()| write!(file, "{}", std::process::id()))
        .map_err(|cause| unwritable(folder, cause))?;
    Ok(file)
}

fn unwritable(folder: &Path, cause: std::io::Error) -> Error {
    Error::input(format!("cannot write to the run folder {}: {cause}", folder.display()))
}
