//! Data whose length the receiver does not know.

use nccl_stub::Communicator;

use super::Effort;
use crate::memory::Memory;
use crate::reference::{assert_same, mix, noise};

/// What `from` has for `to`. Some blocks are empty.
fn block(from: usize, to: usize, most: usize) -> Vec<u8> {
    let len = if (from + 2 * to) % 4 == 1 { 0 } else { most - mix(3, from, to) as usize % (most / 4 + 1) };
    noise(to as u64, from, len)
}

pub fn byte_strings(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    for most in [0, 50, effort.block_bytes] {
        let own = memory.upload(&block(rank, 0, most));
        let model = comm.broadcast_bytes(&own, ranks - 1).unwrap();
        assert_same(&memory.result(comm, &model), &block(ranks - 1, 0, most), "broadcast_bytes");

        let blocks: Vec<_> = (0..ranks).map(|to| memory.upload(&block(rank, to, most))).collect();
        let gathered = comm.all_gather_bytes(&own).unwrap();
        let swapped = comm.all_to_all_bytes(&blocks).unwrap();
        assert_eq!((gathered.len(), swapped.len()), (ranks, ranks));
        for from in 0..ranks {
            assert_same(&memory.result(comm, &gathered[from]), &block(from, 0, most), "all_gather_bytes");
            assert_same(&memory.result(comm, &swapped[from]), &block(from, rank, most), "all_to_all_bytes");
        }

        let gathered = comm.gather_bytes(&block(rank, 0, most), ranks / 2).unwrap();
        let all: Vec<_> = (0..ranks).map(|from| block(from, 0, most)).collect();
        assert!(gathered.as_ref() == (rank == ranks / 2).then_some(&all), "gather_bytes");
        let given = if rank == ranks / 2 { &all[..] } else { &[] };
        assert_same(&comm.scatter_bytes(given, ranks / 2).unwrap(), &all[rank], "scatter_bytes");

        let join = |low, high| memory.upload(&[memory.download(&low), memory.download(&high)].concat());
        let merged = comm.all_reduce_bytes(&own, join).unwrap();
        assert_same(&memory.result(comm, &merged), &all.concat(), "all_reduce_bytes");
    }
}

pub fn pipelined(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    for most in [9, 4 * effort.block_bytes] {
        let blocks: Vec<_> = (0..ranks).map(|to| memory.upload(&block(rank, to, most))).collect();
        let mut senders = Vec::new();
        comm.all_to_all_each(&blocks, |from, arrived| {
            assert_same(&memory.download(&arrived), &block(from, rank, most), "all_to_all_each");
            senders.push(from);
        })
        .unwrap();
        comm.synchronize().unwrap();
        assert_eq!(senders[0], rank);
        senders.sort();
        assert_eq!(senders, (0..ranks).collect::<Vec<_>>());
    }
}
