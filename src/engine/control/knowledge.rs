//! What one rank knows of its communicator, and what it has yet to pass on. It has no clock and no network, so
//! that the simulation runs the same rules as real ranks.

use std::collections::{BTreeMap, BTreeSet};

use super::membership::Membership;
use super::message::{Absence, ControlMessage, Departure, PathFault, Status, SubgroupCalls};
use super::rank_set::RankSet;
use crate::error::WireError;
use crate::operation::World;
use crate::{Error, ErrorKind};

/// Messages go out in this order, so a rank's failure and its decision always come before its departure.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Failure,
    Ballot,
    Subgroup(Vec<usize>),
    Probe,
    Status(usize),
    Absence(usize),
    PathFault(PathFault),
    Departure(Departure),
}

/// This rank's own state, from which it answers what it hears.
#[derive(Clone, Copy, Default)]
pub struct OwnProgress {
    pub entered: u64,
    pub completed: u64,
    pub steps: u64,
    pub awaited: Option<usize>,
    pub loses_large_packets: bool,
}

pub struct Knowledge {
    world: World,
    pub own: OwnProgress,
    /// Whether this rank passes on what it hears. Threads need not, since each tells all the others.
    relays: bool,
    failure: Option<(WireError, u64)>,
    pub membership: Membership,
    subgroups: BTreeMap<Vec<usize>, SubgroupCalls>,
    round: u64,
    statuses: BTreeMap<usize, Status>,
    /// This rank's steps when it last answered a probe.
    reported_steps: u64,
    absences: BTreeMap<usize, Absence>,
    path_faults: BTreeMap<PathFault, WireError>,
    departures: BTreeMap<Departure, RankSet>,
    /// Counts the changes that may end a call.
    alarms: u64,
    unsent: BTreeSet<Topic>,
}

impl Knowledge {
    pub fn new(world: World, relays: bool) -> Self {
        Self {
            world,
            own: OwnProgress::default(),
            relays,
            failure: None,
            membership: Membership::new(world),
            subgroups: BTreeMap::new(),
            round: 0,
            statuses: BTreeMap::new(),
            reported_steps: 0,
            absences: BTreeMap::new(),
            path_faults: BTreeMap::new(),
            departures: BTreeMap::new(),
            alarms: 0,
            unsent: BTreeSet::new(),
        }
    }

    /// Records something that this rank has found out or done.
    pub fn publish(&mut self, message: ControlMessage) {
        let topic = self.merge(self.world.rank, message);
        self.unsent.extend(topic);
    }

    /// Records what rank `from` says.
    pub fn hear(&mut self, from: usize, message: ControlMessage) {
        let topic = self.merge(from, message).filter(|_| self.relays);
        self.unsent.extend(topic);
    }

    /// Returns the message's topic if it held anything new.
    fn merge(&mut self, from: usize, message: ControlMessage) -> Option<Topic> {
        match message {
            ControlMessage::Failed { error, completed } => {
                let (_, least) = self.failure.get_or_insert((error, u64::MAX));
                (completed < *least).then(|| {
                    (*least, self.alarms) = (completed, self.alarms + 1);
                    Topic::Failure
                })
            }
            ControlMessage::Ballot(ballot) => self.membership.merge(from, *ballot).then_some(Topic::Ballot),
            ControlMessage::Subgroup { members, calls } => {
                let known = self.subgroups.entry(members.clone()).or_default();
                let callers = if calls.number == known.number { known.callers | calls.callers } else { calls.callers };
                let merged = SubgroupCalls { callers, ..calls };
                (calls.number >= known.number && std::mem::replace(known, merged) != merged)
                    .then_some(Topic::Subgroup(members))
            }
            ControlMessage::Probe { round } => (round > self.round).then(|| {
                self.round = round;
                self.answer_probe();
                Topic::Probe
            }),
            ControlMessage::Status { rank, status } => (status.round > self.status(rank).round).then(|| {
                self.statuses.insert(rank, status);
                Topic::Status(rank)
            }),
            ControlMessage::Absence { rank, absence } => (absence.version > self.absence(rank).version).then(|| {
                self.absences.insert(rank, absence);
                self.alarms += 1;
                Topic::Absence(rank)
            }),
            ControlMessage::PathFault { path, error } => (!self.path_faults.contains_key(&path)).then(|| {
                self.path_faults.insert(path, error.clone());
                self.answer_path_fault(path, error);
                Topic::PathFault(path)
            }),
            ControlMessage::Departed { departure, ranks } => self.merge_departures(departure, ranks),
        }
    }

