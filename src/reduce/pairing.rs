//! The one order in which ranks' operands are combined.

/// A balanced tree over the ranks, in rank order, that depends on the world size alone.
///
/// Its leaves are a power of two. Where there are more ranks than that, the first leaves are pairs of
/// neighbours: five ranks give `((0 + 1) + 2) + (3 + 4)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pairing {
    leaves: usize,
    /// How many of the leaves, from the first, are two ranks.
    pairs: usize,
}

impl Pairing {
    #[inline]
    pub fn new(ranks: usize) -> Self {
        let leaves = 1 << ranks.max(1).ilog2();
        Self { leaves, pairs: ranks - leaves }
    }

    /// The lower of the one or two ranks at `leaf`.
    #[inline]
    fn first_rank_at(self, leaf: usize) -> usize {
        leaf + leaf.min(self.pairs)
    }

    /// How many combinations `rank`'s operand goes through.
    #[inline]
    pub fn depth(self, rank: usize) -> u32 {
        self.leaves.ilog2() + u32::from(rank < 2 * self.pairs)
    }

    /// Every combination as `(left, right)`, level by level from the lowest. Each leaves its result with
    /// `left`, so the last leaves the whole with rank 0. Those of one level share no rank.
    pub fn levels(self) -> impl Iterator<Item = Vec<(usize, usize)>> {
        let within_leaves = if self.pairs > 0 { Some(self.level_within_leaves()) } else { None };
        within_leaves.into_iter().chain((0..self.leaves.ilog2()).map(move |height| self.level_above_leaves(height)))
    }

    /// The combinations of the two ranks at each leaf that has two.
    fn level_within_leaves(self) -> Vec<(usize, usize)> {
        (0..self.pairs).map(|pair| (2 * pair, 2 * pair + 1)).collect()
    }

    /// The combinations of neighbouring subtrees of `2^height` leaves each.
    fn level_above_leaves(self, height: u32) -> Vec<(usize, usize)> {
        let width = 1 << height;
        let left_leaves = (0..self.leaves).step_by(2 * width);
        left_leaves.map(|leaf| (self.first_rank_at(leaf), self.first_rank_at(leaf + width))).collect()
    }
}
