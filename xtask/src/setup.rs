//! Makes `.libtorch`, the folder that builds compile and link against.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Error, Result, bail};
use sconce_libtorch::{LIBRARY, Libtorch};

/// Checks the prerequisites, fetches libtorch unless it is found, and points `.libtorch` at it.
pub fn setup() -> Result<Libtorch> {
    sconce_libtorch::check_platform().map_err(Error::msg)?;
    let compiler = env::var("CXX").unwrap_or_else(|_| "c++".to_owned());
    let program = compiler.split_whitespace().next().unwrap_or_default();
    if !Command::new(program).arg("--version").output().is_ok_and(|output| output.status.success()) {
        bail!(
            "a C++ compiler is needed, and `{compiler}` does not run: install one (Debian and Ubuntu: `apt \
             install g++`), or set CXX"
        );
    }
    let libtorch = match sconce_libtorch::find().map_err(Error::msg)? {
        Some(found) if found.folder.join("include").is_dir() => found,
        _ => sconce_libtorch::fetch().map_err(Error::msg)?,
    };

    let folder = crate::root().join(".libtorch");
    let lib = folder.join("lib");
    fs::create_dir_all(&lib).with_context(|| format!("cannot create {}", lib.display()))?;
    for part in ["include", &format!("lib/{LIBRARY}"), "lib/libc10.so"] {
        link(&libtorch.folder.join(part), &folder.join(part))?;
    }
    // torch-sys always links `torch`, and the real one drags in all of CUDA. A linker script stands in.
    let (script, text) = (lib.join("libtorch.so"), "INPUT(-ltorch_cpu)\n");
    if !fs::read_to_string(&script).is_ok_and(|found| found == text) {
        fs::write(&script, text).with_context(|| format!("cannot write {}", script.display()))?;
    }
    Ok(libtorch)
}

/// Makes `path` a link to `target`, leaving it alone if it is one already.
pub fn link(target: &Path, path: &Path) -> Result<()> {
    if !fs::read_link(path).is_ok_and(|found| found == target) {
        _ = fs::remove_file(path);
        symlink(target, path).with_context(|| format!("cannot create {}", path.display()))?;
    }
    Ok(())
}
