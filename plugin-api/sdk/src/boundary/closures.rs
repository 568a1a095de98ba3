//! Closures that are lent across the boundary for the length of one call.

use std::ffi::c_void;
use std::sync::OnceLock;

use sconce_abi as abi;

use super::catch;
use crate::{Error, Ready, Result, Tensor};

/// Lends `task` across the boundary for the length of `call`. Its first panic becomes the error.
pub(crate) fn lend_task(
    task: &(dyn Fn(usize) + Sync),
    call: impl FnOnce(abi::Task) -> Result<()>,
) -> Result<()> {
    struct Lent<'a>(&'a (dyn Fn(usize) + Sync), OnceLock<String>);

    unsafe extern "C" fn run(lent: *const c_void, index: usize) {
        // SAFETY: the pointer is the `Lent` below, which outlives `call`.
        let Lent(task, panic) = unsafe { &*lent.cast::<Lent<'_>>() };
        if let Err(why) = catch(|| task(index)) {
            panic.get_or_init(|| why);
        }
    }

    let lent = Lent(task, OnceLock::new());
    call(abi::Task { closure: std::ptr::from_ref(&lent).cast(), call: run })?;
    lent.1.into_inner().map_or(Ok(()), |why| Err(Error::failure(format!("a parallel task panicked: {why}"))))
}

/// The other end of [`lend_task`], for use only until the call that brought `task` returns.
pub(crate) fn borrow_task(task: abi::Task) -> impl Fn(usize) + Sync {
    let (closure, call) = (task.closure.expose_provenance(), task.call);
    // SAFETY: the ABI lets any thread call a task while the call that lent it lasts.
    move |index| unsafe { call(std::ptr::with_exposed_provenance(closure), index) }
}

/// As [`lend_task`], for a gradient hook.
pub(crate) fn lend_ready(ready: Ready<'_>, call: impl FnOnce(abi::Ready) -> Result<()>) -> Result<()> {
    struct Lent<'a>(Ready<'a>, OnceLock<String>);

    unsafe extern "C" fn run(lent: *const c_void, parameter: usize, gradient: abi::Tensor) {
        // SAFETY: the pointer is the `Lent` below, which outlives `call`.
        let Lent(ready, panic) = unsafe { &*lent.cast::<Lent<'_>>() };
        if let Err(why) = catch(|| ready(parameter, Tensor(gradient))) {
            panic.get_or_init(|| why);
        }
    }

    let lent = Lent(ready, OnceLock::new());
    call(abi::Ready { closure: std::ptr::from_ref(&lent).cast(), call: run })?;
    lent.1.into_inner().map_or(Ok(()), |why| Err(Error::failure(format!("a gradient hook panicked: {why}"))))
}

/// The other end of [`lend_ready`], for use only until the call that brought `ready` returns.
pub(crate) fn borrow_ready(ready: abi::Ready) -> impl Fn(usize, Tensor) + Sync {
    let (closure, call) = (ready.closure.expose_provenance(), ready.call);
    // SAFETY: the ABI lets any thread call the hook while the call that lent it lasts.
    move |parameter, gradient: Tensor| unsafe {
        call(std::ptr::with_exposed_provenance(closure), parameter, gradient.0)
    }
}
