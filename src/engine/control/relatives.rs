//! One rank's [`Family`] under its lock. After each change it sends what is new, and wakes the threads that it concerns.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::latch::Latch;
use super::post::PostOffice;
use crate::engine::transport::{LinkRequests, Nudge, Wakeup};
use crate::engine::wire::{self, Framed};
use crate::os::{Condvar, lock, wait_until};
use crate::protocol::{CommunicatorId, ConnectionId, ControlDelivery, ControlMessage, Family, Replica, UnsentMessages};
use crate::{Error, warning};

pub type Watcher = Arc<dyn Fn(&Error) + Send + Sync>;

/// What a communicator's calls can read without the lock.
pub(super) struct Signals {
    pub latch: Latch,
    pub alarms: AtomicU64,
    /// Counts the deadlines that were put off because other ranks were moving data.
    pub extensions: AtomicU64,
    /// How many threads are in long waits.
    pub long_waits: AtomicUsize,
    pub watchers: Mutex<Vec<Watcher>>,
    has_warned: AtomicBool,
    wakeup: Arc<Wakeup>,
}

impl Signals {
    pub fn new(wakeup: Arc<Wakeup>) -> Self {
        Self {
            latch: Latch::new(),
            alarms: AtomicU64::new(0),
            extensions: AtomicU64::new(0),
            long_waits: AtomicUsize::new(0),
            watchers: Mutex::default(),
            has_warned: AtomicBool::new(false),
            wakeup,
        }
    }

    /// Tells a person and the watchers of the failure, if there is one. This runs the caller's code, so no lock is held.
    pub fn tell_watchers(&self) {
        let Some(cause) = self.latch.cause() else { return };
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            warning::warn(format_args!("the communicator failed: {cause}"));
        }
        // A watcher stays listed until it has run, so no caller returns while another thread has yet to finish it.
        let watchers = lock(&self.watchers).clone();
        for watcher in watchers {
            watcher(&cause);
            lock(&self.watchers).retain(|listed| !Arc::ptr_eq(listed, &watcher));
        }
    }
}

/// How a communicator's control messages travel.
pub enum Channel {
    /// The background thread makes and reads the `connections`, each of which leads to the peer that is beside it.
    Sockets { connections: BTreeMap<ConnectionId, (usize, Framed)>, monitor: Nudge },
    /// By the [`PostOffice`], which also hands over the links.
    Threads(Arc<LinkRequests>),
}

pub(super) struct Handle {
    pub channel: Channel,
    signals: Arc<Signals>,
    /// [`Replica::revision`] as it was when the threads were last told.
    revision: u64,
}

pub struct State {
    pub family: Family,
    pub(super) handles: BTreeMap<CommunicatorId, Handle>,
    /// Counts the changes in any communicator.
    revision: u64,
}

pub struct Relatives {
    pub(super) state: Mutex<State>,
    changed: Condvar,
    /// `None` for a rank whose peers are reached by sockets.
    post: Option<Arc<PostOffice>>,
}

/// The communicators that have failed in a change, whose watchers are told once all locks are released.
pub(super) type Failed = Vec<Arc<Signals>>;

impl Relatives {
    /// For the rank that joined as `rank`.
    pub fn new(rank: usize, post: Option<Arc<PostOffice>>) -> Arc<Self> {
        let delivery = if post.is_some() { ControlDelivery::Direct } else { ControlDelivery::Relayed };
        let state = State { family: Family::new(rank, delivery), handles: BTreeMap::new(), revision: 0 };
        let relatives = Arc::new(Self { state: Mutex::new(state), changed: Condvar::new(), post });
        relatives.post.iter().for_each(|post| post.register(rank, &relatives));
        relatives
    }

    pub fn post(&self) -> Option<&PostOffice> {
        self.post.as_deref()
    }

    pub(super) fn add(&self, id: CommunicatorId, replica: Replica, signals: Arc<Signals>, channel: Channel) {
        let mut state = lock(&self.state);
        state.family.add(id, replica);
        state.handles.insert(id, Handle { channel, signals, revision: 0 });
    }

