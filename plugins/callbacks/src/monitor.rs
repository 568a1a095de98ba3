//! What callbacks that watch a metric have in common.

use schemars::JsonSchema;
use sconce_plugin::{Error, Event, Hook, Result, tracing};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Min,
    Max,
}

impl Mode {
    /// `value`, signed so that lower is better.
    pub fn cost(self, value: f64) -> f64 {
        if self == Self::Min { value } else { -value }
    }
}

/// A metric, and the moment at which it is fresh.
pub struct Monitor {
    pub name: String,
    hook: Hook,
}

impl Monitor {
    /// Training metrics are read when an epoch ends, and so is any metric of a run that never validates.
    pub fn new(name: &str, mode: Mode, validates: bool) -> Self {
        if mode == Mode::Min && ["_acc", "_auc", "_ap"].iter().any(|ending| name.ends_with(ending)) {
            tracing::warn!("the lowest `{name}` counts as the best; set `mode = \"max\"` for the highest");
        }
        let hook =
            if validates && !name.starts_with("train_") { Hook::ValidationEnd } else { Hook::EpochEnd };
        Self { name: name.to_owned(), hook }
    }

    pub fn read_at_epoch_end(&mut self, at_epoch_end: bool) {
        self.hook = if at_epoch_end { Hook::EpochEnd } else { Hook::ValidationEnd };
    }

    /// The metric, if this is the event at which to read it.
    pub fn read(&self, event: &Event<'_>) -> Result<Option<f64>> {
        // An epoch may end without a validation.
        let is_stale = || self.name.starts_with("val_") && event.metric("val_count").is_none();
        (event.hook == self.hook && !is_stale()).then(|| event.monitored(&self.name)).transpose()
    }

    /// Refuses a metric that can be seen never to come, before any time is spent on training.
    pub fn require_source(&self, validates: bool) -> Result<()> {
        let why = match self.name.split_once('_') {
            Some(("val", _)) if !validates => "the run has no validation",
            Some(("test", _)) => "the test split is not scored during training",
            _ => return Ok(()),
        };
        Err(Error::option("monitor", format!("cannot monitor `{}`: {why}", self.name))
            .with_help("monitor a metric that the run has, such as `train_loss`"))
    }
}
