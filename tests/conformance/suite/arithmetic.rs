//! Every backend does the same arithmetic.

use std::collections::BTreeMap;

use nccl_stub::{Communicator, DataType, ErrorKind, Op};

use super::scenario::{Collective, Scenario, is_bitwise};
use crate::memory::Memory;
use crate::reference::{bits, decode};

pub fn every_type_and_operator(comm: &Communicator, memory: &impl Memory) {
    for (seed, (&data_type, &op)) in
        (0..).zip(DataType::ALL.iter().flat_map(|each| Op::ALL.iter().map(move |op| (each, op))))
    {
        if data_type.is_float() && is_bitwise(op) {
            let mut buffer = memory.upload(&[0; 8]);
            let error = comm.all_reduce_in_place(&mut memory.raw_mut(&mut buffer, data_type), op).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_eq!(error.to_string(), format!("all_reduce: {op} needs integers, not {data_type}"));
        } else {
            let collective = Collective::AllReduce;
            Scenario { collective, data_type, op, count: 67, root: 0, in_place: seed % 2 == 0, seed }.run(comm, memory);
        }
    }
}

/// The results recorded from NCCL are for two ranks, so other worlds have nothing to compare.
pub fn recorded_vectors(comm: &Communicator, memory: &impl Memory) {
    if comm.ranks() != 2 {
        return;
    }
    let mut tables = BTreeMap::<_, Vec<[u64; 3]>>::new();
    for line in include_str!("../../data/nccl-vectors.tsv").lines().filter(|line| !line.starts_with('#')) {
        let fields: Vec<_> = line.split('\t').collect();
        let values = std::array::from_fn(|index| u64::from_str_radix(fields[2 + index], 16).unwrap());
        tables.entry((fields[0], fields[1])).or_default().push(values);
    }
    assert_eq!(tables.values().map(Vec::len).sum::<usize>(), 6780);
    for ((name, op), rows) in tables {
        let data_type: DataType = name.parse().unwrap();
        let size = data_type.size();
        let input: Vec<u8> =
            rows.iter().flat_map(|row| row[comm.rank()].to_le_bytes().into_iter().take(size)).collect();
        let mut buffer = memory.upload(&input);
        comm.all_reduce_in_place(&mut memory.raw_mut(&mut buffer, data_type), op.parse::<Op>().unwrap()).unwrap();
        for (found, row) in memory.result(comm, &buffer).chunks(size).zip(rows) {
            let is_nan = |bytes: &[u8]| match data_type {
                DataType::F8E5M2 => bytes[0] & 0x7f > 0x7c,
                _ => data_type.is_float() && decode(data_type, bytes).is_nan(),
            };
            let is_right = bits(found) == row[2] || is_nan(found) && is_nan(&row[2].to_le_bytes()[..size]);
            assert!(is_right, "{name} {op} {row:x?} gave {found:x?}");
        }
    }
}
