//! One rank of a CPU communicator: how it joins, runs tasks and leaves.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use scopeguard::ScopeGuard;

use super::algorithm;
use super::bootstrap::{self, Connected, Network, Origin, PeerInfo, Rendezvous, UniqueId};
use super::control::Control;
use super::endpoint::sharing::Sharing;
use super::endpoint::{self, Bystanders, Caller, Endpoint, Pipes, Supply, block_on};
use super::hosts::Hosts;
use super::vigil::Vigil;
use crate::config::Settings;
use crate::config::launcher::{self, Placement};
use crate::memory::SpanMut;
use crate::operation::{self, Reduction, Task, World};
use crate::operation::{Call, Operation, Unit};
use crate::os::{Exclusive, HostShare, Turn, reentry};
use crate::protocol::UNNUMBERED;
use crate::reduce::Pairing;
use crate::{Error, Result, Transport};

/// Collectives from several threads take turns, and sends and receives go on beside them. Dropping it tells the peers that this rank has left.
pub(crate) struct Engine {
    /// Holds the first failure and what is known of the peers. Any thread may abort through it.
    pub(super) control: Arc<Control>,
    /// Whether any rank names a device or requires NCCL, so that all must agree on a backend.
    pub wants_gpu: bool,
    pub host: HostShare,
    pub(super) sharing: Arc<Sharing>,
    pub(super) endpoint: Exclusive<Endpoint>,
    piece: usize,
    /// The placement, if reductions are to follow it.
    followed_hosts: Option<Box<Hosts>>,
    /// Whether this rank joined a running job, in the place of a lost one.
    pub is_replacement: bool,
    pipes: Arc<Pipes>,
    pub(super) network: Network,
    pub(super) origin: Option<Origin>,
    pub(super) has_shrunk: AtomicBool,
    pub(super) splits: AtomicU64,
    /// How many calls this rank has [abandoned](Self::abandon_call).
    abandoned: AtomicU64,
    /// How often `subgroup` has been called with each list.
    pub(super) subgroup_calls: Mutex<BTreeMap<Vec<usize>, u64>>,
}

impl Engine {
    pub fn join(id: &UniqueId, world: World, settings: &Settings) -> Result<Self> {
        Self::joined(
            id.rendezvous(settings).and_then(|it| bootstrap::join(&it, world, settings, Self::await_admission)),
        )
    }

    /// Joins the job that a launcher started, or with none, makes a world of one.
    pub fn from_env(mut settings: Settings) -> Result<Self> {
        let Some(placement) = launcher::placement()? else { return Self::alone(&settings) };
        if placement.ranks > 1 {
            settings.take_seat(&format!("{} {}", placement.ranks, placement.address.identity()), placement.rank)?;
        }
        Self::join_launched(&placement, &settings)
    }

    pub fn join_launched(placement: &Placement, settings: &Settings) -> Result<Self> {
        match World::new(placement.rank, placement.ranks)? {
            World { ranks: 1, .. } => Self::alone(settings),
            world => {
                let rendezvous = Rendezvous::at(&placement.address, settings);
                Self::joined(bootstrap::join(&rendezvous, world, settings, Self::await_admission))
            }
        }
    }

    /// Joins the threads of this process that give the same `name`.
    pub fn join_named(name: &str, world: World, settings: &Settings) -> Result<Self> {
        Self::joined(bootstrap::meet(name, world, settings).map(Self::start))
    }

    /// A world of threads, with one rank for each of `settings`.
    pub fn local(settings: Vec<Settings>) -> Result<Vec<Self>> {
        let members = settings.into_iter().map(|settings| Ok((PeerInfo::new(&settings)?, settings)));
        let world = bootstrap::wire(members.collect::<Result<_>>()?).map_err(|error| error.context("join failed"))?;
        Ok(world.into_iter().map(Self::start).collect())
    }

    /// A world of one.
    pub fn alone(settings: &Settings) -> Result<Self> {
        Ok(Self::local(vec![settings.clone()])?.swap_remove(0))
    }

    /// The survivors make the call that a replacement waits in, once they have agreed to admit it.
    fn await_admission(connected: Connected) -> Result<Self> {
        let engine = Self::start(connected);
        if engine.is_replacement {
            engine.agree(Call::bare(Operation::Join))?;
        }
        Ok(engine)
    }

    fn joined(outcome: Result<Self>) -> Result<Self> {
        outcome.map_err(|error| {
            tracing::info!(%error, "join failed");
            error.context("join failed")
        })
    }

