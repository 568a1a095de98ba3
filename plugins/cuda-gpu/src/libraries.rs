//! Loads libtorch's CUDA part and NVIDIA's libraries, by absolute path, and for good.

#![allow(unsafe_code)]

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use sconce_plugin::{Error, Result};

/// The folder of the CUDA part. Only `sconce fetch` downloads it.
pub fn locate(may_download: bool) -> Result<PathBuf> {
    let loaded = sconce_libtorch::loaded().ok_or_else(|| Error::failure("libtorch is not loaded"))?;
    let found = sconce_libtorch::find_cuda(&loaded).map_err(|why| {
        Error::option("name", why).with_help("unset SCONCE_LIBTORCH, or point it at PyTorch 2.11.0 from PyPI")
    })?;
    match found {
        Some(folder) => Ok(folder),
        None if may_download && !sconce_libtorch::is_offline() => sconce_libtorch::fetch_cuda().map_err(Error::failure),
        None => Err(Error::option("name", "libtorch's CUDA libraries are not on this machine")
            .with_help("run `sconce fetch CONFIG` with `cuda-gpu` as its accelerator, or activate a Python that has PyTorch 2.11.0")),
    }
}

/// Opens `name` from among the libraries that came with the libtorch in `folder`, or else from the system's.
pub fn open(folder: &Path, name: &str) -> Result<&'static Library> {
    let places =
        ["lib", "../nvidia/cu13/lib", "../nvidia/nccl/lib"].map(|place| folder.join(place).join(name));
    let path = places.into_iter().find(|path| path.is_file()).unwrap_or(name.into());
    // SAFETY: their initialisers ask nothing of their caller, and they are never unloaded.
    let opened = unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_LOCAL) };
    opened.map(|library| &*Box::leak(Box::new(library))).map_err(|error| {
        let why = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        Error::failure(format!("cannot load {}: {why}", path.display()))
    })
}

/// NVRTC looks for its built-ins by name, and cudarc for NVRTC. Both then find what is already open.
pub fn open_nvrtc(folder: &Path) -> Result<()> {
    ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"]
        .into_iter()
        .try_for_each(|name| open(folder, name).map(drop))
}
