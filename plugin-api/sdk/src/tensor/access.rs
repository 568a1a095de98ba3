//! Reading and writing a tensor's memory, with borrows checked at run time.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicIsize, Ordering};

use half::{bf16, f16};

use crate::{DType, Device, Element, Error, Result, Tensor};

/// A share of a tensor's borrow count, given back on drop.
struct Borrow<'a>(&'a AtomicIsize, isize);

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Release);
    }
}

/// A tensor's elements, borrowed for reading.
pub struct Reader<'a, T> {
    values: NonNull<[T]>,
    _borrow: Borrow<'a>,
}

/// A tensor's elements, borrowed for writing.
pub struct Writer<'a, T>(Reader<'a, T>);

impl<T> Deref for Reader<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the borrow keeps the tensor alive and other writers away.
        unsafe { self.values.as_ref() }
    }
}

impl<T> Deref for Writer<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Writer<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: a writer's borrow is exclusive.
        unsafe { self.0.values.as_mut() }
    }
}

impl Tensor {
    /// The elements of a contiguous CPU tensor, without a copy.
    pub fn read<T: Element>(&self) -> Result<Reader<'_, T>> {
        self.require(Some(T::DTYPE), true)?;
        self.borrow(false)
    }

    /// The elements of a contiguous CPU tensor, to change in place. Fails while it is borrowed elsewhere.
    pub fn write<T: Element>(&self) -> Result<Writer<'_, T>> {
        self.require(Some(T::DTYPE), true)?;
        self.borrow(true).map(Writer)
    }

    /// The bytes of a contiguous CPU tensor of any type.
    pub fn bytes(&self) -> Result<Reader<'_, u8>> {
        self.require(None, true)?;
        self.borrow(false)
    }

    /// The same, to change in place. Fails while it is borrowed elsewhere.
    pub fn bytes_mut(&self) -> Result<Writer<'_, u8>> {
        self.require(None, true)?;
        self.borrow(true).map(Writer)
    }

    /// A copy of the elements of a CPU tensor in row-major order, whatever its strides.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.require(Some(T::DTYPE), false)?;
        let span = self.borrow::<T>(false)?;
        Ok(if self.is_contiguous() { span.to_vec() } else { self.offsets().map(|at| span[at]).collect() })
    }

    /// Overwrites a CPU tensor from `values` in row-major order, whatever its strides.
    pub fn assign<T: Element>(&self, values: &[T]) -> Result<()> {
        self.require(Some(T::DTYPE), false)?;
        if values.len() != self.elements() {
            return Err(Error::failure(format!("{} values do not fill {self:?}", values.len())));
        }
        let mut span = Writer(self.borrow::<T>(true)?);
        self.offsets().zip(values).for_each(|(at, value)| span[at] = *value);
        Ok(())
    }

    /// The elements of a CPU tensor of any type, as numbers.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        macro_rules! widen {
            ($rust:ty, $widen:expr) => {
                self.to_vec::<$rust>()?.into_iter().map($widen).collect()
            };
        }
        Ok(match self.dtype()? {
            DType::F16 => widen!(f16, f64::from),
            DType::BF16 => widen!(bf16, f64::from),
            DType::F32 => widen!(f32, f64::from),
            DType::F64 => self.to_vec()?,
            DType::I8 => widen!(i8, f64::from),
            DType::I16 => widen!(i16, f64::from),
            DType::I32 => widen!(i32, f64::from),
            DType::I64 => widen!(i64, |value| value as f64),
            DType::U8 => widen!(u8, f64::from),
            DType::U16 => widen!(u16, f64::from),
            DType::U32 => widen!(u32, f64::from),
            DType::U64 => widen!(u64, |value| value as f64),
            DType::Bool => self.bytes()?.iter().map(|&byte| f64::from(byte)).collect(),
        })
    }

    fn require(&self, dtype: Option<DType>, contiguous: bool) -> Result<()> {
        let found = self.dtype()?;
        let fault = match dtype {
            _ if self.device() != Device::CPU => "is not on the CPU".to_owned(),
            Some(dtype) if dtype != found => format!("does not hold {dtype}"),
            _ if contiguous && !self.is_contiguous() => "is not contiguous".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::failure(format!("{self:?} {fault}")))
    }

    /// Borrows all memory from the first element to the last. `T` is the element type, or a byte.
    fn borrow<T: Element>(&self, exclusive: bool) -> Result<Reader<'_, T>> {
        let share = if exclusive { -1 } else { 1 };
        let free = |count: isize| (count == 0 || (count > 0 && !exclusive)).then_some(count + share);
        if self.0.borrows.fetch_update(Ordering::Acquire, Ordering::Relaxed, free).is_err() {
            return Err(Error::failure(format!("{self:?} is already borrowed")));
        }
        let borrow = Borrow(&self.0.borrows, share);

        let view = self.view();
        let span = match (self.elements(), self.given_strides()) {
            (0, _) => 0,
            (elements, None) => elements,
            (_, Some(strides)) => {
                1 + self.sides().iter().zip(strides).map(|(side, stride)| (side - 1) * stride).sum::<i64>()
                    as usize
            }
        };
        let first = match NonNull::new(view.data.wrapping_byte_add(view.byte_offset as usize).cast::<T>()) {
            _ if span == 0 => NonNull::dangling(),
            Some(first) if first.is_aligned() => first,
            _ => return Err(Error::failure(format!("{self:?} has no memory that can be read"))),
        };
        let len = span * usize::from(view.dtype.bits / 8) / size_of::<T>();
        Ok(Reader { values: NonNull::slice_from_raw_parts(first, len), _borrow: borrow })
    }

    /// Each element's distance from the first, in row-major order.
    fn offsets(&self) -> impl Iterator<Item = usize> {
        let (shape, strides) = (self.shape(), self.strides());
        (0..self.elements()).map(move |index| {
            let place = |(rest, offset), (side, stride): (&usize, &usize)| {
                (rest / side, offset + rest % side * stride)
            };
            shape.iter().zip(&strides).rev().fold((index, 0), place).1
        })
    }
}
