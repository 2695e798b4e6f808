//! cudarc's buffers and streams, on both tables. Each test runs in a process of its own, with the fakes.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nccl_stub::cudarc::driver::CudaStream;
use nccl_stub::stub::{CommHandle, Mode, RedOp};
use nccl_stub::{Backend, Config, ErrorKind, NcclStub};

use crate::common::fakes;
use crate::common::gpu::new_stream;
use crate::common::process::{Child, DEADLINE, again, role};

/// Runs `body` on a thread for each of two ranks, on each backend.
fn on_two_ranks(backends: &[Backend], body: impl Fn(&NcclStub, &CommHandle, &Arc<CudaStream>, usize) + Sync) {
    if role().is_none() {
        let variables = [("FAKE_CUDA_DEVICES", "2"), ("FAKE_NCCL_JITTER_US", "2000")];
        Child::spawn(fakes::with_nccl(&mut again("ranks")).envs(variables)).succeed();
        return;
    }
    for &backend in backends {
        let stub = NcclStub::new(&Config::new().backend(backend).timeout(DEADLINE)).unwrap();
        let id = stub.get_unique_id().unwrap();
        let be_rank = |rank| {
            let stream = new_stream(rank);
            let comm = stub.comm_init_rank_config(2, &id, rank, Mode::NonBlocking).unwrap();
            stub.busy_wait(&comm, DEADLINE).unwrap();
            body(&stub, &comm, &stream, rank);
            comm
        };
        thread::scope(|scope| {
            let second = scope.spawn(|| be_rank(1));
            let _comms = [be_rank(0), second.join().unwrap()];
        });
    }
}

#[test]
fn typed_calls_take_their_arguments_from_the_buffers() {
    on_two_ranks(&[Backend::Nccl, Backend::Cpu], |stub, comm, stream, rank| {
        let own = rank as i32;
        let given = stream.clone_htod(&[own + 1, 10 * own]).unwrap();
        let [mut summed, mut largest, mut copied, mut scattered] = [(); 4].map(|()| given.clone());
        let mut gathered = stream.alloc_zeros::<i32>(4).unwrap();
        let sent = stream.clone_htod(&[rank as i16; 3]).unwrap();
        let mut received = stream.alloc_zeros::<i16>(3).unwrap();
        stub.enqueue(|calls| {
            calls.all_reduce_in_place(&mut summed, RedOp::SUM, comm)?;
            calls.reduce(&given, &mut largest, RedOp::MAX, 0, comm)?;
            calls.broadcast_in_place(&mut copied, 1, comm)?;
            calls.reduce_scatter_in_place(&mut scattered, RedOp::SUM, comm)?;
            calls.all_gather(&given, &mut gathered, comm)?;
            calls.send(&sent, 1 - rank, comm)?;
            calls.recv(&mut received, 1 - rank, comm)
        })
        .unwrap();
        stub.synchronize(comm, stream, DEADLINE).unwrap();
        let read = |buffer| stream.clone_dtoh(buffer).unwrap();
        assert_eq!([read(&summed), read(&largest), read(&copied)], [[3, 10], [2, 10], [2, 10]]);
        assert_eq!((read(&scattered)[rank], read(&gathered)), ([3, 10][rank], vec![1, 0, 2, 10]));
        assert_eq!(stream.clone_dtoh(&received).unwrap(), [1 - rank as i16; 3]);

        let refusals = [
            (stub.enqueue(|calls| calls.all_gather(&given, &mut summed, comm)), "all_gather"),
            (stub.enqueue(|calls| calls.all_reduce_in_place(&mut received, RedOp::SUM, comm)), "buffer of i16"),
            (stub.enqueue(|calls| calls.send(&[1u8], 0, comm)), "only device buffers"),
            (stub.group(|| stub.enqueue(|_| Ok(()))).map(drop), "a group of its own"),
        ];
        for (outcome, words) in refusals {
            let error = outcome.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
        }
    });
}

#[test]
fn a_stream_that_waits_for_a_peer_times_out_and_an_abort_is_no_success() {
    let has_given_up = std::sync::Barrier::new(2);
    on_two_ranks(&[Backend::Nccl], |stub, comm, stream, rank| {
        let mut data = stream.alloc_zeros::<f32>(8).unwrap();
        stub.enqueue(|calls| calls.all_reduce_in_place(&mut data, RedOp::SUM, comm)).unwrap();
        stub.synchronize(comm, stream, DEADLINE).unwrap();
        if rank == 0 {
            stub.enqueue(|calls| calls.all_reduce_in_place(&mut data, RedOp::SUM, comm)).unwrap();
            let error = stub.synchronize(comm, stream, Duration::from_millis(100)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
            stub.comm_abort(comm).unwrap();
            stream.synchronize().unwrap();
            assert_eq!(stub.synchronize(comm, stream, DEADLINE).unwrap_err().kind(), ErrorKind::Aborted);
        }
        has_given_up.wait();
    });
}

#[test]
fn a_context_that_cannot_be_had_is_a_reason() {
    let Some(expected) = role() else {
        Child::spawn(fakes::with_cuda(&mut again("there is no CUDA device 7")).env("FAKE_CUDA_DEVICES", "1")).succeed();
        // Where a real driver is installed, it is the device that is missing.
        Child::spawn(again("CUDA").env("CUDA_VISIBLE_DEVICES", "")).succeed();
        return;
    };
    let error = nccl_stub::cuda_context(7).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(&expected), "{error}");
    assert_eq!(nccl_stub::device_count(), usize::from(expected.contains('7')));
}
