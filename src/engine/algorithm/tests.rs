//! Counts what each rank sends, at world sizes that cannot be timed on one machine.
//! `cargo test --lib traffic -- --nocapture` prints the counts.

use crate::config::Settings;
use crate::engine::Engine;
use crate::engine::bootstrap::{PeerInfo, wire};
use crate::engine::endpoint::Traffic;
use crate::memory::SpanMut;
use crate::operation::{Operation, Unit};
use crate::operation::{Reduction, Task};
use crate::{Config, Op, Transport};

/// Threads whose cards claim a host each, so that they choose the algorithms that a cluster would.
fn as_if_on_many_hosts(ranks: usize, settings: &Settings) -> Vec<Engine> {
    let member = |rank: usize| {
        let mut card = PeerInfo::new(settings).unwrap();
        card.host = (rank as u64).to_le_bytes();
        (card, settings.clone())
    };
    wire((0..ranks).map(member).collect()).unwrap().into_iter().map(Engine::start).collect()
}

/// Runs an all-reduce on every rank from this one thread, and returns the most that any rank did.
fn all_reduce(engines: &[Engine], bytes: usize) -> Traffic {
    let mut buffers = vec![vec![1u64; bytes / 8]; engines.len()];
    let task = |(engine, buffer): (&Engine, _)| {
        let mut task = Task::in_place(Operation::AllReduce, engine.world(), Unit::of::<u64>(), buffer, 0).unwrap();
        task.reduce_with(Reduction::BuiltIn(Op::Sum)).unwrap();
        [task]
    };
    let tasks: Vec<_> = engines.iter().zip(buffers.iter_mut().map(|buffer| SpanMut::of(buffer))).map(task).collect();
    Engine::run_together(&mut engines.iter().zip(tasks.iter().map(|task| &task[..])).collect::<Vec<_>>()).unwrap();
    let expected = vec![engines.len() as u64; bytes / 8];
    assert!(buffers.iter().all(|buffer| *buffer == expected));
    engines.iter().map(|engine| std::mem::take(&mut engine.endpoint().peers.traffic)).fold(
        Traffic::default(),
        |most, next| Traffic {
            rounds: most.rounds.max(next.rounds),
            messages: most.messages.max(next.messages),
            bytes: most.bytes.max(next.bytes),
        },
    )
}

#[test]
fn traffic_is_logarithmic_when_small_and_near_the_least_when_large() {
    const LARGE: usize = 5 << 18;
    for ranks in [8usize, 12, 32, 100, 256] {
        let config = Config::new().transport(Transport::Shm).timeout(std::time::Duration::from_secs(90));
        let engines = as_if_on_many_hosts(ranks, &config.resolve().unwrap());
        let [small, medium, large] = [8, 32 << 10, LARGE].map(|bytes| all_reduce(&engines, bytes));
        let (levels, least) = (ranks.ilog2() as usize, 2.0 * (ranks - 1) as f64 / ranks as f64 * LARGE as f64);
        let share = large.bytes as f64 / least;
        println!("{ranks} ranks: 8 B {small:?}; 32 KiB {medium:?}; 1.25 MiB {large:?}, {share:.3} of 2(n-1)/n");
        assert!(small.rounds <= levels + 2 && small.messages <= levels + 2, "{ranks}: {small:?}");
        assert!(medium.rounds <= 3 * levels + 2, "{ranks}: {medium:?}");
        assert!((1.0..1.02).contains(&share), "{ranks}: {large:?}");
    }
}
