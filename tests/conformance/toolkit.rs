//! How batches, labels and objects fail, and what the statistics say.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nccl_stub::{Communicator, Config, Error, ErrorKind, Op, Result, UniqueId};
use rayon::prelude::*;
use tracing::span::{Attributes, Id, Record};

use crate::cpu::{WORLDS, World};

/// Every rank's error from `call`, or from the barrier that follows it.
fn failures(
    world: World,
    ranks: usize,
    config: Config,
    call: impl Fn(&Communicator) -> Result<()> + Sync,
) -> Vec<Error> {
    world.run(ranks, config, |comm| call(comm).and_then(|()| comm.barrier()).unwrap_err())
}

#[track_caller]
fn assert_all(errors: Vec<Error>, kind: ErrorKind, words: &[&str]) {
    for error in errors {
        assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
    }
}

#[test]
fn a_batch_longer_than_one_fused_call_works_on_a_thread_pool() {
    World::Shm.run(2, Config::new(), |comm| {
        let mut histograms = vec![vec![[0i64; 2]; 500]; 200];
        let batch = comm.batch();
        histograms.par_iter_mut().enumerate().for_each(|(feature, histogram)| {
            histogram.fill([feature as i64, comm.rank() as i64]);
            batch.all_reduce_in_place(feature, histogram, Op::Sum).unwrap();
        });
        batch.finish().unwrap();
        assert!((0..).zip(&histograms).all(|(feature, histogram)| *histogram == [[2 * feature, 1]; 500]));
    });
}

#[test]
fn batches_that_differ_name_the_key_and_change_nothing() {
    let usual = [("age", 4, Op::Sum), ("height", 4, Op::Sum)];
    let cases: [(&[_], _); 5] = [
        (&[("age", 4, Op::Sum)], ["key \"height\"", "nothing"]),
        (&[], ["key \"age\"", "nothing"]),
        (&[("age", 4, Op::Sum), ("girth", 4, Op::Sum)], ["key \"girth\"", "nothing"]),
        (&[("age", 3, Op::Sum), ("height", 5, Op::Sum)], ["key \"age\"", "3 x i32"]),
        (&[("age", 4, Op::Sum), ("height", 4, Op::Max)], ["key \"height\"", "max"]),
    ];
    for ((odd, words), (ranks, culprit)) in cases.into_iter().zip([(2, 1), (3, 0), (9, 5), (3, 2), (2, 0)]) {
        let errors = failures(World::Mixed, ranks, Config::new(), |comm| {
            let mut buffers = [[1i32; 5]; 2];
            let batch = comm.batch();
            for (&(key, len, op), buffer) in if comm.rank() == culprit { odd } else { &usual }.iter().zip(&mut buffers)
            {
                batch.all_reduce_in_place(key, &mut buffer[..len], op)?;
            }
            let outcome = batch.finish();
            assert!(outcome.is_err() && buffers == [[1; 5]; 2]);
            outcome
        });
        assert_all(errors, ErrorKind::Mismatch, &words);
    }
}

#[test]
fn a_batch_that_is_dropped_unfinished_fails_the_communicator() {
    let comm = Communicator::local(1, Config::new()).unwrap().remove(0);
    drop(comm.batch());
    assert!(comm.failure().is_none());
    let mut buffer = [1u8];
    comm.batch().all_reduce_in_place(0, &mut buffer, Op::Sum).unwrap();
    assert_all(vec![comm.failure().unwrap()], ErrorKind::Aborted, &["without finishing"]);
}

#[test]
fn different_labels_are_a_mismatch_that_shows_both() {
    let calls: [fn(&Communicator) -> Result<()>; 8] = [
        |comm| comm.all_reduce_value(1u8, Op::Sum).map(drop),
        Communicator::barrier,
        |comm| comm.gather_object(&1u8, 0).map(drop),
        |comm| comm.batch().finish(),
        |comm| comm.split(None, 0).map(drop),
        |comm| Ok(comm.start_all_reduce([1u8], Op::Sum).wait().map(drop)?),
        |comm| {
            comm.group(|group| if comm.rank() == 1 { group.send(&[1u8], 0) } else { Ok(()) })
                .and_then(|()| if comm.rank() == 0 { comm.recv(&mut [0u8], 1) } else { Ok(()) })
        },
        |comm| {
            let none = vec![0; comm.ranks()];
            comm.all_to_all_v(&[0u8; 0], &none, &none, &mut [0u8; 0], &none, &none)
        },
    ];
    for (call, (world, ranks)) in calls.into_iter().zip(WORLDS.into_iter().flat_map(|world| [(world, 2), (world, 5)])) {
        let labelled = |comm: &Communicator| call(&comm.labelled(if comm.rank() == 1 { "loss" } else { "histogram" }));
        assert_all(
            failures(world, ranks, Config::new(), labelled),
            ErrorKind::Mismatch,
            &["\"loss\"", "\"histogram\""],
        );
    }
    let unlabelled = |comm: &Communicator| comm.labelled(["", "loss"][comm.rank()]).barrier();
    assert_all(failures(World::Shm, 2, Config::new(), unlabelled), ErrorKind::Mismatch, &["barrier but", "\"loss\""]);
}

