//! Modules that `torch.jit.save` wrote, through `shim/script.cpp`.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use sconce_plugin::{Device, Result};
use tch::Tensor;

use crate::shim::check;

type Take = unsafe extern "C" fn(*mut c_void, *const c_char, *mut c_void, bool);
type Taken = Vec<(String, Option<Tensor>, bool)>;

unsafe extern "C" {
    fn sconce_script_load(
        path: *const c_char,
        gpu: i32,
        out: *mut *mut c_void,
        is_traced: *mut bool,
    ) -> *mut c_char;
    fn sconce_script_allow_single_rows(module: *mut c_void) -> *mut c_char;
    fn sconce_script_free(module: *mut c_void);
    fn sconce_script_tensors(module: *const c_void, closure: *mut c_void, take: Take) -> *mut c_char;
    fn sconce_script_arguments(
        module: *const c_void,
        method: *const c_char,
        exists: *mut bool,
        closure: *mut c_void,
        take: Take,
    ) -> *mut c_char;
    fn sconce_script_call(
        module: *mut c_void,
        method: *const c_char,
        training: bool,
        count: usize,
        names: *const *const c_char,
        tensors: *const *const c_void,
        closure: *mut c_void,
        take: Take,
    ) -> *mut c_char;
}

/// Collects all that `call`, a function of the shim, hands to the callback that it is given.
fn collect(call: impl FnOnce(*mut c_void, Take) -> *mut c_char) -> Result<Taken> {
    unsafe extern "C" fn take(taken: *mut c_void, name: *const c_char, tensor: *mut c_void, flag: bool) {
        // SAFETY: the shim passes the list below, a live string, and a new tensor or null.
        unsafe {
            let tensor = (!tensor.is_null()).then(|| Tensor::from_ptr(tensor.cast()));
            (*taken.cast::<Taken>()).push((
                CStr::from_ptr(name).to_string_lossy().into_owned(),
                tensor,
                flag,
            ));
        }
    }

    let mut taken = Taken::new();
    // SAFETY: the message is what a shim function returned.
    unsafe { check(call(ptr::from_mut(&mut taken).cast(), take)) }.map(|()| taken)
}

/// A TorchScript module. It is code, and can do whatever the process can.
pub struct Script {
    module: *mut c_void,
    is_traced: bool,
}

// SAFETY: a module belongs to no thread.
unsafe impl Send for Script {}

impl Drop for Script {
    fn drop(&mut self) {
        // SAFETY: the module came from the shim, and is freed once.
        unsafe { sconce_script_free(self.module) }
    }
}

impl Script {
    /// Reads a file onto a device, constants and all.
    pub fn load(path: &Path, device: Device) -> Result<Self> {
        let (path, mut module, mut is_traced) =
            (CString::new(path.as_os_str().as_bytes())?, ptr::null_mut(), false);
        // SAFETY: all three pointers are to locals.
        unsafe {
            check(sconce_script_load(
                path.as_ptr(),
                if device == Device::CPU { -1 } else { device.index() },
                &mut module,
                &mut is_traced,
            ))?
        };
        Ok(Self { module, is_traced })
    }

    /// Lets its batch norms train on one row, as synchronised ones must. Call it before any method.
    pub fn allow_single_rows(&mut self) -> Result<()> {
        // SAFETY: the module is live.
        unsafe { check(sconce_script_allow_single_rows(self.module)) }
    }

    /// Whether `torch.jit.trace` made it.
    pub fn is_traced(&self) -> bool {
        self.is_traced
    }

    /// Its own parameters and buffers, each with its name and whether it is a parameter.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor, bool)>> {
        // SAFETY: the module is live.
        let taken = collect(|closure, take| unsafe { sconce_script_tensors(self.module, closure, take) })?;
        Ok(taken.into_iter().filter_map(|(name, tensor, flag)| Some((name, tensor?, flag))).collect())
    }

    /// The arguments of a method, if there is one of that name, each with whether it has a default.
    pub fn arguments(&self, method: &str) -> Result<Option<Vec<(String, bool)>>> {
        let (method, mut exists) = (CString::new(method)?, false);
        // SAFETY: the module and the string are live.
        let taken = collect(|closure, take| unsafe {
            sconce_script_arguments(self.module, method.as_ptr(), &mut exists, closure, take)
        })?;
        Ok(exists.then(|| taken.into_iter().map(|(name, _, flag)| (name, flag)).collect()))
    }

    /// Every tensor that a method returns, with its key in a dictionary or a named tuple, or else no name.
    pub fn call(
        &mut self,
        method: &str,
        training: bool,
        arguments: &[(&str, Tensor)],
    ) -> Result<Vec<(String, Tensor)>> {
        let method = CString::new(method)?;
        let owned = arguments.iter().map(|(name, _)| CString::new(*name)).collect::<Result<Vec<_>, _>>()?;
        let names: Vec<_> = owned.iter().map(|name| name.as_ptr()).collect();
        let tensors: Vec<_> = arguments.iter().map(|(_, tensor)| tensor.as_ptr().cast::<c_void>()).collect();
        // SAFETY: the module, the strings and the tensors are live, and both lists have `len` entries.
        let taken = collect(|closure, take| unsafe {
            sconce_script_call(
                self.module,
                method.as_ptr(),
                training,
                names.len(),
                names.as_ptr(),
                tensors.as_ptr(),
                closure,
                take,
            )
        });
        let taken = taken.map_err(|error| error.reword(cause_first))?;
        Ok(taken.into_iter().filter_map(|(name, tensor, _)| Some((name, tensor?))).collect())
    }
}

/// The interpreter gives two tracebacks and then the cause. The second is of the user's own code.
fn cause_first(message: &str) -> String {
    let own = message.rfind("Traceback of TorchScript").map_or(message, |at| &message[at..]).trim_end();
    match own.rsplit_once("<--- HERE").and_then(|_| own.rsplit_once('\n')) {
        Some((traceback, cause)) => format!("the module failed: {cause}\n{traceback}"),
        None => message.to_owned(),
    }
}
