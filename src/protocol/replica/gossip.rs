//! Keeps the ranks' replicas alike.
//!
//! A rank merges each message into its replica, and tells its few [neighbours](crate::protocol::overlay) whatever was
//! new to it. So what one rank finds out reaches all, and no rank is special.

use super::{KnownFailure, Replica};
use crate::Error;
use crate::error::WireError;
use crate::protocol::ballot::Ballot;
use crate::protocol::message::{Absence, ControlMessage, Departure, PathFault, RankStatus, SubgroupCalls};
use crate::protocol::overlay::ControlDelivery;
use crate::protocol::rank_set::RankSet;

/// A part of the shared state that one message carries whole.
///
/// Messages go out in this order, so a rank's failure, its votes and its decision always come before its departure.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Failure,
    Ballot,
    Subgroup { members: Vec<usize> },
    Status { rank: usize },
    Absence { rank: usize },
    PathFault(PathFault),
    Departure(Departure),
}

/// Taking messages in. Each `merge` method returns the message's topic if the message held anything new.
impl Replica {
    /// Records what this rank says, and has it sent to the neighbours if it is new.
    pub(in crate::protocol) fn publish(&mut self, message: ControlMessage) {
        if let Some(topic) = self.merge(self.world.rank, message) {
            self.unsent.insert(topic);
        }
    }

    /// Records what rank `from` says.
    pub(in crate::protocol) fn hear(&mut self, from: usize, message: ControlMessage) {
        let Some(topic) = self.merge(from, message) else { return };
        if self.delivery == ControlDelivery::Relayed {
            self.unsent.insert(topic);
        }
    }

    /// Has the ballot sent to the neighbours if this rank has added to it.
    pub(super) fn publish_ballot_contribution(&mut self) {
        let has_contributed = self.membership.take_contribution();
        if has_contributed {
            self.unsent.insert(Topic::Ballot);
            self.revision += 1;
        }
    }

    fn merge(&mut self, from: usize, message: ControlMessage) -> Option<Topic> {
        let topic = match message {
            ControlMessage::Failed { error, completed } => self.merge_failure(error, completed)?,
            ControlMessage::Ballot(ballot) => self.merge_ballot(from, *ballot)?,
            ControlMessage::Subgroup { members, calls } => self.merge_subgroup_calls(members, calls)?,
            ControlMessage::Status { rank, status } => self.merge_status(rank, status)?,
            ControlMessage::Absence { rank, absence } => self.merge_absence(rank, absence)?,
            ControlMessage::PathFault { path, error } => self.merge_path_fault(path, error)?,
            ControlMessage::Departed { departure, ranks } => self.merge_departures(departure, ranks)?,
            // The family and the connections take these.
            ControlMessage::Census(_) | ControlMessage::DialBack(_) => return None,
        };
        self.revision += 1;
        // The message may have made this rank decide or concede.
        self.publish_ballot_contribution();
        Some(topic)
    }

    /// The first error stays. A later report can only lower the number of the last collective that may finish.
    fn merge_failure(&mut self, error: WireError, completed: u64) -> Option<Topic> {
        let failure = self.failure.get_or_insert_with(|| KnownFailure { error: error.into(), spared: u64::MAX });
        if completed >= failure.spared {
            return None;
        }
        failure.spared = completed;
        self.alarms += 1;
        Some(Topic::Failure)
    }

    fn merge_ballot(&mut self, from: usize, ballot: Ballot) -> Option<Topic> {
        let is_new = self.membership.merge(from, ballot);
        is_new.then_some(Topic::Ballot)
    }

    /// A later use of a list replaces an earlier use, and the callers of the same use add up.
    fn merge_subgroup_calls(&mut self, members: Vec<usize>, mut calls: SubgroupCalls) -> Option<Topic> {
        let known = self.subgroups.entry(members.clone()).or_default();
        if calls.number == known.number {
            calls.callers |= known.callers;
        }
        if calls.number < known.number || calls == *known {
            return None;
        }
        *known = calls;
        Some(Topic::Subgroup { members })
    }

    fn merge_status(&mut self, rank: usize, status: RankStatus) -> Option<Topic> {
        if rank >= self.world.ranks || status.probe <= self.status(rank).probe {
            return None;
        }
        self.statuses.insert(rank, status);
        Some(Topic::Status { rank })
    }

    fn merge_absence(&mut self, rank: usize, absence: Absence) -> Option<Topic> {
        if rank >= self.world.ranks || absence.version <= self.absence(rank).version {
            return None;
        }
        self.absences.insert(rank, absence);
        self.alarms += 1;
        Some(Topic::Absence { rank })
    }

