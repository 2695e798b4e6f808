//! Relates the ranks of a communicator to the ranks of the join that it comes from.

use std::sync::Arc;

use super::rank_set::RankSet;

/// Where a communicator comes from. A rank's *original* number is the number that it had in the join, and is the same
/// in all the communicators that are made from that join.
#[derive(Clone)]
pub struct Lineage {
    /// The original number of each rank.
    members: Arc<[usize]>,
    /// The original number of each rank of the parent. The communicator that was joined has no parent, and this is empty.
    parent: Arc<[usize]>,
}

impl Lineage {
    /// The lineage of the communicator that a join of `ranks` makes.
    pub fn of_join(ranks: usize) -> Self {
        Self { members: (0..ranks).collect(), parent: Arc::default() }
    }

    /// The lineage of a communicator that is made of these `members` of this communicator, in their order.
    pub fn child(&self, members: &[usize]) -> Self {
        Self { members: members.iter().map(|&member| self.members[member]).collect(), parent: self.members.clone() }
    }

    /// The original number of each rank.
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// The original numbers of the ranks, as a set.
    pub(super) fn member_set(&self) -> RankSet {
        self.members.iter().copied().collect()
    }

    /// The original number of `rank`, which must be a rank of this communicator.
    pub fn original_of(&self, rank: usize) -> usize {
        self.members[rank]
    }

    /// The present number of the rank that joined as `original`, if it is a member.
    pub(super) fn rank_of(&self, original: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == original)
    }

    /// How an error speaks of the rank that joined as `original`, which is no member.
    pub(super) fn name_outsider(&self, original: usize) -> String {
        debug_assert!(self.rank_of(original).is_none());
        match self.parent.iter().position(|&member| member == original) {
            Some(rank) => format!("rank {rank} of the parent communicator"),
            None => format!("rank {original} of the original communicator"),
        }
    }
}
