//! Lost, absent and disagreeing ranks, of which NCCL itself says nothing.

use std::time::{Duration, Instant};
use std::{env, thread};

use nccl_stub::{Communicator, Config, ErrorKind, Op};

use crate::common::fakes::nccl_count;
use crate::common::gpu::{FAKE_NCCL, Rig, new_stream, place, succeed};
use crate::common::process::suspend;
use crate::{assert_blames, assert_sums, idle, on_rigs, reduce_and_wait};

fn a_killed_rank_is_named_and_the_rest_go_on(rig: Rig) {
    let Some(place) = place() else {
        for victim in [0, 2] {
            let mut ranks = rig.spawn(3, |_, command| command.env("VICTIM", victim.to_string()));
            for rank in ranks.iter_mut() {
                rank.expect("reducing");
            }
            let killed = Instant::now();
            drop(ranks.remove(victim));
            for rank in ranks.iter_mut() {
                rank.expect("failed");
            }
            println!("the survivors knew after {:?}", killed.elapsed());
            succeed(ranks);
        }
        return;
    };
    let (comm, stream) = place.join();
    let victim = env::var("VICTIM").unwrap().parse().unwrap();
    let mut data = stream.alloc_zeros::<f32>(1 << 16).unwrap();
    let mut step = || comm.all_reduce_in_place(&mut data, Op::Sum).and_then(|()| comm.synchronize());
    step().unwrap();
    println!("reducing");
    let error = std::iter::repeat_with(step).find_map(Result::err).unwrap();
    println!("failed");
    // The news may come during either call.
    let operation = if error.to_string().starts_with("synchronize") { "synchronize" } else { "all_reduce" };
    assert_blames(&error, ErrorKind::RankLost, victim, &[operation]);
    assert_eq!(reduce_and_wait(&comm, &stream).unwrap_err().rank(), Some(victim));
    let survivors = comm.shrink().unwrap();
    assert_eq!((survivors.ranks(), survivors.backend()), (2, rig.backend));
    assert_sums(&survivors, &stream);
}
on_rigs!(a_killed_rank_is_named_and_the_rest_go_on on both backends);

/// Rank 1's launch never ends, so every check passes and only the kernels wait.
#[test]
fn a_death_after_the_calls_were_checked_frees_the_stream() {
    let Some(place) = place() else {
        let stall = |rank| [("FAKE_NCCL_STALL", if rank == 1 { "ncclAllReduce" } else { "" })];
        let mut ranks = FAKE_NCCL.spawn(2, |rank, command| command.envs(stall(rank)));
        ranks[0].expect("checked");
        ranks.pop();
        return succeed(ranks);
    };
    let (comm, stream) = place.join();
    let mut data = stream.alloc_zeros::<f32>(10).unwrap();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    // A call on host buffers waits for the checks before it. This one is refused afterwards, as it has no receive.
    comm.send(&[0_u8], 0).unwrap_err();
    println!("checked");
    stream.synchronize().unwrap();
    assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::RankLost, 1, &["all_reduce"]);
}

#[test]
fn a_death_that_nccl_notices_first_is_named() {
    let Some(place) = place() else {
        let mut ranks = FAKE_NCCL.spawn(2, |_, command| command.env("FAKE_NCCL_FAIL", "ncclAllReduce=6"));
        ranks[0].expect("calling");
        thread::sleep(Duration::from_millis(600));
        ranks.pop();
        return succeed(ranks);
    };
    let (comm, stream) = place.join();
    if place.rank == 1 {
        return idle();
    }
    println!("calling");
    assert_blames(&reduce_and_wait(&comm, &stream).unwrap_err(), ErrorKind::RankLost, 1, &["all_reduce"]);
}

fn an_absent_rank_is_named_at_the_deadline(rig: Rig) {
    let Some(place) = place() else { return rig.run(3, &[("NCCL_STUB_TIMEOUT", "5")]) };
    let (comm, stream) = place.join();
    assert_sums(&comm, &stream);
    if place.rank == 2 {
        return idle();
    }
    let mut data = stream.alloc_zeros::<f32>(10).unwrap();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    if place.rank == 0 {
        stream.synchronize().unwrap();
    }
    assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::Timeout, 2, &["rank 2", "all_reduce"]);
}
on_rigs!(an_absent_rank_is_named_at_the_deadline on both backends);

fn a_job_that_is_suspended_past_its_timeout_carries_on(rig: Rig) {
    let Some(place) = place() else {
        let mut ranks = rig.spawn(2, |_, command| command.env("NCCL_STUB_TIMEOUT", "5"));
        ranks[0].expect("enqueued");
        suspend(&ranks, Duration::from_secs(7));
        thread::sleep(Duration::from_millis(200));
        ranks[1].tell("go on");
        return succeed(ranks);
    };
    let (comm, stream) = place.join();
    assert_sums(&comm, &stream);
    if place.rank == 1 {
        idle();
    }
    let mut data = stream.clone_htod(&[1_u32]).unwrap();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    println!("enqueued");
    comm.synchronize().unwrap();
    assert_eq!(stream.clone_dtoh(&data).unwrap(), [2]);
}
on_rigs!(a_job_that_is_suspended_past_its_timeout_carries_on on NCCL);

