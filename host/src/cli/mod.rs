//! The `sconce` command.

mod arguments;
mod chart;
mod check;
mod doctor;
mod fit;
mod init;
mod plugin;
mod report;
mod schedule;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use arguments::{Arguments, Command, ConfigArguments, Overrides, PluginCommand, RunArguments};
use clap::Parser;
use report::Report;
use sconce_plugin::{Result, Split};
use serde_json::json;

use crate::config::resolve::{Resolved, SECTIONS};
use crate::registry::Registry;
use crate::run_folder::{self, Existing};
use crate::session::Job;
use crate::training::summary::metrics_json;
use crate::{Config, logs, predict, runtime, terminal};

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Past a limit on file sizes, a write should fail with an error, and not end the process without a word.
    _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
    let as_json = arguments.json;
    let report = logs::install(arguments.verbose, arguments.log_format).and_then(|()| run(arguments));
    let report = report.unwrap_or_else(|error| Report::new(json!({"status": "failed"}), "").failed(error));

    let output = if as_json { format!("{:#}\n", report.json) } else { report.text };
    let written = io::stdout().write_all(output.as_bytes()).and_then(|()| io::stdout().flush());
    report.error.iter().for_each(|error| terminal::say(format_args!("error: {error}")));
    match written {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            terminal::say(format_args!("error: cannot write to standard output: {cause}"));
            ExitCode::from(report.code.max(1))
        }
        _ => ExitCode::from(report.code),
    }
}

fn run(Arguments { command, plugin_path, .. }: Arguments) -> Result<Report> {
    match command {
        Command::Fit { config, resume, overwrite } => {
            let existing = match (resume, overwrite) {
                (true, _) => Existing::Resume,
                (_, true) => Existing::Overwrite,
                _ => Existing::Refuse,
            };
            fit::fit(&config.job(plugin_path)?, existing)
        }
        Command::Validate(run) => score(&run.job(plugin_path)?, Split::Val),
        Command::Test(run) => score(&run.job(plugin_path)?, Split::Test),
        Command::Predict { run, to, output } => {
            let rows = predict::write(&run.job(plugin_path)?, &to, output.as_deref())?;
            let to = to.display().to_string();
            Ok(Report::new(
                json!({"status": "finished", "to": to, "rows": rows}),
                format!("wrote {rows} rows to {to}\n"),
            ))
        }
        Command::Export { run, to } => {
            let job = run.job(plugin_path)?;
            let snapshot = job.start.clone().map_or_else(|| job.open_trained(&[])?.snapshot(), Ok)?;
            snapshot.export(&to)?;
            let (to, tensors) = (to.display().to_string(), snapshot.weights.iter().len());
            Ok(Report::new(
                json!({"status": "finished", "to": to, "tensors": tensors}),
                format!("wrote {tensors} tensors to {to}\n"),
            ))
        }
        Command::Check(config) => check::check(&config.job(plugin_path)?),
        Command::Schedule { config, at } => schedule::schedule(&config.job(plugin_path)?, &at),
        Command::Init { dir } => init::init(&dir),
        Command::Fetch { config } => {
            let libtorch = runtime::obtain()?;
            if let Some(config) = config {
                let sections = SECTIONS.map(|(section, _)| section);
                Resolved::new(Config::load(config)?)?.check(&Registry::discover(&plugin_path)?, &sections)?;
            }
            let folder = libtorch.folder.display().to_string();
            Ok(Report::new(
                json!({"status": "finished", "libtorch": folder}),
                format!("libtorch is in {folder}\n"),
            ))
        }
        Command::Doctor => doctor::doctor(&Registry::discover(&plugin_path)?),
        Command::Plugin(PluginCommand::List) => Ok(plugin::list(&Registry::discover(&plugin_path)?)),
        Command::Plugin(PluginCommand::Info { name }) => {
            plugin::info(&Registry::discover(&plugin_path)?, &name)
        }
    }
}

fn score(job: &Job, split: Split) -> Result<Report> {
    let metrics = job.open_trained(&[split])?.score(split, || false)?.unwrap_or_default();
    let checkpoint = job.start.as_ref().map(|start| &start.source);
    let step = job.start.as_ref().and_then(|start| Some(start.record.as_ref()?.progress.step));
    let json = json!({"status": "finished", "checkpoint": checkpoint, "global_step": step, "metrics": metrics_json(&metrics)});
    Ok(Report::new(json, report::metrics(&metrics)))
}

impl ConfigArguments {
    /// A run folder stands for its config, with itself as the output.
    fn job(self, plugin_path: Vec<PathBuf>) -> Result<Job> {
        let within = self.config.join(run_folder::CONFIG);
        let mut config = Config::load(if within.exists() { &within } else { &self.config })?;
        if within.exists() {
            config.set("output", &self.config)?;
        }
        self.overrides.apply(Job { config, plugin_path, ..Job::default() })
    }
}

impl RunArguments {
    fn job(self, plugin_path: Vec<PathBuf>) -> Result<Job> {
        self.overrides.apply(Job { plugin_path, ..Job::from_run(&self.run, self.ckpt.as_deref())? })
    }
}

impl Overrides {
    fn apply(self, mut job: Job) -> Result<Job> {
        self.set.iter().try_for_each(|assignment| job.config.assign(assignment)).map(|()| job)
    }
}
