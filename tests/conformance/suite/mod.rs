//! The cases. Every rank of a world runs them all, in the same order, and checks its own results.

mod arithmetic;
mod background;
mod batches;
mod custom;
mod grouping;
mod refusals;
mod scans;
mod scenario;
mod unknown_lengths;
mod values;

use nccl_stub::Communicator;

use crate::memory::Memory;

/// How much to run.
#[derive(Clone, Copy)]
pub struct Effort {
    /// The number of random scenarios.
    pub scenarios: u32,
    /// The most bytes in one rank's block. Past 256 KiB, every algorithm takes several pieces.
    pub block_bytes: usize,
}

pub fn run<M: Memory>(comm: &Communicator, memory: &M, effort: Effort) {
    scenario::awkward_lengths(comm, memory);
    scenario::random(comm, memory, effort);
    arithmetic::every_type_and_operator(comm, memory);
    arithmetic::recorded_vectors(comm, memory);
    custom::operands_come_in_rank_order(comm, memory, effort);
    unknown_lengths::byte_strings(comm, memory, effort);
    unknown_lengths::pipelined(comm, memory, effort);
    scans::every_type_and_operator(comm, memory);
    scans::operands_come_in_rank_order(comm, memory, effort);
    values::numbers(comm);
    values::objects(&comm.labelled("objects"));
    values::fixed_point(comm);
    batches::from_many_threads(&comm.labelled("batch"), memory, effort);
    grouping::ring_and_collectives(&comm.labelled("ring"), memory, effort);
    grouping::split_and_subgroup(comm, memory);
    background::requests(comm, memory);
    refusals::leave_the_communicator_usable(comm, memory);
    comm.synchronize().unwrap();
    comm.barrier().unwrap();
}