    fn answer_probe(&mut self) {
        let (rank, OwnProgress { entered, steps, awaited, loses_large_packets, .. }) = (self.world.rank, self.own);
        let last = self.status(rank);
        let has_moved = std::mem::replace(&mut self.reported_steps, steps) != steps;
        let moved_after = if has_moved { last.round } else { last.moved_after };
        let status = Status { round: self.round, entered, moved_after, awaited, loses_large_packets };
        self.publish(ControlMessage::Status { rank, status });
    }

    fn answer_path_fault(&mut self, PathFault { by, to, is_lasting }: PathFault, error: WireError) {
        let members = self.membership.members();
        if to == self.world.rank && members.contains(to) && members.contains(by) {
            self.publish(ControlMessage::Failed { error, completed: self.own.completed });
            if is_lasting {
                // Both ends may report the fault, and must pick the same one of the two.
                self.membership.exclude(RankSet::of(by.max(to)));
            }
        }
    }

    fn merge_departures(&mut self, departure: Departure, ranks: RankSet) -> Option<Topic> {
        let outside = ranks - RankSet::below(self.world.ranks);
        let known = self.departures.entry(departure).or_default();
        let ranks = ranks - outside - *known;
        *known |= ranks;
        if ranks.is_empty() {
            return None;
        }
        self.alarms += 1;
        if let Departure::Left { .. } | Departure::Died { .. } = departure {
            self.membership.exclude_departed(ranks);
        }
        // The lost ranks cannot have finished a collective that this rank has yet to enter.
        let entered = self.own.entered;
        let tighter = match departure {
            Departure::Died { .. } => Departure::Died { entered },
            Departure::Reset { by, .. } => Departure::Reset { entered, by },
            Departure::Left { .. } | Departure::Silent { .. } | Departure::Closed => departure,
        };
        if tighter < departure {
            self.publish(ControlMessage::Departed { departure: tighter, ranks });
        }
        Some(Topic::Departure(departure))
    }

    pub fn has_unsent(&mut self) -> bool {
        self.unsent.extend(self.membership.take_contribution().then_some(Topic::Ballot));
        !self.unsent.is_empty()
    }

    /// What has changed since the last call, for every neighbour.
    pub fn take_unsent(&mut self) -> Vec<ControlMessage> {
        let topics = if self.has_unsent() { std::mem::take(&mut self.unsent) } else { BTreeSet::new() };
        topics.into_iter().filter_map(|topic| self.message(topic)).collect()
    }

    /// All that is known, for a new neighbour.
    pub fn everything(&self) -> Vec<ControlMessage> {
        let topics = ([Topic::Failure, Topic::Ballot].into_iter())
            .chain(self.subgroups.keys().cloned().map(Topic::Subgroup))
            .chain([Topic::Probe])
            .chain(self.statuses.keys().copied().map(Topic::Status))
            .chain(self.absences.keys().copied().map(Topic::Absence))
            .chain(self.path_faults.keys().copied().map(Topic::PathFault))
            .chain(self.departures.keys().copied().map(Topic::Departure));
        topics.filter_map(|topic| self.message(topic)).collect()
    }

