//! One rank's [`Family`] under its lock. After each change it sends what is new, and wakes the threads that it concerns.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::channel::{Channel, ControlConnections};
use super::signals::{CallSignals, NewFailures};
use super::thread_hub::ThreadHub;
use crate::engine::wire;
use crate::os::{Condvar, lock, wait_until};
use crate::protocol::{CommunicatorId, ControlDelivery, ControlMessage, Family, Replica, UnsentMessages};

/// The control state of all the communicators that one rank has made from one join, as the rank's threads share it.
pub struct SharedFamily {
    state: Mutex<FamilyState>,
    /// Notified when the state's revision has grown.
    changed: Condvar,
    /// `None` for a rank whose peers are reached by sockets.
    hub: Option<Arc<ThreadHub>>,
}

/// What the lock of a [`SharedFamily`] guards.
pub struct FamilyState {
    pub family: Family,
    /// Has an entry for each communicator of the family.
    outlets: BTreeMap<CommunicatorId, ReplicaOutlets>,
    /// Counts the changes in any communicator.
    revision: u64,
}

/// Where the changes in one communicator's replica go.
struct ReplicaOutlets {
    /// Leads to the peers.
    channel: Channel,
    /// Leads to this rank's calls.
    signals: Arc<CallSignals>,
    /// [`Replica::revision`] as it was when this rank's threads were last told.
    revision: u64,
}

impl SharedFamily {
    /// Makes an empty family for the rank that joined as `original`. Ranks that are threads give the `hub` that they share.
    pub fn new(original: usize, hub: Option<Arc<ThreadHub>>) -> Arc<Self> {
        let delivery = if hub.is_some() { ControlDelivery::Direct } else { ControlDelivery::Relayed };
        let state = FamilyState { family: Family::new(original, delivery), outlets: BTreeMap::new(), revision: 0 };
        let shared = Arc::new(Self { state: Mutex::new(state), changed: Condvar::new(), hub });
        if let Some(hub) = &shared.hub {
            hub.register(original, &shared);
        }
        shared
    }

    /// The hub, if the ranks are threads.
    pub fn hub(&self) -> Option<&ThreadHub> {
        self.hub.as_deref()
    }

    pub(super) fn add(&self, id: CommunicatorId, replica: Replica, signals: Arc<CallSignals>, channel: Channel) {
        debug_assert_eq!(self.hub.is_some(), matches!(channel, Channel::Threads(_)));
        let mut state = lock(&self.state);
        state.family.add(id, replica);
        state.outlets.insert(id, ReplicaOutlets { channel, signals, revision: 0 });
    }

    pub(super) fn remove(&self, id: CommunicatorId) {
        let mut state = lock(&self.state);
        state.family.remove(id);
        let outlets = state.outlets.remove(&id);
        drop(state);
        // Dropping the watchers runs the caller's code, so the lock is released first.
        drop(outlets);
    }

    /// Reads the family, or makes a change that no peer and no other thread need hear of.
    pub fn locally<T>(&self, use_family: impl FnOnce(&mut Family) -> T) -> T {
        use_family(&mut lock(&self.state).family)
    }

    /// Makes a change, and sends it on at once, since the process may be about to exit. It never waits for a peer.
    pub fn update<T>(&self, change: impl FnOnce(&mut Family) -> T) -> T {
        match &self.hub {
            Some(hub) => hub.update(self, change),
            None => self.with_state(|state| {
                let output = change(&mut state.family);
                state.transmit();
                output
            }),
        }
    }

    /// Makes a change, and tells this rank's threads and watchers. The peers hear of it only if `change` calls
    /// [`FamilyState::transmit`].
    pub fn with_state<T>(&self, change: impl FnOnce(&mut FamilyState) -> T) -> T {
        let mut failures = NewFailures::default();
        let output = self.change(&mut failures, change);
        failures.tell_watchers();
        output
    }

    /// Makes a change, and tells this rank's threads. The caller tells the watchers of `failures` once it holds no lock.
    pub(super) fn change<T>(&self, failures: &mut NewFailures, change: impl FnOnce(&mut FamilyState) -> T) -> T {
        let mut state = lock(&self.state);
        let revision = state.revision;
        let output = change(&mut state);
        state.announce(failures);
        if state.revision != revision {
            self.changed.notify_all();
        }
        output
    }

    /// A count of the changes in any communicator.
    pub(super) fn revision(&self) -> u64 {
        lock(&self.state).revision
    }

    /// Waits for up to `timeout` until anything has changed since `revision`.
    pub(super) fn await_change(&self, revision: u64, timeout: Duration) {
        drop(wait_until(&self.changed, &self.state, timeout, |state| state.revision != revision));
    }
}

impl FamilyState {
    /// The channel of the communicator `id`, if this rank has that communicator open.
    pub(super) fn channel(&self, id: CommunicatorId) -> Option<&Channel> {
        self.outlets.get(&id).map(|outlets| &outlets.channel)
    }

    /// The control connections of a communicator over sockets.
    pub fn connections(&mut self, id: CommunicatorId) -> &mut ControlConnections {
        match self.outlets.get_mut(&id).map(|outlets| &mut outlets.channel) {
            Some(Channel::Sockets { connections, .. }) => connections,
            _ => unreachable!("only a communicator over sockets has a monitor, which keeps it in its family"),
        }
    }

    /// Sends every neighbour what has changed. The lock keeps the messages in the order in which they were made.
    pub fn transmit(&mut self) {
        while let Some(UnsentMessages { id, messages }) = self.family.take_unsent() {
            if let Some(outlets) = self.outlets.get_mut(&id) {
                outlets.channel.send(&wire::encode(&messages));
            }
        }
        let census: Vec<_> = self.family.take_unsent_census().into_iter().map(ControlMessage::Census).collect();
        if !census.is_empty() {
            let frame = wire::encode(&census);
            for outlets in self.outlets.values_mut() {
                outlets.channel.send(&frame);
            }
        }
    }

    /// Shows each change to the threads that it concerns.
    fn announce(&mut self, failures: &mut NewFailures) {
        while let Some(id) = self.family.take_changed() {
            let replica = self.family.replica(id);
            let Some(outlets) = self.outlets.get_mut(&id) else { continue };
            if outlets.revision == replica.revision() {
                continue;
            }
            debug_assert!(outlets.revision < replica.revision());
            outlets.revision = replica.revision();
            self.revision += 1;
            outlets.channel.wake_monitor();
            outlets.signals.copy_alarms(replica, failures);
        }
    }
}
