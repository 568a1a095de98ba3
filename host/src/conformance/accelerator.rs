//! What an accelerator promises.

use std::sync::atomic::{AtomicUsize, Ordering};

use sconce_plugin::{DType, Device, Result, Tensor};

use super::{Check, Trial, Verdict, are_near, is_near, require};

pub const CHECKS: &[Check] = &[
    ("transfers", "zeros are zeros, and a tensor comes back from the device as it went", transfers),
    ("arithmetic", "it sums squares, scales and clamps rightly", arithmetic),
    ("threads", "`parallel_for` calls its task once for each index", threads),
];

const VALUES: [f32; 6] = [1.0, -2.0, 3.0, 0.5, 0.0, -4.0];

fn transfers(trial: &Trial) -> Result<Verdict> {
    let accelerator = trial.rig()?.accelerator;
    let holds = |tensor: &Tensor, expected: [f32; 6], what: &str| {
        let (device, back) = (accelerator.device()?, accelerator.to_host(tensor)?);
        require(tensor.device() == device && back.device() == Device::CPU, || {
            format!("after {what}, a tensor is on the wrong device")
        })?;
        let found = back.to_vec::<f32>()?;
        require(found == expected && back.shape() == [2, 3], || {
            format!("after {what}, {back:?} holds {found:?}, not {expected:?}")
        })
    };
    let (given, zeros) =
        (Tensor::from_vec(VALUES.to_vec(), &[2, 3])?, accelerator.zeros(&[2, 3], DType::F32)?);
    holds(&zeros, [0.0; 6], "`zeros`")?;
    holds(&accelerator.to_device(&given)?, VALUES, "`to_device`")?;
    accelerator.copy(&given, &zeros)?;
    given.write::<f32>()?.fill(9.0);
    holds(&zeros, VALUES, "`copy`")?;
    accelerator.copy(&Tensor::from_vec(vec![2f64; 6], &[2, 3])?, &zeros)?;
    holds(&zeros, [2.0; 6], "`copy` from float64")?;
    let empty = accelerator.to_host(&accelerator.zeros(&[0, 3], DType::I64)?)?;
    require(empty.shape() == [0, 3] && empty.dtype()? == DType::I64, || {
        format!("int64 zeros of [0, 3] come back as {empty:?}")
    })?;
    Ok(Verdict::Passed)
}

fn arithmetic(trial: &Trial) -> Result<Verdict> {
    let accelerator = trial.rig()?.accelerator;
    let halves = VALUES.chunks(3).map(|half| accelerator.to_device(&Tensor::from_vec(half.to_vec(), &[3])?));
    let tensors = halves.collect::<Result<Vec<_>>>()?;
    let sum = accelerator.sum_of_squares(&tensors)?;
    require(is_near(sum, 30.25), || format!("the sum of the squares of {VALUES:?} is {sum}, not 30.25"))?;
    accelerator.scale(&tensors, 0.5)?;
    accelerator.clamp(&tensors, 1.25)?;
    let found = tensors
        .iter()
        .map(|tensor| accelerator.to_host(tensor)?.to_f64())
        .collect::<Result<Vec<_>>>()?
        .concat();
    let expected = [0.5, -1.0, 1.25, 0.25, 0.0, -1.25];
    require(are_near(&found, &expected), || {
        format!("{VALUES:?}, halved and clamped to 1.25, is {found:?}, not {expected:?}")
    })?;
    Ok(Verdict::Passed)
}

fn threads(trial: &Trial) -> Result<Verdict> {
    let accelerator = trial.rig()?.accelerator;
    for count in [0, 1, 1001] {
        let calls = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
        accelerator.parallel_for(count, &|index| _ = calls[index].fetch_add(1, Ordering::Relaxed))?;
        for (index, calls) in calls.into_iter().map(AtomicUsize::into_inner).enumerate() {
            require(calls == 1, || format!("of {count} indices, {index} had {calls} calls"))?;
        }
    }
    Ok(Verdict::Passed)
}