    fn message(&self, topic: Topic) -> Option<ControlMessage> {
        Some(match topic {
            Topic::Failure => {
                self.failure.clone().map(|(error, completed)| ControlMessage::Failed { error, completed })?
            }
            Topic::Ballot => ControlMessage::Ballot(Box::new(self.membership.ballot().clone())),
            Topic::Subgroup(members) => ControlMessage::Subgroup { calls: self.subgroups[&members], members },
            Topic::Probe => ControlMessage::Probe { round: self.round },
            Topic::Status(rank) => ControlMessage::Status { rank, status: self.status(rank) },
            Topic::Absence(rank) => ControlMessage::Absence { rank, absence: self.absence(rank) },
            Topic::PathFault(path) => ControlMessage::PathFault { path, error: self.path_faults[&path].clone() },
            Topic::Departure(departure) => ControlMessage::Departed { departure, ranks: self.departures[&departure] },
        })
    }

    pub fn alarms(&self) -> u64 {
        self.alarms
    }

    /// The first failure that was heard of, and the number of the last collective that may still finish.
    pub fn failure(&self) -> Option<&(WireError, u64)> {
        self.failure.as_ref()
    }

    /// The latest round of probing.
    pub fn round(&self) -> u64 {
        self.round
    }

    pub fn status(&self, rank: usize) -> Status {
        self.statuses.get(&rank).copied().unwrap_or_default()
    }

    pub fn absence(&self, rank: usize) -> Absence {
        self.absences.get(&rank).copied().unwrap_or_default()
    }

    pub fn absences(&self) -> impl Iterator<Item = (usize, Absence)> {
        self.absences.iter().map(|(&rank, &absence)| (rank, absence))
    }

    pub fn subgroups(&self) -> &BTreeMap<Vec<usize>, SubgroupCalls> {
        &self.subgroups
    }

    pub fn path_faults(&self) -> impl Iterator<Item = (PathFault, Error)> {
        self.path_faults.iter().map(|(&path, error)| (path, error.clone().into()))
    }

    /// The ranks that have gone, grouped by the best report of how.
    pub fn departures(&self) -> impl Iterator<Item = (Departure, RankSet)> {
        let mut seen = RankSet::default();
        self.departures.iter().filter_map(move |(&departure, &ranks)| {
            let fresh = ranks - seen;
            seen |= ranks;
            (!fresh.is_empty()).then_some((departure, fresh))
        })
    }

    /// The peers that have not gone.
    pub fn present(&self) -> RankSet {
        let peers = RankSet::below(self.world.ranks) - RankSet::of(self.world.rank);
        self.departures.values().fold(peers, |present, &gone| present - gone)
    }

    /// Says how `rank` went, if it has.
    pub fn departure(&self, rank: usize) -> Option<Error> {
        self.departures().find(|(_, ranks)| ranks.contains(rank)).map(|(departure, _)| departure.error(rank))
    }

    /// Names a rank that was seen to go without closing its communicator, if any was.
    pub fn lost(&self) -> Option<Error> {
        let (departure, ranks) = self.departures().find(|(departure, _)| departure.is_loss())?;
        ranks.first().map(|rank| departure.error(rank))
    }
}

impl Departure {
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Died { .. } | Self::Reset { .. } | Self::Silent { .. })
    }

    /// The last collective that the rank can have finished.
    pub fn last_collective(self) -> u64 {
        match self {
            Self::Left { completed: last } | Self::Died { entered: last } | Self::Reset { entered: last, .. } => last,
            Self::Silent { .. } | Self::Closed => u64::MAX,
        }
    }

    pub fn error(self, rank: usize) -> Error {
        let lost = |how: &str| Error::of_rank(ErrorKind::RankLost, rank, format_args!("is lost: {how}"));
        match self {
            Self::Left { completed } => {
                let predicate = format!("left: it closed its communicator after {}", collectives(completed));
                Error::of_rank(ErrorKind::RankLeft, rank, predicate)
            }
            Self::Died { .. } => lost("its process died, or exited without closing its communicator"),
            Self::Reset { by, .. } => lost(&format!(
                "its process died or is cut off: its connection to rank {by} was reset, and new ones are refused"
            )),
            Self::Silent { by } => lost(&format!("its host went silent, as rank {by} saw")),
            Self::Closed => lost("it refuses connections, so its process has ended or a firewall is in the way"),
        }
    }
}

pub fn collectives(count: u64) -> String {
    format!("{count} collective{}", if count == 1 { "" } else { "s" })
}
