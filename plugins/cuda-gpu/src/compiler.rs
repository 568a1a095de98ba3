//! Compiles CUDA source with NVRTC, and keeps the result on disk.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs;
use std::path::Path;
use std::ptr;

use cudarc::nvrtc::sys::{self, nvrtcResult};
use sconce_plugin::{Error, Result};

fn check(call: &str, result: nvrtcResult) -> Result<()> {
    if result == nvrtcResult::NVRTC_SUCCESS {
        Ok(())
    } else {
        Err(Error::failure(format!("{call} failed with {result:?}")))
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: it was made by NVRTC, and is destroyed once.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// A cubin, since a driver refuses PTX from an NVRTC that is newer than itself. NVRTC must be loaded.
pub fn compile(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let (source, target) =
        (CString::new(source)?, CString::new(format!("--gpu-architecture=sm_{architecture}"))?);
    // Multiplies and adds stay apart, so that a kernel rounds as the CPU does.
    let options = [target.as_ptr(), c"--std=c++17".as_ptr(), c"--fmad=false".as_ptr()];
    let (mut program, mut len) = (ptr::null_mut(), 0);
    // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC gave for it.
    unsafe {
        check(
            "nvrtcCreateProgram",
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            ),
        )?;
        let program = Program(program);
        if let Err(error) = check(
            "nvrtcCompileProgram",
            sys::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr()),
        ) {
            check("nvrtcGetProgramLogSize", sys::nvrtcGetProgramLogSize(program.0, &mut len))?;
            let mut log = vec![0u8; len + 1];
            check("nvrtcGetProgramLog", sys::nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast()))?;
            let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy();
            return Err(error.reword(|why| {
                format!("a kernel does not compile for sm_{architecture}: {why}\n{}", log.trim_end())
            }));
        }
        check("nvrtcGetCUBINSize", sys::nvrtcGetCUBINSize(program.0, &mut len))?;
        let mut image = vec![0u8; len];
        check("nvrtcGetCUBIN", sys::nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast())).map(|()| image)
    }
}

/// [`compile`], through a cache whose files hold their source and a checksum, so that a wrong one is never used.
pub fn cached(folder: &Path, source: &str, architecture: u32) -> Result<Vec<u8>> {
    let path = folder.join(format!("{:08x}-sm_{architecture}.cubin", crc32fast::hash(source.as_bytes())));
    let kept = fs::read(&path).unwrap_or_default();
    if let Some((checksum, image)) = kept.strip_prefix(source.as_bytes()).and_then(<[u8]>::split_first_chunk)
        && *checksum == crc32fast::hash(image).to_le_bytes()
    {
        return Ok(image.to_vec());
    }
    let (image, partial) =
        (compile(source, architecture)?, path.with_extension(std::process::id().to_string()));
    let content = [source.as_bytes(), &crc32fast::hash(&image).to_le_bytes(), &image].concat();
    // A cache that cannot be written costs only the next run a second.
    if fs::create_dir_all(folder)
        .and_then(|()| fs::write(&partial, content))
        .and_then(|()| fs::rename(&partial, &path))
        .is_err()
    {
        _ = fs::remove_file(&partial);
    }
    Ok(image)
}
