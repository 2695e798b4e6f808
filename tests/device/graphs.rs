//! Calls that are captured into CUDA graphs, and replayed.

use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use nccl_stub::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl_stub::cudarc::driver::{CudaGraph, CudaStream};
use nccl_stub::{Communicator, ErrorKind, Op};

use crate::common::gpu::{FAKE_NCCL, FAKE_STAGED, Place, Rig, place, succeed};
use crate::{assert_blames, assert_sums, idle, on_rigs};

fn join(place: &Place) -> (Communicator, Arc<CudaStream>) {
    let (comm, stream) = place.join();
    // SAFETY: these tests order their streams themselves. cudarc's events would spoil a capture.
    unsafe { stream.context().disable_event_tracking() };
    (comm, stream)
}

pub fn capture(stream: &Arc<CudaStream>, calls: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    calls();
    stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap().unwrap()
}

fn replays_take_their_place_among_other_calls(rig: Rig) {
    // Together the transfers are more than the pinned memory holds.
    const LONG: usize = 1_100_001;
    let Some(place) = place() else { return rig.run(2, &[("FAKE_CUDA_DELAY_US", "100")]) };
    let (comm, stream) = join(&place);
    let peer = 1 - place.rank;
    let other = stream.context().new_stream().unwrap();
    let mut sums = stream.clone_htod(&[1_u32; 9]).unwrap();
    let mut halves = stream.clone_htod(&[1_i16; 9]).unwrap();
    let outbox = stream.clone_htod(&vec![peer as u32; LONG]).unwrap();
    let mut inbox = stream.alloc_zeros(LONG).unwrap();
    let mut apart = other.clone_htod(&[1_u64; 3]).unwrap();
    let graph = capture(&stream, || {
        comm.all_reduce_in_place(&mut sums, Op::Sum).unwrap();
        comm.all_reduce_in_place(&mut halves, Op::Sum).unwrap();
        comm.group(|group| group.send(&outbox, peer).and_then(|()| group.recv(&mut inbox, peer))).unwrap();
    });
    comm.synchronize().unwrap();
    assert_eq!(stream.clone_dtoh(&sums).unwrap(), [1; 9]);

    thread::sleep(Duration::from_millis(50 * place.rank as u64));
    graph.launch().unwrap();
    comm.all_reduce_in_place(&mut apart, Op::Sum).unwrap();
    graph.launch().unwrap();
    comm.barrier().unwrap();
    graph.launch().unwrap();
    assert_eq!(comm.start_all_reduce(vec![1], Op::Sum).wait().unwrap(), [2]);
    // One rank's replay matches the other's calls.
    if place.rank == 0 {
        capture(&stream, || comm.all_reduce_in_place(&mut sums, Op::Sum).unwrap()).launch().unwrap();
    } else {
        comm.all_reduce_in_place(&mut sums, Op::Sum).unwrap();
    }
    comm.synchronize().unwrap();
    assert_eq!(other.clone_dtoh(&sums).unwrap(), [16; 9]);
    assert_eq!((other.clone_dtoh(&halves).unwrap(), other.clone_dtoh(&apart).unwrap()), (vec![8; 9], vec![2; 3]));
    assert!(other.clone_dtoh::<u32, _>(&inbox).unwrap().iter().all(|&value| value == place.rank as u32));
}
on_rigs!(replays_take_their_place_among_other_calls on both backends);

