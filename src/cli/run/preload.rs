//! `--preload`: has the ranks use the drop-in wherever they would use NVIDIA's `libnccl`.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, path};

use crate::nccl::abi::DROP_IN_MARKER;
use crate::{Error, Result};

/// The variables for the ranks, given the drop-in's file or its folder.
///
/// The system's loader only warns of a library that it cannot preload, and the program would then run without it.
pub(super) fn variables(drop_in: &Path) -> Result<[(&'static str, OsString); 2]> {
    if !cfg!(target_os = "linux") {
        return Err(Error::config("--preload needs Linux"));
    }
    let file = if drop_in.is_dir() { drop_in.join("libnccl.so.2") } else { drop_in.to_owned() };
    let file = path::absolute(&file).unwrap_or(file);
    let refusal = |cause: &str| Error::config(format_args!("cannot preload {}: {cause}", file.display()));
    if !file.is_file() {
        return Err(refusal(
            "there is no such file. Give --preload=FOLDER a folder that stubs/libnccl/install has filled",
        ));
    }
    if file.to_string_lossy().contains([' ', ':', ';']) {
        return Err(refusal("the system's loader would split its path at the space, colon or semicolon"));
    }
    let bytes = fs::read(&file).map_err(|cause| refusal(&cause.to_string()))?;
    let has_marker = || bytes.windows(DROP_IN_MARKER.len()).any(|window| window == DROP_IN_MARKER.as_bytes());
    if !bytes.starts_with(b"\x7fELF") || !has_marker() {
        return Err(refusal("it is not nccl-stub's drop-in"));
    }
    // The folder serves programs that open `libnccl.so`, a name that a preloaded library does not answer to.
    let folder = file.parent().unwrap_or(&file);
    Ok([with_first("LD_PRELOAD", &file), with_first("LD_LIBRARY_PATH", folder)])
}

fn with_first(variable: &'static str, first: &Path) -> (&'static str, OsString) {
    let mut list = OsString::from(first);
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        list.push(":");
        list.push(rest);
    }
    (variable, list)
}
