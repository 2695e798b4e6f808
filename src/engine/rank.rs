//! One rank of a CPU communicator: how it joins, runs tasks and leaves.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use super::algorithm;
use super::bootstrap::{self, Connected, Meeting, PeerInfo, Secret, Site, UniqueId};
use super::control::{Control, Monitor, UNNUMBERED};
use super::endpoint::{Endpoint, block_on, drive_together};
use crate::config::Settings;
use crate::config::launcher::Placement;
use crate::operation::Call;
use crate::operation::{self, Reduction, Task, World};
use crate::os::{self, Birthplace};
use crate::{Error, Result, Transport, cuda};

/// Calls from several threads take turns. Dropping it tells the peers that this rank has left.
pub(crate) struct Engine {
    /// Holds the first failure and what is known of the peers. Any thread may abort through it.
    pub control: Arc<Control>,
    /// Whether any rank names a device or requires NCCL, so that all must agree on a backend.
    pub wants_gpu: bool,
    endpoint: Mutex<Endpoint>,
    /// The thread that holds the endpoint, or 0.
    holder: AtomicUsize,
    piece: usize,
    transports: Vec<Option<Transport>>,
    monitor: Option<Monitor>,
    birthplace: Birthplace,
    pub(super) secret: Secret,
    pub(super) site: Option<Site>,
    pub(super) has_shrunk: AtomicBool,
}

/// The endpoint, for the length of one call.
struct Turn<'a> {
    endpoint: MutexGuard<'a, Endpoint>,
    holder: &'a AtomicUsize,
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.holder.store(0, Ordering::Relaxed);
    }
}

impl Engine {
    pub fn join(id: &UniqueId, world: World, settings: &Settings) -> Result<Self> {
        Self::joined(id.meeting(settings).and_then(|meeting| bootstrap::join(&meeting, world, settings)))
    }

    pub fn join_launched(placement: &Placement, settings: &Settings) -> Result<Self> {
        match World::new(placement.rank, placement.ranks)? {
            World { ranks: 1, .. } => Self::alone(settings),
            world => Self::joined(bootstrap::join(&Meeting::at(&placement.place, settings), world, settings)),
        }
    }

    /// Joins the threads of this process that give the same `name`.
    pub fn join_named(name: &str, world: World, settings: &Settings) -> Result<Self> {
        Self::joined(bootstrap::meet(&format!("named {name}"), world, settings, &mut || Ok(())))
    }

    /// A world of threads, with one rank for each of `settings`.
    pub fn local(settings: Vec<Settings>) -> Result<Vec<Self>> {
        let members = settings.into_iter().map(|settings| Ok((PeerInfo::new(None, &settings)?.0, settings)));
        let world = bootstrap::wire(members.collect::<Result<_>>()?).map_err(|error| error.context("join failed"))?;
        world.into_iter().map(Self::start).collect()
    }

    /// A world of one.
    pub fn alone(settings: &Settings) -> Result<Self> {
        Ok(Self::local(vec![settings.clone()])?.swap_remove(0))
    }

    fn joined(connected: Result<Connected>) -> Result<Self> {
        connected.and_then(Self::start).map_err(|error| {
            tracing::warn!(%error, "join failed");
            error.context("join failed")
        })
    }

    pub(super) fn start(Connected { control, plan, links, secret, site }: Connected) -> Result<Self> {
        let transports: Vec<_> = links.iter().map(|link| link.transport()).collect();
        let peers_by = |transport| transports.iter().filter(|&&each| each == Some(transport)).count();
        let World { rank, ranks } = control.world;
        tracing::info!(
            rank,
            ranks,
            shm_peers = peers_by(Transport::Shm),
            tcp_peers = peers_by(Transport::Tcp),
            "joined"
        );
        Ok(Self {
            monitor: (site.is_some() && ranks > 1).then(|| Monitor::start(control.clone())).transpose()?,
            endpoint: Mutex::new(Endpoint::new(control.clone(), plan, links)),
            holder: AtomicUsize::new(0),
            piece: plan.piece(),
            wants_gpu: plan.wants_gpu,
            birthplace: Birthplace::here(),
            has_shrunk: AtomicBool::new(false),
            control,
            transports,
            secret,
            site,
        })
    }

    #[inline]
    pub fn world(&self) -> World {
        self.control.world
    }

    pub fn settings(&self) -> &Settings {
        &self.control.settings
    }

