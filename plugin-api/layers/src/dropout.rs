//! Dropout that keeps no mask: it draws the same one again for the backward pass.

use sconce_kernels::dropout::Mask;
use sconce_multi_tensor::vectorised;
use sconce_plugin::Result;
use sconce_torch::record;
use sconce_torch::tch::{Device, Kind, Tensor};

use crate::rows::{floats, for_each_stretch, suits_kernels};

/// Zeroes each element with probability `rate`, and scales the others up to match.
///
/// On the CPU it is one vectorised pass, which takes a seed from libtorch's generator.
pub fn dropout(x: &Tensor, rate: f64, training: bool) -> Result<Tensor> {
    if !training || rate == 0.0 {
        return Ok(x.shallow_clone());
    } else if !suits_kernels(x) {
        return Ok(x.dropout(rate, true));
    }
    let mask = Mask::new(rate, draw_seed());
    record([x], apply(mask, x)?, move |gradient, _| Ok([Some(apply(mask, gradient)?)]))
}

/// A number from libtorch's generator for the CPU, to seed something else with.
pub fn draw_seed() -> u64 {
    Tensor::randint(1 << 62, [1], (Kind::Int64, Device::Cpu)).int64_value(&[0]) as u64
}

fn apply(mask: Mask, x: &Tensor) -> Result<Tensor> {
    let input = floats(x);
    let values = input.read::<f32>()?;
    let values = &*values;
    let output = for_each_stretch(&x.size(), 1, 1, |first, output| {
        vectorised(
            #[inline(always)]
            || {
                for (index, (output, value)) in output.iter_mut().zip(&values[first..]).enumerate() {
                    *output = mask.apply(first + index, *value);
                }
            },
        );
    });
    Ok(output?.to_kind(x.kind()))
}
