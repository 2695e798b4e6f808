//! Counts what schedules send, at world sizes that cannot be timed on one machine.
//! `cargo test --lib traffic -- --nocapture` prints the counts.

use std::collections::BTreeSet;

use super::Holders::{All, Blocks, Root};
use super::*;
use crate::engine::hosts::Hosts;

#[derive(Debug)]
struct Traffic {
    /// What leaves the busiest host, in buffers.
    sent: f64,
    /// The rounds in which something crosses between hosts, and the messages that do.
    crossings: usize,
    messages: usize,
    /// The most peers that any rank sends to.
    peers: usize,
}

fn in_blocks(hosts: usize, each: usize) -> Topology {
    Topology::new(Hosts::from_names((0..hosts * each).map(|rank| rank / each)))
}

fn dealt(hosts: usize, each: usize) -> Topology {
    Topology::new(Hosts::from_names((0..hosts * each).map(|rank| rank % hosts)))
}

fn count(topology: &Topology, route: Route) -> Traffic {
    let (hosts, mut rounds, mut messages, mut peers) = (&topology.hosts, BTreeSet::new(), 0, 0);
    let mut sent = vec![0; hosts.count];
    for &rank in topology.members.iter().flatten() {
        let stages = Schedule::new(topology, route, rank).stages;
        let sends = || stages.iter().flat_map(|stage| stage.sends.iter().map(|share| (stage.ticks.0, share)));
        peers = peers.max(BTreeSet::from_iter(sends().map(|(_, share)| share.rank)).len());
        for (tick, share) in sends().filter(|(_, share)| hosts.of(share.rank) != hosts.of(rank)) {
            sent[hosts.of(rank)] += share.interval.width();
            rounds.insert(tick);
            messages += 1;
        }
    }
    let sent = sent.into_iter().max().unwrap() as f64 / Interval::WHOLE.width() as f64;
    let traffic = Traffic { sent, crossings: rounds.len(), messages, peers };
    println!("{} hosts of up to {}, {route:?}: {traffic:?}", hosts.count, hosts.fullest);
    traffic
}

fn long(input: Holders, output: Holders) -> Route {
    Route { input, output, is_divided: true, keeps_order: false }
}

/// The least that some host must send in an all-reduce.
fn least(hosts: usize) -> f64 {
    2.0 * (hosts - 1) as f64 / hosts as f64
}

#[test]
fn traffic_is_the_least_possible_in_a_few_rounds() {
    for (hosts, each, levels) in [(2, 4, 1), (2, 8, 1), (4, 1, 2), (3, 3, 1), (5, 6, 1), (12, 2, 2), (64, 16, 2)] {
        let topology = if hosts == 5 { dealt(hosts, each) } else { in_blocks(hosts, each) };
        let whole = count(&topology, long(All, All));
        assert!((0.999..1.05).contains(&(whole.sent / least(hosts))), "{whole:?}");
        assert!(whole.crossings == 2 * levels && whole.peers <= 22, "{whole:?}");
        for half in [long(All, Blocks), long(Blocks, All)].map(|route| count(&topology, route)) {
            assert!(half.sent / least(hosts) < 0.53 && half.crossings == levels, "{half:?}");
        }
        let short = count(&topology, Route::BARRIER);
        assert!(short.crossings <= hosts.next_power_of_two().ilog2() as usize + 1, "{short:?}");
        assert_eq!(short.messages, 2 * (hosts - 1));
    }
}

#[test]
fn traffic_of_a_reduce_leaves_each_host_once() {
    for (hosts, each) in [(2, 4), (3, 3), (7, 2)] {
        assert!(count(&in_blocks(hosts, each), long(All, Root(4))).sent < 1.001);
    }
}

#[test]
fn traffic_in_the_fixed_order_is_one_partial_for_each_subtree() {
    let sent = |topology: Topology| count(&topology, Route { keeps_order: true, ..long(All, All) }).sent;
    for (topology, most) in [(in_blocks(3, 3), 2.0), (in_blocks(2, 6), 1.5), (dealt(2, 4), 2.5), (dealt(2, 8), 4.5)] {
        assert!(sent(topology) < most + 0.001);
    }
    for (hosts, each) in [(4, 6), (8, 12), (20, 24)] {
        assert!(sent(in_blocks(hosts, each)) < 2.1 * least(hosts));
    }
}

#[test]
fn traffic_on_one_host_takes_few_links() {
    for (ranks, most) in [(17, 12), (100, 22), (256, 17), (1024, 22)] {
        let topology = in_blocks(1, ranks);
        assert!([Route::BARRIER, long(All, All)].into_iter().all(|route| count(&topology, route).peers <= most));
    }
}
