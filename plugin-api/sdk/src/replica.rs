//! A whole model on one device: the part that replicating strategies have in common.

use std::time::Instant;

use crate::random::derive;
use crate::{
    Accelerator, Batch, DType, Declaration, Error, Handle, Init, Metric, Model, Parameter, Ready, Result,
    StepOutput, Tensor, Tensors,
};

/// Runs a model whose every parameter lives on this rank's device.
pub struct Replica {
    model: Handle<dyn Model>,
    accelerator: Handle<dyn Accelerator>,
    parameters: Vec<Parameter>,
    blocks: usize,
    seed: u64,
}

impl Replica {
    /// Allocates and initialises the parameters, and binds them to the model.
    pub fn new(
        model: Handle<dyn Model>,
        declarations: &[Declaration],
        accelerator: Handle<dyn Accelerator>,
        seed: u64,
    ) -> Result<Self> {
        let mut parameters = Vec::with_capacity(declarations.len());
        for (index, declared) in declarations.iter().enumerate() {
            let value = accelerator.zeros(&declared.shape, declared.dtype).map_err(|error| {
                error.reword(|why| format!("cannot allocate `{}` {:?}: {why}", declared.name, declared.shape))
            })?;
            if declared.init != Init::Constant(0.0) {
                let first = match declared.draw(seed, 0..declared.elements()) {
                    Some(_) if declared.dtype != DType::F32 => {
                        let name = &declared.name;
                        return Err(Error::failure(format!(
                            "`{name}` is not float32, so the model must fill it"
                        )));
                    }
                    Some(values) => Tensor::from_vec(values, &declared.shape)?,
                    None => model.initial_value(index)?,
                };
                accelerator.copy(&first, &value)?;
            }
            parameters.push(Parameter::new(&declared.name, value, declared.trainable));
        }
        model.bind(&parameters)?;
        Ok(Self { blocks: model.blocks()?, model, accelerator, parameters, seed })
    }

    /// The parameters, in the order of their declarations.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Runs forward and backward on each batch, and takes the summed gradients. Empty batches are skipped.
    ///
    /// `data_rank` keeps the dropout masks of ranks apart. `ready` hears of gradients in the last backward pass.
    pub fn train_step(
        &self,
        step: u64,
        batches: &[Batch],
        scale: f64,
        data_rank: usize,
        ready: Option<Ready<'_>>,
    ) -> Result<StepOutput> {
        let last = batches.iter().rposition(|batch| !batch.is_empty());
        let mut output = StepOutput::default();
        for (position, batch) in batches.iter().enumerate().filter(|(_, batch)| !batch.is_empty()) {
            self.accelerator.seed(derive(self.seed, "step", &[step, position as u64, data_rank as u64]))?;
            let loss = self.model.loss(batch, &self.forward(batch, true)?, true)?;
            let start = Instant::now();
            match ready.filter(|_| Some(position) == last) {
                Some(ready) => self.model.backward_reporting(&loss.sum, scale, ready)?,
                None => self.model.backward(&loss.sum, scale)?,
            }
            output.backward += start.elapsed();
            output.metrics.push(Metric::mean("loss", loss.sum, batch.weight()));
            output.metrics.extend(loss.metrics);
        }
        output.gradients = self.model.take_gradients()?;
        Ok(output)
    }

    /// The loss and the metrics of a batch, outside training.
    pub fn evaluate(&self, batch: &Batch) -> Result<Vec<Metric>> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let mut loss = self.model.loss(batch, &self.forward(batch, false)?, false)?;
        loss.metrics.insert(0, Metric::mean("loss", loss.sum, batch.weight()));
        Ok(loss.metrics)
    }

    /// The model's named outputs for a batch; none for an empty one.
    pub fn predict(&self, batch: &Batch) -> Result<Tensors> {
        if batch.is_empty() {
            return Ok(Tensors::new());
        }
        self.model.outputs(batch, &self.forward(batch, false)?)
    }

    fn forward(&self, batch: &Batch, training: bool) -> Result<Vec<Tensor>> {
        (0..self.blocks)
            .try_fold(Vec::new(), |inputs, block| self.model.forward(block, batch, &inputs, training))
    }
}
