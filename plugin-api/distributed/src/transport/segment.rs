//! Memory that the ranks of one machine share, and the counters by which they take turns in it.
//!
//! It is a `memfd`, which peers open through `/proc`. Having no name, it cannot be left behind.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use memmap2::MmapRaw;

/// Each rank has two slots of this size, small enough to stay in a core's cache.
pub const SLOT: usize = 256 << 10;
/// All the mailboxes of a group together, unless that would leave each under a page.
const MAILBOXES: usize = 1 << 20;

/// A number that one rank raises and others wait for, with what its owner says of each of its two slots.
#[repr(C, align(128))]
pub struct Counter {
    value: AtomicU32,
    sleepers: AtomicU32,
    pub notes: [[AtomicU64; 2]; 2],
}

impl Counter {
    pub fn get(&self) -> u32 {
        self.value.load(SeqCst)
    }

    /// It wraps, and is never more than a step or two from any value that is waited for.
    pub fn has_reached(&self, target: u32) -> bool {
        self.get().wrapping_sub(target) as i32 >= 0
    }

    pub fn raise(&self) {
        self.value.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            // SAFETY: the address is this live counter's.
            unsafe { libc::syscall(libc::SYS_futex, self.value.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
        }
    }

    /// Sleeps until it is no longer `seen`, or for `most`, which must be under a second.
    pub fn sleep(&self, seen: u32, most: Duration) {
        let most = libc::timespec { tv_sec: 0, tv_nsec: most.subsec_nanos().into() };
        self.sleepers.fetch_add(1, SeqCst);
        // SAFETY: the address is this live counter's, and the time outlives the call.
        unsafe {
            libc::syscall(libc::SYS_futex, self.value.as_ptr(), libc::FUTEX_WAIT, seen, &raw const most)
        };
        self.sleepers.fetch_sub(1, SeqCst);
    }
}

/// A token, then a counter for each rank and two for each pair, then the slots, then the mailboxes.
pub struct Segment {
    map: MmapRaw,
    file: File,
    ranks: usize,
}

impl Segment {
    /// Takes all its memory now, so that a shortage is an error here and not a crash later.
    pub fn create(ranks: usize, token: &str) -> io::Result<Self> {
        // SAFETY: the name is a C string.
        let descriptor @ 0.. = (unsafe { libc::memfd_create(c"sconce".as_ptr(), libc::MFD_CLOEXEC) }) else {
            return Err(io::Error::last_os_error());
        };
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        // SAFETY: the descriptor is open.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, Self::len(ranks) as i64) } {
            0 => file.write_all_at(token.as_bytes(), 0)?,
            code => return Err(io::Error::from_raw_os_error(code)),
        }
        Ok(Self { map: MmapRaw::map_raw(&file)?, file, ranks })
    }

    /// The token proves that `path` leads to the segment, which in another container it would not.
    pub fn open(path: &str, ranks: usize, token: &str) -> io::Result<Self> {
        let is_it = std::fs::read_link(path)?.to_string_lossy().starts_with("/memfd:sconce");
        let file = is_it.then(|| File::options().read(true).write(true).open(path)).transpose()?;
        let mut found = vec![0; token.len()];
        match file {
            Some(file)
                if file.read_exact_at(&mut found, 0).is_ok()
                    && found == token.as_bytes()
                    && file.metadata()?.len() == Self::len(ranks) as u64 =>
            {
                Ok(Self { map: MmapRaw::map_raw(&file)?, file, ranks })
            }
            _ => Err(io::Error::other("the ranks do not see each other's processes")),
        }
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    fn slots_start(ranks: usize) -> usize {
        ((1 + ranks + 2 * ranks * ranks) * size_of::<Counter>()).next_multiple_of(4096)
    }

    fn mailbox_len(ranks: usize) -> usize {
        (MAILBOXES / (ranks * ranks)).next_multiple_of(4096).max(4096)
    }

    fn len(ranks: usize) -> usize {
        Self::slots_start(ranks) + 2 * ranks * SLOT + ranks * ranks * Self::mailbox_len(ranks)
    }

    fn counter(&self, index: usize) -> &Counter {
        assert!(index < self.ranks + 2 * self.ranks * self.ranks);
        // SAFETY: it lies within the mapping, aligned, and atomics may be shared and may start as zeros.
        unsafe { &*self.map.as_ptr().cast::<Counter>().add(1 + index) }
    }

    /// The rounds that a rank has come to.
    pub fn arrivals(&self, rank: usize) -> &Counter {
        self.counter(rank)
    }

    /// The pieces that have been put in a mailbox, and those that have been taken out.
    pub fn traffic(&self, from: usize, to: usize) -> [&Counter; 2] {
        [0, 1].map(|side| self.counter(self.ranks + 2 * (from * self.ranks + to) + side))
    }

    pub fn slot(&self, rank: usize, round: u32) -> *mut [u8] {
        self.region(Self::slots_start(self.ranks) + (2 * rank + round as usize % 2) * SLOT, SLOT)
    }

    pub fn mailbox(&self, from: usize, to: usize) -> *mut [u8] {
        let (start, len) =
            (Self::slots_start(self.ranks) + 2 * self.ranks * SLOT, Self::mailbox_len(self.ranks));
        self.region(start + (from * self.ranks + to) * len, len)
    }

    fn region(&self, start: usize, len: usize) -> *mut [u8] {
        assert!(start + len <= self.map.len());
        std::ptr::slice_from_raw_parts_mut(self.map.as_mut_ptr().wrapping_add(start), len)
    }
}
