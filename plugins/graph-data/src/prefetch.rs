//! Threads that make the next batches while the model works on this one.
//!
//! A batch depends only on its address, so neither their number nor their timing changes any.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;

use sconce_plugin::{Batch, BatchAddress, Error, Result, Split};

use crate::loader::Loader;

type Job = (BatchAddress, mpsc::Sender<Result<Batch>>);
type Place = (Split, u64, usize, usize, usize);

pub struct Prefetcher {
    jobs: mpsc::Sender<Job>,
    workers: usize,
    /// What has been asked of the threads, in order.
    coming: Mutex<VecDeque<(Place, mpsc::Receiver<Result<Batch>>)>>,
}

fn place(address: &BatchAddress) -> Place {
    (address.split, address.epoch, address.index, address.part, address.parts)
}

impl Prefetcher {
    /// The threads end once this is dropped.
    pub fn new(loader: &Arc<Loader>, workers: usize) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..workers {
            let (loader, queue) = (loader.clone(), queue.clone());
            let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            let work = move || {
                std::iter::from_fn(next).for_each(|(address, reply)| _ = reply.send(loader.batch(&address)))
            };
            thread::Builder::new().name("prefetch".to_owned()).spawn(work)?;
        }
        Ok(Self { jobs, workers, coming: Mutex::default() })
    }

    /// `batches` is how many the address's split has.
    pub fn batch(&self, address: &BatchAddress, batches: usize) -> Result<Batch> {
        let mut coming = self.coming.lock().unwrap_or_else(PoisonError::into_inner);
        if coming.front().is_none_or(|(first, _)| *first != place(address)) {
            coming.clear();
        }
        for index in
            address.index + coming.len()..batches.clamp(address.index + 1, address.index + 1 + self.workers)
        {
            let (next, (reply, batch)) = (
                BatchAddress::new(address.split, address.epoch, index).part(address.part, address.parts),
                mpsc::channel(),
            );
            _ = self.jobs.send((next, reply));
            coming.push_back((place(&next), batch));
        }
        let batch = coming.pop_front().and_then(|(_, batch)| batch.recv().ok());
        batch.unwrap_or_else(|| {
            Err(Error::failure(format!(
                "a thread panicked while it made batch {} of the {} split",
                address.index, address.split
            )))
        })
    }
}