    pub(super) fn remove(&self, id: CommunicatorId) {
        let mut state = lock(&self.state);
        state.family.remove(id);
        let _handle = state.handles.remove(&id);
        drop(state);
    }

    /// For what no peer and no other thread need hear of.
    pub fn locally<T>(&self, use_family: impl FnOnce(&mut Family) -> T) -> T {
        use_family(&mut lock(&self.state).family)
    }

    /// Makes a change, and sends it on at once, since the process may be about to exit. It never waits for a peer.
    pub fn update<T>(&self, change: impl FnOnce(&mut Family) -> T) -> T {
        match &self.post {
            Some(post) => post.update(self, change),
            None => self.with_state(|state| {
                let output = change(&mut state.family);
                state.transmit();
                output
            }),
        }
    }

    /// Makes a change, and sends nothing unless it says to.
    pub fn with_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut failed = Failed::new();
        let output = self.change(&mut failed, change);
        failed.iter().for_each(|signals| signals.tell_watchers());
        output
    }

    pub(super) fn change<T>(&self, failed: &mut Failed, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let revision = state.revision;
        let output = change(&mut state);
        state.announce(failed);
        if state.revision != revision {
            self.changed.notify_all();
        }
        output
    }

    pub(super) fn revision(&self) -> u64 {
        lock(&self.state).revision
    }

    /// Waits for up to `timeout` until anything has changed since `revision`.
    pub(super) fn await_change(&self, revision: u64, timeout: Duration) {
        drop(wait_until(&self.changed, &self.state, timeout, |state| state.revision != revision));
    }
}

impl State {
    /// The control connections of a communicator over sockets.
    pub fn connections(&mut self, id: CommunicatorId) -> &mut BTreeMap<ConnectionId, (usize, Framed)> {
        match self.handles.get_mut(&id).map(|handle| &mut handle.channel) {
            Some(Channel::Sockets { connections, .. }) => connections,
            _ => unreachable!("only a communicator over sockets has a monitor, which keeps it in its family"),
        }
    }

    /// Sends every neighbour what has changed. The lock keeps the messages in the order in which they were made.
    pub fn transmit(&mut self) {
        while let Some(UnsentMessages { id, messages }) = self.family.take_unsent() {
            self.handles.get_mut(&id).into_iter().for_each(|handle| handle.send(&wire::encode(&messages)));
        }
        let census: Vec<_> = self.family.take_unsent_census().into_iter().map(ControlMessage::Census).collect();
        if !census.is_empty() {
            let frame = wire::encode(&census);
            self.handles.values_mut().for_each(|handle| handle.send(&frame));
        }
    }

    /// Shows each change to the threads that it concerns.
    fn announce(&mut self, failed: &mut Failed) {
        while let Some(id) = self.family.take_changed() {
            let replica = self.family.replica(id);
            let Some(handle) = self.handles.get_mut(&id) else { continue };
            if std::mem::replace(&mut handle.revision, replica.revision()) == replica.revision() {
                continue;
            }
            self.revision += 1;
            if let Channel::Sockets { monitor, .. } = &handle.channel {
                monitor();
            }
            let signals = &handle.signals;
            if signals.alarms.load(Ordering::Relaxed) == replica.alarms() {
                continue;
            }
            if let Some(failure) = replica.failure() {
                signals.latch.set(&failure.error, failure.spared, None);
                failed.push(signals.clone());
            }
            // Release: whoever sees the count also sees all that a departed peer wrote to shared memory.
            signals.alarms.store(replica.alarms(), Ordering::Release);
            signals.wakeup.wake();
        }
    }
}

impl Handle {
    fn send(&mut self, frame: &[u8]) {
        let Channel::Sockets { connections, monitor } = &mut self.channel else { return };
        connections.values_mut().for_each(|(_, connection)| connection.send(frame));
        // The monitor sends the rest when there is room.
        if connections.values().any(|(_, connection)| connection.has_unsent()) {
            monitor();
        }
    }
}
