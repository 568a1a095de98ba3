//! Cuts many tensors into chunks, and shares the chunks among threads.

use std::ops::Range;

/// The most elements in a chunk. It is fixed, so that sums are taken in the same order on any machine.
pub const CHUNK: usize = 1 << 14;

/// The least work that repays waking another thread.
const ELEMENTS_PER_THREAD: usize = 1 << 15;

/// A run of elements within one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk {
    /// The tensor's position in the list.
    pub tensor: usize,
    /// The elements.
    pub elements: Range<usize>,
}

/// Covers tensors of these `lengths`, in order. An empty tensor has no chunk.
pub fn chunks(lengths: impl IntoIterator<Item = usize>) -> Vec<Chunk> {
    let of_tensor = |(tensor, len): (usize, usize)| {
        (0..len).step_by(CHUNK).map(move |start| Chunk { tensor, elements: start..len.min(start + CHUNK) })
    };
    lengths.into_iter().enumerate().flat_map(of_tensor).collect()
}

/// Cuts `chunks` into at most `threads` consecutive shares of about equal numbers of elements.
pub fn shares(chunks: &[Chunk], threads: usize) -> Vec<Range<usize>> {
    let total: usize = chunks.iter().map(|chunk| chunk.elements.len()).sum();
    let count = threads.min(total / ELEMENTS_PER_THREAD).max(1);
    let (mut shares, mut start, mut covered) = (Vec::with_capacity(count), 0, 0);
    for (index, chunk) in chunks.iter().enumerate() {
        covered += chunk.elements.len();
        if covered as u128 * count as u128 >= total as u128 * (shares.len() + 1) as u128 {
            shares.push(start..index + 1);
            start = index + 1;
        }
    }
    shares
}
