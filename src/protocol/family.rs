//! All the communicators that one rank has made from one join, and what trouble in one means for the others.
//!
//! When a call fails for a lost rank, the communicators that hold that rank fail too. In the rest this rank is *absent*
//! until it uses one of them again: it may never come back, so its peers there wait for it only briefly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::census::{Census, CensusMessage, Wait, Whereabouts};
use super::message::{Absence, AbsenceCause, ControlMessage, Status};
use super::peer::Route;
use super::progress::UNNUMBERED;
use super::rank_set::RankSet;
use super::replica::Replica;
use super::timers::Timers;
use crate::{Error, ErrorKind};

/// The same on all ranks of one communicator, and on no other's.
pub type CommunicatorId = [u8; 16];

/// In this file, a rank's *original* number is the one that it had in the join.
pub struct Family {
    original: usize,
    /// Whether this rank passes on what it hears. Threads need not, since each tells all the others.
    relays: bool,
    communicators: BTreeMap<CommunicatorId, Replica>,
    /// Those that may have changed since the driver last asked, and those that may have something to send.
    changed: BTreeSet<CommunicatorId>,
    unsent: BTreeSet<CommunicatorId>,
    pub(super) census: Census,
    /// This rank's long waits, each with the thread that is in it.
    waits: Vec<(usize, Wait)>,
    /// The steps made in communicators that are closed.
    closed_steps: u64,
    /// This rank's steps when it last answered a probe.
    reported_steps: u64,
    /// The lost ranks that the communicators have been told of, or have been shrunk to leave out.
    mourned: RankSet,
    overdue: Option<Overdue>,
    /// How each rank was last reached, by its original number.
    routes: BTreeMap<usize, Route>,
    /// The ranks that this rank's last dial, in any communicator, failed to reach, by their original numbers.
    unreached: RankSet,
}

/// A rank that was named when a call here timed out.
struct Overdue {
    original: usize,
    /// This rank's steps at the time. Once it has made more, the timeout is past.
    steps: u64,
}

impl Family {
    pub fn new(original: usize, relays: bool) -> Self {
        Self {
            original,
            relays,
            communicators: BTreeMap::new(),
            changed: BTreeSet::new(),
            unsent: BTreeSet::new(),
            census: Census::default(),
            // A call that merely waits allocates nothing.
            waits: Vec::with_capacity(4),
            closed_steps: 0,
            reported_steps: 0,
            mourned: RankSet::default(),
            overdue: None,
            routes: BTreeMap::new(),
            unreached: RankSet::default(),
        }
    }

    pub fn add(&mut self, id: CommunicatorId, replica: Replica) {
        debug_assert_eq!(replica.lineage.members[replica.world.rank], self.original);
        let earlier = self.communicators.insert(id, replica);
        debug_assert!(earlier.is_none(), "two communicators have one id");
    }

    pub fn remove(&mut self, id: CommunicatorId) {
        self.closed_steps += self.communicators.remove(&id).map_or(0, |replica| replica.progress.steps());
        self.changed.remove(&id);
        self.unsent.remove(&id);
    }

    pub fn replica(&self, id: CommunicatorId) -> &Replica {
        &self.communicators[&id]
    }

    pub fn replica_mut(&mut self, id: CommunicatorId) -> &mut Replica {
        self.changed.insert(id);
        self.unsent.insert(id);
        self.communicators.get_mut(&id).expect("a communicator stays in its family for as long as it is used")
    }

    /// The next communicator that may have changed.
    pub fn take_changed(&mut self) -> Option<CommunicatorId> {
        self.changed.pop_first()
    }

    pub(super) fn note_route(&mut self, id: CommunicatorId, peer: usize, route: Route) {
        let original = self.replica(id).lineage.members[peer];
        self.routes.insert(original, route);
        self.unreached.remove(original);
    }

    pub(super) fn note_unreached(&mut self, id: CommunicatorId, peer: usize) {
        self.unreached.insert(self.replica(id).lineage.members[peer]);
    }

    /// Has the communicator `id` count as connected only once this rank has reached the members that it last could not.
    ///
    /// A cut may have shown in a child alone. A shrink that did not look for it would keep both of its ends.
    pub(super) fn retry_unreached(&mut self, id: CommunicatorId) {
        let lineage = &self.replica(id).lineage;
        let peers: RankSet = self.unreached.iter().filter_map(|original| lineage.rank_of(original)).collect();
        if !peers.is_empty() {
            self.replica_mut(id).require_connections(peers);
        }
    }

