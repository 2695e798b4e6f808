//! Batches.

use std::thread;

use nccl_stub::{Communicator, DataType, ErrorKind, Key, Op};

use super::Effort;
use crate::memory::Memory;
use crate::reference::{assert_same, mix, noise};

/// Each buffer must get the bits of a call of its own, whichever thread adds it, and whether or not it is fused.
pub fn from_many_threads(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let kinds = [(DataType::F32, Op::Sum), (DataType::I64, Op::Max), (DataType::U8, Op::Avg)];
    let len = |index: usize| if index == 9 { effort.block_bytes / 8 * 8 } else { 8 * (index * index % 1000) };
    let input = |index| noise(index as u64, comm.rank(), len(index)).iter().map(|byte| byte & 0xbf).collect::<Vec<_>>();
    let mut buffers: Vec<_> = (0..30).map(|index| memory.upload(&input(index))).collect();
    let mut raw: Vec<_> =
        buffers.iter_mut().enumerate().map(|(at, each)| (at, memory.raw_mut(each, kinds[at % 3].0))).collect();
    raw.sort_by_key(|&(index, _)| mix(6, comm.rank(), index));
    let batch = comm.batch();
    thread::scope(|scope| {
        for part in raw.chunks_mut(10) {
            scope.spawn(|| {
                for (index, buffer) in IntoIterator::into_iter(part) {
                    let key = if *index % 2 == 0 { Key::from(*index / 2) } else { (*index / 2).to_string().into() };
                    batch.all_reduce_in_place(key, buffer, kinds[*index % 3].1).unwrap();
                }
            });
        }
    });
    batch.finish().unwrap();
    for (index, buffer) in buffers.iter().enumerate() {
        let (data_type, op) = kinds[index % 3];
        let mut alone = memory.upload(&input(index));
        comm.all_reduce_in_place(&mut memory.raw_mut(&mut alone, data_type), op).unwrap();
        // NCCL's own order of additions may change with the size of a group.
        if !data_type.is_float() || comm.backend() == nccl_stub::Backend::Cpu {
            assert_same(&memory.result(comm, buffer), &memory.result(comm, &alone), &format!("batch entry {index}"));
        }
    }

    comm.batch().finish().unwrap();
    let batch = comm.batch();
    let mut twins = [[0u8]; 2];
    for twin in twins.iter_mut() {
        batch.all_reduce_in_place("twin", twin, Op::Sum).unwrap();
    }
    let error = batch.finish().unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::InvalidArgument, "batch: key \"twin\" is used twice"));
}
