//! Shared buffers when a peer is stopped or killed in the middle of a call.

use std::fs;
use std::time::Duration;

use nccl_stub::{Communicator, Config, ErrorKind, Op, UniqueId};
use rustix::process::Signal;

use crate::common::process::{Child, DEADLINE, again, role};

const LEN: usize = 1 << 18;

/// How many files in memory this process has mapped that are as long as a buffer.
fn mapped_buffers() -> usize {
    let length = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:nccl-stub") && length(line) == Some(8 * LEN)).count()
}

/// Rank 1 sends itself `signal` with half of its share done. Rank 0's call fails, and it then uses its buffer.
fn run(signal: Signal, expected: ErrorKind) {
    let Some(role) = role() else {
        let id = UniqueId::new().unwrap();
        let [mut survivor, victim] = [0, 1].map(|rank| Child::spawn(&mut again(format!("{rank} {id}"))));
        survivor.expect("refilled");
        if signal == Signal::STOP {
            victim.signal(Signal::CONT);
            victim.succeed();
        }
        return drop(survivor.succeed());
    };
    let (rank, id) = role.split_once(' ').unwrap();
    let timeout = if signal == Signal::STOP { Duration::from_secs(2) } else { DEADLINE };
    let comm =
        Communicator::join(&id.parse().unwrap(), rank.parse().unwrap(), 2, Config::new().timeout(timeout)).unwrap();
    let mut buffer = comm.alloc_shared::<u64>(LEN).unwrap();
    buffer.fill(1);
    comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
    let part = 3..LEN - 5;
    let mut folded = 0;
    let outcome = comm.all_reduce_in_place(&mut buffer[part.clone()], |total: &mut [u64], next: &[u64]| {
        for (total, next) in total.iter_mut().zip(next) {
            *total += next;
        }
        if comm.rank() == 1 && (folded..folded + total.len()).contains(&(LEN / 4)) {
            // SAFETY: it takes only a number. Unlike `kill`, it acts before this thread goes on.
            unsafe { libc::raise(signal.as_raw()) };
        }
        folded += total.len();
    });
    if comm.rank() == 1 {
        // This rank's call may yet finish, but not with what rank 0 has written since.
        return assert!(outcome.is_err() || buffer[part].iter().all(|&value| value == 4));
    }
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.rank()), (expected, Some(1)), "{error}");
    assert!(buffer[LEN / 2 + 100..LEN / 2 + 200] == [4; 100], "the peer has written here directly");
    assert_eq!(mapped_buffers(), 1, "the peer's memory is let go");
    // The end stays as the call left it, so that a late write there would show too.
    buffer[..LEN * 5 / 8].fill(7);
    let left = buffer.to_vec();
    println!("refilled");
    std::io::stdin().read_line(&mut String::new()).unwrap();
    assert!(buffer[..] == left);
}

#[test]
fn a_peer_that_wakes_after_the_timeout_cannot_touch_the_buffer() {
    run(Signal::STOP, ErrorKind::Timeout);
}

#[test]
fn a_peer_that_dies_leaves_nothing_behind() {
    run(Signal::KILL, ErrorKind::RankLost);
}
