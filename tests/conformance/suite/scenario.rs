//! Every collective, in place and out of place, at any length, type and root.

use nccl_stub::{Communicator, DataType, Op};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::Effort;
use crate::memory::Memory;
use crate::reference::{Reduction, assert_same, mix, noise};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    Scatter,
    AllToAll,
    AllToAllV,
}

use Collective::*;

const COLLECTIVES: &[Collective] = &[
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    Scatter,
    AllToAll,
    AllToAllV,
];

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: Op,
    /// Elements in a block, or the most where blocks are uneven.
    pub count: usize,
    pub root: usize,
    pub in_place: bool,
    pub seed: u64,
}

/// Lengths 0, 1, n - 1 and a prime.
pub fn awkward_lengths(comm: &Communicator, memory: &impl Memory) {
    for (seed, count) in (0..).zip([0, 1, comm.ranks() - 1, 1009]) {
        for (&collective, in_place) in COLLECTIVES.iter().flat_map(|each| [(each, false), (each, true)]) {
            let root = (count + usize::from(in_place)) % comm.ranks();
            Scenario { collective, data_type: DataType::I32, op: Op::Sum, count, root, in_place, seed }
                .run(comm, memory);
        }
    }
}

/// The property: any scenario gives what the serial reference does. Each rank draws the same ones.
pub fn random(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let bytes = prop_oneof![0..80usize, 0..10_000usize, 0..=effort.block_bytes];
    let strategy =
        (select(COLLECTIVES), select(DataType::ALL), select(Op::ALL), bytes, 0..comm.ranks(), any::<(bool, u64)>());
    let mut runner = TestRunner::deterministic();
    for _ in 0..effort.scenarios {
        let drawn = strategy.new_tree(&mut runner).unwrap().current();
        let (collective, data_type, op, bytes, root, (in_place, seed)) = drawn;
        let op = if data_type.is_float() && is_bitwise(op) { Op::Sum } else { op };
        // These two have one block, which the algorithms share out among the ranks.
        let bytes =
            if matches!(collective, AllReduce | Reduce) { bytes * (1 + seed as usize % comm.ranks()) } else { bytes };
        Scenario { collective, data_type, op, count: bytes / data_type.size(), root, in_place, seed }.run(comm, memory);
    }
}

pub fn is_bitwise(op: Op) -> bool {
    matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor)
}

/// What a receive buffer holds before the call.
const UNTOUCHED: u8 = 0xa5;

impl Scenario {
    pub fn run(self, comm: &Communicator, memory: &impl Memory) {
        let what = format!("rank {} of {}: {self:?}", comm.rank(), comm.ranks());
        match self.collective {
            AllReduce | Reduce | ReduceScatter | ReduceScatterV => self.reduce(comm, memory, &what),
            AllToAllV => self.all_to_all_v(comm, memory, &what),
            _ => self.shift(comm, memory, &what),
        }
    }

    /// The count for `from`'s block for `to`. A third of uneven blocks are empty.
    fn count(self, from: usize, to: usize) -> usize {
        match (self.collective, mix(self.seed, from, to) as usize) {
            (ReduceScatterV | AllGatherV | AllToAllV, pick) if pick % 3 == 0 => 0,
            (ReduceScatterV | AllGatherV | AllToAllV, pick) => pick / 3 % (self.count + 1),
            _ => self.count,
        }
    }

    fn counts(self, ranks: usize) -> Vec<usize> {
        (0..ranks).map(|rank| self.count(0, rank)).collect()
    }

    fn reduce(self, comm: &Communicator, memory: &impl Memory, what: &str) {
        let Self { collective, data_type, op, count, root, in_place, seed } = self;
        let rank = comm.rank();
        let counts = &self.counts(comm.ranks());
        let size = data_type.size();
        let reference = Reduction { seed, data_type, op, ranks: comm.ranks() };
        let (total, first, received) = match collective {
            Reduce if rank != root => (count, 0, 0),
            AllReduce | Reduce => (count, 0, count),
            _ => (counts.iter().sum(), counts[..rank].iter().sum(), counts[rank]),
        };
        let input = reference.input(rank, total);
        let mut send = memory.upload(&input);
        let mut recv = memory.upload(&vec![UNTOUCHED; received * size]);
        if in_place {
            let buffer = &mut memory.raw_mut(&mut send, data_type);
            match collective {
                AllReduce => comm.all_reduce_in_place(buffer, op),
                Reduce => comm.reduce_in_place(buffer, op, root),
                ReduceScatter => comm.reduce_scatter_in_place(buffer, op),
                _ => comm.reduce_scatter_v_in_place(buffer, counts, op),
            }
        } else {
            let send = &memory.raw(&send, data_type);
            let recv = &mut memory.raw_mut(&mut recv, data_type);
            match collective {
                AllReduce => comm.all_reduce(send, recv, op),
                Reduce => comm.reduce(send, recv, op, root),
                ReduceScatter => comm.reduce_scatter(send, recv, op),
                _ => comm.reduce_scatter_v(send, recv, counts, op),
            }
        }
        .expect(what);
        let mut rest = memory.result(comm, &send);
        let own = first * size..(first + received) * size;
        reference.check(&if in_place { rest[own.clone()].to_vec() } else { memory.download(&recv) }, first, what);
        if in_place {
            rest[own.clone()].copy_from_slice(&input[own]);
        }
        assert_same(&rest, &input, what);
    }

