//! Where plain Rust meets the ABI.

#![allow(unsafe_code)]

mod closures;
mod exported;
mod handle;
pub mod logs;
mod panics;
pub mod registration;

pub(crate) use closures::{borrow_ready, borrow_task, lend_ready, lend_task};
pub use exported::{Exported, Lifecycle, Lock};
pub use handle::{Handle, Kind};
pub use panics::catch;
use sconce_abi::{self as abi, RSlice, RVec};
pub use sconce_abi::{Extension, StableAbi};

use crate::{Batch, Error, Metric, Parameter, Result, Tensor, Tensors};

/// An SDK type that is only a face on an ABI type, and so crosses without a conversion.
///
/// # Safety
///
/// The type must be `repr(transparent)` over `Raw`.
pub(crate) unsafe trait Face: Sized {
    type Raw;
    fn from_raw(raw: Self::Raw) -> Self;
    fn into_raw(self) -> Self::Raw;
}

macro_rules! faces {
    ($($face:ident: $raw:ty),*) => {$(
        // SAFETY: each of these is declared `repr(transparent)`, and the constructor proves over what.
        unsafe impl Face for $face {
            type Raw = $raw;

            fn from_raw(raw: $raw) -> Self {
                Self(raw)
            }

            fn into_raw(self) -> $raw {
                self.0
            }
        }
    )*};
}

faces!(
    Tensor: abi::Tensor,
    Tensors: RVec<abi::NamedTensor>,
    Batch: abi::Batch,
    Metric: abi::Metric,
    Parameter: abi::Parameter
);

pub(crate) fn wrap<F: Face>(raw: &F::Raw) -> &F {
    // SAFETY: `Face` promises the same layout.
    unsafe { &*std::ptr::from_ref(raw).cast() }
}

pub(crate) fn wrap_slice<F: Face>(raw: RSlice<'_, F::Raw>) -> &[F] {
    // SAFETY: `Face` promises the same layout.
    unsafe { std::slice::from_raw_parts(raw.as_ptr().cast(), raw.len()) }
}

pub(crate) fn raw_slice<F: Face>(faces: &[F]) -> RSlice<'_, F::Raw> {
    // SAFETY: `Face` promises the same layout.
    unsafe { std::slice::from_raw_parts(faces.as_ptr().cast::<F::Raw>(), faces.len()) }.into()
}

pub(crate) fn wrap_vec<F: Face>(raw: RVec<F::Raw>) -> Vec<F> {
    raw.into_iter().map(F::from_raw).collect()
}

pub(crate) fn raw_vec<F: Face>(faces: Vec<F>) -> RVec<F::Raw> {
    faces.into_iter().map(F::into_raw).collect::<Vec<_>>().into()
}

pub(crate) fn wrap_gradients(raw: RVec<abi::ROption<abi::Tensor>>) -> Vec<Option<Tensor>> {
    raw.into_iter().map(|gradient| gradient.into_option().map(Tensor)).collect()
}

pub(crate) fn raw_gradients(gradients: Vec<Option<Tensor>>) -> RVec<abi::ROption<abi::Tensor>> {
    gradients.into_iter().map(|gradient| gradient.map(|tensor| tensor.0).into()).collect::<Vec<_>>().into()
}

/// The result of a call across the boundary.
pub(crate) fn receive<T>(outcome: abi::Outcome<T>) -> Result<T> {
    outcome.into_result().map_err(Error::from_abi)
}

/// Answers a call from across the boundary. A panic becomes an error, since unwinding there would abort.
pub(crate) fn answer<T>(
    kind: &str,
    name: &str,
    method: &str,
    call: impl FnOnce() -> Result<T>,
) -> abi::Outcome<T> {
    let panicked = |why| Err(Error::failure(format!("{kind} `{name}` panicked in `{method}`: {why}")));
    catch(call).unwrap_or_else(panicked).map_err(Error::into_abi).into()
}
