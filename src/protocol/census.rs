//! Asks every rank of a join where it is, so that a call that waits can find out which rank holds it up.
//!
//! The question is a *probe*. Probes are numbered from 1, any rank can start the next, and every rank answers the latest
//! with its [`Whereabouts`]. A rank that holds up one communicator may be waiting in another, so probes and answers
//! travel through all the communicators that come from the join.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::family::CommunicatorId;
use crate::MAX_RANKS;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CensusMessage {
    /// Asks every rank for its whereabouts.
    Probe { number: u64 },
    /// The answer of the rank that joined as `original`.
    Answer { original: usize, whereabouts: Whereabouts },
}

/// A rank's answer to a probe. The default stands for a rank that has never answered.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Whereabouts {
    /// The number of the probe that this answers.
    pub probe: u64,
    /// The number of the latest probe that the rank answered before it last moved data.
    pub moved_after: u64,
    /// The long wait that the rank is in, if any.
    pub wait: Option<Wait>,
    /// Whether small packets pass between the rank and the peer that it waits for, while large ones do not.
    pub loses_large_packets: bool,
}

impl Whereabouts {
    /// Whether the rank has answered the probe with this number, or a later probe.
    pub fn has_answered(&self, probe: u64) -> bool {
        self.probe >= probe
    }

    /// Whether the rank has moved data since it answered the probe with this number.
    pub fn has_moved_since(&self, probe: u64) -> bool {
        self.moved_after >= probe
    }
}

/// A call that has long been waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub communicator: CommunicatorId,
    /// The number of the collective, or [`UNNUMBERED`](super::UNNUMBERED) for any other call.
    pub number: u64,
    /// A peer that the call waits for, by its number in the join.
    pub awaited: usize,
}

/// What a [`CensusMessage`] is about. Messages go out in this order, so a probe comes before its answers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CensusTopic {
    Probe,
    Answer { original: usize },
}

/// The latest probe that this rank knows of, and the latest answer of each rank.
#[derive(Default)]
pub(super) struct Census {
    /// Zero until the first probe.
    latest_probe: u64,
    /// When this rank first heard of the latest probe.
    heard_at: Option<Instant>,
    /// The keys are the ranks' numbers in the join.
    answers: BTreeMap<usize, Whereabouts>,
    unsent: BTreeSet<CensusTopic>,
}

impl Census {
    pub fn latest_probe(&self) -> u64 {
        self.latest_probe
    }

    /// The latest answer of the rank that joined as `original`.
    pub fn whereabouts(&self, original: usize) -> Whereabouts {
        self.answers.get(&original).copied().unwrap_or_default()
    }

    /// The answers to the probe with this number, and to later probes.
    pub fn answers_to(&self, probe: u64) -> impl Iterator<Item = &Whereabouts> {
        self.answers.values().filter(move |whereabouts| whereabouts.has_answered(probe))
    }

    /// Whether this rank heard of the latest probe less than `period` before `time`, or after it.
    pub fn is_fresh(&self, time: Instant, period: Duration) -> bool {
        self.heard_at.is_some_and(|heard_at| time < heard_at + period)
    }

    /// Records `message`, and has it sent to the neighbours if it is new.
    pub fn publish(&mut self, now: Instant, message: CensusMessage) {
        if let Some(topic) = self.merge(now, message) {
            self.unsent.insert(topic);
        }
    }

    /// Records `message` without passing it on. Returns its topic if it is new.
    pub fn merge(&mut self, now: Instant, message: CensusMessage) -> Option<CensusTopic> {
        match message {
            CensusMessage::Probe { number } => {
                if number <= self.latest_probe {
                    return None;
                }
                self.latest_probe = number;
                self.heard_at = Some(now);
                Some(CensusTopic::Probe)
            }
            CensusMessage::Answer { original, whereabouts } => {
                if original >= MAX_RANKS || self.whereabouts(original).has_answered(whereabouts.probe) {
                    return None;
                }
                self.answers.insert(original, whereabouts);
                Some(CensusTopic::Answer { original })
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// The messages that have been published since the last call.
    pub fn take_unsent(&mut self) -> Vec<CensusMessage> {
        let topics = std::mem::take(&mut self.unsent);
        topics.into_iter().map(|topic| self.message(topic)).collect()
    }

    /// The latest probe and all the answers, for a new neighbour.
    pub fn everything(&self) -> Vec<CensusMessage> {
        let mut messages = Vec::new();
        if self.latest_probe > 0 {
            messages.push(self.message(CensusTopic::Probe));
        }
        for &original in self.answers.keys() {
            messages.push(self.message(CensusTopic::Answer { original }));
        }
        messages
    }

    fn message(&self, topic: CensusTopic) -> CensusMessage {
        match topic {
            CensusTopic::Probe => CensusMessage::Probe { number: self.latest_probe },
            CensusTopic::Answer { original } => {
                CensusMessage::Answer { original, whereabouts: self.whereabouts(original) }
            }
        }
    }
}
