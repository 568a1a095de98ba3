//! Shows a run's progress: a bar on a terminal, and plain lines elsewhere.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::plan::Plan;
use super::progress::Progress;
use crate::logs;
use crate::terminal::{self, figure};

const BETWEEN_DRAWS: Duration = Duration::from_millis(100);
/// How long an epoch may go without a line.
const BETWEEN_LINES: Duration = Duration::from_secs(30);

pub struct Display {
    is_enabled: bool,
    bar: Option<ProgressBar>,
    shown_at: Instant,
    plan: Plan,
}

impl Display {
    pub fn new(is_enabled: bool, plan: Plan, progress: &Progress) -> Self {
        let can_draw =
            io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        let bar = (is_enabled && can_draw).then(|| {
            let (bar, template) = match plan.total_steps() {
                Some(steps) => (ProgressBar::new(steps), "{prefix} {wide_bar} {pos}/{len} {eta} {msg}"),
                None => (ProgressBar::no_length(), "{prefix} step {pos} {wide_msg}"),
            };
            let style =
                ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
            bar.with_style(style).with_position(progress.step)
        });
        bar.iter().for_each(ProgressBar::reset_eta);
        terminal::share_with(bar.clone());
        Self { is_enabled, bar, shown_at: Instant::now(), plan }
    }

    /// `has_news` marks the end of an epoch or of a validation.
    pub fn update(&mut self, progress: &Progress, epoch: u64, loss: Option<f64>, has_news: bool) {
        let wait = if self.bar.is_some() { BETWEEN_DRAWS } else { BETWEEN_LINES };
        if !self.is_enabled || (self.shown_at.elapsed() < wait && !(has_news && self.bar.is_none())) {
            return;
        }
        self.shown_at = Instant::now();
        let of = |limit: Option<u64>| limit.map(|limit| format!("/{limit}")).unwrap_or_default();
        let epoch = format!("epoch {}{}", epoch + 1, of(self.plan.limits.epochs));
        let latest = &progress.running.latest;
        let loss = if has_news { latest.get("train_loss").copied() } else { loss };
        let others = ["val_loss", "val_acc", "val_rmse"].map(|name| (name, latest.get(name).copied()));
        let metrics = [("train_loss", loss)].into_iter().chain(others);
        let metrics: Vec<_> =
            metrics.filter_map(|(name, value)| Some(format!("{name} {}", figure(value?)))).collect();
        match &self.bar {
            Some(bar) => {
                bar.set_prefix(epoch);
                // With the third, the line would not fit in 80 columns.
                bar.set_message(metrics[..metrics.len().min(2)].join(" "));
                bar.set_position(progress.step);
            }
            None => logs::tell(
                "INFO",
                format!(
                    "{epoch}  step {}{}  {}",
                    progress.step,
                    of(self.plan.total_steps()),
                    metrics.join("  ")
                ),
            ),
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            terminal::share_with(None);
            bar.finish_and_clear();
        }
    }
}
