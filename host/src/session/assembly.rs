//! Makes the components that a config names, and is the host that they talk to.

use std::collections::BTreeMap;
use std::sync::Arc;

use sconce_plugin::internal::Facts;
use sconce_plugin::internal::abi::{self, ROption, RStr};
use sconce_plugin::{Accelerator, Description, Device, Error, Handle, Kind, Result, State, Tensors};

use super::state::Parts;
use crate::checkpoint::Snapshot;
use crate::config::defaults;
use crate::config::resolve::{Resolved, SECTIONS};
use crate::registry::{Entry, Registry};

/// The components that a program made itself, by section.
pub type Own = BTreeMap<String, abi::ComponentRef>;

/// What the host asks of a component of any kind.
pub trait Lifecycle: Send + Sync {
    fn name(&self) -> &str;
    fn describe(&self) -> Result<Description>;
    fn state(&self) -> Result<Option<State>>;
    fn restore(&self, state: State) -> Result<()>;
    fn to_abi(&self) -> abi::ComponentRef;
}

impl<K: Kind + ?Sized> Lifecycle for Handle<K> {
    fn name(&self) -> &str {
        Handle::name(self)
    }

    fn describe(&self) -> Result<Description> {
        Handle::describe(self)
    }

    fn state(&self) -> Result<Option<State>> {
        Handle::state(self)
    }

    fn restore(&self, state: State) -> Result<()> {
        Handle::restore(self, state)
    }

    fn to_abi(&self) -> abi::ComponentRef {
        Handle::to_abi(self)
    }
}

/// A component that has been made.
pub struct Part {
    /// Its table in the config.
    pub section: String,
    /// Its name in checkpoints: the section, or for a callback its name, so that the list may be reordered.
    pub key: String,
    pub component: Box<dyn Lifecycle>,
}

pub struct Assembly {
    pub resolved: Resolved,
    /// What components that are made from now on are told.
    pub facts: Facts,
    pub parts: Vec<Part>,
    registry: Arc<Registry>,
    pub own: Own,
}

impl Assembly {
    /// Checks the options of `sections`, which are all that may then be made.
    pub fn new(mut resolved: Resolved, registry: Arc<Registry>, sections: &[&str]) -> Result<Self> {
        resolved.check(&registry, sections)?;
        let facts = Facts {
            seed: resolved.settings.seed,
            autocast: resolved.precision.autocast,
            sync_batchnorm: resolved.trainer.sync_batchnorm,
            ..Facts::default()
        };
        Ok(Self { resolved, facts, parts: Vec::new(), registry, own: Own::new() })
    }

    pub fn make<K: Kind + ?Sized>(&mut self, section: &str) -> Result<Handle<K>> {
        let config = &self.resolved.config;
        let component = match (config.name_of(section)?, self.own.get(section)) {
            (defaults::OWN, Some(own)) => own.clone(),
            (defaults::OWN, None) => {
                let fault = format!("the {} of this run is part of the program that trained it", K::NAME);
                return Err(config
                    .fault(&format!("{section}.name"), fault)
                    .with_help("hand it to a `Trainer` or a `Predictor`"));
            }
            (name, _) => {
                let earlier = self.parts.iter().map(|part| (part.section.clone(), part.component.to_abi()));
                let host = Host {
                    facts: serde_json::to_string(&self.facts)?,
                    earlier: earlier.collect(),
                    registry: self.registry.clone(),
                    depth: 0,
                };
                let made = host.make(K::NAME, name, &config.options_of(section).to_string());
                made.map_err(|error| self.blame(section, error))?
            }
        };
        let handle = Handle::<K>::from_abi(component)?;
        let mut key = section.to_owned();
        if let Some((list, _)) = section.split_once('.') {
            let namesakes = self
                .parts
                .iter()
                .filter(|part| part.key.starts_with(list) && part.component.name() == handle.name());
            key = format!("{list}.{}.{}", handle.name(), namesakes.count());
        }
        self.parts.push(Part { section: section.to_owned(), key, component: Box::new(handle.clone()) });
        Ok(handle)
    }

