//! Training, from a config to a run folder and its summary.

mod callbacks;
pub mod changes;
mod display;
pub mod plan;
pub mod progress;
mod run;
pub mod step;
pub mod summary;

use std::path::Path;

use callbacks::Callbacks;
use display::Display;
use plan::Plan;
use progress::Progress;
use sconce_plugin::{Error, Result, Split};
use step::Stepper;
use summary::{Status, Summary};

use crate::checkpoint::store::{self, Store};
use crate::checkpoint::{Record, Snapshot};
use crate::config::resolve::SECTIONS;
use crate::files;
use crate::run_folder::{CHECKPOINTS, Existing, RunFolder, SUMMARY};
use crate::session::assembly::Assembly;
use crate::session::{Job, Session};
use crate::signals::Signals;

/// What the caller of a fit chooses, beyond the config.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub existing: Existing,
    pub catches_signals: bool,
    /// End by scoring the best checkpoint on the test split.
    pub tests_best: bool,
}

/// A run that got as far as its loop.
pub struct Outcome {
    pub summary: Summary,
    /// Its last state, or what made it fail.
    pub end: Result<Snapshot>,
}

/// Trains. An error here comes before anything in the run folder has changed.
pub fn fit(job: &Job, manner: Manner) -> Result<Outcome> {
    let mut assembly = job.assemble(&SECTIONS.map(|(section, _)| section))?;
    let mut folder = RunFolder::claim(&assembly.resolved, manner.existing)?;
    let mut start = job.start.clone();
    if manner.existing == Existing::Resume && start.as_ref().is_none_or(|start| start.record.is_none()) {
        start = store::latest(&folder.path).map(|path| Snapshot::read(&path)).transpose()?.or(start);
    }
    assembly.facts.run_folder = Some(folder.path.clone());
    let mut training = Training::new(assembly, start.as_ref())?;
    drop(start);

    let signals = if manner.catches_signals { Signals::catch()? } else { Signals::default() };
    folder.begin(&training.session.assembly.resolved.config)?;
    let mut ending = training.train(&folder.path, &signals);
    let end = ending.clone().and_then(|_| training.snapshot());
    if manner.tests_best && matches!(ending, Ok(None)) {
        ending = training.test_best(&folder.path, &signals);
    }
    let summary = training.summary(&folder.path, &ending);
    let written =
        files::replace(&folder.path.join(SUMMARY), &(serde_json::to_string_pretty(&summary)? + "\n"));
    Ok(Outcome { summary, end: ending.and(written).and(end) })
}

/// All the components of a fit, and where it stands.
pub struct Training {
    pub session: Session,
    pub plan: Plan,
    stepper: Stepper,
    callbacks: Callbacks,
    progress: Progress,
}

impl Training {
    /// Makes and restores everything, and writes nothing.
    pub fn new(assembly: Assembly, start: Option<&Snapshot>) -> Result<Self> {
        let record = start.and_then(|start| start.record.as_ref());
        record.iter().try_for_each(|record| changes::refuse_in_config(record, &assembly.resolved.config))?;
        let mut session = Session::open(assembly, &[Split::Train, Split::Val, Split::Test], start)?;
        let options = &session.assembly.resolved.trainer;
        let plan =
            Plan::new(options, &session.dataset).map_err(|error| session.assembly.blame("trainer", error))?;
        if options.max_epochs.is_none() && plan.limits.epochs.is_some() {
            tracing::warn!(
                "neither `trainer.max_epochs` nor `trainer.max_steps` is set, so the run has 1000 epochs"
            );
        }
        if session.dataset.size(Split::Val).batches == 0
            && options.batches(Split::Val, 1).map_or(true, |limit| limit > 0)
        {
            tracing::warn!(
                "there is no validation data, so nothing is validated; `trainer.limit_val_batches = 0` says that this is meant"
            );
        }
        let stepper = Stepper::new(&mut session, plan.total_steps())?;
        session.assembly.facts.validates = plan.val_batches > 0;
        let callbacks = Callbacks::new(&mut session.assembly)?;

        let mut training = Self { session, plan, stepper, callbacks, progress: Progress::default() };
        start.zip(record).map_or(Ok(()), |(start, record)| training.resume(start, record))?;
        Ok(training)
    }

