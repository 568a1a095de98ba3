//! The data and the model that a program brings, in the forms that can travel to other ranks.

use sconce_plugin::internal::{Registration, abi};
use sconce_plugin::{DataModule, Error, Result, Tensors};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::loader::{self, PackedLoaders};
use super::program::Built;
use super::{Loaders, own};
use crate::session::Job;
use crate::session::assembly::Own;

/// The data for a piece of work: the config's, [`Loaders`], or a [`DataModule`] of the program's own.
#[derive(Clone, Default)]
pub struct Data(Source);

#[derive(Clone, Default)]
enum Source {
    #[default]
    Config,
    Loaders(Loaders),
    Module(abi::ComponentRef),
    Built(Built),
}

impl Data {
    /// The data module that the config's `[data]` names.
    pub fn from_config() -> Self {
        Self(Source::Config)
    }

    /// What a builder of the [`Program`](crate::Program) makes of `arguments`, in each rank's own process.
    pub fn built(name: &str, arguments: Value) -> Self {
        Self(Source::Built(Built { name: name.to_owned(), arguments }))
    }

    pub(super) fn hand_to(self, job: &mut Job) -> Result<()> {
        match self.0 {
            Source::Config => return Ok(()),
            Source::Module(module) => return job.adopt("data", module),
            _ => job.brought.data = self,
        }
        job.mark_as_own("data")
    }

    fn component(&self, seed: u64) -> Result<Option<abi::ComponentRef>> {
        Ok(match &self.0 {
            Source::Config => None,
            Source::Module(module) => Some(module.clone()),
            Source::Loaders(loaders) => Some(Registration::share::<dyn DataModule>(
                "loaders",
                Box::new(loader::Module::new(loaders.clone(), seed)),
            )),
            Source::Built(built) => built.data()?.component(seed)?,
        })
    }
}

impl<D: DataModule> From<D> for Data {
    fn from(module: D) -> Self {
        Self(Source::Module(own::<dyn DataModule>(Box::new(module))))
    }
}

impl From<Loaders> for Data {
    fn from(loaders: Loaders) -> Self {
        Self(Source::Loaders(loaders))
    }
}

/// What each rank makes into components for itself.
#[derive(Clone, Default)]
pub struct Brought {
    pub model: Option<Built>,
    pub data: Data,
}

/// The same, without its tensors.
#[derive(Deserialize, Serialize)]
pub struct Travelling {
    model: Option<Built>,
    data: Option<Built>,
    loaders: Option<PackedLoaders>,
}

impl Brought {
    pub fn components(&self, seed: u64) -> Result<Own> {
        let made = [
            ("model", self.model.as_ref().map(Built::model).transpose()?),
            ("data", self.data.component(seed)?),
        ];
        Ok(made
            .into_iter()
            .filter_map(|(section, component)| Some((section.to_owned(), component?)))
            .collect())
    }

    pub fn pack(&self) -> Result<(Travelling, Tensors)> {
        let (mut packed, mut tensors) =
            (Travelling { model: self.model.clone(), data: None, loaders: None }, Tensors::new());
        match &self.data.0 {
            Source::Built(built) => packed.data = Some(built.clone()),
            Source::Loaders(loaders) => {
                let closure = || {
                    Error::input("a loader's function cannot be handed to them")
                        .with_help("give `Program` a builder for the loaders and pass `Data::built`, or use `Loader::from_tensors`")
                };
                packed.loaders = Some(loaders.pack(&mut tensors).ok_or_else(closure)?);
            }
            Source::Config | Source::Module(_) => {}
        }
        Ok((packed, tensors))
    }

    pub fn unpack(Travelling { model, data, loaders }: Travelling, tensors: &Tensors) -> Result<Self> {
        let loaders = loaders.map(|packed| Loaders::unpack(packed, tensors)).transpose()?;
        Ok(Self {
            model,
            data: Data(data.map(Source::Built).or(loaders.map(Source::Loaders)).unwrap_or_default()),
        })
    }
}
