//! Strategies: where parameters live, and how a step runs.

use std::time::Duration;

use sconce_abi::{self as abi, Outcome, RSlice, RStr, RVec};

use crate::boundary::{
    Exported, raw_gradients, raw_slice, raw_vec, receive, wrap, wrap_gradients, wrap_slice, wrap_vec,
};
use crate::{Batch, Declaration, Handle, Metric, Model, Parameter, Result, Tensor, Tensors};

/// What a training step's forward and backward passes gave.
#[derive(Default)]
#[non_exhaustive]
pub struct StepOutput {
    /// This rank's metrics, `loss` among them.
    pub metrics: Vec<Metric>,
    /// The final gradient of each parameter; none where no rank's loss used it.
    pub gradients: Vec<Option<Tensor>>,
    /// The time spent in backward passes.
    pub backward: Duration,
    /// The time spent waiting on other ranks.
    pub communication: Duration,
}

/// Runs the model. [`Replica`](crate::Replica) does most of the work for one that keeps it whole.
pub trait Strategy: Send + 'static {
    /// Allocates and initialises what `declarations` lists, binds it to the model, and returns it.
    fn prepare(&mut self, model: Handle<dyn Model>, declarations: &[Declaration]) -> Result<Vec<Parameter>>;

    /// Computes the gradient of `scale` times the summed loss of all ranks' `batches`.
    fn train_step(&mut self, step: u64, batches: &[Batch], scale: f64) -> Result<StepOutput>;

    /// The 2-norm of the whole model's gradient, given this rank's share of it.
    fn gradient_norm(&mut self, gradients: &[Tensor]) -> Result<f64>;

    /// Scores this rank's part of a batch.
    fn evaluate(&mut self, batch: &Batch) -> Result<Vec<Metric>>;

    /// The model's outputs for this rank's part of a batch.
    fn predict(&mut self, batch: &Batch) -> Result<Tensors>;

    lifecycle_methods!();
}

kind!(Strategy, "strategy", Strategy_TO, Mutex);

impl abi::Strategy for Exported<dyn Strategy> {
    fn prepare(&self, model: abi::ComponentRef, declarations: RStr<'_>) -> Outcome<RVec<abi::Parameter>> {
        self.write("prepare", |this| {
            let declarations: Vec<Declaration> = serde_json::from_str(&declarations)?;
            this.prepare(Handle::from_abi(model)?, &declarations).map(raw_vec)
        })
    }

    fn train_step(&self, step: u64, batches: RSlice<'_, abi::Batch>, scale: f64) -> Outcome<abi::StepOutput> {
        self.write("train_step", |this| {
            let output = this.train_step(step, wrap_slice(batches), scale)?;
            Ok(abi::StepOutput {
                metrics: raw_vec(output.metrics),
                gradients: raw_gradients(output.gradients),
                backward_seconds: output.backward.as_secs_f64(),
                communication_seconds: output.communication.as_secs_f64(),
            })
        })
    }

    fn gradient_norm(&self, gradients: RSlice<'_, abi::Tensor>) -> Outcome<f64> {
        self.write("gradient_norm", |this| this.gradient_norm(wrap_slice(gradients)))
    }

    fn evaluate(&self, batch: &abi::Batch) -> Outcome<RVec<abi::Metric>> {
        self.write("evaluate", |this| this.evaluate(wrap(batch)).map(raw_vec))
    }

    fn predict(&self, batch: &abi::Batch) -> Outcome<RVec<abi::NamedTensor>> {
        self.write("predict", |this| Ok(this.predict(wrap(batch))?.0))
    }
}

/// The methods of [`Strategy`].
#[allow(missing_docs)]
impl Handle<dyn Strategy> {
    pub fn prepare(&self, model: &Handle<dyn Model>, declarations: &[Declaration]) -> Result<Vec<Parameter>> {
        let declarations = serde_json::to_string(declarations)?;
        receive(self.interface.prepare(model.to_abi(), declarations.as_str().into())).map(wrap_vec)
    }

    pub fn train_step(&self, step: u64, batches: &[Batch], scale: f64) -> Result<StepOutput> {
        let output = receive(self.interface.train_step(step, raw_slice(batches), scale))?;
        Ok(StepOutput {
            metrics: wrap_vec(output.metrics),
            gradients: wrap_gradients(output.gradients),
            backward: Duration::try_from_secs_f64(output.backward_seconds)?,
            communication: Duration::try_from_secs_f64(output.communication_seconds)?,
        })
    }

    pub fn gradient_norm(&self, gradients: &[Tensor]) -> Result<f64> {
        receive(self.interface.gradient_norm(raw_slice(gradients)))
    }

    pub fn evaluate(&self, batch: &Batch) -> Result<Vec<Metric>> {
        receive(self.interface.evaluate(&batch.0)).map(wrap_vec)
    }

    pub fn predict(&self, batch: &Batch) -> Result<Tensors> {
        receive(self.interface.predict(&batch.0)).map(Tensors)
    }
}
