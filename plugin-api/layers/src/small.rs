//! Fused kernels for small `float32` matrices on the CPU.
//!
//! At these sizes an operator's dispatch and its node in the graph cost more than its arithmetic. Each
//! function gives nothing for inputs that it does not suit, and the caller then takes libtorch's operators.

use sconce_plugin::{DType, Device, Result, Tensor as Handle};
use sconce_torch::tch::{self, Tensor};
use sconce_torch::{IntoHandle, ToTorch, autocast, record, torch_error};

/// libtorch's own threshold for using threads, so that no parallel loop is replaced by a serial one.
const MOST_OUTPUTS: i64 = 32_768;
/// Past this, libtorch's vector exponential wins.
const MOST_LOGITS: i64 = 4096;

fn readable(tensor: &Tensor) -> Option<Handle> {
    let handle = tensor.shallow_clone().into_handle();
    (handle.device() == Device::CPU && matches!(handle.dtype(), Ok(DType::F32)) && handle.is_contiguous())
        .then_some(handle)
}

/// `x @ weight.T + bias`, and then ReLU if it is asked for.
pub fn linear(x: &Tensor, weight: &Tensor, bias: &Tensor, has_relu: bool) -> Result<Option<Tensor>> {
    let (Ok((rows, _)), Ok((width, _))) = (x.size2(), weight.size2()) else { return Ok(None) };
    let Some(offsets) = readable(bias)
        .filter(|_| (1..=MOST_OUTPUTS).contains(&(rows * width)) && autocast::current(Device::CPU).is_none())
    else {
        return Ok(None);
    };
    let output = tch::no_grad(|| x.f_mm(&weight.tr())).map_err(torch_error)?;
    let Some(values) = readable(&output.detach()) else { return Ok(None) };
    let (offsets, floor) = (offsets.read::<f32>()?, if has_relu { 0.0 } else { f32::NEG_INFINITY });
    let width = width as usize;
    for row in values.write::<f32>()?.chunks_exact_mut(width) {
        // `max` would hide a NaN.
        let add = |(value, offset): (&mut f32, &f32)| {
            *value = if *value + offset < floor { floor } else { *value + offset }
        };
        row.iter_mut().zip(&*offsets).for_each(add);
    }

    let (saved_x, saved_weight) = (x.shallow_clone(), weight.shallow_clone());
    let backward = move |incoming: &Tensor, [needs_x, needs_weight, needs_bias]: [bool; 3]| {
        let mut gradient = incoming.shallow_clone().into_handle().to_vec::<f32>()?;
        if has_relu {
            let gate = |(slope, value): (&mut f32, &f32)| *slope = if *value <= 0.0 { 0.0 } else { *slope };
            gradient.iter_mut().zip(&*values.read::<f32>()?).for_each(gate);
        }
        let mut sums = vec![0.0; width];
        for row in gradient.chunks_exact(width) {
            sums.iter_mut().zip(row).for_each(|(sum, slope)| *sum += slope);
        }
        let gradient = Handle::from_vec(gradient, &[rows as usize, width])?.to_torch()?;
        Ok([
            needs_x.then(|| gradient.mm(&saved_weight)),
            needs_weight.then(|| gradient.tr().mm(&saved_x)),
            needs_bias.then(|| Handle::from_vec(sums, &[width])?.to_torch()).transpose()?,
        ])
    };
    record([x, weight, bias], output, backward).map(Some)
}

/// The weighted sum of the cross-entropies of rows of logits, and how many rows have their label on top.
pub fn cross_entropy(
    logits: &Tensor,
    labels: &Handle,
    weights: Option<&Handle>,
) -> Result<Option<(Tensor, f64)>> {
    let Ok((rows, classes)) = logits.size2() else { return Ok(None) };
    let Some(values) = readable(logits).filter(|_| (1..=MOST_LOGITS).contains(&(rows * classes))) else {
        return Ok(None);
    };
    let (Ok(labels), Ok(weights)) = (labels.read::<i64>(), weights.map(Handle::read::<f32>).transpose())
    else {
        return Ok(None);
    };
    let is_whole =
        labels.len() as i64 == rows && weights.as_ref().is_none_or(|weights| weights.len() == labels.len());
    if !is_whole || !labels.iter().all(|label| (0..classes).contains(label)) {
        return Ok(None);
    }

    // Each row of logits becomes the gradient of its own loss.
    let (mut slopes, mut sum, mut correct) = (values.to_vec::<f32>()?, 0.0, 0.0);
    for (index, (row, &label)) in slopes.chunks_exact_mut(classes as usize).zip(&*labels).enumerate() {
        let (label, weight) = (label as usize, weights.as_ref().map_or(1.0, |weights| weights[index]));
        let top = (1..row.len()).fold(0, |top, at| if row[at] > row[top] { at } else { top });
        let (largest, margin) = (row[top], row[top] - row[label]);
        row.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|share| *share *= weight / total);
        row[label] -= weight;
        sum += f64::from(weight * (total.ln() + margin));
        correct += f64::from(top == label);
    }
    let backward = move |incoming: &Tensor, _| {
        let scale = incoming.shallow_clone().into_handle().read::<f32>()?[0];
        let scaled = slopes.iter().map(|slope| slope * scale).collect();
        Ok([Some(Handle::from_vec(scaled, &[rows as usize, classes as usize])?.to_torch()?)])
    };
    Ok(Some((record([logits], Handle::from_vec(vec![sum as f32], &[])?.to_torch()?, backward)?, correct)))
}