    /// As [`make`](Self::make), for a section that the config may lack.
    pub fn make_optional<K: Kind + ?Sized>(&mut self, section: &str) -> Result<Option<Handle<K>>> {
        self.resolved.config.get(section).is_some().then(|| self.make(section)).transpose()
    }

    /// Gives a component the state that one of its name left in `snapshot`, if any, cut as `parts` are.
    pub fn restore(&self, section: &str, snapshot: Option<&Snapshot>, parts: Option<&Parts>) -> Result<()> {
        let Some((part, snapshot)) = self.parts.iter().find(|part| part.section == section).zip(snapshot)
        else {
            return Ok(());
        };
        match snapshot.states.get(&part.key) {
            Some((name, state)) if name == part.component.name() => {
                let mut own = Tensors::new();
                for (name, stored) in snapshot.tensors(&part.key) {
                    own.push(
                        name.to_owned(),
                        parts.map_or_else(|| stored.whole(), |parts| parts.take(name, stored))?,
                    );
                    snapshot.release();
                }
                part.component.restore(state.clone().with_tensors(own)).map_err(|error| {
                    self.blame(
                        section,
                        error
                            .reword(|why| format!("cannot restore `{name}` from {}: {why}", snapshot.source)),
                    )
                })
            }
            _ => Ok(()),
        }
    }

    /// The components that the config names, as far as they are installed.
    pub fn entries(&self) -> Vec<&Entry> {
        let config = &self.resolved.config;
        let of_section = |(section, kind)| {
            config
                .tables_of(section)
                .into_iter()
                .filter_map(move |key| self.registry.find(kind, config.name_of(&key).ok()?).ok())
        };
        SECTIONS.into_iter().flat_map(of_section).collect()
    }

    pub fn blame(&self, section: &str, error: Error) -> Error {
        self.resolved.config.blame(section, error)
    }

    /// Names the likely cause when a libtorch model fails to take up weights on a device that DLPack does not know.
    pub fn blame_device(&self, accelerator: &Handle<dyn Accelerator>, error: Error) -> Error {
        let is_foreign = accelerator.device().is_ok_and(|device| device == Device::own(device.index()));
        match self.entries().into_iter().find(|entry| entry.kind == "model" && entry.libtorch.is_some()) {
            Some(model) if is_foreign && !error.is_input() => {
                let (model, device, why) = (&model.name, accelerator.name(), error.message());
                Error::input(format!("the model `{model}` cannot run on the accelerator `{device}`: {why}"))
                    .with_help("choose a model and an optimizer that are made for that device")
            }
            _ => error,
        }
    }
}

/// How deep components may wrap each other, so that one that wraps itself gets an error and not a crash.
const MOST_WRAPPING: usize = 32;

#[derive(Clone)]
struct Host {
    facts: String,
    earlier: Own,
    registry: Arc<Registry>,
    depth: usize,
}

impl Host {
    fn make(&self, kind: &str, name: &str, options: &str) -> Result<abi::ComponentRef> {
        if self.depth > MOST_WRAPPING {
            return Err(Error::input(format!("{kind} `{name}` is wrapped more than {MOST_WRAPPING} deep")));
        }
        let factory = self.registry.load(self.registry.find(kind, name)?)?;
        let host = Self { depth: self.depth + 1, ..self.clone() };
        factory.create(options, abi::RArc::new(abi::Host_TO::from_value(host, abi::TD_Opaque)))
    }
}

impl abi::Host for Host {
    fn facts(&self) -> RStr<'_> {
        self.facts.as_str().into()
    }

    fn component(&self, section: RStr<'_>) -> ROption<abi::ComponentRef> {
        let fallback = (section == "eval_sampler").then(|| self.earlier.get("sampler")).flatten();
        self.earlier.get(section.as_str()).or(fallback).cloned().into()
    }

    fn create(&self, kind: RStr<'_>, name: RStr<'_>, options: RStr<'_>) -> abi::Outcome<abi::ComponentRef> {
        self.make(&kind, &name, &options).map_err(Error::into_abi).into()
    }

    fn extension(&self, _: RStr<'_>) -> ROption<abi::Extension> {
        ROption::RNone
    }
}
