//! The one listing of NCCL's entry points, and the table of function pointers that derives from it.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use super::{CommConfig, NcclId, OpCode, RawComm, RawStream, Residence, ResultCode, TypeCode};

/// Calls the macro `$derive` with every entry point that nccl-stub's CPU table has, each as
/// `rust_name cSymbol(argument: Type, ..) -> Type;`, in three sections:
///
/// - `required`: every supported NCCL has it.
/// - `optional`: newer, so a library may lack it.
/// - `exported`: offered by nccl-stub's drop-in, and not in a [`Table`].
///
/// The caller imports the types, from `abi` and `std::ffi`.
#[doc(hidden)]
#[macro_export]
macro_rules! nccl_entry_points {
    ($derive:ident) => {
        $derive! {
            required {
                get_version ncclGetVersion(version: *mut c_int) -> ResultCode;
                get_unique_id ncclGetUniqueId(id: *mut NcclId) -> ResultCode;
                get_error_string ncclGetErrorString(result: ResultCode) -> *const c_char;
                get_last_error ncclGetLastError(comm: RawComm) -> *const c_char;
                comm_init_rank ncclCommInitRank(comm: *mut RawComm, ranks: c_int, id: NcclId, rank: c_int)
                    -> ResultCode;
                comm_init_rank_config ncclCommInitRankConfig(
                    comm: *mut RawComm, ranks: c_int, id: NcclId, rank: c_int, config: *mut CommConfig) -> ResultCode;
                comm_init_all ncclCommInitAll(comms: *mut RawComm, ranks: c_int, devices: *const c_int) -> ResultCode;
                comm_finalize ncclCommFinalize(comm: RawComm) -> ResultCode;
                comm_destroy ncclCommDestroy(comm: RawComm) -> ResultCode;
                comm_abort ncclCommAbort(comm: RawComm) -> ResultCode;
                comm_get_async_error ncclCommGetAsyncError(comm: RawComm, state: *mut ResultCode) -> ResultCode;
                comm_count ncclCommCount(comm: RawComm, ranks: *mut c_int) -> ResultCode;
                comm_user_rank ncclCommUserRank(comm: RawComm, rank: *mut c_int) -> ResultCode;
                comm_cu_device ncclCommCuDevice(comm: RawComm, device: *mut c_int) -> ResultCode;
                all_reduce ncclAllReduce(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    op: OpCode, comm: RawComm, stream: RawStream) -> ResultCode;
                reduce ncclReduce(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    op: OpCode, root: c_int, comm: RawComm, stream: RawStream) -> ResultCode;
                broadcast ncclBroadcast(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    root: c_int, comm: RawComm, stream: RawStream) -> ResultCode;
                all_gather ncclAllGather(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    comm: RawComm, stream: RawStream) -> ResultCode;
                reduce_scatter ncclReduceScatter(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, op: OpCode, comm: RawComm, stream: RawStream) -> ResultCode;
                send ncclSend(send: *const c_void, count: usize, data_type: TypeCode, peer: c_int, comm: RawComm,
                    stream: RawStream) -> ResultCode;
                recv ncclRecv(recv: *mut c_void, count: usize, data_type: TypeCode, peer: c_int, comm: RawComm,
                    stream: RawStream) -> ResultCode;
                group_start ncclGroupStart() -> ResultCode;
                group_end ncclGroupEnd() -> ResultCode;
            }
            optional {
                red_op_create_pre_mul_sum ncclRedOpCreatePreMulSum(op: *mut OpCode, scalar: *mut c_void,
                    data_type: TypeCode, residence: Residence, comm: RawComm) -> ResultCode;
                red_op_destroy ncclRedOpDestroy(op: OpCode, comm: RawComm) -> ResultCode;
                comm_split ncclCommSplit(comm: RawComm, color: c_int, key: c_int, child: *mut RawComm,
                    config: *mut CommConfig) -> ResultCode;
                comm_shrink ncclCommShrink(comm: RawComm, excluded: *mut c_int, excluded_count: c_int,
                    child: *mut RawComm, config: *mut CommConfig, flags: c_int) -> ResultCode;
                mem_alloc ncclMemAlloc(buffer: *mut *mut c_void, bytes: usize) -> ResultCode;
                mem_free ncclMemFree(buffer: *mut c_void) -> ResultCode;
                comm_register ncclCommRegister(comm: RawComm, buffer: *mut c_void, bytes: usize,
                    registration: *mut *mut c_void) -> ResultCode;
                comm_deregister ncclCommDeregister(comm: RawComm, registration: *mut c_void) -> ResultCode;
                all_to_all ncclAlltoAll(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    comm: RawComm, stream: RawStream) -> ResultCode;
                gather ncclGather(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    root: c_int, comm: RawComm, stream: RawStream) -> ResultCode;
                scatter ncclScatter(send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
                    root: c_int, comm: RawComm, stream: RawStream) -> ResultCode;
            }
            exported {
                bcast ncclBcast(buffer: *mut c_void, count: usize, data_type: TypeCode, root: c_int, comm: RawComm,
                    stream: RawStream) -> ResultCode;
                comm_init_rank_scalable ncclCommInitRankScalable(comm: *mut RawComm, ranks: c_int, rank: c_int,
                    id_count: c_int, ids: *mut NcclId, config: *mut CommConfig) -> ResultCode;
                comm_get_unique_id ncclCommGetUniqueId(comm: RawComm, id: *mut NcclId) -> ResultCode;
                comm_grow ncclCommGrow(comm: RawComm, ranks: c_int, id: *const NcclId, rank: c_int,
                    grown: *mut RawComm, config: *mut CommConfig) -> ResultCode;
                comm_revoke ncclCommRevoke(comm: RawComm, flags: c_int) -> ResultCode;
                comm_window_register ncclCommWindowRegister(comm: RawComm, buffer: *mut c_void, bytes: usize,
                    window: *mut RawWindow, flags: c_int) -> ResultCode;
                comm_window_deregister ncclCommWindowDeregister(comm: RawComm, window: RawWindow) -> ResultCode;
                group_simulate_end ncclGroupSimulateEnd(estimate: *mut SimInfo) -> ResultCode;
                all_reduce_config ncclAllReduceConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, op: OpCode, comm: RawComm, stream: RawStream, config: *const CallConfig)
                    -> ResultCode;
                reduce_config ncclReduceConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, op: OpCode, root: c_int, comm: RawComm, stream: RawStream,
                    config: *const CallConfig) -> ResultCode;
                broadcast_config ncclBroadcastConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, root: c_int, comm: RawComm, stream: RawStream, config: *const CallConfig)
                    -> ResultCode;
                all_gather_config ncclAllGatherConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, comm: RawComm, stream: RawStream, config: *const CallConfig) -> ResultCode;
                reduce_scatter_config ncclReduceScatterConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, op: OpCode, comm: RawComm, stream: RawStream, config: *const CallConfig)
                    -> ResultCode;
                all_to_all_config ncclAlltoAllConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, comm: RawComm, stream: RawStream, config: *const CallConfig) -> ResultCode;
                gather_config ncclGatherConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, root: c_int, comm: RawComm, stream: RawStream, config: *const CallConfig)
                    -> ResultCode;
                scatter_config ncclScatterConfig(send: *const c_void, recv: *mut c_void, count: usize,
                    data_type: TypeCode, root: c_int, comm: RawComm, stream: RawStream, config: *const CallConfig)
                    -> ResultCode;
            }
        }
    };
}

