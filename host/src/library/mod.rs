//! What programs use.

mod loader;
mod predictor;
mod trainer;

pub use loader::{Loader, Loaders};
pub use predictor::{Predictor, PredictorBuilder};
use sconce_plugin::internal::{Registration, abi};
use sconce_plugin::{DataModule, Kind, Result, serde_json};
pub use trainer::Trainer;

use crate::config::defaults;
use crate::session::Job;

/// The data for a piece of work: the config's, [`Loaders`], or a [`DataModule`] of the program's own.
#[derive(Clone)]
pub struct Data(Source);

#[derive(Clone)]
enum Source {
    Config,
    Loaders(Loaders),
    Module(abi::ComponentRef),
}

impl Data {
    /// The data module that the config's `[data]` names.
    pub fn from_config() -> Self {
        Self(Source::Config)
    }

    fn hand_to(self, job: &mut Job) -> Result<()> {
        match self.0 {
            Source::Config => Ok(()),
            Source::Module(module) => job.adopt("data", module),
            Source::Loaders(loaders) => {
                let seed = job.config.get("seed").and_then(serde_json::Value::as_u64).unwrap_or_default();
                job.adopt(
                    "data",
                    Registration::share::<dyn DataModule>(
                        "loaders",
                        Box::new(loader::Module::new(loaders, seed)),
                    ),
                )
            }
        }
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

fn own<K: Kind + ?Sized>(component: Box<K>) -> abi::ComponentRef {
    Registration::share(defaults::OWN, component)
}

impl Job {
    /// Puts a component of the program's own in the place of whatever `section` names.
    fn adopt(&mut self, section: &str, component: abi::ComponentRef) -> Result<()> {
        // The schedule still takes its peak from the optimizer's section.
        let lr = self.config.get("optimizer.lr").filter(|_| section == "optimizer").cloned();
        self.config.set(section, serde_json::json!({"name": defaults::OWN, "lr": lr}))?;
        self.own.insert(section.to_owned(), component);
        Ok(())
    }
}
