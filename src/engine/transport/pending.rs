//! Links and pipes that are made when they are first used.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};

use super::pipe::Pipe;
use super::wakeup::Wakeup;
use crate::Transport;
use crate::os::lock;
use crate::protocol::Lane;

/// Wakes the background thread, and has it look at one communicator.
pub type MonitorWaker = Arc<dyn Fn() + Send + Sync>;

/// Where a rank's calls ask for links and pipes, and whoever makes them hands them over.
pub struct Requests<L> {
    state: Mutex<RequestState<L>>,
    /// Indexed by peer. A link is taken away by the endpoint, but a pipe stays here, since any thread may use it.
    pipes: Box<[OnceLock<Box<Pipe>>]>,
    /// Wakes the thread that makes links. A world of threads has none, since all its links are made at the start.
    maker: Option<MonitorWaker>,
    /// Wakes the calls that wait for a link or a pipe.
    pub call_wakeup: Arc<Wakeup>,
}

struct RequestState<L> {
    /// The peer and lane of each request that has been neither met nor given up.
    open: BTreeSet<(usize, Lane)>,
    /// The requests that the maker has yet to hear of.
    new: Vec<(usize, Lane)>,
    /// The links that are made and not yet taken, by peer.
    made: BTreeMap<usize, L>,
    transports: Vec<Option<Transport>>,
}

impl<L> Requests<L> {
    /// `transports` are those that the links are expected to have.
    pub fn new(transports: Vec<Option<Transport>>, maker: Option<MonitorWaker>, call_wakeup: Arc<Wakeup>) -> Arc<Self> {
        let pipes = transports.iter().map(|_| OnceLock::new()).collect();
        let state = RequestState { open: BTreeSet::new(), new: Vec::new(), made: BTreeMap::new(), transports };
        Arc::new(Self { state: Mutex::new(state), pipes, maker, call_wakeup })
    }

    /// How `peer` is reached, or is expected to be.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        lock(&self.state).transports.get(peer).copied().flatten()
    }

    /// Asks for `lane` to `peer`, unless it is ready or has been asked for. A link that has been [taken](Self::take)
    /// must not be asked for again.
    pub fn request(&self, peer: usize, lane: Lane) {
        let mut state = lock(&self.state);
        if self.is_ready(&state, peer, lane) || state.open.contains(&(peer, lane)) {
            return;
        }
        state.open.insert((peer, lane));
        state.new.push((peer, lane));
        drop(state);
        if let Some(wake_maker) = &self.maker {
            wake_maker();
        }
    }

    /// Whether `lane` is ready or may yet be, with something in it from a peer that has gone since.
    pub fn is_coming(&self, peer: usize, lane: Lane) -> bool {
        let state = lock(&self.state);
        state.open.contains(&(peer, lane)) || self.is_ready(&state, peer, lane)
    }

    fn is_ready(&self, state: &RequestState<L>, peer: usize, lane: Lane) -> bool {
        match lane {
            Lane::Collectives => state.made.contains_key(&peer),
            Lane::Transfers => self.pipe(peer).is_some(),
        }
    }

    /// The peer and lane of each request that has been made since the last call.
    pub fn take_new_requests(&self) -> Vec<(usize, Lane)> {
        std::mem::take(&mut lock(&self.state).new)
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
        if was_open || (lane == Lane::Transfers && self.maker.is_some()) {
            self.call_wakeup.wake();
        }
    }

    /// Takes the link to `peer` away, if it is made.
    pub fn take(&self, peer: usize) -> Option<L> {
        lock(&self.state).made.remove(&peer)
    }

    #[inline]
    pub fn pipe(&self, peer: usize) -> Option<&Pipe> {
        self.pipes[peer].get().map(Box::as_ref)
    }
}

/// Stands in for a link that has yet to be made.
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
        if !self.has_asked {
            self.has_asked = true;
            self.requests.request(self.peer, Lane::Collectives);
        }
        let link = self.requests.take(self.peer)?;
        // A call that is about to sleep has not asked the new link's peer to wake it, and so must go round again.
        self.requests.call_wakeup.wake();
        Some(link)
    }

    /// Whether the link may yet be ready, with something in it from a peer that has gone since.
    pub(super) fn is_coming(&self) -> bool {
        self.requests.is_coming(self.peer, Lane::Collectives)
    }
}
