//! Causal attention, a band of queries at a time.
//!
//! No matrix of all scores is ever made: the backward pass works out each band's again, and keys after a band
//! are never touched.

// Heads fill interleaved columns of one output.
#![allow(unsafe_code)]

use std::ops::Range;

use sconce_multi_tensor::vectorised;

use crate::dropout::Mask;
use crate::lanes::sum;
use crate::matrix::{Matrix, Shared, multiply, multiply_raw};
use crate::{Pool, softmax};

const BAND: usize = 64;

/// Attention over an input of `[sequences, positions, 3, heads, width]`: queries, keys and values.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Attention {
    pub sequences: usize,
    pub positions: usize,
    pub heads: usize,
    pub width: usize,
    pub dropout: Option<Mask>,
}

impl Attention {
    /// Fills `output`, of `[sequences, positions, heads, width]`.
    pub fn forward<E>(&self, input: &[f32], output: &mut [f32], pool: Pool<'_, E>) -> Result<(), E> {
        assert_eq!([input.len(), 3 * output.len()], [3 * self.elements(); 2]);
        let (output, stride) = (Shared(output.as_mut_ptr()), self.heads * self.width);
        pool(self.sequences * self.heads, &|head| {
            let [queries, keys, values] = [0, 1, 2].map(|part| self.view(input, head, part, 3));
            let mut shares = Vec::new();
            for band in self.bands() {
                self.shares(&mut shares, queries, keys, &band);
                self.drop_out(&mut shares, head, &band);
                let at = output.at(self.offset(head, 0, 1) + band.start * stride);
                // SAFETY: these rows of this head's columns lie within the output, and are this task's alone.
                unsafe {
                    multiply_raw(at, stride, dense(&shares, &band), values.rows(0..band.end), [0.0, 1.0])
                };
            }
        })
    }

    /// Fills `output` with the gradient of `input`.
    pub fn backward<E>(
        &self,
        input: &[f32],
        gradient: &[f32],
        output: &mut [f32],
        pool: Pool<'_, E>,
    ) -> Result<(), E> {
        assert_eq!([input.len(), 3 * gradient.len(), output.len()], [3 * self.elements(); 3]);
        let (output, stride, scale) =
            (Shared(output.as_mut_ptr()), 3 * self.heads * self.width, self.scale());
        pool(self.sequences * self.heads, &|head| {
            let [queries, keys, values] = [0, 1, 2].map(|part| self.view(input, head, part, 3));
            let [of_queries, of_keys, of_values] = [0, 1, 2].map(|part| self.offset(head, part, 3));
            let (mut shares, mut slopes) = (Vec::new(), Vec::new());
            // The last band sees every key, so it sets what the others add to.
            for band in self.bands().rev() {
                let (incoming, keep) = (
                    self.view(gradient, head, 0, 1).rows(band.clone()),
                    f32::from(band.end < self.positions),
                );
                self.shares(&mut shares, queries, keys, &band);
                slopes.resize(shares.len(), 0.0);
                multiply(&mut slopes, incoming, values.rows(0..band.end).t(), [0.0, 1.0]);
                self.drop_out(&mut slopes, head, &band);
                through_softmax(&mut slopes, &shares, band.end);
                self.drop_out(&mut shares, head, &band);
                let (shares, slopes) = (dense(&shares, &band), dense(&slopes, &band));
                // SAFETY: this head's columns of each of the three parts lie within the output, and are this task's alone.
                unsafe {
                    multiply_raw(
                        output.at(of_queries + band.start * stride),
                        stride,
                        slopes,
                        keys.rows(0..band.end),
                        [0.0, scale],
                    );
                    multiply_raw(output.at(of_keys), stride, slopes.t(), queries.rows(band), [keep, scale]);
                    multiply_raw(output.at(of_values), stride, shares.t(), incoming, [keep, 1.0]);
                }
            }
        })
    }

    fn elements(&self) -> usize {
        self.sequences * self.positions * self.heads * self.width
    }

    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    fn bands(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        (0..self.positions).step_by(BAND).map(|start| start..self.positions.min(start + BAND))
    }

    /// Where one of `parts` parts of a head starts. Heads are counted through all the sequences.
    fn offset(&self, head: usize, part: usize, parts: usize) -> usize {
        ((head / self.heads * self.positions * parts + part) * self.heads + head % self.heads) * self.width
    }

    fn view<'a>(&self, values: &'a [f32], head: usize, part: usize, parts: usize) -> Matrix<'a> {
        Matrix::new(
            &values[self.offset(head, part, parts)..],
            [self.positions, self.width],
            [parts * self.heads * self.width, 1],
        )
    }

    /// What each query of a band gives to each key up to the band's end.
    fn shares(&self, shares: &mut Vec<f32>, queries: Matrix<'_>, keys: Matrix<'_>, band: &Range<usize>) {
        shares.resize(band.len() * band.end, 0.0);
        multiply(shares, queries.rows(band.clone()), keys.rows(0..band.end).t(), [0.0, self.scale()]);
        vectorised(
            #[inline(always)]
            || {
                for (row, query) in shares.chunks_exact_mut(band.end).zip(band.clone()) {
                    // Whole vectors, masked, are faster than a ragged end.
                    let end = band.end.min((query + 1).next_multiple_of(32));
                    row[query + 1..end].fill(f32::NEG_INFINITY);
                    row[end..].fill(0.0);
                    softmax::in_place(&mut row[..end]);
                }
            },
        );
    }

    fn drop_out(&self, values: &mut [f32], head: usize, band: &Range<usize>) {
        let Some(mask) = self.dropout else { return };
        let first = (head * self.positions + band.start) * self.positions;
        vectorised(
            #[inline(always)]
            || {
                for (at, value) in values.iter_mut().enumerate() {
                    *value = mask.apply(first + at, *value);
                }
            },
        );
    }
}

fn dense<'a>(values: &'a [f32], band: &Range<usize>) -> Matrix<'a> {
    Matrix::new(values, [band.len(), band.end], [band.end, 1])
}

fn through_softmax(slopes: &mut [f32], shares: &[f32], keys: usize) {
    vectorised(
        #[inline(always)]
        || {
            for (slopes, shares) in slopes.chunks_exact_mut(keys).zip(shares.chunks_exact(keys)) {
                let level = sum([slopes, shares], |[slope, share]| slope * share);
                for (slope, share) in slopes.iter_mut().zip(shares) {
                    *slope = (*slope - level) * share;
                }
            }
        },
    );
}
