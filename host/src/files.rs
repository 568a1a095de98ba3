//! Writes files so that a reader sees the old one or the new one, never a part.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use sconce_plugin::{Error, Result};

/// A file that takes its name only when it is whole. Dropped before that, it is removed.
pub struct Replacement {
    path: PathBuf,
    partial: PathBuf,
}

impl Replacement {
    /// Fails as bad input: the place is the user's choice.
    pub fn create(path: &Path) -> Result<(Self, File)> {
        let refuse =
            |why: &dyn std::fmt::Display| Error::input(format!("cannot write {}: {why}", path.display()));
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(refuse(&"it exists, and is not a plain file"));
        }
        let mut name = OsString::from(".");
        name.extend([path.file_name().ok_or_else(|| refuse(&"it names no file"))?, ".partial".as_ref()]);
        let partial = path.with_file_name(name);
        let file = File::create(&partial).map_err(|cause| refuse(&cause))?;
        Ok((Self { path: path.to_owned(), partial }, file))
    }

    /// Flushes the file to disk and gives it its name.
    pub fn commit(self) -> Result<()> {
        sync(&self.partial)?;
        fs::rename(&self.partial, &self.path).map_err(|cause| Error::writing(&self.path, cause))
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.partial);
    }
}

pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let (replacement, mut file) = Replacement::create(path)?;
    file.write_all(content.as_ref()).map_err(|cause| Error::writing(path, cause))?;
    replacement.commit()
}

/// Makes a folder that the user chose, and those above it.
pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path)
        .map_err(|cause| Error::input(format!("cannot create {}: {cause}", path.display())))
}

/// Flushes a file, or a folder's list of names, to disk.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(|cause| Error::writing(path, cause))
}

/// Removes a file, a link or a whole folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    };
    removed.map_err(|cause| Error::failure(format!("cannot remove {}: {cause}", path.display())))
}
