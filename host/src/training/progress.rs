//! Where a run stands: all that the loop needs in order to go on.

use sconce_plugin::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::loss_scale::LossScale;
use crate::metrics::{Metrics, Totals};

/// The most points that a curve keeps.
const CURVE_POINTS: usize = 128;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Progress {
    /// The optimizer steps taken.
    pub step: u64,
    /// The epochs completed.
    pub epoch: u64,
    /// The next batch of this epoch.
    pub batch: usize,
    /// The rate of the latest step.
    pub lr: f64,
    /// The sum of the rates of all steps.
    pub lr_sum: f64,
    /// The latest step, if its validation and its events are still to come.
    pub unclosed: Option<Taken>,
    /// Why a callback stopped the run.
    pub stopped: Option<String>,
    pub loss_scale: LossScale,
    pub seconds: Seconds,
    /// Kept beside the tensors, since it may be large and may hold NaN.
    #[serde(skip)]
    pub running: Running,
}

/// A step that has changed the weights.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Taken {
    pub epoch: u64,
    pub loss: Option<f64>,
    pub is_due_to_validate: bool,
    pub ends_epoch: bool,
}

/// Part of the checkpoint format: its fields are stored by position.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Running {
    pub since_log: Totals,
    pub epoch: Totals,
    /// The latest value of each metric.
    pub latest: Metrics,
    pub train_curve: Curve,
    pub val_curve: Curve,
}

impl Running {
    pub fn to_tensor(&self) -> Result<Tensor> {
        let bytes = postcard::to_allocvec(self)?;
        let len = bytes.len();
        Tensor::from_vec(bytes, &[len])
    }
}

/// Where the time went.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Seconds {
    /// Making training batches.
    pub data: f64,
    /// Forward passes, with the loss and the metrics.
    pub forward: f64,
    /// Backward passes.
    pub backward: f64,
    /// Clipping and updating.
    pub optimizer: f64,
    /// Waiting for other ranks.
    pub communication: f64,
    /// Callbacks and logs.
    pub callbacks: f64,
    /// Validation.
    pub validation: f64,
    /// Waiting for checkpoints to be written.
    pub checkpoints: f64,
}

impl Seconds {
    /// The time of the steps themselves: all but validation and checkpoints.
    pub(crate) fn stepping(&self) -> f64 {
        self.data + self.forward + self.backward + self.optimizer + self.communication + self.callbacks
    }
}

/// A loss by step, thinned evenly as it grows.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Curve {
    pub points: Vec<(u64, f64)>,
    /// The fewest steps between two points, the last one apart.
    gap: u64,
}

impl Curve {
    pub fn push(&mut self, step: u64, loss: f64) {
        if let [.., (before, _), (last, _)] = self.points[..]
            && last - before < self.gap
        {
            self.points.pop();
        }
        self.points.push((step, loss));
        if self.points.len() > CURVE_POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
            self.gap = (step - self.points[0].0) / self.points.len() as u64;
        }
    }
}
