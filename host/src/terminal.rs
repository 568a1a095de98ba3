//! Standard error, which the progress bar shares with everything else that is said.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Writes one line, above the bar if there is one. A closed standard error is no reason to end a run.
pub fn say(line: impl Display) {
    let write = || _ = io::stderr().write_all(format!("{line}\n").as_bytes());
    match &*BAR.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Names the bar that lines must keep clear of.
pub fn share_with(bar: Option<ProgressBar>) {
    *BAR.lock().unwrap_or_else(PoisonError::into_inner) = bar;
}

/// A number with four or five significant digits.
pub fn figure(value: f64) -> String {
    match value.abs() {
        _ if value.fract() == 0.0 && value.abs() < 1e15 => format!("{value}"),
        0.01..10.0 => format!("{value:.4}"),
        10.0..1e6 => format!("{value:.2}"),
        _ => format!("{value:.3e}"),
    }
}
