//! Runs every collective on pretended placements.

mod choices;
#[cfg(all(target_os = "linux", not(nccl_stub_portable)))]
mod shared;

use std::time::Duration;

use crate::config::Order;
use crate::engine::Engine;
use crate::engine::bootstrap::{PeerInfo, connect_whole_world};
use crate::engine::endpoint::SentTraffic;
use crate::memory::{Span, SpanMut};
use crate::operation::Operation::{self, *};
use crate::operation::{Blocks, Extent, Reduction, Task, Unit, World};
use crate::{Config, ErrorKind, Op, Transport};

/// Inputs repeat after this many values.
const PERIOD: usize = 1013;

/// Threads that claim to be on `hosts`, so that they choose the algorithms that a cluster would.
fn placed(hosts: &[usize], order: Order) -> Vec<Engine> {
    let settings =
        Config::new().order(order).transport(Transport::Shm).timeout(Duration::from_secs(20)).resolve().unwrap();
    let member = |&host: &usize| {
        let mut info = PeerInfo::new(&settings).unwrap();
        info.profile.host = host as u64;
        (info, settings.clone())
    };
    connect_whole_world(hosts.iter().map(member).collect()).unwrap().into_iter().map(Engine::start).collect()
}

/// Each rank's host, if the hosts have `sizes` consecutive ranks.
fn blocks(sizes: &[usize]) -> Vec<usize> {
    sizes.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]).collect()
}

/// Each rank's host, if the ranks are dealt to the hosts in turn.
fn dealt(hosts: usize, each: usize) -> Vec<usize> {
    (0..hosts * each).map(|rank| rank % hosts).collect()
}

/// An element of a rank's input. Sums of these values differ with almost any change of order.
fn value(rank: usize, index: usize) -> f32 {
    let bits = ((rank * 7919 + index % PERIOD + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((bits >> 32) as i32 as f32) * 2f32.powi((bits >> 20) as i32 % 12)
}

/// The documented order: neighbours pair off until a power of two is left, and then a balanced tree.
fn tree_sum(mut values: Vec<f32>) -> f32 {
    for pair in 0..values.len() - (1 << values.len().ilog2()) {
        values[pair] += values.remove(pair + 1);
    }
    while values.len() > 1 {
        values = values.chunks(2).map(|pair| pair[0] + pair[1]).collect();
    }
    values[0]
}

/// The first `len` values of `period` repeated.
fn repeated(period: &[f32], len: usize) -> Vec<f32> {
    period.repeat(len / PERIOD + 1)[..len].to_vec()
}

/// One call by every rank. `counts` are the lengths of the ranks' blocks.
struct CollectiveCase<'a> {
    operation: Operation,
    counts: &'a [usize],
    root: usize,
}

impl CollectiveCase<'_> {
    fn len(&self, extent: Extent, rank: usize) -> usize {
        if extent.is_root_only() && rank != self.root {
            return 0;
        }
        if extent.is_per_rank() { self.counts.iter().sum() } else { self.counts[rank] }
    }

    fn task<'a>(&self, world: World, buffers: Blocks<'a>) -> Task<'a> {
        let unit = Unit::of::<f32>();
        let mut task = match self.operation {
            AllGatherV | ReduceScatterV => Task::counted(self.operation, world, unit, buffers, self.counts),
            _ => Task::new(self.operation, world, unit, buffers, self.root),
        }
        .unwrap();
        if matches!(self.operation, AllReduce | Reduce | ReduceScatter | ReduceScatterV) {
            task.reduce_with(Reduction::BuiltIn(Op::Sum)).unwrap();
        }
        task
    }

    /// Drives every rank from this one thread, and checks each output. `sums` are those of one period.
    /// A rank that has a span among `memories` keeps its buffers there.
    fn check(&self, engines: &[Engine], sums: &[f32], memories: &[SpanMut]) {
        let description = self.operation.describe();
        let ranks = 0..engines.len();
        let input = |rank| {
            let len = self.len(description.send, rank);
            repeated(&Vec::from_iter((0..PERIOD.min(len)).map(|index| value(rank, index))), len)
        };
        let inputs = Vec::from_iter(ranks.clone().map(input));
        let mut outputs = Vec::from_iter(ranks.clone().map(|rank| vec![0.0; self.len(description.recv, rank)]));
        let own =
            Vec::from_iter(inputs.iter().zip(&mut outputs).map(|(send, recv)| (Span::of(send), SpanMut::of(recv))));
        let tasks = Vec::from_iter(own.iter().enumerate().map(|(rank, &(mut send, mut recv))| {
            if let Some(memory) = memories.get(rank) {
                memory.part(4 * rank, send.len()).copy_from(send);
                send = *memory.part(4 * rank, send.len());
                recv = memory.part(4 * rank + send.len(), recv.len());
            }
            [self.task(engines[rank].world(), Blocks { send, recv })]
        }));
        Engine::run_together(&mut Vec::from_iter(engines.iter().zip(tasks.iter().map(|task| &task[..])))).unwrap();
        for ((_, output), [task]) in own.iter().zip(tasks) {
            output.copy_from(*task.recv);
        }

        for (rank, output) in outputs.iter().enumerate().filter(|(_, output)| !output.is_empty()) {
            let first = self.counts[..rank].iter().sum::<usize>();
            let own = first..first + self.counts[rank];
            let expected: Vec<_> = match self.operation {
                AllReduce | Reduce => repeated(sums, output.len()),
                ReduceScatter | ReduceScatterV => repeated(sums, own.end)[own].to_vec(),
                Broadcast => inputs[self.root].clone(),
                Scatter => inputs[self.root][own].to_vec(),
                AllToAll => inputs.iter().flat_map(|input| &input[own.clone()]).copied().collect(),
                _ => inputs.concat(),
            };
            let [output, expected] = [output, &expected].map(|floats| bytemuck::cast_slice::<_, u8>(floats));
            assert!(output == expected, "rank {rank}: {} of {:?}, root {}", self.operation, self.counts, self.root);
        }
    }
}

