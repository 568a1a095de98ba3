//! Finds or fetches libtorch's CUDA part, which must be of the same build as the CPU part that is loaded.

use std::fs;
use std::path::{Path, PathBuf};

use crate::find::{cache, python_package};
use crate::{LIBRARY, Result, VERSION, pip, staged};

/// The file that brings in all of CUDA.
pub const CUDA_LIBRARY: &str = "libtorch_cuda.so";

/// The folder of the libtorch that this process has loaded, if any.
pub fn loaded() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    Some(files.find(|file| file.ends_with(LIBRARY))?.ancestors().nth(2)?.to_owned())
}

fn cuda_cache() -> Option<PathBuf> {
    let mut name = cache()?.into_os_string();
    name.push("-cuda");
    Some(name.into())
}

/// The folder whose `lib/` has the CUDA part that goes with the libtorch in `folder`: that one itself, the cache, or the
/// active Python's PyTorch. It fails for a libtorch that has no such part anywhere.
pub fn find_cuda(folder: &Path) -> Result<Option<PathBuf>> {
    let has_cuda = |other: &PathBuf| other.join("lib").join(CUDA_LIBRARY).is_file();
    let build = |folder: &Path| fs::read_to_string(folder.join("version.py")).ok();
    if has_cuda(&folder.to_owned()) {
        return Ok(Some(folder.to_owned()));
    } else if !build(folder).is_some_and(|build| build.contains("+cu13")) {
        return Err(format!("the libtorch in {} was built without CUDA 13", folder.display()));
    }
    let suits = |other: &PathBuf| has_cuda(other) && build(other) == build(folder);
    Ok(cuda_cache().map(|cache| cache.join("torch")).filter(suits).or_else(|| python_package().filter(suits)))
}

/// Installs the whole of PyTorch into the cache, unless it is there.
pub fn fetch_cuda() -> Result<PathBuf> {
    let cache =
        cuda_cache().ok_or("there is no home folder to keep the CUDA libraries in: set SCONCE_HOME")?;
    staged(&cache, |staging| {
        eprintln!("Downloading the CUDA libraries (about 2.7 GB, once) into {}", cache.display());
        pip(|pip| {
            pip.args([
                "install",
                "--no-compile",
                "--only-binary",
                ":all:",
                "--no-warn-conflicts",
                &format!("torch=={VERSION}"),
                "--target",
            ])
            .arg(staging)
        })
    })?;
    Ok(cache.join("torch"))
}
