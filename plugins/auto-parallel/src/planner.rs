//! Tries every plan that the options leave open, and keeps the cheapest that fits.

use sconce_plugin::{Description, Error, Result};

use crate::estimate::{Estimate, Problem};
use crate::options::{Options, Shard, Within};
use crate::plan::{Plan, balance, cuts, units};

const LEVELS: [Shard; 4] = [Shard::None, Shard::Optimizer, Shard::Gradients, Shard::Parameters];
const RUNNERS_UP: usize = 4;
const CAUSES: [&str; 3] = ["traffic", "idle ranks", "recomputation"];

pub struct Planner<'a> {
    pub problem: Problem<'a>,
    pub options: &'a Options,
    /// Whether the model said what its blocks cost.
    pub knows_costs: bool,
    pub syncs_batchnorm: bool,
    pub memory_limit: f64,
}

pub struct Outcome {
    pub plan: Plan,
    pub description: Description,
}

pub fn size(bytes: f64) -> String {
    let (unit, scale) = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6)]
        .into_iter()
        .find(|(_, scale)| bytes >= *scale)
        .unwrap_or(("KB", 1e3));
    format!("{:.*} {unit}", if bytes / scale < 10.0 { 2 } else { 1 }, bytes / scale)
}

fn divisors(count: usize) -> impl Iterator<Item = usize> {
    (1..=count).filter(move |divisor| count.is_multiple_of(*divisor))
}

