//! The pencil transpose of a distributed FFT, with uneven blocks, done in three ways.
//!
//! A grid of X × Y × Z numbers is spread over the ranks. At first each rank has an *x pencil*: whole lines along x,
//! for its share of y. After the transpose each has a *y pencil*: whole lines along y, for its share of x. So every
//! rank sends every other one block, which is where its own share of y crosses the other's share of x.
//!
//! The three ranks here are threads.

use std::error::Error;
use std::ops::Range;
use std::thread;
use std::time::Instant;

use nccl_stub::{Communicator, Config, bytemuck};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
type Complex = [f64; 2];
/// A way to send each rank its block, and to unpack the blocks that arrive into a y pencil.
type Method = fn(&Communicator, &[Vec<Complex>], &mut [Complex]) -> Result<()>;

const METHODS: [(&str, Method); 3] = [("plain", plain), ("pipelined", pipelined), ("compressed", compressed)];

const RANKS: usize = 3;
// Neither X nor Y divides by the number of ranks, so the blocks are uneven.
const X: usize = 131;
const Y: usize = 100;
const Z: usize = 24;

fn main() -> Result<()> {
    println!("transposing {X} x {Y} x {Z} complex numbers on {RANKS} ranks");
    // Each number says where it started, so that one in the wrong place shows.
    let grid: Vec<Complex> = points(0..Y, 0..X).map(|(z, y, x)| [(y * X + x) as f64, z as f64]).collect();
    // The ranks check their results against this transpose, which is done serially.
    let transposed: Vec<Complex> = points(0..X, 0..Y).map(|(z, x, y)| grid[(z * Y + y) * X + x]).collect();

    thread::scope(|scope| {
        let mut threads = Vec::new();
        for comm in Communicator::local(RANKS, Config::new())? {
            let grid = &grid;
            let transposed = &transposed;
            threads.push(scope.spawn(move || {
                let outcome = run_rank(&comm, grid, transposed);
                if let Err(error) = &outcome {
                    // This tells the other ranks why, and frees any that wait for this one.
                    comm.abort(&error.to_string());
                }
                outcome
            }));
        }
        for thread in threads {
            thread.join().expect("a rank panicked")?;
        }
        Ok(())
    })
}

/// Takes this rank's x pencil of `grid`, transposes it by each method, and checks the result against `transposed`.
fn run_rank(comm: &Communicator, grid: &[Complex], transposed: &[Complex]) -> Result<()> {
    let rank = comm.rank();
    let x_pencil: Vec<_> = points(share(Y, rank), 0..X).map(|(z, y, x)| grid[(z * Y + y) * X + x]).collect();
    let expected: Vec<_> = points(share(X, rank), 0..Y).map(|(z, x, y)| transposed[(z * X + x) * Y + y]).collect();
    for (name, method) in METHODS {
        let mut y_pencil = vec![[f64::NAN; 2]; expected.len()];
        comm.barrier()?;
        let start = Instant::now();
        method(comm, &pack(rank, &x_pencil), &mut y_pencil)?;
        let took = start.elapsed();
        if y_pencil != expected {
            return Err(format!("the {name} transpose differs from the serial one on rank {rank}").into());
        }
        // Once this barrier returns, every rank's result has passed.
        comm.barrier()?;
        if rank == 0 {
            println!("{name:<10} matches the serial transpose ({took:.1?})");
        }
    }
    Ok(())
}

/// Swaps all the blocks in one call. Both sides can work out every block's length, so none has to be sent.
fn plain(comm: &Communicator, blocks: &[Vec<Complex>], y_pencil: &mut [Complex]) -> Result<()> {
    let rank = comm.rank();
    let send_counts: Vec<_> = blocks.iter().map(Vec::len).collect();
    let recv_counts: Vec<_> = (0..RANKS).map(|from| Z * share(Y, from).len() * share(X, rank).len()).collect();
    let send_starts = starts(&send_counts);
    let recv_starts = starts(&recv_counts);
    let mut received = vec![[0.0; 2]; y_pencil.len()];
    comm.all_to_all_v(&blocks.concat(), &send_counts, &send_starts, &mut received, &recv_counts, &recv_starts)?;
    for from in 0..RANKS {
        let start = recv_starts[from];
        unpack(rank, from, &received[start..start + recv_counts[from]], y_pencil);
    }
    Ok(())
}

/// Unpacks each block while later ones are still on their way.
fn pipelined(comm: &Communicator, blocks: &[Vec<Complex>], y_pencil: &mut [Complex]) -> Result<()> {
    comm.all_to_all_each(blocks, |from, block| unpack(comm.rank(), from, &block, y_pencil))?;
    Ok(())
}

/// Compresses each block. The receiver cannot know how long the result is, so the blocks go as byte strings.
fn compressed(comm: &Communicator, blocks: &[Vec<Complex>], y_pencil: &mut [Complex]) -> Result<()> {
    let sent: Vec<_> =
        blocks.iter().map(|block| lz4_flex::compress_prepend_size(bytemuck::cast_slice(block))).collect();
    let received = comm.all_to_all_bytes(&sent)?;
    for (from, bytes) in received.iter().enumerate() {
        let block = bytemuck::pod_collect_to_vec(&lz4_flex::decompress_size_prepended(bytes)?);
        unpack(comm.rank(), from, &block, y_pencil);
    }
    Ok(())
}

/// Cuts the x pencil of `rank` into a block for each rank.
fn pack(rank: usize, x_pencil: &[Complex]) -> Vec<Vec<Complex>> {
    let lines = share(Y, rank).len();
    let mut blocks = Vec::new();
    for to in 0..RANKS {
        let block = points(0..lines, share(X, to)).map(|(z, y, x)| x_pencil[(z * lines + y) * X + x]);
        blocks.push(block.collect());
    }
    blocks
}

/// Puts the block that came from the rank `from` in its place in the y pencil of `rank`.
fn unpack(rank: usize, from: usize, block: &[Complex], y_pencil: &mut [Complex]) {
    let lines = share(X, rank).len();
    for ((z, y, x), &value) in points(share(Y, from), 0..lines).zip(block) {
        y_pencil[(z * lines + x) * Y + y] = value;
    }
}

/// The part of an axis of length `total` that belongs to `rank`.
fn share(total: usize, rank: usize) -> Range<usize> {
    total * rank / RANKS..total * (rank + 1) / RANKS
}

/// Where each block starts, if blocks of these `counts` lie end to end.
fn starts(counts: &[usize]) -> Vec<usize> {
    (0..counts.len()).map(|block| counts[..block].iter().sum()).collect()
}

/// Every point of a box as (z, outer, inner), in the order of memory: `inner` changes fastest.
fn points(outer: Range<usize>, inner: Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> {
    let lines = (0..Z).flat_map(move |z| outer.clone().map(move |outer| (z, outer)));
    lines.flat_map(move |(z, outer)| inner.clone().map(move |inner| (z, outer, inner)))
}
