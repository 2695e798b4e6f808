//! One rank's copy of a communicator's control state: the first failure, the ballot, which ranks have gone, and so on.
//!
//! This file has what the rank itself adds to its copy. `gossip.rs` keeps the ranks' copies alike, and `queries.rs`
//! reads the copy.

mod gossip;
mod queries;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use self::gossip::Topic;
use super::ballot::Membership;
use super::lineage::Lineage;
use super::message::{Absence, AbsenceCause, ControlMessage, Departure, PathFault, RankStatus, SubgroupCalls};
use super::overlay::{self, ControlDelivery};
use super::progress::CallProgress;
use super::rank_set::RankSet;
use super::timers::Timers;
use crate::Error;
use crate::error::WireError;
use crate::operation::World;

pub struct Replica {
    pub(super) world: World,
    pub(super) lineage: Lineage,
    pub(super) timers: Timers,
    pub(super) progress: Arc<CallProgress>,
    delivery: ControlDelivery,

    // The state that the ranks share. Each field holds one kind of `Topic`.
    failure: Option<KnownFailure>,
    membership: Membership,
    /// The keys are the lists of members that `subgroup` has been called with.
    subgroups: BTreeMap<Vec<usize>, SubgroupCalls>,
    statuses: BTreeMap<usize, RankStatus>,
    absences: BTreeMap<usize, Absence>,
    path_faults: BTreeMap<PathFault, WireError>,
    departures: BTreeMap<Departure, RankSet>,
    /// The topics that have changed since the neighbours were last told.
    unsent: BTreeSet<Topic>,

    // The state that only this rank has.
    /// The peers that must be connected before the communicator can be used, and are not yet.
    unconnected: RankSet,
    /// The peers that must be connected at the start though they are no neighbours. This rank dials them.
    required: RankSet,
    /// The error, if this rank could not make a connection by its own fault, such as a lack of descriptors.
    shortage: Option<Error>,
    paths_to_check: PathsToCheck,
    /// The peers from which a small packet has come back but no large one, each with when the small packet came.
    large_packets_missing: BTreeMap<usize, Instant>,
    /// Counts the changes that may end a call.
    alarms: u64,
    /// Counts all changes.
    revision: u64,
}

/// The peers whose paths a stalled call wants checked.
#[derive(Clone, Copy, Default)]
pub(super) struct PathsToCheck {
    /// The peers that may have been cut off. A control connection to such a peer is check enough.
    pub for_cuts: RankSet,
    /// The peers whose paths may pass small packets and lose large ones.
    pub for_large_packets: RankSet,
}

/// The first failure that a rank has heard of.
pub struct KnownFailure {
    pub error: Error,
    /// The number of the last collective that may still finish. Each rank that found the failure had sent its whole
    /// part of that collective.
    pub spared: u64,
}

impl Replica {
    pub fn new(
        world: World,
        lineage: Lineage,
        timers: Timers,
        progress: Arc<CallProgress>,
        delivery: ControlDelivery,
    ) -> Self {
        debug_assert_eq!(lineage.members().len(), world.ranks);
        let unconnected = match delivery {
            ControlDelivery::Relayed => overlay::neighbours(world),
            ControlDelivery::Direct => RankSet::peers_in(world),
        };
        Self {
            world,
            lineage,
            timers,
            progress,
            delivery,
            failure: None,
            membership: Membership::new(world),
            subgroups: BTreeMap::new(),
            statuses: BTreeMap::new(),
            absences: BTreeMap::new(),
            path_faults: BTreeMap::new(),
            departures: BTreeMap::new(),
            unsent: BTreeSet::new(),
            unconnected,
            required: RankSet::default(),
            shortage: None,
            paths_to_check: PathsToCheck::default(),
            large_packets_missing: BTreeMap::new(),
            alarms: 0,
            revision: 0,
        }
    }
}

/// What this rank tells the other ranks.
impl Replica {
    /// Fails the communicator on every rank, but lets the collectives that this rank has finished finish elsewhere.
    /// After an earlier failure it only tells the peers how far this rank got.
    pub fn fail(&mut self, error: &Error) {
        self.publish(ControlMessage::Failed { error: error.into(), completed: self.progress.completed() });
    }

    /// Fails the communicator because this rank lacks something that it needs to connect.
    pub fn fall_short(&mut self, error: Error) {
        let error = error.or_of_rank(self.world.rank);
        self.fail(&error);
        self.shortage.get_or_insert(error);
        self.revision += 1;
    }

