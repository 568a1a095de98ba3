//! The loss, the metrics and the predictions that a task calls for.

use sconce_plugin::{Batch, Error, Loss, Metric, Result, Task, Tensor as Handle, Tensors};
use sconce_torch::tch::{self, Kind, Reduction, Tensor};
use sconce_torch::{IntoHandle, ToTorch};

use crate::small;

/// Above this many classes, keeping every score in order to rank it costs more than it tells.
const MOST_RANKED_CLASSES: usize = 100;

/// Scores a model's last layer, of `[examples, width]`, against the batch's `y` and optional `weight`.
#[derive(Clone, Copy, Debug)]
pub struct Head(Form);

#[derive(Clone, Copy, Debug)]
enum Form {
    Classes(usize),
    Value { mean: f64, scale: f64 },
}

impl Head {
    /// Cross-entropy for classification, squared error for regression.
    pub fn new(task: &Task) -> Result<Self> {
        match *task {
            Task::Classification { ref classes } => Ok(Self(Form::Classes(classes.len()))),
            Task::Regression { mean, scale } => Ok(Self(Form::Value { mean, scale })),
            _ => Err(Error::input("the model needs data for classification or regression")),
        }
    }

    /// The width of the last layer.
    pub fn width(&self) -> usize {
        match self.0 {
            Form::Classes(classes) => classes,
            Form::Value { .. } => 1,
        }
    }

    /// The summed loss, with `acc`, `auc` and `ap`, or with `rmse` and `mae` in the target's own units.
    pub fn loss(&self, output: &Tensor, batch: &Batch, training: bool) -> Result<Loss> {
        let (labels, weights, count) = (batch.get("y")?, batch.tensors().find("weight"), batch.len() as f64);
        let (sum, metrics) = match self.0 {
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

    /// `prediction` and, for classification, `probabilities` and `logits`.
    pub fn outputs(&self, output: &Tensor) -> Tensors {
        match self.0 {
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

/// The summed loss, and the number of rows whose largest logit is the label's.
fn cross_entropy(logits: &Tensor, labels: &Handle, weights: Option<&Handle>) -> Result<(Tensor, Handle)> {
    if let Some((sum, correct)) = small::cross_entropy(logits, labels, weights)? {
        return Ok((sum, Handle::scalar(correct)));
    }
    let (y, log_p) = (labels.to_torch()?, logits.log_softmax(-1, Kind::Float));
    let sum = weighted_sum(weights, |reduction| log_p.g_nll_loss::<Tensor>(&y, None, reduction, -100))?;
    Ok((sum, logits.argmax(-1, false).eq_tensor(&y).sum(Kind::Int64).into_handle()))
}

fn weighted_sum(weights: Option<&Handle>, loss: impl Fn(Reduction) -> Tensor) -> Result<Tensor> {
    match weights {
        Some(weights) => Ok(loss(Reduction::None).dot(&weights.to_torch()?)),
        None => Ok(loss(Reduction::Sum)),
    }
}
