//! Checks, before any work is done, that all ranks are about to do the same.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use sconce_plugin::{Error, Result, tracing};

use super::{Work, World};
use crate::config::flatten;
use crate::session::{Rig, Session};

/// What one rank has to say, by topic.
type Facts = BTreeMap<String, String>;

pub fn on_config(rig: &Rig, work: &Work) -> Result<()> {
    if rig.world.size == 1 {
        return Ok(());
    }
    let mut facts = Facts::new();
    for (key, value) in flatten(rig.assembly.resolved.config.values()) {
        // Each machine may keep its files elsewhere, and have other hardware. The data is compared by content.
        let is_local = value.as_str().is_some_and(|text| Path::new(text).is_absolute())
            || key.starts_with("accelerator.");
        facts.extend(
            (!is_local || key == "accelerator.name").then(|| (format!("`{key}`"), value.to_string())),
        );
    }
    let task = match work {
        Work::Fit(_) => "fit".to_owned(),
        Work::Score(split) => format!("score {split}"),
        Work::Write { .. } | Work::Outputs => "predict".to_owned(),
    };
    facts.extend([
        ("the command".to_owned(), task),
        ("the version of Sconce".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
    ]);
    let mut builds = Facts::new();
    for entry in rig.assembly.entries() {
        facts.insert(format!("the version of `{}`", entry.name), entry.version.clone());
        let bytes = entry.path.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        builds
            .insert(format!("the checksum of `{}`", entry.name), format!("{:08x}", crc32fast::hash(&bytes)));
    }
    require(&rig.world, facts)?;
    // Builds of one version differ between machines that each compiled their own, and mostly for no worse reason.
    if let Some(difference) = difference(&rig.world, builds)?.filter(|_| rig.world.rank == 0) {
        tracing::warn!("the ranks have other builds of their plugins: {difference}");
    }
    Ok(())
}

pub fn on_data(session: &Session) -> Result<()> {
    if session.world.size == 1 {
        return Ok(());
    }
    let dataset = &session.dataset;
    let mut facts = Facts::from([
        ("the checksum of the data".to_owned(), dataset.fingerprint.clone()),
        ("the form of the data".to_owned(), serde_json::to_string(&dataset.schema)?),
    ]);
    for (split, size) in &dataset.splits {
        facts.insert(
            format!("the {split} split"),
            format!("{} examples in {} batches", size.examples, size.batches),
        );
    }
    for (index, declared) in session.declarations.iter().enumerate() {
        facts.insert(format!("parameter {index}"), format!("`{}` {:?}", declared.name, declared.shape));
    }
    require(&session.world, facts)
}

fn require(world: &World, facts: Facts) -> Result<()> {
    difference(world, facts)?
        .map_or(Ok(()), |difference| Err(Error::input(format!("the ranks disagree: {difference}"))))
}

fn difference(world: &World, facts: Facts) -> Result<Option<String>> {
    let all = world.gather(facts)?;
    let between = |(rank, theirs): (usize, &Facts)| {
        let topics: BTreeSet<_> = all[0].keys().chain(theirs.keys()).collect();
        let topic = topics.into_iter().find(|topic| all[0].get(*topic) != theirs.get(*topic))?;
        let show = |facts: &Facts| {
            facts.get(topic).map_or("not set", String::as_str).chars().take(200).collect::<String>()
        };
        Some(format!("{topic} is {} on rank 0, and {} on rank {rank}", show(&all[0]), show(theirs)))
    };
    Ok(all.iter().enumerate().find_map(between))
}