    fn resume(&mut self, start: &Snapshot, record: &Record) -> Result<()> {
        let Session { assembly, dataset, .. } = &self.session;
        let config = &assembly.resolved.config;
        changes::refuse_in_data(record, dataset, &self.plan)?;
        for section in
            ["optimizer", "schedule", "callbacks"].into_iter().flat_map(|section| config.tables_of(section))
        {
            assembly.restore(&section, Some(start))?;
        }
        changes::warn(record, config, dataset, &self.stepper.rate.stamp(record.progress.step)?);
        (self.progress, self.callbacks.retention) = (record.progress.clone(), record.retention.clone());
        self.progress.stopped.take_if(|_| changes::lifts_stop(record, config, &self.plan));
        tracing::info!("resuming after step {}, from {}", record.progress.step, start.source);
        Ok(())
    }

    /// Returns the signal that interrupted it, if one did.
    fn train(&mut self, run: &Path, signals: &Signals) -> Result<Option<i32>> {
        let options = &self.session.assembly.resolved.trainer;
        let store =
            options.enable_checkpointing.then(|| Store::open(run, &self.callbacks.retention)).transpose()?;
        let display = Display::new(options.enable_progress_bar, self.plan, &self.progress);
        run::Loop { training: self, store, signals, display }.run()
    }

    fn test_best(&mut self, run: &Path, signals: &Signals) -> Result<Option<i32>> {
        if self.session.batches(Split::Test)? == 0 {
            return Ok(None);
        }
        let retention = &self.callbacks.retention;
        if self.session.assembly.resolved.trainer.enable_checkpointing
            && retention.best_folder() != retention.last
        {
            self.session.load(&Snapshot::read(&store::locate(run, "best")?)?)?;
        }
        let Some(metrics) = self.session.score(Split::Test, || signals.received().is_some())? else {
            return Ok(signals.received());
        };
        self.progress.running.latest.extend(metrics);
        Ok(None)
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let Session { assembly, dataset, .. } = &self.session;
        let record = Record {
            progress: self.progress.clone(),
            retention: self.callbacks.retention.clone(),
            config: assembly.resolved.config.values().clone(),
            schema: dataset.schema.clone(),
            fingerprint: dataset.fingerprint.clone(),
            train_batches: self.plan.train_batches,
            schedule: self.stepper.rate.stamp(self.progress.step)?,
        };
        Ok(Snapshot { record: Some(record), ..self.session.snapshot()? })
    }

    fn summary(&self, run: &Path, ending: &Result<Option<i32>, Error>) -> Summary {
        let progress = &self.progress;
        let (status, reason, signal) = match ending {
            Err(error) => (Status::Failed, Some(error.message().to_owned()), None),
            Ok(Some(signal)) => (Status::Interrupted, None, Some(*signal)),
            Ok(None) if progress.stopped.is_some() => (Status::StoppedEarly, progress.stopped.clone(), None),
            Ok(None) => (Status::Finished, None, None),
        };
        let best = run.join(CHECKPOINTS).join("best");
        Summary {
            status,
            reason,
            signal,
            output: run.to_owned(),
            global_step: progress.step,
            epoch: progress.epoch,
            world_size: 1,
            steps_per_second: if progress.step == 0 {
                0.0
            } else {
                progress.step as f64 / progress.seconds.stepping()
            },
            peak_memory_bytes: vec![summary::peak_memory()],
            metrics: progress.running.latest.clone(),
            lr_sum: progress.lr_sum,
            best_checkpoint: best.canonicalize().ok(),
            seconds: progress.seconds,
        }
    }
}
