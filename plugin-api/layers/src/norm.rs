//! Normalisation over a batch, or over each row.

use schemars::JsonSchema;
use sconce_plugin::{Declaration, Init};
use sconce_torch::Weights;
use sconce_torch::tch::Tensor;
use serde::{Deserialize, Serialize};

/// A kind of normalisation, by its name in a config.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum NormKind {
    #[default]
    None,
    Batch,
    Layer,
}

/// `torch.nn.BatchNorm1d`, `torch.nn.LayerNorm` or nothing, on `[rows, width]`.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    kind: NormKind,
    first: usize,
}

impl Norm {
    /// Declares `{name}.weight` and `{name}.bias`, and for a batch norm its running statistics.
    pub fn new(declarations: &mut Vec<Declaration>, name: &str, kind: NormKind, width: usize) -> Self {
        let (first, parts) = (
            declarations.len(),
            [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)],
        );
        let count = match kind {
            NormKind::None => 0,
            NormKind::Layer => 2,
            NormKind::Batch => 4,
        };
        for (index, (part, value)) in parts.into_iter().take(count).enumerate() {
            let mut declared = Declaration::new(format!("{name}.{part}"), &[width], Init::Constant(value));
            declared.trainable = index < 2;
            declarations.push(declared);
        }
        Self { kind, first }
    }

    /// Fewer than two rows have no statistics of their own, and take the running ones.
    pub fn forward(&self, weights: &Weights, x: Tensor, training: bool) -> Tensor {
        let part = |index: usize| Some(&weights[self.first + index]);
        match self.kind {
            NormKind::None => x,
            NormKind::Layer => x.layer_norm([x.size()[1]], part(0), part(1), 1e-5, false),
            NormKind::Batch if x.size()[0] == 0 => x * &weights[self.first] + &weights[self.first + 1],
            NormKind::Batch => x.batch_norm(
                part(0),
                part(1),
                part(2),
                part(3),
                training && x.size()[0] > 1,
                0.1,
                1e-5,
                false,
            ),
        }
    }
}
