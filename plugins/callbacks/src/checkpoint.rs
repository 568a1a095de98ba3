//! Decides when to save, and which checkpoints are worth keeping. The host does the writing.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use sconce_plugin::options::require;
use sconce_plugin::{Callback, Component, Context, Description, Event, Hook, Request, Result, State};
use serde::{Deserialize, Serialize};

use crate::monitor::{Mode, Monitor};

const STATE_VERSION: u32 = 1;

/// Saves `last` at intervals, and keeps the best checkpoints by a metric.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The metric that ranks checkpoints. By default `val_loss`; with no validation, the latest are kept.
    monitor: Option<String>,
    /// Whether the lowest or the highest value is best.
    #[serde(default)]
    mode: Mode,
    /// How many checkpoints to keep beside `last`; -1 keeps all.
    #[serde(default = "one")]
    save_top_k: i64,
    /// Save after every this many epochs; 0 for never. By default 1, unless another interval is set.
    every_n_epochs: Option<u64>,
    /// Save after every this many optimizer steps.
    every_n_train_steps: Option<NonZeroU64>,
    /// Save when this many seconds have passed since the last save.
    train_time_interval: Option<f64>,
}

fn one() -> i64 {
    1
}

struct Checkpoint {
    options: Options,
    monitor: Option<Monitor>,
    interval: Option<Duration>,
    saved_at: Instant,
    ranking: Ranking,
}

#[derive(Default, Deserialize, Serialize)]
struct Ranking {
    /// What the costs measure, since they cannot be compared with those of another metric.
    by: Option<(String, Mode)>,
    /// The cost and the step of each kept checkpoint, best first.
    kept: Vec<(f64, u64)>,
}

impl Component for Checkpoint {
    type Options = Options;

    fn new(options: Options, context: &Context) -> Result<Self> {
        require(options.save_top_k >= -1, "save_top_k", "-1 or more", options.save_top_k)?;
        let seconds = options.train_time_interval;
        let interval = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        require(
            interval.is_some() == seconds.is_some(),
            "train_time_interval",
            "0 or more",
            seconds.unwrap_or(0.0),
        )?;

        let name = options.monitor.as_deref().or(context.validates().then_some("val_loss"));
        let monitor = name.map(|name| Monitor::new(name, options.mode, context.validates()));
        monitor.iter().try_for_each(|monitor| monitor.require_source(context.validates()))?;
        let ranking = Ranking { by: name.map(|name| (name.to_owned(), options.mode)), kept: Vec::new() };
        Ok(Self { options, monitor, interval, saved_at: Instant::now(), ranking })
    }
}

impl Checkpoint {
    fn is_due(&self, event: &Event<'_>) -> bool {
        let Options { every_n_epochs, every_n_train_steps, .. } = self.options;
        match event.hook {
            Hook::StepEnd => {
                every_n_train_steps.is_some_and(|steps| event.step % steps == 0)
                    || self.interval.is_some_and(|interval| self.saved_at.elapsed() >= interval)
            }
            Hook::EpochEnd => {
                let default = u64::from(every_n_train_steps.is_none() && self.interval.is_none());
                (event.epoch + 1).is_multiple_of(every_n_epochs.unwrap_or(default))
            }
            _ => false,
        }
    }

    /// Enters this step in the ranking. A tie goes to the earlier step.
    fn rank(&mut self, cost: f64, step: u64, requests: &mut Vec<Request>) {
        let kept = &mut self.ranking.kept;
        let room = usize::try_from(self.options.save_top_k).unwrap_or(usize::MAX);
        let place = kept.partition_point(|(other, _)| *other <= cost);
        if !cost.is_finite() || place >= room {
            return;
        }
        kept.insert(place, (cost, step));
        requests.push(Request::Keep);
        if place == 0 && self.monitor.is_some() {
            requests.push(Request::MarkBest);
        }
        requests.extend(kept.drain(room.min(kept.len())..).map(|(_, step)| Request::Delete(step)));
    }
}

impl Callback for Checkpoint {
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>> {
        let due = self.is_due(event);
        let mut requests = if due { vec![Request::Save] } else { Vec::new() };
        let cost = match &self.monitor {
            Some(monitor) => monitor.read(event)?.map(|value| self.options.mode.cost(value)),
            None => due.then_some(-(event.step as f64)),
        };
        if let Some(cost) = cost.filter(|_| self.ranking.kept.iter().all(|(_, step)| *step != event.step)) {
            self.rank(cost, event.step, &mut requests);
        }
        if !requests.is_empty() {
            self.saved_at = Instant::now();
        }
        Ok(requests)
    }

    fn describe(&self) -> Description {
        let best = match &self.ranking.by {
            Some((name, Mode::Min)) => format!("the lowest {name}"),
            Some((name, Mode::Max)) => format!("the highest {name}"),
            None => "the last".to_owned(),
        };
        Description::new().with("best", best)
    }

    fn state(&mut self) -> Result<Option<State>> {
        State::new(STATE_VERSION, &self.ranking).map(Some)
    }

    fn restore(&mut self, state: State) -> Result<()> {
        let saved: Ranking = state.value(STATE_VERSION)?;
        if saved.by == self.ranking.by {
            self.ranking = saved;
        } else {
            sconce_plugin::tracing::warn!(
                "checkpoints are ranked afresh from here on, and those that were kept so far stay on disk"
            );
        }
        Ok(())
    }
}

sconce_plugin::register!(Callback, "checkpoint", Checkpoint);
