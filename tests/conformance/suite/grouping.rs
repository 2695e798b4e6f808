//! Groups of operations, and groups of ranks.

use nccl_stub::{Communicator, DataType, Op};

use super::Effort;
use super::scenario::{Collective, Scenario};
use crate::memory::Memory;
use crate::reference::{Reduction, assert_same, noise};

/// Two messages round the ring, one to itself and two collectives, all in one group.
pub fn ring_and_collectives(comm: &Communicator, memory: &impl Memory, effort: Effort) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let long = 8 * effort.block_bytes;
    let next = (rank + 1) % ranks;
    let previous = (rank + ranks - 1) % ranks;
    let lengths = [long, 3, 100];
    let outgoing = lengths.map(|len| memory.upload(&noise(len as u64, rank, len)));
    let mut incoming = lengths.map(|len| memory.upload(&vec![0; len]));
    let sum = Reduction { seed: 5, data_type: DataType::U8, op: Op::Sum, ranks };
    let mut total = memory.upload(&sum.input(rank, 40));
    let mut shared = memory.upload(&noise(6, rank, 40));
    let [first, second, third] = &mut incoming;
    comm.group(|group| {
        group.recv(first, previous)?;
        group.all_reduce_in_place(&mut total, Op::Sum)?;
        group.send(&outgoing[0], next)?;
        group.send(&outgoing[1], next)?;
        group.send(&outgoing[2], rank)?;
        group.recv(second, previous)?;
        group.broadcast_in_place(&mut shared, 0)?;
        group.recv(third, rank)
    })
    .unwrap();
    for ((buffer, len), from) in incoming.iter().zip(lengths).zip([previous, previous, rank]) {
        assert_same(&memory.result(comm, buffer), &noise(len as u64, from, len), "a grouped receive");
    }
    sum.check(&memory.download(&total), 0, "a grouped all_reduce");
    assert_same(&memory.download(&shared), &noise(6, 0, 40), "a grouped broadcast");

    // And with no group, down the line.
    if rank > 0 {
        comm.recv(&mut shared, rank - 1).unwrap();
        assert_same(&memory.result(comm, &shared), &noise(7, rank - 1, 40), "a receive");
    }
    if rank + 1 < ranks {
        let message = memory.upload(&noise(7, rank, 40));
        comm.send(&message, rank + 1).unwrap();
        comm.synchronize().unwrap();
    }
}

pub fn split_and_subgroup(comm: &Communicator, memory: &impl Memory) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let check = |child: Communicator, members: Vec<usize>| {
        assert_eq!((members[child.rank()], child.ranks(), child.backend()), (rank, members.len(), comm.backend()));
        let mut old_ranks = vec![0; child.ranks()];
        child.all_gather(&[rank], &mut old_ranks).unwrap();
        assert_eq!(old_ranks, members);
        let collective = Collective::AllReduce;
        Scenario { collective, data_type: DataType::F32, op: Op::Sum, count: 999, root: 0, in_place: true, seed: 8 }
            .run(&child, memory);
    };
    // Rank 1 sits out. The rest split by parity, in falling order.
    let child = comm.split((rank != 1).then_some(rank as u32 % 2), -(rank as i64)).unwrap();
    assert_eq!(child.is_some(), rank != 1);
    if let Some(child) = child {
        check(child, (0..ranks).rev().filter(|&other| other != 1 && other % 2 == rank % 2).collect());
    }
    let members = if ranks == 1 { vec![0] } else { vec![ranks - 1, 0] };
    if members.contains(&rank) {
        check(comm.subgroup(&members).unwrap(), members);
    }
}
