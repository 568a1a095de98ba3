//! A process group on NCCL.
//!
//! Its operations run on a stream of their own, after all that the compute stream was given before them. Waiting for
//! one only holds back the compute stream, and never the CPU. A watchdog aborts those that can no longer end.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sconce_plugin::{Collectives, Error, Operation, ProcessGroup, Result, Tensor, Work};
use sconce_torch::ToTorch;
use sconce_torch::cuda::{Event, Stream};

use crate::driver::Context;
use crate::nccl::{BYTES, Handle, ID_BYTES, Nccl, UniqueId, reduce_code, type_code};

const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

/// NCCL allows one thread at a time on a communicator, so all of this is under one lock.
struct State {
    /// The communicator, or why it was aborted.
    handle: Result<Handle>,
    unfinished: VecDeque<(Arc<Event>, Instant)>,
}

// SAFETY: any thread may use a communicator, as long as no other does meanwhile.
unsafe impl Send for State {}

struct Shared {
    nccl: Nccl,
    context: Context,
    /// The same ranks, on the CPU. It knows when one has failed or died.
    ranks: Collectives,
    timeout: Duration,
    state: Mutex<State>,
    is_dropped: AtomicBool,
}

pub struct Communicator {
    shared: Arc<Shared>,
    device: i32,
    stream: Stream,
    watchdog: Option<JoinHandle<()>>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the communicator is still needed.
    fn look(&self, handle: Handle, unfinished: &mut VecDeque<(Arc<Event>, Instant)>) -> Result<bool> {
        let mut fault = 0;
        self.context.enter()?;
        // SAFETY: the communicator is live, and its lock is held.
        let asked = unsafe { (self.nccl.async_error)(handle, &mut fault) };
        self.nccl.check(asked).and_then(|()| self.nccl.check(fault))?;
        while unfinished.front().map(|(event, _)| event.is_done()).transpose()? == Some(true) {
            unfinished.pop_front();
        }
        match unfinished.front() {
            _ if self.ranks.has_failed() => Err(Error::failure("another rank has failed")),
            Some((_, since)) if since.elapsed() > self.timeout => {
                Err(Error::failure(format!("an operation of NCCL did not end within {:?}", self.timeout)))
            }
            oldest => Ok(oldest.is_some() || !self.is_dropped.load(Ordering::Acquire)),
        }
    }

    /// It ends by aborting in every case, since `ncclCommDestroy` would wait for peers that may be gone.
    fn watch(&self) {
        loop {
            thread::park_timeout(BETWEEN_LOOKS);
            let mut state = self.lock();
            let Ok(handle) = state.handle else { return };
            let why = match self.look(handle, &mut state.unfinished) {
                Ok(true) => continue,
                Ok(false) => Error::failure("the group has ended"),
                Err(why) => why,
            };
            state.handle = Err(why);
            // SAFETY: the communicator is live, and nothing can reach it any more.
            unsafe { (self.nccl.abort)(handle) };
        }
    }
}

impl Communicator {
    pub fn new(
        nccl: Nccl,
        context: Context,
        device: i32,
        ranks: Collectives,
        timeout: Duration,
    ) -> Result<Self> {
        let (mut id, mut handle, stream) = (UniqueId([0; ID_BYTES]), ptr::null_mut(), Stream::side(device)?);
        context.enter()?;
        if ranks.rank() == 0 {
            // SAFETY: the pointer is to a local.
            nccl.check(unsafe { (nccl.unique_id)(&mut id) })?;
        }
        // Once this is over every rank has come, so that NCCL's own meeting, which has no time-out, is short.
        let tensor = Tensor::from_vec(id.0.to_vec(), &[ID_BYTES])?;
        ranks.run(Operation::Broadcast { tensor: tensor.clone(), root: 0 })?;
        id.0.copy_from_slice(&tensor.bytes()?);
        // SAFETY: the pointer is to a local, and the device's context is current.
        nccl.check(unsafe {
            (nccl.init_rank)(&mut handle, ranks.size() as c_int, id, ranks.rank() as c_int)
        })?;

        let state = Mutex::new(State { handle: Ok(handle), unfinished: VecDeque::new() });
        let shared =
            Arc::new(Shared { nccl, context, ranks, timeout, state, is_dropped: AtomicBool::new(false) });
        let watched = shared.clone();
        let watchdog = Some(thread::Builder::new().name("nccl".to_owned()).spawn(move || watched.watch())?);
        Ok(Self { shared, device, stream, watchdog })
    }

