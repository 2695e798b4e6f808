//! 200 histograms of 512 B between two ranks: one call for each, against one batch.

use std::thread;
use std::time::{Duration, Instant};

use nccl_stub::{Communicator, Config, Op, Result, Transport, UniqueId};

const HISTOGRAMS: usize = 200;
const SAMPLES: usize = 501;

type Histograms = [Vec<f64>];

fn separately(comm: &Communicator, histograms: &mut Histograms) -> Result<()> {
    for histogram in histograms {
        comm.all_reduce_in_place(histogram, Op::Sum)?;
    }
    Ok(())
}

/// The keys come out of order, and differently on each rank, as they would from a thread pool.
fn batched(comm: &Communicator, histograms: &mut Histograms) -> Result<()> {
    let batch = comm.batch();
    let stride = [77, 123][comm.rank()];
    for (index, histogram) in histograms.iter_mut().enumerate() {
        batch.all_reduce_in_place(index * stride % HISTOGRAMS, histogram, Op::Sum)?;
    }
    batch.finish()
}

/// The median time of each way on the slower rank. The two take turns.
fn medians(comm: &Communicator) -> Result<[Duration; 2]> {
    let mut histograms = vec![vec![0.0; 64]; HISTOGRAMS];
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        for (way, samples) in [separately, batched].into_iter().zip(&mut samples) {
            for histogram in histograms.iter_mut() {
                histogram.fill(1.0);
            }
            comm.barrier()?;
            let began = Instant::now();
            way(comm, &mut histograms)?;
            samples.push(comm.all_reduce_value(began.elapsed().as_nanos() as u64, Op::Max)?);
            assert!(histograms.iter().flatten().all(|&sum| sum == 2.0));
        }
    }
    Ok(samples.map(|mut samples| Duration::from_nanos(*samples.select_nth_unstable(SAMPLES / 2).1)))
}

fn main() -> Result<()> {
    for transport in [Transport::Shm, Transport::Tcp] {
        let id = UniqueId::new()?;
        let rank = move |rank| medians(&Communicator::join(&id, rank, 2, Config::new().transport(transport))?);
        let peer = thread::spawn(move || rank(1));
        let [calls, batch] = rank(0)?;
        peer.join().expect("rank 1 panicked")?;
        let ratio = calls.div_duration_f64(batch);
        println!(
            "{transport}: {HISTOGRAMS} calls take {calls:.1?} and one batch {batch:.1?}: {ratio:.1} times as fast"
        );
    }
    Ok(())
}
