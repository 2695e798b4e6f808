//! One collective at one size: how to call it, and what it should give.

use std::fmt;
use std::ops::Range;

use clap::ValueEnum;

use super::memory::BenchBuffer;
use super::pattern::BenchPattern;
use crate::{Communicator, DataType, Op, Result};
use BufferMode::*;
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

    /// The factor that turns a call's bytes over its time into the rate on the busiest link, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        if self == AllReduce {
            2.0 * others
        } else if self.has_blocks() {
            others
        } else {
            1.0
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_possible_value() {
            Some(value) => f.write_str(value.get_name()),
            None => Ok(()),
        }
    }
}

/// Whether a call writes its result to a second buffer, or over its input.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::cli) enum BufferMode {
    OutOfPlace,
    InPlace,
}

/// One line of the benchmark's table: a collective with all its arguments.
pub(in crate::cli) struct BenchCase {
    collective: Collective,
    pub(super) data_type: DataType,
    pub(super) op: Op,
    root: usize,
    /// The number of elements in a block.
    pub(super) count: usize,
    /// The number of blocks in the whole buffer: one for each rank, or just one.
    blocks: usize,
}

impl BenchCase {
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
        let index = rank % self.blocks;
        let bytes = self.count * self.data_type.size();
        index * bytes..(index + 1) * bytes
    }

    /// The pattern with which `rank` fills its input.
    fn input(&self, rank: usize, ranks: usize) -> BenchPattern {
        let op = if self.collective.reduces() { Some(self.op) } else { None };
        BenchPattern::input(self.data_type, op, rank, ranks)
    }

    /// Counts the wrong elements in `rank`'s `result`.
    fn count_wrong(&self, result: &[u8], rank: usize, ranks: usize) -> u64 {
        debug_assert_eq!(result.len(), self.bytes());
        let own = self.block(rank);
        match self.collective {
            Reduce | Gather if rank != self.root => 0,
            AllReduce | Reduce | ReduceScatter => {
                BenchPattern::reduced(self.data_type, self.op, ranks).count_wrong(&result[own.clone()], own.start)
            }
            Broadcast | Scatter => self.input(self.root, ranks).count_wrong(&result[own.clone()], own.start),
            AllGather | Gather | AllToAll => {
                let mut wrong = 0;
                for peer in 0..ranks {
                    let block = self.block(peer);
                    // In an all-to-all the peer sent this rank's block of its input, and otherwise its own block.
                    let sent_from = if self.collective == AllToAll { own.start } else { block.start };
                    wrong += self.input(peer, ranks).count_wrong(&result[block], sent_from);
                }
                wrong
            }
            SendRecv => {
                let previous = (rank + ranks - 1) % ranks;
                self.input(previous, ranks).count_wrong(&result[own], 0)
            }
        }
    }
}

/// A rank's buffers, on its communicator's device if it has one.
pub(in crate::cli) struct BenchBuffers<'a> {
    comm: &'a Communicator,
    input: BenchBuffer,
    output: BenchBuffer,
}

impl<'a> BenchBuffers<'a> {
    pub fn new(comm: &'a Communicator, bytes: usize) -> Result<Self> {
        Ok(Self {
            comm,
            input: BenchBuffer::new(comm.device(), bytes)?,
            output: BenchBuffer::new(comm.device(), bytes)?,
        })
    }

    /// Makes buffers that the ranks of a host can all reach.
    pub fn shared(comm: &'a Communicator, bytes: usize) -> Result<Self> {
        Ok(Self { comm, input: BenchBuffer::shared(comm, bytes)?, output: BenchBuffer::shared(comm, bytes)? })
    }

    /// Writes this rank's input, and spoils the output so that an earlier result cannot pass for a new one.
    pub fn fill(&mut self, case: &BenchCase) -> Result<()> {
        let pattern = case.input(self.comm.rank(), self.comm.ranks());
        self.input.write(case.bytes(), |bytes| pattern.repeat_into(bytes))?;
        self.output.write(case.bytes(), |bytes| bytes.fill(0xa5))
    }

    /// Runs the case once on new inputs, and returns the number of wrong elements on all ranks.
    pub fn check(&mut self, case: &BenchCase, mode: BufferMode) -> Result<u64> {
        self.fill(case)?;
        self.run(case, mode, 1)?;
        let written = match mode {
            OutOfPlace => &mut self.output,
            InPlace => &mut self.input,
        };
        let result = written.read(case.bytes())?;
        let mut wrong = [case.count_wrong(result, self.comm.rank(), self.comm.ranks())];
        self.comm.all_reduce_in_place(&mut wrong, Op::Sum)?;
        Ok(wrong[0])
    }

    /// Makes the call `times` times, and waits for the last.
    pub fn run(&mut self, case: &BenchCase, mode: BufferMode, times: usize) -> Result<()> {
        let &BenchCase { collective, data_type, op, root, .. } = case;
        let comm = self.comm;
        let rank = comm.rank();
        let ranks = comm.ranks();
        let sends_one_block = mode == OutOfPlace && matches!(collective, AllGather | Gather);
        let receives_one_block = matches!(collective, ReduceScatter | Scatter);
        let sent = if sends_one_block { case.block(rank) } else { 0..case.bytes() };
        let received = if receives_one_block { case.block(rank) } else { 0..case.bytes() };
        let send = &mut self.input.buffer(data_type, sent)?;
        let recv = &mut self.output.buffer(data_type, received)?;
        for _ in 0..times {
            match (collective, mode) {
                (AllReduce, OutOfPlace) => comm.all_reduce(send, recv, op),
                (AllReduce, InPlace) => comm.all_reduce_in_place(send, op),
                (Reduce, OutOfPlace) => comm.reduce(send, recv, op, root),
                (Reduce, InPlace) => comm.reduce_in_place(send, op, root),
                (Broadcast, OutOfPlace) => comm.broadcast(send, recv, root),
                (Broadcast, InPlace) => comm.broadcast_in_place(send, root),
                (AllGather, OutOfPlace) => comm.all_gather(send, recv),
                (AllGather, InPlace) => comm.all_gather_in_place(send),
                (ReduceScatter, OutOfPlace) => comm.reduce_scatter(send, recv, op),
                (ReduceScatter, InPlace) => comm.reduce_scatter_in_place(send, op),
                (AllToAll, OutOfPlace) => comm.all_to_all(send, recv),
                (AllToAll, InPlace) => comm.all_to_all_in_place(send),
                (Gather, OutOfPlace) => comm.gather(send, recv, root),
                (Gather, InPlace) => comm.gather_in_place(send, root),
                (Scatter, OutOfPlace) => comm.scatter(send, recv, root),
                (Scatter, InPlace) => comm.scatter_in_place(send, root),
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
            let case = BenchCase::new(collective, data_type, Op::Sum, 1, 6000, 3);
            let mut wrong = 0;
            for rank in 0..3 {
                let mut untouched = vec![0; case.bytes()];
                case.input(rank, 3).repeat_into(&mut untouched);
                wrong += case.count_wrong(&untouched, rank, 3);
            }
            assert!(wrong > case.count as u64 / 2, "{collective}");
        }
    }
}
