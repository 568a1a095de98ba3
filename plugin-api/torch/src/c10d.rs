//! PyTorch's TCP store and its Gloo process group, through `shim/c10d.cpp`.
//!
//! These block, and know nothing of why a peer has gone. `sconce-distributed` builds its groups on them.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::net::{IpAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::ptr;
use std::time::Duration;

use sconce_plugin::{DType, Error, Reduce, Result};

use crate::shim::{check, scalar_type, take_text};

type Fault = *mut c_char;

unsafe extern "C" {
    fn sconce_store_open(
        host: *const c_char,
        port: u16,
        listener: c_int,
        timeout: i64,
        out: *mut *mut c_void,
    ) -> Fault;
    fn sconce_store_close(store: *mut c_void);
    fn sconce_store_set(store: *mut c_void, key: *const c_char, value: *const c_char) -> Fault;
    fn sconce_store_get(store: *mut c_void, key: *const c_char, out: *mut *mut c_char) -> Fault;
    fn sconce_store_set_first(
        store: *mut c_void,
        key: *const c_char,
        value: *const c_char,
        out: *mut *mut c_char,
    ) -> Fault;
    fn sconce_gloo_open(
        store: *mut c_void,
        prefix: *const c_char,
        rank: c_int,
        size: c_int,
        place: *const c_char,
        is_interface: bool,
        timeout: i64,
        out: *mut *mut c_void,
    ) -> Fault;
    fn sconce_gloo_close(gloo: *mut c_void);
    fn sconce_gloo_all_reduce(
        gloo: *mut c_void,
        data: *mut u8,
        count: i64,
        scalar_type: c_int,
        reduce: c_int,
    ) -> Fault;
    fn sconce_gloo_all_to_all(
        gloo: *mut c_void,
        input: *const u8,
        input_sizes: *const i64,
        output: *mut u8,
        output_sizes: *const i64,
    ) -> Fault;
    fn sconce_gloo_transfer(gloo: *mut c_void, data: *mut u8, size: i64, peer: c_int, sends: bool) -> Fault;
}

/// A connection to a store of text by key.
pub struct Store(*mut c_void);

// SAFETY: c10d's store locks around each request.
unsafe impl Send for Store {}
// SAFETY: as for `Send`.
unsafe impl Sync for Store {}

impl Store {
    /// Serves a store on `listener` for as long as this connection to it lives. `host` must reach it from here.
    pub fn serve(listener: TcpListener, host: &str, timeout: Duration) -> Result<Self> {
        Self::open(host, listener.local_addr()?.port(), listener.into_raw_fd(), timeout)
    }

    /// Connects to a store, and keeps trying until `timeout`.
    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        Self::open(host, port, -1, timeout)
    }

    fn open(host: &str, port: u16, listener: c_int, timeout: Duration) -> Result<Self> {
        let (host, mut store) = (CString::new(host)?, ptr::null_mut());
        // SAFETY: the string outlives the call, and on success `store` is a new store.
        unsafe {
            check(sconce_store_open(host.as_ptr(), port, listener, timeout.as_millis() as i64, &mut store))?
        };
        Ok(Self(store))
    }

    /// Sets a key.
    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let (key, value) = (CString::new(key)?, CString::new(value)?);
        // SAFETY: the store is live, and the strings outlive the call.
        unsafe { check(sconce_store_set(self.0, key.as_ptr(), value.as_ptr())) }
    }

    /// The value of a key, if it is set by now.
    pub fn get(&self, key: &str) -> Result<Option<String>> {
        let (key, mut value) = (CString::new(key)?, ptr::null_mut());
        // SAFETY: as for `set`; `value` is null or a string that the shim gave up.
        unsafe { check(sconce_store_get(self.0, key.as_ptr(), &mut value)).map(|()| take_text(value)) }
    }

    /// Sets a key unless it is set, and gives the value that it then has.
    pub fn set_first(&self, key: &str, value: &str) -> Result<String> {
        let (key, value, mut first) = (CString::new(key)?, CString::new(value)?, ptr::null_mut());
        // SAFETY: as for `get`.
        unsafe {
            check(sconce_store_set_first(self.0, key.as_ptr(), value.as_ptr(), &mut first))?;
            Ok(take_text(first).unwrap_or_default())
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: this is the store's only release.
        unsafe { sconce_store_close(self.0) }
    }
}

