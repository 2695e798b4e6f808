//! The one background thread that accepts and makes the connections of every communicator that comes from a join.
//!
//! The thread owns the rank's listeners. It greets each caller, and passes it to the [`Monitor`] of the communicator
//! that the caller asks for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::acceptor::{self, Acceptor};
use super::addressing::Addressing;
use super::listeners::{ListenerId, ListenerInfo, Listeners};
use super::mesh::Mesh;
use super::monitor::Monitor;
use super::peer_request::{self, PeerAnswer, PeerCaller, SocketKind};
use super::reactor::{Conversation, Reactor, TaskId, advance_all};
use super::ready_queue::{BackgroundTask, ReadyQueue};
use super::secret::Secret;
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::os::{self, Doorbell, ForkGeneration, JoinHandle, Socket, lock};
use crate::protocol::{CommunicatorId, Replica, Timers};
use crate::{Result, Transport};

/// A caller that has not proved itself by then is dropped. A rank that was stopped calls again.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
/// How long the listeners rest when there is no descriptor for a caller.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);
/// How many closed communicators can still tell a late caller how they ended.
const REMEMBERED: usize = 256;

/// A handle to the background thread. Dropping it stops the thread and closes the listeners.
pub struct ConnectionService {
    inbox: Arc<ServiceInbox>,
    thread: Option<JoinHandle<()>>,
    listeners: ListenerInfo,
}

/// What other threads pass to the background thread.
struct ServiceInbox {
    /// The secrets of the jobs that the thread serves.
    secrets: Mutex<Vec<Weak<Secret>>>,
    new_meshes: Mutex<Vec<Arc<Mesh>>>,
    is_stopping: AtomicBool,
    queue: Arc<ReadyQueue>,
    /// The times for a caller whose communicator is not known yet.
    timers: Timers,
}

/// The settings on which two jobs must agree to share their listeners.
#[derive(PartialEq)]
struct SharingKey {
    ports: RangeInclusive<u16>,
    transport: Transport,
    allowed_addresses: Vec<IpAddr>,
}

struct SharedService {
    key: SharingKey,
    /// A forked child inherits the entry, but not the thread.
    fork_generation: ForkGeneration,
    service: Weak<ConnectionService>,
}

impl ConnectionService {
    /// Returns a service that accepts callers of the job of `secret`, for as long as that secret is held.
    pub fn open(addressing: &Addressing, secret: &Arc<Secret>, settings: &Settings) -> Result<Arc<Self>> {
        let service = match &settings.ports {
            None => Self::start(addressing, settings)?,
            Some(ports) => Self::share_or_start(ports.clone(), addressing, settings)?,
        };
        service.inbox.add_secret(secret);
        Ok(service)
    }

    /// A process that is kept to certain `ports` may have only one port, so its jobs share one service.
    fn share_or_start(ports: RangeInclusive<u16>, addressing: &Addressing, settings: &Settings) -> Result<Arc<Self>> {
        static SHARED: Mutex<Vec<SharedService>> = Mutex::new(Vec::new());

        let key = SharingKey { ports, transport: settings.transport, allowed_addresses: addressing.allowed().to_vec() };
        let mut shared = lock(&SHARED);
        shared.retain(|entry| !entry.fork_generation.is_inherited() && entry.service.strong_count() > 0);
        if let Some(running) = shared.iter().filter(|entry| entry.key == key).find_map(|entry| entry.service.upgrade())
        {
            return Ok(running);
        }
        let service = Self::start(addressing, settings)?;
        shared.push(SharedService { key, fork_generation: ForkGeneration::here(), service: Arc::downgrade(&service) });
        Ok(service)
    }

    fn start(addressing: &Addressing, settings: &Settings) -> Result<Arc<Self>> {
        let listeners = Listeners::open(addressing, settings)?;
        let listener_info = listeners.info;
        let doorbell = Doorbell::new().map_err(acceptor::out_of_descriptors)?;
        let inbox = Arc::new(ServiceInbox {
            secrets: Mutex::default(),
            new_meshes: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            queue: ReadyQueue::new(doorbell),
            timers: Timers::new(settings.timeout, settings.host_timeout, 1),
        });
        let reactor = Reactor::default();
        let threads_inbox = inbox.clone();
        let thread = os::spawn("nccl-stub-watch", move || ServiceLoop::new(&reactor, &threads_inbox, listeners).run())?;
        Ok(Arc::new(Self { inbox, thread: Some(thread), listeners: listener_info }))
    }

