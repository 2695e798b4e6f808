//! Asks every rank of a join where it is. A rank that holds up one communicator may be waiting in another, so the
//! questions and the answers travel through all the communicators that come from the join.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::deadline::Deadline;
use super::family::{CommunicatorId, Family};
use super::rank_set::RankSet;
use super::timers::Timers;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CensusMessage {
    /// Asks every rank for its whereabouts.
    Probe { round: u64 },
    /// The answer of the rank that joined as `original`.
    Answer { original: usize, whereabouts: Whereabouts },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Whereabouts {
    pub round: u64,
    /// The rank has moved data since it answered this round.
    pub moved_after: u64,
    pub wait: Option<Wait>,
    /// Whether small packets pass between it and the peer that it waits for, while large ones do not.
    pub loses_large_packets: bool,
}

/// A call that has long been waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub communicator: CommunicatorId,
    /// The number of the call.
    pub number: u64,
    /// A peer that it waits for, by its number in the join.
    pub awaited: usize,
}

#[derive(Default)]
pub(super) struct Census {
    round: u64,
    /// When this rank first heard of that round.
    heard_at: Option<Instant>,
    /// By the ranks' numbers in the join.
    answers: BTreeMap<usize, Whereabouts>,
    is_probe_unsent: bool,
    unsent_answers: BTreeSet<usize>,
}

impl Census {
    pub fn round(&self) -> u64 {
        self.round
    }

    pub fn whereabouts(&self, original: usize) -> Whereabouts {
        self.answers.get(&original).copied().unwrap_or_default()
    }

    /// Whether the latest round began within `period`.
    pub fn is_fresh(&self, now: Instant, period: Duration) -> bool {
        self.heard_at.is_some_and(|heard_at| now < heard_at + period)
    }

    /// Records `message`, to be passed on if it `is_to_send` and is new.
    pub fn merge(&mut self, now: Instant, message: CensusMessage, is_to_send: bool) {
        match message {
            CensusMessage::Probe { round } if round > self.round => {
                self.round = round;
                self.heard_at = Some(now);
                self.is_probe_unsent |= is_to_send;
            }
            CensusMessage::Answer { original, whereabouts }
                if whereabouts.round > self.whereabouts(original).round && original < crate::MAX_RANKS =>
            {
                self.answers.insert(original, whereabouts);
                if is_to_send {
                    self.unsent_answers.insert(original);
                }
            }
            _ => {}
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.is_probe_unsent || !self.unsent_answers.is_empty()
    }

    pub fn take_unsent(&mut self) -> Vec<CensusMessage> {
        let has_probe = std::mem::take(&mut self.is_probe_unsent);
        let answers = std::mem::take(&mut self.unsent_answers);
        self.messages(has_probe, answers.into_iter())
    }

    pub fn everything(&self) -> Vec<CensusMessage> {
        self.messages(self.round > 0, self.answers.keys().copied())
    }

    fn messages(&self, has_probe: bool, originals: impl Iterator<Item = usize>) -> Vec<CensusMessage> {
        let probe = has_probe.then_some(CensusMessage::Probe { round: self.round });
        let answer = |original| CensusMessage::Answer { original, whereabouts: self.whereabouts(original) };
        probe.into_iter().chain(originals.map(answer)).collect()
    }
}

/// A wait's deadline, with the two probes that tell whom the wait is down to. Comparing the answers from half-way with
/// those at the deadline shows who has moved meanwhile, and who has been silent all along.
pub struct Probing {
    deadline: Deadline,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Early,
    PastHalfWay { half_way: u64 },
    Asking { rounds: Rounds, answers_due: Deadline },
}

/// The rounds of a wait's two probes.
#[derive(Clone, Copy)]
pub struct Rounds {
    pub half_way: u64,
    pub last: u64,
}

/// What polling a [`Probing`] gives.
pub enum Probed {
    /// Poll it again within this time.
    Waiting(Duration),
    /// The deadline has passed, and every rank has answered or had the time to.
    Answered(Rounds),
}

impl Probing {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        Self { deadline: Deadline::after(now, timeout), stage: Stage::Early }
    }

    pub fn waited(&mut self, now: Instant) -> Duration {
        self.deadline.waited(now)
    }

    pub fn restart(&mut self, now: Instant) {
        *self = Self::new(now, self.deadline.limit());
    }

    pub fn poll(&mut self, now: Instant, family: &mut Family, id: CommunicatorId) -> Probed {
        let timeout = self.deadline.limit();
        let waited = self.deadline.waited(now);
        if let Stage::Early = self.stage {
            if waited < timeout / 2 {
                return Probed::Waiting(timeout / 2 - waited);
            }
            self.stage = Stage::PastHalfWay { half_way: family.probe(now, id, 0) };
        }
        if let Stage::PastHalfWay { half_way } = self.stage {
            if waited < timeout {
                return Probed::Waiting(timeout - waited);
            }
            let rounds = Rounds { half_way, last: family.probe(now, id, half_way) };
            let answers_due = Deadline::after(now, family.replica(id).timers.answer);
            self.stage = Stage::Asking { rounds, answers_due };
        }
        let Stage::Asking { rounds, answers_due } = &mut self.stage else {
            unreachable!("the earlier stages are past")
        };
        if answers_due.has_passed(now) || have_all_answered(family, id, rounds.last) {
            Probed::Answered(*rounds)
        } else {
            Probed::Waiting(Timers::ANSWER_POLL)
        }
    }
}

/// Whether the members have answered `round`, and so have the ranks outside the communicator that any rank waits for.
fn have_all_answered(family: &Family, id: CommunicatorId, round: u64) -> bool {
    let replica = family.replica(id);
    let present = replica.present();
    if present.iter().any(|rank| replica.status(rank).round < round) {
        return false;
    }
    let members: RankSet = replica.lineage.members.iter().copied().collect();
    let fresh = family.census.answers.values().filter(|whereabouts| whereabouts.round >= round);
    let outsiders = fresh.filter_map(|whereabouts| whereabouts.wait).map(|wait| wait.awaited);
    let outsiders = outsiders.filter(|&original| !members.contains(original));
    let mut needed = present.iter().map(|rank| replica.lineage.members[rank]).chain(outsiders);
    needed.all(|original| family.census.whereabouts(original).round >= round)
}