    /// How `peer` is reached; `None` for this rank itself and for one that does not exist.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        self.transports.get(peer).copied().flatten()
    }

    /// Whether this is a forked child's copy, which must not touch the parent's communicator in any way.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.birthplace.is_inherited()
    }

    /// Fails if the communicator has failed or was inherited.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::argument("this communicator was inherited through fork: a child must join its own"));
        }
        self.control.check(UNNUMBERED)
    }

    /// Like [`check`](Self::check), but lets pass a peer's failure that came after every call made here.
    pub fn check_so_far(&self) -> Result<()> {
        match self.control.completed() {
            completed if completed == 0 || self.is_inherited() => self.check(),
            completed => self.control.check(completed),
        }
    }

    /// Fails the communicator on every rank, and frees a call that is blocked on another thread.
    pub fn abort(&self, reason: &str) {
        if !self.is_inherited() {
            self.control.abort(reason);
        }
    }

    /// Runs one task to its end. Device spans are staged, and their results follow in stream order.
    pub fn run(&self, task: &mut Task<'_>) -> Result<()> {
        if task.is_point_to_point() {
            return Self::run_together(&mut [(self, std::slice::from_mut(task))]);
        }
        self.admit(task)?;
        let endpoint = &mut *self.take_turn(false).map_err(|error| self.control.turned_away(error, task))?.endpoint;
        endpoint.number = endpoint.control.enter();
        let outcome = algorithm::try_pair(endpoint, task).unwrap_or_else(|| run_steps(endpoint, task));
        conclude(endpoint, task, outcome)
    }

    /// Returns when every rank has made `call`.
    pub fn agree(&self, call: Call) -> Result<()> {
        self.run(&mut Task::barrier(self.world(), call))
    }

    /// Runs a group, which may span several communicators (each listed once) or several ranks of one. On each,
    /// the collectives run in order, and then all the sends and receives at once. If a task is refused, none is run.
    pub fn run_together(groups: &mut [(&Self, &mut [Task<'_>])]) -> Result<()> {
        for (engine, tasks) in groups.iter() {
            tasks.iter().try_for_each(|task| engine.admit(task))?;
            operation::sends_to_self(tasks)?;
        }
        if let [(engine, tasks)] = groups {
            return block_on(group(&mut engine.take_turn_for(tasks, false)?.endpoint, tasks));
        }
        // Threads take endpoints in one order, so that two groups cannot each hold what the other needs.
        groups.sort_by_key(|(engine, _)| std::ptr::from_ref(*engine));
        let mut operations: Vec<Pin<Box<dyn Future<Output = _>>>> = Vec::new();
        for (engine, tasks) in groups {
            let mut turn = engine.take_turn_for(tasks, true)?;
            operations.push(Box::pin(async move { group(&mut turn.endpoint, tasks).await }));
        }
        drive_together(operations)
    }

    /// Refuses, before anything is sent, what this engine cannot run.
    #[inline(always)]
    fn admit(&self, task: &Task<'_>) -> Result<()> {
        if let (Reduction::Closure(_), size) = (&task.reduction, task.call.unit().size)
            && size > self.piece
        {
            let (operation, limit) = (task.operation, self.piece);
            return Err(Error::argument(format_args!(
                "{operation}: an element of {size} bytes is over this world's limit of {limit}"
            )));
        }
        if let Reduction::Kernel(_) = task.reduction {
            return Err(Error::argument(format_args!("{}: a kernel can reduce only device buffers", task.operation)));
        }
        if task.on_device() { cuda::refuse_capture(task.stream) } else { Ok(()) }
    }

    fn take_turn_for(&self, tasks: &[Task<'_>], is_cooperative: bool) -> Result<Turn<'_>> {
        let name = |error| tasks.iter().take(1).fold(error, |error, first| self.control.turned_away(error, first));
        self.take_turn(is_cooperative).map_err(name)
    }

    #[inline(always)]
    fn take_turn(&self, is_cooperative: bool) -> Result<Turn<'_>> {
        if self.is_inherited() {
            self.check()?;
        }
        let thread = os::thread_token();
        let endpoint = match self.endpoint.try_lock() {
            Ok(endpoint) => Ok(endpoint),
            Err(TryLockError::Poisoned(poisoned)) => Err(poisoned),
            // Relaxed: only this thread ever stores its own token.
            Err(TryLockError::WouldBlock) if self.holder.load(Ordering::Relaxed) == thread => {
                return Err(Error::argument("a communicator cannot be called from inside one of its own calls"));
            }
            // The holder's wait has a deadline, so this one has too.
            Err(TryLockError::WouldBlock) => {
                self.check()?;
                self.endpoint.lock()
            }
        };
        let mut endpoint = endpoint.map_err(|_: PoisonError<_>| self.control.abort("it panicked inside a call"))?;
        // Only now, because the last holder may have failed, and left a message of its call on a link.
        self.control.check(UNNUMBERED)?;
        self.holder.store(thread, Ordering::Relaxed);
        endpoint.is_cooperative = is_cooperative;
        Ok(Turn { endpoint, holder: &self.holder })
    }

    #[cfg(test)]
    pub(super) fn endpoint(&self) -> MutexGuard<'_, Endpoint> {
        crate::os::lock(&self.endpoint)
    }
}

async fn collective(endpoint: &mut Endpoint, task: &mut Task<'_>) -> Result<()> {
    endpoint.number = endpoint.control.enter();
    let outcome = algorithm::collective(endpoint, task).await;
    conclude(endpoint, task, outcome)
}

/// Kept out of line, so that the short path does not pay for its stack frame.
#[inline(never)]
fn run_steps(endpoint: &mut Endpoint, task: &mut Task<'_>) -> Result<()> {
    block_on(algorithm::collective(endpoint, task))
}

#[inline]
fn conclude(endpoint: &mut Endpoint, task: &Task<'_>, outcome: Result<()>) -> Result<()> {
    match outcome {
        Ok(()) => {
            endpoint.control.complete(endpoint.number);
            Ok(())
        }
        Err(error) => Err(endpoint.fail(error, task)),
    }
}

async fn group(endpoint: &mut Endpoint, tasks: &mut [Task<'_>]) -> Result<()> {
    for task in tasks.iter_mut().filter(|task| !task.is_point_to_point()) {
        collective(endpoint, task).await?;
    }
    let Some(first) = tasks.iter().find(|task| task.is_point_to_point()) else { return Ok(()) };
    endpoint.number = UNNUMBERED;
    algorithm::point_to_point(endpoint, tasks).await.map_err(|error| endpoint.fail(error, first))
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The thread does not exist here, and its doorbell is the parent's.
            return std::mem::forget(self.monitor.take());
        }
        if std::thread::panicking() {
            self.control.abort("it panicked");
        }
        self.control.leave();
        drop(self.monitor.take());
    }
}