/// Every collective, at lengths that take each algorithm.
fn check_all(engines: &[Engine], sum: &dyn Fn(Vec<f32>) -> f32, memories: &[SpanMut]) {
    let ranks = engines.len();
    let sums = Vec::from_iter((0..PERIOD).map(|index| sum((0..ranks).map(|rank| value(rank, index)).collect())));
    for (total, root) in [(0, 0), (ranks, ranks - 1), (3001, 1), (4099 + ranks, ranks / 2), (120_011, ranks - 2)] {
        let whole = vec![total; ranks];
        let even = vec![total / ranks; ranks];
        let uneven = Vec::from_iter((0..ranks).map(|rank| rank * 5 % 3 * total / ranks));
        let cases = [
            (&whole, &[AllReduce, Reduce, Broadcast][..]),
            (&even, &[ReduceScatter, AllGather, Gather, Scatter, AllToAll]),
            (&uneven, &[ReduceScatterV, AllGatherV]),
        ];
        for (counts, operations) in cases {
            for &operation in operations {
                let root = if operation.describe().has_root() { root } else { 0 };
                CollectiveCase { operation, counts, root }.check(engines, &sums, memories);
            }
        }
    }
}

fn placements() -> Vec<Vec<usize>> {
    let scattered = (0..21).map(|rank| rank * rank % 7).collect();
    let in_blocks = [&[4, 4][..], &[3, 3, 3], &[1; 3], &[1; 11], &[1, 9, 2], &[19], &[2; 9]].map(blocks);
    in_blocks.into_iter().chain([dealt(2, 4), dealt(3, 4), vec![0, 1, 0], scattered]).collect()
}

#[test]
fn every_placement_gives_the_bits_of_the_fixed_order() {
    for hosts in placements() {
        check_all(&placed(&hosts, Order::Fixed), &tree_sum, &[]);
    }
}

#[test]
fn the_order_by_hosts_sums_each_host_and_then_the_hosts() {
    for hosts in [dealt(2, 4), blocks(&[3, 3, 3]), vec![0, 1, 0], vec![0, 1, 1, 2, 0, 1, 1]] {
        let sum = |values: Vec<f32>| {
            let on = |host| (0..hosts.len()).filter(|&rank| hosts[rank] == host).map(|rank| values[rank]).collect();
            tree_sum((0..=*hosts.iter().max().unwrap()).map(on).map(tree_sum).collect())
        };
        check_all(&placed(&hosts, Order::Hosts), &sum, &[]);
    }
}

#[test]
fn merges_by_hosts_cross_once_for_each_host() {
    let levels = placed(&[0, 1, 0, 1, 2, 0], Order::Hosts)[0].pairs();
    assert_eq!(levels, [vec![(0, 2), (1, 3)], vec![(0, 5)], vec![(0, 1)], vec![(0, 4)]]);
}

#[test]
fn ranks_that_differ_in_their_order_do_not_join() {
    let settings =
        [Order::Hosts, Order::Hosts, Order::Fixed].map(|order| Config::new().order(order).resolve().unwrap());
    let error = Engine::local(settings.to_vec()).err().unwrap();
    assert!(
        error.to_string().contains("rank 2 has the order fixed (NCCL_STUB_ORDER), but rank 0 has hosts"),
        "{error}"
    );
}

/// What each rank sends in one call of `count` floats for each block.
fn traffic(engines: &[Engine], operation: Operation, count: usize, memories: &[SpanMut]) -> Vec<SentTraffic> {
    let ranks = engines.len();
    let sums = Vec::from_iter((0..PERIOD).map(|index| tree_sum((0..ranks).map(|rank| value(rank, index)).collect())));
    CollectiveCase { operation, counts: &vec![count; ranks], root: 0 }.check(engines, &sums, memories);
    engines.iter().map(|engine| std::mem::take(&mut engine.endpoint().peers.traffic)).collect()
}

