//! Typed gathers, closures and compound keys in batches, arrays in groups, and the warning of a pool that is too small.

use std::time::Duration;

use nccl_stub::bytemuck::{Pod, Zeroable};
use nccl_stub::{Communicator, Config, ErrorKind, Op};
use rayon::prelude::*;

use crate::common::process::{Child, again, role};
use crate::cpu::{WORLDS, World};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[bytemuck(crate = "nccl_stub::bytemuck")]
#[repr(C)]
struct Split {
    gain: f32,
    rank: u32,
}

fn keep_best(best: &mut [Split], next: &[Split]) {
    for (best, next) in best.iter_mut().zip(next).filter(|(best, next)| next.gain > best.gain) {
        *best = *next;
    }
}

#[test]
fn arrays_of_unknown_lengths_are_gathered() {
    let of_rank = |rank: usize| vec![Split { gain: 0.5, rank: rank as u32 }; [3, 0, 100_000][rank]];
    for world in WORLDS {
        world.run(3, Config::new(), |comm| {
            let expected = Vec::from_iter((0..3).map(of_rank));
            assert!(comm.all_gather_arrays(&of_rank(comm.rank())).unwrap() == expected);
            assert!(comm.gather_arrays(&of_rank(comm.rank()), 1).unwrap() == (comm.rank() == 1).then_some(expected));
            assert_eq!(comm.all_gather_arrays(&[()]).unwrap_err().kind(), ErrorKind::InvalidArgument);
        });
    }
}

#[test]
fn arrays_of_different_types_or_over_the_limit_fail() {
    type Gather = fn(&Communicator) -> nccl_stub::Result<()>;
    let cases: [(Gather, _, _); 3] = [
        (
            |comm| {
                if comm.rank() == 0 {
                    comm.all_gather_arrays(&[1f32]).map(drop)
                } else {
                    comm.all_gather_arrays(&[1i32]).map(drop)
                }
            },
            ErrorKind::Mismatch,
            "all_gather_arrays(i32",
        ),
        (
            |comm| {
                if comm.rank() == 0 {
                    comm.gather_arrays(&[1f32], 0).map(drop)
                } else {
                    comm.gather_arrays(&[1i32], 0).map(drop)
                }
            },
            ErrorKind::Mismatch,
            "gather_arrays(i32",
        ),
        (|comm| comm.all_gather_arrays(&[0u64; 20]).map(drop), ErrorKind::LimitExceeded, "160 bytes"),
    ];
    for (gather, kind, words) in cases {
        World::Shm.run(2, Config::new().max_bytes(100), |comm| {
            let error = gather(comm).and_then(|()| comm.barrier()).unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        });
    }
}

#[test]
fn a_labelled_batch_takes_closures_and_compound_keys_from_a_pool() {
    World::Mixed.run(3, Config::new(), |comm| {
        let own = |node: usize| [Split { gain: f32::from(node % 3 == comm.rank()), rank: comm.rank() as u32 }];
        let mut splits = Vec::from_iter((0..20).map(own));
        let mut counts = [[1u32; 4]; 20];
        let batch = comm.labelled("level").batch();
        let added = splits.par_iter_mut().zip(&mut counts).enumerate().try_for_each(|(node, (split, counts))| {
            batch.all_reduce_in_place((node, "best"), split, keep_best)?;
            batch.all_reduce_in_place((node, 7), counts, Op::Sum)
        });
        added.and_then(|()| batch.finish()).unwrap();
        assert!((0..).zip(&splits).all(|(node, split)| *split == [Split { gain: 1.0, rank: node % 3 }]));
        assert_eq!(counts, [[3; 4]; 20]);
        assert_eq!(comm.stats().rows[0].label, "level");
    });
}

#[test]
fn batches_that_differ_in_a_compound_key_or_a_closure_name_the_key() {
    for has_other_key in [true, false] {
        World::Shm.run(2, Config::new(), |comm| {
            let mut counts = [1u32];
            let batch = comm.batch();
            match comm.rank() {
                0 => batch.all_reduce_in_place((1, 2), &mut counts, Op::Sum),
                _ if has_other_key => batch.all_reduce_in_place((2, 1), &mut counts, Op::Sum),
                _ => batch.all_reduce_in_place((1, 2), &mut counts, |_: &mut [u32], _: &[u32]| ()),
            }
            .unwrap();
            let error = batch.finish().unwrap_err();
            assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("key (1, 2)"), "{error}");
        });
    }
}

#[test]
fn a_group_reduces_arrays_as_a_communicator_does() {
    World::Shm.run(2, Config::new(), |comm| {
        let mut pairs = vec![[1.0f64, 2.0]; 3];
        let mut share = [[0usize; 2]];
        let outcome = comm.group(|group| {
            group.all_reduce_in_place(&mut pairs, Op::Sum)?;
            group.reduce_scatter(&[[1usize, 2], [3, 4]], &mut share, Op::Sum)
        });
        outcome.unwrap();
        assert_eq!((pairs, share[0]), (vec![[2.0, 4.0]; 3], [[2, 4], [6, 8]][comm.rank()]));
    });
}

#[test]
fn a_pool_with_fewer_threads_than_ranks_is_warned_of() {
    if role().is_none() {
        let output = Child::spawn(&mut again("pool")).succeed();
        assert_eq!(output.matches("of Communicator::local(3) has made no call").count(), 1, "{output}");
        return;
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let comms = Communicator::local(3, Config::new().timeout(Duration::from_secs(7))).unwrap();
    pool.install(|| comms.into_par_iter().for_each(|comm| assert!(comm.barrier().is_err())));
}
