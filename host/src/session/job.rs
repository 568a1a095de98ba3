//! All that a caller brings to a piece of work.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sconce_plugin::{Error, Result, Split};

use super::Session;
use super::assembly::{Assembly, Own};
use crate::checkpoint::{Snapshot, store};
use crate::config::resolve::Resolved;
use crate::registry::Registry;
use crate::{Config, run_folder};

/// The sections that are needed outside training.
const FOR_SCORING: [&str; 6] = ["accelerator", "strategy", "sampler", "eval_sampler", "data", "model"];

#[derive(Clone, Default)]
pub struct Job {
    pub config: Config,
    pub plugin_path: Vec<PathBuf>,
    pub own: Own,
    /// The state to start from.
    pub start: Option<Snapshot>,
}

impl Job {
    /// A run folder with its checkpoint `best`, `last` or a path; a checkpoint folder; or a config.
    pub fn from_run(run: &Path, checkpoint: Option<&Path>) -> Result<Self> {
        let is_folder = run.metadata().map_err(|cause| Error::reading(run, cause))?.is_dir();
        let link = checkpoint
            .map_or(Some("best"), |given| ["best", "last"].into_iter().find(|link| given == Path::new(link)));
        let has_run = run.join(run_folder::CONFIG).exists() || run.join(run_folder::CHECKPOINTS).exists();
        let start = match (checkpoint, link) {
            (Some(path), None) => Some(Snapshot::open(path)?),
            (_, Some(link)) if has_run => Some(Snapshot::read(&store::locate(run, link)?)?),
            (None, _) if is_folder => Some(Snapshot::read(run)?),
            (None, _) => None,
            (Some(link), _) => {
                return Err(Error::input(format!(
                    "{} is not a run folder, so it has no `{}`",
                    run.display(),
                    link.display()
                )));
            }
        };
        let config = match start.as_ref().and_then(|start| start.record.as_ref()) {
            _ if !is_folder => Config::load(run)?,
            Some(record) if !run.join(run_folder::CONFIG).exists() => {
                Config::from_values(record.config.clone())
            }
            _ => Config::load(run.join(run_folder::CONFIG))?,
        };
        Ok(Self { config, start, ..Self::default() })
    }

    /// Checks the options of `sections`, and reads no data.
    pub fn assemble(&self, sections: &[&str]) -> Result<Assembly> {
        let resolved = Resolved::new(self.config.clone())?;
        for required in ["data", "model"].into_iter().filter(|section| sections.contains(section)) {
            resolved.config.name_of(required)?;
        }
        Assembly::new(resolved, Arc::new(Registry::discover(&self.plugin_path)?), self.own.clone(), sections)
    }

    /// A session for scoring or predicting, which never runs on weights that were only just drawn.
    pub fn open_trained(&self, splits: &[Split]) -> Result<Session> {
        let session = Session::open(self.assemble(&FOR_SCORING)?, splits, self.start.as_ref())?;
        if !session.has_given_weights {
            return Err(Error::input("the model has no trained weights")
                .with_help("name a run folder, or give `--ckpt` or `trainer.init_from` a checkpoint"));
        }
        Ok(session)
    }
}
