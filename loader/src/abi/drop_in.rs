//! What nccl-stub's drop-in exports beyond NCCL's names, and the macro that lists all of its exports.

use std::ffi::{c_char, c_int, c_void};

use super::{ResultCode, Team};

/// What the drop-in's marker holds: this crate's version, as a C string.
pub const DROP_IN_VERSION: [u8; 32] = {
    let version = env!("CARGO_PKG_VERSION").as_bytes();
    let mut text = [0; 32];
    text.split_at_mut(version.len()).0.copy_from_slice(version);
    text
};

/// A type that an entry point returns.
pub trait Answer {
    /// What a call that fails with `code` returns.
    fn failed(code: ResultCode) -> Self;

    /// How the call that gave this ended, as far as it shows.
    fn code(&self) -> ResultCode {
        ResultCode::SUCCESS
    }
}

impl Answer for ResultCode {
    fn failed(code: ResultCode) -> Self {
        code
    }

    fn code(&self) -> ResultCode {
        *self
    }
}

impl Answer for () {
    fn failed(_: ResultCode) {}
}

/// A number that is no rank and no count.
impl Answer for c_int {
    fn failed(_: ResultCode) -> Self {
        -1
    }
}

impl Answer for Team {
    fn failed(_: ResultCode) -> Self {
        Self { ranks: 0, rank: -1, stride: 0 }
    }
}

impl Answer for *const c_char {
    fn failed(code: ResultCode) -> Self {
        code.describe().as_ptr()
    }
}

/// A C program's reducer: it folds `count` elements of `next` into `total`.
pub type Fold = unsafe extern "C" fn(total: *mut c_void, next: *const c_void, count: usize, context: *mut c_void);

/// Like [`nccl_entry_points`](crate::nccl_entry_points), for the functions of `nccl_stub.h`.
#[doc(hidden)]
#[macro_export]
macro_rules! nccl_stub_entry_points {
    ($derive:ident) => {
        $derive! {
            added {
                stub_local_rank ncclStubLocalRank(rank: *mut c_int) -> ResultCode;
                stub_comm_init_from_env ncclStubCommInitFromEnv(comm: *mut RawComm, config: *mut CommConfig)
                    -> ResultCode;
                stub_comm_backend ncclStubCommBackend(comm: RawComm, backend: *mut c_int, reason: *mut *const c_char)
                    -> ResultCode;
                stub_comm_faulty_rank ncclStubCommFaultyRank(comm: RawComm, rank: *mut c_int) -> ResultCode;
                stub_comm_shrink ncclStubCommShrink(comm: RawComm, survivors: *mut RawComm, config: *mut CommConfig)
                    -> ResultCode;
                stub_red_op_create ncclStubRedOpCreate(op: *mut OpCode, fold: Option<Fold>, context: *mut c_void,
                    element_size: usize, comm: RawComm) -> ResultCode;
            }
        }
    };
}

/// Calls the macro `$export` for all that the drop-in exports, with a prefix for the names and then a listing's
/// functions. NCCL's own each have a twin, which profilers call after replacing the first.
#[doc(hidden)]
#[macro_export]
macro_rules! nccl_drop_in_exports {
    ($export:ident) => {
        $crate::nccl_drop_in_exports!($export $);
    };
    // A macro that declares another must be handed the dollar sign for it.
    ($export:ident $d:tt) => {
        macro_rules! alone {
            ($d($d section:ident { $d($d functions:tt)* })*) => {$d($export!("" $d($d functions)*);)*};
        }
        macro_rules! with_twins {
            ($d($d section:ident { $d($d functions:tt)* })*) => {$d(
                $export!("" $d($d functions)*);
                $export!("p" $d($d functions)*);
            )*};
        }
        $crate::nccl_entry_points!(with_twins);
        $crate::nccl_forwarded_entry_points!(with_twins);
        $crate::nccl_stub_entry_points!(alone);
    };
}