    pub fn listeners(&self) -> ListenerInfo {
        self.listeners
    }

    /// Makes the task of a communicator that is about to be [added](Self::add).
    pub fn new_task(&self) -> BackgroundTask {
        self.inbox.queue.new_task()
    }

    /// Has the thread look after `mesh` until that is closed.
    pub fn add(&self, mesh: Arc<Mesh>) {
        lock(&self.inbox.new_meshes).push(mesh.clone());
        (mesh.task.nudge)();
    }
}

impl Drop for ConnectionService {
    fn drop(&mut self) {
        self.inbox.is_stopping.store(true, Ordering::Release);
        self.inbox.queue.doorbell.ring();
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl ServiceInbox {
    fn add_secret(&self, secret: &Arc<Secret>) {
        let mut secrets = lock(&self.secrets);
        secrets.retain(|secret| secret.strong_count() > 0);
        secrets.push(Arc::downgrade(secret));
    }

    /// Copies the secrets of the jobs that still run.
    fn live_secrets(&self) -> Vec<Secret> {
        lock(&self.secrets).iter().filter_map(Weak::upgrade).map(|secret| *secret).collect()
    }
}

/// What a caller asks for. The rank is part of it because threads that share a service may be ranks of one
/// communicator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Callee {
    communicator: CommunicatorId,
    rank: usize,
}

impl Callee {
    fn of(mesh: &Mesh) -> Self {
        Self { communicator: mesh.control.id, rank: mesh.own_rank() }
    }
}

struct ClosedCallee {
    callee: Callee,
    /// The encoded control messages that say how the communicator ended.
    final_messages: Vec<u8>,
}

struct PeerListener<'a> {
    acceptor: Acceptor<'a, PeerCaller>,
    kind: SocketKind,
}

/// The state of the background thread.
struct ServiceLoop<'a> {
    reactor: &'a Reactor,
    inbox: &'a ServiceInbox,
    listener_id: ListenerId,
    monitors: BTreeMap<TaskId, Monitor<'a>>,
    tasks: BTreeMap<Callee, TaskId>,
    /// The monitors that have something to do.
    ready: BTreeSet<TaskId>,
    /// The most recently closed communicator is at the front.
    closed: VecDeque<ClosedCallee>,
    /// A caller waits here until this rank has made the communicator that it asks for.
    callers: Vec<PeerCaller>,
    /// The refusals that are still being sent.
    refusals: Vec<Conversation<'a, ()>>,
    listeners: Vec<PeerListener<'a>>,
    /// After a shortage of descriptors, no caller is accepted before this time.
    accepts_from: Instant,
}

impl<'a> ServiceLoop<'a> {
    fn new(reactor: &'a Reactor, inbox: &'a ServiceInbox, sockets: Listeners) -> Self {
        let mut listeners = Vec::new();
        if let Some(socket) = sockets.local {
            listeners.push(PeerListener { acceptor: Acceptor::new(socket), kind: SocketKind::Local });
        }
        if let Some(socket) = sockets.tcp {
            listeners.push(PeerListener { acceptor: Acceptor::new(socket), kind: SocketKind::Tcp });
        }
        Self {
            reactor,
            inbox,
            listener_id: sockets.info.id,
            monitors: BTreeMap::new(),
            tasks: BTreeMap::new(),
            ready: BTreeSet::new(),
            closed: VecDeque::new(),
            callers: Vec::new(),
            refusals: Vec::new(),
            listeners,
            accepts_from: os::now(),
        }
    }

