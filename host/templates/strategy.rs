//! For several processes, build on `sconce-distributed`.

use sconce_plugin::{
    Batch, Component, Context, Declaration, Error, Handle, Metric, Model, Parameter, Replica, Result,
    StepOutput, Strategy, Tensor, Tensors,
};

/// Trains on one device, and refuses a model that is too large.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The most weights that the model may have.
    most_weights: usize,
}

struct Alone {
    most_weights: usize,
    context: Context,
    replica: Option<Replica>,
}

impl Component for Alone {
    type Options = Options;
    const EXAMPLE: &str = "strategy.most_weights = 1_000_000";

    fn new(options: Options, context: &Context) -> Result<Self> {
        if context.accelerator()?.device_count()? != 1 {
            return Err(Error::option("name", "`NAME` runs on one device"));
        }
        Ok(Self { most_weights: options.most_weights, context: context.clone(), replica: None })
    }
}

fn weights(declarations: &[Declaration]) -> usize {
    declarations.iter().map(|declared| declared.shape.iter().product::<usize>()).sum()
}

impl Alone {
    fn replica(&self) -> Result<&Replica> {
        self.replica.as_ref().ok_or_else(|| Error::failure("the strategy has no model yet"))
    }
}

impl Strategy for Alone {
    fn prepare(&mut self, model: Handle<dyn Model>, declarations: &[Declaration]) -> Result<Vec<Parameter>> {
        if weights(declarations) > self.most_weights {
            return Err(Error::option(
                "most_weights",
                format!("the model has {} weights", weights(declarations)),
            ));
        }
        Ok(self.replica.insert(Replica::new(model, declarations, &self.context)?).parameters().to_vec())
    }

    fn train_step(&mut self, step: u64, batches: &[Batch], scale: f64) -> Result<StepOutput> {
        self.replica()?.train_step(step, batches, scale, 0, None)
    }

    fn gradient_norm(&mut self, gradients: &[Tensor]) -> Result<f64> {
        Ok(self.context.accelerator()?.sum_of_squares(gradients)?.sqrt())
    }

    fn evaluate(&mut self, batch: &Batch) -> Result<Vec<Metric>> {
        self.replica()?.evaluate(batch)
    }

    fn predict(&mut self, batch: &Batch) -> Result<Tensors> {
        self.replica()?.predict(batch)
    }
}

sconce_plugin::register!(Strategy, "NAME", Alone);

#[test]
fn weights_are_counted() {
    assert_eq!(weights(&[Declaration::new("matrix", &[2, 3], sconce_plugin::Init::Constant(0.0))]), 6);
}
