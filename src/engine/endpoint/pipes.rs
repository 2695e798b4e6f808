//! The state that all of a rank's sends and receives share, whichever threads they run on.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::notes::Waits;
use super::queued_calls::NextPlaces;
use crate::engine::plan::READ_AHEAD_BYTES;
use crate::engine::transport::{LinkDirection, LinkRequests, Pipe};
use crate::operation::{Call, Note};
use crate::os::lock;
use crate::protocol::Lane;

/// How many bytes are read ahead at a time.
const READ_AHEAD_PIECE: usize = 32 << 10;

/// A rank's pipes to its peers, and the order in which its calls use them.
pub struct Pipes {
    requests: Arc<LinkRequests>,
    pub waits: Arc<Waits>,
    spins: bool,
    /// How many more bytes may be read ahead, over all pipes.
    allowance: AtomicUsize,
    /// Indexed by peer, and then by [`LinkDirection`].
    orders: Box<[[CallOrder; 2]]>,
    read_ahead_buffer: Mutex<Box<[u8]>>,
}

/// Gives one direction of a pipe to the calls that want it in the order in which they came, as a ticket lock does.
///
/// A call that joins then reads `served`, and one that leaves then reads `joined`. One of the two must see the other's
/// write, so every access is `SeqCst`.
#[derive(Default)]
pub(super) struct CallOrder {
    /// How many calls have taken a place.
    joined: AtomicU64,
    /// How many calls have left, which is also the place whose turn it is.
    served: AtomicU64,
}

impl CallOrder {
    /// Takes the next place, and returns it.
    pub fn join(&self) -> u64 {
        self.joined.fetch_add(1, Ordering::SeqCst)
    }

    pub fn is_turn_of(&self, place: u64) -> bool {
        self.served.load(Ordering::SeqCst) == place
    }

    /// Ends the current call's turn, and returns whether another call waits. A call that fails need not leave, since
    /// no later one runs.
    pub fn leave(&self) -> bool {
        let next_place = self.served.fetch_add(1, Ordering::SeqCst) + 1;
        let joined = self.joined.load(Ordering::SeqCst);
        debug_assert!(next_place <= joined, "a call left that had not joined");
        next_place < joined
    }

    fn next_place(&self) -> u64 {
        self.joined.load(Ordering::SeqCst)
    }
}

impl Pipes {
    /// `spins` says whether a wait starts by spinning.
    pub fn new(requests: Arc<LinkRequests>, ranks: usize, spins: bool) -> Self {
        Self {
            requests,
            waits: Arc::new(Waits::new(ranks)),
            spins,
            allowance: AtomicUsize::new(READ_AHEAD_BYTES),
            orders: (0..ranks).map(|_| Default::default()).collect(),
            read_ahead_buffer: Mutex::new(vec![0; READ_AHEAD_PIECE].into()),
        }
    }

    /// Whether a wait starts by spinning.
    #[inline]
    pub(super) fn spins(&self) -> bool {
        self.spins
    }

    /// The pipe to `peer`, if it has been made.
    #[inline]
    pub(super) fn pipe(&self, peer: usize) -> Option<&Pipe> {
        self.requests.pipe(peer)
    }

    /// Asks for the pipe to `peer` to be made, unless it has been.
    #[inline]
    pub(super) fn request(&self, peer: usize) {
        if self.pipe(peer).is_none() {
            self.requests.request(peer, Lane::Transfers);
        }
    }

    /// Whether the pipe to `peer` is made or may yet be.
    pub(super) fn is_coming(&self, peer: usize) -> bool {
        self.requests.is_coming(peer, Lane::Transfers)
    }

    pub(super) fn order(&self, peer: usize, direction: LinkDirection) -> &CallOrder {
        &self.orders[peer][direction as usize]
    }

    pub(super) fn next_places(&self) -> NextPlaces {
        self.orders.iter().map(|orders| orders.each_ref().map(CallOrder::next_place)).collect()
    }

    #[inline]
    pub(super) fn read_ahead_allowance(&self) -> &AtomicUsize {
        &self.allowance
    }

    /// Empties the incoming pipes, as far as the allowance goes, for a call that is about to sleep. The peer that the
    /// call waits for may be held up by a full pipe, in a send that this rank will receive only later.
    pub(super) fn read_ahead(&self) {
        let mut buffer = lock(&self.read_ahead_buffer);
        for pipe in (0..self.orders.len()).filter_map(|peer| self.pipe(peer)) {
            // A reader that is in use has a receive to read for.
            if let Some(mut reader) = pipe.reader().try_take() {
                reader.read_ahead(&self.allowance, &mut buffer);
                pipe.reader().give_back(reader, &self.requests.call_wakeup);
            }
        }
    }

    /// The note that goes to `peer` ahead of a collective on NCCL, if this rank has sent to that peer on NCCL since the
    /// last such note.
    pub(super) fn take_nccl_note(&self, peer: usize) -> Option<Note> {
        self.pipe(peer)?.nccl_counts().take_note()
    }

    /// Whether this rank has received all the `count` sends that `peer` has made to it on NCCL.
    pub(super) fn has_received(&self, peer: usize, count: u64) -> bool {
        self.pipe(peer).is_some_and(|pipe| pipe.nccl_counts().receives() >= count)
    }

    /// Counts a send or a receive that NCCL carries.
    pub(super) fn count_on_nccl(&self, peer: usize, call: Call, direction: LinkDirection) {
        let Some(pipe) = self.pipe(peer) else { return };
        match direction {
            LinkDirection::Send => pipe.nccl_counts().count_send(call),
            LinkDirection::Receive => pipe.nccl_counts().count_receive(),
        }
    }
}
