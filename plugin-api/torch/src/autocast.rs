//! libtorch's automatic mixed precision, which tch offers only for CUDA. It holds for one thread.

use sconce_plugin::{DType, Device, Result};

use crate::shim;

/// Has matrix products and convolutions on this kind of device run in `dtype`; with none, as they are.
pub fn set(device: Device, dtype: Option<DType>) -> Result<()> {
    shim::set_autocast(device, dtype)
}

/// What [`set`] was last given for this kind of device.
pub fn current(device: Device) -> Option<DType> {
    shim::autocast(device)
}
