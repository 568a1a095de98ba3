//! What programs use.

mod data;
mod loader;
mod predictor;
pub(crate) mod program;
mod trainer;

pub use data::Data;
pub(crate) use data::{Brought, Travelling};
pub use loader::{Loader, Loaders};
pub use predictor::{Predictor, PredictorBuilder};
pub use program::Program;
use sconce_plugin::internal::{Registration, abi};
use sconce_plugin::{Kind, Result};
pub use trainer::Trainer;

use crate::config::defaults;
use crate::session::Job;

fn own<K: Kind + ?Sized>(component: Box<K>) -> abi::ComponentRef {
    Registration::share(defaults::OWN, component)
}

impl Job {
    /// Puts a component of the program's own in the place of whatever `section` names.
    fn adopt(&mut self, section: &str, component: abi::ComponentRef) -> Result<()> {
        self.own.insert(section.to_owned(), component);
        self.mark_as_own(section)
    }

    fn mark_as_own(&mut self, section: &str) -> Result<()> {
        // The schedule still takes its peak from the optimizer's section.
        let lr = self.config.get("optimizer.lr").filter(|_| section == "optimizer").cloned();
        self.config.set(section, serde_json::json!({"name": defaults::OWN, "lr": lr})).map(drop)
    }
}
