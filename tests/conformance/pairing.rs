//! Calls that look alike, and that must not pair all the same.

use std::sync::mpsc;
use std::thread;

use nccl_stub::{Communicator, Config, Error, ErrorKind, Op, Result};

use crate::common::process::DEADLINE;

/// What `rank` returns on each rank of a world of threads. No rank leaves before all are done.
pub fn on_ranks<T: Send>(ranks: usize, rank: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    let comms = Communicator::local(ranks, Config::new().timeout(DEADLINE)).unwrap();
    thread::scope(|scope| {
        let threads: Vec<_> = comms.iter().map(|comm| scope.spawn(|| rank(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn assert_mismatch(error: &Error, words: &str) {
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn start_refused(comm: &Communicator) -> nccl_stub::Request<()> {
    comm.start((), |comm, ()| comm.all_gather(&[1u8], &mut [0u8; 99]))
}

const WAYS_TO_ABANDON: [fn(&Communicator); 3] =
    [|comm| _ = start_refused(comm).wait().unwrap_err(), |comm| drop(start_refused(comm)), |comm| drop(comm.batch())];

/// Each waits for something from every other rank.
const NEXT_CALLS: [fn(&Communicator) -> Result<()>; 6] = [
    Communicator::barrier,
    |comm| comm.all_reduce_in_place(&mut [1u64], Op::Sum),
    |comm| comm.labelled("loss").all_reduce_in_place(&mut vec![1u64; 1 << 16], Op::Sum),
    |comm| Ok(comm.start((), |comm, ()| comm.all_gather_bytes(b"text").map(drop)).wait()?),
    |comm| comm.batch().finish(),
    |comm| {
        let mut inboxes = vec![[0u8]; comm.ranks()];
        comm.group(|group| {
            for (peer, inbox) in inboxes.iter_mut().enumerate() {
                group.send(&[1u8], peer)?;
                group.recv(inbox, peer)?;
            }
            Ok(())
        })
    },
];

#[test]
fn the_call_after_one_that_a_rank_alone_abandoned_is_a_mismatch() {
    for (ranks, abandon) in [2, 3].into_iter().flat_map(|ranks| WAYS_TO_ABANDON.map(|way| (ranks, way))) {
        for next in NEXT_CALLS {
            let errors = on_ranks(ranks, |comm| {
                if comm.rank() == 1 {
                    abandon(comm);
                }
                next(comm).unwrap_err()
            });
            for error in errors.iter() {
                assert_mismatch(error, "after abandoning 1 request, batch or group");
            }
        }
    }
}

#[test]
fn ranks_that_all_abandon_a_call_go_on() {
    on_ranks(3, |comm| {
        for abandon in WAYS_TO_ABANDON {
            abandon(comm);
            for next in NEXT_CALLS {
                next(comm).unwrap();
            }
        }
        assert_eq!(comm.split(Some(0), 0).unwrap().unwrap().all_reduce_value(1, Op::Sum).unwrap(), 3);
    });
}

#[test]
fn an_abandoned_call_has_its_place_behind_the_requests_in_flight() {
    on_ranks(2, |comm| {
        let (release, gate) = mpsc::channel();
        let earlier = comm.start([1], move |comm, total| {
            gate.recv_timeout(DEADLINE).unwrap();
            comm.all_reduce_in_place(total, Op::Sum)
        });
        if comm.rank() == 0 {
            drop(comm.batch());
        }
        release.send(()).unwrap();
        assert_eq!(earlier.wait().unwrap(), [2]);
        if comm.rank() == 1 {
            drop(comm.batch());
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn synchronize_reports_a_refusal_that_nobody_has_seen_once() {
    on_ranks(1, |comm| {
        start_refused(comm).wait().unwrap_err();
        start_refused(comm).wait_in_place().unwrap_err();
        comm.synchronize().unwrap();
        drop(start_refused(comm));
        start_refused(comm).wait().unwrap_err();
        let error = comm.synchronize().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("nobody has waited for was refused: all_gather"), "{error}");
        comm.synchronize().unwrap();
    });
}

/// Among this many values, a 32-bit hash is all but sure to give two the same.
const BIRTHDAY: usize = 1 << 18;

#[test]
fn labels_that_a_short_hash_confuses_are_a_mismatch() {
    let errors = on_ranks(2, |comm| comm.labelled(["round 65597", "round 121651"][comm.rank()]).barrier().unwrap_err());
    for error in errors.iter() {
        assert_mismatch(error, "\"round 65597\" but rank 1 called barrier labelled \"round 121651\"")
    }
}

#[test]
fn counts_that_a_short_hash_confuses_are_a_mismatch() {
    // The 32-bit hash with which these were once compared.
    let mix = |hash: u64| (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let short_hash = |first: usize| {
        let hash =
            mix([first, BIRTHDAY - first].iter().fold(1, |hash, &count| mix(hash ^ count as u64).wrapping_add(1)));
        (hash ^ hash >> 32) as u32
    };
    let mut seen = std::collections::HashMap::new();
    let firsts = (1..BIRTHDAY).find_map(|first| Some([seen.insert(short_hash(first), first)?, first])).unwrap();
    let errors = on_ranks(2, |comm| {
        let counts = [firsts[comm.rank()], BIRTHDAY - firsts[comm.rank()]];
        comm.all_gather_v(&vec![1u8; counts[comm.rank()]], &mut vec![0u8; BIRTHDAY], &counts).unwrap_err()
    });
    for error in errors.iter() {
        assert_mismatch(error, "all_gather_v(u8, counts with hash");
    }
}

#[test]
fn a_group_that_was_swapped_for_another_communicators_is_refused() {
    let alone = Communicator::local(1, Config::new()).unwrap().remove(0);
    let pair = Communicator::local(2, Config::new().timeout(DEADLINE)).unwrap();
    let mut data = vec![7u8; 1 << 20];
    let outcome = pair[0].group(|outer| {
        let inner_outcome = alone.group(|inner| {
            std::mem::swap(outer, inner);
            Ok(())
        });
        assert_eq!(inner_outcome.unwrap_err().kind(), ErrorKind::InvalidArgument);
        outer.all_to_all_in_place(&mut data)
    });
    assert!(outcome.unwrap_err().to_string().contains("exchanged for one of another communicator"));
    assert!(pair[0].failure().is_none() && alone.failure().is_none());
}

#[test]
fn batch_keys_that_were_made_to_hash_alike_are_a_mismatch() {
    // Under a hash that can be run backwards, the high half of a key can undo any change in its low half.
    let step = |hash: u64, word: u64| {
        let hash = hash ^ word;
        (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1)
    };
    let key = |low: u64| i128::from(step(step(1, u64::MAX), low) as i64) << 64 | i128::from(low);
    let errors = on_ranks(2, |comm| {
        let mut histogram = [1u8];
        let batch = comm.batch();
        batch.all_reduce_in_place(key(comm.rank() as u64), &mut histogram, Op::Sum).unwrap();
        batch.finish().unwrap_err()
    });
    for error in errors.iter() {
        assert_mismatch(error, "called nothing");
    }
}
