//! What has changed between a checkpoint and the run that resumes it.

use std::collections::BTreeSet;

use sconce_plugin::options::list;
use sconce_plugin::{Dataset, Error, Result, Split, Task};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::plan::{Limits, Plan};
use super::provenance::{self, Provenance};
use crate::Config;
use crate::checkpoint::Record;
use crate::config::flatten;

/// With another value of any of these, the saved state would mean something else.
const FIXED: [(&str, &str); 4] = [
    ("seed", "the splits and the order of the batches come from it"),
    ("data.name", "the position and the preprocessing are another data module's"),
    ("model.name", "the weights are another model's"),
    ("optimizer.name", "the state is another optimizer's"),
];

const START_AFRESH: &str =
    "undo the change, or start a new run with `trainer.init_from` to keep only the weights";

/// What shapes the learning-rate curve.
#[derive(Clone, Deserialize, Serialize)]
pub struct Stamp {
    /// `lr`, and all that the schedule says of itself.
    pub facts: Map<String, Value>,
    /// The rate of the step after the checkpoint.
    pub next_lr: f64,
}

/// Refuses what can be seen from the config alone.
pub fn refuse_in_config(record: &Record, config: &Config) -> Result<()> {
    let old = Config::from_values(record.config.clone());
    match FIXED.into_iter().find(|(key, _)| old.get(key) != config.get(key)) {
        Some((key, why)) => {
            let change = change(key, old.get(key), config.get(key));
            Err(config.fault(key, format!("cannot resume with {change}: {why}")).with_help(START_AFRESH))
        }
        None => Ok(()),
    }
}

/// Refuses what can be seen only once the data is read.
pub fn refuse_in_data(record: &Record, dataset: &Dataset, plan: &Plan) -> Result<()> {
    let (was, is) = (record.train_batches, plan.train_batches);
    let why = if record.schema != dataset.schema {
        "the data's inputs or its target have changed".to_owned()
    } else if record.progress.batch > 0 && was != is {
        format!("the run stopped within an epoch of {was} batches, and an epoch now has {is}")
    } else {
        return Ok(());
    };
    Err(Error::input(format!("cannot resume: {why}")).with_help(START_AFRESH))
}

/// Whether the user has changed what made a run stop early, and so wants it to go on.
pub fn lifts_stop(record: &Record, config: &Config, plan: &Plan) -> bool {
    let old = Config::from_values(record.config.clone());
    let limit = |key| old.get(key).and_then(Value::as_i64);
    plan.limits.is_above(Limits::new(limit("trainer.max_epochs"), limit("trainer.max_steps")))
        || old.get("callbacks") != config.get("callbacks")
}

/// Lists all other changes, in one warning.
pub fn warn(record: &Record, config: &Config, dataset: &Dataset, stamp: &Stamp, plugins: &Provenance) {
    let of_schedule = differences(&record.schedule.facts, &stamp.facts);
    let mut others = differences(&record.config, config.values());
    others.retain(|line| {
        let within =
            ["schedule.", "optimizer.", "trainer."].iter().find_map(|section| line.strip_prefix(section));
        !line.starts_with("output:")
            && !within.is_some_and(|line| of_schedule.iter().any(|said| said == line))
    });
    others.extend((record.fingerprint != dataset.fingerprint).then(|| "the content of the data".to_owned()));
    others.extend(provenance::changes(&record.plugins, plugins));

    let mut lines = Vec::new();
    let (was, is) = (record.schedule.next_lr, stamp.next_lr);
    if !of_schedule.is_empty() || was != is {
        let ratio = if was > 0.0 { format!(" ({:.2}x)", is / was) } else { String::new() };
        let rate = format!(
            "the rate at step {}: {} -> {}{ratio}",
            record.progress.step,
            scientific(was),
            scientific(is)
        );
        lines.extend(["=".repeat(72), "THE LEARNING-RATE SCHEDULE HAS CHANGED".to_owned()]);
        lines.extend(of_schedule.iter().chain([&rate]).map(|line| format!("  {line}")));
        lines.push("=".repeat(72));
    }
    lines.extend(others.iter().map(|line| format!("  {line}")));
    if !lines.is_empty() {
        tracing::warn!("the run goes on, with changes since its checkpoint:\n{}", lines.join("\n"));
    }
}

/// Warns of what would make a checkpoint's scores mean something else than they did.
pub fn warn_before_scoring(record: &Record, config: &Config, dataset: &Dataset) {
    let mut lines = differences(&record.config, config.values());
    lines.retain(|line| line.starts_with("model.") || line.starts_with("seed:"));
    if dataset.splits.contains_key(&Split::Train) && record.fingerprint != dataset.fingerprint {
        lines.push("the content of the data".to_owned());
    }
    if !lines.is_empty() {
        let mixes = lines.iter().any(|line| !line.starts_with("model."));
        let risk = if mixes { ", so a random split may now score rows that were trained on" } else { "" };
        tracing::warn!("this is not what the checkpoint was trained with{risk}:\n  {}", lines.join("\n  "));
    }
}

/// Warns where weights fit by their shapes, but were trained on inputs or classes in another order.
pub fn warn_of_inputs(record: &Record, dataset: &Dataset) {
    for (name, input) in &dataset.schema.inputs {
        let Some(old) = record.schema.inputs.get(name).filter(|old| old.shape == input.shape) else {
            continue;
        };
        if let Some((place, (was, is))) =
            old.fields.iter().zip(&input.fields).enumerate().find(|(_, (was, is))| was != is)
        {
            tracing::warn!(
                "the weights of `init_from` were trained with `{was}` as input {place}, which is now `{is}`"
            );
        }
    }
    if matches!(dataset.schema.task, Task::NextToken { .. })
        && record.schema.details != dataset.schema.details
    {
        tracing::warn!(
            "the weights of `init_from` were trained with another tokenizer, or on other characters"
        );
    }
    if let (Task::Classification { classes: was }, Task::Classification { classes: is }) =
        (&record.schema.task, &dataset.schema.task)
        && was.len() == is.len()
        && was != is
    {
        tracing::warn!(
            "the weights of `init_from` were trained for the classes {}, which are now {}",
            list(was),
            list(is)
        );
    }
}

fn differences(old: &Map<String, Value>, new: &Map<String, Value>) -> Vec<String> {
    let (old, new) = (flatten(old), flatten(new));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let changed = keys.into_iter().filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| change(key, old.get(key).copied(), new.get(key).copied())).collect()
}

fn change(key: &str, was: Option<&Value>, is: Option<&Value>) -> String {
    let show = |value: Option<&Value>| value.map_or("(not set)".to_owned(), Value::to_string);
    format!("{key}: {} -> {}", show(was), show(is))
}

/// `5.500e-04`, with the two-digit exponent that users know from Python and C.
pub fn scientific(value: f64) -> String {
    let text = format!("{value:.3e}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
