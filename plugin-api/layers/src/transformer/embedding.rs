//! A table of tokens, which both reads the input and scores the output.

use sconce_plugin::{Declaration, Init, Result, Tensor as Handle};
use sconce_torch::Weights;
use sconce_torch::tch::Tensor;

use super::Style;
use crate::cross_entropy::cross_entropy;

/// `torch.nn.Embedding`, and the linear head that is tied to it.
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    weight: usize,
}

impl Embedding {
    /// Declares `{name}.weight`, of `[rows, width]`.
    pub fn new(declarations: &mut Vec<Declaration>, name: &str, style: Style, rows: usize) -> Self {
        declarations.push(Declaration::new(
            format!("{name}.weight"),
            &[rows, style.width],
            Init::Normal(style.deviation),
        ));
        Self { weight: declarations.len() - 1 }
    }

    /// The row of each token.
    pub fn forward(&self, weights: &Weights, tokens: &Tensor) -> Result<Tensor> {
        Ok(Tensor::embedding(&weights[self.weight], tokens, -1, false, false))
    }

    /// `[.., width]` to `[.., rows]`.
    pub fn logits(&self, weights: &Weights, x: &Tensor) -> Result<Tensor> {
        Ok(x.linear::<Tensor>(&weights[self.weight], None))
    }

    /// The summed cross-entropy of the [`logits`](Self::logits), and how many have their label on top.
    pub fn loss(&self, weights: &Weights, x: &Tensor, labels: &Handle) -> Result<(Tensor, Handle)> {
        cross_entropy(&self.logits(weights, &x.flatten(0, -2))?, labels, None)
    }
}
