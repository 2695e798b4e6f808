//! The control channel: what each rank knows of the others' health, kept current beside the data.
//!
//! Every pair of ranks has a line of its own, so no rank is special and any may die. Between processes a
//! line is a socket that the [`Monitor`] thread reads. Between threads it is a plain call.

mod diagnosis;
mod latch;
mod monitor;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

pub use diagnosis::{Inquiry, Stalled};
use latch::Latch;
pub use monitor::Monitor;
use serde::{Deserialize, Serialize};

use super::bootstrap::PeerInfo;
use super::transport::Wakeup;
use super::wire::{self, Framed};
use crate::config::Settings;
use crate::error::WireError;
use crate::operation::World;
use crate::os::{lock, wait_until};
use crate::{Error, ErrorKind, Result};

/// Collectives are numbered from 1, in the order that all ranks make them. Anything else has this number.
pub const UNNUMBERED: u64 = u64::MAX;

/// What ranks tell each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    /// The communicator has failed. The rank that found out had finished this many collectives.
    Failed {
        error: WireError,
        completed: u64,
    },
    Left {
        completed: u64,
    },
    Probe {
        round: u64,
    },
    Status(Status),
    Offer(Offer),
    Proposal(Proposal),
    /// Every survivor is connected to the communicator of this attempt to shrink.
    Commit {
        attempt: u32,
    },
}

/// A rank's answer to a probe.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    round: u64,
    entered: u64,
    awaited: Option<usize>,
}

/// A rank's part in making a communicator of `members`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub members: Vec<usize>,
    pub card: PeerInfo,
}

/// A rank's part in one attempt to shrink.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub attempt: u32,
    pub excluded: Vec<usize>,
    pub card: PeerInfo,
}

#[derive(Clone, Debug)]
pub enum Gone {
    /// It closed its communicator after this many collectives.
    Left { completed: u64 },
    /// Its line ended without a word, when this rank had entered this many collectives.
    Lost { entered: u64 },
}

/// What is known of one peer.
#[derive(Default)]
pub struct Peer {
    pub gone: Option<Gone>,
    status: Status,
    pub offers: VecDeque<Offer>,
    pub proposals: Vec<Proposal>,
}

#[derive(Default)]
pub struct Knowledge {
    pub peers: Vec<Peer>,
    pub committed: Option<u32>,
    probes: u64,
}

/// The way to one peer.
pub enum Line {
    None,
    Thread(Weak<Control>),
    Socket(Mutex<Framed>),
}

pub struct Control {
    pub world: World,
    pub settings: Settings,
    /// What this rank's calls sleep on.
    pub wakeup: Arc<Wakeup>,
    latch: Latch,
    progress: Counters,
    /// Counts failures and departures, so that a waiter can tell cheaply whether there is knowledge.
    alarms: AtomicU64,
    knowledge: Mutex<Knowledge>,
    changed: Condvar,
    lines: OnceLock<Vec<Line>>,
}

/// Written on every call and seldom read elsewhere, so kept apart from what other threads write.
#[derive(Default)]
#[repr(align(128))]
struct Counters {
    entered: AtomicU64,
    completed: AtomicU64,
    /// Counts the times that any call, numbered or not, has moved data.
    steps: AtomicU64,
    /// One more than the peer that a sleeping call waits for, or 0.
    awaited: AtomicUsize,
}

impl Control {
    pub fn new(world: World, settings: Settings, wakeup: Wakeup) -> Arc<Self> {
        let peers = (0..world.ranks).map(|_| Peer::default()).collect();
        Arc::new(Self {
            world,
            settings,
            wakeup: Arc::new(wakeup),
            latch: Latch::new(),
            progress: Counters::default(),
            alarms: AtomicU64::new(0),
            knowledge: Mutex::new(Knowledge { peers, ..Knowledge::default() }),
            changed: Condvar::new(),
            lines: OnceLock::new(),
        })
    }

    pub fn connect(&self, lines: Vec<Line>) {
        let _ = self.lines.set(lines);
    }

    fn lines(&self) -> &[Line] {
        self.lines.get().map_or(&[], Vec::as_slice)
    }

