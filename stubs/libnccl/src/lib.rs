//! `libnccl.so.2`: NCCL's interface, served by NVIDIA's library where every rank can use it, and by the CPU engine
//! everywhere else.

use std::ffi::{c_char, c_int, c_void};

use nccl_stub::abi::*;
use nccl_stub::c_interface;

/// Tells nccl-stub's loader that this is not NVIDIA's library. It holds our own version, as a C string.
#[unsafe(export_name = "nccl_stub_drop_in")]
static MARKER: [u8; 32] = DROP_IN_VERSION;

/// Exports each function of a listing, with `$prefix` before its name.
macro_rules! export {
    ($prefix:literal $($name:ident $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!($prefix, stringify!($symbol)))]
            #[allow(clippy::unused_unit, reason = "the listing gives every function a result")]
            unsafe extern "C" fn exported($($argument: $type),*) -> $result {
                // SAFETY: the caller keeps NCCL's contract, which is the function's.
                unsafe { c_interface::$name($($argument),*) }
            }
        };
    )*};
}

nccl_stub::nccl_drop_in_exports!(export);
