//! What a strategy is told before it places a model, and what it answers.

use serde::{Deserialize, Serialize};

/// What one block of a model takes for one example. Sizes are in numbers, not bytes.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cost {
    /// The arithmetic of its forward pass.
    pub flops: f64,
    /// What it keeps for its backward pass, and every rank that shares its layers keeps whole.
    pub kept: f64,
    /// What it keeps that those ranks divide among them.
    pub kept_cut: f64,
    /// What it hands to the next block.
    pub passed: f64,
    /// What its layers exchange in both passes when they are cut: an all-gather's size, and twice an all-reduce's.
    pub exchanged: f64,
}

/// The work that a plan is for.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Workload {
    /// The examples of one batch, over all ranks.
    pub examples: usize,
    /// The batches of one step.
    pub batches: usize,
    /// The optimizer's name; none outside training.
    pub optimizer: Option<String>,
    /// Whether it can update [parts](crate::Part) of parameters.
    pub optimizer_takes_parts: bool,
    /// The numbers that it keeps for each weight.
    pub optimizer_state: usize,
    /// The [`Seat::plan`] of the checkpoint that the work starts from.
    pub earlier_plan: Option<String>,
    /// Whether the plan is only to be shown. Nothing need then be allocated.
    pub is_dry_run: bool,
}

/// One rank's place in a plan.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Seat {
    /// Which part of each batch it is given.
    pub part: usize,
    /// The number of different parts.
    pub parts: usize,
    /// In training, its part comes as this many batches.
    pub micro_batches: usize,
    /// Whether its metrics and predictions count. Of the ranks that have one part, exactly one's do.
    pub reports: bool,
    /// How logs name it, in place of its rank.
    pub label: Option<String>,
    /// Any text, which a checkpoint hands back to the strategy.
    pub plan: Option<String>,
}

impl Seat {
    /// The place of a rank that alone has one of `parts` parts.
    pub fn new(part: usize, parts: usize) -> Self {
        Self { part, parts, micro_batches: 1, reports: true, label: None, plan: None }
    }
}
