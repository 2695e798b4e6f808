//! Short messages that go ahead of a call's own: the text of a label, who kept a rank waiting, and which sends
//! NCCL has been given.
//!
//! A label's text goes over each link once, so that a rank that finds a mismatch can show the peer's label.
//!
//! A rank often waits for a neighbour that is itself waiting. So a rank that was held up says by whom, and its
//! peers put their own waits down to that slow rank. Now and then it also tells the slow rank how long it has waited.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::memory::Span;
use crate::operation::{Call, LabelHash, Note, World};

/// The shortest wait, in nanoseconds, beside which a note to other peers costs nothing.
const WORTH_PASSING_ON: u64 = 1_000_000;
/// How many nanoseconds of waiting for one rank add up before that rank is told.
const WORTH_REPORTING: u64 = 10_000_000;
/// The most pairs of peer and label that are remembered. Past this many, all are forgotten and told afresh.
const MAX_TOLD: usize = 1 << 14;

/// How long a rank has waited, in nanoseconds. Any thread may add to it or read it.
// Every call reads the total, so the struct shares its cache lines with nothing.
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

    /// All of this rank's waiting, in nanoseconds.
    #[inline]
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// How long this rank has waited for each other rank. Its own entry is the longest that a peer has waited for it.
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

/// What this rank and one peer have told each other about waits.
#[derive(Clone, Copy, Default)]
struct PeerNotes {
    /// Nanoseconds that this rank has waited for the peer, and has not told it of.
    unreported: u64,
    /// Nanoseconds that the peer says it has waited for this rank.
    reported: u64,
    /// The last delay that the peer passed on.
    its_delay: Delay,
    /// The number of the last collective whose delay this rank passed on to the peer.
    told_delay: u64,
}

/// A peer's send on NCCL that this rank had not received when the peer went on to a collective on NCCL.
#[derive(Clone, Copy)]
pub(super) struct OvertakenSend {
    pub peer: usize,
    pub call: Call,
}

/// The running step's wait, which is put down to some rank when the step ends.
struct StepWait {
    nanoseconds: u64,
    last_awaited: usize,
}

/// Decides which notes a rank sends, and takes in those that it receives.
pub(super) struct Notes {
    waits: Arc<Waits>,
    overtaken_send: Option<OvertakenSend>,
    rank: usize,
    peers: Box<[PeerNotes]>,
    /// The labels whose text has been sent, each with the peer that it went to.
    told_labels: BTreeSet<(usize, LabelHash)>,
    step_wait: StepWait,
    /// The longest delay of the latest collective that had one worth passing on.
    delay: Delay,
}

impl Notes {
    pub fn new(World { rank, ranks }: World, waits: Arc<Waits>) -> Self {
        Self {
            waits,
            overtaken_send: None,
            rank,
            peers: vec![PeerNotes::default(); ranks].into(),
            told_labels: BTreeSet::new(),
            step_wait: StepWait { nanoseconds: 0, last_awaited: rank },
            delay: Delay::default(),
        }
    }

    /// The send that the running collective has overtaken, if there is one.
    #[inline]
    pub fn overtaken_send(&self) -> Option<OvertakenSend> {
        self.overtaken_send
    }

    pub fn set_overtaken_send(&mut self, send: OvertakenSend) {
        self.overtaken_send = Some(send);
    }

    /// Counts more of the running step's wait. `peer` is one that the step still waits for, if that is known.
    pub fn add_wait(&mut self, waited: Duration, peer: Option<usize>) {
        let nanoseconds = waited.as_nanos() as u64;
        self.waits.total.fetch_add(nanoseconds, Relaxed);
        self.step_wait.nanoseconds += nanoseconds;
        if let Some(peer) = peer {
            self.step_wait.last_awaited = peer;
        }
    }

    /// Puts a step's wait down to the peer that came last, or to whoever held that peer up.
    #[inline]
    pub fn end_step(&mut self, number: u64) {
        if self.step_wait.nanoseconds != 0 {
            self.attribute_wait(number);
        }
    }

    #[inline(never)]
    fn attribute_wait(&mut self, number: u64) {
        let waited = take(&mut self.step_wait.nanoseconds);
        let peer = self.step_wait.last_awaited;
        // As much of the wait as the peer itself was delayed in this collective goes to the rank that delayed it.
        let peers_delay = take(&mut self.peers[peer].its_delay);
        let passed_on = if peers_delay.number == number { peers_delay.nanoseconds.min(waited) } else { 0 };
        self.count_delay(Delay { number, rank: peers_delay.rank, nanoseconds: passed_on });
        self.count_delay(Delay { number, rank: peer, nanoseconds: waited - passed_on });
    }

    /// Adds `delay` to its rank's account, and keeps it to be passed on if it is the collective's longest.
    fn count_delay(&mut self, delay: Delay) {
        if delay.rank == self.rank || delay.nanoseconds == 0 {
            return;
        }
        self.waits.by_rank[delay.rank].fetch_add(delay.nanoseconds, Relaxed);
        self.peers[delay.rank].unreported += delay.nanoseconds;
        let is_longest = self.delay.number != delay.number || delay.nanoseconds > self.delay.nanoseconds;
        if delay.nanoseconds >= WORTH_PASSING_ON && is_longest {
            self.delay = delay;
        }
    }

    /// Whether a note may be due ahead of a message of `call` to `peer`.
    #[inline(always)]
    pub fn are_due(&self, peer: usize, call: &Call, number: u64) -> bool {
        self.peers[peer].unreported >= WORTH_REPORTING
            || call.is_on_nccl()
            || (self.delay.number == number && self.delay.rank != peer)
            || (call.label() != LabelHash::NONE && !self.told_labels.contains(&(peer, call.label())))
    }

    /// The text of `label`, unless `peer` has been told it. From now on the peer counts as told.
    pub fn take_label(&mut self, peer: usize, label: LabelHash) -> Option<Arc<str>> {
        if self.told_labels.len() >= MAX_TOLD {
            self.told_labels.clear();
        }
        if label == LabelHash::NONE {
            return None;
        }
        let is_new = self.told_labels.insert((peer, label));
        if is_new { label.text() } else { None }
    }

    /// The note about a wait that is due to `peer` in the collective `number`: either who has delayed this rank, or how
    /// long this rank has waited for the peer itself.
    pub fn take_wait(&mut self, peer: usize, number: u64) -> Option<Note> {
        let notes = &mut self.peers[peer];
        let delay = self.delay;
        if delay.number == number && delay.rank != peer && notes.told_delay != number {
            notes.told_delay = number;
            return Some(Note::Waited { rank: delay.rank, nanoseconds: delay.nanoseconds });
        }
        if notes.unreported >= WORTH_REPORTING {
            return Some(Note::Waited { rank: peer, nanoseconds: take(&mut notes.unreported) });
        }
        None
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
