//! The loss, the metrics and the predictions that a task calls for.

use sconce_plugin::{Batch, Device, Error, Loss, Metric, Result, Task, Tensor as Handle, Tensors};
use sconce_torch::tch::{Kind, Reduction, Tensor};
use sconce_torch::{IntoHandle, ToTorch};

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
        let labels = batch.get("y")?;
        let (y, count) = (labels.to_torch()?, batch.len() as f64);
        let weight = batch.tensors().find("weight").map(ToTorch::to_torch).transpose()?;
        let reduction = if weight.is_some() { Reduction::None } else { Reduction::Sum };
        let (loss, metrics) = match self.0 {
            Form::Classes(classes) => {
                let log_p = output.log_softmax(-1, Kind::Float);
                let loss = log_p.g_nll_loss::<Tensor>(&y, None, reduction, -100);
                let mut metrics = vec![Metric::mean("acc", correct(output, labels)?, count)];
                if classes == 2 {
                    // The difference of the logits ranks as the probability does, and never saturates.
                    let output = output.detach();
                    let scores = output.select(1, 1) - output.select(1, 0);
                    metrics.push(Metric::ranking(scores.into_handle(), labels.clone()));
                } else if !training && classes <= MOST_RANKED_CLASSES {
                    metrics.push(Metric::ranking(log_p.into_handle(), labels.clone()));
                }
                (loss, metrics)
            }
            Form::Value { scale, .. } => {
                let output = output.squeeze_dim(-1);
                let error = (output.detach() - &y).to_kind(Kind::Double) * scale;
                let metrics = vec![
                    Metric::root_mean("rmse", error.square().sum(None).into_handle(), count),
                    Metric::mean("mae", error.abs().sum(None).into_handle(), count),
                ];
                (output.mse_loss(&y, reduction), metrics)
            }
        };
        let sum = match weight {
            Some(weight) => loss.dot(&weight),
            None => loss,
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

/// The number of rows whose largest logit is the label's.
fn correct(logits: &Tensor, labels: &Handle) -> Result<Handle> {
    let handle = logits.shallow_clone().into_handle();
    // Three operators cost a small step a tenth of its time, so logits that can be read are counted here.
    if handle.device() == Device::CPU
        && let (Ok(values), Ok(labels)) = (handle.read::<f32>(), labels.read::<i64>())
        && !values.is_empty()
    {
        let first_largest =
            |row: &[f32]| (1..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best });
        let rows = values.chunks_exact(values.len() / labels.len()).zip(labels.iter());
        return Ok(Handle::scalar(
            rows.filter(|(row, label)| first_largest(row) as i64 == **label).count() as f64
        ));
    }
    Ok(logits.argmax(-1, false).eq_tensor(&labels.to_torch()?).sum(Kind::Int64).into_handle())
}
