//! Optimizers: the update and its state.

use sconce_abi::{self as abi, Outcome, RSlice, RString};

use crate::boundary::{Exported, raw_slice, receive, wrap_slice};
use crate::{Ability, Handle, Parameter, Result};

/// One optimizer step.
#[non_exhaustive]
pub struct Update<'a> {
    /// The trainable parameters with their gradients, in the same order at every step.
    pub parameters: &'a [Parameter],
    /// This step's learning rate.
    pub lr: f64,
    /// What to multiply each gradient by. Always 1 without [`Ability::FoldsGradientFactor`].
    pub gradient_factor: f64,
}

/// Changes parameters in place. Its option `lr` is the schedule's peak.
///
/// Leave a parameter that has no gradient untouched, and name a tensor of state after its parameter, as in
/// `layer.weight.momentum`. One that also has the parameter's shape is then cut and joined as the parameter is.
pub trait Optimizer: Send + 'static {
    /// Sees the trainable parameters once, before any state is restored or step taken.
    fn prepare(&mut self, parameters: &[Parameter]) -> Result<()> {
        let _ = parameters;
        Ok(())
    }

    /// What it can do beyond the least, which spares the trainer passes over memory.
    fn abilities(&self) -> Vec<Ability> {
        Vec::new()
    }

    /// The numbers of state that it keeps for each weight, for a strategy that plans.
    fn state_per_weight(&self) -> usize {
        2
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

    fn state_per_weight(&self) -> Outcome<usize> {
        self.read("state_per_weight", |this| Ok(this.state_per_weight()))
    }

    fn abilities(&self) -> Outcome<RString> {
        self.read("abilities", |this| Ok(serde_json::to_string(&this.abilities())?.into()))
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

    pub fn state_per_weight(&self) -> Result<usize> {
        receive(self.interface.state_per_weight())
    }

    pub fn abilities(&self) -> Result<Vec<Ability>> {
        Ok(serde_json::from_str(&receive(self.interface.abilities())?)?)
    }

    pub fn step(&self, parameters: &[Parameter], lr: f64, gradient_factor: f64) -> Result<()> {
        receive(self.interface.step(raw_slice(parameters), lr, gradient_factor))
    }
}
