//! Reads a shared library's file before the system's loader does, because the loader crashes on a damaged file.

use std::env::consts::ARCH;
use std::fmt::Display;
use std::fs::{self, File};
use std::path::Path;

use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Architecture, Endianness, FileKind, Object, ObjectKind, ObjectSymbol, ReadCache, elf};

#[cfg(target_pointer_width = "64")]
type Header = elf::FileHeader64<Endianness>;
#[cfg(not(target_pointer_width = "64"))]
type Header = elf::FileHeader32<Endianness>;

/// Checks that `path` is a whole shared library for this machine, and says whether it defines `symbol`.
pub(super) fn inspect(path: &Path, symbol: &str) -> Result<bool, String> {
    // Asked before the file is opened, because opening a named pipe would block.
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    let len = metadata.len();
    if !metadata.is_file() {
        return Err(if metadata.is_dir() { "it is a folder, not a file" } else { "it is not a regular file" }.into());
    }
    if len == 0 {
        return Err("the file is empty".into());
    }
    let data = &ReadCache::new(File::open(path).map_err(|error| error.to_string())?);
    match FileKind::parse(data) {
        Ok(FileKind::Elf32) if Header::is_type_64_sized() => return Err(foreign("a 32-bit machine")),
        Ok(FileKind::Elf64) if !Header::is_type_64_sized() => return Err(foreign("a 64-bit machine")),
        Ok(FileKind::Elf32 | FileKind::Elf64) => {}
        _ => return Err("it is not an ELF shared library".into()),
    }

    let file = object::read::elf::ElfFile::<Header, _>::parse(data).map_err(|error| damaged(len, error))?;
    if native_architecture().is_some_and(|native| native != file.architecture()) {
        return Err(foreign(&format!("{:?}", file.architecture())));
    }
    if file.kind() != ObjectKind::Dynamic {
        return Err("it is an ELF file, but not a shared library".into());
    }
    let endian = file.endian();
    let mut segments = file.elf_program_headers().iter().map(|segment| segment.file_range(endian));
    if segments.any(|(start, size)| start.saturating_add(size) > len) {
        return Err(damaged(len, "a segment ends past the end"));
    }
    // A download into a file of full length leaves zeros where the section table, which comes last, should be.
    let sections = file.elf_section_table();
    if !sections.is_empty() && !sections.iter().any(|section| section.sh_type(endian) == elf::SHT_DYNSYM) {
        return Err(damaged(len, "it has no symbol table"));
    }
    Ok(file.dynamic_symbols().any(|found| !found.is_undefined() && found.name() == Ok(symbol)))
}

fn damaged(len: u64, detail: impl Display) -> String {
    format!("the file is truncated or damaged at {len} bytes: {detail}")
}

fn foreign(architecture: &str) -> String {
    format!("it was built for {architecture}, and this process is {ARCH}")
}

/// This process's architecture. `None` where NVIDIA ships no NCCL, which leaves the check to the system's loader.
fn native_architecture() -> Option<Architecture> {
    match ARCH {
        "x86_64" => Some(Architecture::X86_64),
        "aarch64" => Some(Architecture::Aarch64),
        "powerpc64" => Some(Architecture::PowerPc64),
        _ => None,
    }
}
