//! Where a rank stands in its job: on its host, and in the first join.

use std::sync::Arc;

use super::Communicator;

/// What a communicator learns of its job from its parent: the communicator that it was made from, or handed off by.
#[derive(Clone)]
pub(super) struct ParentInfo {
    /// A limit on this rank's share of the cores. A communicator that has only some of the running ranks cannot see the
    /// others, so it keeps to its parent's share.
    pub most_cores: usize,
    /// Each rank's number in the job's first join, indexed by its number in the engine's first join. The two joins
    /// differ only after a hand-off, and otherwise this is `None`.
    pub original_ranks: Option<Arc<[usize]>>,
    /// Whether the communicator that was handed off had joined in place of a lost rank.
    pub is_replacement: bool,
}

impl ParentInfo {
    /// The values for a communicator that has no parent.
    pub const NONE: Self = Self { most_cores: usize::MAX, original_ranks: None, is_replacement: false };
}

impl Communicator {
    /// How many of this communicator's ranks are on this host, this one included. Containers under one kernel are one
    /// host.
    pub fn local_ranks(&self) -> usize {
        self.dispatcher.engine().host().ranks
    }

    /// This rank's fair share of its host's cores, for sizing a thread pool. It is at least 1.
    ///
    /// Each core that this rank could run on when it joined is divided among the ranks that could too, and a
    /// container's CPU quota among the ranks under it. A [`split`](Self::split) or a [`subgroup`](Self::subgroup) has
    /// no more than its parent, whose other ranks still run.
    pub fn core_share(&self) -> usize {
        self.dispatcher.engine().host().cores.min(self.dispatcher.parent_info.most_cores)
    }

    /// Each member's number in the first join, in the order of their present ranks.
    ///
    /// After a [`shrink`](Self::shrink), the missing numbers are those of the ranks whose rows must be loaded again.
    pub fn original_ranks(&self) -> Vec<usize> {
        let engine = self.dispatcher.engine();
        let in_engine = (0..self.ranks()).map(|rank| engine.original_rank(rank));
        match &self.dispatcher.parent_info.original_ranks {
            Some(in_job) => in_engine.map(|rank| in_job[rank]).collect(),
            None => in_engine.collect(),
        }
    }

    /// What this communicator passes on to one that takes its place after a failure.
    pub(super) fn info_for_successor(&self) -> ParentInfo {
        ParentInfo { is_replacement: false, ..self.dispatcher.parent_info.clone() }
    }

    /// What this communicator passes on to one that has only some of its ranks.
    pub(super) fn info_for_subset(&self) -> ParentInfo {
        ParentInfo { most_cores: self.core_share(), ..self.info_for_successor() }
    }
}
