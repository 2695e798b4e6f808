//! Closures as reducers.

use bytemuck::{cast_slice, pod_collect_to_vec, pod_read_unaligned};
use nccl_stub::{Communicator, DataType};

use super::Effort;
use crate::memory::Memory;
use crate::reference::{assert_same, mix};

/// The map x -> ax + b, and how many were composed. It has 12 bytes, so no piece holds a round number.
pub type Map = [u32; 3];

/// Associative, but not commutative.
pub fn compose([a, b, n]: Map, [c, d, m]: Map) -> Map {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d), n + m]
}

pub fn fold(total: &mut [u8], next: &[u8]) {
    for (total, next) in total.chunks_mut(size_of::<Map>()).zip(next.chunks(size_of::<Map>())) {
        total.copy_from_slice(cast_slice(&compose(pod_read_unaligned(total), pod_read_unaligned(next))));
    }
}

pub fn operands_come_in_rank_order(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let map = |rank, index| [mix(1, rank, index) as u32 | 1, mix(2, rank, index) as u32, 1];
    for count in [1, 2000, effort.block_bytes / size_of::<Map>()] {
        let input: Vec<Map> = (0..count).map(|index| map(rank, index)).collect();
        let serial = |index| (0..ranks).map(|rank| map(rank, index)).reduce(compose).unwrap();
        let expected: Vec<u8> = pod_collect_to_vec(&(0..count).map(serial).collect::<Vec<_>>());

        let mut buffer = memory.upload(cast_slice(&input));
        let records = &mut memory.raw_mut(&mut buffer, DataType::U8).records(size_of::<Map>()).unwrap();
        comm.all_reduce_in_place(records, fold).unwrap();
        assert_same(&memory.result(comm, &buffer), &expected, "all_reduce with a closure");

        // Rank 0 gets nothing unless it is alone, and the last rank gets what is left over.
        let mut counts = vec![count / ranks; ranks];
        counts[0] = 0;
        counts[ranks - 1] += count - counts.iter().sum::<usize>();
        let expected =
            &expected[counts[..rank].iter().sum::<usize>() * size_of::<Map>()..][..counts[rank] * size_of::<Map>()];
        let source = memory.upload(cast_slice(&input));
        let mut target = memory.upload(&vec![0; expected.len()]);
        let send = &memory.raw(&source, DataType::U8).records(size_of::<Map>()).unwrap();
        let recv = &mut memory.raw_mut(&mut target, DataType::U8).records(size_of::<Map>()).unwrap();
        comm.reduce_scatter_v(send, recv, &counts, fold).unwrap();
        assert_same(&memory.result(comm, &target), expected, "reduce_scatter_v with a closure");
    }
}
