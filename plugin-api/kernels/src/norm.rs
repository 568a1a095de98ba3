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
    /// The mean, and one over the deviation.
    #[inline(always)]
    fn statistics(&self, row: &[f32]) -> (f32, f32) {
        let share = (row.len() as f32).recip();
        let mean = if self.centres { sum([row], |[x]| x) * share } else { 0.0 };
        (mean, (sum([row], |[x]| (x - mean) * (x - mean)) * share + self.eps).sqrt().recip())
    }

    /// Fills `output` from the start of `x`, and `statistics` with a pair for each row, for the backward pass.
    pub fn forward(&self, x: &[f32], bias: &[f32], output: &mut [f32], statistics: &mut Vec<(f32, f32)>) {
        let width = self.gain.len();
        vectorised(
            #[inline(always)]
            || {
                for (output, row) in output.chunks_exact_mut(width).zip(x.chunks_exact(width)) {
                    let (mean, scale) = self.statistics(row);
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
                    let level = if self.centres {
                        sum([slopes, gain], |[slope, gain]| slope * gain) * share
                    } else {
                        0.0
                    };
                    let tilt = sum([slopes, gain, row], |[slope, gain, x]| slope * gain * (x - mean))
                        * scale
                        * share;
                    for (((output, x), slope), gain) in output.iter_mut().zip(row).zip(slopes).zip(gain) {
                        *output = ((x - mean) * scale).mul_add(-tilt, slope.mul_add(*gain, -level)) * scale;
                    }
                }
            },
        );
        [of_gain, of_bias]
    }
}
