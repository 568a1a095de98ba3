//! NCCL's functions, as `nccl.h` declares them.
//!
//! They are bound here, since cudarc never tries the one name that NVIDIA's wheel gives the library.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use sconce_plugin::{DType, Error, Reduce, Result};

pub const ID_BYTES: usize = 128;

#[repr(C)]
pub struct UniqueId(pub [u8; ID_BYTES]);

/// Addresses on the device, and handles. Both are pointers in C, and are passed as those are.
type Address = usize;
pub type Handle = *mut c_void;

macro_rules! functions {
    ($($field:ident = $symbol:literal: ($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Nccl {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Nccl {
            pub fn load(folder: &Path) -> Result<Self> {
                let library = crate::libraries::open(folder, "libnccl.so.2")?;
                // SAFETY: each type is that of the function's declaration, and the library is never unloaded.
                unsafe { Ok(Self { $($field: *library.get($symbol).map_err(|_| Error::failure(concat!("NCCL has no ", $symbol)))?,)* }) }
            }
        }
    };
}

functions! {
    unique_id = "ncclGetUniqueId": (*mut UniqueId) -> c_int;
    init_rank = "ncclCommInitRank": (*mut Handle, c_int, UniqueId, c_int) -> c_int;
    abort = "ncclCommAbort": (Handle) -> c_int;
    async_error = "ncclCommGetAsyncError": (Handle, *mut c_int) -> c_int;
    error_string = "ncclGetErrorString": (c_int) -> *const c_char;
    last_error = "ncclGetLastError": (Handle) -> *const c_char;
    group_start = "ncclGroupStart": () -> c_int;
    group_end = "ncclGroupEnd": () -> c_int;
    all_reduce = "ncclAllReduce": (Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    reduce = "ncclReduce": (Address, Address, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
    reduce_scatter = "ncclReduceScatter": (Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    all_gather = "ncclAllGather": (Address, Address, usize, c_int, Handle, Handle) -> c_int;
    broadcast = "ncclBroadcast": (Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    send = "ncclSend": (Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    receive = "ncclRecv": (Address, usize, c_int, c_int, Handle, Handle) -> c_int;
}

/// `ncclUint8`, for operations that only move data.
pub const BYTES: c_int = 1;

pub fn type_code(dtype: DType) -> Result<c_int> {
    use DType::*;
    let code = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16].iter().position(|known| *known == dtype);
    code.map(|code| code as c_int)
        .ok_or_else(|| Error::failure(format!("tensors of {dtype} cannot be reduced")))
}

pub fn reduce_code(reduce: Reduce) -> c_int {
    match reduce {
        Reduce::Max => 2,
        Reduce::Min => 3,
        _ => 0,
    }
}

impl Nccl {
    pub fn check(&self, result: c_int) -> Result<()> {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: both return a string that NCCL keeps, and the second takes a null communicator.
        let [kind, detail] = unsafe {
            [(self.error_string)(result), (self.last_error)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::failure(format!("NCCL failed: {kind}; {detail}")).with_help(
            "NCCL_DEBUG=INFO says more; ranks that share a GPU need `strategy.backend = \"gloo\"`",
        ))
    }
}
