//! The one order in which ranks' operands are combined.

use std::ops::Range;

/// A balanced tree over the ranks, in rank order, that depends on the world size alone.
///
/// Its leaves are a power of two. Where there are more ranks than that, the first leaves are pairs of
/// neighbours: five ranks give `((0 + 1) + 2) + (3 + 4)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pairing {
    leaves: usize,
    pairs: usize,
}

impl Pairing {
    #[inline]
    pub fn new(ranks: usize) -> Self {
        let leaves = 1 << ranks.max(1).ilog2();
        Self { leaves, pairs: ranks - leaves }
    }

    /// The one or two ranks at `leaf`.
    #[inline]
    fn ranks_at(self, leaf: usize) -> Range<usize> {
        let first = |leaf: usize| leaf + leaf.min(self.pairs);
        first(leaf)..first(leaf + 1)
    }

    /// How many combinations `rank`'s operand goes through.
    #[inline]
    pub fn depth(self, rank: usize) -> u32 {
        self.leaves.ilog2() + u32::from(rank < 2 * self.pairs)
    }

    /// Every combination as `(left, right)`, level by level from the lowest. Each leaves its result with
    /// `left`, so the last leaves the whole with rank 0. Those of one level share no rank.
    pub fn levels(self) -> impl Iterator<Item = Vec<(usize, usize)>> {
        let level = move |level: u32| {
            let step = |leaf: usize| (self.ranks_at(leaf).start, self.ranks_at(leaf + (1 << level)).start);
            (0..self.leaves).step_by(2 << level).map(step).collect()
        };
        let pairs = (self.pairs > 0).then(|| (0..self.pairs).map(|pair| (2 * pair, 2 * pair + 1)).collect());
        pairs.into_iter().chain((0..self.leaves.ilog2()).map(level))
    }
}
