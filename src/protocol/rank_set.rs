//! A set of ranks, small enough to send whole.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use serde::{Deserialize, Serialize};

use crate::MAX_RANKS;
use crate::operation::World;

const WORD_BITS: usize = u64::BITS as usize;

/// A bitmap that holds the numbers up to and including [`MAX_RANKS`]. That is one more than a world has ranks, because
/// `replace` uses the number after the last rank to stand for the replacements.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankSet([u64; MAX_RANKS / WORD_BITS + 1]);

impl RankSet {
    /// All the ranks of a world of `ranks`.
    pub fn below(ranks: usize) -> Self {
        Self(std::array::from_fn(|index| {
            let ranks_in_word = ranks.saturating_sub(WORD_BITS * index).min(WORD_BITS);
            u64::MAX.unbounded_shr(u64::BITS - ranks_in_word as u32)
        }))
    }

    /// All the ranks of `world` but its own.
    pub fn peers_in(world: World) -> Self {
        Self::below(world.ranks) - Self::of(world.rank)
    }

    /// The set that holds only `rank`.
    pub fn of(rank: usize) -> Self {
        Self::from_iter([rank])
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / WORD_BITS).is_some_and(|word| word & bit_of(rank) != 0)
    }

    /// Whether every rank of `other` is in this set.
    pub fn includes(&self, other: &Self) -> bool {
        *self | *other == *self
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Adds `rank`, unless the number is too large for any world.
    pub fn insert(&mut self, rank: usize) {
        if rank <= MAX_RANKS {
            self.0[rank / WORD_BITS] |= bit_of(rank);
        }
    }

    pub fn remove(&mut self, rank: usize) {
        *self = *self - Self::of(rank);
    }

    /// The ranks in rising order. The iterator has a copy of the set, so the set may change meanwhile.
    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        let words = self.0.into_iter().enumerate();
        words.flat_map(|(index, word)| set_bits(word).map(move |bit| WORD_BITS * index + bit))
    }

    /// The lowest rank.
    pub fn first(&self) -> Option<usize> {
        self.iter().next()
    }
}

/// The bit that stands for `rank` within its word.
fn bit_of(rank: usize) -> u64 {
    1 << (rank % WORD_BITS)
}

/// The positions of the bits that are set in `word`, lowest first.
fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if word == 0 {
            return None;
        }
        let lowest = word.trailing_zeros() as usize;
        // This clears the lowest bit that is set.
        word &= word - 1;
        Some(lowest)
    })
}

/// A number that is too large for any world is left out.
impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut set = Self::default();
        for rank in ranks {
            set.insert(rank);
        }
        set
    }
}

impl BitOrAssign for RankSet {
    fn bitor_assign(&mut self, other: Self) {
        for (word, other) in self.0.iter_mut().zip(other.0) {
            *word |= other;
        }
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
        for (word, other) in self.0.iter_mut().zip(other.0) {
            *word &= other;
        }
        self
    }
}

impl Sub for RankSet {
    type Output = Self;

    fn sub(mut self, other: Self) -> Self {
        for (word, other) in self.0.iter_mut().zip(other.0) {
            *word &= !other;
        }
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
