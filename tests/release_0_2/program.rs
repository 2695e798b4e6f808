//! Uses what the manual of release 0.2.0 added to that of 0.1.0, with no optional feature and no other crate.

use std::time::Duration;
use std::{ptr, thread};

use nccl_stub::stub::{RawStream, RedOp, Status};
use nccl_stub::{Backend, Communicator, Config, DataType, ErrorKind, NcclStub, Op, Order, Result, Transport, UniqueId};

const RANKS: usize = 6;
const TIMEOUT: Duration = Duration::from_secs(90);

pub fn main() -> Result<()> {
    let config = Config::new().backend(Backend::Cpu).timeout(TIMEOUT);
    for transport in [Transport::Auto, Transport::Tcp] {
        let id = UniqueId::new()?;
        let config = config.clone().transport(transport);
        thread::scope(|scope| {
            for rank in 0..RANKS {
                let id = &id;
                let config = &config;
                scope.spawn(move || be_a_rank(id, rank, config).unwrap());
            }
        });
    }
    a_group_of_nccls_own_calls(&config)
}

fn be_a_rank(id: &UniqueId, rank: usize, config: &Config) -> Result<()> {
    let comm = Communicator::join(id, rank, RANKS, config.clone())?;
    float_sums(&comm)?;
    values_and_scans(&comm)?;
    fixed_point(&comm)?;
    batches(&comm)?;
    labels_and_statistics(&comm)?;
    objects(&comm)?;
    bytes(&comm)?;
    replacement(&comm, config)
}

fn digest(sums: &[f32]) -> u32 {
    sums.iter().fold(0, |digest, sum| digest.wrapping_mul(31).wrapping_add(sum.to_bits()))
}

/// The digest depends on the order of the additions, which is the same in ordinary buffers, shared ones and batches.
fn float_sums(comm: &Communicator) -> Result<()> {
    for (count, recorded) in [(10, 1_739_803_293), (100_000, 1_864_789_544)] {
        let values: Vec<_> =
            (0..count).map(|index| ((index * 7919 + comm.rank() * 104_729) % 10_007) as f32 / 7.0 - 700.0).collect();

        let mut ordinary = values.clone();
        comm.all_reduce_in_place(&mut ordinary, Op::Sum)?;
        assert_eq!(digest(&ordinary), recorded);

        let mut shared = comm.alloc_shared::<f32>(count + 1)?;
        shared[..count].copy_from_slice(&values);
        comm.all_reduce_in_place(&mut shared[..count], Op::Sum)?;
        assert_eq!(digest(&shared[..count]), recorded);
        assert_eq!(shared[count], 0.0);

        let mut batched = values.clone();
        let batch = comm.batch();
        batch.all_reduce_in_place("sums", &mut batched, Op::Sum)?;
        batch.finish()?;
        assert_eq!(digest(&batched), recorded);
    }
    Ok(())
}

fn values_and_scans(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    assert_eq!(comm.all_reduce_value([0.25, 1.0], Op::Sum)?, [1.5, 6.0]);
    assert_eq!(comm.all_reduce_value(rank, Op::Sum)?, 15);
    assert!(comm.all_reduce_value(rank == 3, Op::Max)?);
    assert!(!comm.all_reduce_value(rank == 3, Op::Min)?);

    let mut first_row = [7];
    comm.exclusive_scan(&[1000usize], &mut first_row, Op::Sum)?;
    assert_eq!(first_row, [1000 * rank]);

    let mut power = [0];
    comm.scan(&[2u32], &mut power, Op::Prod)?;
    assert_eq!(power, [2 << rank]);

    let mut count = [1u64];
    comm.group(|group| group.scan_in_place(&mut count, Op::Sum))?;
    assert_eq!(count, [rank as u64 + 1]);
    Ok(())
}

fn fixed_point(comm: &Communicator) -> Result<()> {
    let gradients = [0.25, -0.5, 0.125];
    let fixed = comm.fixed_point(1.0, gradients.len())?;
    let own: i64 = gradients.iter().map(|&each| fixed.encode(each)).sum::<Result<_, _>>()?;
    assert_eq!(fixed.decode(comm.all_reduce_value(own, Op::Sum)?), -0.75);
    assert!(fixed.encode(2.0).is_err());
    assert!(fixed.encode(f64::NAN).is_err());
    Ok(())
}

/// Threads add their calls in any order, and the keys pair them.
fn batches(comm: &Communicator) -> Result<()> {
    let mut histograms: Vec<_> = (0..4).map(|feature| vec![[feature, 1i64]; 32]).collect();
    let batch = comm.batch();
    thread::scope(|scope| {
        for (feature, histogram) in histograms.iter_mut().enumerate() {
            let batch = &batch;
            scope.spawn(move || batch.all_reduce_in_place(feature, histogram, Op::Sum).unwrap());
        }
    });
    batch.finish()?;
    for (feature, histogram) in histograms.iter().enumerate() {
        assert_eq!(*histogram, [[6 * feature as i64, 6]; 32]);
    }
    Ok(())
}

