//! `--preload`: has the ranks use the drop-in wherever they would use NVIDIA's `libnccl`.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, path};

use crate::nccl::abi::DROP_IN_MARKER;
use crate::{Error, Result};

/// Returns the environment variables that preload the drop-in, given its file or its folder.
pub(super) fn variables(drop_in: &Path) -> Result<[(&'static str, OsString); 2]> {
    if !cfg!(target_os = "linux") {
        return Err(Error::config("--preload needs Linux"));
    }
    let file = if drop_in.is_dir() { drop_in.join("libnccl.so.2") } else { drop_in.to_owned() };
    let file = path::absolute(&file).unwrap_or(file);
    check_drop_in(&file).map_err(|cause| Error::config(format_args!("cannot preload {}: {cause}", file.display())))?;
    // The folder serves programs that open `libnccl.so`, a name that a preloaded library does not answer to.
    let folder = file.parent().unwrap_or(&file);
    Ok([with_first("LD_PRELOAD", &file), with_first("LD_LIBRARY_PATH", folder)])
}

/// Says why `file` cannot be preloaded, if it cannot. The system's loader would only warn, and the program would then
/// run without the drop-in.
fn check_drop_in(file: &Path) -> Result<(), String> {
    if !file.is_file() {
        return Err(
            "there is no such file. Give --preload=FOLDER a folder that stubs/libnccl/install has filled".into()
        );
    }
    if file.to_string_lossy().contains([' ', ':', ';']) {
        return Err("the system's loader would split its path at the space, colon or semicolon".into());
    }
    let bytes = fs::read(file).map_err(|cause| cause.to_string())?;
    let marker = DROP_IN_MARKER.as_bytes();
    let is_drop_in = bytes.starts_with(b"\x7fELF") && bytes.windows(marker.len()).any(|run| run == marker);
    if !is_drop_in {
        return Err("it is not nccl-stub's drop-in".into());
    }
    Ok(())
}

/// Returns `variable`, a list of paths, with its present value behind `first`.
fn with_first(variable: &'static str, first: &Path) -> (&'static str, OsString) {
    let mut list = OsString::from(first);
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        list.push(":");
        list.push(rest);
    }
    (variable, list)
}
