//! Finds the keys at given cumulative weights over all ranks, without moving a row.
//!
//! Each round settles the next four bits of every key: the ranks add up their weight below each of the 15 boundaries
//! between the digits. So the number of rounds depends only on the width of the values.

use super::sorted_table::SortedTable;
use crate::{Communicator, Op, Result};

const DIGIT_BITS: u32 = 4;
const BOUNDARIES: usize = (1 << DIGIT_BITS) - 1;

/// Asks for the least key of a set at which the cumulative weight reaches `weight`, which is from 1 to the total.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WeightTarget {
    pub set: usize,
    pub weight: u128,
}

/// The search for one target's key.
struct KeySearch {
    target: WeightTarget,
    /// The target's place in the caller's list.
    place: usize,
    /// The digits so far, followed by zeros.
    prefix: u64,
}

impl KeySearch {
    fn shares_boundaries_with(&self, other: &Self) -> bool {
        self.target.set == other.target.set && self.prefix == other.prefix
    }
}

impl SortedTable {
    /// Returns each target's key, of which only the leading [`value_bits`](Self::value_bits) are worked out.
    pub fn select(&self, comm: &Communicator, targets: &[WeightTarget]) -> Result<Vec<u64>> {
        if targets.is_empty() {
            return Ok(Vec::new());
        }
        let mut searches =
            Vec::from_iter(targets.iter().enumerate().map(|(place, &target)| KeySearch { target, place, prefix: 0 }));
        // In this order, searches with the same prefix stay next to each other.
        searches.sort_unstable_by_key(|search| search.target);
        for round in 1..=self.value_bits.div_ceil(DIGIT_BITS) {
            self.settle_digit(comm, &mut searches, u64::BITS - round * DIGIT_BITS)?;
        }
        searches.sort_unstable_by_key(|search| search.place);
        Ok(searches.into_iter().map(|search| search.prefix).collect())
    }

    /// Adds to the prefix of every search the digit that is `shift` bits from the end of its key.
    fn settle_digit(&self, comm: &Communicator, searches: &mut [KeySearch], shift: u32) -> Result<()> {
        let mut weights = Vec::new();
        for alike in searches.chunk_by(KeySearch::shares_boundaries_with) {
            weights.extend(self.weights_below_boundaries(&alike[0], shift));
        }
        self.add_up(comm, &mut weights)?;
        let runs = searches.chunk_by_mut(KeySearch::shares_boundaries_with);
        for (alike, weights) in runs.zip(weights.chunks(BOUNDARIES)) {
            debug_assert_eq!(weights.len(), BOUNDARIES);
            for search in alike {
                // The digit is the number of boundaries that have less than the target's weight below them.
                let digit = weights.partition_point(|&weight| weight < search.target.weight);
                search.prefix |= (digit as u64) << shift;
            }
        }
        Ok(())
    }

    /// This rank's weight below each digit from 1 up, where the digit is `shift` bits from the end of a key.
    fn weights_below_boundaries(&self, search: &KeySearch, shift: u32) -> [u128; BOUNDARIES] {
        let set = &self.sets[search.target.set];
        let unsettled_bits = u64::MAX >> (u64::BITS - DIGIT_BITS - shift);
        let candidates = set.between(search.prefix, search.prefix | unsettled_bits);
        std::array::from_fn(|index| {
            let digit = index as u64 + 1;
            set.weight_below(search.prefix | (digit << shift), candidates.clone())
        })
    }

    /// Replaces each of this rank's `weights` with its sum over the ranks.
    pub fn add_up(&self, comm: &Communicator, weights: &mut Vec<u128>) -> Result<()> {
        if self.is_weighted {
            return comm.all_reduce_in_place(weights, |totals: &mut [u128], next: &[u128]| {
                for (total, next) in totals.iter_mut().zip(next) {
                    *total += next;
                }
            });
        }
        // Counts of rows need only half the bytes.
        let mut counts = Vec::from_iter(weights.iter().map(|&count| count as u64));
        comm.all_reduce_in_place(&mut counts, Op::Sum)?;
        *weights = counts.into_iter().map(u128::from).collect();
        Ok(())
    }
}
