//! Counts what schedules send, at world sizes that cannot be timed on one machine.
//! `cargo test --lib traffic -- --nocapture` prints the counts.

use std::collections::BTreeSet;

use super::Holders::{All, Blocks, Root};
use super::*;
use crate::engine::hosts::Hosts;

#[derive(Debug)]
struct ScheduledTraffic {
    /// What leaves the busiest host, in buffers.
    sent: f64,
    /// The rounds in which something crosses between hosts.
    crossings: usize,
    /// The messages that cross between hosts.
    messages: usize,
    /// The most peers that any rank sends to.
    peers: usize,
}

/// Each host has `each` consecutive ranks.
fn in_blocks(hosts: usize, each: usize) -> Topology {
    Topology::new(Hosts::from_names((0..hosts * each).map(|rank| rank / each)))
}

/// The ranks are dealt to the hosts in turn.
fn dealt(hosts: usize, each: usize) -> Topology {
    Topology::new(Hosts::from_names((0..hosts * each).map(|rank| rank % hosts)))
}

fn count(topology: &Topology, route: Route) -> ScheduledTraffic {
    let hosts = &topology.hosts;
    let mut sent = vec![0; hosts.count];
    let mut rounds = BTreeSet::new();
    let mut messages = 0;
    let mut peers = 0;
    for rank in 0..hosts.ranks {
        let mut own_peers = BTreeSet::new();
        for phase in Schedule::new(topology, route, rank).phases {
            for share in phase.sends {
                own_peers.insert(share.rank);
                if hosts.of(share.rank) != hosts.of(rank) {
                    sent[hosts.of(rank)] += share.interval.width();
                    rounds.insert(phase.ticks.first);
                    messages += 1;
                }
            }
        }
        peers = peers.max(own_peers.len());
    }
    let sent = sent.into_iter().max().unwrap() as f64 / Interval::WHOLE.width() as f64;
    let traffic = ScheduledTraffic { sent, crossings: rounds.len(), messages, peers };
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

/// The quarters of a stripe that `interval` covers, as the module's example names them.
fn quarters(interval: Interval) -> &'static str {
    let quarter = Interval::WHOLE.width() / 4;
    &"abcd"[interval.start / quarter..interval.end / quarter]
}

#[test]
fn the_modules_example_is_what_is_built() {
    let topology = in_blocks(2, 2);
    let sends = [
        ["cd>1", "b>2", "a>2", "ab>1"],
        ["ab>0", "d>3", "c>3", "cd>0"],
        ["cd>3", "a>0", "b>0", "ab>3"],
        ["ab>2", "c>1", "d>1", "cd>2"],
    ];
    for (rank, expected) in sends.into_iter().enumerate() {
        let phases = Schedule::new(&topology, long(All, All), rank).phases;
        let shares = phases.iter().flat_map(|phase| &phase.sends);
        assert_eq!(Vec::from_iter(shares.map(|to| format!("{}>{}", quarters(to.interval), to.rank))), expected);
        let ticks = phases.iter().map(|phase| phase.ticks.first..=phase.ticks.last);
        assert_eq!(Vec::from_iter(ticks), [0..=0, 1..=2, 3..=4, 5..=5]);
    }
    let Schedule { phases, areas, .. } = Schedule::new(&topology, long(All, All), 0);
    let held = phases.iter().map(|phase| quarters(areas[phase.target].interval));
    assert_eq!(Vec::from_iter(held), ["ab", "a", "ab", "abcd"]);
    assert_eq!(areas.len(), 9);
    assert_eq!(areas[phases[0].target].entries(), 3);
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
    let route = Route { keeps_order: true, ..long(All, All) };
    for (topology, most) in [(in_blocks(3, 3), 2.0), (in_blocks(2, 6), 1.5), (dealt(2, 4), 2.5), (dealt(2, 8), 4.5)] {
        assert!(count(&topology, route).sent < most + 0.001);
    }
    for (hosts, each) in [(4, 6), (8, 12), (20, 24)] {
        assert!(count(&in_blocks(hosts, each), route).sent < 2.1 * least(hosts));
    }
}

#[test]
fn traffic_on_one_host_takes_few_links() {
    for (ranks, most) in [(17, 12), (100, 22), (256, 17), (1024, 22)] {
        let topology = in_blocks(1, ranks);
        assert!([Route::BARRIER, long(All, All)].into_iter().all(|route| count(&topology, route).peers <= most));
    }
}
