//! How much memory there is, and how the C allocator treats what is freed.

#![allow(unsafe_code)]

/// glibc allows no more. Larger blocks are still mapped and unmapped each time, so they never fragment the heap.
const LARGEST_KEPT_BLOCK: i32 = 32 << 20;
const MOST_KEPT: i32 = 1 << 30;

/// The machine's memory, or its control group's limit if that is less.
pub fn installed() -> Option<u64> {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let total = read("/proc/meminfo")
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB")?.trim().parse::<u64>().ok())?;
    let own = read("/proc/self/cgroup")
        .lines()
        .find_map(|line| Some(line.strip_prefix("0::")?.to_owned()))
        .unwrap_or_default();
    let groups = std::path::Path::new(&own)
        .ancestors()
        .map(|group| format!("/sys/fs/cgroup{}/memory.max", group.display()));
    let limits = groups
        .chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".to_owned()])
        .filter_map(|file| read(&file).trim().parse().ok());
    limits.chain([total * 1024]).min()
}

/// By default glibc hands the top of its heap back after each backward pass, and the next step faults it in again.
pub fn keep() {
    // SAFETY: both calls only set a threshold, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK);
        libc::mallopt(libc::M_TRIM_THRESHOLD, MOST_KEPT);
    }
}
