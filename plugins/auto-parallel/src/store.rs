//! A rank's parameters and gradients: their memory, and how they are gathered and summed.
//!
//! Under `shard = "parameters"`, a stage's blocks take turns in two buffers: one is in use while the next block's
//! shards arrive in the other. The model's tensors are views of those that never move.

use std::collections::HashMap;
use std::ops::Range;

use sconce_distributed::ProcessMesh;
use sconce_plugin::{
    Accelerator, Collectives, Cut, DType, Declaration, Error, Handle, Model, Operation, Parameter, Part,
    Reduce, Result, Sharding, Tensor as Raw, Work, share,
};
use sconce_torch::tch::Tensor;
use sconce_torch::{IntoHandle, ToTorch};

use crate::options::Shard;
use crate::plan::{Plan, Unit, units};

fn raw(tensor: &Tensor) -> Raw {
    tensor.shallow_clone().into_handle()
}

fn stretch(flat: &Tensor, range: &Range<usize>, shape: &[usize]) -> Tensor {
    let shape: Vec<_> = shape.iter().map(|side| *side as i64).collect();
    flat.narrow(0, range.start as i64, range.len() as i64).view(&shape[..]).detach()
}

struct Held {
    unit: Unit,
    /// Where each member lies in the whole buffer.
    places: Vec<Range<usize>>,
    /// The ranks that it is sharded over, and those that have the same shard for other data and other stages.
    sharers: Option<Collectives>,
    copies: Vec<Collectives>,
    is_buffer: bool,
    is_passing: bool,
    /// This rank's shard, in the model's type, and the whole that the model sees.
    shard: Tensor,
    whole: Tensor,
    /// Whether `whole` is, or soon will be, up to date.
    is_present: bool,
    arriving: Option<Work>,
    /// This rank's shard of the gradient, unless it is not trained, and whether this step has added to it.
    sum: Option<Tensor>,
    has_sum: bool,
}

impl Held {
    fn counts(&self) -> Vec<usize> {
        let ranks = self.sharers.as_ref().map_or(1, Collectives::size);
        (0..ranks).map(|rank| share(self.unit.elements(), rank, ranks).len()).collect()
    }
}

/// A reduce-scatter on its way: its unit, and its output unless that is the unit's own sum.
struct Scatter(usize, Option<Tensor>, Work);

pub struct Store {
    held: Vec<Held>,
    /// Whether a gradient is scattered after every micro-batch, or only after the last.
    scatters_early: bool,
    pub parameters: Vec<Parameter>,
    /// For each parameter, this rank's part of its gradient, and whether that counts towards the norm.
    gradients: Vec<(Raw, bool)>,
    /// What backward passes have given that is not yet in a sum.
    fresh: Vec<Option<Tensor>>,
    is_used: Vec<i64>,
    packed: HashMap<u8, Tensor>,
    scatter: Option<Scatter>,
    summing: Vec<Work>,
}

pub struct Setting<'a> {
    pub declarations: &'a [Declaration],
    pub cuts: &'a [Option<Cut>],
    pub plan: &'a Plan,
    pub mesh: &'a ProcessMesh,
    pub accelerator: &'a Handle<dyn Accelerator>,
    pub seed: u64,
    pub trains: bool,
}

/// A parameter of which this rank holds nothing.
pub fn absent(declared: &Declaration, accelerator: &Handle<dyn Accelerator>) -> Result<Parameter> {
    let mut part = Part::new(&declared.shape, None);
    part.elements = 0..0;
    Parameter::new(&declared.name, accelerator.zeros(&[0], declared.dtype)?, declared.trainable)
        .with_part(&part)
}

