//! All that a caller brings to a piece of work.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sconce_plugin::{Error, Result};

use super::assembly::{Assembly, Own};
use super::{Rig, Session};
use crate::checkpoint::{Snapshot, store};
use crate::config::resolve::Resolved;
use crate::library::Brought;
use crate::ranks::World;
use crate::ranks::spawned::Parent;
use crate::registry::Registry;
use crate::{Config, run_folder};

/// The sections that are needed outside training.
pub const FOR_SCORING: [&str; 6] = ["accelerator", "strategy", "sampler", "eval_sampler", "data", "model"];

#[derive(Clone, Default)]
pub struct Job {
    pub config: Config,
    pub plugin_path: Vec<PathBuf>,
    pub own: Own,
    /// The state to start from.
    pub start: Option<Snapshot>,
    pub brought: Brought,
    /// The process that started this one as a rank.
    pub parent: Option<Parent>,
    /// Whether the process does nothing else.
    pub owns_process: bool,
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
            (None, _) if run.join("1").join(run_folder::CONFIG).exists() => {
                return Err(Error::input(format!("{} is a folder of runs", run.display()))
                    .with_help(format!("name one, such as {}", run.join("1").display())));
            }
            (None, _) if run.extension().is_some_and(|extension| extension == "safetensors") => {
                return Err(Error::input(format!("{} holds weights, and no config", run.display()))
                    .with_help("name a config or a run, and pass this file to `--ckpt`"));
            }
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
        Assembly::new(resolved, Arc::new(Registry::discover(&self.plugin_path)?), sections)
    }

    /// The program's own components, with those that this process must build for itself.
    pub fn own_components(&self) -> Result<Own> {
        let seed = self.config.get("seed").and_then(serde_json::Value::as_u64).unwrap_or_default();
        Ok(self.own.clone().into_iter().chain(self.brought.components(seed)?).collect())
    }

    /// A rig for work that stays in this process, whatever the strategy could start.
    pub fn rig_alone(&self, sections: &[&str]) -> Result<Rig> {
        let mut rig = Rig::new(self.assemble(sections)?)?;
        rig.assembly.own = self.own_components()?;
        rig.activate(World::alone(&rig.strategy), 0, 1).map(|()| rig)
    }

    /// The trained model, in this process and with no data read.
    pub fn open_alone(&self) -> Result<Session> {
        Session::open_trained(self.rig_alone(&FOR_SCORING)?, &[], self.start.as_ref())
    }
}
