//! The affine layer.

use sconce_plugin::{Declaration, Init};
use sconce_torch::Weights;
use sconce_torch::tch::Tensor;

/// `torch.nn.Linear`.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    weight: usize,
    bias: usize,
}

impl Linear {
    /// Declares `{name}.weight`, of `[outputs, inputs]`, and `{name}.bias`.
    pub fn new(declarations: &mut Vec<Declaration>, name: &str, inputs: usize, outputs: usize) -> Self {
        let init = Init::Uniform(1.0 / (inputs.max(1) as f64).sqrt());
        let weight = declarations.len();
        declarations.push(Declaration::new(format!("{name}.weight"), &[outputs, inputs], init));
        declarations.push(Declaration::new(format!("{name}.bias"), &[outputs], init));
        Self { weight, bias: weight + 1 }
    }

    /// `[.., inputs]` to `[.., outputs]`.
    pub fn forward(&self, weights: &Weights, x: &Tensor) -> Tensor {
        x.linear(&weights[self.weight], Some(&weights[self.bias]))
    }
}
