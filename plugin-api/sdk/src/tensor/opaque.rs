//! Tensors whose memory only the library that made them understands.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;

use sconce_abi::{self as abi, DlTensor, ROption, RStr};

use crate::{DType, Device, Tensor};

/// Asked for by its address, since a `TypeId` means nothing in another library.
static THIS_LIBRARY: [u8; 4] = *b"rust";

type Object = Box<dyn Any + Send + Sync>;

struct Opaque {
    object: Object,
    device: Device,
    dtype: DType,
    shape: Vec<i64>,
}

impl abi::Storage for Opaque {
    fn view(&self) -> DlTensor {
        DlTensor {
            data: ptr::null_mut(),
            device: self.device.0,
            ndim: self.shape.len() as i32,
            dtype: self.dtype.to_dlpack(),
            shape: self.shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
        }
    }

    fn native(&self, framework: RStr<'_>) -> *const c_void {
        if framework.as_ptr() == THIS_LIBRARY.as_ptr() {
            ptr::from_ref(&self.object).cast()
        } else {
            ptr::null()
        }
    }

    fn extension(&self, _: RStr<'_>) -> ROption<abi::Extension> {
        ROption::RNone
    }
}

impl Tensor {
    /// A tensor on [a device of one's own](Device::own), for which `object` stands. Others see only its type and shape.
    pub fn opaque(object: impl Any + Send + Sync, device_index: i32, dtype: DType, shape: &[usize]) -> Self {
        let (device, shape) = (Device::own(device_index), shape.iter().map(|&side| side as i64).collect());
        // SAFETY: the view names no memory, and a device that nothing else reads.
        unsafe { Self::from_storage(Opaque { object: Box::new(object), device, dtype, shape }) }
    }

    /// The object behind a tensor that this same library made with [`opaque`](Self::opaque), if it is a `T`.
    pub fn object<T: Any>(&self) -> Option<&T> {
        let object = self.native(str::from_utf8(&THIS_LIBRARY).ok()?);
        // SAFETY: only this library's `Opaque` answers to that address, with its object, which lives as the tensor does.
        unsafe { object.cast::<Object>().as_ref() }?.downcast_ref()
    }
}
