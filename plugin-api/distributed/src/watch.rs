//! Finds out the first cause of a job's failure, and sees to it that every process hears of it.
//!
//! Each process has a thread that looks at the store a few times a second. The first cause that anyone posts
//! there is the job's. A rank that only knows that a peer is silent calls the roll instead, and the rank that
//! is busy, or does not answer, is the cause. Only that thread uses the store for this, since a store whose
//! server is frozen blocks its callers.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use sconce_plugin::{Error, Result, serde_json};
use sconce_torch::c10d::Store;

use crate::children::Children;
use crate::meeting::Address;
use crate::transport::Break;

pub const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
const ROLL_CALL: Duration = Duration::from_millis(1500);
/// How long to wait for the thread before taking the store for frozen.
const PATIENCE: Duration = Duration::from_secs(4);

enum Request {
    Post(Error),
    /// What was noticed, and whether that was after a whole time-out.
    CallRoll(String, bool),
}

pub struct Settings {
    /// None in a supervisor.
    pub rank: Option<usize>,
    pub size: usize,
    pub timeout: Duration,
    /// Whether this process tells the user of the cause.
    pub reports: bool,
    /// What to say if the store falls silent.
    pub store_owner: &'static str,
    /// How long the process may go on after the job has failed.
    pub grace: Duration,
}

pub struct Watch {
    pub timeout: Duration,
    pub children: Children,
    settings: Settings,
    cause: OnceLock<Error>,
    /// Whether the process that reports has heard of the cause.
    is_heard: AtomicBool,
    /// The operations that this rank is in the middle of.
    waiting: AtomicUsize,
    is_over: AtomicBool,
    requests: mpsc::Sender<Request>,
}

impl Watch {
    pub fn start(address: &Address, children: Children, settings: Settings) -> Result<Arc<Self>> {
        let (store, (requests, inbox)) = (address.connect(settings.timeout)?, mpsc::channel());
        let (cause, is_heard, waiting, is_over) = Default::default();
        let watch = Arc::new(Self {
            timeout: settings.timeout,
            children,
            settings,
            cause,
            is_heard,
            waiting,
            is_over,
            requests,
        });
        let watcher = Watcher { watch: watch.clone(), store, address: address.clone() };
        thread::Builder::new().name("watch".to_owned()).spawn(move || watcher.run(&inbox))?;
        Ok(watch)
    }

    /// Fails once the job has.
    pub fn check(&self) -> Result<()> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    /// Runs something that waits on other ranks, and turns their silence into its cause.
    pub fn guard<T>(&self, wait: impl FnOnce() -> Result<T, Break>) -> Result<T> {
        self.check()?;
        self.waiting.fetch_add(1, SeqCst);
        let start = Instant::now();
        let outcome = wait().map_err(|broken| match broken {
            Break::Silence(noticed) => {
                self.ask(Request::CallRoll(noticed, start.elapsed() >= self.timeout), self.store_is_silent())
            }
            Break::Fault(error) => error,
        });
        self.waiting.fetch_sub(1, SeqCst);
        outcome
    }

    /// Posts this process's own failure, and returns the job's first cause.
    pub fn fail(&self, error: Error) -> Error {
        // Bad input that rank 0 finds is the job's, and no rank's in particular.
        let error = match self.settings.rank {
            Some(rank) if rank > 0 || !error.is_input() => error.reword(|why| format!("rank {rank}: {why}")),
            _ => error,
        };
        self.ask(Request::Post(error.clone()), error)
    }

    fn ask(&self, request: Request, otherwise: Error) -> Error {
        _ = self.requests.send(request);
        wait_for(PATIENCE, || self.cause.get().is_some());
        self.cause.get_or_init(|| otherwise).clone()
    }

    /// Whether this process must tell the user of the cause, because no other will.
    pub fn must_report(&self) -> bool {
        self.settings.reports || !wait_for(BETWEEN_LOOKS * 10, || self.is_heard.load(SeqCst))
    }

    pub fn stop(&self) {
        self.is_over.store(true, SeqCst);
    }

    fn store_is_silent(&self) -> Error {
        Error::failure(format!(
            "{} has died or is frozen: its store no longer answers",
            self.settings.store_owner
        ))
    }
}

struct Watcher {
    watch: Arc<Watch>,
    store: Store,
    address: Address,
}

