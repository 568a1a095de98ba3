//! A plan, and what it gives each rank to hold.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use sconce_plugin::options::{Pattern, parse};
use sconce_plugin::{Cut, Declaration, Error, Part, Result};
use serde::{Deserialize, Serialize};

use crate::options::{Choice, Shard};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Plan {
    pub data: usize,
    pub tensor: usize,
    /// The blocks of each stage.
    pub stages: Vec<Range<usize>>,
    pub shard: Shard,
    /// The data ranks that share one copy. It is 1 if nothing is sharded.
    pub sharers: usize,
    pub micro_batches: usize,
    pub recomputes: bool,
}

impl Plan {
    pub fn ranks(&self) -> usize {
        self.data * self.tensor * self.stages.len()
    }

    /// Whether any rank holds less than every parameter.
    pub fn has_parts(&self) -> bool {
        self.sharers * self.tensor * self.stages.len() > 1
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shard = format!("{:?}", self.shard).to_lowercase();
        write!(
            f,
            "data {} x tensor {} x pipeline {}, shard {shard}",
            self.data,
            self.tensor,
            self.stages.len()
        )?;
        if ![1, self.data].contains(&self.sharers) {
            write!(f, " within {}", self.sharers)?;
        }
        if self.micro_batches > 1 {
            write!(f, ", {} micro-batches", self.micro_batches)?;
        }
        f.write_str(if self.recomputes { ", activation checkpointing" } else { "" })
    }
}

/// Cuts blocks of these `costs` into `count` stages, of which the dearest costs as little as it can.
pub fn balance(costs: &[f64], count: usize) -> Vec<Range<usize>> {
    let fill = |limit: f64| {
        let (mut starts, mut sum) = (vec![0], costs[0]);
        for (block, cost) in costs.iter().enumerate().skip(1) {
            if sum + cost > limit || costs.len() - block + starts.len() <= count {
                starts.push(block);
                sum = 0.0;
            }
            sum += cost;
        }
        starts
    };
    let (mut low, mut high) = (costs.iter().copied().fold(0.0, f64::max), costs.iter().sum::<f64>());
    for _ in 0..50 {
        let middle = f64::midpoint(low, high);
        *(if fill(middle).len() <= count { &mut high } else { &mut low }) = middle;
    }
    let starts = fill(high);
    starts.iter().zip(starts.iter().skip(1).chain([&costs.len()])).map(|(start, end)| *start..*end).collect()
}

/// How each parameter is cut over `ranks` tensor ranks. A layer with fewer heads or rows than ranks stays whole.
pub fn cuts(
    declarations: &[Declaration],
    placements: &BTreeMap<String, Choice>,
    ranks: usize,
) -> Result<Vec<Option<Cut>>> {
    let mut choices = BTreeMap::new();
    for (text, choice) in placements {
        let pattern: Pattern = parse(&text.as_str().into())?;
        pattern.require_match("placements", declarations.iter().map(|declared| declared.name.as_str()))?;
        let matched = || declarations.iter().filter(|declared| pattern.matches(&declared.name));
        let refuse = |why: String| Err(Error::option("placements", format!("`{text}` {why}")));
        if *choice != Choice::Replicate && matched().all(|declared| declared.cut.is_none()) {
            return refuse("matches no parameter that its layer can cut".to_owned());
        }
        for (declared, cut) in matched().filter_map(|declared| Some((declared, declared.cut.as_ref()?))) {
            let dim = [(Choice::Rows, 0), (Choice::Columns, 1)]
                .into_iter()
                .find(|(named, _)| named == choice)
                .map(|(_, dim)| dim);
            let turns = declared.shape.len() > 1 && dim.is_some_and(|dim| dim != cut.dim);
            if turns && !cut.turns {
                return refuse(format!(
                    "matches `{}`, which can be cut only along dimension {}",
                    declared.name, cut.dim
                ));
            }
            let (is_cut, was_turned) =
                choices.entry(&cut.layer).or_insert((*choice != Choice::Replicate, false));
            if *is_cut != (*choice != Choice::Replicate) {
                return refuse(format!("and another pattern disagree about the layer `{}`", cut.layer));
            }
            *was_turned |= turns;
        }
    }
    let of = |declared: &Declaration| {
        let Some(mut cut) = declared.cut.clone().filter(|_| ranks > 1) else { return Ok(None) };
        let choice = choices.get(&cut.layer).copied();
        match choice {
            Some((false, _)) => return Ok(None),
            Some((_, true)) if !cut.turns => return Ok(None),
            Some((_, true)) => cut.dim = 1 - cut.dim,
            _ => {}
        }
        let pieces = declared
            .shape
            .get(cut.dim)
            .and_then(|side| side.checked_div(cut.sections * cut.grain))
            .unwrap_or(0);
        if pieces < ranks && choice.is_some() {
            return Err(Error::option(
                "placements",
                format!("`{}` has {pieces} pieces, too few for {ranks} tensor ranks", declared.name),
            ));
        }
        Ok((pieces >= ranks).then_some(cut))
    };
    declarations.iter().map(of).collect()
}

