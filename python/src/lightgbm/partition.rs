//! Which of a rank's rows each leaf has.
//!
//! The rows are cut into stripes, one for each thread. A leaf has one run of each stripe's order, so threads share
//! nothing while they divide a leaf.

use std::ops::Range;
use std::{io, thread};

use super::binned::Sides;

/// Starting a thread takes about as long as placing this many rows.
const ROWS_FOR_A_THREAD: usize = 1 << 15;

#[derive(Default)]
pub struct Partition {
    stripes: Vec<Stripe>,
}

#[derive(Default)]
struct Stripe {
    order: Vec<u32>,
    spare: Vec<u32>,
}

/// A leaf's run in each stripe.
pub struct Runs(Vec<Range<usize>>);

impl Runs {
    pub fn rows(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }
}

impl Partition {
    /// Puts the rows in one leaf, and returns it. `sample` is not 0 for the rows that the tree is grown on.
    pub fn reset(&mut self, rows: usize, sample: Option<&[u8]>, threads: usize) -> Runs {
        let count = threads.min(rows / ROWS_FOR_A_THREAD).max(1);
        self.stripes.resize_with(count, Stripe::default);
        for (index, stripe) in self.stripes.iter_mut().enumerate() {
            let start = (rows * index / count) as u32;
            let end = (rows * (index + 1) / count) as u32;
            stripe.order.clear();
            match sample {
                Some(sample) => stripe.order.extend((start..end).filter(|&row| sample[row as usize] != 0)),
                None => stripe.order.extend(start..end),
            }
            stripe.spare.resize(stripe.order.len(), 0);
        }
        Runs(self.stripes.iter().map(|stripe| 0..stripe.order.len()).collect())
    }

    /// The left and the right side of a leaf. The leaf itself still has the same rows.
    pub fn divide(&mut self, leaf: &Runs, sides: &Sides<'_>) -> io::Result<[Runs; 2]> {
        let threads = (leaf.rows() / ROWS_FOR_A_THREAD).clamp(1, self.stripes.len());
        let stripes_each = self.stripes.len().div_ceil(threads);
        let mut middles = vec![0; self.stripes.len()];
        thread::scope(|scope| -> io::Result<()> {
            let mut shares = self
                .stripes
                .chunks_mut(stripes_each)
                .zip(leaf.0.chunks(stripes_each))
                .zip(middles.chunks_mut(stripes_each));
            let own = shares.next();
            for ((stripes, runs), middles) in shares {
                thread::Builder::new().spawn_scoped(scope, || divide_stripes(stripes, runs, sides, middles))?;
            }
            if let Some(((stripes, runs), middles)) = own {
                divide_stripes(stripes, runs, sides, middles);
            }
            Ok(())
        })?;
        let left = leaf.0.iter().zip(&middles).map(|(run, &middle)| run.start..middle).collect();
        let right = leaf.0.iter().zip(&middles).map(|(run, &middle)| middle..run.end).collect();
        Ok([Runs(left), Runs(right)])
    }

    pub fn rows_of<'a>(&'a self, leaf: &'a Runs) -> impl Iterator<Item = usize> + 'a {
        self.stripes.iter().zip(&leaf.0).flat_map(|(stripe, run)| &stripe.order[run.clone()]).map(|&row| row as usize)
    }
}

/// Gives each of `middles` the place in its stripe where the right side starts.
fn divide_stripes(stripes: &mut [Stripe], runs: &[Range<usize>], sides: &Sides<'_>, middles: &mut [usize]) {
    for ((stripe, run), middle) in stripes.iter_mut().zip(runs).zip(middles) {
        *middle = run.start + sides.partition(&mut stripe.order[run.clone()], &mut stripe.spare);
    }
}
