//! SGD, Adagrad, LAMB and NovoGrad on the multi-tensor engine.

mod adagrad;
mod lamb;
mod novograd;
mod sgd;

use sconce_multi_tensor::Fused;
use sconce_plugin::options::require;
use sconce_plugin::{Result, register};

fn check_moments(betas: [f64; 2], eps: f64) -> Result<()> {
    require(betas.iter().all(|beta| (0.0..1.0).contains(beta)), "betas", "at least 0 and below 1", betas)?;
    require(eps > 0.0, "eps", "above 0", eps)
}

/// What a running mean that started at zero is divided by.
fn correction(is_on: bool, beta: f64, steps: u64) -> f64 {
    if is_on { 1.0 - beta.powf(steps as f64) } else { 1.0 }
}

register!(Optimizer, "fused-adagrad", Fused<adagrad::Options>);
register!(Optimizer, "fused-lamb", Fused<lamb::Options>);
register!(Optimizer, "fused-novograd", Fused<novograd::Options>);
register!(Optimizer, "fused-sgd", Fused<sgd::Options>);
