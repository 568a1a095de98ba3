//! What carries bytes between ranks. Every operation of a group is built on these four.

mod gloo;
mod segment;
mod shared_memory;

use sconce_plugin::{DType, Error, Reduce};
pub use segment::Segment;
pub use shared_memory::SharedMemory;

/// Why an operation did not end.
pub enum Break {
    /// A peer has gone or is late, and the job's watch must find out which, and why.
    Silence(String),
    /// The cause is known.
    Fault(Error),
}

impl From<Error> for Break {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

/// Calls to the first two methods come one at a time, as do those to each peer of each of the others.
pub trait Transport: Send + Sync {
    /// Sends `sends[rank]` to each rank, this one included, and fills `output` with `sizes[rank]` bytes from each.
    fn exchange(&self, sends: &[&[u8]], output: &mut [u8], sizes: &[usize]) -> Result<(), Break>;
    fn all_reduce(&self, bytes: &mut [u8], dtype: DType, reduce: Reduce) -> Result<(), Break>;
    fn send(&self, bytes: &[u8], to: usize) -> Result<(), Break>;
    fn receive(&self, bytes: &mut [u8], from: usize) -> Result<(), Break>;
}