impl Store {
    /// Allocates and initialises only what this rank holds, and binds the model.
    pub fn new(model: &Handle<dyn Model>, setting: &Setting<'_>) -> Result<Self> {
        let &Setting { declarations, cuts, plan, mesh, accelerator, .. } = setting;
        let [stage, replica, sharer, slice] = mesh.coordinates()[..] else {
            return Err(Error::failure("the mesh is not of four dimensions"));
        };
        let zeros = |len: usize, dtype: DType| accelerator.zeros(&[len], dtype)?.to_torch();
        let units = units(declarations, cuts, &plan.stages, slice, plan.tensor).swap_remove(stage);
        // Units of one block and one type lie side by side in that block's turn.
        let turn = |unit: &Unit| (unit.blocks[0], unit.model(declarations).model_dtype() as u8);
        let mut lengths = HashMap::<_, usize>::new();
        units
            .iter()
            .filter(|unit| unit.is_passing(declarations, plan))
            .for_each(|unit| *lengths.entry(turn(unit)).or_default() += unit.elements());
        let (mut slots, mut filled, mut packed) =
            (HashMap::new(), HashMap::<_, usize>::new(), HashMap::<_, Tensor>::new());

        let mut parameters =
            declarations.iter().map(|declared| absent(declared, accelerator)).collect::<Result<Vec<_>>>()?;
        let mut gradients = declarations
            .iter()
            .map(|declared| Ok((accelerator.zeros(&[0], declared.dtype)?, false)))
            .collect::<Result<Vec<_>>>()?;
        let mut bound = declarations
            .iter()
            .map(|declared| {
                Ok(Parameter::new(&declared.name, accelerator.zeros(&[0], declared.model_dtype())?, false))
            })
            .collect::<Result<Vec<_>>>()?;
        let mut held = Vec::new();
        for unit in units {
            let (declared, len, is_passing) =
                (unit.model(declarations), unit.elements(), unit.is_passing(declarations, plan));
            let (dtype, is_sharded) = (declared.model_dtype(), unit.sharers(declarations, plan) > 1);
            let own = if is_sharded { share(len, sharer, plan.sharers) } else { 0..len };
            let (value, working) = (
                zeros(own.len(), declared.dtype)?,
                declared.working.map(|dtype| zeros(own.len(), dtype)).transpose()?,
            );
            let shard = working.as_ref().unwrap_or(&value).shallow_clone();
            let whole = if is_passing {
                let key = (unit.blocks[0] % 2, dtype as u8);
                let longest = lengths
                    .iter()
                    .filter(|((block, dtype), _)| (block % 2, *dtype) == key)
                    .map(|(_, len)| *len)
                    .max();
                if let std::collections::hash_map::Entry::Vacant(slot) = slots.entry(key) {
                    slot.insert(zeros(longest.unwrap_or(len), dtype)?);
                }
                let end = filled.entry(turn(&unit)).or_default();
                *end += len;
                stretch(&slots[&key], &(*end - len..*end), &[len])
            } else if is_sharded {
                zeros(len, dtype)?
            } else {
                shard.shallow_clone()
            };
            let sum = (declared.trainable && setting.trains).then(|| zeros(own.len(), dtype)).transpose()?;
            if sum.is_some()
                && is_sharded
                && packed.get(&(dtype as u8)).is_none_or(|buffer| buffer.numel() < len)
            {
                packed.insert(
                    dtype as u8,
                    Tensor::f_empty([len as i64], (shard.kind(), shard.device()))
                        .map_err(sconce_torch::torch_error)?,
                );
            }

            let mut places = Vec::<Range<usize>>::new();
            for (index, slice_part) in &unit.members {
                let (declared, cut, start) =
                    (&declarations[*index], &cuts[*index], places.last().map_or(0, |place| place.end));
                let (place, mut part) = (start..start + slice_part.elements.len(), slice_part.clone());
                let [from, to] = [own.start, own.end].map(|end| end.clamp(place.start, place.end));
                part.elements = from - start..to - start;
                part.is_copy = replica > 0
                    || (sharer > 0 && !is_sharded)
                    || (slice > 0 && cut.is_none())
                    || stage != unit.stages[0];
                let shape = if is_sharded { vec![to - from] } else { part.slice_shape() };
                let within = if from == to { 0..0 } else { from - own.start..to - own.start };
                let view = |flat: &Tensor| stretch(flat, &within, &shape).into_handle();
                fill(model, setting, *index, &part, &view(&value))?;
                let parameter = Parameter::new(&declared.name, view(&value), declared.trainable)
                    .with_working(working.as_ref().map(view));
                let is_everywhere = !is_sharded && cut.is_none() && plan.stages.len() == 1;
                parameters[*index] = if is_everywhere || declared.elements() == 0 {
                    parameter
                } else {
                    parameter.with_part(&part)?
                };
                sum.iter().for_each(|sum| gradients[*index] = (view(sum), !part.is_copy));

                let sizes = |cut: &Cut| {
                    (0..plan.tensor)
                        .map(|rank| {
                            cut.stretches(&declared.shape, rank, plan.tensor).iter().map(Range::len).sum()
                        })
                        .collect()
                };
                let sharding = cut
                    .as_ref()
                    .zip(mesh.group("tensor")?)
                    .map(|(cut, group)| Sharding::new(group.clone(), cut.dim, sizes(cut)));
                bound[*index] = Parameter::new(
                    &declared.name,
                    stretch(&whole, &place, &part.slice_shape()).into_handle(),
                    declared.trainable,
                )
                .with_sharding(sharding);
                places.push(place);
            }

            let (is_buffer, line) =
                (!declared.trainable && !declared.frozen, |name| Ok::<_, Error>(mesh.group(name)?.cloned()));
            let tied = line("pipeline")?
                .filter(|_| unit.stages.len() > 1)
                .map(|stages| stages.subgroup(&unit.stages))
                .transpose()?
                .flatten();
            let copies: Vec<_> = [line("shard")?.filter(|_| !is_sharded), line("replicate")?, tied]
                .into_iter()
                .flatten()
                .collect();
            // Drawn weights are the same everywhere already, but a model's own may not be.
            if unit.members.iter().any(|(index, _)| declarations[*index].draw(0, 0..0).is_none()) {
                copies
                    .iter()
                    .try_for_each(|group| group.run(Operation::Broadcast { tensor: raw(&value), root: 0 }))?;
            }
            working.into_iter().for_each(|mut working| working.copy_(&value));
            let sharers = line("shard")?.filter(|_| is_sharded);
            held.push(Held {
                unit,
                places,
                sharers,
                copies,
                is_buffer,
                is_passing,
                shard,
                whole,
                is_present: false,
                arriving: None,
                sum,
                has_sum: false,
            });
        }
        model.bind(&bound)?;
        let (fresh, is_used) = (declarations.iter().map(|_| None).collect(), vec![0; declarations.len()]);
        Ok(Self {
            held,
            scatters_early: plan.shard > Shard::Optimizer,
            parameters,
            gradients,
            fresh,
            is_used,
            packed,
            scatter: None,
            summing: Vec::new(),
        })
    }

