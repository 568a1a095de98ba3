//! Activation checkpointing (Chen et al., 2016): keeps a stretch's input, and runs it again in the backward pass.

use sconce_plugin::{Accelerator, Handle, Result};
use sconce_torch::tch::{self, Tensor};
use sconce_torch::{autocast, backward_from, record};

/// `run(x)`, with none of its activations kept.
///
/// `run` must give the same result both times, so it seeds any dropout itself. The weights in it get their
/// gradients when it runs again, and so must be used nowhere else.
pub fn recompute(
    accelerator: &Handle<dyn Accelerator>,
    x: &Tensor,
    run: impl Fn(&Tensor) -> Result<Tensor> + Send + 'static,
) -> Result<Tensor> {
    let (output, saved) = (tch::no_grad(|| run(x))?.detach(), x.detach());
    let (accelerator, dtype) = (accelerator.clone(), autocast::current(accelerator.device()?));
    // It makes the backward pass come here even if `x` needs no gradient.
    let anchor = Tensor::from(0f32).set_requires_grad(true);
    record([x, &anchor], output, move |gradient, [needs_x, _]| {
        let x = saved.detach().set_requires_grad(needs_x);
        let again = accelerator.in_precision(dtype, || tch::with_grad(|| run(&x)))?;
        if again.requires_grad() {
            backward_from(&[[&again, gradient]])?;
        }
        Ok([Some(x.grad()).filter(Tensor::defined), None])
    })
}
