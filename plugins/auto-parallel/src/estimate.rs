//! What a plan will take of each rank: worked out from the model's own figures, and never timed.

use sconce_plugin::{Cost, DType, Declaration, Workload};

use crate::options::Shard;
use crate::plan::{Plan, Unit};

/// Rates that are typical of a kind of device. Only their ratios decide a plan.
#[derive(Clone, Copy)]
pub struct Hardware {
    pub ranks: usize,
    pub ranks_per_machine: usize,
    pub flops: f64,
    /// Bytes a second, within a machine and beyond it.
    pub bandwidth: [f64; 2],
    /// The seconds of one operation, likewise.
    pub latency: [f64; 2],
    /// The bytes that a process holds with no model.
    pub overhead: f64,
}

impl Hardware {
    pub fn cpus(ranks: usize, ranks_per_machine: usize) -> Self {
        Self {
            ranks,
            ranks_per_machine,
            flops: 6e10,
            bandwidth: [2e9, 5e8],
            latency: [5e-5, 1e-3],
            overhead: 1.9e8,
        }
    }

    pub fn gpus(ranks: usize, ranks_per_machine: usize) -> Self {
        Self {
            ranks,
            ranks_per_machine,
            flops: 4e14,
            bandwidth: [2e11, 2.5e10],
            latency: [2e-5, 5e-5],
            overhead: 2e9,
        }
    }
}

/// The work, and what it runs on.
pub struct Problem<'a> {
    pub declarations: &'a [Declaration],
    pub costs: &'a [Cost],
    pub workload: &'a Workload,
    pub autocast: Option<DType>,
    pub hardware: Hardware,
}

/// For one step, on the rank that needs the most.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub memory: f64,
    pub traffic: f64,
    /// Seconds, by cause: sending, waiting for work, recomputing.
    pub lost: [f64; 3],
    /// The seconds of arithmetic, were it shared evenly.
    pub useful: f64,
}

impl Estimate {
    pub fn seconds(&self) -> f64 {
        self.useful + self.lost.iter().sum::<f64>()
    }
}

