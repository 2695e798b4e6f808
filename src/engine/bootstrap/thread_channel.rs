//! A rendezvous for the threads of one process, which find it by name.
//!
//! No thread serves it. Whichever caller has something to say locks the [`Registry`], runs it, and puts its answers in
//! the callers' inboxes.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use super::client::RendezvousChannel;
use super::peer_info::PeerInfo;
use crate::config::Settings;
use crate::engine::control::ThreadHub;
use crate::os::{Condvar, lock, wait_until};
use crate::protocol::rendezvous::{CallerId, ClientMessage, Registry, RegistryAction, ServerMessage, Terms};
use crate::{Transport, os};

/// What a thread tells the others of itself.
#[derive(Clone)]
pub struct ThreadInfo {
    pub peer_info: PeerInfo,
    pub transport: Transport,
}

/// The rendezvous that still take threads, by name. This is locked before the state of any of them is.
static OPEN_BY_NAME: Mutex<BTreeMap<String, Arc<ThreadRendezvous>>> = Mutex::new(BTreeMap::new());

struct ThreadRendezvous {
    /// Where the threads find each other once they have the roster.
    directory: Arc<ThreadHub>,
    state: Mutex<ThreadRendezvousState>,
    message_arrived: Condvar,
}

struct ThreadRendezvousState {
    registry: Registry<ThreadInfo>,
    /// The messages that each caller has yet to read. A caller's id is its index.
    inboxes: Vec<VecDeque<ServerMessage<ThreadInfo>>>,
    /// Whether the name still leads here. Once it does not, it may lead to a later rendezvous.
    is_listening: bool,
    has_closed: bool,
}

impl ThreadRendezvous {
    fn new(settings: &Settings) -> Arc<Self> {
        let terms = Terms { timeout: settings.timeout, max_attached: usize::MAX, ..Terms::default() };
        let registry = Registry::new(os::now(), terms);
        let state = ThreadRendezvousState { registry, inboxes: Vec::new(), is_listening: true, has_closed: false };
        Arc::new(Self { directory: Arc::default(), state: Mutex::new(state), message_arrived: Condvar::new() })
    }
}

/// One thread's connection to the rendezvous of a name.
pub struct ThreadChannel<'a> {
    name: &'a str,
    rendezvous: Arc<ThreadRendezvous>,
    caller: CallerId,
    settings: &'a Settings,
}

impl<'a> ThreadChannel<'a> {
    /// Connects to the rendezvous of `name`, which the first thread to come opens.
    pub fn open(name: &'a str, settings: &'a Settings) -> Self {
        let mut open_by_name = lock(&OPEN_BY_NAME);
        let rendezvous = open_by_name.entry(name.to_owned()).or_insert_with(|| ThreadRendezvous::new(settings)).clone();
        let mut state = lock(&rendezvous.state);
        let caller = state.inboxes.len() as CallerId;
        state.inboxes.push(VecDeque::new());
        state.registry.handle_connected(caller);
        drop(state);
        Self { name, rendezvous, caller, settings }
    }

    pub fn directory(&self) -> &Arc<ThreadHub> {
        &self.rendezvous.directory
    }

    /// Keeps running the rendezvous after a failure, until it closes. The threads that are just behind then hear of the
    /// failure, and the name is free when this returns.
    pub fn wait_for_latecomers(&mut self) {
        loop {
            let has_closed = self.run_registry(|_| ());
            if has_closed || self.settings.interrupted() {
                return;
            }
            self.wait();
        }
    }

    /// Gives the registry an event and carries out its orders. Returns whether the rendezvous has closed.
    fn run_registry(&self, event: impl FnOnce(&mut Registry<ThreadInfo>)) -> bool {
        let mut open_by_name = lock(&OPEN_BY_NAME);
        let state = &mut *lock(&self.rendezvous.state);
        event(&mut state.registry);
        state.has_closed |= state.registry.poll(os::now());
        let mut stops_listening = state.has_closed;
        while let Some(action) = state.registry.poll_action() {
            match action {
                RegistryAction::Send { to, message } => {
                    for caller in to {
                        state.inboxes[caller as usize].push_back(message.clone());
                    }
                    self.rendezvous.message_arrived.notify_all();
                }
                RegistryAction::StopListening => stops_listening = true,
                RegistryAction::HangUp(_) => {}
            }
        }
        if stops_listening && state.is_listening {
            state.is_listening = false;
            open_by_name.remove(self.name);
        }
        state.has_closed
    }
}

impl RendezvousChannel for ThreadChannel<'_> {
    type Info = ThreadInfo;

    fn send(&mut self, message: ClientMessage<ThreadInfo>) {
        self.run_registry(|registry| registry.handle_message(os::now(), self.caller, message));
    }

    fn receive(&mut self) -> Option<io::Result<ServerMessage<ThreadInfo>>> {
        let message = lock(&self.rendezvous.state).inboxes[self.caller as usize].pop_front()?;
        Some(Ok(message))
    }

    fn wait(&mut self) {
        let limit = self.settings.timeout.min(Settings::INTERRUPT_PERIOD);
        let inbox = self.caller as usize;
        let ThreadRendezvous { state, message_arrived, .. } = &*self.rendezvous;
        drop(wait_until(message_arrived, state, limit, |state| !state.inboxes[inbox].is_empty()));
    }
}

impl Drop for ThreadChannel<'_> {
    fn drop(&mut self) {
        self.run_registry(|registry| registry.handle_hang_up(os::now(), self.caller));

        // Nobody is left to run a rendezvous whose last caller was interrupted, so that caller frees the name. It is
        // the last if only it and the map hold the rendezvous.
        let mut open_by_name = lock(&OPEN_BY_NAME);
        if let Some(open) = open_by_name.get(self.name)
            && Arc::ptr_eq(open, &self.rendezvous)
            && Arc::strong_count(open) == 2
        {
            open_by_name.remove(self.name);
        }
    }
}
