//! An NCCL that fails, stalls or will not abort, and aborts from many threads.

use std::sync::Barrier;
use std::{env, thread};

use nccl_stub::{ErrorKind, Op};

use crate::common::fakes::nccl_count;
use crate::common::gpu::{FAKE_NCCL, place, succeed};
use crate::{assert_blames, reduce_and_wait};

#[test]
fn eight_aborts_free_a_blocked_call_and_reach_nccl_once() {
    let Some(place) = place() else {
        // The call is blocked on its stream, and then while it is still in progress.
        for stalled in ["", "ncclAllReduce"] {
            FAKE_NCCL.run(2, &[("FAKE_NCCL_STALL", stalled)]);
        }
        return;
    };
    let (comm, stream) = place.join();
    let together = Barrier::new(8);
    let abort = || {
        while nccl_count("ncclAllReduce") == 0 {
            thread::yield_now();
        }
        together.wait();
        comm.abort("out of memory");
    };
    let error = thread::scope(|scope| match place.rank {
        0 => {
            for _ in 0..8 {
                scope.spawn(abort);
            }
            reduce_and_wait(&comm, &stream).unwrap_err()
        }
        _ => loop {
            let failure = comm.failure();
            thread::yield_now();
            if let Some(failure) = failure {
                break failure;
            }
        },
    });
    assert_blames(&error, ErrorKind::Aborted, 0, &["out of memory"]);
    stream.synchronize().unwrap();
    drop(comm);
    assert_eq!(["ncclCommAbort", "ncclCommDestroy", "use after free"].map(nccl_count), [1, 0, 0]);
}

#[test]
fn an_abort_or_a_teardown_that_never_returns_is_left_behind() {
    let Some(place) = place() else {
        let jobs = ["ncclCommAbort", "ncclCommFinalize", "ncclCommDestroy"]
            .map(|stalled| FAKE_NCCL.spawn(1, |_, command| command.env("FAKE_NCCL_STALL", stalled)));
        for job in jobs {
            succeed(job);
        }
        return;
    };
    let (comm, stream) = place.join();
    let stalled = env::var("FAKE_NCCL_STALL").unwrap();
    reduce_and_wait(&comm, &stream).unwrap();
    if stalled == "ncclCommAbort" {
        comm.abort("enough");
        assert_blames(&reduce_and_wait(&comm, &stream).unwrap_err(), ErrorKind::Aborted, 0, &["enough"]);
    }
    drop(comm);
    assert_eq!([&stalled, "use after free"].map(nccl_count), [1, 0]);
}

#[test]
fn a_call_that_stays_in_progress_times_out() {
    let Some(place) = place() else {
        return FAKE_NCCL.run(1, &[("FAKE_NCCL_STALL", "ncclGroupEnd"), ("NCCL_STUB_TIMEOUT", "1")]);
    };
    let (comm, stream) = place.join();
    let error = comm.all_reduce_in_place(&mut stream.alloc_zeros::<f32>(1).unwrap(), Op::Sum).unwrap_err();
    assert_blames(&error, ErrorKind::Timeout, 0, &["all_reduce", "NCCL"]);
    assert_eq!(["ncclCommAbort", "early use"].map(nccl_count), [1, 0]);
}

#[test]
fn an_error_from_one_ranks_nccl_reaches_all() {
    let Some(place) = place() else {
        for variable in ["FAKE_NCCL_FAIL", "FAKE_NCCL_FAIL_LATER"] {
            succeed(
                FAKE_NCCL.spawn(3, |rank, command| command.envs((rank == 1).then_some((variable, "ncclAllReduce=99")))),
            );
        }
        return;
    };
    let (comm, stream) = place.join();
    assert_blames(&reduce_and_wait(&comm, &stream).unwrap_err(), ErrorKind::Nccl, 1, &["rank 1", "code 99"]);
    stream.synchronize().unwrap();
}
