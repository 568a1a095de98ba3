//! Combines the ranks' values, always in the order of the ranks.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use sconce_plugin::half::{bf16, f16};
use sconce_plugin::{DType, Error, Reduce, Result};

/// Fails for a type that not every transport can reduce.
pub fn require_reducible(dtype: DType) -> Result<()> {
    combine(&mut [], &[], dtype, Reduce::Sum)
}

/// Overwrites `result` with the combination of `parts`, each as long as it, and all aligned for `dtype`.
pub fn combine(result: &mut [u8], parts: &[&[u8]], dtype: DType, reduce: Reduce) -> Result<()> {
    match dtype {
        DType::F16 => typed::<f16>(result, parts, reduce, |a, b| a + b),
        DType::BF16 => typed::<bf16>(result, parts, reduce, |a, b| a + b),
        DType::F32 => typed::<f32>(result, parts, reduce, |a, b| a + b),
        DType::F64 => typed::<f64>(result, parts, reduce, |a, b| a + b),
        DType::I8 => typed(result, parts, reduce, i8::wrapping_add),
        DType::I32 => typed(result, parts, reduce, i32::wrapping_add),
        DType::I64 => typed(result, parts, reduce, i64::wrapping_add),
        DType::U8 => typed(result, parts, reduce, u8::wrapping_add),
        other => return Err(Error::failure(format!("tensors of {other} cannot be reduced"))),
    }
    Ok(())
}

fn typed<T: Pod + PartialOrd>(result: &mut [u8], parts: &[&[u8]], reduce: Reduce, add: impl Fn(T, T) -> T) {
    // An empty slice may have any address.
    if result.is_empty() {
        return;
    }
    match reduce {
        Reduce::Min => fold(result, parts, |a: T, b| if b < a { b } else { a }),
        Reduce::Max => fold(result, parts, |a: T, b| if b > a { b } else { a }),
        _ => fold(result, parts, add),
    }
}

fn fold<T: Pod>(result: &mut [u8], parts: &[&[u8]], join: impl Fn(T, T) -> T) {
    let [first, second, rest @ ..] = parts else {
        return parts.iter().for_each(|only| result.copy_from_slice(only));
    };
    let result = cast_slice_mut::<_, T>(result);
    let pairs = cast_slice::<_, T>(first).iter().zip(cast_slice::<_, T>(second));
    result.iter_mut().zip(pairs).for_each(|(value, (a, b))| *value = join(*a, *b));
    for part in rest {
        result
            .iter_mut()
            .zip(cast_slice::<_, T>(part))
            .for_each(|(value, next)| *value = join(*value, *next));
    }
}