#[test]
fn a_timeout_names_the_label() {
    let comms = Communicator::local(2, Config::new().timeout(Duration::from_millis(200))).unwrap();
    assert_all(vec![comms[0].labelled("histogram").barrier().unwrap_err()], ErrorKind::Timeout, &["\"histogram\""]);
}

#[test]
fn a_label_for_each_round_keeps_the_statistics_bounded() {
    World::Shm.run(2, Config::new(), |comm| {
        for round in 0..5000 {
            comm.labelled(&format!("round {round}")).barrier().unwrap();
        }
        let rows = comm.stats().rows;
        assert_eq!((rows.len(), rows.iter().map(|row| row.calls).sum::<u64>()), (1025, 5000));
    });
}

#[test]
fn objects_obey_the_limit_and_their_type() {
    let calls: [fn(&Communicator, &String) -> Result<()>; 3] = [
        |comm, text| comm.gather_object(text, 0).map(drop),
        |comm, text| comm.scatter_object(Some(&[text.clone(), text.clone()]), 1).map(drop),
        |comm, text| if comm.rank() == 1 { comm.send_object(text, 0) } else { comm.recv_object::<String>(1).map(drop) },
    ];
    for call in calls {
        let errors = failures(World::Tcp, 2, Config::new().max_bytes(100), |comm| call(comm, &"x".repeat(200)));
        assert_all(errors, ErrorKind::LimitExceeded, &["rank 1 sends", "NCCL_STUB_MAX_BYTES"]);
    }
    let other_type = |comm: &Communicator| {
        if comm.rank() == 0 { comm.send_object("x", 1) } else { comm.recv_object::<u32>(0).map(drop) }
    };
    assert_all(failures(World::Shm, 2, Config::new(), other_type), ErrorKind::Mismatch, &["no u32"]);
    let plain =
        |comm: &Communicator| if comm.rank() == 0 { comm.send(&[1u64], 1) } else { comm.recv_bytes(0).map(drop) };
    assert_all(failures(World::Shm, 2, Config::new(), plain), ErrorKind::Mismatch, &["recv_bytes"]);

    let id = UniqueId::new().unwrap();
    assert_eq!(World::Named.run(2, Config::new(), |comm| comm.broadcast_object(Some(&id), 0).unwrap()), [id; 2]);
}

#[test]
fn every_rank_learns_which_is_late_even_through_a_tree() {
    const LATE: Duration = Duration::from_millis(150);
    for (world, ranks, late) in [(World::Shm, 2, 0), (World::Named, 4, 2), (World::Tcp, 8, 5)] {
        for stats in world.run(ranks, Config::new(), |comm| {
            for _ in 0..3 {
                thread::sleep(if comm.rank() == late { LATE } else { Duration::ZERO });
                comm.labelled("histogram").all_reduce_in_place(&mut [0u64; 64], Op::Sum).unwrap();
            }
            comm.all_gather_bytes(b"abc").unwrap();
            comm.stats()
        }) {
            let (slowest, waited) = stats.slowest().unwrap();
            assert!(slowest == late && waited > LATE, "{stats:?}");
            let rows: Vec<_> =
                stats.rows.iter().map(|row| (row.operation, &*row.label, row.calls, row.bytes)).collect();
            assert_eq!(rows, [("all_gather_bytes", "", 1, 3 * ranks as u64), ("all_reduce", "histogram", 3, 1536)]);
            assert!(stats.rank == late || stats.rows[1].waiting > LATE && stats.rows[1].moving < stats.rows[1].waiting);
            assert!(stats.to_string().contains(&format!("rank {late} is the slowest")), "{stats}");
        }
    }
}

struct Spans(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Spans {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.0.lock().unwrap().push(span.values().to_string());
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &tracing::Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn every_call_has_a_span() {
    let comm = Communicator::local(1, Config::new()).unwrap().remove(0);
    let spans = Arc::default();
    // With a lone subscriber, `tracing` would let another test's thread decide that nobody wants the span.
    let _second = tracing::Dispatch::new(Spans(Arc::default()));
    tracing::subscriber::with_default(Spans(Arc::clone(&spans)), || {
        for _ in 0..300 {
            comm.labelled("loss").all_reduce_value(1.0f64, Op::Sum).unwrap();
        }
    });
    let spans = spans.lock().unwrap();
    assert_eq!(spans.len(), 300);
    assert!(["all_reduce", "loss", "8"].iter().all(|word| spans[299].contains(word)), "{}", spans[299]);
}