    /// Starts the next collective and returns its number. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn enter(&self) -> u64 {
        let number = self.progress.entered.load(Ordering::Relaxed) + 1;
        self.progress.entered.store(number, Ordering::Relaxed);
        number
    }

    #[inline]
    pub fn complete(&self, number: u64) {
        self.progress.completed.store(number, Ordering::Relaxed);
    }

    pub fn completed(&self) -> u64 {
        self.progress.completed.load(Ordering::Relaxed)
    }

    /// Notes that a call has moved data. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn step(&self) {
        self.progress.steps.store(self.progress.steps.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// A number that grows for as long as this rank's calls get anywhere.
    pub fn headway(&self) -> u64 {
        self.completed() + self.progress.steps.load(Ordering::Relaxed)
    }

    /// Records a peer for which this rank has long been waiting, or that the wait is over.
    #[inline]
    pub fn set_awaited(&self, peer: Option<usize>) {
        self.progress.awaited.store(peer.map_or(0, |peer| peer + 1), Ordering::Relaxed);
    }

    /// Fails if the call with this number must not go on.
    #[inline]
    pub fn check(&self, number: u64) -> Result<()> {
        self.latch.check(number)
    }

    /// The first failure, if there has been one.
    pub fn failure(&self) -> Option<Error> {
        self.check(UNNUMBERED).err()
    }

    /// Fails the communicator on every rank, unless it has failed already. Returns the first failure.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.fail_in(error, None)
    }

    /// Like [`fail`](Self::fail). The first operation to end in the failure is named in it from then on.
    #[cold]
    pub fn fail_in(&self, error: Error, operation: Option<&dyn std::fmt::Display>) -> Error {
        let error = error.or_of_rank(self.world.rank);
        // An earlier failure may have spared the call that ends here. Peers must learn that it cannot finish after all.
        let was_spared = self.check(self.completed() + 1).is_ok();
        if self.record(&error, 0, operation) || was_spared {
            self.pass_on_failure();
        }
        self.latch.reported(None).unwrap_or(error)
    }

    /// What turned `operation` away before it began. If that is the failure, and it came between calls, this names it.
    #[cold]
    pub fn turned_away(&self, error: Error, operation: &dyn std::fmt::Display) -> Error {
        match error.kind() {
            crate::ErrorKind::InvalidArgument => error,
            _ => self.latch.reported(Some(operation)).unwrap_or(error),
        }
    }

    /// Says whether this is the first failure.
    fn record(&self, error: &Error, spared: u64, operation: Option<&dyn std::fmt::Display>) -> bool {
        let is_first = self.latch.set(error, spared, operation);
        self.raise_alarm(self.knowledge());
        if is_first {
            tracing::warn!(rank = self.world.rank, %error, "the communicator failed");
        }
        is_first
    }

    pub fn abort(&self, reason: &str) -> Error {
        self.fail(self.aborted(reason))
    }

    /// The error that says that this rank gave up for `reason`.
    pub fn aborted(&self, reason: &str) -> Error {
        let predicate = format_args!("aborted after {}: {reason}", collectives(self.completed()));
        Error::of_rank(ErrorKind::Aborted, self.world.rank, predicate)
    }

    /// Fails if the host program wants the current wait to end.
    pub fn check_interrupt(&self) -> Result<()> {
        if self.settings.interrupted() { Err(self.aborted("interrupted")) } else { Ok(()) }
    }

    /// Tells the peers that this rank is done, and passes on the failure in case its finder could not.
    pub fn leave(&self) {
        self.pass_on_failure();
        self.tell_all(&Note::Left { completed: self.completed() });
    }

    fn pass_on_failure(&self) {
        if let Some(error) = self.latch.cause() {
            self.tell_all(&Note::Failed { error: (&error).into(), completed: self.completed() });
        }
    }

    pub fn tell_all(&self, note: &Note) {
        self.tell(self.world.peers(), note);
    }

    /// Never blocks. Must not be called while the knowledge is locked, since a thread's line delivers at once.
    pub fn tell(&self, peers: impl IntoIterator<Item = usize>, note: &Note) {
        let frame = wire::encode(note);
        for peer in peers {
            match self.lines().get(peer) {
                Some(Line::Socket(line)) => lock(line).send(&frame),
                Some(Line::Thread(line)) => {
                    if let Some(peer) = line.upgrade() {
                        peer.hear(self.world.rank, note.clone());
                    }
                }
                Some(Line::None) | None => {}
            }
        }
    }

    fn hear(&self, from: usize, note: Note) {
        match note {
            Note::Probe { round } => {
                let entered = self.progress.entered.load(Ordering::Relaxed);
                let awaited = self.progress.awaited.load(Ordering::Relaxed).checked_sub(1);
                self.tell([from], &Note::Status(Status { round, entered, awaited }));
            }
            // The finder has sent its whole part of the collectives that it finished, so they can finish here.
            Note::Failed { error, completed } => drop(self.record(&error.into(), completed, None)),
            Note::Left { completed } => self.depart(from, Gone::Left { completed }),
            Note::Status(status) => self.knowledge().peers[from].status = status,
            Note::Offer(offer) => self.knowledge().peers[from].offers.push_back(offer),
            Note::Proposal(proposal) => self.knowledge().peers[from].proposals.push(proposal),
            Note::Commit { attempt } => self.knowledge().committed = Some(attempt),
        }
        self.changed.notify_all();
    }

    /// Records that `peer`'s line has ended. That alone is no failure: it may have finished its work.
    fn lose(&self, peer: usize) {
        self.depart(peer, Gone::Lost { entered: self.progress.entered.load(Ordering::Relaxed) });
    }

    fn depart(&self, peer: usize, gone: Gone) {
        let mut knowledge = self.knowledge();
        knowledge.peers[peer].gone.get_or_insert(gone);
        self.raise_alarm(knowledge);
    }

    fn raise_alarm(&self, knowledge: MutexGuard<'_, Knowledge>) {
        // Release: whoever sees the count also sees all that a departed peer wrote to shared memory.
        self.alarms.fetch_add(1, Ordering::Release);
        drop(knowledge);
        self.changed.notify_all();
        self.wakeup.wake();
    }

    #[inline]
    pub fn alarms(&self) -> u64 {
        self.alarms.load(Ordering::Acquire)
    }

    /// Waits for up to `timeout` until `ready` holds, and returns the knowledge either way.
    pub fn await_knowledge(
        &self,
        timeout: Duration,
        ready: impl FnMut(&mut Knowledge) -> bool,
    ) -> MutexGuard<'_, Knowledge> {
        wait_until(&self.changed, self.knowledge(), timeout, ready)
    }

    pub fn knowledge(&self) -> MutexGuard<'_, Knowledge> {
        lock(&self.knowledge)
    }
}

fn collectives(count: u64) -> String {
    format!("{count} collective{}", if count == 1 { "" } else { "s" })
}
