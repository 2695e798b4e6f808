//! Staged calls return at once, and no failure leaves their stream waiting. The same holds for bitwise operators on NCCL.

use std::sync::Arc;
use std::{env, thread};

use nccl_stub::cudarc::driver::{CudaSlice, CudaStream};
use nccl_stub::{Backend, BufferMut, Communicator, Config, ErrorKind, Op};

use crate::common::fakes;
use crate::common::gpu::{FAKE_STAGED, Rig, new_stream, place, succeed};
use crate::{assert_blames, assert_sums, idle, on_rigs};

/// In elements of four bytes, more than the pinned memory holds.
const LONG: usize = 2_200_001;

fn flags(stream: &Arc<CudaStream>, rank: usize, len: usize) -> CudaSlice<u32> {
    stream.clone_htod(&Vec::from_iter((0..len as u32).map(|index| index << 2 | 1 << rank))).unwrap()
}

#[track_caller]
fn assert_flags(stream: &Arc<CudaStream>, buffer: &CudaSlice<u32>, bits: u32) {
    let expected = (0..buffer.len() as u32).map(|index| index << 2 | bits);
    assert!(stream.clone_dtoh(buffer).unwrap().into_iter().eq(expected));
}

/// NCCL's first send to a peer waits for it.
fn connect(comm: &Communicator, stream: &Arc<CudaStream>) {
    comm.all_reduce_in_place(&mut flags(stream, comm.rank(), 1000), Op::BitOr).unwrap();
    comm.synchronize().unwrap();
}

/// Starts two ranks, of which the second makes its calls only once the first has said that it `queued` its own.
fn with_a_late_peer(rig: Rig) {
    let mut ranks = rig.spawn(2, |_, command| command);
    ranks[0].expect("queued");
    ranks[1].tell("go on");
    succeed(ranks);
}

fn calls_return_before_the_peer_has_made_them(rig: Rig) {
    let Some(place) = place() else { return with_a_late_peer(rig) };
    let (comm, stream) = place.join();
    let rank = place.rank;
    let other = stream.context().new_stream().unwrap();
    let mut short = flags(&stream, rank, 3);
    let mut long = flags(&other, rank, LONG);
    let outbox = flags(&stream, rank, 1000);
    let mut inbox = flags(&other, rank, 1000);
    let mut halves = stream.clone_htod(&[-7_i16; 5]).unwrap();
    // NCCL's first send waits for its peer.
    comm.group(|group| group.send(&outbox, 1 - rank).and_then(|()| group.recv(&mut inbox, 1 - rank))).unwrap();
    stream.memcpy_dtod(&outbox, &mut inbox).unwrap();
    comm.synchronize().unwrap();
    if rank == 1 {
        idle();
    }
    comm.all_reduce_in_place(&mut short, Op::BitOr).unwrap();
    comm.all_reduce_in_place(&mut long, Op::BitXor).unwrap();
    comm.group(|group| {
        group.all_reduce_in_place(&mut halves, Op::Sum)?;
        group.send(&outbox, 1 - rank)?;
        group.recv(&mut inbox, 1 - rank)
    })
    .unwrap();
    println!("queued");
    // A call on the host comes after them.
    comm.barrier().unwrap();
    comm.synchronize().unwrap();
    assert_flags(&stream, &short, 3);
    assert_flags(&stream, &inbox, 2 >> rank);
    assert!(other.clone_dtoh(&long).unwrap().iter().all(|&value| value == 3));
    assert_eq!(stream.clone_dtoh(&halves).unwrap(), [-14; 5]);
}
on_rigs!(calls_return_before_the_peer_has_made_them on both backends);

fn two_communicators_may_be_used_in_opposite_orders(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (first, stream) = place.join();
    let second = first.split(Some(0), 0).unwrap().unwrap();
    let other = stream.context().new_stream().unwrap();
    if first.backend() == Backend::Nccl {
        connect(&first, &stream);
        connect(&second, &other);
    }
    for len in [5, LONG] {
        let mut work = [(&first, flags(&stream, place.rank, len)), (&second, flags(&other, place.rank, len))];
        work.rotate_left(place.rank);
        for (comm, data) in work.iter_mut() {
            comm.all_reduce_in_place(data, Op::BitOr).unwrap();
        }
        for (comm, data) in &work {
            comm.synchronize().unwrap();
            assert_flags(&stream, data, 3);
        }
    }
}
on_rigs!(two_communicators_may_be_used_in_opposite_orders on both backends);

