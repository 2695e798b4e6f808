//! NCCL's C interface over this crate: what the drop-in exports, and with the backend held to the CPU, what `NcclStub`
//! falls back to.
//!
//! Each entry point is a plain function in one of these files, which returns an [`outcome::Outcome`].
//! [`exports`] wraps them all in C's calling convention.
#![allow(unsafe_code)]

mod additions;
mod allocation;
mod arguments;
mod comm;
mod entry;
mod forwarding;
mod group;
mod handles;
mod joining;
mod launch;
mod library;
mod lifecycle;
mod management;
mod outcome;
mod owned;
mod passed_on;
mod resources;
mod transfer;

pub(crate) use joining::with_settings;
pub(crate) use lifecycle::late_rank;
pub(crate) use outcome::last_error;

/// The functions, under the names that [`nccl_entry_points`](crate::nccl_entry_points) and its two kin give them.
pub mod exports {
    use std::ffi::{c_char, c_int, c_void};

    use super::entry::guarded;
    use crate::nccl::abi::*;

    mod calls {
        pub(super) use crate::nccl::emulation::{
            additions::*, allocation::*, entry::*, group::*, joining::*, lifecycle::*, passed_on::*, resources::*,
            transfer::*,
        };
    }

    macro_rules! functions {
        ($($section:ident { $($name:ident $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)* })*) => {$($(
            #[doc = concat!("`", stringify!($symbol), "`.\n\n# Safety\nPointers are null, or as NCCL needs them.")]
            #[inline]
            #[allow(unused_unsafe, clippy::redundant_closure, clippy::unused_unit, reason = "only some calls need them")]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                // SAFETY: passed on to the caller.
                guarded(stringify!($symbol), || unsafe { calls::$name($($argument),*) })
            }
        )*)*};
    }

    macro_rules! table {
        (
            required { $($name:ident $symbol:ident $arguments:tt -> $result:ty;)* }
            optional { $($newer:ident $newer_symbol:ident $newer_arguments:tt -> $newer_result:ty;)* }
            exported $exported:tt
        ) => {
            pub(crate) static TABLE: Table = Table { $($name,)* $($newer: Some($newer),)* };
        };
    }

    crate::nccl_entry_points!(functions);
    crate::nccl_forwarded_entry_points!(functions);
    crate::nccl_stub_entry_points!(functions);
    crate::nccl_entry_points!(table);
}
