//! What one rank knows of one communicator, and what it has yet to pass on.
//!
//! A rank tells its few [neighbours](super::overlay) whatever is new to it, so what one rank finds out reaches all, and
//! no rank is special.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::ballot::Membership;
use super::message::{Absence, ControlMessage, Departure, PathFault, Status, SubgroupCalls};
use super::overlay;
use super::progress::Progress;
use super::rank_set::RankSet;
use super::timers::Timers;
use crate::Error;
use crate::error::WireError;
use crate::operation::World;

/// Messages go out in this order, so a rank's failure, its votes and its decision always come before its departure.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Failure,
    Ballot,
    Subgroup(Vec<usize>),
    Status(usize),
    Absence(usize),
    PathFault(PathFault),
    Departure(Departure),
}

/// Where a communicator comes from. Ranks have the numbers that they had in the join.
#[derive(Clone)]
pub struct Lineage {
    pub members: Arc<[usize]>,
    /// It is empty for the communicator that was joined.
    pub parent: Arc<[usize]>,
}

impl Lineage {
    pub fn of_join(ranks: usize) -> Self {
        Self { members: (0..ranks).collect(), parent: Arc::default() }
    }

    /// That of a communicator of these `members` of this one.
    pub fn child(&self, members: &[usize]) -> Self {
        Self { members: members.iter().map(|&member| self.members[member]).collect(), parent: self.members.clone() }
    }

    /// The present number of the rank that joined as `original`, if it is a member.
    pub fn rank_of(&self, original: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == original)
    }

    /// How to speak of a rank that is no member.
    pub fn name_outsider(&self, original: usize) -> String {
        match self.parent.iter().position(|&member| member == original) {
            Some(rank) => format!("rank {rank} of the parent communicator"),
            None => format!("rank {original} of the original communicator"),
        }
    }
}

pub struct Replica {
    pub world: World,
    pub lineage: Lineage,
    pub timers: Timers,
    pub progress: Arc<Progress>,
    pub(super) membership: Membership,
    /// The peers that lack a connection which is made at the start.
    unconnected: RankSet,
    /// The peers that must be connected at the start though they are no neighbours. This rank dials them.
    required: RankSet,
    /// What this rank lacked, if it could not make a connection by its own fault.
    shortage: Option<Error>,
    paths_to_check: PathsToCheck,
    /// The peers from which a small packet has come back, and since when no large one has.
    pub(super) large_packets_missing: BTreeMap<usize, Instant>,
    /// Whether this rank passes on what it hears. Threads need not, since each tells all the others.
    relays: bool,
    failure: Option<Failure>,
    subgroups: BTreeMap<Vec<usize>, SubgroupCalls>,
    statuses: BTreeMap<usize, Status>,
    absences: BTreeMap<usize, Absence>,
    path_faults: BTreeMap<PathFault, WireError>,
    departures: BTreeMap<Departure, RankSet>,
    /// Counts the changes that may end a call.
    alarms: u64,
    /// Counts all changes.
    revision: u64,
    unsent: BTreeSet<Topic>,
}

/// The peers whose paths a stalled call wants checked.
#[derive(Clone, Copy, Default)]
pub(super) struct PathsToCheck {
    /// A control connection to such a peer is check enough.
    pub for_cuts: RankSet,
    pub for_large_packets: RankSet,
}

/// The first failure that a rank has heard of.
pub struct Failure {
    pub error: Error,
    /// The number of the last collective that may still finish. Each rank that found the failure had sent its whole
    /// part of that one.
    pub spared: u64,
}

impl Replica {
    pub fn new(world: World, lineage: Lineage, timers: Timers, progress: Arc<Progress>, relays: bool) -> Self {
        let peers = RankSet::below(world.ranks) - RankSet::of(world.rank);
        Self {
            world,
            lineage,
            timers,
            progress,
            membership: Membership::new(world),
            unconnected: if relays { overlay::neighbours(world) } else { peers },
            required: RankSet::default(),
            shortage: None,
            paths_to_check: PathsToCheck::default(),
            large_packets_missing: BTreeMap::new(),
            relays,
            failure: None,
            subgroups: BTreeMap::new(),
            statuses: BTreeMap::new(),
            absences: BTreeMap::new(),
            path_faults: BTreeMap::new(),
            departures: BTreeMap::new(),
            alarms: 0,
            revision: 0,
            unsent: BTreeSet::new(),
        }
    }
}

