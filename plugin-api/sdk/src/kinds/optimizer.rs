//! Optimizers: the update and its state.

use sconce_abi::{self as abi, Outcome, RSlice};

use crate::boundary::{Exported, raw_slice, receive, wrap_slice};
use crate::{Handle, Parameter, Result};

/// One optimizer step.
#[non_exhaustive]
pub struct Update<'a> {
    /// The trainable parameters with their gradients, in the same order at every step.
    pub parameters: &'a [Parameter],
    /// This step's learning rate.
    pub lr: f64,
    /// What to multiply each gradient by. Always 1 unless the optimizer asked to fold it in.
    pub gradient_factor: f64,
}

/// Changes parameters in place. Its option `lr` is the schedule's peak.
///
/// Leave a parameter that has no gradient untouched, and key any state by parameter name.
pub trait Optimizer: Send + 'static {
    /// Sees the trainable parameters once, before any state is restored or step taken.
    fn prepare(&mut self, parameters: &[Parameter]) -> Result<()> {
        let _ = parameters;
        Ok(())
    }

    /// Whether [`step`](Self::step) applies [`Update::gradient_factor`] itself, which saves clipping a pass.
    fn folds_gradient_factor(&self) -> bool {
        false
    }

    /// Takes one step.
    fn step(&mut self, update: &Update<'_>) -> Result<()>;

    lifecycle_methods!();
}

kind!(Optimizer, "optimizer", Optimizer_TO, Mutex);

impl abi::Optimizer for Exported<dyn Optimizer> {
    fn prepare(&self, parameters: RSlice<'_, abi::Parameter>) -> Outcome<()> {
        self.write("prepare", |this| this.prepare(wrap_slice(parameters)))
    }

    fn folds_gradient_factor(&self) -> Outcome<bool> {
        self.read("folds_gradient_factor", |this| Ok(this.folds_gradient_factor()))
    }

    fn step(&self, parameters: RSlice<'_, abi::Parameter>, lr: f64, gradient_factor: f64) -> Outcome<()> {
        self.write("step", |this| {
            this.step(&Update { parameters: wrap_slice(parameters), lr, gradient_factor })
        })
    }
}

/// The methods of [`Optimizer`].
#[allow(missing_docs)]
impl Handle<dyn Optimizer> {
    pub fn prepare(&self, parameters: &[Parameter]) -> Result<()> {
        receive(self.interface.prepare(raw_slice(parameters)))
    }

    pub fn folds_gradient_factor(&self) -> Result<bool> {
        receive(self.interface.folds_gradient_factor())
    }

    pub fn step(&self, parameters: &[Parameter], lr: f64, gradient_factor: f64) -> Result<()> {
        receive(self.interface.step(raw_slice(parameters), lr, gradient_factor))
    }
}
