//! Words the error for each way in which a chain of waits can end.

use std::fmt::Display;

use super::{ChainEnd, Evidence};
use crate::protocol::peer::{Ending, MTU_ADVICE};
use crate::{Error, ErrorKind};

impl Evidence<'_> {
    pub(super) fn describe(&self, end: ChainEnd) -> Error {
        match end {
            ChainEnd::LargePacketsLost { low, high } => {
                let low = self.name_of(low);
                let predicate = format_args!("and {low} can exchange small packets but not large ones: {MTU_ADVICE}");
                self.timeout_error(high, predicate)
            }
            ChainEnd::DataLost { waiter, sender } => Ending::Silent.between_live_ranks(waiter, sender),
            ChainEnd::Silent(original) | ChainEnd::FellSilent(original) => {
                self.timeout_error(original, "does not answer: it is stopped or cannot be reached")
            }
            ChainEnd::Cycle(cycle) => self.describe_cycle(&cycle),
            ChainEnd::Idle(original) | ChainEnd::Moving(original) => self.describe_running_rank(original),
        }
    }

    /// The error for a rank that answers the probes, and has not done its part of the call.
    fn describe_running_rank(&self, original: usize) -> Error {
        let replica = self.replica();
        let number = self.number;
        match replica.lineage.rank_of(original) {
            Some(rank) if self.has_yet_to_enter(rank) => {
                self.timeout_error(original, format_args!("is running but has not called collective {number}"))
            }
            Some(rank) if replica.status(rank).entered == number => {
                self.timeout_error(original, format_args!("is stuck inside collective {number}"))
            }
            _ => self.timeout_error(original, "has not made the matching call"),
        }
    }

    fn describe_cycle(&self, cycle: &[usize]) -> Error {
        debug_assert!(!cycle.is_empty());
        let lineage = &self.replica().lineage;
        let mut ranks: Vec<_> = cycle.iter().filter_map(|&original| lineage.rank_of(original)).collect();
        // The steps of one collective cannot deadlock, so data that was sent has not arrived.
        if self.is_collective()
            && cycle.iter().all(|&original| self.waits_in_this_call(original))
            && let [first, second, ..] = ranks[..]
        {
            return Ending::Silent.between_live_ranks(first, second);
        }
        ranks.sort_unstable();
        // Every rank must name the same culprit: the lowest member that has not entered the call, or else the lowest.
        let outside = ranks.iter().find(|&&rank| self.has_yet_to_enter(rank));
        let culprit = match outside.or(ranks.first()) {
            Some(&rank) => lineage.original_of(rank),
            None => cycle[0],
        };
        let others = if ranks.len() < cycle.len() { ", and ranks of a related communicator," } else { "" };
        self.timeout_error(culprit, format_args!("is in a deadlock: ranks {ranks:?}{others} wait for each other"))
    }

    fn waits_in_this_call(&self, original: usize) -> bool {
        self.whereabouts(original).wait.is_some_and(|wait| wait.communicator == self.id && wait.number == self.number)
    }

    /// How an error speaks of the rank that joined as `original`.
    fn name_of(&self, original: usize) -> String {
        let lineage = &self.replica().lineage;
        match lineage.rank_of(original) {
            Some(rank) => format!("rank {rank}"),
            None => lineage.name_outsider(original),
        }
    }

    /// A timeout whose message is a sentence about the rank that joined as `original`.
    pub(super) fn timeout_error(&self, original: usize, predicate: impl Display) -> Error {
        let message = format!("{} {predicate} (timed out after {:?})", self.name_of(original), self.timeout);
        let error = Error::new(ErrorKind::Timeout, message);
        match self.replica().lineage.rank_of(original) {
            Some(rank) => error.blaming(rank),
            // A rank of a related communicator has no number here.
            None => error,
        }
    }
}
