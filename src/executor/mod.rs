//! When a communicator's work runs. Rust, C and Python all come through here.
//!
//! Work runs in the order in which it was issued. A blocking call runs on its caller's thread, once the
//! [`Queue`] is empty. Requests, non-blocking C calls, the checks on NCCL's calls and the host's part of
//! [staged calls](gated) run on the queue's thread. A request that waits in a send or a receive may
//! [step aside](aside).

mod aside;
mod blocking;
mod card;
mod chunks;
mod conveyor;
mod gated;
mod queue;
mod races;
mod round;
mod schedule;
mod staging_area;
mod stream_wait;
mod transfers;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use aside::Passing;
pub(crate) use gated::Plan;
pub(crate) use queue::{Completion, Order, Queue};
pub(crate) use races::RequestClaim;
pub(crate) use stream_wait::await_stream;

use self::aside::Asides;
use self::card::Card;
use self::conveyor::Room;
use self::gated::Gated;
use self::races::Claims;
use self::schedule::Obstacle;
use crate::config::Settings;
use crate::cuda::{Capture, Event};
use crate::engine::{Caller, Engine, Vigil, block_on, drive_together};
use crate::memory::Span;
use crate::operation::{Operation, Task};
use crate::os::{self, Exclusive};
use crate::{Result, cuda};

/// How far the host may run ahead of the jobs that it need not wait for.
const MAX_OVERTAKEN: usize = 1024;

/// The fields are dropped in this order.
pub(crate) struct Executor {
    pub queue: Queue,
    gated: Arc<Gated>,
    pub engine: Arc<Engine>,
    /// Set at the join, if the ranks may share a GPU.
    card: OnceLock<Card>,
    /// Made at the first blocking call on device buffers.
    room: Exclusive<Option<Room>>,
    /// For the calls that do not fit that room, as where the ranks have not agreed to cut.
    oversized_room: Exclusive<Option<Room>>,
    /// Whether any rank has a GPU, and so long tasks are cut into chunks. This and the next are the same on every rank.
    has_gpu: AtomicBool,
    may_gate: AtomicBool,
    /// Why the first staged call that held its thread did so.
    pub blocking_reason: OnceLock<Obstacle>,
    claims: Claims,
    asides: Asides,
}

impl Executor {
    pub fn new(engine: Engine, queue: Queue) -> Self {
        let engine = Arc::new(engine);
        let gated = Gated::new(queue.clone(), engine.clone());
        Self {
            queue,
            gated,
            engine,
            card: OnceLock::new(),
            room: Exclusive::default(),
            oversized_room: Exclusive::default(),
            has_gpu: AtomicBool::new(false),
            may_gate: AtomicBool::new(false),
            blocking_reason: OnceLock::new(),
            claims: Claims::default(),
            asides: Asides::default(),
        }
    }

    /// Allows gates if a rank has a GPU and no two are in one process. There one rank's stream could wait behind the
    /// other's in a hardware queue, since CUDA sees no order between them. Every rank calls this, or none.
    pub fn agree_on_gates(&self) -> Result<()> {
        if !self.engine.wants_gpu {
            return Ok(());
        }
        let has_gpu = self.engine.settings().device.is_some() && cuda::has_driver();
        let ranks = self.engine.all_gather(Operation::Join, [process_identity(), has_gpu.into()])?;
        let processes = BTreeSet::from_iter(ranks.iter().map(|[process, _]| process));
        if ranks.iter().all(|&[_, has_gpu]| has_gpu == 0) {
            return Ok(());
        }
        self.expect_device_buffers();
        let are_apart = processes.len() == ranks.len();
        let is_one_process = processes.len() == 1;
        if (are_apart || is_one_process)
            && ranks.iter().all(|&[_, has_gpu]| has_gpu != 0)
            && let Some(card) = Card::agree(&self.engine, is_one_process)?
        {
            self.card.get_or_init(|| card);
        }
        if !are_apart {
            return Ok(());
        }
        self.allow_gates();
        self.gated.share_room()
    }