/// What this rank finds out or does.
impl Replica {
    pub(super) fn publish(&mut self, message: ControlMessage) {
        if let Some(topic) = self.merge(self.world.rank, message) {
            self.unsent.insert(topic);
        }
    }

    /// Fails the communicator on every rank, but lets the collectives that this rank has finished finish elsewhere.
    /// After an earlier failure it only tells the peers how far this rank got.
    pub fn fail(&mut self, error: &Error) {
        self.publish(ControlMessage::Failed { error: error.into(), completed: self.progress.completed() });
    }

    /// Fails the communicator for something that this rank lacks.
    pub fn fall_short(&mut self, error: Error) {
        let error = error.or_of_rank(self.world.rank);
        self.fail(&error);
        self.shortage.get_or_insert(error);
        self.revision += 1;
    }

    /// Tells the peers that this rank is done.
    pub fn leave(&mut self) {
        if let Some(Failure { error, .. }) = &self.failure {
            self.fail(&error.clone());
        }
        let departure = Departure::Left { completed: self.progress.completed() };
        self.publish(ControlMessage::Departed { departure, ranks: RankSet::of(self.world.rank) });
    }

    pub fn exclude(&mut self, ranks: RankSet) {
        self.change_ballot(|membership| membership.exclude(ranks));
    }

    /// Says that this rank, which has voted for this communicator, may yet keep another in its place.
    pub fn consider_another(&mut self) {
        self.change_ballot(Membership::consider_another);
    }

    pub(super) fn change_ballot(&mut self, change: impl FnOnce(&mut Membership)) {
        change(&mut self.membership);
        if self.membership.take_contribution() {
            self.unsent.insert(Topic::Ballot);
            self.revision += 1;
        }
    }

    /// Reports that the connection to `to` broke or could not be made. If that rank hears of it, it is alive, and fails
    /// the communicator with `error`.
    pub(super) fn report_path_fault(&mut self, to: usize, is_lasting: bool, error: &Error) {
        if self.membership.members().contains(to) {
            let path = PathFault { by: self.world.rank, to, is_lasting };
            self.publish(ControlMessage::PathFault { path, error: error.into() });
        }
    }

    pub fn is_connected_to(&self, peer: usize) -> bool {
        !self.unconnected.contains(peer)
    }

    pub fn note_connected(&mut self, peer: usize) {
        if self.unconnected.contains(peer) {
            self.unconnected.remove(peer);
            self.revision += 1;
        }
    }

    /// Adds `peers` to those that must be connected at the start. Asking again changes nothing.
    pub(super) fn require_connections(&mut self, peers: RankSet) {
        let added = peers - self.required - overlay::neighbours(self.world);
        if !added.is_empty() {
            self.required |= added;
            self.unconnected |= added;
            self.revision += 1;
        }
    }

    pub(super) fn required(&self) -> RankSet {
        self.required
    }

    pub(super) fn check_paths(&mut self, paths: PathsToCheck) {
        self.paths_to_check.for_cuts |= paths.for_cuts;
        self.paths_to_check.for_large_packets |= paths.for_large_packets;
        self.revision += 1;
    }

    pub(super) fn take_paths_to_check(&mut self) -> PathsToCheck {
        std::mem::take(&mut self.paths_to_check)
    }
}

/// Hearing and passing on.
impl Replica {
    /// Records what rank `from` says.
    pub(super) fn hear(&mut self, from: usize, message: ControlMessage) {
        if let Some(topic) = self.merge(from, message)
            && self.relays
        {
            self.unsent.insert(topic);
        }
    }