fn ranks_that_disagree_see_both_calls(rig: Rig) {
    const CASES: [(&str, [&str; 2]); 8] = [
        ("count", ["1000 x f32", "999 x f32"]),
        ("type", ["1000 x f32", "1000 x i32"]),
        ("operator", ["sum", "max"]),
        ("root", ["root 0", "root 1"]),
        ("collective", ["all_reduce(", "broadcast("]),
        ("memory", ["sum, on NCCL)", "sum)"]),
        ("transfer", ["send(1000 x f32", "recv(1000 x i32"]),
        ("order", ["send(1000 x f32", "all_gather_v("]),
    ];
    let Some(place) = place() else {
        for (case, _) in CASES.iter() {
            rig.run(2, &[("CASE", case)]);
        }
        return;
    };
    let (comm, stream) = place.join();
    assert_sums(&comm, &stream);
    let (case, words) = CASES.into_iter().find(|(case, _)| *case == env::var("CASE").unwrap()).unwrap();
    let mut floats = stream.alloc_zeros::<f32>(1000).unwrap();
    let mut integers = stream.alloc_zeros::<i32>(1000).unwrap();
    let called = match (case, place.rank) {
        ("count", 1) => comm.all_reduce_in_place(&mut floats.slice_mut(1..), Op::Sum),
        ("type", 1) => comm.all_reduce_in_place(&mut integers, Op::Sum),
        ("operator", 1) => comm.all_reduce_in_place(&mut floats, Op::Max),
        ("root", root) | ("collective", root @ 1) => comm.broadcast_in_place(&mut floats, root),
        ("memory", 1) => comm.all_reduce_in_place(&mut [0_f32; 1000], Op::Sum),
        ("transfer", 0) => comm.send(&floats, 1).and_then(|()| comm.barrier()),
        ("transfer", _) => comm.recv(&mut integers, 0),
        // NCCL would give the send's data to the all-gather, and then the all-gather's to a later receive.
        ("order", rank) => (if rank == 0 { comm.send(&floats, 1) } else { Ok(()) })
            .and_then(|()| comm.all_gather_v_in_place(&mut floats, &[1000, 0]))
            .and_then(|()| comm.barrier()),
        _ => comm.all_reduce_in_place(&mut floats, Op::Sum),
    };
    // Nothing but the watchdog ends this wait, where NCCL hangs.
    stream.synchronize().unwrap();
    assert_blames(&called.and_then(|()| comm.synchronize()).unwrap_err(), ErrorKind::Mismatch, 1, &words);
    assert_eq!(comm.synchronize().unwrap_err().kind(), ErrorKind::Mismatch);
}
on_rigs!(ranks_that_disagree_see_both_calls on NCCL);

fn a_rank_that_leaves_early_is_named(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    assert_sums(&comm, &stream);
    if place.rank == 0 {
        assert_blames(&reduce_and_wait(&comm, &stream).unwrap_err(), ErrorKind::RankLeft, 1, &["all_reduce"]);
    }
}
on_rigs!(a_rank_that_leaves_early_is_named on both backends);

fn a_rank_may_close_without_waiting_for_its_last_call(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    let mut data = stream.clone_htod(&vec![place.rank as u32; 1 << 18]).unwrap();
    thread::sleep(Duration::from_millis(200 * (1 - place.rank as u64)));
    comm.broadcast_in_place(&mut data, 1).unwrap();
    if place.rank == 0 {
        comm.synchronize().unwrap();
        assert!(stream.clone_dtoh(&data).unwrap().iter().all(|&value| value == 1));
    }
}
on_rigs!(a_rank_may_close_without_waiting_for_its_last_call on both backends);

#[test]
fn a_send_that_is_never_received_fails_when_the_peer_leaves() {
    let Some(place) = place() else {
        let mut ranks = FAKE_NCCL.spawn(2, |_, command| command);
        ranks[0].expect("sent");
        ranks.reverse();
        return succeed(ranks);
    };
    let (comm, stream) = place.join();
    if place.rank == 1 {
        return idle();
    }
    comm.send(&stream.alloc_zeros::<u8>(10).unwrap(), 1).unwrap();
    println!("sent");
    assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::RankLeft, 1, &["send"]);
}

#[test]
fn threads_that_disagree_never_reach_nccl() {
    if place().is_none() {
        return FAKE_NCCL.run(1, &[]);
    }
    let rank = |rank| {
        let comm = Communicator::join_named("threads", rank, 2, Config::new().device(rank)).unwrap();
        let error = comm.all_reduce_in_place(&mut new_stream(rank).alloc_zeros::<u8>(1 + rank).unwrap(), Op::Sum);
        assert_blames(&error.unwrap_err(), ErrorKind::Mismatch, 1, &["1 x u8", "2 x u8"]);
    };
    thread::scope(|scope| {
        for each in 0..2 {
            scope.spawn(move || rank(each));
        }
    });
    assert_eq!(nccl_count("ncclAllReduce"), 0);
}
