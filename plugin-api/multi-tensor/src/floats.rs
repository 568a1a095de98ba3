//! Reads and writes floats of 16 or 32 bits as `float32`, a block at a time.

use bytemuck::{cast_slice, cast_slice_mut};
use sconce_plugin::half::slice::HalfFloatSliceExt;
use sconce_plugin::half::{bf16, f16};
use sconce_plugin::{DType, Error, Result, Tensor};

/// The elements that are converted at a time. Few enough to stay in the first cache.
pub const BLOCK: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Float {
    Single,
    Half,
    Brain,
}

impl Float {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        match tensor.dtype()? {
            DType::F32 => Ok(Self::Single),
            DType::F16 => Ok(Self::Half),
            DType::BF16 => Ok(Self::Brain),
            _ => Err(Error::failure(format!("{tensor:?} is not of float32, float16 or bfloat16"))),
        }
    }

    pub fn size(self) -> usize {
        if self == Self::Single { 4 } else { 2 }
    }

    /// The values themselves, or a copy in `buffer`.
    #[inline(always)]
    pub fn read<'a>(self, bytes: &'a [u8], buffer: &'a mut [f32; BLOCK]) -> &'a [f32] {
        if self == Self::Single { cast_slice(bytes) } else { self.widen(bytes, buffer) }
    }

    /// Lets `change` work on the values, or on a copy in `buffer` that is then rounded back.
    #[inline(always)]
    pub fn change(self, bytes: &mut [u8], buffer: &mut [f32; BLOCK], change: impl FnOnce(&mut [f32])) {
        let len = bytes.len() / self.size();
        change(if self == Self::Single { cast_slice_mut(bytes) } else { self.widen(bytes, buffer) });
        if self != Self::Single {
            self.write(&buffer[..len], bytes);
        }
    }

    #[inline(always)]
    pub fn write(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::Single => bytes.copy_from_slice(cast_slice(values)),
            Self::Half => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
            Self::Brain => cast_slice_mut(bytes)
                .iter_mut()
                .zip(values)
                .for_each(|(to, from)| *to = bf16::from_f32(*from)),
        }
    }

    #[inline(always)]
    fn widen<'a>(self, bytes: &[u8], buffer: &'a mut [f32; BLOCK]) -> &'a mut [f32] {
        let values = &mut buffer[..bytes.len() / 2];
        if self == Self::Half {
            cast_slice::<_, f16>(bytes).convert_to_f32_slice(values);
        } else {
            let bits = cast_slice::<_, u16>(bytes);
            values.iter_mut().zip(bits).for_each(|(to, bits)| *to = f32::from_bits(u32::from(*bits) << 16));
        }
        values
    }
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f64 {
    // Squares are taken in double precision, where those of large finite values do not overflow.
    let mut lanes = [0.0; 16];
    let (blocks, rest) = values.as_chunks::<16>();
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane += f64::from(value) * f64::from(value);
        }
    }
    lanes.iter().sum::<f64>() + rest.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
}
