//! How a component is made, and what it may ask of the host.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use sconce_abi as abi;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::boundary::receive;
use crate::{Accelerator, Collectives, DType, Error, Handle, Kind, Result, Sampler, Schema, Strategy};

/// A component that a config can name.
pub trait Component: Sized + 'static {
    /// The other keys of its section. Deny unknown fields; doc comments become its help.
    type Options: DeserializeOwned + JsonSchema;

    /// The sections of a config with which `sconce plugin check` tries it, if it needs options or partners.
    ///
    /// Each takes the place of one of a built-in config. Its own section needs no `name`. Paths may name
    /// `digits.csv`, the graph `karate`, and the [`EXAMPLE_FILES`](Self::EXAMPLE_FILES).
    const EXAMPLE: &str = "";

    /// Small files for that config, by their relative paths.
    const EXAMPLE_FILES: &[(&str, &[u8])] = &[];

    /// Checks the options and makes the component. Leave the reading of data to later methods.
    fn new(options: Self::Options, context: &Context) -> Result<Self>;
}

/// The JSON behind [`Context`]. Either side may know fields that the other does not.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Facts {
    pub seed: u64,
    pub schema: Option<Schema>,
    pub peak_lr: Option<f64>,
    pub total_steps: Option<u64>,
    pub validates: bool,
    pub run_folder: Option<PathBuf>,
    pub autocast: Option<DType>,
    pub sync_batchnorm: bool,
    pub is_fetching: bool,
}

/// What the host knew of the run when it made a component.
///
/// Components are made in this order, and each sees what came before it: accelerator, strategy, samplers,
/// data module, model, optimizer, schedule, callbacks.
#[derive(Clone)]
pub struct Context {
    host: abi::HostRef,
    facts: Facts,
}

impl Context {
    #[doc(hidden)]
    pub fn from_abi(host: abi::HostRef) -> Result<Self> {
        let facts = serde_json::from_str(host.facts().as_str())?;
        Ok(Self { host, facts })
    }

    /// The config's `seed`. Derive all randomness from it, with [`crate::random::derive`].
    pub fn seed(&self) -> u64 {
        self.facts.seed
    }

    /// The form of a batch.
    pub fn schema(&self) -> Result<&Schema> {
        self.facts.schema.as_ref().ok_or_else(|| not_yet("the data's schema"))
    }

    /// `optimizer.lr`, or 1 for an optimizer with no such option.
    pub fn peak_lr(&self) -> Result<f64> {
        self.facts.peak_lr.ok_or_else(|| not_yet("the learning rate"))
    }

    /// The optimizer steps that the trainer's limits allow.
    pub fn total_steps(&self) -> Result<u64> {
        self.facts.total_steps.ok_or_else(|| {
            Error::option("name", "this component needs the length of the run, and the run has no limit")
                .with_help("set `trainer.max_steps` or `trainer.max_epochs`")
        })
    }

    /// Whether the run has validation. Known to callbacks.
    pub fn validates(&self) -> bool {
        self.facts.validates
    }

    /// The run folder, which exists once the fit starts. A dry run has none.
    pub fn run_folder(&self) -> Option<&Path> {
        self.facts.run_folder.as_deref()
    }

    /// The type that `trainer.precision` has forward passes compute in, unless that is `float32`.
    pub fn autocast(&self) -> Option<DType> {
        self.facts.autocast
    }

    /// `trainer.sync_batchnorm`.
    pub fn syncs_batchnorm(&self) -> bool {
        self.facts.sync_batchnorm
    }

    /// Whether `sconce fetch` is making the component, only so that it downloads what it needs.
    pub fn is_fetching(&self) -> bool {
        self.facts.is_fetching
    }

    /// The run's accelerator.
    pub fn accelerator(&self) -> Result<Handle<dyn Accelerator>> {
        self.earlier("accelerator")?.ok_or_else(|| not_yet("the accelerator"))
    }

    /// The group of all the job's ranks, if there are several. Callbacks must not use it: only rank 0 has them.
    pub fn collectives(&self) -> Result<Option<Collectives>> {
        self.earlier::<dyn Strategy>("strategy")?.map_or(Ok(None), |strategy| strategy.collectives())
    }

    /// The config's `[sampler]`.
    pub fn sampler(&self) -> Result<Option<Handle<dyn Sampler>>> {
        self.earlier("sampler")
    }

    /// The sampler for use outside training: `[sampler]`, with `[eval_sampler]` laid over it.
    pub fn eval_sampler(&self) -> Result<Option<Handle<dyn Sampler>>> {
        self.earlier("eval_sampler")
    }

    /// Makes another component by name, to wrap it or to hand work to it.
    pub fn create<K: Kind + ?Sized>(&self, name: &str, options: &impl Serialize) -> Result<Handle<K>> {
        let options = serde_json::to_string(options)?;
        Handle::from_abi(receive(self.host.create(K::NAME.into(), name.into(), options.as_str().into()))?)
    }

    fn earlier<K: Kind + ?Sized>(&self, section: &str) -> Result<Option<Handle<K>>> {
        self.host.component(section.into()).into_option().map(Handle::from_abi).transpose()
    }
}

fn not_yet(what: &str) -> Error {
    Error::failure(format!("{what} is not known when this kind of component is made"))
}