    fn block(self, from: usize, to: usize, count: usize) -> Vec<u8> {
        noise(self.seed ^ to as u64, from, count * self.data_type.size())
    }

    fn shift(self, comm: &Communicator, memory: &impl Memory, what: &str) {
        let Self { collective, data_type, count, root, in_place, .. } = self;
        let rank = comm.rank();
        let counts = &self.counts(comm.ranks());
        let all = |block: &dyn Fn(usize) -> Vec<u8>| (0..comm.ranks()).map(block).collect::<Vec<_>>().concat();
        let at_root = |bytes: Vec<u8>| if rank == root { bytes } else { Vec::new() };
        let gathered = || all(&|from| self.block(from, 0, counts[from]));
        let (input, expected) = match collective {
            Broadcast => (at_root(self.block(root, 0, count)), self.block(root, 0, count)),
            AllGather | AllGatherV => (self.block(rank, 0, counts[rank]), gathered()),
            Gather => (self.block(rank, 0, count), at_root(gathered())),
            Scatter => (at_root(all(&|to| self.block(root, to, count))), self.block(root, rank, count)),
            _ => (all(&|to| self.block(rank, to, count)), all(&|from| self.block(from, rank, count))),
        };
        if in_place {
            let blocks = if collective == Broadcast { count } else { counts.iter().sum() };
            let own = if collective == Broadcast { 0 } else { counts[..rank].iter().sum::<usize>() * data_type.size() };
            let place = |mut whole: Vec<u8>, part: &[u8]| {
                let start = if part.len() == whole.len() { 0 } else { own };
                whole[start..][..part.len()].copy_from_slice(part);
                whole
            };
            let before = place(vec![UNTOUCHED; blocks * data_type.size()], &input);
            let mut whole = memory.upload(&before);
            let buffer = &mut memory.raw_mut(&mut whole, data_type);
            match collective {
                Broadcast => comm.broadcast_in_place(buffer, root),
                AllGather => comm.all_gather_in_place(buffer),
                AllGatherV => comm.all_gather_v_in_place(buffer, counts),
                Gather => comm.gather_in_place(buffer, root),
                Scatter => comm.scatter_in_place(buffer, root),
                _ => comm.all_to_all_in_place(buffer),
            }
            .expect(what);
            return assert_same(&memory.result(comm, &whole), &place(before, &expected), what);
        }
        let source = memory.upload(&input);
        let mut target = memory.upload(&vec![UNTOUCHED; expected.len()]);
        let send = &memory.raw(&source, data_type);
        let recv = &mut memory.raw_mut(&mut target, data_type);
        match collective {
            Broadcast => comm.broadcast(send, recv, root),
            AllGather => comm.all_gather(send, recv),
            AllGatherV => comm.all_gather_v(send, recv, counts),
            Gather => comm.gather(send, recv, root),
            Scatter => comm.scatter(send, recv, root),
            _ => comm.all_to_all(send, recv),
        }
        .expect(what);
        assert_same(&memory.result(comm, &target), &expected, what);
    }

    /// Blocks lie in falling rank order, each after a gap that must stay as it was.
    fn all_to_all_v(self, comm: &Communicator, memory: &impl Memory, what: &str) {
        let rank = comm.rank();
        let size = self.data_type.size();
        let lay_out = |pair: &dyn Fn(usize) -> (usize, usize)| {
            let mut bytes = Vec::new();
            let mut counts = Vec::new();
            let mut displacements = Vec::new();
            for (from, to) in (0..comm.ranks()).rev().map(pair) {
                bytes.extend(vec![UNTOUCHED; size]);
                displacements.insert(0, bytes.len() / size);
                counts.insert(0, self.count(from, to));
                bytes.extend(self.block(from, to, counts[0]));
            }
            (bytes, counts, displacements)
        };
        let (input, send_counts, send_displacements) = lay_out(&|to| (rank, to));
        let (expected, recv_counts, recv_displacements) = lay_out(&|from| (from, rank));
        let source = memory.upload(&input);
        let mut target = memory.upload(&vec![UNTOUCHED; expected.len()]);
        let send = &memory.raw(&source, self.data_type);
        let recv = &mut memory.raw_mut(&mut target, self.data_type);
        comm.all_to_all_v(send, &send_counts, &send_displacements, recv, &recv_counts, &recv_displacements)
            .expect(what);
        assert_same(&memory.result(comm, &target), &expected, what);
    }
}
