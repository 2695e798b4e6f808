//! One collective at one size: how to call it, and what it should give.

use std::fmt;
use std::ops::Range;

use clap::ValueEnum;

use super::memory::BenchBuffer;
use super::pattern::Pattern;
use crate::{Communicator, DataType, Op, Result};
use Collective::*;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(in crate::cli) enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    #[value(alias = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    #[value(name = "sendrecv")]
    SendRecv,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Reduce | Broadcast | Gather | Scatter)
    }

    /// Whether the buffer has a block for each rank.
    fn has_blocks(self) -> bool {
        matches!(self, AllGather | ReduceScatter | AllToAll | Gather | Scatter)
    }

    /// What turns bytes over time into the rate on the busiest link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            _ if self.has_blocks() => others,
            _ => 1.0,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

pub(in crate::cli) struct Case {
    collective: Collective,
    data_type: DataType,
    op: Op,
    root: usize,
    /// Elements in a block.
    pub count: usize,
    blocks: usize,
}

impl Case {
    /// The largest case whose whole buffer fits in `bytes`.
    pub fn new(collective: Collective, data_type: DataType, op: Op, root: usize, bytes: usize, ranks: usize) -> Self {
        let blocks = if collective.has_blocks() { ranks } else { 1 };
        Self { collective, data_type, op, root, count: bytes / data_type.size() / blocks, blocks }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.blocks * self.data_type.size()
    }

    /// The bytes of `rank`'s block, or all of them if there are no blocks.
    fn block(&self, rank: usize) -> Range<usize> {
        let (index, bytes) = (rank % self.blocks, self.count * self.data_type.size());
        index * bytes..(index + 1) * bytes
    }

    fn input(&self, rank: usize, ranks: usize) -> Pattern {
        Pattern::input(self.data_type, self.collective.reduces().then_some(self.op), rank, ranks)
    }

    /// Counts the wrong elements in `rank`'s `result`.
    fn count_wrong(&self, result: &[u8], rank: usize, ranks: usize) -> u64 {
        let own = self.block(rank);
        let from = |peer, place: Range<usize>, start| self.input(peer, ranks).count_wrong(&result[place], start);
        match self.collective {
            Reduce | Gather if rank != self.root => 0,
            AllReduce | Reduce | ReduceScatter => {
                Pattern::reduced(self.data_type, self.op, ranks).count_wrong(&result[own.clone()], own.start)
            }
            Broadcast | Scatter => from(self.root, own.clone(), own.start),
            AllGather | Gather => (0..ranks).map(|peer| from(peer, self.block(peer), self.block(peer).start)).sum(),
            AllToAll => (0..ranks).map(|peer| from(peer, self.block(peer), own.start)).sum(),
            SendRecv => from((rank + ranks - 1) % ranks, own, 0),
        }
    }
}

/// A rank's buffers, on its communicator's device if it has one.
pub(in crate::cli) struct Workspace<'a> {
    pub comm: &'a Communicator,
    input: BenchBuffer,
    output: BenchBuffer,
}

impl<'a> Workspace<'a> {
    pub fn new(comm: &'a Communicator, bytes: usize) -> Result<Self> {
        Ok(Self {
            comm,
            input: BenchBuffer::new(comm.device(), bytes)?,
            output: BenchBuffer::new(comm.device(), bytes)?,
        })
    }

    pub fn shared(comm: &'a Communicator, bytes: usize) -> Result<Self> {
        Ok(Self { comm, input: BenchBuffer::shared(comm, bytes)?, output: BenchBuffer::shared(comm, bytes)? })
    }

    pub fn fill(&mut self, case: &Case) -> Result<()> {
        let pattern = case.input(self.comm.rank(), self.comm.ranks());
        self.input.write(case.bytes(), |bytes| pattern.tile(bytes))?;
        self.output.write(case.bytes(), |bytes| bytes.fill(0xa5))
    }

    /// Runs the case once on new inputs, and returns the number of wrong elements on all ranks.
    pub fn check(&mut self, case: &Case, in_place: bool) -> Result<u64> {
        self.fill(case)?;
        self.run(case, in_place, 1)?;
        let result = if in_place { &mut self.input } else { &mut self.output }.read(case.bytes())?;
        let mut wrong = [case.count_wrong(result, self.comm.rank(), self.comm.ranks())];
        self.comm.all_reduce_in_place(&mut wrong, Op::Sum).map(|()| wrong[0])
    }

    /// Makes the call `times` times, and waits for the last.
    pub fn run(&mut self, case: &Case, in_place: bool, times: usize) -> Result<()> {
        let (comm, &Case { collective, data_type, op, root, .. }) = (self.comm, case);
        let (rank, ranks) = (comm.rank(), comm.ranks());
        let part = |is_own_block| if is_own_block { case.block(rank) } else { 0..case.bytes() };
        let send = &mut self.input.buffer(data_type, part(!in_place && matches!(collective, AllGather | Gather)))?;
        let recv = &mut self.output.buffer(data_type, part(matches!(collective, ReduceScatter | Scatter)))?;
        for _ in 0..times {
            match (collective, in_place) {
                (AllReduce, false) => comm.all_reduce(send, recv, op),
                (AllReduce, true) => comm.all_reduce_in_place(send, op),
                (Reduce, false) => comm.reduce(send, recv, op, root),
                (Reduce, true) => comm.reduce_in_place(send, op, root),
                (Broadcast, false) => comm.broadcast(send, recv, root),
                (Broadcast, true) => comm.broadcast_in_place(send, root),
                (AllGather, false) => comm.all_gather(send, recv),
                (AllGather, true) => comm.all_gather_in_place(send),
                (ReduceScatter, false) => comm.reduce_scatter(send, recv, op),
                (ReduceScatter, true) => comm.reduce_scatter_in_place(send, op),
                (AllToAll, false) => comm.all_to_all(send, recv),
                (AllToAll, true) => comm.all_to_all_in_place(send),
                (Gather, false) => comm.gather(send, recv, root),
                (Gather, true) => comm.gather_in_place(send, root),
                (Scatter, false) => comm.scatter(send, recv, root),
                (Scatter, true) => comm.scatter_in_place(send, root),
                (SendRecv, _) => comm.group(|group| {
                    group.send(&*send, (rank + 1) % ranks)?;
                    group.recv(&mut *recv, (rank + ranks - 1) % ranks)
                }),
            }?;
        }
        comm.synchronize()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collective_that_did_nothing_is_found_wrong() {
        for (&collective, data_type) in Collective::value_variants().iter().zip([DataType::F32, DataType::I8].repeat(5))
        {
            let case = Case::new(collective, data_type, Op::Sum, 1, 6000, 3);
            let wrong_on = |rank| {
                let mut untouched = vec![0; case.bytes()];
                case.input(rank, 3).tile(&mut untouched);
                case.count_wrong(&untouched, rank, 3)
            };
            assert!((0..3).map(wrong_on).sum::<u64>() > case.count as u64 / 2, "{collective}");
        }
    }
}
