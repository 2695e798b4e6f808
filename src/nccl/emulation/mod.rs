//! NCCL's C interface, implemented on this crate. The drop-in library exports these functions. `NcclStub` also falls
//! back to them, with the backend held to the CPU, where NVIDIA's library cannot be used.
//!
//! Each entry point is a plain function in one of these files, and returns an [`outcome::Outcome`].
//! [`exports`] wraps them all in C's calling convention.
//!
//! A call that moves data starts in `transfer`, which finds the communicator through `handles` and builds a task. A
//! blocking collective on host memory runs there and then. Any other call is added to a `group`, alone if none is open.
//! `launch` then gives the group's tasks to the executor, or through `forwarding` to NVIDIA's library.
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

/// The entry points in C's calling convention, under the names that [`nccl_entry_points`](crate::nccl_entry_points)
/// and the listings of forwarded and added entry points give them.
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
                // SAFETY: this function's caller vouches for the pointers.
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
