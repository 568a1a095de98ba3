//! Between Sconce's types and tch's.

use sconce_plugin::{Batch, DType, Error, Result, Tensor, Tensors};
use tch::{Kind, TchError};

use crate::shim;

/// From a handle to a `tch::Tensor`, without a copy.
pub trait ToTorch {
    /// The libtorch tensor behind the handle, autograd history included, or a view of its plain buffer.
    fn to_torch(&self) -> Result<tch::Tensor>;

    /// Whether a libtorch tensor is behind the handle.
    fn is_torch(&self) -> bool;
}

impl ToTorch for Tensor {
    fn to_torch(&self) -> Result<tch::Tensor> {
        shim::to_torch(self)
    }

    fn is_torch(&self) -> bool {
        shim::is_torch(self)
    }
}

/// From a named tensor to a `tch::Tensor`, without a copy.
pub trait ByName {
    /// The tensor of that name.
    fn torch(&self, name: &str) -> Result<tch::Tensor>;
}

impl ByName for Batch {
    fn torch(&self, name: &str) -> Result<tch::Tensor> {
        self.get(name)?.to_torch()
    }
}

impl ByName for Tensors {
    fn torch(&self, name: &str) -> Result<tch::Tensor> {
        self.get(name)?.to_torch()
    }
}

/// From a `tch::Tensor` to a handle, without a copy.
pub trait IntoHandle {
    /// A handle that any component can take.
    fn into_handle(self) -> Tensor;
}

impl IntoHandle for tch::Tensor {
    fn into_handle(self) -> Tensor {
        shim::into_handle(self)
    }
}

/// tch's name for an element type.
pub fn kind_of(dtype: DType) -> Result<Kind> {
    Ok(match dtype {
        DType::F16 => Kind::Half,
        DType::BF16 => Kind::BFloat16,
        DType::F32 => Kind::Float,
        DType::F64 => Kind::Double,
        DType::I8 => Kind::Int8,
        DType::I16 => Kind::Int16,
        DType::I32 => Kind::Int,
        DType::I64 => Kind::Int64,
        DType::U8 => Kind::Uint8,
        DType::Bool => Kind::Bool,
        other => return Err(Error::failure(format!("tch has no {other} tensors"))),
    })
}

/// libtorch's message, without the C++ backtrace that `?` would keep.
pub fn torch_error(error: TchError) -> Error {
    match error {
        TchError::Torch(text) => {
            let is_message =
                |line: &&str| !line.starts_with("Exception raised from") && !line.starts_with("frame #");
            Error::failure(text.lines().take_while(is_message).collect::<Vec<_>>().join("\n"))
        }
        other => Error::failure(other),
    }
}
