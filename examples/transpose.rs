//! The pencil transpose of a distributed FFT, with uneven blocks, done in three ways.
//!
//! Before it, each rank has whole lines of the grid along x, for its share of y. After it, each has whole lines
//! along y, for its share of x. The three ranks here are threads.

use std::error::Error;
use std::ops::Range;
use std::thread;
use std::time::Instant;

use nccl_stub::{Communicator, Config, bytemuck};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
type Complex = [f64; 2];
/// A way to send each rank its block, and to unpack what arrives into the pencil.
type Exchange = fn(&Communicator, &[Vec<Complex>], &mut [Complex]) -> Result<()>;

const RANKS: usize = 3;
// Neither X nor Y divides by the number of ranks.
const X: usize = 131;
const Y: usize = 100;
const Z: usize = 24;

fn share(total: usize, rank: usize) -> Range<usize> {
    total * rank / RANKS..total * (rank + 1) / RANKS
}

/// Every point of a box as (z, outer, inner), in the order of memory.
fn points(outer: Range<usize>, inner: Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> {
    let lines = (0..Z).flat_map(move |z| outer.clone().map(move |outer| (z, outer)));
    lines.flat_map(move |(z, outer)| inner.clone().map(move |inner| (z, outer, inner)))
}

/// Cuts an x pencil into a block for each rank.
fn pack(rank: usize, pencil: &[Complex]) -> Vec<Vec<Complex>> {
    let lines = share(Y, rank).len();
    let block = |to| points(0..lines, share(X, to)).map(|(z, y, x)| pencil[(z * lines + y) * X + x]).collect();
    (0..RANKS).map(block).collect()
}

/// Puts the block that came `from` a rank in its place in a y pencil.
fn unpack(rank: usize, from: usize, block: &[Complex], pencil: &mut [Complex]) {
    let lines = share(X, rank).len();
    for ((z, y, x), &value) in points(share(Y, from), 0..lines).zip(block) {
        pencil[(z * lines + x) * Y + y] = value;
    }
}

/// One call, with counts and displacements that both sides know.
fn plain(comm: &Communicator, blocks: &[Vec<Complex>], pencil: &mut [Complex]) -> Result<()> {
    let starts = |counts: &[usize]| (0..RANKS).map(|rank| counts[..rank].iter().sum()).collect::<Vec<usize>>();
    let sent: Vec<_> = blocks.iter().map(Vec::len).collect();
    let expected: Vec<_> = (0..RANKS).map(|from| Z * share(Y, from).len() * share(X, comm.rank()).len()).collect();
    let mut received = vec![[0.0; 2]; pencil.len()];
    comm.all_to_all_v(&blocks.concat(), &sent, &starts(&sent), &mut received, &expected, &starts(&expected))?;
    for (from, start) in starts(&expected).into_iter().enumerate() {
        unpack(comm.rank(), from, &received[start..][..expected[from]], pencil);
    }
    Ok(())
}

/// Each block is unpacked while later ones are still on their way.
fn pipelined(comm: &Communicator, blocks: &[Vec<Complex>], pencil: &mut [Complex]) -> Result<()> {
    Ok(comm.all_to_all_each(blocks, |from, block| unpack(comm.rank(), from, &block, pencil))?)
}

/// The receiver cannot know how long a compressed block is.
fn compressed(comm: &Communicator, blocks: &[Vec<Complex>], pencil: &mut [Complex]) -> Result<()> {
    let packed: Vec<_> =
        blocks.iter().map(|block| lz4_flex::compress_prepend_size(bytemuck::cast_slice(block))).collect();
    for (from, bytes) in comm.all_to_all_bytes(&packed)?.iter().enumerate() {
        let block = bytemuck::pod_collect_to_vec(&lz4_flex::decompress_size_prepended(bytes)?);
        unpack(comm.rank(), from, &block, pencil);
    }
    Ok(())
}

fn be_a_rank(comm: &Communicator, grid: &[Complex], transposed: &[Complex]) -> Result<()> {
    let rank = comm.rank();
    let before: Vec<_> = points(share(Y, rank), 0..X).map(|(z, y, x)| grid[(z * Y + y) * X + x]).collect();
    let wanted: Vec<_> = points(share(X, rank), 0..Y).map(|(z, x, y)| transposed[(z * X + x) * Y + y]).collect();
    for (name, exchange) in [("plain", plain as Exchange), ("pipelined", pipelined), ("compressed", compressed)] {
        let mut after = vec![[f64::NAN; 2]; wanted.len()];
        comm.barrier()?;
        let start = Instant::now();
        exchange(comm, &pack(rank, &before), &mut after)?;
        let took = start.elapsed();
        if after != wanted {
            return Err(format!("the {name} transpose differs from the serial one on rank {rank}").into());
        }
        comm.barrier()?;
        if rank == 0 {
            println!("{name:<10} matches the serial transpose ({took:.1?})");
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("transposing {X} x {Y} x {Z} complex numbers on {RANKS} ranks");
    let grid: Vec<Complex> = points(0..Y, 0..X).map(|(z, y, x)| [(y * X + x) as f64, z as f64]).collect();
    let transposed: Vec<_> = points(0..X, 0..Y).map(|(z, x, y)| grid[(z * Y + y) * X + x]).collect();
    let (grid, transposed) = (&grid, &transposed);
    thread::scope(|scope| {
        let start = |comm: Communicator| {
            scope.spawn(move || be_a_rank(&comm, grid, transposed).inspect_err(|error| comm.abort(&error.to_string())))
        };
        let ranks: Vec<_> = Communicator::local(RANKS, Config::new())?.into_iter().map(start).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}
