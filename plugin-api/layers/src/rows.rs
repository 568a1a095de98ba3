//! Hands tensors to the CPU kernels as `float32`, and fills new ones on libtorch's threads.

use std::sync::{Mutex, PoisonError};

use sconce_plugin::{Result, Tensor as Handle};
use sconce_torch::tch::{self, Device, Kind, Tensor};
use sconce_torch::{IntoHandle, cpu, torch_error};

/// The operations below which a thread costs more than it saves.
const GRAIN: usize = 1 << 16;

pub fn suits_kernels(x: &Tensor) -> bool {
    x.device() == Device::Cpu
        && matches!(x.kind(), Kind::Float | Kind::Half | Kind::BFloat16)
        && x.numel() > 0
}

/// The values as contiguous `float32`: the tensor's own memory, if it is that already.
pub fn floats(x: &Tensor) -> Handle {
    x.detach().to_kind(Kind::Float).contiguous().into_handle()
}

/// `fill` must write every element.
pub fn fill_new(shape: &[i64], fill: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<Tensor> {
    let output = Tensor::f_empty(shape, (Kind::Float, Device::Cpu)).map_err(torch_error)?;
    fill(&mut output.shallow_clone().into_handle().write()?).map(|()| output)
}

/// `fill` gets the number of a row of `width`, and must write every element of the stretch that starts there.
///
/// `cost` is the work for one element. Stretches are dealt to the threads in turn, which evens out a skew.
pub fn for_each_stretch(
    shape: &[i64],
    width: usize,
    cost: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<Tensor> {
    let width = width.max(1);
    let rows = (GRAIN / (width * cost.max(1))).max(1);
    // Stretches of one length, and an even number of them, keep two threads equally busy on a small tensor.
    let all = (shape.iter().product::<i64>() as usize).div_ceil(width);
    let rows = if all > rows { all.div_ceil(all.div_ceil(rows).next_multiple_of(2)) } else { rows };
    fill_new(shape, |values| {
        let stretches: Vec<_> = values.chunks_mut(rows * width).map(Mutex::new).collect();
        let threads = stretches.len().min(tch::get_num_threads() as usize);
        cpu::parallel_for(threads, &|thread| {
            for (index, stretch) in stretches.iter().enumerate().skip(thread).step_by(threads) {
                fill(index * rows, &mut stretch.lock().unwrap_or_else(PoisonError::into_inner));
            }
        })
    })
}
