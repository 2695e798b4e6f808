//! A set of ranks, small enough to send whole.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use serde::{Deserialize, Serialize};

use crate::MAX_RANKS;

/// Holds the numbers up to and including [`MAX_RANKS`].
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankSet([u64; MAX_RANKS / 64 + 1]);

impl RankSet {
    /// The ranks of a world of `ranks`.
    pub fn below(ranks: usize) -> Self {
        Self(std::array::from_fn(|word| u64::MAX.unbounded_shr(64 - ranks.saturating_sub(64 * word).min(64) as u32)))
    }

    pub fn of(rank: usize) -> Self {
        Self::from_iter([rank])
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }

    pub fn includes(&self, other: &Self) -> bool {
        *self | *other == *self
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn insert(&mut self, rank: usize) {
        *self |= Self::of(rank);
    }

    pub fn remove(&mut self, rank: usize) {
        *self = *self - Self::of(rank);
    }

    /// In rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        self.0.into_iter().enumerate().flat_map(|(index, word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| 64 * index + rest.trailing_zeros() as usize)
        })
    }

    pub fn first(&self) -> Option<usize> {
        self.iter().next()
    }
}

/// A number that is too large for any world is left out.
impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut set = Self::default();
        ranks.into_iter().filter(|&rank| rank <= MAX_RANKS).for_each(|rank| set.0[rank / 64] |= 1 << (rank % 64));
        set
    }
}

impl BitOrAssign for RankSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(word, other)| *word |= other);
    }
}

impl BitOr for RankSet {
    type Output = Self;

    fn bitor(mut self, other: Self) -> Self {
        self |= other;
        self
    }
}

impl BitAnd for RankSet {
    type Output = Self;

    fn bitand(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(word, other)| *word &= other);
        self
    }
}

impl Sub for RankSet {
    type Output = Self;

    fn sub(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(word, other)| *word &= !other);
        self
    }
}

impl fmt::Debug for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_world_holds_just_its_ranks_at_every_word_boundary() {
        for ranks in [0, 1, 63, 64, 65, 128, MAX_RANKS] {
            assert!(RankSet::below(ranks).iter().eq(0..ranks));
            assert_eq!((RankSet::of(ranks) - RankSet::below(ranks)).first(), Some(ranks));
        }
    }
}
