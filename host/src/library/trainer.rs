//! The trainer that a program builds.

use std::path::{Path, PathBuf};

use sconce_plugin::internal::abi;
use sconce_plugin::{Callback, Error, Model, Optimizer, Result, Schedule, Split, Tensors};

use super::program::Built;
use super::{Data, own};
use crate::checkpoint::Snapshot;
use crate::ranks::{self, Done, Work};
use crate::run_folder::Existing;
use crate::session::Job;
use crate::session::assembly::Own;
use crate::training::Manner;
use crate::{Config, Metrics, Status, Summary, logs};

/// Trains, scores and predicts. It keeps its state from one call to the next.
///
/// A component that is handed to it takes the place of the one that the config names.
pub struct Trainer {
    job: Job,
    own: Own,
    callbacks: Vec<abi::ComponentRef>,
    manner: Manner,
    summary: Option<Summary>,
}

impl Trainer {
    /// A trainer for `config`. Nothing is checked or loaded until it is put to work.
    pub fn new(config: Config) -> Self {
        let job = Job { config, ..Job::default() };
        Self { job, own: Own::new(), callbacks: Vec::new(), manner: Manner::default(), summary: None }
    }

    /// Uses the program's own model.
    #[must_use]
    pub fn model(mut self, model: impl Model) -> Self {
        self.job.brought.model = None;
        self.with("model", own::<dyn Model>(Box::new(model)))
    }

    /// Uses the model that a builder of the [`Program`](crate::Program) makes of `arguments`, in each rank's
    /// own process.
    #[must_use]
    pub fn built_model(mut self, name: &str, arguments: serde_json::Value) -> Self {
        self.own.remove("model");
        self.job.brought.model = Some(Built { name: name.to_owned(), arguments });
        self
    }

    /// Uses the program's own optimizer. Its rate is still `optimizer.lr`, which is then 1 by default.
    #[must_use]
    pub fn optimizer(self, optimizer: impl Optimizer) -> Self {
        self.with("optimizer", own::<dyn Optimizer>(Box::new(optimizer)))
    }

    /// Uses the program's own schedule.
    #[must_use]
    pub fn schedule(self, schedule: impl Schedule) -> Self {
        self.with("schedule", own::<dyn Schedule>(Box::new(schedule)))
    }

    /// Adds a callback of the program's own, after those of the config.
    #[must_use]
    pub fn callback(mut self, callback: impl Callback) -> Self {
        self.callbacks.push(own::<dyn Callback>(Box::new(callback)));
        self
    }

    /// Searches a folder for plugins, before the usual places.
    #[must_use]
    pub fn plugin_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.job.plugin_path.push(folder.into());
        self
    }

    /// Goes on from the last checkpoint in `output`, if there is one.
    #[must_use]
    pub fn resume(mut self) -> Self {
        self.manner.existing = Existing::Resume;
        self
    }

    /// Replaces the run that `output` holds.
    #[must_use]
    pub fn overwrite(mut self) -> Self {
        self.manner.existing = Existing::Overwrite;
        self
    }

    /// Has SIGINT, SIGTERM, SIGUSR1 and SIGHUP save and stop a fit. Outside one they end the process.
    #[must_use]
    pub fn catch_signals(mut self) -> Self {
        self.manner.catches_signals = true;
        self
    }

    fn with(mut self, section: &str, component: abi::ComponentRef) -> Self {
        self.own.insert(section.to_owned(), component);
        self
    }

    /// The config, to change between calls.
    pub fn config_mut(&mut self) -> &mut Config {
        &mut self.job.config
    }

    /// Trains. Called again, with a higher limit, it goes on where it was, in the same run folder.
    ///
    /// After a failure it falls back to that folder's last checkpoint.
    pub fn fit(&mut self, data: impl Into<Data>) -> Result<&Summary> {
        let _logger = logs::fallback();
        let (mut job, mut manner) = (self.job(data.into())?, self.manner);
        if let Some(earlier) = &self.summary {
            job.config.set("output", &earlier.output)?;
            manner.existing = Existing::Resume;
        }
        let Done { summary, snapshot, failure, .. } = ranks::perform(&job, &Work::Fit(manner));
        if summary.is_some() {
            (self.summary, self.job.start) = (summary, snapshot.filter(|_| failure.is_none()));
        }
        failure.map_or(Ok(()), Err)?;
        self.summary.as_ref().ok_or_else(|| Error::failure("the fit gave no summary"))
    }

    /// Scores the present weights on the validation split.
    pub fn validate(&self, data: impl Into<Data>) -> Result<Metrics> {
        Ok(self.perform(data.into(), &Work::Score(Split::Val))?.metrics)
    }

    /// Scores the present weights on the test split.
    pub fn test(&self, data: impl Into<Data>) -> Result<Metrics> {
        Ok(self.perform(data.into(), &Work::Score(Split::Test))?.metrics)
    }

    /// The model's named outputs for the whole predict split, in its order.
    pub fn predict(&self, data: impl Into<Data>) -> Result<Tensors> {
        Ok(self.perform(data.into(), &Work::Outputs)?.outputs)
    }

    /// Takes the weights of a checkpoint, of a safetensors file, or of a run folder's best checkpoint.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let Snapshot { source, weights, mut states, .. } = Snapshot::open(path.as_ref())?.joined()?;
        states.retain(|key, _| key == "data" || key == "model");
        self.job.start = Some(match self.job.start.take() {
            Some(present) if present.record.is_some() => {
                Snapshot { source, weights, folder: None, ..present }
            }
            _ => Snapshot { states, ..Snapshot::new(source, weights) },
        });
        Ok(())
    }

    /// How the latest fit ended; nothing before the first.
    pub fn status(&self) -> Option<Status> {
        self.summary.as_ref().map(|summary| summary.status)
    }

    /// Whether the latest fit reached its limit, or was stopped early by a callback.
    pub fn finished(&self) -> bool {
        matches!(self.status(), Some(Status::Finished | Status::StoppedEarly))
    }

    /// The summary of the latest fit, with its metrics, its step and its best checkpoint.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    /// The present weights by name, on the CPU.
    pub fn weights(&self) -> Result<&Tensors> {
        Ok(&self.state()?.weights)
    }

    /// The tensors of the optimizer's state by name, on the CPU.
    pub fn optimizer_state(&self) -> Result<Tensors> {
        Ok(self.state()?.states.get("optimizer").map(|(_, state)| state.tensors.clone()).unwrap_or_default())
    }

    fn state(&self) -> Result<&Snapshot> {
        let none =
            || Error::input("the trainer has no weights yet").with_help("call `fit` or `load_weights`");
        self.job.start.as_ref().ok_or_else(none)
    }

    fn perform(&self, data: Data, work: &Work) -> Result<Done> {
        let _logger = logs::fallback();
        ranks::perform(&self.job(data)?, work).succeeded()
    }

    fn job(&self, data: Data) -> Result<Job> {
        let mut job = self.job.clone();
        self.own.iter().try_for_each(|(section, component)| job.adopt(section, component.clone()))?;
        if job.brought.model.is_some() {
            job.mark_as_own("model")?;
        }
        for callback in &self.callbacks {
            job.adopt(&format!("callbacks.{}", job.config.tables_of("callbacks").len()), callback.clone())?;
        }
        data.hand_to(&mut job).map(|()| job)
    }
}
