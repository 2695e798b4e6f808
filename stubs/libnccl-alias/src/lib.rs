//! The wheel's `libnccl.so`, which passes every call to the `libnccl.so.2` beside it.
//!
//! A wheel cannot hold a link, and a copy would make it half as large again. Linkers need this name for `-lnccl`, and
//! cudarc opens no other.
#![cfg(target_os = "linux")]

use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;
use nccl_stub_loader::abi::*;

/// Tells nccl-stub's loader that this is not NVIDIA's library. It holds our own version, as a C string.
#[unsafe(export_name = "nccl_stub_drop_in")]
static MARKER: [u8; 32] = DROP_IN_VERSION;

// SAFETY: the drop-in runs no code when it is loaded.
static DROP_IN: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("$ORIGIN/libnccl.so.2") }.ok());

/// Exports each function of a listing, with `$prefix` before its name.
macro_rules! export {
    ($prefix:literal $($name:ident $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[allow(clippy::unused_unit, reason = "the listing gives every function a result")]
        const _: () = {
            type Function = unsafe extern "C" fn($($type),*) -> $result;

            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
                // SAFETY: the drop-in's exports come from the same listing, and it is never unloaded.
                unsafe { DROP_IN.as_ref()?.get(stringify!($symbol)) }.ok().map(|symbol| *symbol)
            });

            #[unsafe(export_name = concat!($prefix, stringify!($symbol)))]
            unsafe extern "C" fn exported($($argument: $type),*) -> $result {
                match *FUNCTION {
                    // SAFETY: the caller keeps NCCL's contract, which is the function's.
                    Some(function) => unsafe { function($($argument),*) },
                    None => Answer::failed(ResultCode::SYSTEM_ERROR),
                }
            }
        };
    )*};
}

nccl_stub_loader::nccl_drop_in_exports!(export);