    /// How `peer` is reached. For one that never has been, it is a proxy if every other host so far was behind one.
    pub(super) fn route(&self, id: CommunicatorId, peer: usize) -> Route {
        let has_seen = |route| self.routes.values().any(|&seen| seen == route);
        match self.routes.get(&self.replica(id).lineage.members[peer]) {
            Some(&route) => route,
            None if has_seen(Route::Proxied) && !has_seen(Route::Direct) => Route::Proxied,
            None => Route::Direct,
        }
    }
}

/// Hearing and passing on.
impl Family {
    /// Records what rank `from` of the communicator `id` says.
    pub fn hear(&mut self, now: Instant, id: CommunicatorId, from: usize, message: ControlMessage) {
        match message {
            ControlMessage::Census(message) => self.hear_census(now, message),
            message => self.replica_mut(id).hear(from, message),
        }
    }

    pub fn hear_census(&mut self, now: Instant, message: CensusMessage) {
        self.merge_census(now, message, self.relays);
    }

    pub fn has_unsent(&self) -> bool {
        self.census.has_unsent() || self.unsent.iter().any(|id| self.communicators[id].has_unsent())
    }

    /// What is new for the neighbours in every communicator.
    pub fn take_unsent_census(&mut self) -> Vec<CensusMessage> {
        self.census.take_unsent()
    }

    /// What is new for the neighbours in one communicator, until there is no more.
    pub fn take_unsent(&mut self) -> Option<(CommunicatorId, Vec<ControlMessage>)> {
        while let Some(id) = self.unsent.pop_first() {
            let messages = self.communicators.get_mut(&id)?.take_unsent();
            if !messages.is_empty() {
                return Some((id, messages));
            }
        }
        None
    }

    /// All that is known, for a new neighbour in the communicator `id`.
    pub fn everything(&self, id: CommunicatorId) -> Vec<ControlMessage> {
        let census = self.census.everything().into_iter().map(ControlMessage::Census);
        self.replica(id).everything().into_iter().chain(census).collect()
    }
}

/// Where this rank is.
impl Family {
    /// Records that `thread` has long been in `wait` on the communicator `id`, or that it is in none there.
    pub fn set_wait(&mut self, thread: usize, id: CommunicatorId, wait: Option<Wait>) {
        self.waits.retain(|(waiter, old)| *waiter != thread || old.communicator != id);
        self.waits.extend(wait.map(|wait| (thread, wait)));
    }

    pub fn is_waiting(&self, thread: usize, id: CommunicatorId) -> bool {
        self.waits.iter().any(|(waiter, wait)| *waiter == thread && wait.communicator == id)
    }

    /// The wait that most likely holds this rank up, among those that pass `filter`. A send or a receive may have been
    /// left to wait in the background, so a collective comes first, and then the latest.
    pub(super) fn main_wait(&self, filter: impl Fn(&Wait) -> bool) -> Option<Wait> {
        self.waits.iter().rev().map(|&(_, wait)| wait).filter(filter).min_by_key(|wait| wait.number == UNNUMBERED)
    }

    fn steps(&self) -> u64 {
        self.closed_steps + self.communicators.values().map(|replica| replica.progress.steps()).sum::<u64>()
    }

    /// Has every rank answer a round later than `after`, and returns that round. Ranks reach their deadlines together
    /// and every answer goes to all, so a round that has only just begun serves.
    pub(super) fn probe(&mut self, now: Instant, id: CommunicatorId, after: u64) -> u64 {
        let round = self.census.round();
        if round <= after || !self.census.is_fresh(now, self.replica(id).timers.answer / 8) {
            self.merge_census(now, CensusMessage::Probe { round: round.saturating_add(1) }, true);
        }
        self.census.round()
    }

    fn merge_census(&mut self, now: Instant, message: CensusMessage, is_to_send: bool) {
        let round = self.census.round();
        self.census.merge(now, message, is_to_send);
        if self.census.round() != round {
            self.answer_probe(now);
        }
    }

    fn answer_probe(&mut self, now: Instant) {
        let round = self.census.round();
        let last = self.census.whereabouts(self.original);
        let steps = self.steps();
        let has_moved = std::mem::replace(&mut self.reported_steps, steps) != steps;
        let wait = self.main_wait(|_| true);
        let whereabouts = Whereabouts {
            round,
            moved_after: if has_moved { last.round } else { last.moved_after },
            wait,
            loses_large_packets: wait.is_some_and(|wait| self.loses_large_packets(now, wait)),
        };
        self.census.merge(now, CensusMessage::Answer { original: self.original, whereabouts }, true);
        for id in self.ids() {
            let replica = self.replica_mut(id);
            let progress = &replica.progress;
            let status = Status { round, entered: progress.entered(), completed: progress.completed() };
            replica.publish(ControlMessage::Status { rank: replica.world.rank, status });
        }
    }

