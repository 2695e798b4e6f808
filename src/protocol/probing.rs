//! A wait's deadline, with the two [probes](super::census) that show which rank holds the wait up.
//!
//! One probe goes out half-way to the deadline, and the other at the deadline. Comparing their answers shows which ranks
//! have moved data meanwhile, and which have been silent all along.

use std::time::{Duration, Instant};

use super::deadline::Deadline;
use super::family::{CommunicatorId, Family};
use super::timers::Timers;

pub(super) struct Probing {
    deadline: Deadline,
    state: ProbingState,
    /// When the next probe is due, if this process goes on running.
    probe_due: Instant,
}

#[derive(Clone, Copy)]
enum ProbingState {
    /// Less than half of the timeout has passed.
    Early,
    /// The first probe is out, and has the number `half_way`.
    PastHalfWay { half_way: u64 },
    /// The deadline has passed, and the second probe is out.
    Asking { probes: ProbeNumbers, answers_due: Deadline },
}

/// The numbers of a wait's two probes.
#[derive(Clone, Copy)]
pub(super) struct ProbeNumbers {
    pub half_way: u64,
    pub last: u64,
}

/// What polling a [`Probing`] gives.
pub(super) enum Probed {
    /// The caller must poll again within this time.
    Waiting(Duration),
    /// The deadline has passed, and every rank has answered or had the time to.
    Answered(ProbeNumbers),
}

impl Probing {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        let deadline = Deadline::after(now, timeout);
        Self { deadline, state: ProbingState::Early, probe_due: due_after(now, timeout / 2) }
    }

    pub fn waited(&mut self, now: Instant) -> Duration {
        self.deadline.waited(now)
    }

    /// Gives the wait its whole timeout again.
    pub fn restart(&mut self, now: Instant) {
        *self = Self::new(now, self.deadline.limit());
    }

    /// Sends the probes that are due for a wait in the communicator `id`.
    pub fn poll(&mut self, now: Instant, family: &mut Family, id: CommunicatorId) -> Probed {
        let timeout = self.deadline.limit();
        let waited = self.deadline.waited(now);
        loop {
            match &mut self.state {
                ProbingState::Early => {
                    if waited < timeout / 2 {
                        return self.wait_for_probe(now, timeout / 2 - waited);
                    }
                    let half_way = family.probe(now, id, 0, self.probe_due);
                    self.state = ProbingState::PastHalfWay { half_way };
                }
                &mut ProbingState::PastHalfWay { half_way } => {
                    if waited < timeout {
                        return self.wait_for_probe(now, timeout - waited);
                    }
                    let last = family.probe(now, id, half_way, self.probe_due);
                    debug_assert!(last >= half_way);
                    let answers_due = Deadline::after(now, family.replica(id).timers.answer);
                    self.state = ProbingState::Asking { probes: ProbeNumbers { half_way, last }, answers_due };
                }
                ProbingState::Asking { probes, answers_due } => {
                    if answers_due.has_passed(now) || have_all_answered(family, id, probes.last) {
                        return Probed::Answered(*probes);
                    }
                    return Probed::Waiting(Timers::ANSWER_POLL);
                }
            }
        }
    }

    fn wait_for_probe(&mut self, now: Instant, left: Duration) -> Probed {
        self.probe_due = due_after(now, left);
        Probed::Waiting(left)
    }
}

/// The time `left` after `now`. A wait is polled again long before an hour is over, so no later time is needed.
fn due_after(now: Instant, left: Duration) -> Instant {
    now + left.min(Duration::from_secs(3600))
}

/// Whether `probe` has been answered by the members of `id`, and by the ranks outside it that any rank waits for.
fn have_all_answered(family: &Family, id: CommunicatorId, probe: u64) -> bool {
    let replica = family.replica(id);
    let census = family.census();
    for rank in replica.present().iter() {
        // A member's answer has two parts, which travel separately.
        let has_status = replica.status(rank).probe >= probe;
        let has_whereabouts = census.whereabouts(replica.lineage.original_of(rank)).has_answered(probe);
        if !has_status || !has_whereabouts {
            return false;
        }
    }
    let members = replica.lineage.member_set();
    let waits = census.answers_to(probe).filter_map(|whereabouts| whereabouts.wait);
    let mut outsiders = waits.map(|wait| wait.awaited).filter(|&original| !members.contains(original));
    outsiders.all(|original| census.whereabouts(original).has_answered(probe))
}
