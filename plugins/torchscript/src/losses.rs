//! Scores what a module returns: by a named loss, or by its own.

use schemars::JsonSchema;
use sconce_layers::Head;
use sconce_plugin::{Batch, Error, Loss, Result, Task, Tensors};
use sconce_torch::tch::{Kind, Reduction, Tensor};
use sconce_torch::{ByName, IntoHandle};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossName {
    #[default]
    Auto,
    Own,
    /// Log-probabilities are logits too, so this is also `nll`.
    #[serde(alias = "nll", alias = "bce")]
    CrossEntropy,
    Mse,
    L1,
    Huber,
}

impl LossName {
    pub fn may_be_own(self) -> bool {
        matches!(self, Self::Auto | Self::Own)
    }
}

pub struct Scorer {
    name: LossName,
    task: Task,
    head: Option<Head>,
}

impl Scorer {
    pub fn new(name: LossName, task: &Task) -> Result<Self> {
        let suits = match task {
            _ if name.may_be_own() => true,
            Task::Regression { .. } => name != LossName::CrossEntropy,
            Task::Classification { .. } | Task::NextToken { .. } => name == LossName::CrossEntropy,
            _ => false,
        };
        if !suits {
            return Err(Error::option("loss", "this loss does not suit the data's task").with_help(
                "`cross_entropy` is for classes and text, and `mse`, `l1` and `huber` are for regression",
            ));
        }
        Ok(Self { name, task: task.clone(), head: Head::new(task).ok() })
    }

    /// The output in the shape that the head takes. One logit stands for the second of two classes.
    fn fit(&self, batch: &Batch, output: Option<&Tensor>) -> Result<(Head, Tensor)> {
        let head = self
            .head
            .ok_or_else(|| Error::input("the data names no task, so the module needs a loss of its own"))?;
        let output =
            output.ok_or_else(|| Error::input("the module's `forward` returns no tensor to score"))?;
        let (rows, width, shape) = (batch.len() as i64, head.width() as i64, output.size());
        let expected = match self.task {
            Task::NextToken { .. } => [batch.torch("x")?.size(), vec![width]].concat(),
            _ if shape == [rows] || shape == [rows, 1] => match width {
                1 => return Ok((head, output.reshape([rows, 1]))),
                2 => return Ok((head, output.reshape([rows, 1]).constant_pad_nd([1, 0]))),
                _ => vec![rows, width],
            },
            _ => vec![rows, width],
        };
        if shape != expected {
            let last = match self.task {
                Task::NextToken { .. } => ", since the vocabulary is that large",
                Task::Classification { .. } => ", with a score for each class",
                _ => "",
            };
            return Err(Error::input(format!(
                "the module returns {shape:?}, and this batch calls for {expected:?}{last}"
            )));
        }
        Ok((head, output.shallow_clone()))
    }

    /// `own` is a mean or one loss for each example. `is_weighted` says whether it was given the batch's weights.
    pub fn loss(
        &self,
        batch: &Batch,
        output: Option<&Tensor>,
        own: Option<Tensor>,
        is_weighted: bool,
        training: bool,
    ) -> Result<Loss> {
        let (fitted, weights) = (self.fit(batch, output), batch.torch("weight").ok());
        let own = match (own.filter(|_| self.name.may_be_own()), self.name) {
            (Some(own), _) => own.to_kind(Kind::Float),
            (None, LossName::Own) => {
                return Err(Error::input("the module has no method `loss`, and `forward` returns no loss")
                    .with_help("mark the method with `@torch.jit.export`"));
            }
            (None, LossName::L1 | LossName::Huber) => {
                let (guess, y) = (
                    fitted.as_ref().map_err(Error::clone)?.1.squeeze_dim(1).to_kind(Kind::Float),
                    batch.torch("y")?,
                );
                if self.name == LossName::L1 {
                    guess.l1_loss(&y, Reduction::None)
                } else {
                    guess.huber_loss(&y, Reduction::None, 1.0)
                }
            }
            (None, _) => return fitted.and_then(|(head, output)| head.loss(&output, batch, training)),
        };
        let sum = match (own.size().first(), weights) {
            (None, Some(_)) if !is_weighted => {
                return Err(Error::input(
                    "the examples have weights, and the module's loss is a mean without them",
                )
                .with_help("return one loss for each example, or take the argument `weight`"));
            }
            (Some(rows), _) if *rows != batch.len() as i64 => {
                return Err(Error::input(format!(
                    "the module's loss is {:?}, for {} examples",
                    own.size(),
                    batch.len()
                )));
            }
            (Some(&rows), Some(weights)) if !is_weighted || !self.name.may_be_own() => {
                (own.reshape([rows, -1]).mean_dim(1, false, None) * weights).sum(None)
            }
            (Some(_), Some(_)) => own.mean(None) * batch.len() as f64,
            _ => own.mean(None) * batch.weight(),
        };
        // An output that the task's head cannot read has a loss, and no other metric.
        let scored =
            fitted.ok().map(|(head, output)| head.loss(&output.detach(), batch, training)).transpose()?;
        Ok(Loss::new(sum.into_handle(), scored.map(|scored| scored.metrics).unwrap_or_default()))
    }

    pub fn outputs(&self, batch: &Batch, output: &Tensor) -> Result<Tensors> {
        match self.fit(batch, Some(output)) {
            Ok((head, output)) => Ok(head.outputs(&output)),
            Err(_) if self.name.may_be_own() && output.dim() > 1 => {
                Ok(Tensors::new().with("prediction", output.shallow_clone().into_handle()))
            }
            Err(error) => Err(error),
        }
    }
}
