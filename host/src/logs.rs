//! Writes the logs of the host and of every plugin to standard error.

use std::fmt::{Debug, Write};
use std::path::Path;

use sconce_plugin::internal::{abi, level_code};
use sconce_plugin::{Error, Result};
use serde_json::json;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::{DefaultGuard, NoSubscriber};
use tracing::{Event, Subscriber};
use tracing_log::{NormalizeEvent, log};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::terminal;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Installs the process's logger. `RUST_LOG` refines what `verbosity`, the count of `-v`, lets through.
pub fn install(verbosity: u8, format: Format) -> Result<()> {
    let level = [LevelFilter::WARN, LevelFilter::INFO, LevelFilter::DEBUG].get(usize::from(verbosity));
    let variable = std::env::var("RUST_LOG").unwrap_or_default();
    let mut filter = match variable.trim() {
        "" => Targets::new(),
        text => text.parse().map_err(|why| Error::input(format!("cannot read RUST_LOG `{text}`: {why}")))?,
    };
    if verbosity > 0 || filter.default_level().is_none() {
        filter = filter.with_default(level.copied().unwrap_or(LevelFilter::TRACE));
    }
    Ok(tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(filter).with(Lines(format)),
    )?)
}

/// Keeps warnings from being lost in a program that has no logger, on this thread and while the guard lives.
pub fn fallback() -> Option<DefaultGuard> {
    let unheard = tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>());
    let warnings = || tracing_subscriber::registry().with(LevelFilter::WARN).with(Lines(Format::Text));
    unheard.then(|| tracing::subscriber::set_default(warnings()))
}

struct Lines(Format);

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => message.insert_str(0, &format!("{value:?}")),
            name if name.starts_with("log.") => {}
            name => _ = write!(message, " {name}={value:?}"),
        });
        let forwarded = event.normalized_metadata();
        let metadata = forwarded.as_ref().unwrap_or(event.metadata());
        let (file, line) = (metadata.file().unwrap_or_default(), metadata.line().unwrap_or_default());
        let (time, pid, rank) = (format!("{:.3}", jiff::Timestamp::now()), std::process::id(), 0);
        let (level, target) = (metadata.level().as_str(), metadata.target());
        terminal::say(match self.0 {
            Format::Text => {
                let file = Path::new(file).file_name().unwrap_or_default().display();
                format!("{time} - PID:{pid} - rank:{rank} - {file}:{line} - {level} - {message}")
            }
            Format::Json => json!({
                "time": time, "pid": pid, "rank": rank, "file": file, "line": line,
                "level": level, "target": target, "message": message,
            })
            .to_string(),
        });
    }
}

/// Passes a plugin's events on to whatever listens in this process.
pub fn plugin_logger() -> abi::LoggerBox {
    abi::Logger_TO::from_value(FromPlugin, abi::TD_Opaque)
}

struct FromPlugin;

impl abi::Logger for FromPlugin {
    fn max_level(&self) -> u8 {
        LevelFilter::current().into_level().map_or(0, level_code)
    }

    fn log(&self, record: &abi::LogRecord<'_>) {
        let level =
            log::Level::iter().nth(usize::from(record.level.saturating_sub(1))).unwrap_or(log::Level::Trace);
        _ = tracing_log::format_trace(
            &log::Record::builder()
                .level(level)
                .target(&record.target)
                .file(Some(&record.file))
                .line(Some(record.line))
                .args(format_args!("{}", record.message))
                .build(),
        );
    }
}