    /// Within one of NCCL's groups. Parts that are uneven take a call each, and those that are empty take none.
    ///
    /// # Safety
    ///
    /// The communicator must be live and locked, and the operation's counts must have been checked against its tensors.
    unsafe fn enqueue(&self, operation: &Operation, handle: Handle) -> Result<()> {
        let (nccl, stream) = (&self.shared.nccl, self.stream.handle());
        let bytes = |tensor: &Tensor| Ok::<_, Error>(tensor.elements() * tensor.dtype()?.size());
        let is_even = |counts: &[usize]| counts.iter().all(|count| *count == counts[0] && *count > 0);
        // Each rank that has any, with the address and the count of its stretch of a tensor.
        let stretches = |tensor: &Tensor, counts: &[usize]| {
            let size = tensor.dtype()?.size();
            let starts = counts
                .iter()
                .scan(tensor.address(), |next, count| Some(std::mem::replace(next, *next + count * size)));
            Ok::<Vec<(c_int, usize, usize)>, Error>(
                (0..)
                    .zip(starts)
                    .zip(counts)
                    .filter(|(_, count)| **count > 0)
                    .map(|((peer, at), count)| (peer, at, *count))
                    .collect(),
            )
        };
        // SAFETY: every address and count lies within a contiguous tensor that the stream keeps.
        let results: Vec<c_int> = unsafe {
            match operation {
                Operation::AllReduce { tensor, .. }
                | Operation::Broadcast { tensor, .. }
                | Operation::Send { tensor, .. }
                | Operation::Receive { tensor, .. }
                    if tensor.elements() == 0 =>
                {
                    Vec::new()
                }
                Operation::AllReduce { tensor, reduce } => {
                    vec![(nccl.all_reduce)(
                        tensor.address(),
                        tensor.address(),
                        tensor.elements(),
                        type_code(tensor.dtype()?)?,
                        reduce_code(*reduce),
                        handle,
                        stream,
                    )]
                }
                Operation::AllGather { input, output, counts } if is_even(counts) => vec![(nccl.all_gather)(
                    input.address(),
                    output.address(),
                    bytes(input)?,
                    BYTES,
                    handle,
                    stream,
                )],
                Operation::AllGather { input, output, counts } => {
                    let (size, from) = (input.dtype()?.size(), |root, at| {
                        if root as usize == self.rank() { input.address() } else { at }
                    });
                    stretches(output, counts)?
                        .into_iter()
                        .map(|(root, at, count)| {
                            (nccl.broadcast)(from(root, at), at, count * size, BYTES, root, handle, stream)
                        })
                        .collect()
                }
                Operation::ReduceScatter { input, output, counts, reduce } => {
                    let (dtype, reduce) = (type_code(input.dtype()?)?, reduce_code(*reduce));
                    if is_even(counts) {
                        vec![(nccl.reduce_scatter)(
                            input.address(),
                            output.address(),
                            counts[0],
                            dtype,
                            reduce,
                            handle,
                            stream,
                        )]
                    } else {
                        stretches(input, counts)?
                            .into_iter()
                            .map(|(root, at, count)| {
                                (nccl.reduce)(
                                    at,
                                    output.address(),
                                    count,
                                    dtype,
                                    reduce,
                                    root,
                                    handle,
                                    stream,
                                )
                            })
                            .collect()
                    }
                }
                Operation::AllToAll { input, input_counts, output, output_counts } => {
                    let (size, sent, received) = (
                        input.dtype()?.size(),
                        stretches(input, input_counts)?,
                        stretches(output, output_counts)?,
                    );
                    let sends = sent
                        .into_iter()
                        .map(|(peer, at, count)| (nccl.send)(at, count * size, BYTES, peer, handle, stream));
                    sends
                        .chain(received.into_iter().map(|(peer, at, count)| {
                            (nccl.receive)(at, count * size, BYTES, peer, handle, stream)
                        }))
                        .collect()
                }
                Operation::Broadcast { tensor, root } => vec![(nccl.broadcast)(
                    tensor.address(),
                    tensor.address(),
                    bytes(tensor)?,
                    BYTES,
                    *root as c_int,
                    handle,
                    stream,
                )],
                Operation::Send { tensor, to } => {
                    vec![(nccl.send)(tensor.address(), bytes(tensor)?, BYTES, *to as c_int, handle, stream)]
                }
                Operation::Receive { tensor, from } => vec![(nccl.receive)(
                    tensor.address(),
                    bytes(tensor)?,
                    BYTES,
                    *from as c_int,
                    handle,
                    stream,
                )],
                other => return Err(Error::failure(format!("NCCL cannot carry out {other:?}"))),
            }
        };
        results.into_iter().try_for_each(|result| nccl.check(result))
    }
}

impl ProcessGroup for Communicator {
    fn rank(&self) -> usize {
        self.shared.ranks.rank()
    }

    fn size(&self) -> usize {
        self.shared.ranks.size()
    }

    fn backend(&self) -> &str {
        "nccl"
    }

    fn has_failed(&self) -> bool {
        self.shared.lock().handle.is_err()
    }

    fn run(&self, operation: Operation) -> Result<()> {
        self.start(operation)?.wait()
    }

    fn start(&self, operation: Operation) -> Result<Work> {
        operation.check(self.rank(), self.size())?;
        let (nccl, mut state) = (&self.shared.nccl, self.shared.lock());
        let handle = state.handle.clone()?;
        self.shared.context.enter()?;
        self.stream.wait(&Stream::current(self.device)?.record()?)?;
        for tensor in operation.tensors() {
            if tensor.device() != sconce_plugin::Device::new(crate::DLPACK_CUDA, self.device) {
                return Err(Error::failure(format!("{tensor:?} is not on this rank's GPU")));
            }
            self.stream.keep(&tensor.to_torch()?)?;
        }
        // SAFETY: the lock is held, the operation was checked, and the group is ended whatever happens within it.
        unsafe {
            nccl.check((nccl.group_start)())?;
            let enqueued = self.enqueue(&operation, handle);
            enqueued.and(nccl.check((nccl.group_end)()))?;
        }
        let (done, shared, device) = (Arc::new(self.stream.record()?), self.shared.clone(), self.device);
        state.unfinished.push_back((done.clone(), Instant::now()));
        Ok(Work::new(move || shared.lock().handle.clone().and_then(|_| Stream::current(device)?.wait(&done))))
    }

    fn subgroup(&self, _: &[usize]) -> Result<Option<Collectives>> {
        Err(Error::failure(
            "a subgroup is made of the ranks' own group, which then asks the accelerator again",
        ))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Ordering::Release);
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.thread().unpark();
            _ = watchdog.join();
        }
    }
}
