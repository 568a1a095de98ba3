//! Dropout that keeps no mask: it draws the same one again for the backward pass.

use sconce_multi_tensor::vectorised;
use sconce_plugin::Result;
use sconce_torch::tch::{Device, Kind, Tensor};
use sconce_torch::{IntoHandle, record};

use crate::rows::for_each_stretch;

/// Zeroes each element with probability `rate`, and scales the others up to match.
///
/// On the CPU it is one vectorised pass, which takes a seed from libtorch's generator.
pub fn dropout(x: &Tensor, rate: f64, training: bool) -> Result<Tensor> {
    if !training || rate == 0.0 {
        return Ok(x.shallow_clone());
    } else if x.device() != Device::Cpu || x.kind() != Kind::Float {
        return Ok(x.dropout(rate, true));
    }
    let seed = Tensor::randint(1 << 62, [1], (Kind::Int64, Device::Cpu)).int64_value(&[0]) as u64;
    record([x], mask(x, rate, seed)?, move |gradient, _| Ok([Some(mask(gradient, rate, seed)?)]))
}

fn mask(x: &Tensor, rate: f64, seed: u64) -> Result<Tensor> {
    let (threshold, scale) = ((rate * 2f64.powi(32)) as u32, (1.0 - rate).recip() as f32);
    let input = x.detach().contiguous().into_handle();
    let values = input.read::<f32>()?;
    let values = &*values;
    for_each_stretch(&x.size(), 1, 1, |first, output| {
        vectorised(
            #[inline(always)]
            || {
                for (index, (output, value)) in output.iter_mut().zip(&values[first..]).enumerate() {
                    *output =
                        if scramble((first + index) as u32, seed) < threshold { 0.0 } else { value * scale };
                }
            },
        );
    })
}

/// MurmurHash3's finaliser, with half of the seed going in before each of its rounds.
#[inline(always)]
fn scramble(index: u32, seed: u64) -> u32 {
    let mut bits = index.wrapping_mul(0x9e37_79b9).wrapping_add(seed as u32);
    bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b) ^ (seed >> 32) as u32;
    bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}
