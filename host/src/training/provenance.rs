//! Which build of each plugin a run uses.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::registry::Entry;

/// From `model mlp` to `0.1.0, crc32 1a2b3c4d`. A component that is part of the program has only its version.
pub type Provenance = BTreeMap<String, String>;

pub fn of(entries: &[&Entry]) -> Provenance {
    let build = |entry: &Entry| match entry.path.as_deref().and_then(checksum) {
        Some(checksum) => format!("{}, crc32 {checksum:08x}", entry.version),
        None => entry.version.clone(),
    };
    entries.iter().map(|entry| (format!("{} {}", entry.kind, entry.name), build(entry))).collect()
}

fn checksum(path: &Path) -> Option<u32> {
    let (mut file, mut hasher, mut block) =
        (File::open(path).ok()?, crc32fast::Hasher::new(), vec![0; 1 << 16]);
    loop {
        match file.read(&mut block).ok()? {
            0 => return Some(hasher.finalize()),
            len => hasher.update(&block[..len]),
        }
    }
}

/// Those that both have. One that came or went is a change to the config.
pub fn changes<'a>(old: &'a Provenance, new: &'a Provenance) -> impl Iterator<Item = String> + 'a {
    let change = |(name, was): (&String, &String)| {
        new.get(name).filter(|is| *is != was).map(|is| format!("the {name}: {was} -> {is}"))
    };
    old.iter().filter_map(change)
}
