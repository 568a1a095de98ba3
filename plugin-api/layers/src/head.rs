//! The loss, the metrics and the predictions that a task calls for.

use sconce_plugin::{Batch, Error, Loss, Metric, Result, Task, Tensors};
use sconce_torch::tch::{self, Kind, Tensor};
use sconce_torch::{IntoHandle, ToTorch};

use crate::cross_entropy::{cross_entropy, weighted_sum};

/// Above this many classes, keeping every score in order to rank it costs more than it tells.
const MOST_RANKED_CLASSES: usize = 100;

/// Scores a model's last layer, of `[examples, width]` or for text `[examples, positions, width]`, against the batch's `y` and optional `weight`.
#[derive(Clone, Copy, Debug)]
pub struct Head(Form);

#[derive(Clone, Copy, Debug)]
enum Form {
    Classes(usize),
    Tokens(usize),
    Value { mean: f64, scale: f64 },
}

impl Head {
    /// Cross-entropy for classification, squared error for regression.
    pub fn new(task: &Task) -> Result<Self> {
        match *task {
            Task::Classification { ref classes } => Ok(Self(Form::Classes(classes.len()))),
            Task::Regression { mean, scale } => Ok(Self(Form::Value { mean, scale })),
            Task::NextToken { vocabulary } => Ok(Self(Form::Tokens(vocabulary))),
            _ => Err(Error::input("the model needs data for classification or regression")),
        }
    }

    /// The width of the last layer.
    pub fn width(&self) -> usize {
        match self.0 {
            Form::Classes(classes) | Form::Tokens(classes) => classes,
            Form::Value { .. } => 1,
        }
    }

    /// The summed loss, with `acc`, `auc` and `ap`, or with `rmse` and `mae` in the target's own units.
    pub fn loss(&self, output: &Tensor, batch: &Batch, training: bool) -> Result<Loss> {
        let (labels, weights, count) = (batch.get("y")?, batch.tensors().find("weight"), batch.len() as f64);
        let output = &widened(output);
        let (sum, metrics) = match self.0 {
            Form::Tokens(_) => {
                let (sum, correct) = cross_entropy(&output.flatten(0, -2), labels, None)?;
                (sum, vec![Metric::mean("acc", correct, batch.weight())])
            }
            Form::Classes(classes) => {
                let (sum, correct) = cross_entropy(output, labels, weights)?;
                let mut metrics = vec![Metric::mean("acc", correct, count)];
                let scores = match classes {
                    // The difference of the logits ranks as the probability does, and never saturates.
                    2 => Some(tch::no_grad(|| output.select(1, 1) - output.select(1, 0))),
                    ..=MOST_RANKED_CLASSES if !training => Some(output.log_softmax(-1, Kind::Float)),
                    _ => None,
                };
                metrics.extend(scores.map(|scores| Metric::ranking(scores.into_handle(), labels.clone())));
                (sum, metrics)
            }
            Form::Value { scale, .. } => {
                let (output, y) = (output.squeeze_dim(-1), labels.to_torch()?);
                let error = (output.detach() - &y).to_kind(Kind::Double) * scale;
                let metrics = vec![
                    Metric::root_mean("rmse", error.square().sum(None).into_handle(), count),
                    Metric::mean("mae", error.abs().sum(None).into_handle(), count),
                ];
                (weighted_sum(weights, |reduction| output.mse_loss(&y, reduction))?, metrics)
            }
        };
        Ok(Loss::new(sum.into_handle(), metrics))
    }

    /// `prediction` and, for classification, `probabilities` and `logits`. For text, those of the next token.
    pub fn outputs(&self, output: &Tensor) -> Tensors {
        let output = &widened(output);
        match self.0 {
            Form::Tokens(_) => {
                let last = output.select(1, -1);
                Tensors::new()
                    .with("prediction", last.argmax(-1, false).into_handle())
                    .with("logits", last.into_handle())
            }
            Form::Classes(_) => Tensors::new()
                .with("prediction", output.argmax(-1, false).into_handle())
                .with("probabilities", output.softmax(-1, Kind::Float).into_handle())
                .with("logits", output.shallow_clone().into_handle()),
            Form::Value { mean, scale } => {
                let prediction = output.squeeze_dim(-1).to_kind(Kind::Double) * scale + mean;
                Tensors::new().with("prediction", prediction.into_handle())
            }
        }
    }
}

/// Losses, and what people read, are in `float32` under any precision.
fn widened(output: &Tensor) -> Tensor {
    if matches!(output.kind(), Kind::Half | Kind::BFloat16) {
        output.to_kind(Kind::Float)
    } else {
        output.shallow_clone()
    }
}
