//! Folders of links to a libtorch: one that builds use, and one beside a command.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::{LIBRARY, Libtorch, Result, failed};

impl Libtorch {
    /// Makes `folder` what `LIBTORCH` must name for a build on this libtorch. What is already right keeps its time.
    pub fn prepare_for_builds(&self, folder: &Path) -> Result<()> {
        let lib = folder.join("lib");
        fs::create_dir_all(&lib).map_err(failed("create", &lib))?;
        for part in ["include", &format!("lib/{LIBRARY}"), "lib/libc10.so"] {
            link(&self.folder.join(part), &folder.join(part))?;
        }
        // torch-sys always links `torch`, and the real one drags in all of CUDA. A linker script stands in.
        let (script, text) = (lib.join("libtorch.so"), "INPUT(-ltorch_cpu)\n");
        if !fs::read_to_string(&script).is_ok_and(|found| found == text) {
            fs::write(&script, text).map_err(failed("write", &script))?;
        }
        Ok(())
    }

    /// Has [`find`](crate::find) take this libtorch in `program`.
    pub fn place_beside(&self, program: &Path) -> Result<()> {
        link(&self.folder, &program.with_file_name("libtorch"))
    }
}

fn link(target: &Path, path: &Path) -> Result<()> {
    if !fs::read_link(path).is_ok_and(|found| found == target) {
        _ = fs::remove_file(path);
        symlink(target, path).map_err(failed("create", path))?;
    }
    Ok(())
}
