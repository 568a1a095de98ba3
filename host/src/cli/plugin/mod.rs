//! `sconce plugin`: what components there are, and making, building, checking and installing more.

mod build;
mod check;
mod install;
mod new;
mod schema;
mod sdk;
mod show;

use std::path::PathBuf;

pub use check::serve_if_checker;
pub use new::KINDS;
use sconce_plugin::Result;

use super::arguments::PluginCommand;
use super::report::Report;
use crate::registry::Registry;

pub fn run(command: PluginCommand, plugin_path: &[PathBuf]) -> Result<Report> {
    let registry = || Registry::discover(plugin_path);
    match command {
        PluginCommand::List => Ok(show::list(&registry()?)),
        PluginCommand::Info { name } => show::info(&registry()?, &name),
        PluginCommand::Schema => schema::schema(&registry()?),
        PluginCommand::New { kind, dir } => new::new(&kind, &dir, &registry()?),
        PluginCommand::Build { dir } => build::report(&dir),
        PluginCommand::Check(arguments) => check::check(&arguments, plugin_path),
        PluginCommand::Install(source) => install::install(source, plugin_path),
        PluginCommand::Remove { name } => install::remove(&name, plugin_path),
    }
}
