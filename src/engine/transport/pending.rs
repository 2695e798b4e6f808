//! A link that is made when it is first used.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::wakeup::Wakeup;
use crate::Transport;
use crate::os::{Doorbell, lock};

/// Where a rank's calls ask for links, and its background thread hands over those that it has made.
pub struct Requests<L> {
    state: Mutex<Ledger<L>>,
    /// Wakes the thread that makes links.
    maker: Arc<Doorbell>,
    /// Wakes the call that waits for one.
    user: Arc<Wakeup>,
}

struct Ledger<L> {
    requested: BTreeSet<usize>,
    made: BTreeMap<usize, L>,
    transports: Vec<Option<Transport>>,
}

impl<L> Requests<L> {
    /// `transports` are those that the links are expected to have.
    pub fn new(transports: Vec<Option<Transport>>, maker: Arc<Doorbell>, user: Arc<Wakeup>) -> Arc<Self> {
        let state = Mutex::new(Ledger { requested: BTreeSet::new(), made: BTreeMap::new(), transports });
        Arc::new(Self { state, maker, user })
    }

    /// How `peer` is reached, or is expected to be.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        lock(&self.state).transports.get(peer).copied().flatten()
    }

    /// Asks for a link to `peer`, which must not have been taken.
    pub fn request(&self, peer: usize) {
        let mut state = lock(&self.state);
        if !state.made.contains_key(&peer) && state.requested.insert(peer) {
            self.maker.ring();
        }
    }

    pub fn requested(&self) -> BTreeSet<usize> {
        lock(&self.state).requested.clone()
    }

    /// Hands over a link, which either end may have asked for.
    pub fn deliver(&self, peer: usize, link: L, transport: Option<Transport>) {
        let mut state = lock(&self.state);
        state.requested.remove(&peer);
        state.made.insert(peer, link);
        state.transports[peer] = transport;
        self.user.wake();
    }

    /// Ends the request for a link that cannot be made. The control channel says why.
    pub fn give_up(&self, peer: usize) {
        lock(&self.state).requested.remove(&peer);
        self.user.wake();
    }

    pub fn take(&self, peer: usize) -> Option<L> {
        lock(&self.state).made.remove(&peer)
    }
}

pub struct PendingLink<L> {
    requests: Arc<Requests<L>>,
    peer: usize,
    pub(super) piece: usize,
    has_asked: bool,
}

impl<L> PendingLink<L> {
    /// `piece` is the longest message that the link will take.
    pub fn new(requests: Arc<Requests<L>>, peer: usize, piece: usize) -> Self {
        Self { requests, peer, piece, has_asked: false }
    }

    pub(super) fn transport(&self) -> Option<Transport> {
        self.requests.transport(self.peer)
    }

    /// The link, if it is ready. The first call asks for it.
    pub(super) fn poll(&mut self) -> Option<L> {
        if !std::mem::replace(&mut self.has_asked, true) {
            self.requests.request(self.peer);
        }
        // A call that is about to sleep has not asked the new link's peer to wake it, and so must go round again.
        self.requests.take(self.peer).inspect(|_| self.requests.user.wake())
    }

    /// Whether the link may yet be ready, with something in it from a peer that has gone since.
    pub(super) fn is_coming(&self) -> bool {
        let state = lock(&self.requests.state);
        state.requested.contains(&self.peer) || state.made.contains_key(&self.peer)
    }
}