#[test]
fn traffic_that_is_really_sent_is_as_scheduled() {
    const FLOATS: usize = 320 << 10;
    let engines = placed(&blocks(&[1; 8]), Order::Fixed);
    assert!(traffic(&engines, AllReduce, FLOATS, &[]).iter().all(|rank| rank.bytes == 4 * FLOATS * 14 / 8));
    assert!(traffic(&engines, Broadcast, FLOATS, &[]).iter().all(|rank| rank.bytes <= 4 * FLOATS));
    let engines = placed(&blocks(&[4; 3]), Order::Fixed);
    let [barrier, all_to_all] =
        [(AllReduce, 0), (AllToAll, 2)].map(|(call, count)| traffic(&engines, call, count, &[]));
    assert!(barrier.iter().chain(&all_to_all).all(|rank| rank.rounds <= 4));
    // The greetings, a message to and from each relay's neighbours, and one each way between two hosts.
    assert_eq!(all_to_all.iter().map(|rank| rank.messages).sum::<usize>(), 11 + 2 * 9 + 6);
}

/// For each world size, the hash (FNV-1a over words) of the sums that release 0.1.0 gave.
#[test]
fn the_fixed_order_is_that_of_the_first_release() {
    let recorded = [(3, 0x45cb4406), (8, 0x9760fab4), (9, 0x38b6e98a), (11, 0xe7a03a41)].into_iter();
    let recorded = recorded.chain([(12, 0x9642d891), (18, 0xcd403a5e), (19, 0xb007143d), (21, 0x5eb6abb6)]);
    for ranks in placements().iter().map(Vec::len) {
        let sums = (0..PERIOD).map(|index| tree_sum((0..ranks).map(|rank| value(rank, index)).collect()));
        let hash = sums.fold(0u32, |hash, sum| (hash ^ sum.to_bits()).wrapping_mul(0x0100_0193));
        assert!(recorded.clone().any(|entry| entry == (ranks, hash)), "{ranks} ranks");
    }
}

/// The mismatch is found whichever rank differs, and whichever algorithms the two calls take.
#[test]
fn ranks_that_choose_different_algorithms_find_the_mismatch() {
    find_mismatches(|_| ());
}

/// `prepare` is given each new world, and what it returns is kept for the call.
fn find_mismatches<T>(prepare: impl Fn(&[Engine]) -> T) {
    let hosts = dealt(3, 2);
    let short = &[6; 6][..];
    let long = &[30_000; 6][..];
    let calls = [(Barrier, short), (AllReduce, short), (AllReduce, long), (AllGather, long), (Broadcast, long)];
    let calls = Vec::from_iter(calls.into_iter().chain([(AllToAll, short), (AllToAll, long)]));
    let pairs = calls.iter().flat_map(|usual| calls.iter().map(move |other| (usual, other)));
    for (turn, (usual, other)) in pairs.filter(|(usual, other)| usual != other).enumerate() {
        let engines = placed(&hosts, Order::Fixed);
        let _prepared = prepare(&engines);
        let mut buffers = vec![[(); 2].map(|()| vec![0.0; 180_000]); hosts.len()];
        let tasks = Vec::from_iter(engines.iter().zip(&mut buffers).map(|(engine, [send, recv])| {
            let world = engine.world();
            let &(operation, counts) = if world.rank == turn % 6 { other } else { usual };
            let case = CollectiveCase { operation, counts, root: 0 };
            let description = operation.describe();
            let [sent, received] = [description.send, description.recv].map(|extent| case.len(extent, world.rank));
            [case.task(world, Blocks { send: Span::of(&send[..sent]), recv: SpanMut::of(&mut recv[..received]) })]
        }));
        let mut groups = Vec::from_iter(engines.iter().zip(tasks.iter().map(|task| &task[..])));
        assert_eq!(Engine::run_together(&mut groups).unwrap_err().kind(), ErrorKind::Mismatch);
        assert!(engines.iter().all(|engine| engine.control.completed() == 0));
    }
}

/// Rank 1 shows the fingerprint of rank 0's call, but its buffers are an eighth as long.
#[test]
fn a_thread_never_reaches_past_the_buffers_that_its_peer_published() {
    const FLOATS: usize = 64 << 10;
    for operation in [AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast] {
        let settings = Config::new().timeout(Duration::from_secs(20)).resolve().unwrap();
        let engines = Engine::local(vec![settings; 2]).unwrap();
        let run = |engine: &Engine, len: usize| {
            let mut memory = vec![engine.world().rank as f32 + 1.0; FLOATS];
            let mut full = vec![0f32; FLOATS];
            let task = |buffer| {
                let mut task = Task::in_place(operation, engine.world(), Unit::of::<f32>(), buffer, 0).unwrap();
                if matches!(operation, AllReduce | ReduceScatter) {
                    task.reduce_with(Reduction::BuiltIn(Op::Sum)).unwrap();
                }
                task
            };
            let mut given = task(SpanMut::of(&mut memory[..len]));
            given.call = task(SpanMut::of(&mut full)).call;
            let outcome = engine.run(&given);
            drop(given);
            assert!(memory[len..].iter().all(|&value| value == 2.0), "{operation}");
            outcome
        };
        let error = std::thread::scope(|scope| {
            scope.spawn(|| run(&engines[1], FLOATS / 8).unwrap_err());
            run(&engines[0], FLOATS).unwrap_err()
        });
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(1)), "{error}");
        assert!(error.to_string().contains("gave a buffer of"), "{error}");
    }
}
