//! Sconce trains neural networks from a config, through plugins that it loads at run time.
//!
//! A [`Trainer`] mixes components that its [`Config`] names with the program's own, and a [`Predictor`]
//! scores batches with a finished run. `docs/library.md` in the repository walks through both. Neither
//! installs a signal handler or a global logger unless it is asked to.

mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod conformance;
mod examples;
mod files;
mod library;
mod logs;
mod metrics;
mod predict;
mod ranks;
mod registry;
mod run_folder;
mod runtime;
mod session;
mod signals;
mod terminal;
mod training;

pub use config::Config;
pub use library::{Data, Loader, Loaders, Predictor, PredictorBuilder, Program, Trainer};
pub use metrics::Metrics;
/// The traits and types that components are made of.
pub use sconce_plugin as plugin;
pub use sconce_plugin::serde_json::json;
pub use sconce_plugin::{Error, Result, Task, Tensor, Tensors};
pub use training::progress::Seconds;
pub use training::provenance::Build;
pub use training::summary::{Status, Summary};

/// Installs a global logger that writes warnings, and what `RUST_LOG` asks for, to standard error.
///
/// A program with a `tracing` subscriber of its own gets the events of the host and of every plugin there.
pub fn install_logger() -> Result<()> {
    logs::install(logs::Settings::default())
}