    /// Returns the message's topic if it held anything new.
    fn merge(&mut self, from: usize, message: ControlMessage) -> Option<Topic> {
        let ranks = self.world.ranks;
        let topic = match message {
            ControlMessage::Status { rank, .. } | ControlMessage::Absence { rank, .. } if rank >= ranks => return None,
            ControlMessage::PathFault { path, .. } if path.by.max(path.to) >= ranks => return None,
            ControlMessage::Failed { error, completed } => {
                let failure = self.failure.get_or_insert_with(|| Failure { error: error.into(), spared: u64::MAX });
                if completed >= failure.spared {
                    return None;
                }
                failure.spared = completed;
                self.alarms += 1;
                Topic::Failure
            }
            ControlMessage::Ballot(ballot) => self.membership.merge(from, *ballot).then_some(Topic::Ballot)?,
            ControlMessage::Subgroup { members, calls } => self.merge_subgroup_calls(members, calls)?,
            ControlMessage::Status { rank, status } if status.round > self.status(rank).round => {
                self.statuses.insert(rank, status);
                Topic::Status(rank)
            }
            ControlMessage::Absence { rank, absence } if absence.version > self.absence(rank).version => {
                self.absences.insert(rank, absence);
                self.alarms += 1;
                Topic::Absence(rank)
            }
            ControlMessage::PathFault { path, error } if !self.path_faults.contains_key(&path) => {
                self.path_faults.insert(path, error.clone());
                self.answer_path_fault(path, &error.into());
                Topic::PathFault(path)
            }
            ControlMessage::Departed { departure, ranks } => self.merge_departures(departure, ranks)?,
            _ => return None,
        };
        self.revision += 1;
        // Hearing may have made this rank decide or concede.
        self.change_ballot(|_| ());
        Some(topic)
    }

    fn merge_subgroup_calls(&mut self, members: Vec<usize>, mut calls: SubgroupCalls) -> Option<Topic> {
        let known = self.subgroups.entry(members.clone()).or_default();
        if calls.number == known.number {
            calls.callers |= known.callers;
        }
        if calls.number < known.number || calls == *known {
            return None;
        }
        *known = calls;
        Some(Topic::Subgroup(members))
    }

    fn answer_path_fault(&mut self, PathFault { by, to, is_lasting }: PathFault, error: &Error) {
        let members = self.membership.members();
        if to == self.world.rank && members.contains(to) && members.contains(by) {
            self.fail(error);
            if is_lasting {
                // Both ends may report the fault, and must pick the same one of the two.
                self.exclude(RankSet::of(by.max(to)));
            }
        }
    }