fn a_failure_frees_a_stream_with_calls_queued(rig: Rig) {
    const CASES: [(&str, ErrorKind, usize, &str); 5] = [
        ("killed", ErrorKind::RankLost, 1, "all_reduce"),
        ("mismatch", ErrorKind::Mismatch, 1, "4 x u32"),
        ("abort", ErrorKind::Aborted, 0, "enough"),
        ("peer's abort", ErrorKind::Aborted, 1, "enough"),
        ("deadline", ErrorKind::Timeout, 1, "all_reduce"),
    ];
    let Some(place) = place() else {
        for (case, ..) in CASES {
            let timeout = (case == "deadline").then_some(("NCCL_STUB_TIMEOUT", if rig.is_real { "5" } else { "3" }));
            let mut ranks = rig.spawn(2, |_, command| command.env("CASE", case).envs(timeout));
            ranks[0].expect("queued");
            match case {
                "killed" => drop(ranks.pop()),
                "mismatch" | "peer's abort" => ranks[1].tell("go on"),
                _ => {}
            }
            succeed(ranks);
        }
        return;
    };
    let (comm, stream) = place.join();
    let (case, kind, culprit, words) = CASES.into_iter().find(|each| each.0 == env::var("CASE").unwrap()).unwrap();
    let mut buffers = [5, LONG, 5].map(|len| flags(&stream, place.rank, len));
    connect(&comm, &stream);
    // An abort must not reach a peer that is still in that call.
    comm.barrier().unwrap();
    if place.rank == 1 {
        idle();
        match case {
            // Another thread compares the calls, and may find the mismatch before this call has returned.
            "mismatch" => {
                if let Err(error) = comm.all_reduce_in_place(&mut buffers[0].slice_mut(1..), Op::BitOr) {
                    assert_blames(&error, kind, culprit, &[words]);
                }
            }
            _ => comm.abort("enough"),
        }
        return assert!(comm.synchronize().is_err());
    }
    for data in buffers.iter_mut() {
        comm.all_reduce_in_place(data, Op::BitOr).unwrap();
    }
    println!("queued");
    if case == "abort" {
        comm.abort("enough");
    }
    stream.synchronize().unwrap();
    assert_blames(&comm.synchronize().unwrap_err(), kind, culprit, &[words]);
    assert_blames(&comm.all_reduce_in_place(&mut buffers[0], Op::BitOr).unwrap_err(), kind, culprit, &[words]);
}
on_rigs!(a_failure_frees_a_stream_with_calls_queued on both backends);

/// The first rank's transfers cannot advance in step, since the second sends only when it has received all.
fn long_transfers_may_be_grouped_on_one_side_only(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    let outbox = flags(&stream, place.rank, LONG);
    let mut inbox = stream.alloc_zeros(LONG).unwrap();
    match place.rank {
        0 => comm.group(|group| group.send(&outbox, 1).and_then(|()| group.recv(&mut inbox, 1))).unwrap(),
        _ => comm.recv(&mut inbox, 0).and_then(|()| comm.send(&outbox, 0)).unwrap(),
    }
    comm.synchronize().unwrap();
    assert_flags(&stream, &inbox, 2 >> place.rank);
}
on_rigs!(long_transfers_may_be_grouped_on_one_side_only: fake FAKE_STAGED, #[ignore = "needs a GPU"] real REAL_STAGED);

/// Long calls go in chunks, which a rank that has no device must cut alike.
#[test]
fn a_rank_with_host_buffers_matches_one_that_queues() {
    const BLOCK: usize = 300_001;
    fn calls<B: BufferMut<Element = u32>>(comm: &Communicator, [summed, gathered, scattered, swapped]: &mut [B; 4]) {
        comm.all_reduce_in_place(summed, Op::BitOr).unwrap();
        comm.all_gather_in_place(gathered).unwrap();
        comm.reduce_scatter_in_place(scattered, Op::BitOr).unwrap();
        comm.all_to_all_in_place(swapped).unwrap();
        if comm.rank() == 0 { comm.send(summed, 1) } else { comm.recv(summed, 0) }.unwrap();
        comm.synchronize().unwrap();
    }
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[]) };
    let stream = new_stream(0);
    let rank = place.rank;
    let mut on_device = [(); 4].map(|()| flags(&stream, rank, 2 * BLOCK));
    let read = |buffers: &[CudaSlice<u32>; 4]| buffers.each_ref().map(|buffer| stream.clone_dtoh(buffer).unwrap());
    let mut results = read(&on_device);
    if rank == 0 {
        calls(&place.join().0, &mut on_device);
        results = read(&on_device);
    } else {
        calls(&place.join_with(Config::new()).unwrap(), &mut results);
    }
    let value = |index: usize, bits: u32| (index as u32) << 2 | bits;
    for index in 0..2 * BLOCK {
        let block = index / BLOCK;
        let own = rank * BLOCK + index % BLOCK;
        let scattered = value(index, if block == rank { 3 } else { 1 << rank });
        let expected = [value(index, 3), value(index, 1 << block), scattered, value(own, 1 << block)];
        assert_eq!(results.each_ref().map(|result| result[index]), expected, "at {index}");
    }
}