    /// Forgets what was gathered.
    pub fn invalidate(&mut self) -> Result<()> {
        self.held.iter_mut().try_for_each(|held| {
            held.is_present = false;
            held.arriving.take().map_or(Ok(()), Work::wait)
        })
    }

    /// Returns once a block's parameters are whole. Those of the `next` are then on their way.
    pub fn bring(&mut self, block: usize, next: Option<usize>) -> Result<()> {
        for block in [block].into_iter().chain(next) {
            for held in &mut self.held {
                if !held.unit.blocks.contains(&block) {
                    held.is_present &= !(held.is_passing && held.unit.blocks[0] % 2 == block % 2);
                } else if let Some(group) = held.sharers.as_ref().filter(|_| !held.is_present) {
                    // One that is still arriving from before is ahead of this in the same queue.
                    held.arriving.take().map_or(Ok(()), Work::wait)?;
                    let gather = Operation::AllGather {
                        input: raw(&held.shard),
                        output: raw(&held.whole),
                        counts: held.counts(),
                    };
                    (held.arriving, held.is_present) = (Some(group.start(gather)?), true);
                }
            }
        }
        let needed = self.held.iter_mut().filter(|held| held.unit.blocks.contains(&block));
        needed.filter_map(|held| held.arriving.take()).try_for_each(Work::wait)
    }

    /// Takes what a block's backward pass gave.
    pub fn take(&mut self, gradients: Vec<Option<Raw>>) -> Result<()> {
        if gradients.len() != self.fresh.len() {
            return Err(Error::failure(format!(
                "the model gave {} gradients for {} parameters",
                gradients.len(),
                self.fresh.len()
            )));
        }
        for (index, gradient) in gradients.into_iter().enumerate() {
            let Some(gradient) = gradient.as_ref().map(ToTorch::to_torch).transpose()? else { continue };
            match &mut self.fresh[index] {
                Some(earlier) => *earlier += gradient,
                empty => *empty = Some(gradient),
            }
            self.is_used[index] = 1;
        }
        Ok(())
    }

