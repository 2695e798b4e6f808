//! Scans.

use bytemuck::cast_slice;
use nccl_stub::{Communicator, DataType, Op};

use super::Effort;
use super::custom::{Map, compose, fold};
use super::scenario::is_bitwise;
use crate::memory::Memory;
use crate::reference::{assert_same, decode, mix};

pub fn every_type_and_operator(comm: &Communicator, memory: &impl Memory) {
    let rank = comm.rank();
    for (&data_type, &op) in DataType::ALL.iter().flat_map(|each| Op::ALL.iter().map(move |op| (each, op))) {
        if op == Op::Avg || data_type.is_float() && is_bitwise(op) {
            continue;
        }
        // The exponent's two top bits are never both set, so no float is infinite or NaN.
        let input: Vec<u8> = (0..5 * data_type.size()).map(|index| mix(4, rank, index) as u8 & 0xb7).collect();
        let source = memory.upload(&input);
        let mut inclusive = memory.upload(&input);
        let mut exclusive = memory.upload(&input);
        comm.scan(&memory.raw(&source, data_type), &mut memory.raw_mut(&mut inclusive, data_type), op).unwrap();
        comm.exclusive_scan_in_place(&mut memory.raw_mut(&mut exclusive, data_type), op).unwrap();
        let inclusive = memory.result(comm, &inclusive);
        let mut exclusive = memory.result(comm, &exclusive);
        let all = comm.all_gather_bytes(&inclusive).unwrap();
        if rank > 0 {
            assert_same(&exclusive, &all[rank - 1], &format!("exclusive_scan of {data_type} by {op}"));
        }
        // Rank 0's is the identity: with it on every other rank, an all-reduce gives the last rank's input.
        exclusive = comm.broadcast_bytes(&exclusive, 0).unwrap();
        assert!(op != Op::Sum || exclusive.iter().all(|&byte| byte == 0));
        let last = comm.broadcast_bytes(&input, comm.ranks() - 1).unwrap();
        let mut total = memory.upload(if rank == comm.ranks() - 1 { &input } else { &exclusive });
        comm.all_reduce_in_place(&mut memory.raw_mut(&mut total, data_type), op).unwrap();
        for (found, expected) in memory.result(comm, &total).chunks(data_type.size()).zip(last.chunks(data_type.size()))
        {
            let is_same =
                found == expected || data_type.is_float() && decode(data_type, found) == decode(data_type, expected);
            assert!(is_same, "the identity of {data_type} by {op} turned {expected:x?} into {found:x?}");
        }
    }
}

pub fn operands_come_in_rank_order(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let map = |rank, index| [mix(1, rank, index) as u32 | 1, mix(2, rank, index) as u32, 1];
    for count in [0, 1, effort.block_bytes / size_of::<Map>()] {
        let input: Vec<Map> = (0..count).map(|index| map(comm.rank(), index)).collect();
        let serial = |index| (0..=comm.rank()).map(|rank| map(rank, index)).reduce(compose).unwrap();
        let mut buffer = memory.upload(cast_slice(&input));
        comm.scan_in_place(&mut memory.raw_mut(&mut buffer, DataType::U8).records(size_of::<Map>()).unwrap(), fold)
            .unwrap();
        let expected: Vec<Map> = (0..count).map(serial).collect();
        assert_same(&memory.result(comm, &buffer), cast_slice(&expected), "scan with a closure");

        let rows =
            |rank| (0..count as u64).flat_map(move |index| (index * rank as u64).to_ne_bytes()).collect::<Vec<_>>();
        let source = memory.upload(&rows(comm.rank() + 1));
        let mut offsets = memory.upload(&rows(77));
        let send = memory.raw(&source, DataType::U64);
        let mut recv = memory.raw_mut(&mut offsets, DataType::U64);
        comm.group(|group| group.exclusive_scan(&send, &mut recv, Op::Sum)).unwrap();
        assert_same(&memory.result(comm, &offsets), &rows((0..=comm.rank()).sum()), "exclusive_scan in a group");
    }
}
