//! Linear warm-up, then half a cosine down to a floor.

use std::f64::consts::PI;

use schemars::JsonSchema;
use sconce_plugin::options::require;
use sconce_plugin::{Component, Context, Description, Result, Schedule, tracing};
use serde::Deserialize;

/// Linear warm-up to `optimizer.lr`, then half a cosine down to `min_lr`, where the rate stays.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// Steps over which the rate climbs to its peak.
    #[serde(default)]
    warmup_steps: u64,
    /// The floor.
    #[serde(default)]
    min_lr: f64,
    /// The step at which the floor is reached. By default, the length of the run.
    max_steps: Option<u64>,
}

struct Cosine {
    lr: f64,
    min_lr: f64,
    warmup_steps: u64,
    max_steps: u64,
}

impl Component for Cosine {
    type Options = Options;

    fn new(Options { warmup_steps, min_lr, max_steps }: Options, context: &Context) -> Result<Self> {
        let lr = context.peak_lr()?;
        require(
            (0.0..=lr).contains(&min_lr),
            "min_lr",
            &format!("between 0 and `optimizer.lr` ({lr})"),
            min_lr,
        )?;
        let max_steps = max_steps.map_or_else(|| context.total_steps(), Ok)?;
        if warmup_steps > max_steps {
            tracing::warn!("the warm-up of {warmup_steps} steps is longer than the schedule's {max_steps}");
        }
        Ok(Self { lr, min_lr, warmup_steps, max_steps })
    }
}

impl Schedule for Cosine {
    fn lr_at(&self, step: u64) -> f64 {
        let Some(decayed) = step.checked_sub(self.warmup_steps) else {
            return self.lr * (step + 1) as f64 / self.warmup_steps as f64;
        };
        let length = self.max_steps.saturating_sub(self.warmup_steps).max(1);
        // Past its end a cosine would climb again.
        let angle = PI * (decayed.min(length) as f64 / length as f64);
        self.min_lr + (self.lr - self.min_lr) * (1.0 + angle.cos()) / 2.0
    }

    fn describe(&self) -> Description {
        Description::new()
            .with("lr", self.lr)
            .with("min_lr", self.min_lr)
            .with("warmup_steps", self.warmup_steps)
            .with("max_steps", self.max_steps)
    }
}

sconce_plugin::register!(Schedule, "cosine-schedule", Cosine);
