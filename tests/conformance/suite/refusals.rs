//! Bad arguments are refused before anything is sent, with what was expected.

use nccl_stub::{Communicator, DataType, ErrorKind, Op, Result};

use crate::memory::Memory;

pub fn leave_the_communicator_usable(comm: &Communicator, memory: &impl Memory) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let four = memory.upload(&[1; 4]);
    let long = memory.upload(&vec![1; 4 * ranks]);
    let mut five = memory.upload(&[9; 5]);
    let refused = |outcome: Result<()>, expected: String| {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        assert!(error.to_string().contains(&expected), "{error:?} lacks {expected:?}");
    };
    // Only one rank errs, so anything that it sent would put the ranks out of step.
    if rank == ranks - 1 {
        let ones = vec![1; ranks];
        let zeros = vec![0; ranks];
        let last = ranks - 1;
        refused(
            comm.all_reduce(&four, &mut five, Op::Sum),
            "all_reduce: the receive buffer has 5 elements: expected 4".into(),
        );
        refused(comm.all_gather(&four, &mut five), format!("has 5 elements: expected {}", 4 * ranks));
        refused(comm.reduce_scatter(&long, &mut five, Op::Max), format!("expected {}", 5 * ranks));
        refused(comm.gather(&four, &mut five, rank), format!("expected {}", 4 * ranks));
        refused(
            comm.broadcast_in_place(&mut five, ranks),
            format!("root {ranks} is out of range: expected 0 to {last}"),
        );
        refused(comm.broadcast_bytes(&four, ranks).map(drop), format!("root {ranks} is out of range"));
        refused(comm.send(&four, usize::MAX), format!("peer {} is out of range", usize::MAX));
        refused(comm.send(&four, rank), "must receive from itself in the same group".into());
        refused(comm.all_gather_v(&four, &mut five, &[]), format!("there are 0 counts: expected {ranks}"));
        refused(comm.all_gather_v(&four, &mut five, &vec![usize::MAX; ranks]), "has 5 elements".into());
        refused(comm.all_to_all_v(&four, &ones, &zeros, &mut five, &ones, &vec![5; ranks]), "does not fit".into());
        refused(comm.all_to_all_bytes(&[&four; 0]).map(drop), "there are 0 blocks".into());
        refused(comm.subgroup(&[rank, rank]).map(drop), format!("rank {rank} is listed twice"));
        refused(comm.subgroup(&[]).map(drop), format!("rank {rank} is not listed"));
        let send = &memory.raw(&four, DataType::F32);
        let recv = &mut memory.raw_mut(&mut five, DataType::I8);
        refused(comm.all_reduce(send, recv, Op::Sum), "holds f32 but the receive buffer i8".into());
        let spoiled = comm.group(|group| {
            group.all_reduce_in_place(&mut five, Op::Sum)?;
            group.send(&four, ranks)
        });
        refused(spoiled, "out of range".into());
        if ranks > 1 {
            refused(comm.all_to_all_v(&four, &ones, &zeros, &mut five, &ones, &zeros), "overlap".into());
            let mut odd = memory.upload(&vec![0; ranks + 1]);
            refused(comm.all_to_all_in_place(&mut odd), format!("expected a multiple of {ranks}"));
        }
    }
    comm.all_reduce_in_place(&mut five, Op::Max).unwrap();
    assert_eq!(memory.result(comm, &five), [9; 5]);
}
