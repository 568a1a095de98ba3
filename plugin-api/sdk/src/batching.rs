//! Which examples make up a batch, as a pure function of its address.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use crate::random::{Random, derive};
use crate::{BatchAddress, Error, Result, SplitSize};

/// Cuts examples `0..len` into batches, in order or shuffled afresh for each epoch.
#[derive(Debug)]
pub struct Batching {
    len: usize,
    batch_size: usize,
    shuffle_seed: Option<u64>,
    /// The latest epoch's order: only a cache.
    order: Mutex<Option<(u64, Vec<usize>)>>,
}

impl Batching {
    /// Batches in order. The last may be short.
    pub fn new(len: usize, batch_size: NonZeroUsize) -> Self {
        Self { len, batch_size: batch_size.get(), shuffle_seed: None, order: Mutex::new(None) }
    }

    /// Shuffles each epoch by the run's `seed`.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { shuffle_seed: Some(seed), ..self }
    }

    /// The number of examples and of batches.
    pub fn size(&self) -> SplitSize {
        SplitSize::new(self.len, self.len.div_ceil(self.batch_size))
    }

    /// The examples of the whole batch. [`BatchAddress::share`] gives one rank's part of them.
    pub fn examples(&self, address: &BatchAddress) -> Result<Vec<usize>> {
        if address.index >= self.size().batches {
            return Err(Error::failure(format!(
                "the {} split has no batch {}",
                address.split, address.index
            )));
        }
        let start = address.index * self.batch_size;
        let range = start..self.len.min(start.saturating_add(self.batch_size));
        let Some(seed) = self.shuffle_seed else { return Ok(range.collect()) };

        let mut cache = self.order.lock().unwrap_or_else(PoisonError::into_inner);
        cache.take_if(|(epoch, _)| *epoch != address.epoch);
        let (_, order) = cache.get_or_insert_with(|| {
            let mut order: Vec<_> = (0..self.len).collect();
            Random::new(derive(seed, "shuffle", &[address.epoch])).shuffle(&mut order);
            (address.epoch, order)
        });
        Ok(order[range].to_vec())
    }
}