/// With gates, the rank that came first would hold up the other's copies in a hardware queue that they share.
fn ranks_of_one_process_use_no_gates(rig: Rig) {
    if place().is_none() {
        return rig.run(1, &[("FAKE_CUDA_ONE_QUEUE", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")]);
    }
    let rank = |comm: Communicator| {
        let stream = new_stream(0);
        for _ in 0..20 {
            assert_sums(&comm, &stream);
        }
        let mut data = stream.alloc_zeros::<u8>(1 + comm.rank()).unwrap();
        assert_eq!(comm.all_reduce_in_place(&mut data, Op::Sum).unwrap_err().kind(), ErrorKind::Mismatch);
    };
    let comms = Communicator::local(2, Config::new().device(0)).unwrap();
    thread::scope(|scope| {
        for comm in comms {
            scope.spawn(move || rank(comm));
        }
    });
}
on_rigs!(ranks_of_one_process_use_no_gates: fake FAKE_STAGED, #[ignore = "needs a GPU"] real REAL_STAGED);

fn communicators_that_share_a_hardware_queue_work_in_one_order(rig: Rig) {
    let Some(place) = place() else {
        return rig.run(2, &[("FAKE_CUDA_ONE_QUEUE", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")]);
    };
    let (first, stream) = place.join();
    let second = first.split(Some(0), 0).unwrap().unwrap();
    let other = stream.context().new_stream().unwrap();
    let mut work = [(&first, flags(&stream, place.rank, 300_000)), (&second, flags(&other, place.rank, 7))];
    for _ in 0..5 {
        for (comm, data) in work.iter_mut() {
            comm.all_reduce_in_place(data, Op::BitOr).unwrap();
        }
    }
    for (comm, data) in &work {
        comm.synchronize().unwrap();
        assert_flags(&stream, data, 3);
    }
}
on_rigs!(communicators_that_share_a_hardware_queue_work_in_one_order: fake FAKE_STAGED,
    #[ignore = "needs a GPU"] real REAL_STAGED);

/// The second rank's calls are queued, so the two ways must match. The first gets a mismatch from the call itself.
#[test]
fn an_old_driver_or_the_variable_makes_one_rank_block() {
    let Some(place) = place() else {
        for variable in [("FAKE_CUDA_MEM_OPS", "0"), ("NCCL_STUB_STAGING", " Blocking")] {
            succeed(FAKE_STAGED.spawn(2, |rank, command| command.envs((rank == 0).then_some(variable))));
        }
        return;
    };
    let (comm, stream) = place.join();
    let mut data = flags(&stream, place.rank, 600_000);
    comm.all_reduce_in_place(&mut data, Op::BitOr).unwrap();
    assert_flags(&stream, &data, 3);
    let called = comm.all_reduce_in_place(&mut data.slice_mut(place.rank..), Op::BitOr);
    assert_eq!(called.is_err(), place.rank == 0);
    assert_eq!(comm.synchronize().unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn pinned_memory_is_bounded_and_given_back() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[("NCCL_STUB_ON_GPU_FROM", "1000000000")]) };
    let (comm, stream) = place.join();
    // SAFETY: this is the function's type.
    let bytes: extern "C" fn(bool) -> usize = unsafe { fakes::function("libcuda.so.1", "fakeCudaBytes") };
    let mut data = flags(&stream, place.rank, LONG);
    for _ in 0..3 {
        comm.broadcast_in_place(&mut data, 0).unwrap();
    }
    assert_eq!(bytes(true), 8 << 20);
    drop(comm);
    assert_flags(&stream, &data, 1);
    while bytes(true) > 0 {
        thread::yield_now();
    }
}
