//! Long sends between processes that share a GPU, which go through the sender's scratch.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use nccl_stub::cudarc::driver::{CudaSlice, CudaStream};
use nccl_stub::{Communicator, ErrorKind, Op};
use rustix::process::Signal;

use crate::common::gpu::{FAKE_STAGED, ON_GPU, Rig, place, succeed};
use crate::graphs::capture;
use crate::shared_gpu::{agree, assert_all, fake_count, has_newly_logged, join};
use crate::stalls::{PER_THREAD, hold_up};
use crate::{assert_blames, assert_sums, idle, on_rigs};

/// In elements of four bytes, the least that is handed over, and more than one side of a scratch area holds.
const LEAST: usize = 1 << 20;
const LONG: usize = (8 << 20) + 1001;
const HANDED_OVER: &str = "a transfer stays on the GPU";
/// On a busy host, the two ends often miss each other.
const TRIES: usize = 400;

/// Queues the send from rank 0 to rank 1, and says whether this rank's end was handed over.
fn pass(comm: &Communicator, data: &mut CudaSlice<u32>) -> bool {
    match comm.rank() {
        0 => comm.send(data, 1).unwrap(),
        1 => comm.recv(data, 0).unwrap(),
        _ => {}
    }
    has_newly_logged(HANDED_OVER)
}

/// Sends `value`s until the ends have come to a send together. Every result is checked.
fn pass_until_handed_over(comm: &Communicator, stream: &Arc<CudaStream>, len: usize, value: u32) {
    let expected = Vec::from_iter((value..).take(len));
    let mut data = stream.clone_htod(&expected).unwrap();
    for _ in 0..TRIES {
        if comm.rank() == 1 {
            stream.memset_zeros(&mut data).unwrap();
        }
        stream.synchronize().unwrap();
        comm.barrier().unwrap();
        let is_handed_over = pass(comm, &mut data);
        assert!(stream.clone_dtoh(&data).unwrap() == expected);
        match comm.all_reduce_value(u8::from(is_handed_over), Op::Sum).unwrap() {
            0 => {}
            ends => return assert_eq!(ends, 2),
        }
    }
    panic!("no send was handed over");
}

/// Each collective changes sides, and the third rank takes no part in the sends.
fn sends_go_in_pieces_on_either_side(rig: Rig) {
    let Some(place) = place() else { return rig.run(3, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    agree(&comm, &stream);
    for (value, len) in [(1, LONG), (2, LEAST), (3, LEAST)] {
        pass_until_handed_over(&comm, &stream, len, value);
        assert_sums(&comm, &stream);
    }
}
on_rigs!(sends_go_in_pieces_on_either_side on one GPU);

#[test]
fn a_piece_takes_two_launches_at_each_end() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    let mut data = stream.alloc_zeros::<u32>(LEAST).unwrap();
    assert!(!pass(&comm, &mut data), "a send took the scratch");
    agree(&comm, &stream);
    let before = fake_count("fakeCudaLaunches");
    pass_until_handed_over(&comm, &stream, LEAST, 1);
    assert_eq!(fake_count("fakeCudaLaunches"), before + 2);
}

fn both_ends_stage_if_one_is_unable_or_late(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    agree(&comm, &stream);
    for odd_one in 0..2 {
        for case in ["on the host", "in a longer group", "late"] {
            let mut on_host = vec![u32::from(place.rank == 0); LEAST];
            let mut data = stream.clone_htod(&on_host).unwrap();
            let mut short = stream.clone_htod(&[place.rank as u32]).unwrap();
            comm.barrier().unwrap();
            match (case, place.rank) {
                ("on the host", 0) if odd_one == 0 => comm.send(&on_host, 1).unwrap(),
                ("on the host", 1) if odd_one == 1 => {
                    comm.recv(&mut on_host, 0).unwrap();
                    stream.memcpy_htod(&on_host, &mut data).unwrap();
                }
                ("in a longer group", 0) if odd_one == 0 => {
                    comm.group(|group| group.send(&data, 1).and_then(|()| group.send(&short, 1))).unwrap();
                }
                ("in a longer group", 1) if odd_one == 1 => {
                    comm.group(|group| group.recv(&mut data, 0).and_then(|()| group.recv(&mut short, 0))).unwrap();
                }
                ("in a longer group", _) => assert!(!pass(&comm, &mut data) && !pass(&comm, &mut short)),
                ("late", rank) if rank == odd_one => {
                    thread::sleep(Duration::from_millis(500));
                    assert!(!pass(&comm, &mut data));
                }
                _ => assert!(!pass(&comm, &mut data)),
            }
            assert_all(&stream, &data, 1);
            // The ends still count alike.
            pass_until_handed_over(&comm, &stream, LEAST, 5);
        }
    }
}
on_rigs!(both_ends_stage_if_one_is_unable_or_late on one GPU);

/// The first rank's other thread is held up before it fills the side that a handover would use.
#[test]
fn a_send_is_staged_while_a_collective_that_blocks_has_the_scratch() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    let other = comm.split(Some(0), 0).unwrap().unwrap();
    agree(&comm, &stream);
    let mut data = stream.clone_htod(&vec![7 + place.rank as u32; LONG]).unwrap();
    let mut sums = stream.clone_htod(&[1_u32; 10]).unwrap();
    let (hand_out, held) = mpsc::channel();
    thread::scope(|scope| {
        if place.rank == 0 {
            scope.spawn(|| {
                stream.context().bind_to_thread().unwrap();
                hand_out.send(hold_up(PER_THREAD)).unwrap();
                let mut sums = [1_u32; 10];
                comm.all_reduce_in_place(&mut sums, Op::Sum).unwrap();
                assert_eq!(sums, [2; 10]);
            });
        } else {
            comm.all_reduce_in_place(&mut sums, Op::Sum).unwrap();
        }
        let _held = (place.rank == 0).then(|| held.recv().unwrap());
        other.barrier().unwrap();
        thread::sleep(Duration::from_secs(2));
        other.barrier().unwrap();
        assert!(!pass(&comm, &mut data));
    });
    assert_all(&stream, &data, 7);
    assert_all(&stream, &sums, 1 + place.rank as u32);
}

