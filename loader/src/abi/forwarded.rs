//! The listing of the entry points that only NVIDIA's library can serve.

/// Like [`nccl_entry_points`](crate::nccl_entry_points), for the functions that nccl-stub's drop-in passes on to
/// NVIDIA's library. Structs that are only pointed to are `c_void`. The sections are:
///
/// - `of_library`: it takes no communicator.
/// - `of_communicator`: its first argument is a communicator, and it waits for no other rank.
/// - `special`: it needs more than that.
#[doc(hidden)]
#[macro_export]
macro_rules! nccl_forwarded_entry_points {
    ($derive:ident) => {
        $derive! {
            of_library {
                param_bind ncclParamBind(param: *mut c_void, key: *const c_char) -> ResultCode;
                param_get ncclParamGet(param: *mut c_void, value: *mut c_void, capacity: c_int, len: *mut c_int)
                    -> ResultCode;
                param_get_str ncclParamGetStr(param: *mut c_void, value: *mut c_void) -> ResultCode;
                param_get_i8 ncclParamGetI8(param: *mut c_void, value: *mut i8) -> ResultCode;
                param_get_i16 ncclParamGetI16(param: *mut c_void, value: *mut i16) -> ResultCode;
                param_get_i32 ncclParamGetI32(param: *mut c_void, value: *mut i32) -> ResultCode;
                param_get_i64 ncclParamGetI64(param: *mut c_void, value: *mut i64) -> ResultCode;
                param_get_u8 ncclParamGetU8(param: *mut c_void, value: *mut u8) -> ResultCode;
                param_get_u16 ncclParamGetU16(param: *mut c_void, value: *mut u16) -> ResultCode;
                param_get_u32 ncclParamGetU32(param: *mut c_void, value: *mut u32) -> ResultCode;
                param_get_u64 ncclParamGetU64(param: *mut c_void, value: *mut u64) -> ResultCode;
                param_get_parameter ncclParamGetParameter(key: *const c_char, value: *mut c_void, len: *mut c_int)
                    -> ResultCode;
                param_get_all_parameter_keys ncclParamGetAllParameterKeys(keys: *mut c_void, count: *mut c_int)
                    -> ResultCode;
                param_dump_all ncclParamDumpAll() -> ();
                get_lsa_device_pointer ncclGetLsaDevicePointer(window: RawWindow, offset: usize, rank: c_int,
                    pointer: *mut c_void) -> ResultCode;
                get_peer_device_pointer ncclGetPeerDevicePointer(window: RawWindow, offset: usize, peer: c_int,
                    pointer: *mut c_void) -> ResultCode;
                get_lsa_multimem_device_pointer ncclGetLsaMultimemDevicePointer(window: RawWindow, offset: usize,
                    pointer: *mut c_void) -> ResultCode;
                get_multimem_device_pointer ncclGetMultimemDevicePointer(window: RawWindow, offset: usize,
                    multimem: Multimem, pointer: *mut c_void) -> ResultCode;
                get_cft_device_le_info ncclGetCftDeviceLeInfo(window: RawWindow, offset: usize, peer: c_int,
                    team: Team, id: *mut u32, id_offset: *mut usize) -> ResultCode;
                get_peer_device_le_info ncclGetPeerDeviceLeInfo(window: RawWindow, offset: usize, peer: c_int,
                    id: *mut u32, id_offset: *mut usize) -> ResultCode;
                get_multimem_device_le_info ncclGetMultimemDeviceLeInfo(window: RawWindow, offset: usize,
                    id: *mut u32, id_offset: *mut usize) -> ResultCode;
                gin_inbox_create_requirement ncclGinInboxA2ACreateRequirement(peers: Team, blocks: c_int,
                    size_log2: c_int, handle: *mut c_void, requirement: *mut c_void) -> ResultCode;
                gin_outbox_create_requirement ncclGinOutboxCreateRequirement(blocks: c_int, size_log2: c_int,
                    handle: *mut c_void, requirement: *mut c_void) -> ResultCode;
                ll_all_to_all_create_requirement ncclLLA2ACreateRequirement(blocks: c_int, slots: c_int,
                    handle: *mut c_void, requirement: *mut c_void) -> ResultCode;
                ll_all_to_all_calc_slots ncclLLA2ACalcSlots(elements: c_int, element_size: c_int) -> c_int;
                lsa_barrier_create_requirement ncclLsaBarrierCreateRequirement(team: Team, barriers: c_int,
                    handle: *mut c_void, requirement: *mut c_void) -> ResultCode;
            }
            of_communicator {
                comm_mem_stats ncclCommMemStats(comm: RawComm, statistic: c_int, value: *mut u64) -> ResultCode;
                comm_query_properties ncclCommQueryProperties(comm: RawComm, properties: *mut c_void) -> ResultCode;
                win_get_user_ptr ncclWinGetUserPtr(comm: RawComm, window: RawWindow, pointer: *mut c_void)
                    -> ResultCode;
                gin_barrier_create_requirement ncclGinBarrierCreateRequirement(comm: RawComm, team: Team,
                    barriers: c_int, handle: *mut c_void, requirement: *mut c_void) -> ResultCode;
                team_world ncclTeamWorld(comm: RawComm) -> Team;
                team_lsa ncclTeamLsa(comm: RawComm) -> Team;
                team_rail ncclTeamRail(comm: RawComm) -> Team;
                team_cft ncclTeamCft(comm: RawComm, mode: c_int) -> Team;
                team_cft_multimem ncclTeamCftMultimem(comm: RawComm) -> Team;
                team_rank_to_lsa ncclTeamRankToLsa(comm: RawComm, team: Team, rank: c_int) -> c_int;
                team_rank_to_world ncclTeamRankToWorld(comm: RawComm, team: Team, rank: c_int) -> c_int;
            }
            special {
                comm_suspend ncclCommSuspend(comm: RawComm, flags: c_int) -> ResultCode;
                comm_resume ncclCommResume(comm: RawComm) -> ResultCode;
                dev_comm_create ncclDevCommCreate(comm: RawComm, requirements: *const c_void, made: *mut c_void)
                    -> ResultCode;
                dev_comm_destroy ncclDevCommDestroy(comm: RawComm, made: *const c_void) -> ResultCode;
                put_signal ncclPutSignal(send: *const c_void, count: usize, data_type: TypeCode, peer: c_int,
                    window: RawWindow, offset: usize, signal: c_int, context: c_int, flags: u32, comm: RawComm,
                    stream: RawStream) -> ResultCode;
                signal ncclSignal(peer: c_int, signal: c_int, context: c_int, flags: u32, comm: RawComm,
                    stream: RawStream) -> ResultCode;
                wait_signal ncclWaitSignal(count: c_int, signals: *mut AwaitedSignal, comm: RawComm,
                    stream: RawStream) -> ResultCode;
                set_encryption ncclSetEncryption(config: *const EncryptionConfig) -> ResultCode;
                reset_debug_init ncclResetDebugInit() -> ();
                reset_debug_init_internal ncclResetDebugInitInternal() -> ();
            }
        }
    };
}