/// Where Gloo listens.
#[derive(Clone, Debug)]
pub enum Endpoint {
    /// One of this machine's addresses.
    Address(IpAddr),
    /// A network interface, by its name.
    Interface(String),
}

/// One rank's end of a Gloo group.
pub struct Gloo {
    group: *mut c_void,
    size: usize,
}

// SAFETY: c10d's process groups may be called from any thread.
unsafe impl Send for Gloo {}
// SAFETY: as for `Send`.
unsafe impl Sync for Gloo {}

impl Gloo {
    /// Connects to all the other ranks, which meet under `prefix` in `store`.
    pub fn connect(
        store: &Store,
        prefix: &str,
        [rank, size]: [usize; 2],
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> Result<Self> {
        let (place, is_interface) = match endpoint {
            Endpoint::Address(address) => (CString::new(address.to_string())?, false),
            Endpoint::Interface(name) => (CString::new(name.as_str())?, true),
        };
        let (prefix, timeout, mut group) =
            (CString::new(prefix)?, timeout.as_millis() as i64, ptr::null_mut());
        let (prefix, place) = (prefix.as_ptr(), place.as_ptr());
        // SAFETY: the store is live, the strings outlive the call, and on success `group` is a new group.
        unsafe {
            check(sconce_gloo_open(
                store.0,
                prefix,
                rank as c_int,
                size as c_int,
                place,
                is_interface,
                timeout,
                &mut group,
            ))?
        };
        Ok(Self { group, size })
    }

    /// Combines aligned elements of `dtype` over the ranks, in place.
    pub fn all_reduce(&self, bytes: &mut [u8], dtype: DType, reduce: Reduce) -> Result<()> {
        let (count, scalar_type) = ((bytes.len() / dtype.size()) as i64, scalar_type(dtype)?);
        // SAFETY: the bytes hold `count` elements, and the call waits until Gloo is done with them.
        unsafe {
            check(sconce_gloo_all_reduce(self.group, bytes.as_mut_ptr(), count, scalar_type, reduce as c_int))
        }
    }

    /// Sends each rank its stretch of `input`, and fills `output` with one from each. Sizes are in bytes.
    pub fn all_to_all(
        &self,
        input: &[u8],
        input_sizes: &[i64],
        output: &mut [u8],
        output_sizes: &[i64],
    ) -> Result<()> {
        let fits = |bytes: &[u8], sizes: &[i64]| {
            sizes.len() == self.size
                && sizes.iter().try_fold(bytes.len(), |left, size| left.checked_sub(*size as usize))
                    == Some(0)
        };
        if !fits(input, input_sizes) || !fits(output, output_sizes) {
            return Err(Error::failure("the sizes of an all-to-all do not add up to its buffers"));
        }
        // SAFETY: the sizes were just checked, and the call waits until Gloo is done with the buffers.
        unsafe {
            check(sconce_gloo_all_to_all(
                self.group,
                input.as_ptr(),
                input_sizes.as_ptr(),
                output.as_mut_ptr(),
                output_sizes.as_ptr(),
            ))
        }
    }

    /// Sends bytes to one rank.
    pub fn send(&self, bytes: &[u8], to: usize) -> Result<()> {
        // SAFETY: a send only reads, and the call waits for it.
        unsafe {
            check(sconce_gloo_transfer(
                self.group,
                bytes.as_ptr().cast_mut(),
                bytes.len() as i64,
                to as c_int,
                true,
            ))
        }
    }

    /// Receives bytes from one rank.
    pub fn receive(&self, bytes: &mut [u8], from: usize) -> Result<()> {
        // SAFETY: Gloo writes no more than the length, and the call waits for it.
        unsafe {
            check(sconce_gloo_transfer(
                self.group,
                bytes.as_mut_ptr(),
                bytes.len() as i64,
                from as c_int,
                false,
            ))
        }
    }
}

impl Drop for Gloo {
    fn drop(&mut self) {
        // SAFETY: this is the group's only release.
        unsafe { sconce_gloo_close(self.group) }
    }
}
