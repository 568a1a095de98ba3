//! What a strategy promises.

use sconce_plugin::{Ability, Result};
use serde_json::{Value, json};

use super::runs::Ending;
use super::trial::{first_difference, sections_for};
use super::{Check, Trial, Verdict, are_near, is_near, require};
use crate::config::defaults::STRATEGY_FOR_ONE_DEVICE as SINGLE;

pub const CHECKS: &[Check] = &[
    (
        "matches",
        "it reaches the weights and the scores of one plain device, with and without clipping",
        matches,
    ),
    ("ranks", "it does so on two and three ranks too, unless it declares that it changes the maths", ranks),
];

fn matches(trial: &Trial) -> Result<Verdict> {
    compare(trial).map(|()| Verdict::Passed)
}

fn ranks(trial: &Trial) -> Result<Verdict> {
    let mut refusals = Vec::new();
    for devices in [2, 3] {
        let trial = trial.with("accelerator.devices", devices)?;
        match trial.rig().and_then(|_| compare(&trial)) {
            Err(refusal) if refusal.is_input() => {
                refusals.push(format!("it refuses {devices} ranks: {}", refusal.message()))
            }
            other => other?,
        }
    }
    Ok(if refusals.len() == 2 { Verdict::Skipped(refusals.remove(0)) } else { Verdict::Passed })
}

fn compare(trial: &Trial) -> Result<()> {
    let changes_maths = trial.rig()?.strategy.abilities()?.contains(&Ability::ChangesMaths);
    let mut trial = trial.with("trainer.accumulate_grad_batches", 2)?;
    for (section, table) in sections_for("comparison")? {
        trial = trial.with(&section, table)?;
    }
    for limit in [0.0, 0.05] {
        let trial = trial.with("trainer.gradient_clip_val", limit)?;
        let plain =
            trial.with("strategy", json!({"name": SINGLE}))?.with("accelerator.devices", Value::Null)?;
        let (found, expected) = (Ending::of(&trial.afresh()?)?, Ending::of(&plain.afresh()?)?);
        let ranks = found.summary.world_size;
        let case = format!(
            "on {ranks} rank{}{}",
            if ranks == 1 { "" } else { "s" },
            if limit > 0.0 { " with clipping" } else { "" }
        );
        let is_held = !changes_maths || ranks == 1;
        let differing = first_difference(&found.weights, &expected.weights, are_near).filter(|_| is_held);
        require(differing.is_none(), || {
            format!("{case}, `{}` is not what `{SINGLE}` makes it", differing.unwrap_or_default())
        })?;
        for name in ["val_count"].into_iter().chain(is_held.then_some("val_loss")) {
            let Some(&expected) = expected.summary.metrics.get(name) else { continue };
            let found = found.summary.metrics.get(name).copied().unwrap_or(f64::NAN);
            require(is_near(found, expected), || {
                format!("{case}, `{name}` is {found}, and under `{SINGLE}` {expected}")
            })?;
        }
    }
    Ok(())
}
