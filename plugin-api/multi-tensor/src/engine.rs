//! The passes over memory.

use std::sync::{Mutex, PoisonError};

use sconce_plugin::{Accelerator, Error, Handle, Result, Tensor, options};

use crate::Simd;
use crate::plan::{self, Chunk};
use crate::simd::Detected;

/// An update of one element that keeps `STATES` numbers of state for it.
pub trait Rule<const STATES: usize>: Copy + Send {
    /// Mark it `#[inline(always)]`, and keep it free of branches, so that it vectorises.
    fn apply(&self, weight: &mut f32, gradient: f32, state: &mut [f32; STATES]);
}

/// One parameter's part in an update.
pub struct Job<'a, R, const STATES: usize> {
    /// The maths, with this parameter's constants.
    pub rule: R,
    /// The parameter, with any strides.
    pub weight: &'a Tensor,
    /// Its gradient, with any strides.
    pub gradient: &'a Tensor,
    /// Contiguous state of the parameter's shape.
    pub state: [&'a Tensor; STATES],
}

type ParallelFor = dyn Fn(usize, &(dyn Fn(usize) + Sync)) -> Result<()> + Send + Sync;

/// Runs passes on one set of vector instructions and one thread pool.
pub struct Engine {
    simd: Detected,
    threads: Box<dyn Fn() -> Result<usize> + Send + Sync>,
    parallel_for: Box<ParallelFor>,
}

impl Engine {
    /// An engine on the accelerator's threads. Fails, at the option `simd`, if the CPU lacks `simd`.
    pub fn new(simd: Simd, accelerator: Handle<dyn Accelerator>) -> Result<Self> {
        let pool = accelerator.clone();
        Self::on_pool(simd, move || accelerator.threads(), move |count, task| pool.parallel_for(count, task))
    }

    /// An engine on any pool, for an accelerator's own use.
    pub fn on_pool(
        simd: Simd,
        threads: impl Fn() -> Result<usize> + Send + Sync + 'static,
        parallel_for: impl Fn(usize, &(dyn Fn(usize) + Sync)) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let simd = simd.detect().ok_or_else(|| {
            let names: Vec<_> = Simd::available().into_iter().map(Simd::name).collect();
            Error::option("simd", format!("this CPU has no {}", simd.name()))
                .with_help(format!("it has {}", options::list(&names)))
        })?;
        Ok(Self { simd, threads: Box::new(threads), parallel_for: Box::new(parallel_for) })
    }

    /// The instructions in use.
    pub fn simd(&self) -> Simd {
        self.simd.set()
    }

    /// Applies each job's rule to each of its elements, reading and writing every one once.
    pub fn update<R: Rule<STATES>, const STATES: usize>(&self, jobs: &[Job<'_, R, STATES>]) -> Result<()> {
        let weights = Packed::new(jobs.iter().map(|job| job.weight))?;
        let gradients = Packed::new(jobs.iter().map(|job| job.gradient))?;
        {
            let mut weights = collect(weights.tensors().map(Tensor::write::<f32>))?;
            let gradients = collect(gradients.tensors().map(Tensor::read::<f32>))?;
            let mut states = collect(jobs.iter().flat_map(|job| job.state).map(Tensor::write::<f32>))?;
            let lengths: Vec<_> = weights.iter().map(|weight| weight.len()).collect();
            if gradients.iter().zip(&lengths).any(|(gradient, len)| gradient.len() != *len)
                || states.iter().enumerate().any(|(index, state)| state.len() != lengths[index / STATES])
            {
                return Err(Error::failure("a gradient or a state differs in size from its parameter"));
            }

            let mut weights: Vec<_> = weights.iter_mut().map(|weight| &mut **weight).collect();
            let mut states: Vec<_> = states.iter_mut().map(|state| &mut **state).collect();
            let piece = |chunk: &Chunk| {
                let (tensor, len) = (chunk.tensor, chunk.elements.len());
                let state: [_; STATES] = std::array::from_fn(|k| take(&mut states[tensor * STATES + k], len));
                (
                    jobs[tensor].rule,
                    take(&mut weights[tensor], len),
                    &gradients[tensor][chunk.elements.clone()],
                    state,
                )
            };
            self.run(
                lengths,
                piece,
                #[inline(always)]
                |(rule, weights, gradients, state)| apply(rule, weights, gradients, state),
            )?;
        }
        weights.write_back()
    }

    /// Replaces each element with `map` of it.
    pub fn map(&self, tensors: &[Tensor], map: impl Fn(f32) -> f32 + Sync) -> Result<()> {
        let packed = Packed::new(tensors)?;
        {
            let mut values = collect(packed.tensors().map(Tensor::write::<f32>))?;
            let mut values: Vec<_> = values.iter_mut().map(|values| &mut **values).collect();
            self.run(
                values.iter().map(|values| values.len()).collect(),
                |chunk| take(&mut values[chunk.tensor], chunk.elements.len()),
                #[inline(always)]
                |values| values.iter_mut().for_each(|value| *value = map(*value)),
            )?;
        }
        packed.write_back()
    }

    /// The sum of the squares of all elements.
    pub fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        let packed = Packed::new(tensors)?;
        let values = collect(packed.tensors().map(Tensor::read::<f32>))?;
        let lengths: Vec<_> = values.iter().map(|values| values.len()).collect();
        let mut sums = vec![0.0; lengths.iter().map(|len| len.div_ceil(plan::CHUNK)).sum()];
        let mut unused = sums.as_mut_slice();
        self.run(
            lengths,
            |chunk| (&values[chunk.tensor][chunk.elements.clone()], take(&mut unused, 1)),
            #[inline(always)]
            |(values, sum)| sum[0] = sum_of_squares(values),
        )?;
        Ok(sums.iter().sum())
    }

