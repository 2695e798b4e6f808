//! Calls whose results each rank can check alone. A wrong `Ok` is a panic.

use fastrand::Rng;
use nccl_stub::{Communicator, Op, Result};

use super::Difference;

/// A prime, so that data which arrives a power of two away from its place is noticed.
const PERIOD: usize = 251;

fn data(count: usize, step: u64, weight: usize) -> Vec<u64> {
    let period: Vec<_> = (0..PERIOD as u64).map(|index| (index + step + 1) * weight as u64).collect();
    let mut data = period.repeat(count.div_ceil(PERIOD));
    data.truncate(count);
    data
}

#[track_caller]
fn check(result: &[u64], step: u64, weight: usize) {
    let period = data(PERIOD, step, weight);
    assert!(result.chunks(PERIOD).all(|chunk| *chunk == period[..chunk.len()]), "a call returned Ok with wrong data");
}

pub fn sum(comm: &Communicator, count: usize, step: u64) -> Result<()> {
    let mut values = data(count, step, comm.rank() + 1);
    comm.all_reduce_in_place(&mut values, Op::Sum)?;
    check(&values, step, (1..=comm.ranks()).sum());
    Ok(())
}

pub fn wander(comm: &Communicator, seed: u64, until: u64) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let mut random = Rng::with_seed(seed);
    for step in 0..until {
        let count = random.choice([1, 7, 1000, 40_000]).unwrap();
        let root = random.usize(..ranks);
        let mut own = data(count, step, rank + 1);
        match random.u8(..6) {
            0 => {
                comm.broadcast_in_place(&mut own, root)?;
                check(&own, step, root + 1);
            }
            1 => {
                let mut all = vec![0; count * ranks];
                comm.all_gather(&own, &mut all)?;
                for (from, block) in all.chunks(count).enumerate() {
                    check(block, step, from + 1);
                }
            }
            2 => {
                let mut inbox = vec![0u64; count];
                let previous = (rank + ranks - 1) % ranks;
                comm.group(|group| {
                    group.send(&own, (rank + 1) % ranks)?;
                    group.recv(&mut inbox, previous)
                })?;
                check(&inbox, step, previous + 1);
            }
            3 => comm.barrier()?,
            _ => sum(comm, count, step)?,
        }
    }
    Ok(())
}

pub fn differ(comm: &Communicator, difference: Difference, differs: bool) -> Result<()> {
    let mut values = vec![1u32; 100];
    match (difference, differs) {
        (Difference::Root, _) => comm.broadcast_in_place(&mut values, differs.into()),
        (_, false) => comm.all_reduce_in_place(&mut values, Op::Sum),
        (Difference::Count, true) => comm.all_reduce_in_place(&mut values[..99], Op::Sum),
        (Difference::Size, true) => comm.all_reduce_in_place(&mut vec![1u32; 300_000], Op::Sum),
        (Difference::Type, true) => comm.all_reduce_in_place(&mut [1f32; 100], Op::Sum),
        (Difference::Operator, true) => comm.all_reduce_in_place(&mut values, Op::Max),
        (Difference::Collective, true) => comm.barrier(),
    }
}
