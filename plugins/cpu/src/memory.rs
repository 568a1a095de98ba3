//! Has the C allocator keep what is freed.
//!
//! By default glibc hands the top of its heap back after each backward pass, and the next step faults it in again.

#![allow(unsafe_code)]

/// glibc allows no more. Larger blocks are still mapped and unmapped each time, so they never fragment the heap.
const LARGEST_KEPT_BLOCK: i32 = 32 << 20;
const MOST_KEPT: i32 = 1 << 30;

pub fn keep() {
    // SAFETY: both calls only set a threshold, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK);
        libc::mallopt(libc::M_TRIM_THRESHOLD, MOST_KEPT);
    }
}
