//! The CPU table, on host buffers.

use std::time::Duration;
use std::{ptr, thread};

use nccl_stub::stub::{CommHandle, Mode, NcclId, RedOp, ResultCode, Status};
use nccl_stub::{Backend, Config, DataType, ErrorKind, NcclStub, Result};

use crate::common::process::DEADLINE;
use crate::tour::{self, STREAM};

fn stub(config: Config) -> NcclStub {
    NcclStub::new(&config.backend(Backend::Cpu)).unwrap()
}

fn reduce(stub: &NcclStub, comm: &CommHandle) -> Result<Status> {
    let value = ptr::from_mut(&mut 1_i32).cast();
    // SAFETY: the communicator is blocking, so the call is done with the value when it returns.
    unsafe { stub.all_reduce(value, value, 1, DataType::I32, RedOp::SUM, comm, STREAM) }
}

#[test]
fn with_no_usable_nccl_the_same_calls_really_communicate() {
    let config = Config::new().backend(Backend::Auto).library("/nonexistent/libnccl.so.2").timeout(DEADLINE);
    let stub = NcclStub::new(&config).unwrap();
    assert_eq!(stub.backend(), Backend::Cpu);
    assert!(stub.get_version().unwrap().minor >= 28);
    assert_eq!(stub.get_error_string(4), "invalid argument");
    // SAFETY: the tour passes buffers of that length.
    tour::on_threads(&stub, |_| (), |to, from, bytes| unsafe { to.copy_from(from, bytes) });
}

#[test]
fn abort_frees_a_blocked_call_and_spares_other_communicators() {
    let stub = stub(Config::new().timeout(DEADLINE));
    let comms = stub.comm_init_all(&[0, 0]).unwrap();
    let other = stub.comm_init_all(&[0]).unwrap();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| reduce(&stub, &comms[0]));
        thread::sleep(Duration::from_millis(50));
        for _ in 0..8 {
            scope.spawn(|| stub.comm_abort(&comms[0]).unwrap());
        }
        assert_eq!(blocked.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
    });
    let told = reduce(&stub, &comms[1]).unwrap_err();
    assert_eq!((told.kind(), told.rank()), (ErrorKind::Aborted, Some(0)), "{told}");
    assert_eq!(reduce(&stub, &other[0]).unwrap(), Status::Success);
}

#[test]
fn a_group_is_ended_however_its_closure_is_left() {
    let stub = stub(Config::new().timeout(DEADLINE));
    let comm = stub.comm_init_all(&[0]).unwrap().remove(0);
    let refused = stub.group(|| stub.group(|| stub.busy_wait(&comm, DEADLINE))).unwrap_err();
    assert!(refused.kind() == ErrorKind::InvalidArgument && refused.to_string().contains("group open"), "{refused}");
    let panics = std::panic::AssertUnwindSafe(|| stub.group(|| -> Result<()> { panic!("in a group") }));
    assert!(std::panic::catch_unwind(panics).is_err());
    stub.busy_wait(&comm, DEADLINE).unwrap();
    assert_eq!(stub.group(|| stub.comm_count(&comm)).unwrap(), (1, Status::Success));
    assert!(stub.group_end().is_err());
}

#[test]
fn the_configs_timeout_reaches_the_engine() {
    let stub = stub(Config::new().timeout(Duration::from_secs(1)));
    let comms = stub.comm_init_all(&[0, 0]).unwrap();
    let error = reduce(&stub, &comms[0]).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(1)), "{error}");
}

