//! The engine's passes on a device: one launch of `passes.cu` for all tensors, over tables of jobs and chunks.

use sconce_plugin::{Accelerator, Error, Handle, Kernel, Result, Tensor};

use crate::floats::Float;
use crate::{Job, Rule, plan};

const THREADS: u32 = 256;
const MOST_STATES: usize = 3;
const MOST_CONSTANTS: usize = 16;
/// The 64-bit words of a `Job` in `passes.cu`.
const WORDS: usize = 16;

/// What the passes need of an [`Accelerator`], which may be the one that asks for them.
#[allow(missing_docs)]
pub trait Launcher {
    fn upload(&self, tensor: &Tensor) -> Result<Tensor>;
    fn download(&self, tensor: &Tensor) -> Result<Tensor>;
    fn run(&self, kernel: &Kernel<'_>, arguments: &[Tensor]) -> Result<()>;
}

impl Launcher for Handle<dyn Accelerator> {
    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        self.to_device(tensor)
    }

    fn download(&self, tensor: &Tensor) -> Result<Tensor> {
        self.to_host(tensor)
    }

    fn run(&self, kernel: &Kernel<'_>, arguments: &[Tensor]) -> Result<()> {
        self.launch(kernel, arguments)
    }
}

/// The weight, the gradient and the working copy, then the state, then the rule's constants.
fn record(typed: [Option<&Tensor>; 3], state: &[&Tensor], constants: &[(&str, f32)]) -> Result<[u64; WORDS]> {
    if state.len() > MOST_STATES || constants.len() > MOST_CONSTANTS {
        return Err(Error::failure(format!(
            "a rule for a device has at most {MOST_STATES} states and {MOST_CONSTANTS} constants"
        )));
    }
    let mut words = [0u64; WORDS];
    for (word, tensor) in words.iter_mut().zip(typed.into_iter().chain(state.iter().copied().map(Some))) {
        match tensor {
            Some(tensor) if !tensor.is_contiguous() => {
                return Err(Error::failure(format!("{tensor:?} is not contiguous")));
            }
            tensor => *word = tensor.map_or(0, Tensor::address) as u64,
        }
    }
    let (types, values) = bytemuck::cast_slice_mut::<_, u32>(&mut words[6..]).split_at_mut(4);
    for (code, tensor) in types.iter_mut().zip(typed) {
        *code = tensor.map(Float::of).transpose()?.map_or(0, |float| float as u32);
    }
    values.iter_mut().zip(constants).for_each(|(bits, (_, value))| *bits = value.to_bits());
    Ok(words)
}

/// Waits for the device only if the pass `measures`.
fn launch(
    launcher: &dyn Launcher,
    rule: &str,
    states: usize,
    measures: bool,
    jobs: Vec<([u64; WORDS], usize)>,
) -> Result<Vec<[f64; 2]>> {
    let (chunks, mut totals) = (plan::chunks(jobs.iter().map(|(_, len)| *len)), vec![[0.0; 2]; jobs.len()]);
    if chunks.is_empty() {
        return Ok(totals);
    }
    let source = format!(
        "#define STATES {states}\n#define MEASURES {}\n\
         __device__ inline void apply(const float *constants, float &weight, const float gradient, float *state, float *measured) {{\n{rule}\n}}\n{}",
        u8::from(measures),
        include_str!("passes.cu")
    );
    let table = |words: Vec<i64>| {
        let len = words.len();
        launcher.upload(&Tensor::from_vec(words, &[len])?)
    };
    let records = table(jobs.iter().flat_map(|(words, _)| words.map(|word| word as i64)).collect())?;
    let places = table(
        chunks
            .iter()
            .flat_map(|chunk| {
                [chunk.tensor, chunk.elements.start, chunk.elements.len()].map(|number| number as i64)
            })
            .collect(),
    )?;
    let sums = if measures {
        launcher.upload(&Tensor::from_vec(vec![0f64; 2 * chunks.len()], &[2 * chunks.len()])?)?
    } else {
        places.clone()
    };
    launcher.run(
        &Kernel::new(&source, "pass", u32::try_from(chunks.len())?, THREADS),
        &[records, places, sums.clone()],
    )?;
    if measures {
        for (chunk, sums) in chunks.iter().zip(launcher.download(&sums)?.read::<f64>()?.chunks(2)) {
            totals[chunk.tensor] = [0, 1].map(|k| totals[chunk.tensor][k] + sums[k]);
        }
    }
    Ok(totals)
}

pub(crate) fn update<R: Rule<STATES>, const STATES: usize>(
    launcher: &dyn Launcher,
    jobs: &[Job<'_, R, STATES>],
) -> Result<Vec<[f64; 2]>> {
    if R::SOURCE.is_empty() {
        return Err(Error::input("the optimizer has no kernel for this accelerator"));
    }
    let names = jobs.first().map(|job| job.rule.constants()).unwrap_or_default();
    let declare = |(index, (name, _)): (usize, &(&str, f32))| {
        format!("[[maybe_unused]] const float {name} = constants[{index}];\n")
    };
    let rule = names.iter().enumerate().map(declare).collect::<String>() + R::SOURCE;
    let one = |job: &Job<'_, R, STATES>| {
        Ok((
            record([Some(job.weight), Some(job.gradient), job.working], &job.state, &job.rule.constants())?,
            job.weight.elements(),
        ))
    };
    launch(launcher, &rule, STATES, R::MEASURES, jobs.iter().map(one).collect::<Result<_>>()?)
}

/// The sum of the squares of each of some contiguous tensors on a device, in one launch.
pub fn sums_of_squares(launcher: &dyn Launcher, tensors: &[Tensor]) -> Result<Vec<f64>> {
    let jobs =
        tensors.iter().map(|tensor| Ok((record([None, Some(tensor), None], &[], &[])?, tensor.elements())));
    Ok(launch(launcher, "", 0, true, jobs.collect::<Result<_>>()?)?.into_iter().map(|[sum, _]| sum).collect())
}
