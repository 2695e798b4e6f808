//! The trainer of the `gbdt` example, on threads whose timing and transports the test controls.

#[path = "../../examples/gbdt"]
#[allow(dead_code, reason = "the tests use a part")]
mod gbdt {
    pub mod data;
    pub mod histogram;
    pub mod train;
    pub mod tree;
}

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::Duration;

use gbdt::data::Table;
use gbdt::train::{Score, train};
use gbdt::tree::{self, Tree};
use nccl_stub::{Communicator, Config, Op, Transport, UniqueId};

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
    let id = &UniqueId::new().unwrap();
    let ranks = starts.len();
    thread::scope(|scope| {
        let start = |(rank, (mut model, transport))| {
            scope.spawn(move || {
                dawdle((seed, rank), 30);
                let config = Config::new().transport(transport).timeout(DEADLINE);
                let comm = Communicator::join(id, rank, ranks, config).unwrap();
                let mut table = Table::new(None, ranks);
                assert_eq!(table.load(&comm), [rank]);
                train(&comm, &table, &mut model, TREES, |trees, _| dawdle((seed, rank, trees), 5)).unwrap();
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
    let comm = Communicator::local(1, Config::new()).unwrap().remove(0);
    let mut table = Table::new(Some(5000), 1);
    table.load(&comm);
    let mut last = Score::default();
    train(&comm, &table, &mut Vec::new(), 20, |_, score| last = score).unwrap();
    assert!(last.right > 850 && last.rows == 1000 && last.auc > 0.93, "{last:?}");
}

#[test]
fn survivors_hold_every_row_once_and_load_only_what_they_lack() {
    let be_rank = |comm: Communicator| {
        let mut table = Table::new(Some(1000), 4);
        table.load(&comm);
        assert_eq!(table.training.labels.len(), 200);
        for members in [&[0, 1, 3][..], &[0, 3], &[0, 1, 2, 3]] {
            if members.contains(&comm.rank()) {
                let survivors = comm.subgroup(members).unwrap();
                let loaded = table.load(&survivors);
                assert!(members.len() != 3 || loaded.iter().all(|&shard| shard == 2), "{loaded:?}");
                assert_eq!(survivors.all_reduce_value(table.training.labels.len(), Op::Sum).unwrap(), 800);
            }
        }
    };
    thread::scope(|scope| {
        for comm in Communicator::local(4, Config::new().timeout(DEADLINE)).unwrap() {
            scope.spawn(|| be_rank(comm));
        }
    });
}