#[test]
fn a_wait_that_timed_out_can_be_repeated() {
    let stub = stub(Config::new().timeout(DEADLINE));
    let id = stub.get_unique_id().unwrap();
    let first = stub.comm_init_rank_config(2, &id, 0, Mode::NonBlocking).unwrap();
    assert_eq!(stub.comm_get_async_error(&first).unwrap(), Status::InProgress);
    assert_eq!(stub.busy_wait(&first, Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::Timeout);
    let _second = stub.comm_init_rank(2, &id, 1).unwrap();
    stub.busy_wait(&first, Duration::MAX).unwrap();
}

/// Three non-blocking ranks of one communicator, ready for calls.
fn non_blocking(stub: &NcclStub) -> [CommHandle; 3] {
    let id = stub.get_unique_id().unwrap();
    let comms = [0, 1, 2].map(|rank| stub.comm_init_rank_config(3, &id, rank, Mode::NonBlocking).unwrap());
    for comm in comms.iter() {
        stub.busy_wait(comm, DEADLINE).unwrap();
    }
    comms
}

fn start_barrier(stub: &NcclStub, comm: &CommHandle) {
    let value = ptr::from_mut(Box::leak(Box::new(1_i32))).cast();
    // SAFETY: the value is never freed.
    let _ = unsafe { stub.all_reduce(value, value, 1, DataType::I32, RedOp::SUM, comm, STREAM) }.unwrap();
}

#[test]
fn a_wait_that_times_out_names_the_late_rank_and_so_does_the_abort() {
    let stub = stub(Config::new().timeout(DEADLINE));
    let comms = non_blocking(&stub);
    start_barrier(&stub, &comms[0]);
    start_barrier(&stub, &comms[2]);
    let error = stub.busy_wait(&comms[0], Duration::from_millis(500)).unwrap_err();
    assert_eq!((error.kind(), error.rank(), error.result_code()), (ErrorKind::Timeout, Some(1), ResultCode::TIMEOUT));
    assert!(error.to_string().contains("has not called collective 1 (timed out after 500ms)"), "{error}");
    stub.comm_abort(&comms[0]).unwrap();
    let told = stub.busy_wait(&comms[2], DEADLINE).unwrap_err();
    assert_eq!((told.kind(), told.rank()), (ErrorKind::Timeout, Some(1)), "{told}");
}

#[test]
fn a_rank_that_was_late_and_has_come_is_not_blamed_for_a_later_abort() {
    let stub = stub(Config::new().timeout(DEADLINE));
    let comms = non_blocking(&stub);
    start_barrier(&stub, &comms[0]);
    start_barrier(&stub, &comms[2]);
    assert_eq!(stub.busy_wait(&comms[0], Duration::from_millis(500)).unwrap_err().rank(), Some(1));
    start_barrier(&stub, &comms[1]);
    for comm in &comms {
        // SAFETY: it is the default stream.
        unsafe { stub.wait_for_stream(comm, STREAM, DEADLINE) }.unwrap();
    }
    start_barrier(&stub, &comms[2]);
    stub.comm_abort(&comms[0]).unwrap();
    let told = stub.busy_wait(&comms[2], DEADLINE).unwrap_err();
    assert_eq!((told.kind(), told.rank()), (ErrorKind::Aborted, Some(0)), "{told}");
    assert_eq!(told.result_code(), ResultCode::REMOTE_ERROR);
}

#[test]
fn a_group_carries_the_callers_own_error() {
    let stub = stub(Config::new());
    let outcome = stub.try_group(|| -> Result<i32, Box<dyn std::error::Error>> { Ok("x".parse()?) });
    assert!(outcome.unwrap_err().is::<std::num::ParseIntError>());
    assert!(stub.group_end().is_err());
}

#[test]
fn bad_arguments_are_refused() {
    let stub = stub(Config::new());
    let refusal = |result: Result<CommHandle>| {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        error.to_string()
    };
    assert!(refusal(stub.comm_init_rank(2, &NcclId([7; 128]), 0)).contains("NVIDIA's NCCL"));
    assert!(refusal(stub.comm_init_rank(2, &NcclId([7; 128]), 2)).contains("the rank is 2"));
    assert!(stub.group_end().unwrap_err().to_string().contains("no group is open"));
    let comm = &stub.comm_init_all(&[0]).unwrap()[0];
    // SAFETY: no buffer is needed for no elements.
    let error = unsafe { stub.send(ptr::null(), 0, DataType::I16, 0, comm, STREAM) }.unwrap_err();
    assert_eq!(error.to_string(), "NCCL has no data type for i16");
}

#[test]
#[cfg(unix)]
fn busy_wait_leaves_out_the_time_that_the_process_is_suspended() {
    use crate::common::process::{Child, again, role, suspend};
    const TIMEOUT: Duration = Duration::from_secs(2);
    if role().is_none() {
        let mut child = Child::spawn(&mut again("waiter"));
        child.expect("waiting");
        thread::sleep(TIMEOUT / 20);
        suspend(std::slice::from_ref(&child), TIMEOUT);
        thread::sleep(TIMEOUT / 20);
        child.tell("join");
        return drop(child.succeed());
    }
    let stub = stub(Config::new().timeout(DEADLINE));
    let id = stub.get_unique_id().unwrap();
    let early = stub.comm_init_rank_config(2, &id, 0, Mode::NonBlocking).unwrap();
    thread::scope(|scope| {
        let late =
            scope.spawn(|| std::io::stdin().read_line(&mut String::new()).map(|_| stub.comm_init_rank(2, &id, 1)));
        println!("waiting");
        stub.busy_wait(&early, TIMEOUT).unwrap();
        let _ = late.join().unwrap().unwrap().unwrap();
    });
}
