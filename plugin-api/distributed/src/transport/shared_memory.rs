//! Operations through shared memory, in rounds.
//!
//! In a round each rank fills its own slot, announces it, waits for all the others, and reads theirs. Rounds
//! take two slots in turn. A rank comes back to a slot only after the round between, which every rank
//! announces only once it has finished reading, so no slot is written while it is read.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use sconce_plugin::{DType, Error, Reduce};

use super::segment::{Counter, SLOT};
use super::{Break, Segment, Transport};
use crate::reduce::combine;
use crate::watch::Watch;

/// How long to stay awake for a peer. Being woken takes tens of microseconds, as long as a small step.
const SPIN: Duration = Duration::from_micros(200);
const BETWEEN_CHECKS: Duration = Duration::from_millis(50);
/// From here on, three or more ranks gain by each summing only its own share.
const SHARED_SUM: usize = 16 << 10;
/// The signature of an exchange. That of an all-reduce is never 0.
const EXCHANGE: u64 = 0;
/// Each part of a slot in an exchange starts with the length of all that its owner sends there.
const HEADER: usize = size_of::<u64>();

pub struct SharedMemory {
    pub segment: Segment,
    pub rank: usize,
    /// The process of each rank.
    pub processes: Vec<u32>,
    /// Whether the machine has more ranks than cores.
    pub is_crowded: bool,
    pub watch: Arc<Watch>,
}

impl SharedMemory {
    fn size(&self) -> usize {
        self.processes.len()
    }

    /// Takes part in one round. Returns every rank's slot, to be read before the next round, and whether any
    /// rank has more to send.
    fn round(
        &self,
        signature: u64,
        has_more: bool,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Break>,
    ) -> Result<(Vec<&[u8]>, bool), Break> {
        let mine = self.segment.arrivals(self.rank);
        let round = mine.get().wrapping_add(1);
        // SAFETY: by the rule above, no rank reads this slot until it is announced.
        fill(unsafe { &mut *self.segment.slot(self.rank, round) })?;
        let side = round as usize % 2;
        mine.notes[side]
            .iter()
            .zip([signature, has_more.into()])
            .for_each(|(note, value)| note.store(value, Relaxed));
        mine.raise();

        let mut any_has_more = false;
        for peer in 0..self.size() {
            let theirs = self.segment.arrivals(peer);
            self.wait(theirs, round, peer)?;
            if theirs.notes[side][0].load(Relaxed) != signature {
                return Err(disagreement(peer));
            }
            any_has_more |= theirs.notes[side][1].load(Relaxed) != 0;
        }
        // SAFETY: all are announced, and by the rule above none is written before this rank's next round.
        Ok(((0..self.size()).map(|peer| unsafe { &*self.segment.slot(peer, round) }).collect(), any_has_more))
    }

