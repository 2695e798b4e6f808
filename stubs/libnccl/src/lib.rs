//! `libnccl.so.2`: nccl-stub's CPU table, exported under NCCL's names.

use std::ffi::{c_char, c_int, c_void};

use nccl_stub::abi::*;
use nccl_stub::cpu_table;

/// Tells nccl-stub's loader that this is not NVIDIA's library. It holds our own version, as a C string.
#[unsafe(export_name = "nccl_stub_drop_in")]
static MARKER: [u8; 32] = {
    let (mut text, version) = ([0; 32], env!("CARGO_PKG_VERSION").as_bytes());
    text.split_at_mut(version.len()).0.copy_from_slice(version);
    text
};

/// Exports a function under its name, and under the twin that profilers call after replacing the first.
macro_rules! export {
    ($symbol:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        const _: () = {
            #[unsafe(export_name = stringify!($symbol))]
            unsafe extern "C" fn plain($($argument: $type),*) -> $result $body

            #[unsafe(export_name = concat!("p", stringify!($symbol)))]
            unsafe extern "C" fn twin($($argument: $type),*) -> $result $body
        };
    };
}

macro_rules! supported {
    ($($section:ident { $($name:ident $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)* })*) => {$($(
        export!($symbol($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps NCCL's contract, which is the table's.
            unsafe { cpu_table::$name($($argument),*) }
        });
    )*)*};
}

nccl_stub::nccl_entry_points!(supported);

/// Exports functions that refuse. They read no argument, which C's calling conventions allow.
macro_rules! unsupported {
    ($($what:literal -> $result:ty = $value:expr, [$($symbol:ident)*];)*) => {$($(
        export!($symbol() -> $result {
            cpu_table::refuse(stringify!($symbol), $what);
            $value
        });
    )*)*};
}

/// `ncclTeam_t`: a size, a rank and a stride.
#[repr(C)]
struct Team([c_int; 3]);

const REFUSED: ResultCode = ResultCode::INVALID_USAGE;

unsupported! {
    "suspending or counting GPU memory" -> ResultCode = REFUSED, [ncclCommSuspend ncclCommResume ncclCommMemStats];
    "one-sided calls" -> ResultCode = REFUSED, [
        ncclWinGetUserPtr ncclPutSignal ncclSignal ncclWaitSignal
    ];
    "encryption" -> ResultCode = REFUSED, [ncclSetEncryption];
    "NCCL's parameters" -> ResultCode = REFUSED, [
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
    ];
    "NCCL's parameters" -> () = (), [ncclParamDumpAll];
    "the device API" -> ResultCode = REFUSED, [
        ncclCommQueryProperties ncclDevCommCreate ncclDevCommDestroy
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
        ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
    ];
    // These have no result code, so they give a team of no ranks, or a number that is no rank and no count.
    "the device API" -> Team = Team([0, -1, 0]), [ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem];
    "the device API" -> c_int = -1, [ncclTeamRankToLsa ncclTeamRankToWorld ncclLLA2ACalcSlots];
}

// These ask for `NCCL_DEBUG` to be read again, and it is read at every failure.
export!(ncclResetDebugInit() -> () {});
export!(ncclResetDebugInitInternal() -> () {});
