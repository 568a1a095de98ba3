//! Reads what a shared library says of itself, without running any of it.

use std::fs::File;
use std::path::Path;

use object::read::ReadCache;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Architecture, Endianness, FileKind, Object, ObjectKind, ObjectSection, elf};
use sconce_plugin::internal::abi;

const ARCHITECTURE: Architecture =
    if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };

pub struct Library {
    /// The text of its record section.
    pub records: String,
    /// The libraries that it links.
    pub needed: Vec<String>,
}

/// The error is one line that says why the file cannot be loaded.
pub fn read(path: &Path) -> Result<Library, String> {
    let unreadable = |cause| format!("it cannot be read: {cause}");
    let metadata = path.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err("it is not a file".to_owned());
    }
    let data = ReadCache::new(File::open(path).map_err(unreadable)?);
    match FileKind::parse(&data) {
        Ok(FileKind::Elf64) => {}
        Ok(FileKind::Elf32) => return Err("it is a 32-bit library".to_owned()),
        _ => return Err("it is not a shared library".to_owned()),
    }
    let damaged = || "it is truncated or damaged".to_owned();
    let file = ElfFile64::<Endianness, _>::parse(&data).map_err(|_| damaged())?;
    if file.architecture() != ARCHITECTURE {
        return Err(format!("it is built for {:?}, not {ARCHITECTURE:?}", file.architecture()));
    }
    if file.kind() != ObjectKind::Dynamic {
        return Err("it is not a shared library".to_owned());
    }
    // The loader would map a segment that runs past the end, and the process would die on touching it.
    let mut ranges = file.elf_program_headers().iter().map(|segment| segment.file_range(file.endian()));
    if ranges.any(|(start, len)| start.saturating_add(len) > metadata.len()) {
        return Err(damaged());
    }

    let records = file.section_by_name(abi::RECORD_SECTION).map(|section| section.data()).transpose();
    let records =
        String::from_utf8_lossy(records.map_err(|_| damaged())?.unwrap_or_default()).replace('\0', "");
    let dynamic = file.elf_dynamic_table().map_err(|_| damaged())?;
    let needed = dynamic.iter().filter(|entry| entry.tag == elf::DT_NEEDED);
    let needed =
        needed.map(|entry| dynamic.string(entry).map(|name| String::from_utf8_lossy(name).into_owned()));
    Ok(Library { records, needed: needed.collect::<Result<_, _>>().map_err(|_| damaged())? })
}
