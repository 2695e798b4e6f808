//! The trainer of the `gbdt` example, on threads whose timing and transports the test controls.

#[path = "../../examples/gbdt"]
#[allow(dead_code, reason = "the tests use a part")]
mod gbdt {
    pub mod data;
    pub mod histogram;
    pub mod sketch;
    pub mod train;
    pub mod tree;
}

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::Duration;

use gbdt::data::Table;
use gbdt::train::train;
use gbdt::tree::{self, Tree};
use nccl_stub::{Communicator, Config, Transport, UniqueId};

use crate::common::process::DEADLINE;

const TREES: usize = 6;

/// Sleeps for a time below `most` milliseconds that `seed` decides.
fn dawdle(seed: impl Hash, most: u64) {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    thread::sleep(Duration::from_micros(hasher.finish() % (1000 * most)));
}

/// Each rank's model, when it starts from the one given and may use the transport given.
fn trained(seed: usize, starts: Vec<(Vec<Tree>, Transport)>) -> Vec<Vec<Tree>> {
    let (id, table, ranks) = (&UniqueId::new().unwrap(), &Table::new(None), starts.len());
    thread::scope(|scope| {
        let start = |(rank, (mut model, transport))| {
            scope.spawn(move || {
                dawdle((seed, rank), 30);
                let config = Config::new().transport(transport).timeout(DEADLINE);
                let comm = Communicator::join(id, rank, ranks, config).unwrap();
                train(&comm, table, &mut model, TREES, |trees, _| dawdle((seed, rank, trees), 5)).unwrap();
                model
            })
        };
        let threads: Vec<_> = starts.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn serial_model() -> Vec<Tree> {
    trained(0, vec![(Vec::new(), Transport::Auto)]).remove(0)
}

#[test]
fn twenty_trainings_with_random_timing_give_one_model() {
    let expected = tree::hash(&serial_model());
    for seed in 0..20 {
        // Shared memory where there is any, TCP, or TCP to every third rank.
        let uses_tcp = |rank| [false, true, rank % 3 == 1][seed % 3];
        let start = |rank| (Vec::new(), if uses_tcp(rank) { Transport::Tcp } else { Transport::Auto });
        for model in trained(seed, (0..[3, 5][seed % 2]).map(start).collect()) {
            assert_eq!(tree::hash(&model), expected, "seed {seed}");
        }
    }
}

#[test]
fn survivors_that_are_a_tree_apart_finish_the_same_model() {
    let whole = serial_model();
    for model in trained(0, [3, 2, 3].map(|trees| (whole[..trees].to_vec(), Transport::Auto)).into()) {
        assert_eq!(tree::hash(&model), tree::hash(&whole));
    }
}

#[test]
fn it_learns_synthetic_data() {
    let (comm, mut last) = (Communicator::local(1, Config::new()).unwrap().remove(0), [0; 2]);
    train(&comm, &Table::new(Some(5000)), &mut Vec::new(), 20, |_, accuracy| last = accuracy).unwrap();
    assert!(last[0] > 850 && last[1] == 1000, "{last:?}");
}