impl Problem<'_> {
    /// `units` are those of the first tensor rank, which has the longer slices.
    pub fn estimate(&self, plan: &Plan, units: &[Vec<Unit>]) -> Estimate {
        let Workload { examples, batches, .. } = *self.workload;
        let passes = (batches * plan.micro_batches) as f64;
        // Micro-batches differ by at most one example. The largest sets the memory, and their sum all else.
        let (largest, own) = (
            examples.div_ceil(plan.data * plan.micro_batches) as f64,
            (examples.div_ceil(plan.data) * batches) as f64,
        );
        let mut worst = Estimate::default();
        let mut slowest = 0f64;
        for (stage, (blocks, units)) in plan.stages.iter().zip(units).enumerate() {
            let (costs, mut sent) = (&self.costs[blocks.clone()], Traffic::default());
            let held = self.weights(plan, units, passes, &mut sent);
            let whole = units
                .iter()
                .flat_map(|unit| &unit.members)
                .map(|(index, _)| self.declarations[*index].elements())
                .sum::<usize>();
            let share = if whole == 0 {
                1.0
            } else {
                units.iter().map(Unit::elements).sum::<usize>() as f64 / whole as f64
            };
            let (narrow, stream) = self.number_sizes();

            if share < 1.0 {
                let again = if plan.recomputes { 1.5 } else { 1.0 };
                let exchanged = costs.iter().map(|cost| cost.exchanged).sum::<f64>()
                    * own
                    * narrow
                    * again
                    * others(plan.tensor);
                sent.add(self, plan.tensor, exchanged, 4.0 * passes * costs.len() as f64);
            }
            let back = blocks.start.checked_sub(1).map(|before| self.costs[before].passed);
            for passed in back
                .into_iter()
                .chain((stage + 1 < plan.stages.len()).then(|| self.costs[blocks.end - 1].passed))
            {
                sent.add(self, plan.ranks(), passed * own * stream, passes);
            }

            let kept = |cost: &Cost| (cost.kept * stream + cost.kept_cut * narrow * share) * largest;
            let (all, most) =
                (costs.iter().map(kept).sum::<f64>(), costs.iter().map(kept).fold(0.0, f64::max));
            let inputs = costs.iter().map(|cost| cost.passed * stream * largest).sum::<f64>();
            let in_flight = passes.min((plan.stages.len() - stage) as f64);
            // A block's backward pass makes about half as much again as the block keeps.
            let activations =
                if plan.recomputes { inputs * in_flight + most } else { all * in_flight } + most / 2.0;
            worst.memory = worst.memory.max(self.hardware.overhead + held + activations);
            (worst.traffic, worst.lost[0]) = (worst.traffic.max(sent.bytes), worst.lost[0].max(sent.seconds));
            slowest = slowest
                .max(costs.iter().map(|cost| cost.flops).sum::<f64>() * share * own / self.hardware.flops);
        }
        // A backward pass is two forward ones.
        worst.useful =
            3.0 * self.costs.iter().map(|cost| cost.flops).sum::<f64>() * (examples * batches) as f64
                / self.hardware.flops
                / plan.ranks() as f64;
        let stretched = slowest * (passes + plan.stages.len() as f64 - 1.0) / passes;
        (worst.lost[1], worst.lost[2]) =
            ((3.0 * stretched - worst.useful).max(0.0), if plan.recomputes { stretched } else { 0.0 });
        worst
    }

    /// The bytes of a number that a product gives, and of one that passes between blocks.
    fn number_sizes(&self) -> (f64, f64) {
        let stored = self
            .declarations
            .iter()
            .filter(|declared| declared.dtype.is_float())
            .map(|declared| declared.model_dtype().size())
            .min();
        (self.autocast.map_or(4, DType::size) as f64, stored.unwrap_or(4) as f64)
    }

    /// The bytes of a stage's weights, gradients and optimizer state. Adds what it takes to keep them in step.
    fn weights(&self, plan: &Plan, units: &[Unit], passes: f64, sent: &mut Traffic) -> f64 {
        let (mut held, mut slots, mut largest) = (0.0, [0f64; 2], 0f64);
        let last = units.iter().flat_map(|unit| &unit.blocks).copied().max().unwrap_or(0);
        for unit in units {
            let (declared, sharers) = (unit.model(self.declarations), unit.sharers(self.declarations, plan));
            let (own, size) =
                (unit.elements().div_ceil(sharers) as f64, declared.model_dtype().size() as f64);
            let (bytes, span) = (unit.elements() as f64 * size, sharers * plan.tensor);
            held += own * (declared.dtype.size() + declared.working.map_or(0, DType::size)) as f64;
            if unit.is_passing(self.declarations, plan) {
                slots[unit.blocks[0] % 2] = slots[unit.blocks[0] % 2].max(bytes);
                // The last two blocks are still there when the backward pass begins.
                let gathers = if unit.blocks[0] + 2 > last { passes } else { 2.0 * passes };
                sent.add(self, span, gathers * bytes * others(sharers), gathers);
            } else if sharers > 1 {
                held += bytes;
                sent.add(self, span, bytes * others(sharers), 1.0);
            }
            if !declared.trainable || self.workload.optimizer.is_none() {
                continue;
            }
            held += own * (size + 4.0 * self.workload.optimizer_state as f64);
            let (sums, waits) = if plan.shard > Shard::Optimizer {
                (passes, false)
            } else {
                (1.0, passes > 1.0 && sharers > 1)
            };
            held += if waits || unit.blocks.len() > 1 { bytes } else { 0.0 };
            largest = largest.max(bytes);
            if sharers > 1 {
                sent.add(self, span, sums * bytes * others(sharers), sums);
            }
            for (ranks, span) in
                [(plan.data / sharers, plan.data * plan.tensor), (unit.stages.len(), plan.ranks())]
            {
                if ranks > 1 {
                    sent.add(self, span, 2.0 * own * size * others(ranks), 1.0);
                }
            }
        }
        // One block's fresh gradients, and the buffer that they are scattered from.
        held + slots.iter().sum::<f64>() + largest * if plan.sharers > 1 { 2.0 } else { 1.0 }
    }
}

/// The share of a tensor that one of `ranks` sends to gather or to scatter it.
fn others(ranks: usize) -> f64 {
    (ranks - 1) as f64 / ranks as f64
}

#[derive(Default)]
struct Traffic {
    bytes: f64,
    seconds: f64,
}

impl Traffic {
    /// Among ranks that lie within a stretch of `span`.
    fn add(&mut self, problem: &Problem<'_>, span: usize, bytes: f64, operations: f64) {
        let Hardware { ranks_per_machine, bandwidth, latency, .. } = problem.hardware;
        let link = usize::from(
            !ranks_per_machine.is_multiple_of(span) && problem.hardware.ranks > ranks_per_machine,
        );
        (self.bytes, self.seconds) =
            (self.bytes + bytes, self.seconds + bytes / bandwidth[link] + operations * latency[link]);
    }
}
