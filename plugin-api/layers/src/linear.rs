//! The affine layer.

use sconce_distributed::DistTensor;
use sconce_plugin::{Cut, Declaration, Init, Result};
use sconce_torch::Weights;
use sconce_torch::tch::Tensor;

use crate::{Activation, parallel, small};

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
        for (declared, turns) in declarations[weight..].iter_mut().zip([true, false]) {
            declared.cut.insert(Cut::new(name, 0)).turns = turns;
        }
        Self { weight, bias: weight + 1 }
    }

    /// `[.., inputs]` to `[.., outputs]`.
    pub fn forward(&self, weights: &Weights, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (&weights[self.weight], &weights[self.bias]);
        if let Some(sharding) = weights.sharding(self.weight) {
            let y = parallel::product(x, &weight.tr(), 1 - sharding.dim, sharding)?;
            return match weights.sharding(self.bias) {
                Some(_) => DistTensor::sharded_like(
                    &parallel::biased(y.local().shallow_clone(), Some(bias)),
                    x.dim() - 1,
                    sharding,
                )?
                .full(),
                None => Ok(parallel::biased(y.full()?, Some(bias))),
            };
        }
        Ok(small::linear(x, weight, bias, false)?.unwrap_or_else(|| x.linear(weight, Some(bias))))
    }

    /// The layer and then `activation`, in one kernel where there is one.
    pub fn forward_activated(&self, weights: &Weights, x: &Tensor, activation: Activation) -> Result<Tensor> {
        if let Activation::Relu = activation
            && weights.sharding(self.weight).is_none()
            && let Some(fused) = small::linear(x, &weights[self.weight], &weights[self.bias], true)?
        {
            return Ok(fused);
        }
        activation.forward_owned(self.forward(weights, x)?)
    }
}