    fn wait(&self, counter: &Counter, target: u32, peer: usize) -> Result<(), Break> {
        let mut start = None;
        loop {
            let seen = counter.get();
            if counter.has_reached(target) {
                return Ok(());
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited < SPIN {
                // On a crowded machine the peer may be waiting for this very core.
                if self.is_crowded || waited > SPIN / 10 {
                    std::thread::yield_now()
                } else {
                    std::hint::spin_loop()
                }
                continue;
            }
            counter.sleep(seen, BETWEEN_CHECKS);
            // The link is gone from a process that has ended, even before it is reaped.
            let has_ended = || std::fs::read_link(format!("/proc/{}/exe", self.processes[peer])).is_err();
            let is_lost = !counter.has_reached(target) && (waited > self.watch.timeout || has_ended());
            if !counter.has_reached(target) {
                self.watch.check()?;
                if is_lost {
                    return Err(Break::Silence(format!("no word from process {}", self.processes[peer])));
                }
            }
        }
    }
}

fn disagreement(peer: usize) -> Break {
    Error::failure(format!(
        "the ranks disagree: rank {peer} of the group asked for another operation, or another size"
    ))
    .into()
}

impl Transport for SharedMemory {
    fn exchange(&self, sends: &[&[u8]], output: &mut [u8], sizes: &[usize]) -> Result<(), Break> {
        let part = SLOT / self.size() / HEADER * HEADER;
        let room = part - HEADER;
        let piece = |len: usize, done: usize| len.min(done)..len.min(done + room);
        for done in (0..).step_by(room) {
            let has_more = sends.iter().any(|send| send.len() > done + room);
            let (slots, any_has_more) = self.round(EXCHANGE, has_more, |slot| {
                for (peer, (send, place)) in sends.iter().zip(slot.chunks_exact_mut(part)).enumerate() {
                    let bytes = if peer == self.rank { &[] } else { &send[piece(send.len(), done)] };
                    place[..HEADER].copy_from_slice(&(send.len() as u64).to_ne_bytes());
                    place[HEADER..][..bytes.len()].copy_from_slice(bytes);
                }
                Ok(())
            })?;
            let mut start = 0;
            for (peer, (slot, &size)) in slots.iter().zip(sizes).enumerate() {
                let (header, bytes) = slot[self.rank * part..].split_at(HEADER);
                if header != (size as u64).to_ne_bytes() {
                    return Err(disagreement(peer));
                }
                let range = piece(size, done);
                let bytes = if peer == self.rank { &sends[peer][range.clone()] } else { bytes };
                output[start..][range.clone()].copy_from_slice(&bytes[..range.len()]);
                start += size;
            }
            if !any_has_more {
                break;
            }
        }
        Ok(())
    }

    fn all_reduce(&self, bytes: &mut [u8], dtype: DType, reduce: Reduce) -> Result<(), Break> {
        let signature = (bytes.len() as u64) << 16 | (dtype as u64) << 8 | (reduce as u64 + 1);
        for chunk in bytes.chunks_mut(SLOT) {
            let len = chunk.len();
            let (slots, _) = self.round(signature, false, |slot| {
                slot[..len].copy_from_slice(chunk);
                Ok(())
            })?;
            let parts = |range: std::ops::Range<usize>| {
                slots.iter().map(|slot| &slot[range.clone()]).collect::<Vec<_>>()
            };
            if self.size() < 3 || len < SHARED_SUM {
                combine(chunk, &parts(0..len), dtype, reduce)?;
                continue;
            }
            let width = len.div_ceil(self.size()).next_multiple_of(64);
            let share = |rank: usize| len.min(rank * width)..len.min((rank + 1) * width);
            let mine = share(self.rank);
            let (sums, _) = self.round(signature, false, |slot| {
                Ok(combine(&mut slot[mine.clone()], &parts(mine), dtype, reduce)?)
            })?;
            sums.iter()
                .enumerate()
                .for_each(|(peer, slot)| chunk[share(peer)].copy_from_slice(&slot[share(peer)]));
        }
        Ok(())
    }

    fn send(&self, bytes: &[u8], to: usize) -> Result<(), Break> {
        let ([put, taken], mailbox) =
            (self.segment.traffic(self.rank, to), self.segment.mailbox(self.rank, to));
        for piece in bytes.chunks(mailbox.len()) {
            self.wait(taken, put.get(), to)?;
            // SAFETY: the peer has taken every piece so far, and reads again only once this one is announced.
            let place = unsafe { &mut *mailbox };
            place[..piece.len()].copy_from_slice(piece);
            put.notes[0][0].store(bytes.len() as u64, Relaxed);
            put.raise();
        }
        Ok(())
    }

    fn receive(&self, bytes: &mut [u8], from: usize) -> Result<(), Break> {
        let ([put, taken], mailbox) =
            (self.segment.traffic(from, self.rank), self.segment.mailbox(from, self.rank));
        let len = bytes.len() as u64;
        for piece in bytes.chunks_mut(mailbox.len()) {
            self.wait(put, taken.get().wrapping_add(1), from)?;
            if put.notes[0][0].load(Relaxed) != len {
                return Err(disagreement(from));
            }
            // SAFETY: the piece is announced, and the peer writes again only once it is marked as taken.
            let place = unsafe { &*mailbox };
            piece.copy_from_slice(&place[..piece.len()]);
            taken.raise();
        }
        Ok(())
    }
}
