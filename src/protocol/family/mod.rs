//! All the communicators that one rank has made from one join, with the state that they have in common.
//!
//! `answers.rs` tells other ranks where this rank is, and `trouble.rs` decides what a failure in one communicator means
//! for the others. A rank's *original* number is the number that it had in the join.

mod answers;
mod trouble;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use self::answers::ThreadWait;
use self::trouble::OverdueRank;
use super::census::{Census, CensusMessage};
use super::message::ControlMessage;
use super::overlay::ControlDelivery;
use super::peer::ConnectionRoute;
use super::rank_set::RankSet;
use super::replica::Replica;

/// Names a communicator. All its ranks have the same id, and no other communicator has that id.
pub type CommunicatorId = [u8; 16];

pub struct Family {
    /// This rank's original number.
    original: usize,
    delivery: ControlDelivery,
    communicators: BTreeMap<CommunicatorId, Replica>,
    /// The communicators that may have changed since the driver last asked.
    changed: BTreeSet<CommunicatorId>,
    /// The communicators that may have something to send.
    unsent: BTreeSet<CommunicatorId>,

    census: Census,
    /// This rank's long waits, oldest first.
    waits: Vec<ThreadWait>,
    /// The [steps](super::CallProgress::steps) that this rank made in communicators that are now closed.
    closed_steps: u64,
    /// This rank's steps when it last answered a probe.
    reported_steps: u64,

    /// The lost ranks that the communicators have been told of, or have been shrunk to leave out, by original number.
    handled_losses: RankSet,
    overdue: Option<OverdueRank>,

    /// How each rank was last reached, by its original number.
    routes: BTreeMap<usize, ConnectionRoute>,
    /// The ranks that this rank's last dial, in any communicator, failed to reach, by their original numbers.
    unreached: RankSet,
}

/// What is new in one communicator, for this rank's neighbours there.
pub struct UnsentMessages {
    pub id: CommunicatorId,
    pub messages: Vec<ControlMessage>,
}

impl Family {
    /// An empty family for the rank that joined as `original`.
    pub fn new(original: usize, delivery: ControlDelivery) -> Self {
        Self {
            original,
            delivery,
            communicators: BTreeMap::new(),
            changed: BTreeSet::new(),
            unsent: BTreeSet::new(),
            census: Census::default(),
            // The capacity is reserved so that a call that merely waits allocates nothing.
            waits: Vec::with_capacity(4),
            closed_steps: 0,
            reported_steps: 0,
            handled_losses: RankSet::default(),
            overdue: None,
            routes: BTreeMap::new(),
            unreached: RankSet::default(),
        }
    }

    pub fn add(&mut self, id: CommunicatorId, replica: Replica) {
        debug_assert_eq!(replica.lineage.original_of(replica.rank()), self.original);
        let earlier = self.communicators.insert(id, replica);
        debug_assert!(earlier.is_none(), "two communicators have one id");
    }

    pub fn remove(&mut self, id: CommunicatorId) {
        if let Some(replica) = self.communicators.remove(&id) {
            self.closed_steps += replica.progress.steps();
        }
        self.changed.remove(&id);
        self.unsent.remove(&id);
    }

    pub fn replica(&self, id: CommunicatorId) -> &Replica {
        &self.communicators[&id]
    }

    /// The replica of `id`, which from now on counts as one that may have changed and may have something to send.
    pub fn replica_mut(&mut self, id: CommunicatorId) -> &mut Replica {
        self.changed.insert(id);
        self.unsent.insert(id);
        self.communicators.get_mut(&id).expect("a communicator stays in its family for as long as it is used")
    }

    /// The next communicator that may have changed.
    pub fn take_changed(&mut self) -> Option<CommunicatorId> {
        self.changed.pop_first()
    }

    fn ids(&self) -> Vec<CommunicatorId> {
        self.communicators.keys().copied().collect()
    }
}

/// How ranks are reached. What one communicator finds out about a path holds for the others too.
impl Family {
    /// Notes that `peer` of the communicator `id` has been reached by `route`.
    pub(super) fn note_route(&mut self, id: CommunicatorId, peer: usize, route: ConnectionRoute) {
        let original = self.replica(id).lineage.original_of(peer);
        self.routes.insert(original, route);
        self.unreached.remove(original);
    }

    /// Notes that a dial to `peer` of the communicator `id` has failed.
    pub(super) fn note_unreached(&mut self, id: CommunicatorId, peer: usize) {
        let original = self.replica(id).lineage.original_of(peer);
        self.unreached.insert(original);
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

    /// The peers in the communicator `id` to which any communicator of the family has found this rank's path cut.
    pub(super) fn cut_peers(&self, id: CommunicatorId) -> RankSet {
        let mut peers = RankSet::default();
        for replica in self.communicators.values() {
            let Some(path) = replica.fatal_cut() else { continue };
            let far_end = match replica.rank() {
                rank if rank == path.by => path.to,
                rank if rank == path.to => path.by,
                _ => continue,
            };
            if let Some(peer) = self.replica(id).lineage.rank_of(replica.lineage.original_of(far_end)) {
                peers.insert(peer);
            }
        }
        peers
    }

    /// How `peer` is reached. A peer that never has been is taken to be behind a proxy if all other hosts so far were.
    pub(super) fn route(&self, id: CommunicatorId, peer: usize) -> ConnectionRoute {
        let original = self.replica(id).lineage.original_of(peer);
        if let Some(&route) = self.routes.get(&original) {
            return route;
        }
        if self.has_used(ConnectionRoute::Proxied) && !self.has_used(ConnectionRoute::Direct) {
            ConnectionRoute::Proxied
        } else {
            ConnectionRoute::Direct
        }
    }

    fn has_used(&self, route: ConnectionRoute) -> bool {
        self.routes.values().any(|&used| used == route)
    }
}

/// Taking messages in and giving them out.
impl Family {
    /// Records what rank `from` of the communicator `id` says.
    pub fn hear(&mut self, now: Instant, id: CommunicatorId, from: usize, message: ControlMessage) {
        match message {
            ControlMessage::Census(message) => self.hear_census(now, message),
            message => self.replica_mut(id).hear(from, message),
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.census.has_unsent() || self.unsent.iter().any(|id| self.communicators[id].has_unsent())
    }

    /// The new probes and answers, which go to the neighbours in every communicator.
    pub fn take_unsent_census(&mut self) -> Vec<CensusMessage> {
        self.census.take_unsent()
    }

    /// The messages of the next communicator that has any to send.
    pub fn take_unsent(&mut self) -> Option<UnsentMessages> {
        while let Some(id) = self.unsent.pop_first() {
            let messages = self.communicators.get_mut(&id)?.take_unsent();
            if !messages.is_empty() {
                return Some(UnsentMessages { id, messages });
            }
        }
        None
    }

    /// The whole shared state of the communicator `id`, and the census, for a new neighbour.
    pub(super) fn everything(&self, id: CommunicatorId) -> Vec<ControlMessage> {
        let mut messages = self.replica(id).everything();
        messages.extend(self.census.everything().into_iter().map(ControlMessage::Census));
        messages
    }
}
