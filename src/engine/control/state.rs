//! A communicator's health as its threads share it: the first failure, this rank's progress, and what is known of
//! the peers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::knowledge::{Knowledge, OwnProgress, collectives};
use super::latch::Latch;
use super::message::{ControlMessage, Departure};
use super::rank_set::RankSet;
use crate::config::Settings;
use crate::engine::transport::Wakeup;
use crate::engine::wire::{self, Framed};
use crate::operation::World;
use crate::os;
use crate::os::Condvar;
use crate::os::{Doorbell, lock, wait_until};
use crate::{Error, ErrorKind, Result};

/// Collectives are numbered from 1, in the order that all ranks make them. Anything else has this number.
pub const UNNUMBERED: u64 = u64::MAX;

/// A large packet that takes this much longer than a small one is taken for lost.
const LARGE_PACKET_DELAY: Duration = Duration::from_millis(200);

pub struct Control {
    pub world: World,
    pub settings: Settings,
    /// What this rank's calls sleep on.
    pub wakeup: Arc<Wakeup>,
    latch: Latch,
    progress: Counters,
    /// A copy of [`Knowledge::alarms`], so that a waiter can tell cheaply whether to look.
    alarms: AtomicU64,
    knowledge: Mutex<Knowledge>,
    changed: Condvar,
    /// The control connections, by peer. Locked after `knowledge`.
    connections: Mutex<BTreeMap<usize, Framed>>,
    channel: Channel,
    /// When the latest probe was first heard of.
    pub(super) probed_at: Mutex<Instant>,
    pub path_test: Mutex<PathTest>,
    pub(super) family: OnceLock<Family>,
    watchers: Mutex<Vec<Watcher>>,
}

type Watcher = Box<dyn FnOnce(Error) + Send>;

enum Channel {
    /// Every rank's control. Holding the lock makes one rank's message reach all before the next is sent.
    Threads(Arc<Mutex<Vec<Weak<Control>>>>),
    /// Wakes the thread that reads the control connections.
    Sockets(Arc<Doorbell>),
}

/// A test of whether large packets pass between this rank and a peer.
#[derive(Default)]
pub struct PathTest {
    pub wanted: Option<usize>,
    /// The peer, from when a small packet has come back until a large one does.
    pub pending: Option<(usize, Instant)>,
}

/// A communicator's place among all that this rank has made from one join.
pub(super) struct Family {
    pub communicators: Arc<Mutex<Vec<Weak<Control>>>>,
    /// Each member's number in that join.
    pub original_ranks: Vec<usize>,
    /// The same for the communicator that this one was made from.
    pub parent_ranks: Vec<usize>,
    pub has_spread_loss: AtomicBool,
}

/// Written on every call and seldom read elsewhere, so kept apart from what other threads write.
#[derive(Default)]
#[repr(align(128))]
struct Counters {
    entered: AtomicU64,
    completed: AtomicU64,
    /// Counts the times that any call, numbered or not, has moved data.
    steps: AtomicU64,
    /// Counts the deadlines that were put off because other ranks were moving data.
    extensions: AtomicU64,
    /// One more than the peer that a sleeping call waits for, or 0.
    awaited: AtomicUsize,
    /// Whether the peers have been told not to expect this rank.
    is_absent: AtomicBool,
}

impl Control {
    /// For a rank whose peers are reached by sockets, which the thread that `monitor` wakes will attach and read.
    pub fn over_sockets(world: World, settings: Settings, wakeup: Wakeup, monitor: Arc<Doorbell>) -> Arc<Self> {
        Self::new(world, settings, wakeup, Channel::Sockets(monitor))
    }

    /// One for each rank of a world of threads.
    pub fn for_threads(settings: Vec<Settings>) -> Vec<Arc<Self>> {
        let (ranks, everyone) = (settings.len(), Arc::<Mutex<Vec<_>>>::default());
        let new = |(rank, settings)| {
            Self::new(World { rank, ranks }, settings, Wakeup::for_threads(), Channel::Threads(everyone.clone()))
        };
        let world: Vec<_> = settings.into_iter().enumerate().map(new).collect();
        lock(&everyone).extend(world.iter().map(Arc::downgrade));
        world
    }

    fn new(world: World, settings: Settings, wakeup: Wakeup, channel: Channel) -> Arc<Self> {
        Arc::new(Self {
            world,
            settings,
            wakeup: Arc::new(wakeup),
            latch: Latch::new(),
            progress: Counters::default(),
            alarms: AtomicU64::new(0),
            knowledge: Mutex::new(Knowledge::new(world, matches!(channel, Channel::Sockets(_)))),
            changed: Condvar::new(),
            connections: Mutex::default(),
            channel,
            probed_at: Mutex::new(os::now()),
            path_test: Mutex::default(),
            family: OnceLock::new(),
            watchers: Mutex::default(),
        })
    }