fn a_replay_is_checked_and_watched(rig: Rig) {
    let Some(place) = place() else {
        rig.run(2, &[("CASE", "mismatch")]);
        let mut ranks = rig.spawn(2, |_, command| command.env("CASE", "killed"));
        ranks[0].expect("launched");
        ranks.pop();
        return succeed(ranks);
    };
    let (comm, stream) = join(&place);
    let is_killed = env::var("CASE").unwrap() == "killed";
    let mut data = stream.alloc_zeros::<f32>(10).unwrap();
    let graphs = [Op::Sum, Op::Max].map(|op| capture(&stream, || comm.all_reduce_in_place(&mut data, op).unwrap()));
    for graph in graphs.iter() {
        graph.launch().unwrap();
    }
    comm.synchronize().unwrap();
    if is_killed && place.rank == 1 {
        return idle();
    }
    graphs[place.rank].launch().unwrap();
    graphs[0].launch().unwrap();
    println!("launched");
    stream.synchronize().unwrap();
    match comm.synchronize().unwrap_err() {
        error if is_killed => assert_blames(&error, ErrorKind::RankLost, 1, &["all_reduce"]),
        error => assert_blames(&error, ErrorKind::Mismatch, 1, &["sum", "max"]),
    }
}
on_rigs!(a_replay_is_checked_and_watched on both backends);

/// The second rank's launch never ends, so the replay passes its check and only its kernel waits.
#[test]
fn a_death_after_a_replay_was_checked_frees_the_stream() {
    let Some(place) = place() else {
        let mut ranks = FAKE_NCCL.spawn(2, |rank, command| command.env("FAKE_NCCL_STALL", ["", "ncclAllReduce"][rank]));
        ranks[0].expect("launched");
        thread::sleep(Duration::from_millis(300));
        ranks.pop();
        return succeed(ranks);
    };
    let (comm, stream) = join(&place);
    let mut data = stream.alloc_zeros::<f32>(10).unwrap();
    let mut call = || comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    if place.rank == 1 {
        return call();
    }
    capture(&stream, call).launch().unwrap();
    println!("launched");
    stream.synchronize().unwrap();
    assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::RankLost, 1, &["all_reduce"]);
}

fn a_graph_may_outlive_its_communicator(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = join(&place);
    let mut data = stream.clone_htod(&[1_u32]).unwrap();
    let graph = capture(&stream, || comm.all_reduce_in_place(&mut data, Op::Sum).unwrap());
    graph.launch().unwrap();
    drop(comm);
    assert_eq!(stream.clone_dtoh(&data).unwrap(), [2]);
    graph.launch().unwrap();
    stream.synchronize().unwrap();
}
on_rigs!(a_graph_may_outlive_its_communicator: fake FAKE_STAGED, #[ignore = "needs a GPU"] real REAL_STAGED);

fn what_the_host_takes_part_in_is_refused(rig: Rig) {
    let Some(place) = place() else { return rig.run(1, &[]) };
    let (comm, stream) = join(&place);
    let mut data = stream.alloc_zeros::<u8>(8).unwrap();
    let mut errors = Vec::new();
    capture(&stream, || {
        errors.push(comm.all_gather_bytes(&data).unwrap_err());
        errors.push(comm.all_reduce(&[0_u8; 8], &mut data, Op::Sum).unwrap_err());
        errors.push(comm.all_reduce_in_place(&mut data, |_: &mut [u8], _: &[u8]| ()).unwrap_err());
        errors.push(
            comm.all_reduce_in_place(&mut data, nccl_stub::Kernel::new(|_| std::fmt::Result::Ok(()))).unwrap_err(),
        );
        comm.all_reduce_in_place(&mut data, Op::BitOr).unwrap();
    });
    assert!(errors.iter().all(|error| error.to_string().contains("CUDA graph")), "{errors:?}");
    assert_sums(&comm, &stream);
}
on_rigs!(what_the_host_takes_part_in_is_refused on both backends);

#[test]
fn a_capture_is_refused_where_calls_block() {
    let Some(place) = place() else { return FAKE_STAGED.run(1, &[("FAKE_CUDA_MEM_OPS", "0")]) };
    let (comm, stream) = join(&place);
    let mut data = stream.alloc_zeros::<u8>(8).unwrap();
    capture(&stream, || {
        let error = comm.all_reduce_in_place(&mut data, Op::Sum).unwrap_err().to_string();
        assert!(error.contains("CUDA graph") && error.contains("driver"), "{error}");
    });
    assert_sums(&comm, &stream);
}
