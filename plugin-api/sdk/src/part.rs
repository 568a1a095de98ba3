//! How a parameter may be cut among ranks, and which of it one rank then holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Collectives, Error, Result, Tensor};

/// The `index`-th of `parts` stretches of `0..len`. They differ by at most 1, and the longer come first.
pub fn share(len: usize, index: usize, parts: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// How a layer can work on a slice of one of its parameters.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Cut {
    /// The layer's name. All its parameters are cut, or none.
    pub layer: String,
    /// The dimension.
    pub dim: usize,
    /// Each of this many equal sections of that dimension is cut alike, as queries, keys and values are.
    pub sections: usize,
    /// The places that stay together, as those of one head do.
    pub grain: usize,
    /// Whether this matrix can be cut along its other dimension instead. The layer's other parameters then stay whole.
    pub turns: bool,
}

impl Cut {
    /// Anywhere along `dim`.
    pub fn new(layer: &str, dim: usize) -> Self {
        Self { layer: layer.to_owned(), dim, sections: 1, grain: 1, turns: false }
    }

    /// The places along the dimension that one of `ranks` takes, of a parameter of `shape`.
    pub fn stretches(&self, shape: &[usize], rank: usize, ranks: usize) -> Vec<Range<usize>> {
        let section = shape[self.dim] / self.sections;
        let own = share(section / self.grain, rank, ranks);
        (0..self.sections)
            .map(|index| index * section + own.start * self.grain..index * section + own.end * self.grain)
            .collect()
    }
}

/// Tells a model that it is bound to a slice of a parameter, and who has the others.
#[derive(Clone)]
#[non_exhaustive]
pub struct Sharding {
    /// The ranks that share the parameter.
    pub group: Collectives,
    /// The dimension along which it is cut.
    pub dim: usize,
    /// Each rank's length along it.
    pub sizes: Vec<usize>,
}

impl Sharding {
    /// Cut along `dim`, into `sizes`.
    pub fn new(group: Collectives, dim: usize, sizes: Vec<usize>) -> Self {
        Self { group, dim, sizes }
    }
}

/// The elements of a whole tensor that one rank holds: a range of those of a slice, in row-major order.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Part {
    /// The shape of the whole.
    pub whole: Vec<usize>,
    /// The slice: a dimension, and the stretches of it, in order. With none, it is the whole.
    pub slice: Option<(usize, Vec<Range<usize>>)>,
    /// The range.
    pub elements: Range<usize>,
    /// Whether another rank holds the same elements, and answers for them in sums and checkpoints.
    pub is_copy: bool,
}

impl Part {
    /// All of a slice.
    pub fn new(whole: &[usize], slice: Option<(usize, Vec<Range<usize>>)>) -> Self {
        let mut part = Self { whole: whole.to_vec(), slice, elements: 0..0, is_copy: false };
        part.elements.end = part.slice_shape().iter().product();
        part
    }

    /// The shape of the slice.
    pub fn slice_shape(&self) -> Vec<usize> {
        let mut shape = self.whole.clone();
        self.slice.iter().for_each(|(dim, stretches)| shape[*dim] = stretches.iter().map(Range::len).sum());
        shape
    }

    /// Fails unless it lies within the whole.
    pub fn check(&self) -> Result<()> {
        let is_within = |(dim, stretches): &(usize, Vec<Range<usize>>)| {
            let ends: Vec<_> = stretches
                .iter()
                .flat_map(|stretch| [stretch.start, stretch.end])
                .chain(self.whole.get(*dim).copied())
                .collect();
            *dim < self.whole.len() && ends.is_sorted()
        };
        let is_sound =
            self.whole.iter().try_fold(8usize, |count, side| count.checked_mul(*side.max(&1))).is_some()
                && self.slice.iter().all(is_within)
                && self.elements.start <= self.elements.end
                && self.elements.end <= self.slice_shape().iter().product();
        if is_sound { Ok(()) } else { Err(Error::input(format!("{self:?} does not lie within its whole"))) }
    }

    /// Where its elements lie in the whole, in order.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let Some((dim, stretches)) = &self.slice else {
            return Vec::from_iter((!self.elements.is_empty()).then(|| self.elements.clone()));
        };
        let (inner, mut seen): (usize, _) = (self.whole[dim + 1..].iter().product(), 0);
        let rows = (0..self.whole[..*dim].iter().product()).map(|row: usize| row * self.whole[*dim]);
        let all = rows.flat_map(|row| {
            stretches.iter().map(move |stretch| (row + stretch.start) * inner..(row + stretch.end) * inner)
        });
        let clip = |run: Range<usize>| {
            let start = seen;
            seen += run.len();
            let (from, to) = (self.elements.start.max(start), self.elements.end.min(seen));
            (from < to).then(|| run.start + (from - start)..run.start + (to - start))
        };
        all.filter_map(clip).collect()
    }

    /// Fills the places in `bytes`, this part's memory, whose elements `other` has in `from`. Returns their count.
    pub fn copy_from(&self, bytes: &mut [u8], other: &Self, from: &Tensor) -> Result<usize> {
        let (size, source) = (from.dtype()?.size(), from.bytes()?);
        if self.whole != other.whole
            || source.len() != other.elements.len() * size
            || bytes.len() != self.elements.len() * size
        {
            return Err(Error::failure(format!(
                "{from:?} is not a part of a tensor of shape {:?}",
                self.whole
            )));
        }
        let mut copied = 0;
        for (to, from, len) in self.overlaps(other) {
            bytes[to * size..][..len * size].copy_from_slice(&source[from * size..][..len * size]);
            copied += len;
        }
        Ok(copied)
    }

    /// Each stretch that both hold: where it starts in this part, where in the other, and its length.
    pub fn overlaps(&self, other: &Self) -> Vec<(usize, usize, usize)> {
        let (ours, theirs, mut found) = (self.runs(), other.runs(), Vec::new());
        let (mut ours, mut theirs, mut before) = (ours.iter().peekable(), theirs.iter().peekable(), (0, 0));
        while let (Some(&one), Some(&two)) = (ours.peek(), theirs.peek()) {
            let (start, end) = (one.start.max(two.start), one.end.min(two.end));
            found.extend(
                (start < end)
                    .then(|| (before.0 + start - one.start, before.1 + start - two.start, end - start)),
            );
            if one.end <= two.end {
                before.0 += ours.next().map_or(0, Range::len);
            } else {
                before.1 += theirs.next().map_or(0, Range::len);
            }
        }
        found
    }
}