    /// Has long tasks cut into chunks. Every rank calls this, or none.
    pub fn expect_device_buffers(&self) {
        self.has_gpu.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    fn has_gpu(&self) -> bool {
        self.has_gpu.load(Ordering::Relaxed)
    }

    /// Allows gates for ranks of which no two share both a process and a GPU.
    pub fn allow_gates(&self) {
        self.expect_device_buffers();
        self.may_gate.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    fn may_gate(&self) -> bool {
        self.may_gate.load(Ordering::Relaxed)
    }

    /// Runs `steps`, which are one call of the user's, named `call`. A panic that leaves them fails the communicator.
    ///
    /// So does a [race](races) with another thread, if the call `may_race`.
    #[inline(always)]
    pub fn call<T>(&self, call: &dyn Display, may_race: bool, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        let has_claimed = may_race && self.claim(call)?;
        let outcome = self.engine.fail_on_panic(steps);
        if has_claimed && let Err(race) = self.release(call) {
            return outcome.and(Err(race));
        }
        outcome
    }

    /// Counts a call that this rank will never make, in its place after the work that has been issued. From there on,
    /// this rank's calls pair only with those of ranks that have abandoned as many.
    pub fn abandon_call(&self) {
        // Any error here is the communicator's failure, after which nothing pairs.
        if self.engine.check().and_then(|()| self.await_graphs()).is_err() {
            return;
        }
        if self.queue.is_drained() {
            return self.engine.abandon_call();
        }
        let engine = self.engine.clone();
        self.queue.push(Order::Strict, move || {
            engine.abandon_call();
            None
        });
    }

    /// Runs one task on host buffers, as a step of a [call](Self::call).
    #[inline(always)]
    pub fn run(&self, task: &Task<'_>) -> Result<()> {
        if task.is_point_to_point() {
            return self.run_group(std::slice::from_ref(task));
        }
        // Without a GPU there are no graphs, so with no job in any state there is nothing to wait for.
        if !self.has_gpu() && self.queue.pending() == 0 && self.queue.aside() == 0 {
            return self.engine.run(task);
        }
        self.run_after_other_work(task)
    }

    #[inline(never)]
    fn run_after_other_work(&self, task: &Task<'_>) -> Result<()> {
        self.catch_up()?;
        self.await_memory_of(std::slice::from_ref(task))?;
        if !self.has_gpu() || chunks::is_whole(task) && !self.card.get().is_some_and(|card| card.takes(task)) {
            return self.engine.run(task);
        }
        block_on(self.advance(std::slice::from_ref(task), Caller::Alone(None)))
    }

    /// Like [`run`](Self::run), for a group on any buffers.
    pub fn run_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        if !(self.is_aside() && tasks.iter().all(Task::is_point_to_point)) {
            self.catch_up()?;
        }
        self.await_memory_of(tasks)?;
        block_on(self.advance(tasks, Caller::Alone(Some(self))))
    }

    /// Advances a group on several communicators at once. Their queues have no strict job, or are
    /// [reserved](Queue::reserve) for it.
    pub fn run_together(groups: &[(&Self, &[Task<'_>])]) -> Result<()> {
        for (executor, tasks) in groups {
            executor.await_graphs()?;
            executor.refuse_aside()?;
            executor.await_memory_of(tasks)?;
            executor.await_jobs(|timeout| executor.queue.drain_overtakable_within(timeout))?;
        }
        if let [(executor, tasks)] = groups {
            return block_on(executor.advance(tasks, Caller::Alone(None)));
        }
        groups.iter().try_for_each(|(executor, tasks)| executor.engine.admit_group(tasks))?;
        // Threads take endpoints in one order, so that two groups cannot each hold what the other needs.
        let mut groups = groups.to_vec();
        groups.sort_by_key(|(executor, _)| Arc::as_ptr(&executor.engine));
        let mut operations: Vec<Pin<Box<dyn Future<Output = _>>>> = Vec::new();
        for (executor, tasks) in groups {
            operations.push(Box::pin(executor.advance(tasks, Caller::Cooperative)));
        }
        drive_together(operations)
    }

    /// Queues a group on device buffers in the order of its streams, or if it cannot, runs it here.
    pub fn stage(&self, tasks: &[Task<'_>]) -> Result<()> {
        self.plan(tasks, &[])?.map_or_else(|| self.run_group(tasks), |plan| self.enqueue(plan, || Ok(())))
    }

    /// How to queue a group, or `None` if it has to be run by a thread that waits. `factors` is empty, or says where
    /// on the device each task's pre-multiplier is. A capture of what cannot be queued is refused.
    pub fn plan(&self, tasks: &[Task<'_>], factors: &[Span<'_>]) -> Result<Option<Plan>> {
        self.engine.check().map_err(|error| self.engine.turned_away(error, &tasks[0]))?;
        let obstacle: Obstacle = match () {
            () if self.queue.is_current() => "it is made in a background request",
            () if self.engine.settings().blocks_to_stage => "NCCL_STUB_STAGING is `blocking`",
            () if !self.may_gate() => "ranks share a process, or none had loaded CUDA when they joined",
            () => match self.gated.plan(tasks, factors, self.card.get())? {
                Ok(plan) => return Ok(Some(plan)),
                Err(obstacle) => obstacle,
            },
        };
        for task in tasks.iter().filter(|task| task.on_device() || task.call.is_on_nccl()) {
            Capture::of(task.stream)?.map_or(Ok(()), |_| Err(Capture::refusal(obstacle)))?;
        }
        if !self.queue.is_current() && self.blocking_reason.set(obstacle).is_ok() {
            let (rank, call) = (self.engine.world().rank, tasks[0].call);
            tracing::info!(rank, %call, reason = obstacle, "a staged call holds its thread until its peers have made it");
        }
        Ok(None)
    }

    /// Queues a group. What `then` puts on its streams counts as a part of it. An error fails the communicator.
    pub fn enqueue(&self, plan: Plan, then: impl FnOnce() -> Result<()>) -> Result<()> {
        self.catch_up_with_strict()?;
        self.gated.enqueue(plan, self.card.get(), then)
    }

    /// Whether a queued call has failed.
    pub fn has_failed_in_background(&self) -> bool {
        self.gated.has_failed()
    }

    /// Once a call has been captured into a graph, marks the end of the last one that was queued or replayed.
    pub fn graphs(&self) -> Option<&Arc<Event>> {
        self.gated.last_call().filter(|_| self.gated.has_graphs())
    }

    /// Whether a stream may yet push a job, as streams do once a call has been captured.
    pub fn has_unfinished_graphs(&self) -> bool {
        self.graphs().is_some_and(|last_call| {
            let _ignoring = cuda::ignore_captures();
            self.engine.check_so_far().is_ok() && matches!(last_call.is_reached(), Ok(false))
        })
    }

    /// Waits for the graphs that have been launched. Call it before pushing a strict job, which must come after theirs.
    #[inline]
    pub fn await_graphs(&self) -> Result<()> {
        if self.gated.has_graphs() { self.gated.await_graphs() } else { Ok(()) }
    }

    /// Waits for the queue's jobs, so that ranks make their calls in the order that the caller did.
    #[inline(always)]
    pub fn catch_up(&self) -> Result<()> {
        self.await_graphs()?;
        self.refuse_aside()?;
        if self.queue.is_drained() { Ok(()) } else { self.drain() }
    }

    #[inline(never)]
    fn drain(&self) -> Result<()> {
        self.engine.check()?;
        // A request that is busy with the caller's own code would not notice an abort.
        self.await_jobs(|timeout| self.queue.drain_within(timeout) || self.engine.check().is_err())?;
        if self.queue.is_drained() { Ok(()) } else { self.engine.check() }
    }

    /// Like [`catch_up`](Self::catch_up), and then waits for the requests that have stepped aside.
    pub fn finish_requests(&self) -> Result<()> {
        if self.is_aside() {
            return Ok(());
        }
        self.catch_up()?;
        if self.queue.aside() == 0 {
            return Ok(());
        }
        self.engine.check()?;
        self.await_jobs(|timeout| self.queue.finish_within(timeout) || self.engine.check().is_err())?;
        if self.queue.aside() == 0 { Ok(()) } else { self.engine.check() }
    }

    /// Like [`catch_up`](Self::catch_up), for a call that may pass the jobs that [allow it](Order::Overtakable).
    pub fn catch_up_with_strict(&self) -> Result<()> {
        if self.queue.is_overtakable() && self.queue.pending() < MAX_OVERTAKEN {
            self.refuse_aside()
        } else {
            self.catch_up()
        }
    }

    /// Calls `wait`, which sleeps for up to the given time on the queue's work, until it says that the work is done.
    /// The work's own waits have deadlines. This adds one for the caller's code in it, and heeds interrupts.
    pub fn await_jobs(&self, mut wait: impl FnMut(Duration) -> bool) -> Result<()> {
        // The jobs would be waiting for this thread's turn to end.
        self.engine.refuse_reentry()?;
        let mut vigil = Vigil::new(&self.engine, "a background request");
        while !wait(Settings::INTERRUPT_PERIOD) {
            vigil.look()?;
        }
        Ok(())
    }
}

/// The same for ranks that are in one process.
pub(crate) fn process_identity() -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((os::kernel_identity(), std::process::id()))
}