    fn loses_large_packets(&self, now: Instant, wait: Wait) -> bool {
        let replica = self.replica(wait.communicator);
        let missing_since = replica.lineage.rank_of(wait.awaited).and_then(|it| replica.large_packets_missing.get(&it));
        missing_since.is_some_and(|&since| now > since + Timers::LARGE_PACKET_DELAY)
    }

    fn ids(&self) -> Vec<CommunicatorId> {
        self.communicators.keys().copied().collect()
    }
}

/// Trouble in a related communicator.
impl Family {
    /// The one place where the failure of a call reaches the related communicators.
    pub fn note_failed_call(&mut self, id: CommunicatorId) {
        let replica = self.replica(id);
        // Whatever a communicator has to say once it has been shrunk is old news.
        let (Some(failure), false) = (replica.failure(), replica.membership.has_called()) else { return };
        if failure.error.kind() == ErrorKind::Timeout
            && let Some(&original) = failure.error.rank().and_then(|rank| replica.lineage.members.get(rank))
        {
            self.overdue = Some(Overdue { original, steps: self.steps() });
        } else if let Some(lost) = lost_original(replica)
            && !self.mourned.contains(lost)
        {
            self.mourned.insert(lost);
            self.spread_loss(lost);
        }
    }

    fn spread_loss(&mut self, lost: usize) {
        for id in self.working() {
            let replica = self.replica_mut(id);
            let member = replica.lineage.rank_of(lost);
            match member.map(|rank| (rank, replica.how_gone(rank))) {
                Some((rank, Some(departure))) if departure.is_loss() => replica.fail(&departure.error(rank)),
                Some((rank, None)) => {
                    let predicate = "is lost, as a related communicator has seen";
                    replica.fail(&Error::of_rank(ErrorKind::RankLost, rank, predicate));
                }
                _ => set_absence(replica, Some(AbsenceCause::Lost(lost))),
            }
        }
    }

    /// The member of `id` that this rank's last call, in any communicator, timed out on.
    pub(super) fn overdue_member(&self, id: CommunicatorId) -> Option<usize> {
        let overdue = self.overdue.as_ref().filter(|overdue| overdue.steps == self.steps())?;
        self.replica(id).lineage.rank_of(overdue.original)
    }

    /// Called as `id` starts to shrink, which a rank that waits in a communicator of its members would never do.
    pub(super) fn be_absent_from_children(&mut self, id: CommunicatorId) {
        let parent = self.replica(id);
        let cause = lost_original(parent).map_or(AbsenceCause::Shrinking, AbsenceCause::Lost);
        let members: RankSet = parent.lineage.members.iter().copied().collect();
        for id in self.working() {
            let replica = self.replica_mut(id);
            let is_child = replica.lineage.members.iter().all(|&original| members.contains(original));
            set_absence(replica, is_child.then_some(cause));
        }
    }

    /// Called once `id` has shrunk to leave out `excluded`. Their loss is then no news to any communicator.
    pub(super) fn note_shrunk(&mut self, id: CommunicatorId, excluded: RankSet) {
        let members = &self.replica(id).lineage.members;
        self.mourned |= excluded.iter().filter_map(|rank| members.get(rank).copied()).collect();
        self.overdue = None;
    }

    /// Called when this rank uses a communicator again.
    pub fn end_absences(&mut self) {
        for id in self.ids() {
            set_absence(self.replica_mut(id), None);
        }
    }

    /// The communicators that have not failed.
    fn working(&self) -> Vec<CommunicatorId> {
        let working = self.communicators.iter().filter(|(_, replica)| replica.failure().is_none());
        working.map(|(&id, _)| id).collect()
    }
}

/// The original number of the lost rank that a communicator failed for, if it did.
fn lost_original(replica: &Replica) -> Option<usize> {
    let failure = &replica.failure().filter(|failure| failure.error.kind() == ErrorKind::RankLost)?.error;
    match failure.rank() {
        // The error may name one end of a broken connection, which lives on and may have left since.
        Some(rank) => replica.how_gone(rank)?.is_loss().then(|| replica.lineage.members[rank]),
        None => replica.absences().find_map(|(_, absence)| match absence.cause {
            Some(AbsenceCause::Lost(original)) => Some(original),
            _ => None,
        }),
    }
}

fn set_absence(replica: &mut Replica, cause: Option<AbsenceCause>) {
    let rank = replica.world.rank;
    let last = replica.absence(rank);
    replica.progress.set_absent(cause.is_some());
    if last.cause != cause {
        let absence = Absence { version: last.version + 1, entered: replica.progress.entered(), cause };
        replica.publish(ControlMessage::Absence { rank, absence });
    }
}
