//! An affine layer whose weight is `[inputs, outputs]`, as `transformers.Conv1D` has it.

use sconce_plugin::{Declaration, Init};
use sconce_torch::Weights;
use sconce_torch::tch::Tensor;

#[derive(Clone, Copy, Debug)]
pub struct Projection {
    weight: usize,
    has_bias: bool,
}

impl Projection {
    pub fn new(
        declarations: &mut Vec<Declaration>,
        name: &str,
        shape: [usize; 2],
        deviation: f64,
        has_bias: bool,
    ) -> Self {
        let weight = declarations.len();
        declarations.push(Declaration::new(format!("{name}.weight"), &shape, Init::Normal(deviation)));
        declarations.extend(
            has_bias.then(|| Declaration::new(format!("{name}.bias"), &shape[1..], Init::Constant(0.0))),
        );
        Self { weight, has_bias }
    }

    pub fn forward(&self, weights: &Weights, x: &Tensor) -> Tensor {
        let (weight, mut shape) = (&weights[self.weight], x.size());
        let rows = x.flatten(0, -2);
        let y = if self.has_bias { weights[self.weight + 1].addmm(&rows, weight) } else { rows.mm(weight) };
        shape.pop();
        shape.push(weight.size()[1]);
        y.view(&shape[..])
    }
}