    fn run(mut self) {
        loop {
            self.reactor.answer_doorbell(&self.inbox.queue.doorbell);
            if self.inbox.is_stopping.load(Ordering::Acquire) {
                return;
            }
            self.ready.extend(self.inbox.queue.take_ready());
            self.add_new_meshes();
            self.remove_closed_meshes();

            self.accept_callers();
            for caller in std::mem::take(&mut self.callers) {
                self.route(caller);
            }
            advance_all(&mut self.refusals);
            self.advance_ready_monitors();

            let limit = if self.inbox.queue.prepare_to_sleep() { Duration::MAX } else { Duration::ZERO };
            self.ready.extend(self.reactor.wait_for(limit));
        }
    }

    fn add_new_meshes(&mut self) {
        let new_meshes = std::mem::take(&mut *lock(&self.inbox.new_meshes));
        for mesh in new_meshes {
            let task = mesh.task.id;
            debug_assert!(!self.monitors.contains_key(&task), "a mesh is added once");
            self.tasks.insert(Callee::of(&mesh), task);
            self.monitors.insert(task, Monitor::new(self.reactor, mesh));
            self.ready.insert(task);
        }
    }

    /// A mesh nudges its task as it closes, so only the ready tasks need a look.
    fn remove_closed_meshes(&mut self) {
        for task in &self.ready {
            let Some(mesh) = self.monitors.get(task).map(Monitor::mesh) else { continue };
            if !mesh.is_closed() {
                continue;
            }
            let callee = Callee::of(mesh);
            let final_messages = wire::encode(&mesh.control.with_replica(Replica::final_messages));
            self.closed.truncate(REMEMBERED);
            self.closed.push_front(ClosedCallee { callee, final_messages });
            self.tasks.remove(&callee);
            self.monitors.remove(task);
        }
    }

    /// Greets new callers, and adds those that have proved themselves to `self.callers`.
    fn accept_callers(&mut self) {
        let Self { reactor, inbox, .. } = *self;
        for listener in &mut self.listeners {
            if os::now() < self.accepts_from {
                reactor.wake_at(self.accepts_from);
                continue;
            }
            let kind = listener.kind;
            let outcome = listener.acceptor.admit(reactor, &mut self.callers, |socket| {
                let greeting = peer_request::hear_request(reactor, socket, kind, inbox.live_secrets(), inbox.timers);
                Box::pin(reactor.within(GREETING_LIMIT, greeting))
            });
            if let Err(shortage) = outcome {
                // Nothing says which communicator the caller wanted, so every one of them is told.
                for monitor in self.monitors.values() {
                    monitor.mesh().control.update(|replica| replica.fall_short(shortage.clone()));
                }
                self.accepts_from = os::now() + SHORTAGE_PAUSE;
                reactor.wake_at(self.accepts_from);
            }
        }
    }

    /// Hands `caller` to its communicator, refuses it, or keeps it waiting.
    fn route(&mut self, caller: PeerCaller) {
        if caller.request.listener != self.listener_id {
            self.refuse(caller.socket, PeerAnswer::WrongListener, Vec::new());
            return;
        }
        let callee = Callee { communicator: caller.request.communicator, rank: caller.request.to as usize };
        if let Some(task) = self.tasks.get(&callee)
            && let Some(monitor) = self.monitors.get_mut(task)
            && *monitor.mesh().secret == caller.secret
        {
            self.ready.insert(*task);
            monitor.answer(caller);
            return;
        }
        if let Some(closed) = self.closed.iter().find(|closed| closed.callee == callee) {
            self.refuse(caller.socket, PeerAnswer::Closed, closed.final_messages.clone());
            return;
        }
        // A caller says nothing until it is answered, so a read that does not block means that it has given up.
        let read = self.reactor.attempt(caller.socket.interest(false), || caller.socket.read(&mut [0], &mut []));
        if read.is_none() {
            self.callers.push(caller);
        }
    }

    fn refuse(&mut self, socket: Socket, answer: PeerAnswer, final_messages: Vec<u8>) {
        let reactor = self.reactor;
        self.refusals.push(Box::pin(async move {
            if answer.send(reactor, &socket).await.is_ok() {
                Framed::new(socket).send(&final_messages);
            }
        }));
    }

    fn advance_ready_monitors(&mut self) {
        for task in std::mem::take(&mut self.ready) {
            if let Some(monitor) = self.monitors.get_mut(&task) {
                self.reactor.advance_task(task, || monitor.advance());
            }
        }
    }
}