    fn merge_departures(&mut self, departure: Departure, ranks: RankSet) -> Option<Topic> {
        let known = self.departures.entry(departure).or_default();
        let ranks = (ranks & RankSet::below(self.world.ranks)) - *known;
        *known |= ranks;
        if ranks.is_empty() {
            return None;
        }
        self.alarms += 1;
        if departure.is_proven() {
            self.membership.exclude_departed(ranks);
        }
        // The lost ranks cannot have finished a collective that this rank has yet to enter.
        let entered = self.progress.entered();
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

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// What has changed since the last call, for every neighbour.
    pub(super) fn take_unsent(&mut self) -> Vec<ControlMessage> {
        std::mem::take(&mut self.unsent).into_iter().filter_map(|topic| self.message(topic)).collect()
    }

    /// All that is known, for a new neighbour.
    pub(super) fn everything(&self) -> Vec<ControlMessage> {
        let topics = ([Topic::Failure, Topic::Ballot].into_iter())
            .chain(self.subgroups.keys().cloned().map(Topic::Subgroup))
            .chain(self.statuses.keys().copied().map(Topic::Status))
            .chain(self.absences.keys().copied().map(Topic::Absence))
            .chain(self.path_faults.keys().copied().map(Topic::PathFault))
            .chain(self.departures.keys().copied().map(Topic::Departure));
        topics.filter_map(|topic| self.message(topic)).collect()
    }

    /// What a rank that calls after this one has left must know: the failure, the outcome of a shrink, and who has gone.
    pub fn last_words(&self) -> Vec<ControlMessage> {
        let departures = self.departures.keys().copied().map(Topic::Departure);
        let topics = [Topic::Failure, Topic::Ballot].into_iter().chain(departures);
        topics.filter_map(|topic| self.message(topic)).collect()
    }

    /// `None` if nothing is known of the topic.
    fn message(&self, topic: Topic) -> Option<ControlMessage> {
        Some(match topic {
            Topic::Failure => {
                let Failure { error, spared } = self.failure.as_ref()?;
                ControlMessage::Failed { error: error.into(), completed: *spared }
            }
            Topic::Ballot if *self.membership.ballot() == Default::default() => return None,
            Topic::Ballot => ControlMessage::Ballot(Box::new(self.membership.ballot().clone())),
            Topic::Subgroup(members) => ControlMessage::Subgroup { calls: self.subgroups[&members], members },
            Topic::Status(rank) => ControlMessage::Status { rank, status: self.status(rank) },
            Topic::Absence(rank) => ControlMessage::Absence { rank, absence: self.absence(rank) },
            Topic::PathFault(path) => ControlMessage::PathFault { path, error: self.path_faults[&path].clone() },
            Topic::Departure(departure) => ControlMessage::Departed { departure, ranks: self.departures[&departure] },
        })
    }
}

/// What is known.
impl Replica {
    pub fn alarms(&self) -> u64 {
        self.alarms
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub fn excluded(&self) -> RankSet {
        self.membership.excluded()
    }

    pub(super) fn unconnected(&self) -> RankSet {
        self.unconnected
    }

    pub(super) fn shortage(&self) -> Option<&Error> {
        self.shortage.as_ref()
    }

    pub(super) fn status(&self, rank: usize) -> Status {
        self.statuses.get(&rank).copied().unwrap_or_default()
    }

    pub(super) fn absence(&self, rank: usize) -> Absence {
        self.absences.get(&rank).copied().unwrap_or_default()
    }

    pub(super) fn absences(&self) -> impl Iterator<Item = (usize, Absence)> {
        self.absences.iter().map(|(&rank, &absence)| (rank, absence))
    }

    pub(super) fn subgroups(&self) -> &BTreeMap<Vec<usize>, SubgroupCalls> {
        &self.subgroups
    }

    /// The pairs that cannot connect again, each with the error that its reporter gave.
    pub(super) fn cuts(&self) -> impl Iterator<Item = (PathFault, Error)> {
        let lasting = self.path_faults.iter().filter(|(path, _)| path.is_lasting);
        lasting.map(|(&path, error)| (path, error.clone().into()))
    }

    /// The ranks that have gone, grouped by the best report of how.
    pub(super) fn departures(&self) -> impl Iterator<Item = (Departure, RankSet)> {
        let mut seen = RankSet::default();
        self.departures.iter().filter_map(move |(&departure, &ranks)| {
            let fresh = ranks - seen;
            seen |= ranks;
            (!fresh.is_empty()).then_some((departure, fresh))
        })
    }

    /// The peers that have not gone.
    pub(super) fn present(&self) -> RankSet {
        let peers = RankSet::below(self.world.ranks) - RankSet::of(self.world.rank);
        self.departures.values().fold(peers, |present, &gone| present - gone)
    }

    /// The ranks that are certain to take no further part.
    pub(super) fn ended(&self) -> RankSet {
        let proven = self.departures.iter().filter(|(departure, _)| departure.is_proven());
        proven.fold(RankSet::default(), |ended, (_, &ranks)| ended | ranks)
    }

    pub(super) fn how_gone(&self, rank: usize) -> Option<Departure> {
        self.departures().find(|(_, ranks)| ranks.contains(rank)).map(|(departure, _)| departure)
    }

    /// Says how `rank` went, if it has.
    pub fn departure(&self, rank: usize) -> Option<Error> {
        self.how_gone(rank).map(|departure| departure.error(rank))
    }

    /// Names a rank that was seen to go without closing its communicator, if any was.
    pub fn lost(&self) -> Option<Error> {
        let (departure, ranks) = self.departures().find(|(departure, _)| departure.is_loss())?;
        ranks.first().map(|rank| departure.error(rank))
    }
}

pub fn collectives(count: u64) -> String {
    format!("{count} collective{}", if count == 1 { "" } else { "s" })
}
