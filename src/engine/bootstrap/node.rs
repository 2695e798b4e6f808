//! A rank's listeners, and the one background thread that serves every communicator made from its join.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::addressing::Addressing;
use super::connection::{self, Caller, Reply};
use super::handshake::{self, Acceptor, Secret};
use super::mesh::{CommunicatorId, Mesh};
use super::monitor::Monitor;
use super::peer_info::{ListenerInfo, Listeners};
use super::reactor::{Conversation, Reactor, advance_all};
use crate::config::Settings;
use crate::engine::control::ControlMessage;
use crate::engine::wire::{self, Framed};
use crate::os::JoinHandle;
use crate::os::{self, Birthplace, Doorbell, Socket, lock};
use crate::{Result, Transport};

/// A caller that has not proved itself by then is dropped. A rank that was stopped calls again.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
/// How long the listeners rest when there is no descriptor for a caller.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);
/// How many closed communicators can still tell a late caller how they ended.
const REMEMBERED: usize = 256;

/// Dropping it stops the thread and closes the listeners.
pub struct Node {
    shared: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
    pub listeners: ListenerInfo,
}

struct Inbox {
    /// Those of the jobs that it serves.
    secrets: Mutex<Vec<Weak<Secret>>>,
    new_meshes: Mutex<Vec<Arc<Mesh>>>,
    is_stopping: AtomicBool,
    doorbell: Arc<Doorbell>,
}

impl Node {
    /// Serves the job of `secret` for as long as that is held. A process that is kept to certain ports may have only
    /// one, so its jobs share a node.
    pub fn open(addressing: &Addressing, secret: &Arc<Secret>, settings: &Settings) -> Result<Arc<Self>> {
        type Key = (RangeInclusive<u16>, Transport, Vec<IpAddr>);
        static SHARED: Mutex<Vec<(Key, Birthplace, Weak<Node>)>> = Mutex::new(Vec::new());
        let start = || Self::start(Listeners::open(addressing, settings)?);
        let node = match settings.ports.clone().map(|ports| (ports, settings.transport, addressing.allowed.clone())) {
            None => start()?,
            Some(key) => {
                let mut shared = lock(&SHARED);
                shared.retain(|(_, birthplace, node)| !birthplace.is_inherited() && node.strong_count() > 0);
                match shared.iter().filter(|(each, ..)| *each == key).find_map(|(.., node)| node.upgrade()) {
                    Some(node) => node,
                    None => start().inspect(|node| shared.push((key, Birthplace::here(), Arc::downgrade(node))))?,
                }
            }
        };
        let mut secrets = lock(&node.shared.secrets);
        secrets.retain(|secret| secret.strong_count() > 0);
        secrets.push(Arc::downgrade(secret));
        drop(secrets);
        Ok(node)
    }

    fn start(listeners: Listeners) -> Result<Arc<Self>> {
        let doorbell = Arc::new(Doorbell::new().map_err(handshake::out_of_descriptors)?);
        let (secrets, new_meshes, is_stopping) = Default::default();
        let shared = Arc::new(Inbox { secrets, new_meshes, is_stopping, doorbell });
        let (reactor, inbox, info) = (Reactor::default(), shared.clone(), listeners.info);
        let thread = os::spawn("nccl-stub-watch", move || serve(&reactor, &inbox, listeners))?;
        Ok(Arc::new(Self { shared, thread: Some(thread), listeners: info }))
    }

    /// Wakes the thread.
    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.shared.doorbell
    }

    /// Has the thread look after `mesh` until that is closed.
    pub fn add(&self, mesh: Arc<Mesh>) {
        lock(&self.shared.new_meshes).push(mesh);
        self.shared.doorbell.ring();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::Release);
        self.shared.doorbell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A communicator, and this rank's number in it.
type Address = (CommunicatorId, usize);

fn address_of(mesh: &Mesh) -> Address {
    (mesh.id, mesh.control.world.rank)
}

fn serve(reactor: &Reactor, inbox: &Inbox, listeners: Listeners) {
    let open = |(listener, is_local): (Option<Socket>, bool)| Some((Acceptor::new(listener?), is_local));
    let mut acceptors: Vec<_> =
        [(listeners.local, true), (listeners.tcp, false)].into_iter().filter_map(open).collect();
    let (mut monitors, mut closed) = (Vec::<Monitor<'_>>::new(), VecDeque::<(Address, Vec<u8>)>::new());
    // A caller waits here until this rank has made the communicator that it asks for.
    let (mut callers, mut refusals) = (Vec::<Caller>::new(), Vec::<Conversation<'_, ()>>::new());
    let mut listens_from = os::now();
    loop {
        reactor.answer_doorbell(&inbox.doorbell);
        if inbox.is_stopping.load(Ordering::Acquire) {
            return;
        }
        monitors.extend(lock(&inbox.new_meshes).drain(..).map(|mesh| Monitor::new(reactor, mesh)));
        for monitor in monitors.extract_if(.., |monitor| monitor.mesh.is_closed.load(Ordering::Acquire)) {
            closed.truncate(REMEMBERED);
            closed.push_front((address_of(&monitor.mesh), last_words(&monitor.mesh)));
        }

        for (acceptor, is_local) in &mut acceptors {
            let greet = |socket| -> Conversation<'_, _> {
                let secrets = lock(&inbox.secrets).iter().filter_map(|secret| Some(*secret.upgrade()?)).collect();
                let greeting = connection::greet(reactor, socket, *is_local, secrets);
                Box::pin(reactor.within(GREETING_LIMIT, greeting))
            };
            if os::now() < listens_from {
                reactor.wake_at(listens_from);
            } else if let Err(error) = acceptor.admit(reactor, &mut callers, greet) {
                monitors.iter().for_each(|monitor| monitor.fall_short(error.clone()));
                listens_from = os::now() + SHORTAGE_PAUSE;
                reactor.wake_at(listens_from);
            }
        }
        for caller in std::mem::take(&mut callers) {
            let wanted = (caller.request.id, caller.request.to as usize);
            let is_wanted = |mesh: &Mesh| address_of(mesh) == wanted && *mesh.secret == caller.secret;
            if caller.request.listener != listeners.info.id {
                refusals.push(Box::pin(refuse(reactor, caller.socket, Reply::WrongListener, Vec::new())));
            } else if let Some(monitor) = monitors.iter_mut().find(|monitor| is_wanted(&monitor.mesh)) {
                monitor.answer(caller);
            } else if let Some((_, frame)) = closed.iter().find(|(address, _)| *address == wanted) {
                refusals.push(Box::pin(refuse(reactor, caller.socket, Reply::Closed, frame.clone())));
            } else if reactor.attempt(caller.socket.interest(false), || caller.socket.read(&mut [0], &mut [])).is_none()
            {
                callers.push(caller);
            }
        }
        advance_all(&mut refusals);
        monitors.iter_mut().for_each(Monitor::advance);
        reactor.wait_for(Duration::MAX);
    }
}

/// What a rank that calls too late must know: the failure, the outcome of a shrink, and who has left.
fn last_words(mesh: &Mesh) -> Vec<u8> {
    let mut messages = mesh.control.knowledge().everything();
    messages.retain(|message| {
        matches!(message, ControlMessage::Failed { .. } | ControlMessage::Ballot(_) | ControlMessage::Departed { .. })
    });
    wire::encode(&messages)
}

async fn refuse(reactor: &Reactor, socket: Socket, reply: Reply, last_words: Vec<u8>) {
    if connection::reply(reactor, &socket, reply).await.is_ok() {
        Framed::new(socket).send(&last_words);
    }
}
