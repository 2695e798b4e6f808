//! The loaded table. Each test runs in a process of its own, with the fake driver and the fake NCCL.

use std::ffi::c_void;
use std::sync::Barrier;
use std::time::Duration;
use std::{ptr, thread};

use nccl_stub::stub::{CommHandle, Mode, NcclId, RawComm, RedOp, Status};
use nccl_stub::{Backend, Config, DataType, ErrorKind, NcclStub, Result};

use crate::common::fakes::{self, function, nccl_count};
use crate::common::process::{Child, DEADLINE, again, role};
use crate::tour::{self, STREAM};

/// In the parent, runs the test again with the fakes and `variables`. In that child, gives the stub.
fn with_fakes(variables: &[(&str, &str)]) -> Option<NcclStub> {
    if role().is_none() {
        Child::spawn(fakes::with_nccl(&mut again("rank")).envs(variables.iter().copied())).succeed();
        return None;
    }
    let stub = NcclStub::new(&Config::new().backend(Backend::Nccl)).unwrap();
    use_device(0);
    Some(stub)
}

fn use_device(device: usize) {
    let mut context = 0;
    // SAFETY: these are the driver's signatures.
    unsafe {
        function::<extern "C" fn(&mut usize, i32)>("libcuda.so.1", "cuDevicePrimaryCtxRetain")(
            &mut context,
            device as _,
        );
        function::<extern "C" fn(usize)>("libcuda.so.1", "cuCtxSetCurrent")(context);
    }
}

unsafe fn transfer(to: *mut c_void, from: *const c_void, bytes: usize) {
    type Copy = extern "C" fn(*mut c_void, *const c_void, usize, usize) -> u32;
    // SAFETY: these are the driver's signatures.
    unsafe {
        assert_eq!(function::<Copy>("libcuda.so.1", "cuMemcpyAsync")(to, from, bytes, 0), 0);
        assert_eq!(function::<extern "C" fn(usize) -> u32>("libcuda.so.1", "cuStreamSynchronize")(0), 0);
    }
}

fn start(stub: &NcclStub) -> Result<CommHandle> {
    stub.comm_init_rank_config(1, &stub.get_unique_id()?, 0, Mode::NonBlocking)
}

fn ready(stub: &NcclStub) -> CommHandle {
    let comm = start(stub).unwrap();
    stub.busy_wait(&comm, DEADLINE).unwrap();
    comm
}

fn reduce(stub: &NcclStub, comm: &CommHandle) -> Result<Status> {
    // SAFETY: no buffer is needed for no elements.
    unsafe { stub.all_reduce(ptr::null(), ptr::null_mut(), 0, DataType::I32, RedOp::SUM, comm, STREAM) }
}

#[track_caller]
fn assert_freed(aborts: u64, destroys: u64) {
    let seen = ["ncclCommAbort", "ncclCommDestroy", "use after free", "early use"].map(nccl_count);
    assert_eq!(seen, [aborts, destroys, 0, 0]);
}

#[test]
fn every_entry_point_works_however_long_it_is_in_progress() {
    let Some(stub) = with_fakes(&[("FAKE_NCCL_JITTER_US", "3000"), ("FAKE_CUDA_DEVICES", "3")]) else { return };
    let report = stub.report();
    assert_eq!((stub.backend(), report.library(), report.devices.len()), (Backend::Nccl, Some(&*fakes::nccl()), 3));
    assert_eq!(stub.get_version().unwrap().to_string(), "2.28.9");
    tour::on_threads(&stub, use_device, transfer);
    assert_freed(0, 14);
}

#[test]
fn the_cpu_table_stages_device_buffers() {
    if with_fakes(&[]).is_some() {
        tour::on_threads(&NcclStub::new(&Config::new().backend(Backend::Cpu)).unwrap(), |_| use_device(0), transfer);
        assert_eq!(nccl_count("ncclAllReduce"), 0);
    }
}

