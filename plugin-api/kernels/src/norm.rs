//! LayerNorm (Ba, Kiros and Hinton, 2016) and RMSNorm (Zhang and Sennrich, 2019).
//!
//! Each pass reads a row from memory once, and does all its work on it while it is in the cache.

use sconce_multi_tensor::vectorised;

use crate::lanes::sum;

/// A normalisation of rows that are as long as `gain`.
#[derive(Clone, Copy)]
pub struct RowNorm<'a> {
    /// What each place is multiplied by.
    pub gain: &'a [f32],
    /// Whether the mean is taken off, as in LayerNorm.
    pub centres: bool,
    /// Added to the variance.
    pub eps: f32,
}

impl RowNorm<'_> {
    /// Fills `output` from the start of `x`, and `statistics` with a pair for each row, for the backward pass.
    pub fn forward(&self, x: &[f32], bias: &[f32], output: &mut [f32], statistics: &mut Vec<(f32, f32)>) {
        let (width, share) = (self.gain.len(), (self.gain.len() as f32).recip());
        vectorised(
            #[inline(always)]
            || {
                for (output, row) in output.chunks_exact_mut(width).zip(x.chunks_exact(width)) {
                    let mean = if self.centres { sum([row], |[x]| x) * share } else { 0.0 };
                    prefetch(output, 0);
                    let variance = sum([row], |[x]| (x - mean) * (x - mean)) * share;
                    let scale = (variance + self.eps).sqrt().recip();
                    prefetch(row, 1);
                    statistics.push((mean, scale));
                    for (((output, x), gain), bias) in output.iter_mut().zip(row).zip(self.gain).zip(bias) {
                        *output = ((x - mean) * scale).mul_add(*gain, *bias);
                    }
                }
            },
        );
    }

    /// Fills `output` with the gradient of the start of `x`, and gives those of the gain and of the bias.
    pub fn backward(
        &self,
        x: &[f32],
        statistics: &[(f32, f32)],
        gradient: &[f32],
        output: &mut [f32],
    ) -> [Vec<f32>; 2] {
        let (gain, width) = (self.gain, self.gain.len());
        let (mut of_gain, mut of_bias, share) = (vec![0.0; width], vec![0.0; width], (width as f32).recip());
        vectorised(
            #[inline(always)]
            || {
                let rows = output
                    .chunks_exact_mut(width)
                    .zip(x.chunks_exact(width))
                    .zip(gradient.chunks_exact(width));
                for (((output, row), slopes), &(mean, scale)) in rows.zip(statistics) {
                    for (((of_gain, of_bias), x), slope) in
                        of_gain.iter_mut().zip(&mut of_bias).zip(row).zip(slopes)
                    {
                        (*of_gain, *of_bias) =
                            (((x - mean) * scale).mul_add(*slope, *of_gain), *of_bias + slope);
                    }
                    prefetch(output, 0);
                    let level = if self.centres {
                        sum([slopes, gain], |[slope, gain]| slope * gain) * share
                    } else {
                        0.0
                    };
                    prefetch(row, 1);
                    let tilt = sum([slopes, gain, row], |[slope, gain, x]| slope * gain * (x - mean))
                        * scale
                        * share;
                    prefetch(slopes, 1);
                    for (((output, x), slope), gain) in output.iter_mut().zip(row).zip(slopes).zip(gain) {
                        *output = ((x - mean) * scale).mul_add(-tilt, slope.mul_add(*gain, -level)) * scale;
                    }
                }
            },
        );
        [of_gain, of_bias]
    }
}

/// Asks for the row that lies `ahead` rows on, so that memory is not idle while the sums run in the cache.
#[inline(always)]
#[allow(unsafe_code, unused_variables)]
fn prefetch(row: &[f32], ahead: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in row.chunks(16) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it is only a hint, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().wrapping_add(ahead * row.len()).cast()) }
    }
}
