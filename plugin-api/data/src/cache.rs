//! Keeps what was converted in files that are mapped, so that ranks share it and a second run skips the work.

use std::cell::RefCell;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sconce_plugin::{Error, Result, Tensors, tracing};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const ENTRY: &str = "sconce.cache";

/// A path with its length, its inode and its times of change; none if nothing was there.
type Stamp = (PathBuf, Option<[i64; 5]>);

fn stamp(path: &Path) -> Stamp {
    let facts = |found: fs::Metadata| {
        [found.len() as i64, found.ino() as i64, found.mtime(), found.ctime(), found.ctime_nsec()]
    };
    (path.to_owned(), path.metadata().ok().map(facts))
}

/// The files and folders that a conversion looked at.
#[derive(Default)]
pub struct Seen(RefCell<Vec<Stamp>>);

impl Seen {
    /// Notes a path before it is read.
    pub fn note(&self, path: impl Into<PathBuf>) -> PathBuf {
        let path = path.into();
        self.0.borrow_mut().push(stamp(&path));
        path
    }

    /// The same, and gives it only if something is there.
    pub fn existing(&self, path: impl Into<PathBuf>) -> Option<PathBuf> {
        Some(self.note(path)).filter(|path| path.exists())
    }
}

#[derive(Deserialize, Serialize)]
struct Entry<T> {
    basis: String,
    files: Vec<Stamp>,
    value: T,
}

/// What `make` gives, from the cache unless `basis` or a file that it saw has changed. Each `slot` has one file.
pub fn cached<T: Serialize + DeserializeOwned>(
    slot: &str,
    basis: &str,
    make: impl FnOnce(&Seen) -> Result<(T, Tensors)>,
) -> Result<(T, Tensors)> {
    let (mut hasher, seen) = (DefaultHasher::new(), Seen::default());
    slot.hash(&mut hasher);
    let basis = format!("{} {slot} {basis}", env!("CARGO_PKG_VERSION"));
    let path = sconce_libtorch::home()
        .unwrap_or_else(std::env::temp_dir)
        .join(format!("cache/{:016x}.safetensors", hasher.finish()));
    let read = || {
        let (tensors, metadata) = sconce_tensor_file::read(&path, None).ok()?;
        let entry: Entry<T> = serde_json::from_str(metadata.get(ENTRY)?).ok()?;
        (entry.basis == basis && entry.files.iter().all(|file| stamp(&file.0) == *file))
            .then_some((entry.value, tensors))
    };
    // Of ranks that start together, one converts and the others wait for it.
    let lock = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| File::create(path.with_extension("lock")));
    let _lock = lock.inspect(|lock| _ = lock.lock());
    if let Some(found) = read() {
        tracing::info!("using the conversion in {}", path.display());
        return Ok(found);
    }

    let (value, tensors) = make(&seen)?;
    let (entry, partial) =
        (Entry { basis: basis.clone(), files: seen.0.into_inner(), value }, path.with_extension("partial"));
    let write = || -> Result<(), Error> {
        let file = File::create(&partial)?;
        sconce_tensor_file::write(&file, &partial, &tensors, &[(ENTRY, serde_json::to_string(&entry)?)])?;
        Ok(file.sync_data().and_then(|()| fs::rename(&partial, &path))?)
    };
    if let Err(why) = write() {
        _ = fs::remove_file(&partial);
        tracing::warn!(
            "cannot keep the converted data in {}, so this process holds its own copy: {why}",
            path.display()
        );
    }
    Ok(read().unwrap_or((entry.value, tensors)))
}