    pub(super) fn start(Connected { network, origin, is_replacement }: Connected) -> Self {
        let (control, plan, links) = (network.control.clone(), network.plan, network.take_links());
        let peers_by = |transport| links.iter().filter(|link| link.transport() == Some(transport)).count();
        let World { rank, ranks } = control.world;
        tracing::info!(
            rank,
            ranks,
            shm_peers = peers_by(Transport::Shm),
            tcp_peers = peers_by(Transport::Tcp),
            "joined"
        );
        let pipes = Arc::new(Pipes::new(network.links.clone(), ranks, !plan.is_crowded));
        let endpoint = Endpoint::new(control.clone(), plan, links, pipes.clone());
        Self {
            sharing: endpoint.sharing.clone(),
            endpoint: Exclusive::new(endpoint),
            piece: plan.piece(),
            followed_hosts: plan.follows_hosts.then(|| Box::new(plan.hosts)),
            wants_gpu: plan.wants_gpu,
            host: plan.host,
            has_shrunk: AtomicBool::new(false),
            splits: AtomicU64::new(0),
            abandoned: AtomicU64::new(0),
            subgroup_calls: Mutex::default(),
            control,
            is_replacement,
            network,
            pipes,
            origin,
        }
    }

    #[inline]
    pub fn world(&self) -> World {
        self.control.world
    }

    /// The pairs of ranks whose operands are combined, as [`Pairing::levels`] gives them, in the order that is set.
    pub fn pairs(&self) -> Vec<Vec<(usize, usize)>> {
        self.followed_hosts
            .as_deref()
            .map_or_else(|| Pairing::new(self.world().ranks).levels().collect(), Hosts::levels)
    }

    pub fn settings(&self) -> &Settings {
        &self.control.settings
    }