    /// Tells the peers that this rank is done.
    pub fn leave(&mut self) {
        // The failure may have spared a collective that this rank will now never finish.
        if let Some(failure) = &self.failure {
            let error = failure.error.clone();
            self.fail(&error);
        }
        let departure = Departure::Left { completed: self.progress.completed() };
        self.report_departure(self.world.rank, departure);
    }

    pub(super) fn report_departure(&mut self, rank: usize, departure: Departure) {
        self.publish(ControlMessage::Departed { departure, ranks: RankSet::of(rank) });
    }

    /// Leaves `ranks` out of the communicator that a shrink will make.
    pub fn exclude(&mut self, ranks: RankSet) {
        self.change_ballot(|membership| membership.exclude(ranks));
    }

    /// Says that this rank, which has voted for this communicator, may yet keep another communicator in its place.
    pub fn consider_another(&mut self) {
        self.change_ballot(Membership::consider_another);
    }

    /// Runs `change`, and has the neighbours told if it added to the ballot.
    pub(super) fn change_ballot(&mut self, change: impl FnOnce(&mut Membership)) {
        change(&mut self.membership);
        self.publish_ballot_contribution();
    }

    /// Reports that this rank's data link to `peer` has broken, though the two may be able to connect again.
    pub(super) fn report_broken_link(&mut self, peer: usize, error: &Error) {
        self.report_path_fault(PathFault { by: self.world.rank, to: peer, is_lasting: false }, error);
    }

    /// Reports that this rank cannot connect to `peer`.
    pub(super) fn report_cut(&mut self, peer: usize, error: &Error) {
        self.report_path_fault(PathFault { by: self.world.rank, to: peer, is_lasting: true }, error);
    }

    /// If the rank at the far end of `path` hears the report, it is alive, and fails the communicator with `error`.
    fn report_path_fault(&mut self, path: PathFault, error: &Error) {
        if self.membership.members().contains(path.to) {
            self.publish(ControlMessage::PathFault { path, error: error.into() });
        }
    }

    /// Answers the probe with this number with how far this rank's collectives have come.
    pub(super) fn report_status(&mut self, probe: u64) {
        let status = RankStatus { probe, entered: self.progress.entered(), completed: self.progress.completed() };
        self.publish(ControlMessage::Status { rank: self.world.rank, status });
    }

    /// Says that `cause` keeps this rank from the communicator, or with `None`, that nothing does.
    pub(super) fn set_absence(&mut self, cause: Option<AbsenceCause>) {
        let rank = self.world.rank;
        let last = self.absence(rank);
        self.progress.set_absent(cause.is_some());
        if last.cause != cause {
            let absence = Absence { version: last.version + 1, entered: self.progress.entered(), cause };
            self.publish(ControlMessage::Absence { rank, absence });
        }
    }
}

/// What this rank notes about its own connections, and tells no other rank.
impl Replica {
    /// Notes that `peer` has the connections that it needs at the start.
    pub fn note_connected(&mut self, peer: usize) {
        if self.unconnected.contains(peer) {
            self.unconnected.remove(peer);
            self.revision += 1;
        }
    }

    /// Adds `peers` to the peers that must be connected at the start. Asking again changes nothing.
    pub(super) fn require_connections(&mut self, peers: RankSet) {
        let added = peers - self.required - overlay::neighbours(self.world);
        if !added.is_empty() {
            self.required |= added;
            self.unconnected |= added;
            self.revision += 1;
        }
    }

    /// Asks the communicator's [`Connections`](super::Connections) to check `paths`.
    pub(super) fn check_paths(&mut self, paths: PathsToCheck) {
        self.paths_to_check.for_cuts |= paths.for_cuts;
        self.paths_to_check.for_large_packets |= paths.for_large_packets;
        self.revision += 1;
    }

    pub(super) fn take_paths_to_check(&mut self) -> PathsToCheck {
        std::mem::take(&mut self.paths_to_check)
    }

    pub(super) fn note_small_packets_passed(&mut self, now: Instant, peer: usize) {
        self.large_packets_missing.entry(peer).or_insert(now);
    }

    pub(super) fn note_large_packets_passed(&mut self, peer: usize) {
        self.large_packets_missing.remove(&peer);
    }
}
