//! Which of a model's parameters are trained, and which come from a file.

use std::collections::{HashMap, HashSet};

use sconce_plugin::options::{Pattern, list};
use sconce_plugin::{Declaration, Error, Result};

use crate::checkpoint::pieces::Stored;
use crate::checkpoint::{MODEL, Snapshot};

/// How many mismatches of shape an error spells out.
const SHOWN: usize = 8;

pub fn freeze(declarations: &mut [Declaration], patterns: &[Pattern]) -> Result<()> {
    for (index, pattern) in patterns.iter().enumerate() {
        pattern.require_match(
            &format!("freeze.{index}"),
            declarations.iter().map(|declared| declared.name.as_str()),
        )?;
        for declared in
            declarations.iter_mut().filter(|declared| declared.trainable && pattern.matches(&declared.name))
        {
            (declared.trainable, declared.frozen) = (false, true);
        }
    }
    Ok(())
}

/// The tensor of `snapshot` for each declaration; none where `skip` matches. Any other misfit is an error.
pub fn fit<'a>(
    snapshot: &'a Snapshot,
    declarations: &[Declaration],
    skip: &[Pattern],
) -> Result<Vec<Option<Stored<'a>>>> {
    let weights = snapshot.tensors(MODEL);
    let saved_names = || weights.iter().map(|(name, _)| *name);
    let declared_names = || declarations.iter().map(|declared| declared.name.as_str());
    for (index, pattern) in skip.iter().enumerate() {
        pattern.require_match(&format!("init_skip.{index}"), declared_names().chain(saved_names()))?;
    }
    let is_wanted = |name: &&str| !skip.iter().any(|pattern| pattern.matches(name));
    let saved: HashMap<_, _> = weights.iter().copied().filter(|(name, _)| is_wanted(name)).collect();
    let aliases = declarations.iter().flat_map(|declared| &declared.aliases).map(String::as_str);
    let declared: HashSet<_> = declared_names().chain(aliases).collect();

    let missing: Vec<_> =
        declared_names().filter(is_wanted).filter(|name| !saved.contains_key(name)).collect();
    let extra: Vec<_> = saved_names().filter(is_wanted).filter(|name| !declared.contains(name)).collect();
    let misshapen = |declared: &Declaration| {
        let shape = saved.get(declared.name.as_str())?.shape();
        (shape != declared.shape)
            .then(|| format!("`{}` is {shape:?} there, and {:?} in the model", declared.name, declared.shape))
    };
    let mut faults: Vec<_> = declarations.iter().filter_map(misshapen).collect();
    if faults.len() > SHOWN {
        let more = faults.drain(SHOWN..).count();
        faults.push(format!("{more} more have another shape"));
    }
    faults.extend((!missing.is_empty()).then(|| format!("it lacks {}", list(&missing))));
    faults.extend((!extra.is_empty()).then(|| format!("the model has no {}", list(&extra))));
    if !faults.is_empty() {
        return Err(Error::input(format!(
            "{} does not fit the model:\n  {}",
            snapshot.source,
            faults.join("\n  ")
        )));
    }
    Ok(declared_names().map(|name| saved.get(name).copied()).collect())
}
