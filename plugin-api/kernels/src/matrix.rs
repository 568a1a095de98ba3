//! Matrix products, on the `gemm` crate.

// Threads fill parts of one output that are interleaved, which slices cannot express.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::Pool;

/// The multiplications below which a thread costs more than it saves.
const GRAIN: usize = 1 << 18;
/// Parts are whole multiples of this many rows or columns, so that the vector kernels are full.
const TILE: usize = 16;

/// A view of a slice as a matrix.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    sides: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// Panics unless `values` holds every element.
    pub fn new(values: &'a [f32], sides: [usize; 2], strides: [usize; 2]) -> Self {
        assert!(
            sides.contains(&0) || (sides[0] - 1) * strides[0] + (sides[1] - 1) * strides[1] < values.len()
        );
        Self { values, sides, strides }
    }

    /// Its transpose.
    #[must_use]
    pub fn t(self) -> Self {
        Self { sides: [self.sides[1], self.sides[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Some of its rows.
    #[must_use]
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self::new(&self.values[rows.start * self.strides[0]..], [rows.len(), self.sides[1]], self.strides)
    }
}

/// The first element of an output, of which each thread writes its own part.
#[derive(Clone, Copy)]
pub(crate) struct Shared(pub *mut f32);

// SAFETY: it is only an address; whoever writes through it answers for that.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn at(&self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }
}

/// Sets an output whose rows are `stride` apart to `keep` times itself plus `scale` times the product.
///
/// # Safety
///
/// Those elements must be valid to write, and nothing else may touch them meanwhile.
pub(crate) unsafe fn multiply_raw(
    output: *mut f32,
    stride: usize,
    a: Matrix<'_>,
    b: Matrix<'_>,
    [keep, scale]: [f32; 2],
) {
    let ([rows, depth], columns) = (a.sides, b.sides[1]);
    assert_eq!(depth, b.sides[0]);
    let ([a_rows, a_columns], [b_rows, b_columns]) =
        (a.strides.map(|s| s as isize), b.strides.map(|s| s as isize));
    // SAFETY: `Matrix::new` checked the inputs' bounds, and the caller answers for the output.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            output,
            1,
            stride as isize,
            keep != 0.0,
            a.values.as_ptr(),
            a_columns,
            a_rows,
            b.values.as_ptr(),
            b_columns,
            b_rows,
            keep,
            scale,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// Sets a row-major `output` to `keep` times itself plus `scale` times the product, on this thread.
pub fn multiply(output: &mut [f32], a: Matrix<'_>, b: Matrix<'_>, keep_and_scale: [f32; 2]) {
    assert_eq!(output.len(), a.sides[0] * b.sides[1]);
    // SAFETY: the slice is exactly the output, and is borrowed exclusively.
    unsafe { multiply_raw(output.as_mut_ptr(), b.sides[1], a, b, keep_and_scale) }
}

/// As [`multiply`], for pairs of one shape whose outputs follow each other, on up to `threads` of `pool`.
pub fn multiply_all<E>(
    output: &mut [f32],
    pairs: &[[Matrix<'_>; 2]],
    keep_and_scale: [f32; 2],
    threads: usize,
    pool: Pool<'_, E>,
) -> Result<(), E> {
    let Some(&[first, second]) = pairs.first() else { return Ok(()) };
    let ([rows, depth], columns) = (first.sides, second.sides[1]);
    assert!(pairs.iter().all(|[a, b]| (a.sides, b.sides) == (first.sides, second.sides)));
    assert_eq!(output.len(), pairs.len() * rows * columns);
    let threads = threads.min(output.len().saturating_mul(depth) / GRAIN).max(1);
    let side = rows.max(columns);
    let step = side.div_ceil(threads.div_ceil(pairs.len())).max(1).next_multiple_of(TILE);
    let (parts, output) = (side.div_ceil(step), Shared(output.as_mut_ptr()));
    let task = |index: usize| {
        let (pair, start) = (index / parts, index % parts * step);
        let ([a, b], part) = (pairs[pair], start..side.min(start + step));
        let (offset, a, b) = if rows >= columns {
            (start * columns, a.rows(part), b)
        } else {
            (start, a, b.t().rows(part).t())
        };
        // SAFETY: each task has its own rows or columns of its own pair's output, within the slice.
        unsafe { multiply_raw(output.at(pair * rows * columns + offset), columns, a, b, keep_and_scale) }
    };
    if threads > 1 {
        return pool(pairs.len() * parts, &task);
    }
    (0..pairs.len() * parts).for_each(task);
    Ok(())
}