macro_rules! table {
    (
        required { $($name:ident $symbol:ident($($_a:ident: $type:ty),*) -> $result:ty;)* }
        optional { $($newer:ident $newer_symbol:ident($($_b:ident: $newer_type:ty),*) -> $newer_result:ty;)* }
        exported { $($_exported:tt)* }
    ) => {
        /// One library's entry points.
        #[derive(Clone, Copy, Debug)]
        pub struct Table {
            $(#[doc = stringify!($symbol)] pub $name: unsafe extern "C" fn($($type),*) -> $result,)*
            $(#[doc = stringify!($newer_symbol)]
            pub $newer: Option<unsafe extern "C" fn($($newer_type),*) -> $newer_result>,)*
        }

        impl Table {
            /// Fills a table by name, or gives the first required name that `find` lacks.
            ///
            /// # Safety
            /// Each address is that of a function with NCCL's signature for the name, and stays valid for good.
            #[allow(clippy::missing_transmute_annotations, reason = "the field gives the type")]
            pub unsafe fn fill(find: impl Fn(&str) -> Option<NonNull<c_void>>) -> Result<Self, &'static str> {
                // SAFETY: the caller vouches for the signatures, and an absent optional function is `None`.
                unsafe {
                    Ok(Self {
                        $($name: transmute(find(stringify!($symbol)).ok_or(stringify!($symbol))?),)*
                        $($newer: transmute(find(stringify!($newer_symbol))),)*
                    })
                }
            }

            /// The names of the optional entry points that this table lacks.
            pub fn absent(&self) -> Vec<&'static str> {
                [$(self.$newer.is_none().then_some(stringify!($newer_symbol))),*].into_iter().flatten().collect()
            }
        }
    };
}

nccl_entry_points!(table);