#[test]
fn eight_aborts_free_a_waiter_and_reach_the_library_once() {
    let Some(stub) = with_fakes(&[("FAKE_NCCL_STALL", "ncclCommFinalize")]) else { return };
    let comm = ready(&stub);
    let other = ready(&stub);
    let together = Barrier::new(8);
    assert_eq!(stub.comm_finalize(&comm).unwrap(), Status::InProgress);
    assert_eq!(stub.busy_wait(&comm, Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::Timeout);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                together.wait();
                stub.comm_abort(&comm).unwrap();
            });
        }
        assert_eq!(stub.busy_wait(&comm, DEADLINE).unwrap_err().kind(), ErrorKind::Aborted);
    });
    assert!(comm.is_aborted() && !other.is_aborted());
    assert_eq!(reduce(&stub, &comm).unwrap_err().kind(), ErrorKind::Aborted);
    assert_eq!(stub.comm_finalize(&comm).unwrap_err().kind(), ErrorKind::Aborted);
    stub.comm_destroy(&comm).unwrap();
    drop(comm);
    assert_eq!(stub.comm_count(&other).unwrap(), 1);
    assert_freed(1, 0);
}

#[test]
fn no_call_that_races_with_abort_uses_a_freed_handle() {
    let Some(stub) = with_fakes(&[]) else { return };
    for _ in 0..30 {
        let comm = ready(&stub);
        thread::scope(|scope| {
            scope.spawn(|| while stub.comm_count(&comm).is_ok() {});
            scope.spawn(|| while stub.comm_get_async_error(&comm).is_ok() {});
            thread::sleep(Duration::from_micros(300));
            stub.comm_abort(&comm).unwrap();
        });
    }
    assert_freed(30, 0);
}

#[test]
fn abort_waits_for_a_group_that_holds_the_handle() {
    let Some(stub) = with_fakes(&[]) else { return };
    let comm = ready(&stub);
    stub.group_start().unwrap();
    let _ = reduce(&stub, &comm).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| stub.comm_abort(&comm).unwrap());
        while !comm.is_aborted() {
            thread::yield_now();
        }
        thread::sleep(Duration::from_millis(50));
        assert_freed(0, 0);
        assert_eq!(stub.group_end().unwrap_err().kind(), ErrorKind::Aborted);
    });
    assert_freed(1, 0);
}

#[test]
fn an_abort_that_never_returns_is_left_behind() {
    let Some(stub) = with_fakes(&[("FAKE_NCCL_STALL", "ncclCommAbort")]) else { return };
    let comm = ready(&stub);
    assert_eq!(stub.comm_abort(&comm).unwrap_err().kind(), ErrorKind::Timeout);
    drop(comm);
    assert_freed(1, 0);
}

#[test]
fn a_busy_or_dropped_communicator_is_aborted() {
    let Some(stub) = with_fakes(&[("FAKE_NCCL_STALL", "ncclCommInitRankConfig")]) else { return };
    stub.comm_destroy(&start(&stub).unwrap()).unwrap();
    assert_freed(1, 0);
    drop(start(&stub).unwrap());
    assert_freed(2, 0);
}

#[test]
fn the_host_program_can_interrupt_a_wait() {
    if with_fakes(&[("FAKE_NCCL_STALL", "ncclCommInitRankConfig")]).is_some() {
        let stub = NcclStub::new(&Config::new().interrupt(|| true)).unwrap();
        assert_eq!(stub.busy_wait(&start(&stub).unwrap(), DEADLINE).unwrap_err().kind(), ErrorKind::Aborted);
    }
}

#[test]
fn failures_carry_the_call_the_code_and_the_warning() {
    let variables = [
        ("FAKE_NCCL_VERSION", "30100"),
        ("FAKE_NCCL_FAIL", "ncclAllReduce=42"),
        ("FAKE_NCCL_FAIL_LATER", "ncclCommSplit=6"),
    ];
    let Some(stub) = with_fakes(&variables) else { return };
    let comm = ready(&stub);
    let error = reduce(&stub, &comm).unwrap_err();
    assert_eq!((error.kind(), error.result_code().0), (ErrorKind::Nccl, 42));
    let text = error.to_string();
    assert!(text.starts_with("ncclAllReduce failed with code 42") && text.ends_with("was told to fail"), "{text}");

    let child = stub.comm_split(&comm, Some(0), 0).unwrap().unwrap();
    assert!(stub.busy_wait(&child, DEADLINE).unwrap_err().to_string().contains("code 6"));
}

