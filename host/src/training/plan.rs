//! The arithmetic of the loop: which batches make a step, when to validate, and when to stop.

use std::ops::Range;

use sconce_plugin::{Dataset, Error, Result, Split};

use super::progress::Progress;
use crate::config::settings::{Amount, TrainerOptions};

/// Lightning's limit for a run that names none.
const DEFAULT_EPOCHS: u64 = 1000;

#[derive(Clone, Copy)]
pub struct Plan {
    pub train_batches: usize,
    pub val_batches: usize,
    pub limits: Limits,
    accumulate: usize,
    /// Training batches between validations. More than an epoch has are counted across epochs.
    interval: u64,
    every_n_epochs: u64,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
}

impl Limits {
    pub fn new(max_epochs: Option<i64>, max_steps: Option<i64>) -> Self {
        let steps = max_steps.and_then(|steps| u64::try_from(steps).ok());
        let epochs = match max_epochs {
            Some(epochs) => u64::try_from(epochs).ok(),
            None => steps.is_none().then_some(DEFAULT_EPOCHS),
        };
        Self { epochs, steps }
    }

    pub fn is_above(self, other: Self) -> bool {
        let is_above =
            |this: Option<u64>, that: Option<u64>| this.unwrap_or(u64::MAX) > that.unwrap_or(u64::MAX);
        is_above(self.epochs, other.epochs) || is_above(self.steps, other.steps)
    }
}

impl Plan {
    pub fn new(options: &TrainerOptions, dataset: &Dataset) -> Result<Self> {
        let batches = |split| options.batches(split, dataset.size(split).batches);
        let (train_batches, val_batches) = (batches(Split::Train)?, batches(Split::Val)?);
        batches(Split::Test)?;
        if dataset.size(Split::Train).batches == 0 {
            return Err(Error::input("the data has no training examples"));
        } else if train_batches == 0 {
            return Err(Error::option(
                "limit_train_batches",
                "`limit_train_batches` leaves no batch to train on",
            ));
        }
        let interval = match options.val_check_interval {
            Amount::Count(count) => count,
            Amount::Fraction(fraction) => ((train_batches as f64 * fraction) as usize).max(1),
        };
        let every_n_epochs = options.check_val_every_n_epoch.get();
        if interval > train_batches && every_n_epochs > 1 {
            let fault = format!("`val_check_interval` is longer than an epoch's {train_batches} batches");
            return Err(Error::option("val_check_interval", fault)
                .with_help("lower it, or leave out `check_val_every_n_epoch`"));
        }
        let (limits, accumulate) =
            (Limits::new(options.max_epochs, options.max_steps), options.accumulate_grad_batches.get());
        Ok(Self { train_batches, val_batches, limits, accumulate, interval: interval as u64, every_n_epochs })
    }

    pub fn steps_per_epoch(&self) -> u64 {
        self.train_batches.div_ceil(self.accumulate) as u64
    }

    /// None for a run with no limit.
    pub fn total_steps(&self) -> Option<u64> {
        let by_epochs = self.limits.epochs.map(|epochs| epochs.saturating_mul(self.steps_per_epoch()));
        by_epochs.into_iter().chain(self.limits.steps).min()
    }

    pub fn is_over(&self, progress: &Progress) -> bool {
        self.limits.steps.is_some_and(|steps| progress.step >= steps)
            || self.limits.epochs.is_some_and(|epochs| progress.epoch >= epochs)
    }

    /// The batches of the next step. An epoch's last step may have fewer than the others.
    pub fn window(&self, progress: &Progress) -> Range<usize> {
        progress.batch..self.train_batches.min(progress.batch.saturating_add(self.accumulate))
    }

    pub fn validates_after(&self, epoch: u64, window: &Range<usize>) -> bool {
        let spans_epochs = self.interval > self.train_batches as u64;
        let before = if spans_epochs { epoch * self.train_batches as u64 } else { 0 };
        let intervals = |batch: usize| (before + batch as u64) / self.interval;
        (epoch + 1).is_multiple_of(self.every_n_epochs) && intervals(window.end) > intervals(window.start)
    }
}
