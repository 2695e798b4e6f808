//! For whom a join waits while it lasts, and for whom the rendezvous stays open once the join has ended.

use std::time::{Duration, Instant};

use super::{JoinFailure, Registry};
use crate::protocol::timers::Timers;
use crate::{Error, ErrorKind};

/// While the join lasts.
impl<I> Registry<I> {
    /// The ranks that have yet to come, or if all have come, the other ranks that have yet to connect to their peers.
    pub(super) fn awaited_by(&self, waiter: usize) -> Vec<usize> {
        let absent = self.absent();
        if !absent.is_empty() {
            return absent;
        }
        (0..self.roster.len()).filter(|rank| *rank != waiter && !self.finished.contains_key(rank)).collect()
    }

    /// The error for a `waiter` that has timed out, or `None` if its answer is already on its way.
    pub(super) fn name_straggler(&self, waiter: usize, timeout: Duration) -> Option<Error> {
        let has_finished = self.finished.contains_key(&waiter);
        let late = if has_finished { self.awaited_by(waiter) } else { self.absent() };
        let (&first, rest) = late.split_first()?;
        let predicate = if has_finished {
            "did not finish joining: it is stopped".to_owned()
        } else {
            match rest {
                [] => "did not join".to_owned(),
                [second] => format!("did not join, nor did rank {second}"),
                _ => format!("did not join, nor did {} later ranks", rest.len()),
            }
        };
        Some(Error::of_rank(ErrorKind::Timeout, first, format_args!("{predicate} (timed out after {timeout:?})")))
    }

    /// The ranks that have yet to come.
    fn absent(&self) -> Vec<usize> {
        (0..self.roster.len()).filter(|&rank| self.roster[rank].is_none()).collect()
    }
}

/// Once the join has ended.
impl<I> Registry<I> {
    /// Whether the rank that runs the rendezvous has yet to call it. If the rendezvous closed, that rank would go on
    /// calling until its deadline.
    pub(super) fn awaits_host(&self) -> bool {
        let has_host = !self.terms.is_for_id && self.terms.process.is_some();
        has_host && self.hosted_by.is_none() && !self.has_host_given_up
    }

    /// Whether a dismissed rank is still expected to call for the outcome. The first such question starts the clock.
    pub(super) fn awaits_polling_ranks(&mut self, now: Instant) -> bool {
        if self.polling_ranks.is_empty() {
            return false;
        }
        let last_told = *self.last_told.get_or_insert(now);
        now < last_told + Timers::CALL_LINGER
    }

    /// For how long after `failure` a rank that comes is still told of it.
    pub(super) fn linger(&self, failure: &JoinFailure) -> Duration {
        if self.has_duplicate {
            return if self.have_all_come(2) { Duration::ZERO } else { Timers::DUPLICATE_LINGER };
        }
        let is_mismatch = failure.error.kind() == ErrorKind::Mismatch;
        if !self.terms.is_for_id {
            // A rank runs the rendezvous and waits for it, so it stays only where others are likely to be just behind.
            return if is_mismatch { Timers::MISMATCH_LINGER } else { Duration::ZERO };
        }
        let may_more_come = is_mismatch || (!failure.had_roster && !self.have_all_come(1));
        if may_more_come { Timers::ID_LINGER } else { Duration::ZERO }
    }

    /// Whether the size of the world is known, and as many ranks have come as this many `jobs` of that size have.
    fn have_all_come(&self, jobs: usize) -> bool {
        !self.roster.is_empty() && self.arrivals >= jobs * self.roster.len()
    }
}
