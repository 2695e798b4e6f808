//! Two uses of the probes that fail no call, and only tell their caller what they found.

use std::time::{Duration, Instant};

use super::{ChainEnd, Evidence};
use crate::Error;
use crate::protocol::family::{CommunicatorId, Family};
use crate::protocol::probing::{Probed, Probing};
use crate::protocol::progress::UNNUMBERED;
use crate::protocol::timers::Timers;

/// Finds the rank that holds up this rank's present call, for a thread that has already waited long for that call.
pub struct LateRankSearch {
    /// Its deadline has passed from the start, so it probes at once.
    probing: Probing,
    /// The peer that the call waits for, if the thread knows of one.
    awaited: Option<usize>,
    /// How long the thread has waited, for the error's message.
    timeout: Duration,
}

/// What polling a [`LateRankSearch`] gives.
pub enum LateRank {
    /// The answers have yet to come.
    Pending,
    /// No call is waiting for any rank.
    Nobody,
    /// This error names the rank.
    Named(Error),
}

impl LateRankSearch {
    pub fn new(now: Instant, awaited: Option<usize>, timeout: Duration) -> Self {
        Self { probing: Probing::new(now, Duration::ZERO), awaited, timeout }
    }

    pub fn poll(&mut self, now: Instant, family: &mut Family, id: CommunicatorId) -> LateRank {
        let Probed::Answered(probes) = self.probing.poll(now, family, id) else { return LateRank::Pending };
        let replica = family.replica(id);
        let entered = replica.progress.entered();
        let is_collective = self.awaited.is_none() && entered > replica.progress.completed();
        let number = if is_collective { entered } else { UNNUMBERED };
        let awaited = self.awaited.or_else(|| {
            let wait = family.main_wait(|wait| wait.communicator == id)?;
            replica.lineage.rank_of(wait.awaited)
        });
        let evidence = Evidence { family, id, probes, number, awaited, timeout: self.timeout };
        match evidence.likeliest_end() {
            Some(end) => LateRank::Named(evidence.describe(end)),
            None => LateRank::Nobody,
        }
    }
}

/// Looks, ever more rarely, for whether a send or a receive waits on ranks that in turn wait on this rank.
pub struct CycleSearch {
    probing: Probing,
    /// The time between two looks, which doubles after each.
    period: Duration,
}

impl CycleSearch {
    pub fn new(now: Instant) -> Self {
        let period = Timers::CYCLE_SEARCH.start;
        Self { probing: Probing::new(now, period), period }
    }

    /// Returns whether a look has just ended, and found that the wait for the peer `awaited` leads into a cycle.
    pub fn poll(&mut self, now: Instant, family: &mut Family, id: CommunicatorId, awaited: usize) -> bool {
        let Probed::Answered(probes) = self.probing.poll(now, family, id) else { return false };
        let evidence =
            Evidence { family, id, probes, number: UNNUMBERED, awaited: Some(awaited), timeout: self.period };
        self.period = (2 * self.period).min(Timers::CYCLE_SEARCH.end);
        self.probing = Probing::new(now, self.period);
        matches!(evidence.likeliest_end(), Some(ChainEnd::Cycle(_)))
    }
}
