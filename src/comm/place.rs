//! Where a rank stands in its job: on its host, and in the first join.

use std::sync::Arc;

use super::Communicator;

/// What a communicator knows of its job from the one that it was made from.
#[derive(Clone)]
pub(super) struct Heritage {
    /// The parent's share of the cores, in a communicator that has only some of the running ranks.
    pub most_cores: usize,
    /// Where the engine's first join is not the job's, the numbers that its ranks had in the job's.
    pub original_ranks: Option<Arc<[usize]>>,
    pub is_replacement: bool,
}

impl Heritage {
    pub const NONE: Self = Self { most_cores: usize::MAX, original_ranks: None, is_replacement: false };
}

impl Communicator {
    /// How many of this communicator's ranks are on this host, this one included. Containers under one kernel are one
    /// host.
    pub fn local_ranks(&self) -> usize {
        self.dispatcher.engine().host.ranks
    }

    /// This rank's fair share of its host's cores, for sizing a thread pool. It is at least 1.
    ///
    /// Each core that this rank could run on when it joined is divided among the ranks that could too, and a container's
    /// CPU quota among the ranks under it. A [`split`](Self::split) or a [`subgroup`](Self::subgroup) has no more than
    /// its parent, whose other ranks still run.
    pub fn core_share(&self) -> usize {
        self.dispatcher.engine().host.cores.min(self.dispatcher.heritage.most_cores)
    }

    /// Each member's number in the first join, in the order of their present ranks.
    ///
    /// After a [`shrink`](Self::shrink), the missing numbers are those of the ranks whose rows must be loaded again.
    pub fn original_ranks(&self) -> Vec<usize> {
        let engine = self.dispatcher.engine();
        let in_engine = (0..self.ranks()).map(|rank| engine.original_rank(rank));
        match &self.dispatcher.heritage.original_ranks {
            Some(in_job) => in_engine.map(|rank| in_job[rank]).collect(),
            None => in_engine.collect(),
        }
    }

    /// For a communicator that takes this one's place.
    pub(super) fn heritage_of_successor(&self) -> Heritage {
        Heritage { is_replacement: false, ..self.dispatcher.heritage.clone() }
    }

    /// For a communicator of some of these ranks.
    pub(super) fn heritage_of_part(&self) -> Heritage {
        Heritage { most_cores: self.core_share(), ..self.heritage_of_successor() }
    }
}
