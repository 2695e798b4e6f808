//! Short messages that go ahead of a call's own: the text of a label, who kept a rank waiting, and which sends
//! NCCL has been given.
//!
//! A label's text goes over each link once, so that a rank that finds a mismatch can show the peer's label.
//!
//! A rank often waits for a neighbour that is itself waiting. So one that was held up says by whom, and its peers put
//! their own waits down to that rank. It also tells that rank, now and then, how long it has waited for it.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::memory::Span;
use crate::operation::{Call, LabelHash, Note, World};

/// The shortest wait, in nanoseconds, beside which a note to other peers costs nothing.
const WORTH_PASSING_ON: u64 = 1_000_000;
/// How much waiting for one rank adds up before that rank is told.
const WORTH_REPORTING: u64 = 10_000_000;
/// Past this many, labels are told afresh.
const MAX_TOLD: usize = 1 << 14;

/// How long a rank has waited, in nanoseconds. Any thread may add to it or read it.
// Every call reads it, so it shares its cache lines with nothing.
#[repr(align(128))]
pub struct Waits {
    total: AtomicU64,
    by_rank: Box<[AtomicU64]>,
}

impl Waits {
    pub(super) fn new(ranks: usize) -> Self {
        Self { total: AtomicU64::new(0), by_rank: (0..ranks).map(|_| AtomicU64::new(0)).collect() }
    }

    /// Counts a wait for `peer` in a send or a receive.
    pub(super) fn add(&self, waited: Duration, peer: usize) {
        self.total.fetch_add(waited.as_nanos() as u64, Relaxed);
        self.by_rank[peer].fetch_add(waited.as_nanos() as u64, Relaxed);
    }

    #[inline]
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// How long this rank has waited for each other. Its own entry is the longest that a peer has waited for it.
    pub fn by_rank(&self) -> Vec<Duration> {
        self.by_rank.iter().map(|waited| Duration::from_nanos(waited.load(Relaxed))).collect()
    }
}

/// A wait within the collective `number`, and the rank that it is put down to.
#[derive(Clone, Copy, Default)]
struct Delay {
    number: u64,
    rank: usize,
    nanoseconds: u64,
}

#[derive(Clone, Copy, Default)]
struct PeerNotes {
    /// Time waited for this peer that it has not been told of.
    unreported: u64,
    /// Time that it says it has waited for this rank.
    reported: u64,
    /// The last delay that it passed on.
    its_delay: Delay,
    /// The number of the collective whose delay it was last told of.
    told_delay: u64,
}

pub(super) struct Notes {
    waits: Arc<Waits>,
    /// A peer's send on NCCL that the running collective has overtaken.
    pub overtaken: Option<(usize, Call)>,
    rank: usize,
    peers: Box<[PeerNotes]>,
    told_labels: BTreeSet<(usize, LabelHash)>,
    /// The step that is running: how long it has waited, and for whom last.
    stalled: (u64, usize),
    /// The longest delay of the latest collective that had one worth passing on.
    delay: Delay,
}

impl Notes {
    pub fn new(World { rank, ranks }: World, waits: Arc<Waits>) -> Self {
        Self {
            waits,
            overtaken: None,
            rank,
            peers: vec![PeerNotes::default(); ranks].into(),
            told_labels: BTreeSet::new(),
            stalled: (0, rank),
            delay: Delay::default(),
        }
    }

    /// Counts more of the running step's wait. `peer` is one that it still waits for, if that is known.
    pub fn add_wait(&mut self, waited: Duration, peer: Option<usize>) {
        let nanoseconds = waited.as_nanos() as u64;
        self.waits.total.fetch_add(nanoseconds, Relaxed);
        self.stalled = (self.stalled.0 + nanoseconds, peer.unwrap_or(self.stalled.1));
    }

    /// Puts a step's wait down to the peer that came last, or to whoever held that peer up.
    #[inline]
    pub fn end_step(&mut self, number: u64) {
        if self.stalled.0 != 0 {
            self.attribute_wait(number);
        }
    }

    #[inline(never)]
    fn attribute_wait(&mut self, number: u64) {
        let (waited, peer) = (take(&mut self.stalled.0), self.stalled.1);
        let theirs = take(&mut self.peers[peer].its_delay);
        let passed_on = if theirs.number == number { theirs.nanoseconds.min(waited) } else { 0 };
        for (rank, nanoseconds) in [(theirs.rank, passed_on), (peer, waited - passed_on)] {
            if rank == self.rank || nanoseconds == 0 {
                continue;
            }
            self.waits.by_rank[rank].fetch_add(nanoseconds, Relaxed);
            self.peers[rank].unreported += nanoseconds;
            let is_longest = self.delay.number != number || nanoseconds > self.delay.nanoseconds;
            if nanoseconds >= WORTH_PASSING_ON && is_longest {
                self.delay = Delay { number, rank, nanoseconds };
            }
        }
    }

    /// Whether a note may be due ahead of a message of `call` to `peer`.
    #[inline(always)]
    pub fn are_due(&self, peer: usize, call: &Call, number: u64) -> bool {
        self.peers[peer].unreported >= WORTH_REPORTING
            || call.is_on_nccl()
            || self.delay.number == number && self.delay.rank != peer
            || call.label() != LabelHash::NONE && !self.told_labels.contains(&(peer, call.label()))
    }

    pub fn take_label(&mut self, peer: usize, label: LabelHash) -> Option<Arc<str>> {
        if self.told_labels.len() >= MAX_TOLD {
            self.told_labels.clear();
        }
        (label != LabelHash::NONE && self.told_labels.insert((peer, label))).then(|| label.text()).flatten()
    }

    pub fn take_wait(&mut self, peer: usize, number: u64) -> Option<Note> {
        let (notes, Delay { rank, nanoseconds, .. }) = (&mut self.peers[peer], self.delay);
        if self.delay.number == number && rank != peer && notes.told_delay != number {
            notes.told_delay = number;
            return Some(Note::Waited { rank, nanoseconds });
        }
        (notes.unreported >= WORTH_REPORTING)
            .then(|| Note::Waited { rank: peer, nanoseconds: take(&mut notes.unreported) })
    }

    /// Takes in a note from `peer` that came during the call `number`.
    pub fn hear(&mut self, peer: usize, note: Note, data: Span, number: u64) {
        match note {
            Note::Label { label, abandoned } => {
                data.read(|text| label.remember(&String::from_utf8_lossy(text), abandoned));
            }
            Note::Waited { rank, nanoseconds } if rank == self.rank => {
                let reported = &mut self.peers[peer].reported;
                *reported = reported.saturating_add(nanoseconds);
                self.waits.by_rank[rank].fetch_max(*reported, Relaxed);
            }
            Note::Waited { rank, nanoseconds } if rank < self.peers.len() => {
                self.peers[peer].its_delay = Delay { number, rank, nanoseconds };
            }
            Note::Waited { .. } | Note::Sent { .. } => {}
        }
    }
}