    /// Starts summing the gradients that no earlier block of this stage will add to.
    pub fn reduce(&mut self, block: usize, is_last_pass: bool) -> Result<()> {
        for index in 0..self.held.len() {
            let held = &self.held[index];
            if held.sum.is_none()
                || held.unit.blocks[0] != block
                || !(is_last_pass || self.scatters_early || held.sharers.is_none())
            {
                continue;
            }
            if held.sharers.is_some() {
                self.end_scatter()?;
            }
            let held = &mut self.held[index];
            let Some(sum) = &held.sum else { continue };
            let is_sharded = held.sharers.is_some();
            let kind = raw(sum).dtype()? as u8;
            let (flat, adds) = if is_sharded {
                (stretch(&self.packed[&kind], &(0..held.unit.elements()), &[held.unit.elements()]), false)
            } else {
                (sum.shallow_clone(), held.has_sum)
            };
            for ((member, part), place) in held.unit.members.iter().zip(&held.places) {
                let mut place = stretch(&flat, place, &part.slice_shape());
                match self.fresh[*member].take() {
                    Some(gradient) if adds => place += gradient,
                    Some(gradient) => place.copy_(&gradient),
                    None if adds => {}
                    None => _ = place.zero_(),
                }
            }
            if let Some(group) = &held.sharers {
                let apart = held.has_sum.then(|| sum.empty_like());
                let scatter = Operation::ReduceScatter {
                    input: raw(&flat),
                    output: raw(apart.as_ref().unwrap_or(sum)),
                    counts: held.counts(),
                    reduce: Reduce::Sum,
                };
                self.scatter = Some(Scatter(index, apart, group.start(scatter)?));
            } else if let (true, Some(group)) =
                (is_last_pass && held.unit.stages.len() == 1, held.copies.first())
            {
                self.summing
                    .push(group.start(Operation::AllReduce { tensor: raw(sum), reduce: Reduce::Sum })?);
            }
            held.has_sum = true;
        }
        Ok(())
    }

    fn end_scatter(&mut self) -> Result<()> {
        let Some(Scatter(index, apart, work)) = self.scatter.take() else { return Ok(()) };
        work.wait().map(|()| self.held[index].sum.iter_mut().zip(apart).for_each(|(sum, part)| *sum += part))
    }

    /// This rank's part of each final gradient; none where no rank's loss used the parameter.
    pub fn finish_step(&mut self, world: Option<&Collectives>) -> Result<Vec<Option<Raw>>> {
        self.end_scatter()?;
        self.summing.drain(..).try_for_each(Work::wait)?;
        for held in &mut self.held {
            let is_begun = held.sharers.is_none() && held.unit.stages.len() == 1;
            if let Some(sum) = &held.sum {
                let rest = held.copies.iter().skip(usize::from(is_begun));
                rest.into_iter().try_for_each(|group| {
                    group.run(Operation::AllReduce { tensor: raw(sum), reduce: Reduce::Sum })
                })?;
            } else if held.is_buffer {
                held.copies.iter().try_for_each(|group| {
                    group.run(Operation::Broadcast { tensor: raw(&held.shard), root: 0 })
                })?;
            }
            held.has_sum = false;
        }
        let is_used = Raw::from_vec(
            std::mem::replace(&mut self.is_used, vec![0; self.fresh.len()]),
            &[self.fresh.len()],
        )?;
        world.iter().try_for_each(|world| {
            world.run(Operation::AllReduce { tensor: is_used.clone(), reduce: Reduce::Max })
        })?;
        let flags = is_used.to_vec::<i64>()?;
        Ok(self
            .gradients
            .iter()
            .zip(flags)
            .map(|((gradient, _), is_used)| (is_used > 0).then(|| gradient.clone()))
            .collect())
    }

    /// Whether this rank answers for its part of a parameter's gradient.
    pub fn counts(&self, parameter: usize) -> bool {
        self.gradients[parameter].1
    }
}

/// Gives `value` the first values of a part of a parameter, and makes no more of it than that.
fn fill(
    model: &Handle<dyn Model>,
    setting: &Setting<'_>,
    index: usize,
    part: &Part,
    value: &Raw,
) -> Result<()> {
    let declared = &setting.declarations[index];
    let drawn = part
        .runs()
        .into_iter()
        .chain(std::iter::once(0..0))
        .map(|run| declared.draw(setting.seed, run))
        .collect::<Option<Vec<_>>>();
    let first = match drawn {
        Some(runs) => Raw::from_vec(runs.concat(), &value.shape())?,
        None => {
            let whole = setting.accelerator.to_host(&model.initial_value(index)?)?;
            let mut bytes = vec![0u8; part.elements.len() * whole.dtype()?.size()];
            part.copy_from(&mut bytes, &Part::new(&whole.shape(), None), &whole)?;
            Raw::from_memory(bytes, whole.dtype()?, &value.shape())?
        }
    };
    setting.accelerator.copy(&first, value)
}
