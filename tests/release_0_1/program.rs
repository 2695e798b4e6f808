//! Uses only the API of release 0.1.0, with no optional feature.

use std::time::Duration;
use std::{ptr, thread};

use nccl_stub::stub::{RawStream, RedOp, Status};
use nccl_stub::{
    Backend, Communicator, Config, DataType, ErrorKind, NcclStub, Op, RawBufferMut, Result, Transport, UniqueId,
};

const RANKS: usize = 5;

pub fn main() -> Result<()> {
    let config = Config::new().backend(Backend::Cpu).timeout(Duration::from_secs(90));
    for transport in [Transport::Auto, Transport::Tcp] {
        let (id, config) = (UniqueId::new()?.to_string(), &config.clone().transport(transport));
        let be = |rank| -> Result<()> {
            let comm = Communicator::join(&id.parse()?, rank, RANKS, config.clone())?;
            float_sums(&comm)?;
            collectives(&comm)?;
            bytes_groups_and_requests(&comm)?;
            failure_and_recovery(&comm)
        };
        thread::scope(|scope| (0..RANKS).for_each(|rank| drop(scope.spawn(move || be(rank).unwrap()))));
    }
    nccls_own_calls(&config)
}

/// The digest depends on the order of the additions.
fn float_sums(comm: &Communicator) -> Result<()> {
    let value = |index: usize| ((index * 7919 + comm.rank() * 104_729) % 10_007) as f32 / 7.0 - 700.0;
    for (count, recorded) in [(10, 1_212_448_629), (100_000, 2_798_121_619)] {
        let mut values: Vec<_> = (0..count).map(value).collect();
        comm.all_reduce_in_place(&mut values, Op::Sum)?;
        let digest = values.iter().fold(0u32, |digest, sum| digest.wrapping_mul(31).wrapping_add(sum.to_bits()));
        assert_eq!(digest, recorded);
    }
    Ok(())
}

fn collectives(comm: &Communicator) -> Result<()> {
    let (rank, mut one, mut all) = (comm.rank() as i32, [0], [0; RANKS]);
    comm.all_reduce(&[rank], &mut one, Op::Max)?;
    assert_eq!(one, [4]);
    comm.all_reduce(&[rank + 1], &mut one, |total: &mut [i32], next: &[i32]| total[0] *= next[0])?;
    assert_eq!(one, [120]);
    comm.broadcast(&[rank], &mut one, 3)?;
    assert_eq!(one, [3]);
    comm.all_gather(&[rank], &mut all)?;
    assert_eq!(all, [0, 1, 2, 3, 4]);
    comm.reduce_scatter(&all, &mut one, Op::Sum)?;
    assert_eq!(one, [5 * rank]);
    comm.scatter(&all, &mut one, 0)?;
    assert_eq!(one, [rank]);
    comm.all_to_all_in_place(&mut all)?;
    assert_eq!(all, [rank; RANKS]);
    comm.gather(&[-rank], &mut all, 1)?;
    comm.reduce(&[rank], &mut one, Op::Avg, 1)?;
    assert!(rank != 1 || (all, one) == ([0, -1, -2, -3, -4], [2]));
    comm.all_gather_v(&[rank; 2][..comm.rank() % 3], &mut all[..4], &[0, 1, 2, 0, 1])?;
    assert_eq!(all[..4], [1, 2, 2, 4]);
    let mut bits = [1 << rank];
    comm.all_reduce_in_place(&mut RawBufferMut::new(DataType::U8, &mut bits)?, Op::BitOr)?;
    assert_eq!(bits, [31]);
    comm.barrier()
}

fn bytes_groups_and_requests(comm: &Communicator) -> Result<()> {
    let (rank, name) = (comm.rank(), comm.rank().to_string().into_bytes());
    assert_eq!(comm.all_gather_bytes(&name)?.concat(), b"01234");
    assert_eq!(comm.broadcast_bytes(&name, 2)?, b"2");
    assert_eq!(comm.all_reduce_bytes(&name, |low, high| [low, high].concat())?, b"01234");
    let (sent, mut received, previous) = ([rank as u64], [0u64], (rank + RANKS - 1) % RANKS);
    comm.group(|group| group.send(&sent, (rank + 1) % RANKS).and(group.recv(&mut received, previous)))?;
    assert_eq!(received, [previous as u64]);
    assert_eq!(comm.start_all_reduce(vec![1.5f64], Op::Sum).wait()?, [7.5]);
    assert_eq!(comm.start(sent, |comm, buffer| comm.broadcast_in_place(buffer, 4)).wait()?, [4]);
    let part = comm.split(Some(rank as u32 % 2), 0)?.unwrap();
    assert_eq!((part.rank(), part.ranks()), (rank / 2, 3 - rank % 2));
    comm.synchronize()
}

fn failure_and_recovery(comm: &Communicator) -> Result<()> {
    assert_eq!(comm.broadcast_in_place(&mut [0u8], RANKS).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let doomed = comm.subgroup(&[0, 1, 2, 3, 4])?;
    comm.barrier()?;
    if comm.rank() == 2 {
        doomed.abort("no rows");
    }
    let error = doomed.barrier().unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(2)));
    assert!(doomed.failure().unwrap().to_string().contains("no rows"));
    doomed.shrink()?.barrier()
}

fn nccls_own_calls(config: &Config) -> Result<()> {
    let (stub, mut value) = (NcclStub::new(config)?, 42_i32);
    let (comms, buffer) = (stub.comm_init_all(&[0])?, ptr::from_mut(&mut value).cast());
    // SAFETY: the communicator is blocking, so the call is done with the value when it returns.
    let status =
        unsafe { stub.all_reduce(buffer, buffer, 1, DataType::I32, RedOp::SUM, &comms[0], RawStream::DEFAULT) }?;
    assert_eq!((status, value, stub.backend()), (Status::Success, 42, Backend::Cpu));
    Ok(())
}