fn labels_and_statistics(comm: &Communicator) -> Result<()> {
    comm.labelled("histogram").all_reduce_in_place(&mut [0i64; 64], Op::Sum)?;
    let stats = comm.stats();
    let row = stats.rows.iter().find(|row| row.label == "histogram").unwrap();
    assert_eq!((row.operation, row.calls, row.bytes), ("all_reduce", 1, 512));
    assert_eq!(stats.rank, comm.rank());
    assert!(stats.to_string().contains("histogram"));

    let doomed = comm.split(Some(0), 0)?.unwrap();
    comm.barrier()?;
    let label = if comm.rank() == 0 { "gradients" } else { "hessians" };
    let error = doomed.labelled(label).all_reduce_in_place(&mut [0i64], Op::Sum).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    comm.barrier()
}

fn objects(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let names = vec!["age".to_owned(), "height".to_owned()];
    let own_names = if rank == 0 { Some(&names) } else { None };
    assert_eq!(comm.broadcast_object(own_names, 0)?, names);

    let own_split = ((rank % 4) as f64, format!("feature {rank}"));
    let best = comm.all_reduce_object(&own_split, |best, next| if next.0 > best.0 { next } else { best })?;
    assert_eq!(best, (3.0, "feature 3".to_owned()));

    let all = comm.all_gather_object(&rank)?;
    assert_eq!(all, [0, 1, 2, 3, 4, 5]);
    assert_eq!(comm.scatter_object(Some(&all[..]), 0)?, rank);
    let expected = if rank == 1 { Some(all) } else { None };
    assert_eq!(comm.gather_object(&rank, 1)?, expected);

    match rank {
        0 => comm.send_object(&names, 1)?,
        1 => assert_eq!(comm.recv_object::<Vec<String>>(0)?, names),
        _ => {}
    }
    Ok(())
}

fn bytes(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let blocks: Vec<_> = (0..RANKS).map(|len| vec![7u8; len]).collect();
    assert_eq!(comm.scatter_bytes(&blocks, 2)?, blocks[rank]);
    let expected = if rank == 2 { Some(blocks.clone()) } else { None };
    assert_eq!(comm.gather_bytes(&blocks[rank], 2)?, expected);
    match rank {
        2 => comm.send_bytes(b"cuts", 3)?,
        3 => assert_eq!(comm.recv_bytes(2)?, b"cuts"),
        _ => {}
    }
    Ok(())
}

/// Rank 2 leaves a second job, which is encrypted, and comes back as its own replacement.
fn replacement(comm: &Communicator, config: &Config) -> Result<()> {
    let rank = comm.rank();
    let config = config.clone().encrypt(true).order(Order::Hosts).min_survivors(4);
    let first_id = id_from_rank_0(comm)?;
    let second_id = id_from_rank_0(comm)?;
    let doomed = Communicator::join(&first_id, rank, RANKS, config.clone())?;
    comm.barrier()?;
    let regained = if rank == 2 {
        doomed.abort("no rows");
        drop(doomed);
        Communicator::join(&second_id, rank, RANKS, config)?
    } else {
        assert_eq!(doomed.barrier().unwrap_err().rank(), Some(2));
        doomed.replace(TIMEOUT, Some(&second_id))?
    };
    assert_eq!((regained.rank(), regained.ranks(), regained.is_replacement()), (rank, RANKS, rank == 2));
    assert_eq!(regained.all_reduce_value(rank, Op::Sum)?, 15);
    comm.barrier()
}

fn id_from_rank_0(comm: &Communicator) -> Result<UniqueId> {
    let id = if comm.rank() == 0 { Some(UniqueId::new()?) } else { None };
    comm.broadcast_object(id.as_ref(), 0)
}

fn a_group_of_nccls_own_calls(config: &Config) -> Result<()> {
    let stub = NcclStub::new(config)?;
    let comms = stub.comm_init_all(&[0, 0])?;
    let mut values = [20_i32, 22];
    let ((), status) = stub.group(|| {
        for (comm, value) in comms.iter().zip(&mut values) {
            let buffer = ptr::from_mut(value).cast();
            // SAFETY: the communicators are blocking, so the group is done with the values when it returns.
            let _queued =
                unsafe { stub.all_reduce(buffer, buffer, 1, DataType::I32, RedOp::SUM, comm, RawStream::DEFAULT) }?;
        }
        Ok(())
    })?;
    assert_eq!((status, values), (Status::Success, [42, 42]));
    Ok(())
}
