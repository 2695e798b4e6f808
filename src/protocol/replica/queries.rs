//! Reads a replica.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{KnownFailure, Replica};
use crate::Error;
use crate::protocol::ballot::Membership;
use crate::protocol::lineage::Lineage;
use crate::protocol::message::{Absence, Departure, PathFault, RankStatus, SubgroupCalls};
use crate::protocol::rank_set::RankSet;
use crate::protocol::timers::Timers;

impl Replica {
    /// This rank's number in the communicator.
    pub fn rank(&self) -> usize {
        self.world.rank
    }

    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    /// A count of the changes that may end a call: failures, absences and departures.
    pub fn alarms(&self) -> u64 {
        self.alarms
    }

    /// A count of all changes.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn failure(&self) -> Option<&KnownFailure> {
        self.failure.as_ref()
    }

    /// The ranks that a shrink will leave out.
    pub fn excluded(&self) -> RankSet {
        self.membership.excluded()
    }

    pub(in crate::protocol) fn membership(&self) -> &Membership {
        &self.membership
    }

    /// How far the collectives of `rank` had come at the last probe that it answered.
    pub(in crate::protocol) fn status(&self, rank: usize) -> RankStatus {
        self.statuses.get(&rank).copied().unwrap_or_default()
    }

    pub(super) fn absence(&self, rank: usize) -> Absence {
        self.absences.get(&rank).copied().unwrap_or_default()
    }

    /// Each rank that has ever been absent, with its latest report.
    pub(in crate::protocol) fn absences(&self) -> impl Iterator<Item = (usize, Absence)> {
        self.absences.iter().map(|(&rank, &absence)| (rank, absence))
    }

    /// The latest use of each list of members in `subgroup`.
    pub(in crate::protocol) fn subgroups(&self) -> &BTreeMap<Vec<usize>, SubgroupCalls> {
        &self.subgroups
    }
}

/// Connections and paths.
impl Replica {
    /// Whether `peer` has the connections that it needs at the start, if it needs any.
    pub fn is_connected_to(&self, peer: usize) -> bool {
        !self.unconnected.contains(peer)
    }

    /// The peers that must be connected before the communicator can be used, and are not yet.
    pub(in crate::protocol) fn unconnected(&self) -> RankSet {
        self.unconnected
    }

    /// The peers that must be connected at the start though they are no neighbours.
    pub(in crate::protocol) fn required(&self) -> RankSet {
        self.required
    }

    /// The error, if this rank could not make a connection by its own fault.
    pub(in crate::protocol) fn shortage(&self) -> Option<&Error> {
        self.shortage.as_ref()
    }

    /// The pairs that cannot connect again, each with the error that its reporter gave.
    pub(in crate::protocol) fn cuts(&self) -> impl Iterator<Item = (PathFault, Error)> {
        let lasting = self.path_faults.iter().filter(|(path, _)| path.is_lasting);
        lasting.map(|(&path, error)| (path, error.clone().into()))
    }

    /// The cut that has failed this communicator. A cut does that only once its far end has shown that it is alive.
    pub(in crate::protocol) fn fatal_cut(&self) -> Option<PathFault> {
        let failure = self.failure()?.error.to_string();
        self.cuts().find(|(_, error)| error.to_string() == failure).map(|(path, _)| path)
    }

    /// Whether a small packet has come back from `peer`, and the large packet that followed it is overdue.
    pub(in crate::protocol) fn loses_large_packets(&self, now: Instant, peer: usize) -> bool {
        self.large_packets_missing.get(&peer).is_some_and(|&since| now > since + Timers::LARGE_PACKET_DELAY)
    }
}

/// The ranks that have gone.
impl Replica {
    /// The ranks that have gone, grouped by how. A rank with several reports is listed under the best informed.
    pub(in crate::protocol) fn departures(&self) -> impl Iterator<Item = (Departure, RankSet)> {
        let mut listed = RankSet::default();
        self.departures.iter().filter_map(move |(&departure, &ranks)| {
            let unlisted = ranks - listed;
            listed |= ranks;
            if unlisted.is_empty() { None } else { Some((departure, unlisted)) }
        })
    }

    /// The peers that have not gone.
    pub(in crate::protocol) fn present(&self) -> RankSet {
        self.departures.values().fold(RankSet::peers_in(self.world), |present, &gone| present - gone)
    }

    /// The ranks that are certain to take no further part.
    pub(in crate::protocol) fn ended(&self) -> RankSet {
        let mut ended = RankSet::default();
        for (departure, &ranks) in &self.departures {
            if departure.is_proven() {
                ended |= ranks;
            }
        }
        ended
    }

    /// The best informed report of how `rank` went, if it has gone.
    pub(in crate::protocol) fn how_gone(&self, rank: usize) -> Option<Departure> {
        self.departures().find(|(_, ranks)| ranks.contains(rank)).map(|(departure, _)| departure)
    }

    /// The error that says how `rank` went, if it has gone.
    pub fn departure(&self, rank: usize) -> Option<Error> {
        self.how_gone(rank).map(|departure| departure.error(rank))
    }

    /// The error that names a rank that was seen to go without closing its communicator, if any rank was.
    pub fn lost(&self) -> Option<Error> {
        let (departure, ranks) = self.departures().find(|(departure, _)| departure.is_loss())?;
        ranks.first().map(|rank| departure.error(rank))
    }
}
