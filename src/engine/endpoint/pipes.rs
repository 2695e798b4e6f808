//! What a rank's sends and receives share, from any thread.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::bystanders::Places;
use super::notes::Waits;
use crate::engine::transport::LinkRequests;
use crate::operation::{Call, Note};
use crate::os::lock;

/// The most that a rank takes in of sends that it has yet to receive.
const MOST_READ_AHEAD: usize = 1 << 20;
/// How much of that is read at a time.
const READ_AHEAD_PIECE: usize = 32 << 10;

pub struct Pipes {
    pub requests: Arc<LinkRequests>,
    pub waits: Arc<Waits>,
    /// Whether a wait starts by spinning.
    pub spins: bool,
    /// How much more may be read ahead.
    pub allowance: AtomicUsize,
    /// For each peer, of receives and of sends.
    lines: Box<[[Line; 2]]>,
    passage: Mutex<Box<[u8]>>,
}

/// The calls that use one direction of a pipe, which take it in the order in which they came.
///
/// A call that joins then reads `served`, and one that leaves then reads `joined`, so every access is `SeqCst`.
#[derive(Default)]
pub struct Line {
    joined: AtomicU64,
    served: AtomicU64,
}

impl Line {
    /// Returns the call's place.
    pub fn join(&self) -> u64 {
        self.joined.fetch_add(1, Ordering::SeqCst)
    }

    pub fn is_at(&self, place: u64) -> bool {
        self.served.load(Ordering::SeqCst) == place
    }

    /// Says whether another call waits. A call that fails need not leave, since no later one runs.
    pub fn leave(&self) -> bool {
        self.served.fetch_add(1, Ordering::SeqCst) + 1 < self.joined.load(Ordering::SeqCst)
    }
}

impl Pipes {
    pub fn new(requests: Arc<LinkRequests>, ranks: usize, spins: bool) -> Self {
        Self {
            requests,
            waits: Arc::new(Waits::new(ranks)),
            spins,
            allowance: AtomicUsize::new(MOST_READ_AHEAD),
            lines: (0..ranks).map(|_| Default::default()).collect(),
            passage: Mutex::new(vec![0; READ_AHEAD_PIECE].into()),
        }
    }

    pub fn line(&self, peer: usize, is_send: bool) -> &Line {
        &self.lines[peer][usize::from(is_send)]
    }

    pub fn next_places(&self) -> Places {
        self.lines.iter().map(|lines| lines.each_ref().map(|line| line.joined.load(Ordering::SeqCst))).collect()
    }

    /// For a call that is about to sleep. The peer that it waits for may be held up in a send to this rank, which is to
    /// be received later, so this makes room for that.
    pub fn read_ahead(&self) {
        let mut passage = lock(&self.passage);
        for pipe in (0..self.lines.len()).filter_map(|peer| self.requests.pipe(peer)) {
            // A reader that is in use has a receive to read for.
            if let Some(mut reader) = pipe.reader.try_take() {
                reader.read_ahead(&self.allowance, &mut passage);
                pipe.reader.give_back(reader, &self.requests.user);
            }
        }
    }

    /// The note that goes to `peer` ahead of a collective on NCCL, if this rank has sent to it on NCCL since the last.
    pub fn take_nccl_note(&self, peer: usize) -> Option<Note> {
        let (last, count) = lock(&self.requests.pipe(peer)?.nccl_send).take()?;
        Some(Note::Sent { last, count })
    }

    /// Whether this rank has received all the `count` sends that `peer` has made to it on NCCL.
    pub fn has_received(&self, peer: usize, count: u64) -> bool {
        self.requests.pipe(peer).is_some_and(|pipe| pipe.nccl_receives.load(Ordering::Relaxed) >= count)
    }

    /// Counts a send or a receive that NCCL carries.
    pub fn count_on_nccl(&self, peer: usize, call: Call, is_send: bool) {
        let Some(pipe) = self.requests.pipe(peer) else { return };
        // Relaxed: calls on NCCL are checked one after another.
        if is_send {
            *lock(&pipe.nccl_send) = Some((call, pipe.nccl_sends.fetch_add(1, Ordering::Relaxed) + 1));
        } else {
            pipe.nccl_receives.fetch_add(1, Ordering::Relaxed);
        }
    }
}