    /// Cuts a `piece` for each chunk, in order, and does the `work` on each, in parallel.
    fn run<P: Send>(
        &self,
        lengths: Vec<usize>,
        mut piece: impl FnMut(&Chunk) -> P,
        work: impl Fn(P) + Sync,
    ) -> Result<()> {
        let chunks = plan::chunks(lengths);
        let shares = plan::shares(&chunks, (self.threads)()?).into_iter();
        let shares: Vec<Mutex<Vec<P>>> =
            shares.map(|share| Mutex::new(chunks[share].iter().map(&mut piece).collect())).collect();
        let simd = self.simd;
        let task = |index: usize| {
            for piece in shares[index].lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
                simd.run(
                    #[inline(always)]
                    || work(piece),
                );
            }
        };
        if shares.len() > 1 {
            return (self.parallel_for)(shares.len(), &task);
        }
        (0..shares.len()).for_each(task);
        Ok(())
    }
}

/// Works on copies of fixed size, which the compiler keeps in registers and knows not to overlap.
#[inline(always)]
fn apply<R: Rule<STATES>, const STATES: usize>(
    rule: R,
    weights: &mut [f32],
    gradients: &[f32],
    mut state: [&mut [f32]; STATES],
) {
    #[inline(always)]
    fn block<const LANES: usize, R: Rule<STATES>, const STATES: usize>(
        rule: &R,
        at: usize,
        weights: &mut [f32],
        gradients: &[f32],
        state: &mut [&mut [f32]; STATES],
    ) {
        let (mut w, mut g, mut s) = ([0.0; LANES], [0.0; LANES], [[0.0; LANES]; STATES]);
        w.copy_from_slice(&weights[at..at + LANES]);
        g.copy_from_slice(&gradients[at..at + LANES]);
        for k in 0..STATES {
            s[k].copy_from_slice(&state[k][at..at + LANES]);
        }
        for lane in 0..LANES {
            let mut element = [0.0; STATES];
            for k in 0..STATES {
                element[k] = s[k][lane];
            }
            rule.apply(&mut w[lane], g[lane], &mut element);
            for k in 0..STATES {
                s[k][lane] = element[k];
            }
        }
        weights[at..at + LANES].copy_from_slice(&w);
        for k in 0..STATES {
            state[k][at..at + LANES].copy_from_slice(&s[k]);
        }
    }

    let whole = weights.len() / 16;
    for index in 0..whole {
        block::<16, R, STATES>(&rule, index * 16, weights, gradients, &mut state);
    }
    for at in whole * 16..weights.len() {
        block::<1, R, STATES>(&rule, at, weights, gradients, &mut state);
    }
}

#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f64 {
    // Squares are taken in double precision, where those of large finite values do not overflow.
    let mut lanes = [0.0; 32];
    let (blocks, rest) = values.as_chunks::<32>();
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane += f64::from(value) * f64::from(value);
        }
    }
    lanes.iter().sum::<f64>() + rest.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
}

fn take<'a, T>(slice: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    let (front, back) = std::mem::take(slice).split_at_mut(len);
    *slice = back;
    front
}

fn collect<T>(results: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    results.collect()
}

/// Tensors, each with a contiguous copy if it is not contiguous itself.
struct Packed<'a>(Vec<(&'a Tensor, Option<Tensor>)>);

impl<'a> Packed<'a> {
    fn new(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Self> {
        let pack = |tensor: &'a Tensor| {
            let copy = || Tensor::from_vec(tensor.to_vec::<f32>()?, &tensor.shape());
            Ok((tensor, (!tensor.is_contiguous()).then(copy).transpose()?))
        };
        collect(tensors.into_iter().map(pack)).map(Self)
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.0.iter().map(|(tensor, copy)| copy.as_ref().unwrap_or(tensor))
    }

    fn write_back(&self) -> Result<()> {
        let copies = self.0.iter().filter_map(|(tensor, copy)| Some((tensor, copy.as_ref()?)));
        copies.into_iter().try_for_each(|(tensor, copy)| tensor.assign(&copy.read::<f32>()?))
    }
}