impl Planner<'_> {
    pub fn choose(&self) -> Result<Outcome> {
        let (ranks, workload) = (self.problem.hardware.ranks, self.problem.workload);
        let given = self.options.mesh(ranks)?;
        let open = divisors(ranks).flat_map(|tensor| {
            divisors(ranks / tensor).map(move |stages| [ranks / tensor / stages, tensor, stages])
        });
        let meshes = given.map_or_else(
            || open.filter(|mesh| self.knows_costs || mesh[0] == ranks).collect(),
            |mesh| vec![mesh],
        );
        let (mut all, mut refusal) = (Vec::new(), None);
        for mesh in meshes {
            match self.candidates(mesh) {
                Ok(candidates) => all.extend(candidates),
                Err(error) => _ = refusal.get_or_insert(error),
            }
        }
        // The sort is stable, so of plans that cost the same the simplest wins.
        all.sort_by_key(|(_, estimate)| (estimate.seconds() as f32).to_bits());
        let fits = |(_, estimate): &&(Plan, Estimate)| estimate.memory <= self.memory_limit;
        let earlier =
            workload.earlier_plan.as_deref().and_then(|text| serde_json::from_str::<Plan>(text).ok());
        let kept = all.iter().find(|candidate| {
            Some(&candidate.0) == earlier.as_ref() && (self.options.memory_limit.is_none() || fits(candidate))
        });
        let Some((plan, estimate)) = kept.or_else(|| all.iter().find(fits)) else {
            let Some((plan, least)) = all.iter().min_by(|a, b| a.1.memory.total_cmp(&b.1.memory)) else {
                return Err(refusal.unwrap_or_else(|| Error::option("mesh", "no plan suits these options")));
            };
            let (needed, over, limit) =
                (size(least.memory), size(least.memory - self.memory_limit), size(self.memory_limit));
            return Err(Error::option("memory_limit", format!("no plan fits: the smallest ({plan}) needs {needed} on a rank, {over} over the limit of {limit}"))
                .with_help("add devices, lower `data.batch_size` and accumulate, or leave more of the plan open"));
        };

        let mut losers: Vec<_> = all.iter().filter(|(other, _)| other != plan).collect();
        // One plan of each mesh and level says more than several that differ in micro-batches.
        let mut seen = Vec::new();
        losers.retain(|(other, _)| {
            let kind = (other.data, other.tensor, other.shard, other.recomputes);
            !seen.contains(&kind) && {
                seen.push(kind);
                true
            }
        });
        let (cheaper, dearer): (Vec<_>, Vec<_>) = losers.into_iter().partition(|candidate| !fits(candidate));
        let losers = cheaper
            .iter()
            .filter(|(_, other)| other.seconds() <= estimate.seconds())
            .take(RUNNERS_UP / 2)
            .chain(&dearer)
            .take(RUNNERS_UP);
        let losers = losers.map(|(other, theirs)| format!("{other}: {}", self.why_not(theirs, estimate)));
        let stages =
            plan.stages.iter().map(|blocks| format!("blocks {} to {}", blocks.start, blocks.end - 1));
        let unknown =
            if self.knows_costs { "" } else { ", without activations, of which the model says nothing" };
        let description = Description::new()
            .with("plan", plan.to_string())
            .with("stages", Vec::from_iter(stages.filter(|_| plan.stages.len() > 1)))
            .with(
                "predicted",
                format!(
                    "{} on a rank{unknown}; it sends {} a step",
                    size(estimate.memory),
                    size(estimate.traffic)
                ),
            )
            .with("predicted_memory_bytes", estimate.memory as u64)
            .with("predicted_bytes_sent_per_step", estimate.traffic as u64)
            .with("runners_up", Vec::from_iter(losers));
        Ok(Outcome { plan: plan.clone(), description })
    }

    fn why_not(&self, theirs: &Estimate, ours: &Estimate) -> String {
        if theirs.memory > self.memory_limit {
            return format!(
                "needs {}, which is {} over the limit",
                size(theirs.memory),
                size(theirs.memory - self.memory_limit)
            );
        }
        let extra = |cause: usize| theirs.lost[cause] - ours.lost[cause];
        let cause = (0..3).max_by(|a, b| extra(*a).total_cmp(&extra(*b))).unwrap_or(0);
        match theirs.seconds() / ours.seconds() - 1.0 {
            share if share > 1e-4 => format!("costs {:.1}% more, mostly in {}", 100.0 * share, CAUSES[cause]),
            share if share < -1e-4 => "would cost less, but the run keeps its plan".to_owned(),
            _ => "costs the same, and is less simple".to_owned(),
        }
    }

    /// Every plan on one mesh, the simplest first; or why there is none.
    fn candidates(&self, [data, tensor, stages]: [usize; 3]) -> Result<Vec<(Plan, Estimate)>> {
        let (Problem { declarations, costs, workload, hardware, .. }, options) =
            (&self.problem, self.options);
        let cuts = cuts(declarations, &options.placements, tensor)?;
        if tensor > 1 && cuts.iter().all(Option::is_none) {
            return Err(Error::option(
                "mesh",
                format!("the model has no layer that can be cut among {tensor} tensor ranks"),
            ));
        } else if stages > costs.len() {
            return Err(Error::option(
                "mesh",
                format!(
                    "a pipeline of {stages} stages needs as many blocks, and the model has {}",
                    costs.len()
                ),
            ));
        }
        let stages = balance(&Vec::from_iter(costs.iter().map(|cost| cost.flops)), stages);
        let units = units(declarations, &cuts, &stages, 0, tensor);

        let on_machine = divisors(data)
            .filter(|sharers| hardware.ranks_per_machine.is_multiple_of(sharers * tensor))
            .last()
            .unwrap_or(1);
        let sharers = match options.shard_within {
            Some(Within::Ranks(ranks)) => {
                Vec::from_iter(Some(ranks.get()).filter(|ranks| data.is_multiple_of(*ranks)))
            }
            Some(Within::Machine(_)) => vec![on_machine],
            None if options.shard.is_none() && (2..data).contains(&on_machine) => vec![data, on_machine],
            None => vec![data],
        };
        let has_buffers = declarations.iter().any(|declared| !declared.trainable && !declared.frozen);
        // More of them change what a batch norm computes, so only a pipeline is given them unasked.
        let most = if stages.len() == 1 || self.syncs_batchnorm {
            1
        } else {
            workload.examples.div_ceil(data).max(1)
        };
        let open =
            [1, 2, 4, 8, 16, 32, 64, 128].into_iter().filter(|count| *count < most).chain([most.min(256)]);
        let micro_batches = options.micro_batches.map_or_else(|| open.collect(), |count| vec![count.get()]);
        let may_recompute = self.knows_costs && !has_buffers && workload.optimizer.is_some();
        let recomputes = options
            .activation_checkpointing
            .map_or_else(|| [false, true][..1 + usize::from(may_recompute)].to_vec(), |given| vec![given]);

        let mut plans = Vec::new();
        for shard in LEVELS
            .into_iter()
            .filter(|level| options.shard.map_or(data > 1 || *level == Shard::None, |given| given == *level))
        {
            for &sharers in if shard == Shard::None { &[1][..] } else { &sharers } {
                for (&micro_batches, &recomputes) in
                    micro_batches.iter().flat_map(|count| recomputes.iter().map(move |again| (count, again)))
                {
                    plans.push(Plan {
                        data,
                        tensor,
                        stages: stages.clone(),
                        shard,
                        sharers,
                        micro_batches,
                        recomputes,
                    });
                }
            }
        }
        let refusal = plans.iter().find_map(|plan| self.changes_maths(plan, has_buffers));
        plans.retain(|plan| self.changes_maths(plan, has_buffers).is_none());
        match refusal {
            Some(refusal) if plans.is_empty() => Err(refusal),
            _ => Ok(plans
                .into_iter()
                .map(|plan| (plan.clone(), self.problem.estimate(&plan, &units)))
                .collect()),
        }
    }

    fn changes_maths(&self, plan: &Plan, has_buffers: bool) -> Option<Error> {
        let workload = self.problem.workload;
        if let Some(name) =
            workload.optimizer.as_ref().filter(|_| plan.has_parts() && !workload.optimizer_takes_parts)
        {
            let key = if plan.sharers > 1 { "shard" } else { "mesh" };
            Some(Error::option(key, format!("optimizer `{name}` would compute something else on parts of parameters, which this plan ({plan}) gives it"))
                .with_help("an optimizer that works element by element says so with `Ability::ElementWise`"))
        } else if plan.recomputes && has_buffers {
            Some(Error::option(
                "activation_checkpointing",
                "`activation_checkpointing` would move the model's running statistics twice",
            ))
        } else if plan.micro_batches > 1 && self.syncs_batchnorm {
            Some(Error::option(
                "micro_batches",
                "`micro_batches` would take batch norms over less than the batch, against `trainer.sync_batchnorm`",
            ))
        } else {
            None
        }
    }
}