    fn merge_path_fault(&mut self, path: PathFault, error: WireError) -> Option<Topic> {
        if path.higher_end() >= self.world.ranks || self.path_faults.contains_key(&path) {
            return None;
        }
        self.path_faults.insert(path, error.clone());
        self.answer_path_fault(path, &error.into());
        Some(Topic::PathFault(path))
    }

    /// Shows that this rank is alive, if it is the rank that another could not reach.
    fn answer_path_fault(&mut self, path: PathFault, error: &Error) {
        let members = self.membership.members();
        if path.to == self.world.rank && members.contains(path.to) && members.contains(path.by) {
            self.fail(error);
            if path.is_lasting {
                // Both ends may report the fault, and must pick the same one of the two.
                self.exclude(RankSet::of(path.higher_end()));
            }
        }
    }

    fn merge_departures(&mut self, departure: Departure, ranks: RankSet) -> Option<Topic> {
        let known = self.departures.entry(departure).or_default();
        let newly_gone = (ranks & RankSet::below(self.world.ranks)) - *known;
        *known |= newly_gone;
        if newly_gone.is_empty() {
            return None;
        }
        self.alarms += 1;
        if departure.is_proven() {
            self.membership.exclude_departed(newly_gone);
        }
        // The lost ranks cannot have finished a collective that this rank has yet to enter.
        let entered = self.progress.entered();
        let tighter = match departure {
            Departure::Died { .. } => Departure::Died { entered },
            Departure::Reset { by, .. } => Departure::Reset { entered, by },
            Departure::Left { .. } | Departure::Silent { .. } | Departure::Closed => departure,
        };
        if tighter < departure {
            self.publish(ControlMessage::Departed { departure: tighter, ranks: newly_gone });
        }
        Some(Topic::Departure(departure))
    }
}

/// Giving messages out.
impl Replica {
    pub(in crate::protocol) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// What has changed since the last call, for every neighbour.
    pub(in crate::protocol) fn take_unsent(&mut self) -> Vec<ControlMessage> {
        let topics = std::mem::take(&mut self.unsent);
        self.messages(topics)
    }

    /// The whole shared state, for a new neighbour.
    pub(in crate::protocol) fn everything(&self) -> Vec<ControlMessage> {
        let topics = [Topic::Failure, Topic::Ballot]
            .into_iter()
            .chain(self.subgroups.keys().map(|members| Topic::Subgroup { members: members.clone() }))
            .chain(self.statuses.keys().map(|&rank| Topic::Status { rank }))
            .chain(self.absences.keys().map(|&rank| Topic::Absence { rank }))
            .chain(self.path_faults.keys().copied().map(Topic::PathFault))
            .chain(self.departures.keys().copied().map(Topic::Departure));
        self.messages(topics)
    }

    /// What a peer must be told if it dials after this rank has left: the failure, the outcome of a shrink, and which
    /// ranks have gone.
    pub fn final_messages(&self) -> Vec<ControlMessage> {
        let departures = self.departures.keys().copied().map(Topic::Departure);
        self.messages([Topic::Failure, Topic::Ballot].into_iter().chain(departures))
    }

    fn messages(&self, topics: impl IntoIterator<Item = Topic>) -> Vec<ControlMessage> {
        topics.into_iter().filter_map(|topic| self.message(topic)).collect()
    }

    /// The current state of `topic`, or `None` if nothing is known of it.
    fn message(&self, topic: Topic) -> Option<ControlMessage> {
        let message = match topic {
            Topic::Failure => {
                let KnownFailure { error, spared } = self.failure.as_ref()?;
                ControlMessage::Failed { error: error.into(), completed: *spared }
            }
            Topic::Ballot => {
                let ballot = self.membership.ballot();
                if *ballot == Ballot::default() {
                    return None;
                }
                ControlMessage::Ballot(Box::new(ballot.clone()))
            }
            Topic::Subgroup { members } => ControlMessage::Subgroup { calls: self.subgroups[&members], members },
            Topic::Status { rank } => ControlMessage::Status { rank, status: self.status(rank) },
            Topic::Absence { rank } => ControlMessage::Absence { rank, absence: self.absence(rank) },
            Topic::PathFault(path) => ControlMessage::PathFault { path, error: self.path_faults[&path].clone() },
            Topic::Departure(departure) => ControlMessage::Departed { departure, ranks: self.departures[&departure] },
        };
        Some(message)
    }
}
