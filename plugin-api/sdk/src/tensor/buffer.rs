//! Tensors over plain memory.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use sconce_abi::{self as abi, DlTensor, ROption, RStr};

use crate::{DType, Device, Element, Error, Result, Tensor};

/// Host memory that a tensor can own, such as a mapped file.
pub trait Memory: Send + Sync + 'static {
    /// All of it.
    fn bytes(&mut self) -> &mut [u8];
}

impl<T: Element> Memory for Vec<T> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

struct Buffer {
    /// A leaked box, so that nothing moves or borrows the memory while `data` is in use.
    owner: NonNull<dyn Memory>,
    data: *mut u8,
    dtype: DType,
    shape: Vec<i64>,
}

// SAFETY: the owner is `Send + Sync`, and `Tensor`'s borrow count guards what `data` points to.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `owner` came from `Box::leak`, and this is its only release.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

impl abi::Storage for Buffer {
    fn view(&self) -> DlTensor {
        DlTensor {
            data: self.data.cast(),
            device: Device::CPU.0,
            ndim: self.shape.len() as i32,
            dtype: self.dtype.to_dlpack(),
            shape: self.shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
        }
    }

    fn native(&self, _: RStr<'_>) -> *const c_void {
        ptr::null()
    }

    fn extension(&self, _: RStr<'_>) -> ROption<abi::Extension> {
        ROption::RNone
    }
}

impl Tensor {
    /// A row-major tensor on the CPU that takes over `values`.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::from_memory(values, T::DTYPE, shape)
    }

    /// A tensor of one number.
    pub fn scalar(value: f64) -> Self {
        Self::from_vec(vec![value], &[]).unwrap_or_else(|_| unreachable!("one value fills no dimensions"))
    }

    /// A row-major tensor on the CPU over `memory`, without a copy unless the memory is misaligned.
    pub fn from_memory(memory: impl Memory, dtype: DType, shape: &[usize]) -> Result<Self> {
        let owner = NonNull::from(Box::leak(Box::new(memory) as Box<dyn Memory>));
        // SAFETY: the box was just leaked, so this is the only reference, and it ends with this function.
        let bytes = unsafe { (*owner.as_ptr()).bytes() };
        let (data, len) = (bytes.as_mut_ptr(), bytes.len());
        let buffer = Buffer { owner, data, dtype, shape: shape.iter().map(|&side| side as i64).collect() };

        // Sides of 0 count as 1 here, so that strides cannot overflow either.
        let span = shape.iter().try_fold(dtype.size(), |bytes, &side| bytes.checked_mul(side.max(1)));
        let needed = span.filter(|&span| isize::try_from(span).is_ok());
        if needed.map(|span| if shape.contains(&0) { 0 } else { span }) != Some(len) {
            return Err(Error::failure(format!(
                "{len} bytes do not make a {dtype} tensor of shape {shape:?}"
            )));
        }
        if len > 0 && !data.addr().is_multiple_of(dtype.size()) {
            let mut aligned = Aligned { words: vec![0; len.div_ceil(8)], len };
            // SAFETY: `buffer` keeps these `len` bytes alive, and nothing else refers to them yet.
            aligned.bytes().copy_from_slice(unsafe { std::slice::from_raw_parts(data, len) });
            return Self::from_memory(aligned, dtype, shape);
        }
        // SAFETY: the view covers exactly the aligned memory that the buffer owns.
        Ok(unsafe { Self::from_storage(buffer) })
    }
}

struct Aligned {
    words: Vec<u64>,
    len: usize,
}

impl Memory for Aligned {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.words.bytes()[..self.len]
    }
}
