//! A rank's listeners, and the one background thread that serves every communicator made from its join.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::addressing::Addressing;
use super::agenda::{Agenda, Seat};
use super::connection::{self, Answer, Caller};
use super::handshake::{self, Acceptor, Secret};
use super::mesh::Mesh;
use super::monitor::Monitor;
use super::peer_info::{ListenerId, ListenerInfo, Listeners};
use super::reactor::{Conversation, Reactor, TaskId, advance_all};
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::os::{self, Birthplace, Doorbell, JoinHandle, Socket, lock};
use crate::protocol::{CommunicatorId, Replica};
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
    agenda: Arc<Agenda>,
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
        let agenda = Agenda::new(Doorbell::new().map_err(handshake::out_of_descriptors)?);
        let (secrets, new_meshes, is_stopping) = Default::default();
        let shared = Arc::new(Inbox { secrets, new_meshes, is_stopping, agenda });
        let (reactor, inbox, info) = (Reactor::default(), shared.clone(), listeners.info);
        let thread = os::spawn("nccl-stub-watch", move || serve(&reactor, &inbox, listeners))?;
        Ok(Arc::new(Self { shared, thread: Some(thread), listeners: info }))
    }

    pub fn new_seat(&self) -> Seat {
        self.shared.agenda.new_seat()
    }

    /// Has the thread look after `mesh` until that is closed.
    pub fn add(&self, mesh: Arc<Mesh>) {
        lock(&self.shared.new_meshes).push(mesh.clone());
        (mesh.seat.nudge)();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::Release);
        self.shared.agenda.doorbell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A communicator, and this rank's number in it.
type Address = (CommunicatorId, usize);

fn address_of(mesh: &Mesh) -> Address {
    (mesh.control.id, mesh.control.world.rank)
}

/// What the thread keeps.
struct Service<'a> {
    reactor: &'a Reactor,
    listener: ListenerId,
    monitors: BTreeMap<TaskId, Monitor<'a>>,
    tasks: BTreeMap<Address, TaskId>,
    /// The monitors that have something to do.
    due: BTreeSet<TaskId>,
    /// Each with its last words.
    closed: VecDeque<(Address, Vec<u8>)>,
    /// A caller waits here until this rank has made the communicator that it asks for.
    callers: Vec<Caller>,
    refusals: Vec<Conversation<'a, ()>>,
}

fn serve(reactor: &Reactor, inbox: &Inbox, listeners: Listeners) {
    let open = |(listener, is_local): (Option<Socket>, bool)| Some((Acceptor::new(listener?), is_local));
    let mut acceptors: Vec<_> =
        [(listeners.local, true), (listeners.tcp, false)].into_iter().filter_map(open).collect();
    let mut service = Service {
        reactor,
        listener: listeners.info.id,
        monitors: BTreeMap::new(),
        tasks: BTreeMap::new(),
        due: BTreeSet::new(),
        closed: VecDeque::new(),
        callers: Vec::new(),
        refusals: Vec::new(),
    };
    let mut listens_from = os::now();
    loop {
        reactor.answer_doorbell(&inbox.agenda.doorbell);
        if inbox.is_stopping.load(Ordering::Acquire) {
            return;
        }
        service.due.extend(inbox.agenda.take_due());
        let new_meshes = std::mem::take(&mut *lock(&inbox.new_meshes));
        new_meshes.into_iter().for_each(|mesh| service.add(mesh));
        service.remove_closed();

        for (acceptor, is_local) in &mut acceptors {
            let greet = |socket| -> Conversation<'_, _> {
                let secrets = lock(&inbox.secrets).iter().filter_map(|secret| Some(*secret.upgrade()?)).collect();
                let greeting = connection::greet(reactor, socket, *is_local, secrets);
                Box::pin(reactor.within(GREETING_LIMIT, greeting))
            };
            if os::now() < listens_from {
                reactor.wake_at(listens_from);
            } else if let Err(error) = acceptor.admit(reactor, &mut service.callers, greet) {
                for monitor in service.monitors.values() {
                    monitor.mesh.control.update(|replica| replica.fall_short(error.clone()));
                }
                listens_from = os::now() + SHORTAGE_PAUSE;
                reactor.wake_at(listens_from);
            }
        }
        std::mem::take(&mut service.callers).into_iter().for_each(|caller| service.direct(caller));
        advance_all(&mut service.refusals);
        for task in std::mem::take(&mut service.due) {
            if let Some(monitor) = service.monitors.get_mut(&task) {
                reactor.advance_task(task, || monitor.advance());
            }
        }
        service.due.extend(reactor.wait_for(if inbox.agenda.may_sleep() { Duration::MAX } else { Duration::ZERO }));
    }
}

impl Service<'_> {
    fn add(&mut self, mesh: Arc<Mesh>) {
        let task = mesh.seat.task;
        self.tasks.insert(address_of(&mesh), task);
        self.monitors.insert(task, Monitor::new(self.reactor, mesh));
        self.due.insert(task);
    }

    fn remove_closed(&mut self) {
        for task in &self.due {
            let is_closed = |monitor: &Monitor<'_>| monitor.mesh.is_closed.load(Ordering::Acquire);
            let Some(Monitor { mesh, .. }) = self.monitors.get(task).filter(|monitor| is_closed(monitor)) else {
                continue;
            };
            let last_words = wire::encode(&mesh.control.with_replica(Replica::last_words));
            self.closed.truncate(REMEMBERED);
            self.closed.push_front((address_of(mesh), last_words));
            self.tasks.remove(&address_of(mesh));
            self.monitors.remove(task);
        }
    }

    /// Hands `caller` to its communicator, refuses it, or keeps it waiting.
    fn direct(&mut self, caller: Caller) {
        let reactor = self.reactor;
        let wanted = (caller.request.id, caller.request.to as usize);
        let monitor = self.tasks.get(&wanted).and_then(|task| self.monitors.get_mut(task));
        if caller.request.listener != self.listener {
            self.refusals.push(Box::pin(refuse(reactor, caller.socket, Answer::WrongListener, Vec::new())));
        } else if let Some(monitor) = monitor.filter(|monitor| *monitor.mesh.secret == caller.secret) {
            self.due.insert(monitor.mesh.seat.task);
            monitor.answer(caller);
        } else if let Some((_, frame)) = self.closed.iter().find(|(address, _)| *address == wanted) {
            self.refusals.push(Box::pin(refuse(reactor, caller.socket, Answer::Closed, frame.clone())));
        } else if reactor.attempt(caller.socket.interest(false), || caller.socket.read(&mut [0], &mut [])).is_none() {
            self.callers.push(caller);
        }
    }
}

async fn refuse(reactor: &Reactor, socket: Socket, answer: Answer, last_words: Vec<u8>) {
    if connection::reply(reactor, &socket, answer).await.is_ok() {
        Framed::new(socket).send(&last_words);
    }
}
