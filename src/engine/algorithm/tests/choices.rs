//! The algorithm that each kind of call takes.

use super::super::choice::{Algorithm, Choice, Circumstances, General, choose};
use super::*;
use crate::engine::plan::Plan;
use crate::engine::profile::Profile;
use crate::engine::topology::Topology;

const KIB: usize = 1 << 10;

/// What rank 0 chooses for blocks of `bytes`, in words. `sizes` are the numbers of ranks on the hosts.
fn choice(sizes: &[usize], may_reach_neighbours: bool, operation: Operation, bytes: usize) -> String {
    let on_host = |host: usize| {
        let mut profile = Profile::new(&Config::new().transport(Transport::Auto).resolve().unwrap());
        profile.host = host as u64;
        profile
    };
    let roster: Vec<_> = blocks(sizes).into_iter().map(on_host).collect();
    let plan = Plan::new(roster.iter(), 0).unwrap();
    let topology = Topology::new(plan.hosts);
    let circumstances =
        Circumstances { plan: &plan, topology: &topology, trades_slots: sizes == [2], may_reach_neighbours };

    let case = CollectiveCase { operation, counts: &vec![bytes / 4; roster.len()], root: 0 };
    let description = operation.describe();
    let send = vec![0f32; case.len(description.send, 0)];
    let mut recv = vec![0f32; case.len(description.recv, 0)];
    let buffers = Blocks { send: Span::of(&send), recv: SpanMut::of(&mut recv) };
    let task = case.task(World::new(0, roster.len()).unwrap(), buffers);
    let General { zero_copy, algorithm } = match choose(&circumstances, &task) {
        Choice::Pair(pair) => return format!("Pair {pair:?}"),
        Choice::General(general) => general,
    };
    let algorithm = match algorithm {
        Algorithm::Direct(direct) => format!("{direct:?}"),
        Algorithm::Scheduled(route) if route.is_divided => "Divided".into(),
        Algorithm::Scheduled(_) => "Tree".into(),
        Algorithm::Broadcast | Algorithm::Relay => format!("{algorithm:?}"),
    };
    zero_copy.map_or(algorithm.clone(), |method| format!("{method:?}, or else {algorithm}"))
}

#[test]
fn each_kind_of_call_takes_its_algorithm() {
    let table: [(&[usize], bool, Operation, usize, &str); _] = [
        (&[2], false, AllReduce, 4 * KIB, "Pair ReduceAtOnce"),
        (&[2], false, AllReduce, 4 * KIB + 4, "Pair Reduce"),
        (&[2], false, AllGather, 64 * KIB, "Pair Shift"),
        (&[2], false, Broadcast, 64 * KIB, "Movement"),
        (&[2], true, AllReduce, 16 * KIB - 4, "Pair Reduce"),
        (&[2], true, AllReduce, 16 * KIB, "FoldAndPush, or else Flat"),
        (&[4], true, ReduceScatter, 64 * KIB, "Fold, or else ReduceScatter"),
        (&[4], true, Broadcast, 64 * KIB, "Push, or else Movement"),
        (&[4], true, AllToAll, 64 * KIB, "Pull, or else Movement"),
        (&[4], true, Gather, 64 * KIB, "Movement"),
        (&[5], false, AllReduce, 8 * KIB, "Flat"),
        (&[5], false, AllReduce, 8 * KIB + 4, "Shares"),
        (&[9], false, AllReduce, 8, "Tree"),
        (&[9], false, AllReduce, 64 * KIB, "Divided"),
        (&[9], false, AllReduce, 128 * KIB, "Shares"),
        (&[17], false, AllReduce, 256 * KIB, "Divided"),
        (&[9], false, Broadcast, 64 * KIB, "Broadcast"),
        (&[1, 1], false, AllReduce, 256 * KIB, "Flat"),
        (&[1, 1, 1], false, AllReduce, 8, "Flat"),
        (&[1, 1, 1], false, AllReduce, 64 * KIB, "Divided"),
        (&[1, 1, 1], false, AllGather, 64 * KIB, "Movement"),
        (&[4, 4], false, AllReduce, 16 * KIB, "Tree"),
        (&[4, 4], false, AllGather, 64 * KIB, "Divided"),
        (&[4, 4], false, Broadcast, 64 * KIB, "Broadcast"),
        (&[4, 4], false, AllToAll, 64, "Relay"),
        (&[4, 4], false, AllToAll, KIB, "Movement"),
        (&[4, 4], true, AllReduce, 64 * KIB, "FoldAndPush, or else Divided"),
    ];
    for (sizes, may_reach_neighbours, operation, bytes, expected) in table {
        let found = choice(sizes, may_reach_neighbours, operation, bytes);
        assert_eq!(found, expected, "{operation:?} of {bytes} bytes on hosts with {sizes:?} ranks");
    }
}
