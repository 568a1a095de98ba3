//! Writes the logs of the host and of every plugin to standard error.

use std::fmt::{Debug, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, RwLock};

use sconce_plugin::internal::{abi, level_code};
use sconce_plugin::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::{DefaultGuard, NoSubscriber};
use tracing::{Event, Level, Subscriber};
use tracing_log::{NormalizeEvent, log};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::terminal;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Settings {
    /// The count of `-v`.
    pub verbosity: u8,
    pub format: Format,
}

static INSTALLED: OnceLock<Settings> = OnceLock::new();
static RANK: AtomicUsize = AtomicUsize::new(0);

static LABEL: RwLock<Option<String>> = RwLock::new(None);

/// The rank of a spawned process until it has joined its job.
pub const NO_RANK_YET: usize = usize::MAX;

pub fn set_rank(rank: usize) {
    RANK.store(rank, Ordering::Relaxed);
    _ = LABEL.write().map(|mut label| *label = None);
}

/// How the strategy names this rank.
pub fn set_label(text: &str) {
    _ = LABEL.write().map(|mut label| *label = Some(text.to_owned()));
}

/// Drops this thread's logs while the guard lives, for work that will be done again.
pub fn silence() -> DefaultGuard {
    tracing::subscriber::set_default(tracing_subscriber::registry())
}

pub fn has_rank() -> bool {
    RANK.load(Ordering::Relaxed) != NO_RANK_YET
}

pub fn installed() -> Option<Settings> {
    INSTALLED.get().copied()
}

/// Says something that is no log event, such as progress, in a form that keeps JSON logs whole.
pub fn tell(level: &str, message: impl std::fmt::Display) {
    match installed().unwrap_or_default().format {
        Format::Text if level == "ERROR" => terminal::say(format_args!("error: {message}")),
        Format::Text => terminal::say(message),
        Format::Json => write(Format::Json, level, "sconce", ("", 0), &message.to_string()),
    }
}

/// Installs the process's logger. `RUST_LOG` refines what the verbosity lets through.
pub fn install(settings @ Settings { verbosity, format }: Settings) -> Result<()> {
    INSTALLED.get_or_init(|| settings);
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
        // Every rank meets the same things to warn of, so only the first speaks, unless more was asked for.
        if RANK.load(Ordering::Relaxed) > 0
            && *event.metadata().level() != Level::ERROR
            && LevelFilter::current() <= LevelFilter::WARN
        {
            return;
        }
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => message.insert_str(0, &format!("{value:?}")),
            name if name.starts_with("log.") => {}
            name => _ = write!(message, " {name}={value:?}"),
        });
        let forwarded = event.normalized_metadata();
        let metadata = forwarded.as_ref().unwrap_or(event.metadata());
        let place = (metadata.file().unwrap_or_default(), metadata.line().unwrap_or_default());
        write(self.0, metadata.level().as_str(), metadata.target(), place, &message);
    }
}

fn write(format: Format, level: &str, target: &str, (file, line): (&str, u32), message: &str) {
    let (time, pid) = (format!("{:.3}", jiff::Timestamp::now()), std::process::id());
    let rank = has_rank().then(|| RANK.load(Ordering::Relaxed));
    let label = LABEL.read().ok().and_then(|label| label.clone());
    terminal::say(match format {
        Format::Text => {
            let (file, rank) = (
                Path::new(file).file_name().unwrap_or_default().display(),
                label.or(rank.map(|rank| rank.to_string())).unwrap_or("?".to_owned()),
            );
            format!("{time} - PID:{pid} - rank:{rank} - {file}:{line} - {level} - {message}")
        }
        Format::Json => json!({
            "time": time, "pid": pid, "rank": rank, "place": label, "file": file, "line": line,
            "level": level, "target": target, "message": message,
        })
        .to_string(),
    });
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
