//! Which of a rank's rows each leaf has.
//!
//! The rows are cut into slices, one for each thread. A leaf has one run of each slice's order, so threads share
//! nothing while they divide a leaf.

use std::ops::Range;
use std::{io, thread};

use super::binned::Sides;

/// Starting a thread takes about as long as placing this many rows.
const ROWS_FOR_A_THREAD: usize = 1 << 15;

#[derive(Default)]
pub struct Partition {
    slices: Vec<Slice>,
}

/// A contiguous range of the rank's rows, which one thread works on.
#[derive(Default)]
struct Slice {
    /// The numbers of the slice's rows, ordered so that each leaf's are together.
    order: Vec<u32>,
    /// Scratch for dividing a leaf, as long as `order`.
    spare: Vec<u32>,
}

/// A leaf's run in each slice.
pub struct Runs(Vec<Range<usize>>);

impl Runs {
    pub fn rows(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }
}

impl Partition {
    /// Puts the rows in one leaf, and returns it. `sample` is not 0 for the rows that the tree is grown on.
    pub fn reset(&mut self, rows: usize, sample: Option<&[u8]>, threads: usize) -> Runs {
        debug_assert!(sample.is_none_or(|sample| sample.len() == rows));
        let count = threads.min(rows / ROWS_FOR_A_THREAD).max(1);
        self.slices.resize_with(count, Slice::default);
        for (index, slice) in self.slices.iter_mut().enumerate() {
            let start = (rows * index / count) as u32;
            let end = (rows * (index + 1) / count) as u32;
            slice.order.clear();
            match sample {
                Some(sample) => slice.order.extend((start..end).filter(|&row| sample[row as usize] != 0)),
                None => slice.order.extend(start..end),
            }
            slice.spare.resize(slice.order.len(), 0);
        }
        Runs(self.slices.iter().map(|slice| 0..slice.order.len()).collect())
    }

    /// The left and the right side of a leaf. The leaf itself still has the same rows.
    pub fn divide(&mut self, leaf: &Runs, sides: &Sides<'_>) -> io::Result<[Runs; 2]> {
        debug_assert_eq!(leaf.0.len(), self.slices.len());
        let threads = (leaf.rows() / ROWS_FOR_A_THREAD).clamp(1, self.slices.len());
        let slices_each = self.slices.len().div_ceil(threads);
        let mut middles = vec![0; self.slices.len()];
        thread::scope(|scope| -> io::Result<()> {
            let mut work_of_threads = self
                .slices
                .chunks_mut(slices_each)
                .zip(leaf.0.chunks(slices_each))
                .zip(middles.chunks_mut(slices_each));
            let own = work_of_threads.next();
            for ((slices, runs), middles) in work_of_threads {
                thread::Builder::new().spawn_scoped(scope, || divide_slices(slices, runs, sides, middles))?;
            }
            if let Some(((slices, runs), middles)) = own {
                divide_slices(slices, runs, sides, middles);
            }
            Ok(())
        })?;
        let left = leaf.0.iter().zip(&middles).map(|(run, &middle)| run.start..middle).collect();
        let right = leaf.0.iter().zip(&middles).map(|(run, &middle)| middle..run.end).collect();
        Ok([Runs(left), Runs(right)])
    }

    pub fn rows_of<'a>(&'a self, leaf: &'a Runs) -> impl Iterator<Item = usize> + 'a {
        self.slices.iter().zip(&leaf.0).flat_map(|(slice, run)| &slice.order[run.clone()]).map(|&row| row as usize)
    }
}

/// Gives each of `middles` the place in its slice where the right side starts.
fn divide_slices(slices: &mut [Slice], runs: &[Range<usize>], sides: &Sides<'_>, middles: &mut [usize]) {
    for ((slice, run), middle) in slices.iter_mut().zip(runs).zip(middles) {
        *middle = run.start + sides.partition(&mut slice.order[run.clone()], &mut slice.spare);
    }
}
