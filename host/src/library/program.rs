//! What a program does so that a strategy can start it again, as a rank.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use sconce_plugin::internal::abi;
use sconce_plugin::{Error, Model, Result, options};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Data, own};
use crate::ranks::spawned;

type Builders<T> = BTreeMap<String, Arc<dyn Fn(&Value) -> Result<T> + Send + Sync>>;

static ENTERED: RwLock<Option<Program>> = RwLock::new(None);

/// The builders that a rank may run. A rank never forks, and runs nothing of `main` after [`enter`](Self::enter).
#[derive(Clone, Default)]
pub struct Program {
    models: Builders<abi::ComponentRef>,
    data: Builders<Data>,
}

impl Program {
    /// No builder yet, which is enough if every component is chosen by name.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a builder for [`Trainer::built_model`](crate::Trainer::built_model), whose arguments it gets.
    #[must_use]
    pub fn model<M: Model>(
        mut self,
        name: &str,
        build: impl Fn(&Value) -> Result<M> + Send + Sync + 'static,
    ) -> Self {
        self.models.insert(
            name.to_owned(),
            Arc::new(move |arguments| Ok(own::<dyn Model>(Box::new(build(arguments)?)))),
        );
        self
    }

    /// Adds a builder of loaders, or of a data module, for [`Data::built`], whose arguments it gets.
    #[must_use]
    pub fn data<D: Into<Data>>(
        mut self,
        name: &str,
        build: impl Fn(&Value) -> Result<D> + Send + Sync + 'static,
    ) -> Self {
        self.data.insert(name.to_owned(), Arc::new(move |arguments| build(arguments).map(Into::into)));
        self
    }

    /// Call this first in `main`. In a process that was started as a rank, it does that work and never returns.
    pub fn enter(self) {
        *ENTERED.write().unwrap_or_else(PoisonError::into_inner) = Some(self);
        spawned::serve_if_rank();
    }
}

pub fn has_entered() -> bool {
    ENTERED.read().unwrap_or_else(PoisonError::into_inner).is_some()
}

/// A builder's name, and its arguments.
#[derive(Clone, Deserialize, Serialize)]
pub struct Built {
    pub name: String,
    pub arguments: Value,
}

impl Built {
    pub fn model(&self) -> Result<abi::ComponentRef> {
        self.run("model", |program| program.models)
    }

    pub fn data(&self) -> Result<Data> {
        self.run("data", |program| program.data)
    }

    fn run<T>(&self, what: &str, pick: fn(Program) -> Builders<T>) -> Result<T> {
        let builders =
            pick(ENTERED.read().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_default());
        let Some(build) = builders.get(&self.name) else {
            let help = options::suggest(&self.name, &builders.keys().collect::<Vec<_>>());
            return Err(Error::input(format!("`Program` was given no {what} builder `{}`", self.name))
                .with_help(help));
        };
        let panicked =
            |why| Err(Error::failure(format!("the {what} builder `{}` panicked: {why}", self.name)));
        sconce_plugin::internal::catch(|| build(&self.arguments)).unwrap_or_else(panicked)
    }
}
