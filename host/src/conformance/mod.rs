//! What each kind of component promises, as checks. They reach it as a run does, across the boundary.

mod accelerator;
mod data;
mod model;
mod optimizer;
mod runs;
mod sampler;
mod schedule;
mod strategy;
mod trial;

use sconce_plugin::{Error, Result};
use serde::{Deserialize, Serialize};
pub use trial::{Order, Trial, section_of};

#[derive(Deserialize, Serialize)]
pub enum Verdict {
    Passed,
    Skipped(String),
    Failed(String),
}

/// A name, what it claims of the component, and the test of that, whose error is the finding.
pub type Check = (&'static str, &'static str, fn(&Trial) -> Result<Verdict>);

/// The others run only if the first passes.
pub fn suite(kind: &str) -> impl Iterator<Item = &'static Check> + use<> {
    let (own, runs): (&[Check], &[Check]) = match kind {
        "accelerator" => (accelerator::CHECKS, runs::CHECKS),
        "strategy" => (strategy::CHECKS, runs::CHECKS),
        "optimizer" => (optimizer::CHECKS, runs::CHECKS),
        "sampler" => (sampler::CHECKS, runs::CHECKS),
        "data-module" => (data::CHECKS, runs::CHECKS),
        "model" => (model::CHECKS, runs::CHECKS),
        "callback" => (&[], runs::CHECKS),
        // A resume with a higher limit rightly bends the curve.
        "schedule" => (schedule::CHECKS, &runs::CHECKS[..1]),
        _ => (&[], &[]),
    };
    [&runs::STARTS].into_iter().chain(own).chain(runs)
}

pub fn run(order: &Order, (.., check): &Check) -> Verdict {
    match Trial::new(order.clone()) {
        Ok(None) => {
            Ok(Verdict::Skipped("no section of a config has this kind, so it has no suite".to_owned()))
        }
        Ok(Some(trial)) => check(&trial),
        Err(error) => Err(error),
    }
    .unwrap_or_else(|finding| Verdict::Failed(finding.to_string()))
}

fn require(holds: bool, finding: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::failure(finding())) }
}

/// Whether two results differ by no more than float32's rounding may make them.
fn is_near(one: f64, other: f64) -> bool {
    (one - other).abs() <= 1e-5 + 1e-4 * other.abs()
}

fn are_near(one: &[f64], other: &[f64]) -> bool {
    one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_near(*one, *other))
}
