//! Links and pipes that are made when they are first used.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};

use super::pipe::Pipe;
use super::wakeup::Wakeup;
use crate::Transport;
use crate::os::lock;
use crate::protocol::Lane;

/// Has the background thread look at one communicator.
pub type Nudge = Arc<dyn Fn() + Send + Sync>;

/// Where a rank's calls ask for links and pipes, and whoever makes them hands them over.
pub struct Requests<L> {
    state: Mutex<Ledger<L>>,
    /// By peer. A pipe stays here, since any thread may use it.
    pipes: Box<[OnceLock<Box<Pipe>>]>,
    /// Wakes the thread that makes links. Threads have all theirs from the start.
    maker: Option<Nudge>,
    /// Wakes the calls that wait for one.
    pub user: Arc<Wakeup>,
}

struct Ledger<L> {
    /// The requests that have been neither met nor given up, and those that the maker has yet to hear of.
    open: BTreeSet<(usize, Lane)>,
    unheard: Vec<(usize, Lane)>,
    made: BTreeMap<usize, L>,
    transports: Vec<Option<Transport>>,
}

impl<L> Requests<L> {
    /// `transports` are those that the links are expected to have.
    pub fn new(transports: Vec<Option<Transport>>, maker: Option<Nudge>, user: Arc<Wakeup>) -> Arc<Self> {
        let pipes = transports.iter().map(|_| OnceLock::new()).collect();
        let ledger = Ledger { open: BTreeSet::new(), unheard: Vec::new(), made: BTreeMap::new(), transports };
        Arc::new(Self { state: Mutex::new(ledger), pipes, maker, user })
    }

    /// How `peer` is reached, or is expected to be.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        lock(&self.state).transports.get(peer).copied().flatten()
    }

    /// Asks for `lane` to `peer`. A link must not have been taken.
    pub fn request(&self, peer: usize, lane: Lane) {
        let mut state = lock(&self.state);
        if self.is_ready(&state, peer, lane) || !state.open.insert((peer, lane)) {
            return;
        }
        state.unheard.push((peer, lane));
        drop(state);
        self.maker.iter().for_each(|nudge| nudge());
    }

    /// Whether `lane` is ready or may yet be, with something in it from a peer that has gone since.
    pub fn is_coming(&self, peer: usize, lane: Lane) -> bool {
        let state = lock(&self.state);
        state.open.contains(&(peer, lane)) || self.is_ready(&state, peer, lane)
    }

    fn is_ready(&self, state: &Ledger<L>, peer: usize, lane: Lane) -> bool {
        match lane {
            Lane::Collectives => state.made.contains_key(&peer),
            Lane::Transfers => self.pipe(peer).is_some(),
        }
    }

    pub fn take_unheard(&self) -> Vec<(usize, Lane)> {
        std::mem::take(&mut lock(&self.state).unheard)
    }

    /// Hands over a link, which either end may have asked for.
    pub(super) fn deliver(&self, peer: usize, link: L, transport: Option<Transport>) {
        let mut state = lock(&self.state);
        state.made.insert(peer, link);
        state.transports[peer] = transport;
        drop(state);
        self.close_request(peer, Lane::Collectives);
    }

    pub(super) fn deliver_pipe(&self, peer: usize, pipe: Pipe) {
        self.pipes[peer].get_or_init(|| Box::new(pipe));
        self.close_request(peer, Lane::Transfers);
    }

    /// Ends a request. If it was not met, the control channel says why.
    pub fn close_request(&self, peer: usize, lane: Lane) {
        let was_open = lock(&self.state).open.remove(&(peer, lane));
        // A waiting call also reads ahead in the pipes that it has not asked for.
        if was_open || lane == Lane::Transfers && self.maker.is_some() {
            self.user.wake();
        }
    }

    pub fn take(&self, peer: usize) -> Option<L> {
        lock(&self.state).made.remove(&peer)
    }

    #[inline]
    pub fn pipe(&self, peer: usize) -> Option<&Pipe> {
        self.pipes[peer].get().map(Box::as_ref)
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
            self.requests.request(self.peer, Lane::Collectives);
        }
        // A call that is about to sleep has not asked the new link's peer to wake it, and so must go round again.
        self.requests.take(self.peer).inspect(|_| self.requests.user.wake())
    }

    /// Whether the link may yet be ready, with something in it from a peer that has gone since.
    pub(super) fn is_coming(&self) -> bool {
        self.requests.is_coming(self.peer, Lane::Collectives)
    }
}
