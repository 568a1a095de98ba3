//! What the host needs of the device.

use sconce_plugin::options::NoOptions;
use sconce_plugin::{Accelerator, Component, Context, DType, Device, Error, Result, Tensor};

use crate::memory;

pub struct Abacus;

impl Component for Abacus {
    type Options = NoOptions;
    const EXAMPLE: &str = crate::EXAMPLE;

    fn new(_: NoOptions, _: &Context) -> Result<Self> {
        Ok(Self)
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    if memory::holds(tensor) { memory::read(tensor) } else { tensor.to_f64() }
}

/// Overwrites a tensor on the CPU.
fn write_out(values: Vec<f64>, to: &Tensor) -> Result<()> {
    match to.dtype()? {
        DType::F32 => to.assign(&Vec::from_iter(values.into_iter().map(|value| value as f32))),
        DType::I64 => to.assign(&Vec::from_iter(values.into_iter().map(|value| value as i64))),
        _ => to.assign(&values),
    }
}

impl Accelerator for Abacus {
    fn device_count(&self) -> usize {
        1
    }

    fn activate(&mut self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn device(&self) -> Device {
        Device::own(0)
    }

    /// It draws no random numbers.
    fn seed(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        memory::allocate(vec![0.0; shape.iter().product()], dtype, shape)
    }

    fn to_device(&self, tensor: &Tensor) -> Result<Tensor> {
        if memory::holds(tensor) {
            return Ok(tensor.clone());
        }
        memory::allocate(tensor.to_f64()?, tensor.dtype()?, &tensor.shape())
    }

    fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        if !memory::holds(tensor) && tensor.is_contiguous() {
            return Ok(tensor.clone());
        }
        let dtype = tensor.dtype()?;
        let host = Tensor::from_memory(vec![0u8; tensor.elements() * dtype.size()], dtype, &tensor.shape())?;
        write_out(values(tensor)?, &host).map(|()| host)
    }

    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        if from.shape() != to.shape() {
            return Err(Error::failure(format!("cannot copy {from:?} to {to:?}")));
        }
        let values = values(from)?;
        if memory::holds(to) { memory::update(to, |index, _| values[index]) } else { write_out(values, to) }
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        tensors
            .iter()
            .map(|tensor| Ok(memory::read(tensor)?.iter().map(|value| value * value).sum::<f64>()))
            .sum()
    }

    fn scale(&self, tensors: &[Tensor], factor: f64) -> Result<()> {
        tensors.iter().try_for_each(|tensor| memory::update(tensor, |_, value| value * factor))
    }

    fn clamp(&self, tensors: &[Tensor], limit: f64) -> Result<()> {
        tensors.iter().try_for_each(|tensor| memory::update(tensor, |_, value| value.clamp(-limit, limit)))
    }
}
