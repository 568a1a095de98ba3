//! libtorch's CPU generator and thread pool.

use sconce_plugin::Result;

/// Seeds the CPU's generator, and no other device's.
pub fn seed(seed: u64) -> Result<()> {
    crate::shim::seed_cpu(seed)
}

/// Calls `task` for each of `0..count` on libtorch's own threads.
pub fn parallel_for(count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
    crate::shim::parallel_for(count, task)
}
