//! Operations that must happen in the order in which they were asked for.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;

use sconce_plugin::{Error, Result, Work};

type Task = Box<dyn FnOnce() + Send>;

/// Its thread is started for the first background operation, and ends with the lane.
#[derive(Default)]
pub struct Lane {
    queue: Mutex<Option<mpsc::Sender<Task>>>,
    /// Cloned into each background operation, so that its count tells whether any is unfinished.
    unfinished: Arc<()>,
}

impl Lane {
    /// On this thread if the lane is idle, since handing over costs more than a small operation.
    pub fn run(&self, operation: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        if Arc::strong_count(&self.unfinished) == 1 {
            // Reading the count orders nothing by itself.
            std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
            return operation();
        }
        drop(queue);
        self.start(operation)?.wait()
    }

    pub fn start(&self, operation: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Work> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        if queue.is_none() {
            let (sender, tasks) = mpsc::channel::<Task>();
            thread::Builder::new()
                .name("collectives".to_owned())
                .spawn(|| tasks.into_iter().for_each(|task| task()))?;
            *queue = Some(sender);
        }
        let ((reply, outcome), unfinished) = (mpsc::channel(), self.unfinished.clone());
        let task = Box::new(move || {
            let done = operation();
            drop(unfinished);
            _ = reply.send(done);
        });
        _ = queue.as_ref().map(|queue| queue.send(task));
        Ok(Work::new(move || {
            outcome.recv().unwrap_or_else(|_| Err(Error::failure("an operation among the ranks panicked")))
        }))
    }
}
