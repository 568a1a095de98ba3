//! Memory for gathered features that is used again. Fresh pages would cost more than the gathering does.

use std::sync::{Mutex, PoisonError};

use sconce_plugin::Memory;

/// Smaller blocks are recycled well enough by the allocator.
const WORTH_KEEPING: usize = 4 << 20;
const MOST_KEPT: usize = 2;

static SPARE: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());

/// Bytes with any content, aligned for any type.
pub struct Pooled {
    words: Vec<u64>,
    len: usize,
}

impl Pooled {
    pub fn take(len: usize) -> Self {
        let needed = len.div_ceil(8);
        let spare = (len >= WORTH_KEEPING)
            .then(|| SPARE.lock().unwrap_or_else(PoisonError::into_inner).pop())
            .flatten();
        // The margin is never touched unless a later batch is larger, and so costs nothing until then.
        Self {
            words: spare
                .filter(|words| words.len() >= needed)
                .unwrap_or_else(|| vec![0; needed + needed / 4]),
            len,
        }
    }
}

impl AsMut<[u8]> for Pooled {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.words.bytes()[..self.len]
    }
}

impl Memory for Pooled {
    fn bytes(&mut self) -> &mut [u8] {
        self.as_mut()
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        if self.len >= WORTH_KEEPING && spare.len() < MOST_KEPT {
            spare.push(std::mem::take(&mut self.words));
        }
    }
}
