//! Stops a run whose metric no longer improves.

use schemars::JsonSchema;
use sconce_plugin::{Callback, Component, Context, Description, Event, Request, Result, State};
use serde::{Deserialize, Serialize};

use crate::monitor::{Mode, Monitor};

const STATE_VERSION: u32 = 1;

/// Stops the run when a metric has stopped improving. The options and their defaults are Lightning's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
struct Options {
    /// The metric to watch. A `val_` metric is checked after each validation, a `train_` one after each epoch.
    monitor: String,
    /// Whether the lowest or the highest value is best.
    mode: Mode,
    /// A change of no more than this is no improvement.
    min_delta: f64,
    /// Stop after this many checks in a row without improvement.
    patience: u64,
    /// Stop as soon as the metric is better than this.
    stopping_threshold: Option<f64>,
    /// Stop as soon as the metric is worse than this.
    divergence_threshold: Option<f64>,
    /// Stop when the metric is NaN or infinite.
    check_finite: bool,
    /// Fail if there is no such metric. Otherwise warn once, and never stop.
    strict: bool,
    /// Whether to check when an epoch ends, or after each validation. By default, as the metric's name says.
    check_on_train_epoch_end: Option<bool>,
    /// Log each improvement as a warning, which is shown without `-v`.
    verbose: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            monitor: "val_loss".to_owned(),
            mode: Mode::Min,
            min_delta: 0.0,
            patience: 3,
            stopping_threshold: None,
            divergence_threshold: None,
            check_finite: true,
            strict: true,
            check_on_train_epoch_end: None,
            verbose: false,
        }
    }
}

struct EarlyStopping {
    options: Options,
    monitor: Monitor,
    has_warned: bool,
    watch: Watch,
}

#[derive(Deserialize, Serialize)]
struct Watch {
    /// What `best` measures.
    of: (String, Mode),
    best: Option<f64>,
    /// The checks since `best`.
    waited: u64,
}

impl Component for EarlyStopping {
    type Options = Options;

    fn new(options: Options, context: &Context) -> Result<Self> {
        let mut monitor = Monitor::new(&options.monitor, options.mode, context.validates());
        if let Some(at_epoch_end) = options.check_on_train_epoch_end {
            monitor.read_at_epoch_end(at_epoch_end || !context.validates());
        }
        if options.strict {
            monitor.require_source(context.validates())?;
        }
        let watch = Watch { of: (options.monitor.clone(), options.mode), best: None, waited: 0 };
        Ok(Self { options, monitor, has_warned: false, watch })
    }
}

impl EarlyStopping {
    /// Takes in one value, and gives the reason to stop, if there is one.
    fn check(&mut self, value: f64) -> Option<String> {
        let Options { monitor: name, mode, min_delta, patience, .. } = &self.options;
        let cost = mode.cost(value);
        if self.options.check_finite && !value.is_finite() {
            return Some(format!("{name} is {value}"));
        } else if let Some(goal) = self.options.stopping_threshold.filter(|goal| cost < mode.cost(*goal)) {
            return Some(format!("{name} is {value:.4}, better than the stopping threshold {goal}"));
        } else if let Some(bound) = self.options.divergence_threshold.filter(|bound| cost > mode.cost(*bound))
        {
            return Some(format!("{name} is {value:.4}, worse than the divergence threshold {bound}"));
        }
        if value.is_finite() && self.watch.best.is_none_or(|best| cost + min_delta.abs() < mode.cost(best)) {
            if self.options.verbose {
                sconce_plugin::tracing::warn!("{name} improved to {value:.4}");
            }
            (self.watch.best, self.watch.waited) = (Some(value), 0);
            return None;
        }
        self.watch.waited += 1;
        let (best, waited) = (self.watch.best.unwrap_or(f64::NAN), self.watch.waited);
        (waited >= *patience).then(|| format!("{name} has not improved on {best:.4} in {waited} checks"))
    }
}

impl Callback for EarlyStopping {
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>> {
        match self.monitor.read(event) {
            Ok(value) => {
                Ok(value.and_then(|value| self.check(value)).map(Request::Stop).into_iter().collect())
            }
            Err(error) if self.options.strict => Err(error),
            Err(error) => {
                if !std::mem::replace(&mut self.has_warned, true) {
                    sconce_plugin::tracing::warn!("early stopping does nothing: {error}");
                }
                Ok(Vec::new())
            }
        }
    }

    fn describe(&self) -> Description {
        Description::new()
            .with("monitor", self.options.monitor.as_str())
            .with("patience", self.options.patience)
    }

    fn state(&mut self) -> Result<Option<State>> {
        State::new(STATE_VERSION, &self.watch).map(Some)
    }

    fn restore(&mut self, state: State) -> Result<()> {
        let saved: Watch = state.value(STATE_VERSION)?;
        if saved.of == self.watch.of {
            self.watch = saved;
        }
        Ok(())
    }
}

sconce_plugin::register!(Callback, "early-stopping", EarlyStopping);
