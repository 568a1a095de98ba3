//! Which build of each plugin a run uses.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::registry::Entry;

/// The build of one component.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Build {
    /// The version of its crate.
    pub version: String,
    /// The checksum of its library, in hexadecimal. A component that is part of the program has none.
    pub crc32: Option<String>,
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.version)?;
        self.crc32.iter().try_for_each(|checksum| write!(f, ", crc32 {checksum}"))
    }
}

/// By kind and name, as in `model mlp`.
pub type Provenance = BTreeMap<String, Build>;

pub fn of(entries: &[&Entry]) -> Provenance {
    let (mut checksums, mut builds) = (HashMap::new(), Provenance::new());
    for Entry { kind, name, version, path, .. } in entries {
        let crc32 = path.as_ref().and_then(|path| *checksums.entry(path).or_insert_with(|| checksum(path)));
        let build = Build { version: version.clone(), crc32: crc32.map(|crc32| format!("{crc32:08x}")) };
        builds.insert(format!("{kind} {name}"), build);
    }
    builds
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
    let change = |(name, was): (&String, &Build)| {
        new.get(name).filter(|is| *is != was).map(|is| format!("the {name}: {was} -> {is}"))
    };
    old.iter().filter_map(change)
}
