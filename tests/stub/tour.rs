//! One rank's tour of every entry point, which gives the same results on every table.

use std::ffi::c_void;
use std::ptr;

use nccl_stub::DataType::I32;
use nccl_stub::NcclStub;
use nccl_stub::stub::{CommHandle, Mode, NcclId, RawStream, RedOp, Residence, Status};

use crate::common::process::DEADLINE;

pub const RANKS: usize = 3;
pub const STREAM: RawStream = RawStream::DEFAULT;

/// Copies bytes between the host and what `mem_alloc` gave, once the stream's work is done.
pub type Transfer = unsafe fn(to: *mut c_void, from: *const c_void, bytes: usize);

pub fn tour(stub: &NcclStub, id: &NcclId, rank: usize, mode: Mode, transfer: Transfer) {
    let comm = &stub.comm_init_rank_config(RANKS, id, rank, mode).unwrap();
    stub.busy_wait(comm, DEADLINE).unwrap();
    assert_eq!((stub.comm_count(comm).unwrap(), stub.comm_user_rank(comm).unwrap()), (RANKS, rank));
    stub.comm_cu_device(comm).unwrap();

    let [send, recv] = [(); 2].map(|()| stub.mem_alloc(4 * RANKS).unwrap());
    let check = |comm: &CommHandle, status: nccl_stub::Result<Status>, expected: &[i32]| {
        assert!(status.unwrap() == Status::Success || mode == Mode::NonBlocking);
        stub.busy_wait(comm, DEADLINE).unwrap();
        let mut found = [0; RANKS];
        // SAFETY: both hold `RANKS` integers.
        unsafe { transfer(found.as_mut_ptr().cast(), recv, 4 * RANKS) };
        assert_eq!(&found[..expected.len()], expected, "on rank {rank}");
    };
    let at_root = |expected: &'static [i32]| if rank == 1 { expected } else { &[] };
    let own = rank as i32;

    // SAFETY: the buffers hold `RANKS` integers, and each call is waited for before the next.
    unsafe {
        transfer(send, [10 * own, 10 * own + 1, 10 * own + 2].as_ptr().cast(), 4 * RANKS);
        let registration = stub.comm_register(comm, send, 4 * RANKS).unwrap();
        check(comm, stub.all_reduce(send, recv, 3, I32, RedOp::SUM, comm, STREAM), &[30, 33, 36]);
        check(comm, stub.reduce(send, recv, 2, I32, RedOp::MAX, 1, comm, STREAM), at_root(&[20, 21]));
        check(comm, stub.broadcast(send, recv, 3, I32, 1, comm, STREAM), &[10, 11, 12]);
        check(comm, stub.all_gather(send, recv, 1, I32, comm, STREAM), &[0, 10, 20]);
        check(comm, stub.reduce_scatter(send, recv, 1, I32, RedOp::AVG, comm, STREAM), &[10 + own]);
        check(comm, stub.all_to_all(send, recv, 1, I32, comm, STREAM), &[own, 10 + own, 20 + own]);
        check(comm, stub.gather(send, recv, 1, I32, 1, comm, STREAM), at_root(&[0, 10, 20]));
        check(comm, stub.scatter(send, recv, 1, I32, 2, comm, STREAM), &[20 + own]);

        stub.group_start().unwrap();
        let _ = stub.send(send, 1, I32, (rank + 1) % RANKS, comm, STREAM).unwrap();
        let _ = stub.recv(recv, 1, I32, (rank + 2) % RANKS, comm, STREAM).unwrap();
        check(comm, stub.group_end(), &[10 * ((own + 2) % 3)]);

        let scalar = ptr::from_ref(&own).cast();
        let op = stub.red_op_create_pre_mul_sum(scalar, I32, Residence::HOST_IMMEDIATE, comm).unwrap();
        check(comm, stub.all_reduce(send, recv, 1, I32, op, comm, STREAM), &[50]);
        stub.red_op_destroy(op, comm).unwrap();

        let halves = stub.comm_split(comm, (rank != 1).then_some(7), -own).unwrap();
        stub.busy_wait(halves.as_ref().unwrap_or(comm), DEADLINE).unwrap();
        assert_eq!(halves.is_none(), rank == 1);
        if let Some(child) = &halves {
            check(child, stub.all_gather(send, recv, 1, I32, child, STREAM), &[20, 0]);
            stub.comm_destroy(child).unwrap();
        }
        if rank != 0 {
            let child = &stub.comm_shrink(comm, &[0, 0], false).unwrap();
            stub.busy_wait(child, DEADLINE).unwrap();
            check(child, stub.all_gather(send, recv, 1, I32, child, STREAM), &[10, 20]);
            stub.comm_destroy(child).unwrap();
        }
        check(comm, stub.all_reduce(send, recv, 1, I32, RedOp::MIN, comm, STREAM), &[0]);

        stub.comm_deregister(comm, registration).unwrap();
        stub.mem_free(send).unwrap();
        stub.mem_free(recv).unwrap();
    }
    let _ = stub.comm_finalize(comm).unwrap();
    stub.busy_wait(comm, DEADLINE).unwrap();
    stub.comm_destroy(comm).unwrap();
    assert_eq!(stub.comm_count(comm).unwrap_err().to_string(), "the communicator was destroyed");
    stub.comm_destroy(comm).unwrap();
    stub.comm_abort(comm).unwrap();
}

/// Runs the tour in both modes, with a thread for each rank, on which `prepare` runs first.
pub fn on_threads(stub: &NcclStub, prepare: impl Fn(usize) + Sync, transfer: Transfer) {
    for mode in [Mode::Blocking, Mode::NonBlocking] {
        let id = &stub.get_unique_id().unwrap();
        let prepare = &prepare;
        std::thread::scope(|scope| {
            for rank in 0..RANKS {
                scope.spawn(move || {
                    prepare(rank);
                    tour(stub, id, rank, mode, transfer);
                });
            }
        });
    }
}
