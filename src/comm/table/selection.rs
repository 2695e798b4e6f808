//! Finds the keys at given cumulative weights over all ranks, without moving a row.
//!
//! Each round settles the next four bits of every key: the ranks add up their weight below each of the 15 boundaries
//! between the digits. So the number of rounds depends only on the width of the values.

use super::census::Table;
use crate::{Communicator, Op, Result};

const DIGIT_BITS: u32 = 4;
const BOUNDARIES: usize = (1 << DIGIT_BITS) - 1;

/// Asks for the least key of a set at which the cumulative weight reaches `weight`, which is from 1 to the total.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub set: usize,
    pub weight: u128,
}

struct Search {
    target: Target,
    /// The target's place in the caller's list.
    place: usize,
    /// The digits so far, followed by zeros.
    prefix: u64,
}

impl Search {
    fn shares_boundaries_with(&self, other: &Self) -> bool {
        self.target.set == other.target.set && self.prefix == other.prefix
    }
}

impl Table {
    /// Each target's key, of which only the leading [`value_bits`](Self::value_bits) are worked out.
    pub fn select(&self, comm: &Communicator, targets: &[Target]) -> Result<Vec<u64>> {
        if targets.is_empty() {
            return Ok(Vec::new());
        }
        let mut searches =
            Vec::from_iter(targets.iter().enumerate().map(|(place, &target)| Search { target, place, prefix: 0 }));
        // In this order, searches with the same prefix stay next to each other.
        searches.sort_unstable_by_key(|search| search.target);
        for round in 1..=self.value_bits.div_ceil(DIGIT_BITS) {
            let shift = u64::BITS - round * DIGIT_BITS;
            let mut weights = Vec::new();
            for alike in searches.chunk_by(Search::shares_boundaries_with) {
                weights.extend(self.weights_below_boundaries(&alike[0], shift));
            }
            self.add_up(comm, &mut weights)?;
            for (alike, weights) in
                searches.chunk_by_mut(Search::shares_boundaries_with).zip(weights.chunks(BOUNDARIES))
            {
                for search in alike {
                    let digit = weights.partition_point(|&weight| weight < search.target.weight);
                    search.prefix |= (digit as u64) << shift;
                }
            }
        }
        searches.sort_unstable_by_key(|search| search.place);
        Ok(searches.into_iter().map(|search| search.prefix).collect())
    }

    /// This rank's weight below each digit from 1 up, where the digit is `shift` bits from the end of a key.
    fn weights_below_boundaries(&self, search: &Search, shift: u32) -> [u128; BOUNDARIES] {
        let set = &self.sets[search.target.set];
        let candidates = set.between(search.prefix, search.prefix | u64::MAX >> (u64::BITS - DIGIT_BITS - shift));
        std::array::from_fn(|index| {
            let boundary = search.prefix | (index as u64 + 1) << shift;
            set.weight_before(candidates.start + set.keys[candidates.clone()].partition_point(|&key| key < boundary))
        })
    }

    /// Replaces each of this rank's `weights` with its sum over the ranks.
    pub fn add_up(&self, comm: &Communicator, weights: &mut Vec<u128>) -> Result<()> {
        if self.is_weighted {
            return comm.all_reduce_in_place(weights, |totals: &mut [u128], next: &[u128]| {
                totals.iter_mut().zip(next).for_each(|(total, next)| *total += next);
            });
        }
        // Counts of rows need only half the bytes.
        let mut counts = Vec::from_iter(weights.iter().map(|&count| count as u64));
        comm.all_reduce_in_place(&mut counts, Op::Sum)?;
        *weights = counts.into_iter().map(u128::from).collect();
        Ok(())
    }
}