    /// Starts the next collective and returns its number. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn enter(&self) -> u64 {
        let number = self.progress.entered.load(Ordering::Relaxed) + 1;
        self.progress.entered.store(number, Ordering::Relaxed);
        self.be_present();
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
        self.be_present();
    }

    /// Notes that this rank is using the communicator.
    #[inline]
    pub fn be_present(&self) {
        if self.progress.is_absent.load(Ordering::Relaxed) {
            self.end_absences();
        }
    }

    pub(super) fn set_absent(&self, is_absent: bool) {
        self.progress.is_absent.store(is_absent, Ordering::Relaxed);
    }

    pub(super) fn note_extension(&self) {
        self.progress.extensions.fetch_add(1, Ordering::Relaxed);
    }

    /// A number that grows for as long as this rank's calls, or those that they wait behind, get anywhere.
    pub fn headway(&self) -> u64 {
        let Counters { steps, extensions, .. } = &self.progress;
        self.completed() + steps.load(Ordering::Relaxed) + extensions.load(Ordering::Relaxed)
    }

    /// Records a peer for which this rank has long been waiting, or that the wait is over.
    #[inline]
    pub fn set_awaited(&self, peer: Option<usize>) {
        self.progress.awaited.store(peer.map_or(0, |peer| peer + 1), Ordering::Relaxed);
        self.be_present();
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

    /// Has `watcher` called once with the first failure as peers are told it: here and now if there has been one, and
    /// otherwise by the thread that learns of it. No lock is held then, so it may fail any communicator.
    #[allow(dead_code)]
    pub fn on_failure(&self, watcher: Watcher) {
        match self.latch.cause() {
            Some(cause) => watcher(cause),
            None => lock(&self.watchers).push(watcher),
        }
        self.tell_watchers();
    }

    fn tell_watchers(&self) {
        if let Some(cause) = self.latch.cause() {
            let watchers = std::mem::take(&mut *lock(&self.watchers));
            watchers.into_iter().for_each(|watcher| watcher(cause.clone()));
        }
    }

    /// Fails the communicator on every rank, unless it has failed already. Returns the first failure.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.fail_in(error, None)
    }

    /// Like [`fail`](Self::fail). The first operation to end in the failure is named in it from then on.
    #[cold]
    pub fn fail_in(&self, error: Error, operation: Option<&dyn Display>) -> Error {
        // A lost rank that is not named belongs to a related communicator.
        let error = if error.kind() == ErrorKind::RankLost { error } else { error.or_of_rank(self.world.rank) };
        if self.latch.set(&error, 0, operation) {
            self.log_failure(&error);
        }
        self.wakeup.wake();
        // An earlier failure may have spared the call that ends here. Peers must learn that it cannot finish after all.
        self.update(|knowledge| self.pass_on_failure(knowledge));
        if operation.is_some() {
            self.spread_loss();
        }
        self.latch.reported(None).unwrap_or(error)
    }

    /// Fails the communicator on every rank, but lets the collectives that this rank has finished finish elsewhere.
    pub fn fail_from_outside(&self, error: Error) {
        self.publish(ControlMessage::Failed { error: (&error).into(), completed: self.completed() });
    }

    /// What turned `operation` away before it began. If that is the failure, and it came between calls, this names it.
    #[cold]
    pub fn turned_away(&self, error: Error, operation: &dyn Display) -> Error {
        if error.kind() == ErrorKind::InvalidArgument {
            return error;
        }
        self.spread_loss();
        self.latch.reported(Some(operation)).unwrap_or(error)
    }

    fn log_failure(&self, error: &Error) {
        crate::warning::warn(format_args!("the communicator failed: {error}"));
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

    /// Tells the peers that this rank is done.
    pub fn leave(&self) {
        let (departure, ranks) = (Departure::Left { completed: self.completed() }, RankSet::of(self.world.rank));
        self.update(|knowledge| {
            self.pass_on_failure(knowledge);
            knowledge.publish(ControlMessage::Departed { departure, ranks });
        });
    }

    fn pass_on_failure(&self, knowledge: &mut Knowledge) {
        if let Some(error) = self.latch.cause() {
            knowledge.publish(ControlMessage::Failed { error: (&error).into(), completed: self.completed() });
        }
    }

    pub fn publish(&self, message: ControlMessage) {
        self.update(|knowledge| knowledge.publish(message));
    }

    /// Changes what is known, and sends it on at once, since the process may be about to exit. It never waits
    /// for a peer.
    pub fn update<T>(&self, change: impl FnOnce(&mut Knowledge) -> T) -> T {
        match &self.channel {
            Channel::Sockets(monitor) => {
                let output = self.change(change);
                self.send_unsent();
                monitor.ring();
                output
            }
            Channel::Threads(everyone) => {
                let everyone = lock(everyone);
                let output = self.change(change);
                let mut speakers = Vec::from_iter(everyone[self.world.rank].upgrade());
                while let Some(speaker) = speakers.pop() {
                    let (from, messages) = (speaker.world.rank, speaker.knowledge().take_unsent());
                    let peers = speaker.world.peers().filter(|_| !messages.is_empty());
                    let peers = peers.filter_map(|peer| everyone[peer].upgrade());
                    speakers.extend(peers.filter(|peer| peer.hear(from, messages.clone())));
                }
                let has_failed = self.failure().is_some();
                let failed =
                    if has_failed { Vec::from_iter(everyone.iter().filter_map(Weak::upgrade)) } else { Vec::new() };
                drop(everyone);
                failed.iter().for_each(|control| control.tell_watchers());
                output
            }
        }
    }

    /// Records what rank `from` says, and returns whether this rank now has something to send.
    pub fn hear(&self, from: usize, messages: Vec<ControlMessage>) -> bool {
        self.change(|knowledge| {
            messages.into_iter().for_each(|message| knowledge.hear(from, message));
            knowledge.has_unsent()
        })
    }

    /// Changes what is known, and wakes the threads that it concerns.
    pub fn change<T>(&self, change: impl FnOnce(&mut Knowledge) -> T) -> T {
        let mut knowledge = self.knowledge();
        knowledge.own = self.own_progress();
        let (alarms, round) = (knowledge.alarms(), knowledge.round());
        let output = change(&mut knowledge);
        if knowledge.round() != round {
            *lock(&self.probed_at) = os::now();
        }
        let mut first_failure = None;
        if knowledge.alarms() != alarms {
            // The finder has sent its whole part of the collectives that it finished, so they can finish here.
            let failure = knowledge.failure().map(|(error, spared)| (Error::from(error.clone()), *spared));
            first_failure = failure.filter(|(error, spared)| self.latch.set(error, *spared, None));
            // Release: whoever sees the count also sees all that a departed peer wrote to shared memory.
            self.alarms.store(knowledge.alarms(), Ordering::Release);
            self.wakeup.wake();
        }
        drop(knowledge);
        self.changed.notify_all();
        first_failure.inspect(|(error, _)| self.log_failure(error));
        // In a world of threads, `update` still holds its lock.
        if matches!(self.channel, Channel::Sockets(_)) {
            self.tell_watchers();
        }
        output
    }

    pub(super) fn own_progress(&self) -> OwnProgress {
        let awaited = self.progress.awaited.load(Ordering::Relaxed).checked_sub(1);
        let is_lost = |(peer, since): (usize, Instant)| Some(peer) == awaited && os::now() - since > LARGE_PACKET_DELAY;
        OwnProgress {
            entered: self.progress.entered.load(Ordering::Relaxed),
            completed: self.completed(),
            steps: self.progress.steps.load(Ordering::Relaxed),
            awaited,
            loses_large_packets: lock(&self.path_test).pending.is_some_and(is_lost),
        }
    }

    /// Sends every neighbour what has changed.
    pub fn send_unsent(&self) {
        // The lock is held to the end, so that neighbours hear of changes in the order in which they were made.
        let mut knowledge = self.knowledge();
        if knowledge.has_unsent() {
            let frame = wire::encode(&knowledge.take_unsent());
            self.connections().values_mut().for_each(|connection| connection.send(&frame));
        }
    }

    /// Makes `connection` the control connection to `peer`, and sends all that is known on it.
    pub fn attach(&self, peer: usize, mut connection: Framed) {
        let knowledge = self.knowledge();
        connection.send(&wire::encode(&knowledge.everything()));
        self.connections().insert(peer, connection);
    }

    pub fn connections(&self) -> MutexGuard<'_, BTreeMap<usize, Framed>> {
        lock(&self.connections)
    }

    #[inline]
    pub fn alarms(&self) -> u64 {
        self.alarms.load(Ordering::Acquire)
    }

    /// Waits for up to `timeout` until `ready` holds, and returns what is known either way.
    pub fn await_knowledge(
        &self,
        timeout: Duration,
        ready: impl FnMut(&mut Knowledge) -> bool,
    ) -> MutexGuard<'_, Knowledge> {
        wait_until(&self.changed, &self.knowledge, timeout, ready)
    }

    /// For reading. Changes go through [`update`](Self::update).
    pub fn knowledge(&self) -> MutexGuard<'_, Knowledge> {
        lock(&self.knowledge)
    }
}