    /// How `peer` is reached; `None` for this rank itself and for one that does not exist.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        self.network.links.transport(peer)
    }

    /// Whether this is a forked child's copy, which must not touch the parent's communicator in any way.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.network.birthplace.is_inherited()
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

    /// Runs `body`, and fails the communicator if a panic leaves it. That holds during another panic too.
    #[inline(always)]
    pub fn fail_on_panic<T>(&self, body: impl FnOnce() -> T) -> T {
        let guard = self.panic_guard();
        let outcome = body();
        ScopeGuard::into_inner(guard);
        outcome
    }

    #[inline(always)]
    fn panic_guard(&self) -> ScopeGuard<(), impl FnOnce(())> {
        scopeguard::guard((), |()| self.abort("it panicked inside a call"))
    }

    /// How long this rank has waited, and for whom. It can be read during a call.
    pub fn waits(&self) -> Arc<super::Waits> {
        self.pipes.waits.clone()
    }

    /// Counts a call that this rank will never make, though its peers may. Every later task shows the count.
    pub fn abandon_call(&self) {
        // Relaxed: the executor orders this among the calls.
        self.abandoned.fetch_add(1, Ordering::Relaxed);
    }

    /// `task` as the peers are to see it, if that differs from how it was made.
    #[inline(always)]
    fn stamped<'a>(&self, task: &Task<'a>) -> Option<Box<Task<'a>>> {
        match self.abandoned.load(Ordering::Relaxed) {
            0 => None,
            calls => Some(task.after_abandoning(calls)),
        }
    }

    /// Runs one task to its end. Its spans are in host memory.
    pub fn run(&self, task: &Task<'_>) -> Result<()> {
        if task.is_point_to_point() {
            return self.run_group(std::slice::from_ref(task), None);
        }
        self.admit(task)?;
        let stamped = self.stamped(task);
        let task = stamped.as_deref().unwrap_or(task);
        let endpoint = &mut *self.take_turn(false).map_err(|error| self.control.turned_away(error, task))?;
        // The failure must come before the turn ends, or the next call would find the links in mid-message.
        self.fail_on_panic(
            #[inline(always)]
            || {
                endpoint.number = self.control.enter();
                let outcome = algorithm::run(endpoint, task);
                self.conclude(endpoint.number, task, outcome)
            },
        )
    }

    /// Returns when every rank has made `call`.
    pub fn agree(&self, call: Call) -> Result<()> {
        self.run(&Task::barrier(self.world(), call))
    }

    /// Every rank's `own` value, as a step of `operation`.
    pub fn all_gather<T: Pod>(&self, operation: Operation, own: T) -> Result<Vec<T>> {
        let mut all = vec![own; self.world().ranks];
        self.run(&Task::in_place(operation, self.world(), Unit::of::<T>(), SpanMut::of(&mut all), 0)?)?;
        Ok(all)
    }

    /// Runs the collectives among `tasks` in order, and then all the sends and receives at once. If a task is refused,
    /// none is run.
    pub fn run_group(&self, tasks: &[Task<'_>], bystanders: Option<&dyn Bystanders>) -> Result<()> {
        block_on(self.advance(tasks, Caller::Alone(bystanders), None))
    }

    /// Like [`run_group`](Self::run_group), as a part of a longer operation. It is pending only for a cooperative `caller`.
    pub async fn advance(&self, tasks: &[Task<'_>], caller: Caller<'_>, supply: Option<&dyn Supply>) -> Result<()> {
        self.admit_group(tasks)?;
        let turn = self.take_turn_for(tasks, matches!(caller, Caller::Cooperative))?;
        self.group(turn, tasks, caller, supply).await
    }

    /// Refuses, before anything is sent, a group that this engine cannot run.
    pub fn admit_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        tasks.iter().try_for_each(|task| self.admit(task))?;
        operation::sends_to_self(tasks).map(drop)
    }

    /// Drives several ranks on one thread.
    #[cfg(test)]
    pub(super) fn run_together(groups: &mut [(&Self, &[Task<'_>])]) -> Result<()> {
        let operations =
            groups.iter().map(|(engine, tasks)| Box::pin(engine.advance(tasks, Caller::Cooperative, None)) as _);
        endpoint::drive_together(operations.collect())
    }

    /// A panic in another of a group's communicators drops this unfinished, which fails this one too.
    async fn group(
        &self,
        mut turn: Option<Turn<'_, Endpoint>>,
        tasks: &[Task<'_>],
        caller: Caller<'_>,
        supply: Option<&dyn Supply>,
    ) -> Result<()> {
        let stamped: Option<Vec<_>> = tasks.iter().map(|task| self.stamped(task).map(|task| *task)).collect();
        let tasks = stamped.as_deref().unwrap_or(tasks);
        let guard = self.panic_guard();
        let run = async {
            if let Some(endpoint) = &mut turn {
                for task in tasks.iter().filter(|task| !task.is_point_to_point()) {
                    endpoint.number = self.control.enter();
                    let outcome = algorithm::collective(endpoint, task).await;
                    self.conclude(endpoint.number, task, outcome)?;
                }
            }
            let Some(first) = tasks.iter().find(|task| task.is_point_to_point()) else { return Ok(()) };
            turn = None;
            let outcome = endpoint::transfer(&self.control, &self.pipes, supply, tasks, caller).await;
            outcome.map_err(|error| self.control.fail_in(error, Some(first)))
        };
        let outcome = run.await;
        ScopeGuard::into_inner(guard);
        outcome
    }

    #[inline]
    fn conclude(&self, number: u64, task: &Task<'_>, outcome: Result<()>) -> Result<()> {
        outcome.map(|()| self.control.complete(number)).map_err(|error| self.control.fail_in(error, Some(task)))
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
        Ok(())
    }

    /// Sends and receives need no turn.
    fn take_turn_for(&self, tasks: &[Task<'_>], is_cooperative: bool) -> Result<Option<Turn<'_, Endpoint>>> {
        let turn = match tasks.iter().all(Task::is_point_to_point) {
            true => self.check().and_then(|()| self.refuse_reentry()).map(|()| None),
            false => self.take_turn(is_cooperative).map(Some),
        };
        turn.map_err(|error| tasks.iter().take(1).fold(error, |error, first| self.control.turned_away(error, first)))
    }

    #[inline(always)]
    fn take_turn(&self, is_cooperative: bool) -> Result<Turn<'_, Endpoint>> {
        if self.is_inherited() {
            self.check()?;
        }
        if self.control.is_thread_waiting() {
            return Err(reentry());
        }
        let mut endpoint = self.await_turn(&self.endpoint)?;
        // Only now, because the last holder may have failed, and left a message of its call on a link.
        self.control.check(UNNUMBERED)?;
        endpoint.is_cooperative = is_cooperative;
        Ok(endpoint)
    }

    /// Fails if this thread is inside a call, and so runs the caller's code for it.
    pub fn refuse_reentry(&self) -> Result<()> {
        if self.control.is_thread_waiting() { Err(reentry()) } else { self.endpoint.refuse_reentry() }
    }

    /// Waits until no other thread of this rank holds `lock`. A failure, an interrupt or the deadline ends the wait.
    #[inline(always)]
    pub fn await_turn<'a, T>(&self, lock: &'a Exclusive<T>) -> Result<Turn<'a, T>> {
        let mut vigil = None;
        lock.take_turn(|| {
            self.check()?;
            vigil.get_or_insert_with(|| Vigil::new(self, "another thread's call")).look()
        })
    }

    #[cfg(test)]
    pub(super) fn endpoint(&self) -> Turn<'_, Endpoint> {
        self.endpoint.take_turn(|| Ok(())).unwrap()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort("it panicked");
        }
        // The peers hear of it before any link closes.
        if !self.is_inherited() {
            self.control.leave();
        }
    }
}