#[test]
fn the_raw_handle_is_the_librarys_own_until_it_is_closed() {
    let Some(stub) = with_fakes(&[]) else { return };
    let comm = ready(&stub);
    // SAFETY: this is the function's signature.
    let count: extern "C" fn(RawComm, &mut i32) -> i32 = unsafe { function("libnccl.so.2", "ncclCommCount") };
    let mut ranks = 0;
    assert_eq!((count(comm.as_raw().unwrap(), &mut ranks), ranks), (0, 1));
    stub.comm_abort(&comm).unwrap();
    assert_eq!(comm.as_raw().unwrap_err().kind(), ErrorKind::Aborted);
}

#[test]
fn an_absent_entry_point_fails_only_its_own_call() {
    if with_fakes(&[]).is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libnccl.so.2");
    fakes::nccl_without(&["ncclCommSplit"], &library);
    let stub = NcclStub::new(&Config::new().library(library)).unwrap();
    let comm = ready(&stub);
    let error = stub.comm_split(&comm, None, 0).unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Unavailable, "this NCCL library has no ncclCommSplit"));
    let _ = reduce(&stub, &comm).unwrap();
}

#[test]
fn ids_and_handles_of_the_other_backend_are_refused() {
    let Some(nccl) = with_fakes(&[]) else { return };
    let cpu = NcclStub::new(&Config::new().backend(Backend::Cpu)).unwrap();
    for (maker, user) in [(&nccl, &cpu), (&cpu, &nccl)] {
        let error = user.comm_init_rank(2, &maker.get_unique_id().unwrap(), 1).unwrap_err();
        assert!(error.to_string().contains("every rank must use the same backend"), "{error}");
        assert!(user.comm_count(&ready(maker)).unwrap_err().to_string().contains("another backend"));
    }
    assert_eq!(nccl_count("ncclCommInitRank"), 0);
}

#[test]
fn only_the_library_that_has_a_group_can_end_it() {
    let Some(nccl) = with_fakes(&[]) else { return };
    let cpu = NcclStub::new(&Config::new().backend(Backend::Cpu)).unwrap();
    nccl.group_start().unwrap();
    for error in [cpu.group_start().unwrap_err(), cpu.group_end().unwrap_err()] {
        assert!(error.to_string().contains("group open in a stub with another backend"), "{error}");
    }
    assert_eq!(nccl.comm_init_all(&[0]).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let _ = nccl.group_end().unwrap();
    let _ = cpu.group_start().and_then(|()| cpu.group_end()).unwrap();
}

#[test]
fn a_rank_that_does_not_exist_is_not_passed_to_shrink() {
    let Some(stub) = with_fakes(&[]) else { return };
    let error = stub.comm_shrink(&ready(&stub), &[1], false).unwrap_err();
    assert_eq!(error.to_string(), "excluded rank 1 is out of range: expected 0 to 0");
    assert_eq!(nccl_count("ncclCommShrink"), 0);
}

#[test]
#[ignore = "needs a GPU and NVIDIA's NCCL 2.28 or newer"]
fn every_entry_point_works_on_real_nccl() {
    let stub = NcclStub::new(&Config::new().backend(Backend::Nccl)).unwrap();
    if let Some(role) = role() {
        let [rank, mode, id] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
        let mode = if mode == "Blocking" { Mode::Blocking } else { Mode::NonBlocking };
        use_device(0);
        let id = NcclId(hex::decode(id).unwrap().try_into().unwrap());
        return tour::tour(&stub, &id, rank.parse().unwrap(), mode, transfer);
    }
    println!("{:#?}", stub.report());
    for mode in [Mode::Blocking, Mode::NonBlocking] {
        let id = hex::encode(stub.get_unique_id().unwrap().0);
        // NCCL lets ranks share a GPU only if it takes them for separate hosts.
        let start =
            |rank| Child::spawn(again(format!("{rank} {mode:?} {id}")).env("NCCL_HOSTID", format!("rank-{rank}")));
        for child in Vec::from_iter((0..tour::RANKS).map(start)) {
            child.succeed();
        }
    }
}
