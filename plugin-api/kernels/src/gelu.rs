//! GELU in its tanh form (Hendrycks and Gimpel, 2016), which is `x` times the logistic of a cubic.

use sconce_multi_tensor::vectorised;

use crate::lanes::exp;

/// Twice the root of 2 over pi, and 0.044715 times that.
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = LINEAR * 0.044_715;

#[inline(always)]
fn gate(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x * (x * x).mul_add(CUBIC, LINEAR)))
}

/// Fills `output` from the start of `x`.
pub fn forward(x: &[f32], output: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            for (output, &x) in output.iter_mut().zip(x) {
                *output = x * gate(x);
            }
        },
    );
}

/// Fills `output` with the gradient of the start of `x`.
pub fn backward(x: &[f32], gradient: &[f32], output: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            for ((output, &x), gradient) in output.iter_mut().zip(x).zip(gradient) {
                let gate = gate(x);
                *output =
                    gradient * gate * (x * (1.0 - gate)).mul_add((x * x).mul_add(3.0 * CUBIC, LINEAR), 1.0);
            }
        },
    );
}