/// Parameters that lie one after another in one buffer, which is sharded, gathered and summed as a whole.
pub struct Unit {
    /// Each one's position among the declarations, and this tensor rank's slice of it.
    pub members: Vec<(usize, Part)>,
    /// The blocks of this stage that use it.
    pub blocks: Vec<usize>,
    /// All the stages that hold it.
    pub stages: Vec<usize>,
}

impl Unit {
    pub fn elements(&self) -> usize {
        self.members.iter().map(|(_, part)| part.elements.len()).sum()
    }

    /// One member, whose type and role all the others have.
    pub fn model<'a>(&self, declarations: &'a [Declaration]) -> &'a Declaration {
        &declarations[self.members[0].0]
    }

    /// Over how many ranks it is sharded. Buffers never are, and frozen parameters only with all the others.
    pub fn sharers(&self, declarations: &[Declaration], plan: &Plan) -> usize {
        let declared = self.model(declarations);
        if declared.trainable || (declared.frozen && plan.shard == Shard::Parameters) {
            plan.sharers
        } else {
            1
        }
    }

    /// Whether it is whole in memory only while its block runs.
    pub fn is_passing(&self, declarations: &[Declaration], plan: &Plan) -> bool {
        plan.shard == Shard::Parameters && self.blocks.len() == 1 && self.sharers(declarations, plan) > 1
    }
}

/// The units of each stage, for one of `ranks` tensor ranks.
pub fn units(
    declarations: &[Declaration],
    cuts: &[Option<Cut>],
    stages: &[Range<usize>],
    rank: usize,
    ranks: usize,
) -> Vec<Vec<Unit>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, (declared, cut)) in declarations.iter().zip(cuts).enumerate() {
        let slice = cut.as_ref().map(|cut| (cut.dim, cut.stretches(&declared.shape, rank, ranks)));
        let kind = (declared.trainable, declared.frozen, declared.dtype as u8, declared.model_dtype() as u8);
        groups.entry((&declared.blocks, kind)).or_default().push((index, Part::new(&declared.shape, slice)));
    }
    let mut units: Vec<Vec<Unit>> = stages.iter().map(|_| Vec::new()).collect();
    for members in groups.into_values() {
        let blocks_of = |stage: &usize| {
            Vec::from_iter(stages[*stage].clone().filter(|block| declarations[members[0].0].serves(*block)))
        };
        let holders: Vec<_> = (0..stages.len()).filter(|stage| !blocks_of(stage).is_empty()).collect();
        for stage in &holders {
            units[*stage].push(Unit {
                members: members.clone(),
                blocks: blocks_of(stage),
                stages: holders.clone(),
            });
        }
    }
    units
}
