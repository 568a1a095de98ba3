//! The device's memory, which holds every element as a float64 and has no address.

use std::sync::{Mutex, MutexGuard, PoisonError};

use sconce_plugin::{Context, DType, Error, Result, Tensor};

struct Cells(Mutex<Vec<f64>>);

pub fn allocate(values: Vec<f64>, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    if ![DType::F32, DType::F64, DType::I64].contains(&dtype) {
        return Err(Error::input(format!("the abacus has no {dtype}")));
    }
    Ok(Tensor::opaque(Cells(Mutex::new(values)), 0, dtype, shape))
}

fn cells(tensor: &Tensor) -> Result<MutexGuard<'_, Vec<f64>>> {
    let Cells(cells) =
        tensor.object().ok_or_else(|| Error::failure(format!("{tensor:?} is not on the abacus")))?;
    Ok(cells.lock().unwrap_or_else(PoisonError::into_inner))
}

pub fn holds(tensor: &Tensor) -> bool {
    tensor.object::<Cells>().is_some()
}

pub fn read(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(cells(tensor)?.clone())
}

/// Replaces each element, given its index. It is rounded to its type, so that a checkpoint loses nothing.
pub fn update(tensor: &Tensor, change: impl Fn(usize, f64) -> f64) -> Result<()> {
    let is_narrow = tensor.dtype()? == DType::F32;
    for (index, cell) in cells(tensor)?.iter_mut().enumerate() {
        let value = change(index, *cell);
        *cell = if is_narrow { f64::from(value as f32) } else { value };
    }
    Ok(())
}

/// Fails unless the run's device is this one.
pub fn require_abacus(context: &Context) -> Result<()> {
    if holds(&context.accelerator()?.zeros(&[], DType::F32)?) {
        return Ok(());
    }
    Err(Error::option("name", "this component runs only on the accelerator `abacus`"))
}
