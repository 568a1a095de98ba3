//! Schedules: from a step to a learning rate.

use sconce_abi::{self as abi, Outcome};

use crate::boundary::{Exported, receive};
use crate::{Handle, Result};

/// The learning rate as a pure function of the step.
///
/// Have [`describe`](Self::describe) give every value that shapes the curve: a resumed run compares them.
pub trait Schedule: Send + Sync + 'static {
    /// The rate of the optimizer step that has `step` steps before it.
    fn lr_at(&self, step: u64) -> f64;

    lifecycle_methods!();
}

kind!(Schedule, "schedule", Schedule_TO, RwLock);

impl abi::Schedule for Exported<dyn Schedule> {
    fn lr_at(&self, step: u64) -> Outcome<f64> {
        self.read("lr_at", |this| Ok(this.lr_at(step)))
    }
}

/// The methods of [`Schedule`].
#[allow(missing_docs)]
impl Handle<dyn Schedule> {
    pub fn lr_at(&self, step: u64) -> Result<f64> {
        receive(self.interface.lr_at(step))
    }
}