impl Watcher {
    fn run(self, inbox: &mpsc::Receiver<Request>) {
        let watch = &self.watch;
        let mut failed_at = None;
        loop {
            let request = inbox.recv_timeout(BETWEEN_LOOKS).ok();
            if watch.is_over.load(SeqCst) {
                return;
            }
            let own = if let Some(Request::Post(error)) = &request { Some(error.clone()) } else { None };
            if self.look(request).is_err() {
                watch.cause.get_or_init(|| own.unwrap_or_else(|| watch.store_is_silent()));
            }
            if let Some(cause) = watch.cause.get()
                && failed_at.get_or_insert_with(Instant::now).elapsed() > watch.settings.grace
            {
                self.end_process(cause);
            }
        }
    }

    fn look(&self, request: Option<Request>) -> Result<()> {
        let Watch { settings, cause, children, .. } = &*self.watch;
        match request {
            _ if cause.get().is_some() => {}
            Some(Request::Post(error)) => self.post(&error)?,
            Some(Request::CallRoll(noticed, is_late)) => self.call_roll(&noticed, is_late)?,
            None => {}
        }
        children.reap().iter().try_for_each(|error| self.post(error))?;
        if self.get("alarm")?.is_none() {
            return Ok(());
        }
        self.answer()?;
        if let Some(first) = self.get("cause")? {
            if settings.reports {
                self.store.set(&self.address.key("heard"), "yes")?;
            }
            self.watch.is_heard.store(self.get("heard")?.is_some(), SeqCst);
            let first = serde_json::from_str(&first)?;
            cause.get_or_init(|| first);
        }
        Ok(())
    }

    fn get(&self, name: &str) -> Result<Option<String>> {
        self.store.get(&self.address.key(name))
    }

    fn post(&self, error: &Error) -> Result<()> {
        self.store.set_first(&self.address.key("cause"), &serde_json::to_string(error)?)?;
        self.store.set(&self.address.key("alarm"), "yes")
    }

    fn answer(&self) -> Result<()> {
        let state = if self.watch.waiting.load(SeqCst) > 0 { "waiting" } else { "busy" };
        self.watch
            .settings
            .rank
            .iter()
            .try_for_each(|rank| self.store.set(&self.address.key(&format!("answer/{rank}")), state))
    }

    fn call_roll(&self, noticed: &str, is_late: bool) -> Result<()> {
        let Settings { size, timeout, .. } = self.watch.settings;
        self.store.set(&self.address.key("alarm"), "yes")?;
        self.answer()?;
        // The whole time is given, in which a parent may post how its child died, or a busy rank come to wait.
        let start = Instant::now();
        while start.elapsed() < ROLL_CALL {
            self.watch.children.reap().iter().try_for_each(|error| self.post(error))?;
            if self.get("cause")?.is_some() {
                return Ok(());
            }
            thread::sleep(BETWEEN_LOOKS / 4);
        }
        let answers =
            (0..size).map(|rank| self.get(&format!("answer/{rank}"))).collect::<Result<Vec<_>>>()?;
        let those = |answer: Option<&str>| {
            (0..size).filter(|&rank| answers[rank].as_deref() == answer).collect::<Vec<_>>()
        };
        let (silent, busy) = (those(None), those(Some("busy")));
        let longer = "if the wait is meant, raise `strategy.timeout`";
        self.post(&match (silent.is_empty(), busy.is_empty(), is_late) {
            (false, _, false) => Error::failure(format!("{} died, or lost the network", name_ranks(&silent))),
            (false, _, true) => Error::failure(format!(
                "{} stalled: no word for {timeout:?}, and no answer now",
                name_ranks(&silent)
            )),
            (true, false, true) => Error::failure(format!(
                "{} stalled: still busy after the others had waited {timeout:?}",
                name_ranks(&busy)
            ))
            .with_help(longer),
            (true, true, true) => Error::failure(format!(
                "the ranks have waited for each other for {timeout:?}, in operations that do not match"
            )),
            (true, _, false) => {
                Error::failure(format!("the ranks lost touch, though all are alive: {noticed}"))
            }
        })
    }

    /// The last resort, for a process that is stuck in its own work while its job has failed.
    #[allow(unsafe_code)]
    fn end_process(&self, cause: &Error) -> ! {
        if self.watch.settings.reports || !self.watch.is_heard.load(SeqCst) {
            _ = writeln!(std::io::stderr(), "error: {cause}");
        }
        self.watch.children.end(Duration::ZERO);
        // SAFETY: this ends the process without running destructors under the feet of its other threads.
        unsafe { libc::_exit(if cause.is_input() { 2 } else { 1 }) }
    }
}

/// Says whether it happened in time.
pub fn wait_for(patience: Duration, mut happened: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !happened() {
        if start.elapsed() > patience {
            return false;
        }
        thread::sleep(Duration::from_millis(2));
    }
    true
}

pub fn name_ranks(ranks: &[usize]) -> String {
    let numbers: Vec<_> = ranks.iter().map(usize::to_string).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, numbers.join(", "))
}
