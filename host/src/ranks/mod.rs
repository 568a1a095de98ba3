//! Does a piece of work on all the ranks that its strategy has, and comes back with one answer.

pub mod agreement;
mod parcel;
pub mod spawned;
mod world;

use std::path::PathBuf;

pub use parcel::{file_under, filed_under};
use sconce_plugin::{Ability, Error, Launch, Result, Role, Split, Starts, Tensors};
use serde::{Deserialize, Serialize};
pub use world::World;

use self::spawned::Post;
use crate::checkpoint::Snapshot;
use crate::config::resolve::SECTIONS;
use crate::session::{FOR_SCORING, Job, Rig, Session};
use crate::signals::Signals;
use crate::training::{self, Manner};
use crate::{Metrics, Summary, logs, predict};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Work {
    Fit(Manner),
    Score(Split),
    /// Predictions in a file, with an output of the model's in place of the probabilities.
    Write {
        to: PathBuf,
        output: Option<String>,
    },
    /// The model's outputs for the predict split, in memory.
    Outputs,
}

/// What came of a piece of work. Each kind fills its own fields.
#[derive(Default)]
pub struct Done {
    /// A fit that failed in its loop still has one.
    pub summary: Option<Summary>,
    pub snapshot: Option<Snapshot>,
    pub metrics: Metrics,
    pub rows: usize,
    pub outputs: Tensors,
    pub failure: Option<Error>,
    /// Whether another process of the job is the one to tell the user of all this.
    pub is_told_elsewhere: bool,
}

impl Done {
    pub fn failed(error: Error) -> Self {
        Self { failure: Some(error), ..Self::default() }
    }

    pub fn succeeded(mut self) -> Result<Self> {
        self.failure.take().map_or(Ok(self), Err)
    }
}

pub fn perform(job: &Job, work: &Work) -> Done {
    let sections =
        if let Work::Fit(_) = work { &SECTIONS.map(|(section, _)| section)[..] } else { &FOR_SCORING };
    let prepared = job.assemble(sections).and_then(Rig::new).and_then(|rig| {
        let starts = if job.parent.is_some() { Starts::Nothing } else { rig.strategy.starts()? };
        if let (Work::Fit(_), true) =
            (work, starts != Starts::Nothing && rig.strategy.abilities()?.contains(&Ability::Rehearses))
        {
            let _quiet = logs::silence();
            Session::open(job.rig_alone(sections)?, &[Split::Train], None, true)?;
        }
        let post = (starts != Starts::Nothing)
            .then(|| Post::new(job, work, starts, rig.strategy.name()))
            .transpose()?;
        Ok((rig, post))
    });
    let (mut rig, post) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return Done::failed(error),
    };

    let mut launch = Launch::default();
    launch.command = post.iter().flat_map(Post::command).collect();
    (launch.is_spawned, launch.owns_process) = (job.parent.is_some(), job.owns_process);
    let accelerator = rig.accelerator.clone();
    let (strategy, mut world) = (rig.strategy.clone(), World::alone(&rig.strategy));
    let done = strategy.launch(&launch).and_then(|role| match (role, &post) {
        (Role::Rank { local_rank, local_size }, _) => {
            world = World::of(&strategy)?;
            logs::set_rank(world.rank);
            rig.activate(world.clone(), local_rank, local_size)?;
            as_rank(job, rig, work)
        }
        (Role::Supervisor, Some(post)) => supervise(&world, post, work, job.owns_process),
        _ => Err(Error::failure(format!(
            "strategy `{}` gives this process a role that it cannot take",
            strategy.name()
        ))),
    });

    let mut done = done.unwrap_or_else(Done::failed);
    done.is_told_elsewhere = world.rank > 0;
    if let (Some(parent), 0) = (&job.parent, world.rank) {
        done.failure = parent.answer(&done).err().or(done.failure.take());
    }
    if let Some(ending) = world.finish(done.failure.take()) {
        // A child that failed before it could join the job has left its error in the post.
        let early = post.as_ref().and_then(Post::early_failure);
        (done.failure, done.is_told_elsewhere) =
            (Some(early.unwrap_or(ending.cause)), ending.is_told_elsewhere);
    }
    done.failure = done.failure.map(|failure| match accelerator.advise(failure.message()) {
        Ok(Some(advice)) => failure.with_help(advice),
        _ => failure,
    });
    done
}

fn as_rank(job: &Job, mut rig: Rig, work: &Work) -> Result<Done> {
    agreement::on_config(&rig, work)?;
    rig.assembly.own = job.own_components()?;
    let open = |rig: Rig, split| {
        let start = rig.world.share(job.start.clone())?;
        Session::open_trained(rig, &[split], start.as_ref())
    };
    Ok(match work {
        Work::Fit(manner) => training::fit(rig, job, *manner)?,
        Work::Score(split) => Done {
            metrics: open(rig, *split)?.score(*split, || false)?.unwrap_or_default(),
            ..Done::default()
        },
        Work::Write { to, output } => {
            let file = (rig.world.rank == 0).then(|| predict::File::create(to)).transpose()?;
            Done {
                rows: predict::write(&open(rig, Split::Predict)?, file, output.as_deref())?,
                ..Done::default()
            }
        }
        Work::Outputs => Done { outputs: predict::collect(&open(rig, Split::Predict)?)?, ..Done::default() },
    })
}

/// Waits for the ranks, passes on a signal to them, and takes what rank 0 has posted.
fn supervise(world: &World, post: &Post, work: &Work, owns_process: bool) -> Result<Done> {
    let signals = if let Work::Fit(Manner { catches_signals: true, .. }) = work {
        Signals::catch(owns_process)?
    } else {
        Signals::default()
    };
    let failure = loop {
        match world.strategy.supervise(signals.received().is_some()) {
            Ok(false) => {}
            over => break world.finish(over.err()).map(|ending| ending.cause),
        }
    };
    let answer = post.answer();
    if let (Some(signal), Err(_)) = (signals.received(), &answer) {
        // The ranks had not yet come to their loop, so the signal has ended them, as it would one process.
        signal_hook::low_level::emulate_default_handler(signal)?;
    }
    let mut done = match failure {
        Some(cause) => Done { summary: answer.ok().and_then(|done| done.summary), ..Done::failed(cause) },
        None => answer?,
    };
    if let Some(summary) = &mut done.summary {
        summary.signal = summary.signal.map(|theirs| signals.received().unwrap_or(theirs));
    }
    Ok(done)
}
