//! Tries each candidate file until one is a usable NCCL.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::Arc;

use super::library::Library;
use super::{Attempt, Nccl, Origin, Search, elf, places};
use crate::abi::{DROP_IN_MARKER, ResultCode, Table, Version};

/// The first version whose init can be given a deadline.
const OLDEST: Version = Version::new(2, 14, 3);
const GET_VERSION: &str = "ncclGetVersion";
const IS_DROP_IN: &str = "it is nccl-stub's drop-in, not NVIDIA's NCCL";

/// The first usable library, whose attempt is then the last of `attempts`.
pub(super) fn first_usable(search: &Search, attempts: &mut Vec<Attempt>) -> Result<Nccl, String> {
    for (origin, path) in places::candidates(search) {
        let exists = origin == Origin::Process || path.symlink_metadata().is_ok();
        let outcome = if exists { load(origin, &path) } else { Err("no such file".into()) };
        attempts.push(Attempt { origin, path, exists, failure: outcome.as_ref().err().cloned() });
        if outcome.is_ok() {
            return outcome;
        }
    }
    let refused = attempts.iter().filter(|attempt| attempt.exists || attempt.origin == Origin::Explicit);
    let refused: Vec<_> = refused.map(ToString::to_string).collect();
    Err(if refused.is_empty() {
        format!("no libnccl.so.2 was found in this process or in {} pip, conda and system folders", attempts.len())
    } else {
        format!("no usable NCCL library: {}", refused.join("; "))
    })
}

fn load(origin: Origin, path: &Path) -> Result<Nccl, String> {
    let library = if origin == Origin::Process {
        Library::held(path).ok_or("it was unloaded during the search")?
    } else {
        // Once loaded, the drop-in would answer to NCCL's name for every later library that needs it.
        if elf::inspect(path, DROP_IN_MARKER)? {
            return Err(IS_DROP_IN.into());
        }
        // SAFETY: the user installed or named this file as NCCL, and it is a whole library for this machine.
        unsafe { Library::open(path) }?
    };
    if library.symbol(DROP_IN_MARKER).is_some() {
        return Err(IS_DROP_IN.into());
    }
    library.bind_own_calls(GET_VERSION)?;
    // The version comes first, since it explains missing entry points better than their names do.
    let version = version(&library)?;
    if version < OLDEST {
        return Err(format!("it is NCCL {version}, and {OLDEST} or newer is needed"));
    }
    // SAFETY: no NCCL release has changed a signature, and the library is never unloaded.
    let table = unsafe { Table::fill(|name| library.symbol(name)) };
    let table = table.map_err(|name| format!("it is NCCL {version}, but lacks {name}"))?;
    Ok(Nccl { table, version, path: path.to_owned(), library: Arc::new(library) })
}

fn version(library: &Library) -> Result<Version, String> {
    let address = library.symbol(GET_VERSION).ok_or_else(|| format!("it lacks {GET_VERSION}"))?;
    let mut code = 0;
    // SAFETY: this is the signature of `ncclGetVersion` in every release.
    let result = unsafe {
        let get_version: unsafe extern "C" fn(*mut std::ffi::c_int) -> ResultCode = std::mem::transmute(address);
        get_version(&mut code)
    };
    match result {
        ResultCode::SUCCESS => Ok(Version::from_code(code)),
        ResultCode(other) => Err(format!("its {GET_VERSION} failed with code {other}")),
    }
}
