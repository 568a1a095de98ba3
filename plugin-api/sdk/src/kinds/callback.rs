//! Callbacks: reactions to the loop's events.

use sconce_abi::{self as abi, Outcome, RVec};

use crate::boundary::{Exported, receive};
use crate::{Error, Handle, Result, options};

/// A moment in the loop. After a step, those that apply come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hook {
    /// Before the first step, and after any state was restored. Steps after this event's are still to
    /// be reported, so a logger drops what an earlier process wrote of them.
    FitStart,
    /// After each optimizer step.
    StepEnd,
    /// A row for the logs is ready. There is at most one for a step.
    Log,
    /// After validation.
    ValidationEnd,
    /// After an epoch's last step, and after the run's last.
    EpochEnd,
    /// After the last checkpoint, unless the run failed. Requests are no longer heard.
    FitEnd,
}

const HOOKS: [Hook; 6] =
    [Hook::FitStart, Hook::StepEnd, Hook::Log, Hook::ValidationEnd, Hook::EpochEnd, Hook::FitEnd];

/// Where the run stands.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// Which moment it is.
    pub hook: Hook,
    /// The optimizer steps taken.
    pub step: u64,
    /// The epoch of the latest step, from 0.
    pub epoch: u64,
    /// The rate of the latest step.
    pub lr: f64,
    /// The row at [`Hook::Log`], and the step's `train_loss` at [`Hook::StepEnd`]. Otherwise the training
    /// metrics of the epoch so far, with those of the validation, if one has just run.
    pub metrics: &'a [(&'a str, f64)],
}

impl<'a> Event<'a> {
    #[doc(hidden)]
    pub fn new(hook: Hook, step: u64, epoch: u64, lr: f64, metrics: &'a [(&'a str, f64)]) -> Self {
        Self { hook, step, epoch, lr, metrics }
    }

    /// The metric of that name, if this event has it.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|(other, _)| *other == name).map(|(_, value)| *value)
    }

    /// The metric that the option `monitor` names. The error lists the known ones.
    pub fn monitored(&self, name: &str) -> Result<f64> {
        self.metric(name).ok_or_else(|| {
            let known: Vec<_> = self.metrics.iter().map(|(name, _)| *name).collect();
            let guess = options::nearest(name, known.iter().copied());
            let guess = guess.map(|guess| format!("did you mean `{guess}`? ")).unwrap_or_default();
            Error::option("monitor", format!("there is no metric `{name}` to monitor"))
                .with_help(format!("{guess}the metrics are {}", options::list(&known)))
        })
    }
}

/// What a callback asks of the host, which acts once all of a step's events are over.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Request {
    /// Save a checkpoint, as `last`.
    Save,
    /// Save one, and keep it until this callback deletes it.
    Keep,
    /// Save one, and make it `best`.
    MarkBest,
    /// Let go of the checkpoint that was kept at this step. It goes once nothing else holds it.
    Delete(u64),
    /// End the run, for this reason.
    Stop(String),
}

/// Watches the run, on rank 0.
pub trait Callback: Send + 'static {
    /// Reacts to one event.
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>>;

    lifecycle_methods!();
}

kind!(Callback, "callback", Callback_TO, Mutex);

impl abi::Callback for Exported<dyn Callback> {
    fn react(&self, event: &abi::Event<'_>) -> Outcome<RVec<abi::Request>> {
        self.write("react", |this| {
            let Some(&hook) = HOOKS.get(event.hook as usize) else { return Ok(RVec::new()) };
            let metrics: Vec<_> =
                event.metrics.iter().map(|metric| (metric.name.as_str(), metric.value)).collect();
            let requests = this.react(&Event::new(hook, event.step, event.epoch, event.lr, &metrics))?;
            let encode = |request| {
                let (action, step, reason) = match request {
                    Request::Save => (0, 0, String::new()),
                    Request::Keep => (1, 0, String::new()),
                    Request::MarkBest => (2, 0, String::new()),
                    Request::Delete(step) => (3, step, String::new()),
                    Request::Stop(reason) => (4, 0, reason),
                };
                abi::Request { action, step, reason: reason.into() }
            };
            Ok(requests.into_iter().map(encode).collect())
        })
    }
}

/// The methods of [`Callback`].
#[allow(missing_docs)]
impl Handle<dyn Callback> {
    pub fn react(&self, event: &Event<'_>) -> Result<Vec<Request>> {
        let Event { hook, step, epoch, lr, metrics } = *event;
        let metrics: Vec<_> =
            metrics.iter().map(|&(name, value)| abi::Reading { name: name.into(), value }).collect();
        let event = abi::Event { hook: hook as u32, step, epoch, lr, metrics: metrics.as_slice().into() };
        let decode = |request: abi::Request| match request.action {
            0 => Ok(Request::Save),
            1 => Ok(Request::Keep),
            2 => Ok(Request::MarkBest),
            3 => Ok(Request::Delete(request.step)),
            4 => Ok(Request::Stop(request.reason.into())),
            _ => Err(Error::failure(format!("callback `{}` needs a later version of Sconce", self.name()))),
        };
        receive(self.interface.react(&event))?.into_iter().map(decode).collect()
    }
}
