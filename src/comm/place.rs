//! Where a rank stands in its job: on its host, and in the first join.

use super::Communicator;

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
        self.dispatcher.engine().host.cores.min(self.dispatcher.most_cores)
    }

    /// Each member's number in the first join, in the order of their present ranks.
    ///
    /// After a [`shrink`](Self::shrink), the missing numbers are those of the ranks whose rows must be loaded again.
    pub fn original_ranks(&self) -> Vec<usize> {
        let control = &self.dispatcher.engine().control;
        (0..self.ranks()).map(|rank| control.original_rank(rank)).collect()
    }
}