/// The receiver calls what the sender replays.
fn a_captured_send_is_staged_and_so_are_the_later_ones(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    // SAFETY: this test has one stream. cudarc's events would spoil a capture.
    unsafe { stream.context().disable_event_tracking() };
    agree(&comm, &stream);
    pass_until_handed_over(&comm, &stream, LEAST, 1);
    let mut data = stream.clone_htod(&vec![7_u32; LEAST]).unwrap();
    let graph = (place.rank == 0).then(|| capture(&stream, || comm.send(&data, 1).unwrap()));
    for turn in 0..8 {
        if place.rank == 1 {
            stream.memset_zeros(&mut data).unwrap();
        }
        comm.barrier().unwrap();
        match &graph {
            Some(graph) if turn % 4 == 3 => graph.launch().unwrap(),
            _ => assert!(!pass(&comm, &mut data)),
        }
        assert_all(&stream, &data, 7);
    }
    comm.synchronize().unwrap();
}
on_rigs!(a_captured_send_is_staged_and_so_are_the_later_ones on one GPU);

/// Each try has a communicator of its own, since the mismatch fails it.
fn a_handover_is_checked_against_its_receive(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[ON_GPU]) };
    let (world, stream) = join(&place);
    for _ in 0..TRIES {
        let comm = world.split(Some(0), 0).unwrap().unwrap();
        agree(&comm, &stream);
        let mut data = stream.clone_htod(&vec![1_u32; LEAST + place.rank]).unwrap();
        comm.barrier().unwrap();
        let is_handed_over = pass(&comm, &mut data);
        assert_eq!(comm.synchronize().unwrap_err().kind(), ErrorKind::Mismatch);
        assert_all(&stream, &data, [1, u32::MAX][place.rank]);
        if is_handed_over {
            return world.barrier().unwrap();
        }
    }
    panic!("no send was handed over");
}
on_rigs!(a_handover_is_checked_against_its_receive on one GPU);

/// The victim is hit when both ends are queued, and before its stream has come to its own.
fn a_lost_end_is_named_and_frees_the_other(rig: Rig) {
    let Some(place) = place() else {
        for (case, victim) in [("killed", 0), ("killed", 1), ("stopped", 0), ("stopped", 1)] {
            let timeout = ("NCCL_STUB_TIMEOUT", if case == "stopped" { "6" } else { "60" });
            let variables = [ON_GPU, timeout, ("CASE", case), ("VICTIM", ["0", "1"][victim])];
            let mut ranks = rig.spawn(2, |_, command| command.envs(variables));
            for rank in ranks.iter_mut() {
                rank.expect("queued");
            }
            let victim = ranks.remove(victim);
            victim.signal(if case == "killed" { Signal::KILL } else { Signal::STOP });
            succeed(ranks);
        }
        return;
    };
    let (comm, stream) = join(&place);
    let victim = env::var("VICTIM").unwrap().parse().unwrap();
    agree(&comm, &stream);
    let mut data = stream.clone_htod(&vec![1_u32; LEAST]).unwrap();
    let handed_over = (0..TRIES).find_map(|_| {
        comm.synchronize().and_then(|()| comm.barrier()).unwrap();
        let held = (place.rank == victim).then(|| hold_up(stream.cu_stream()));
        pass(&comm, &mut data).then_some(held)
    });
    let _held = handed_over.expect("no send was handed over");
    println!("queued");
    if place.rank == victim {
        return idle();
    }
    let kind = if env::var("CASE").unwrap() == "killed" { ErrorKind::RankLost } else { ErrorKind::Timeout };
    stream.synchronize().unwrap();
    assert_blames(&comm.synchronize().unwrap_err(), kind, victim, &[]);
    assert_all(&stream, &data, [1, u32::MAX][place.rank]);
}
on_rigs!(a_lost_end_is_named_and_frees_the_other on one GPU);
