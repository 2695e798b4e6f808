//! When a communicator's work runs. Rust, C and Python all come through here.
//!
//! Work runs in the order in which it was issued. A blocking call runs on its caller's thread, once the
//! [`Queue`] is empty. Requests, non-blocking C calls, the checks on NCCL's calls and the host's part of
//! [staged calls](gated) run on the queue's thread. A request that waits in a send or a receive may be
//! [detached] from the queue, so that later calls pass it.
//!
//! A call on device buffers that NCCL does not carry takes one of three ways:
//!
//! | Way | When |
//! |---|---|
//! | It stays on the [GPU that the ranks share](shared_gpu) | The call is long enough, and there is such a GPU |
//! | It is staged behind [gates](gated), and returns at once | No two ranks share a process, as a rule |
//! | It is staged by a [thread that waits](blocking) | Otherwise |

mod blocking;
mod chunks;
mod detached;
mod gated;
mod pipeline;
mod queue;
mod races;
mod schedule;
mod shared_gpu;
mod staged_chunk;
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

pub(crate) use detached::DetachWhen;
pub(crate) use gated::GatedPlan;
pub(crate) use queue::{Completion, JobOrder, Queue};
pub(crate) use races::RequestClaim;
pub(crate) use stream_wait::await_stream;

use self::detached::DetachedRequests;
use self::gated::{GatedStaging, StagingMethod};
use self::pipeline::StagingBuffer;
use self::races::{CallClaim, Claims};
use self::schedule::BlockingReason;
use self::shared_gpu::SharedGpu;
use crate::config::Settings;
use crate::cuda::Event;
use crate::engine::{Caller, Engine, StallWatch, block_on, drive_together};
use crate::memory::Span;
use crate::operation::{Operation, Task};
use crate::os::{self, Exclusive};
use crate::{Result, cuda};

/// What each rank tells the others at the join, so that they can agree on how device buffers travel.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RankPlacement {
    process: u64,
    /// 1 or 0.
    has_gpu: u64,
}

/// How many overtakable jobs may be pending before a caller waits for them all the same.
const MAX_OVERTAKEN: usize = 1024;

/// Decides when, and on which thread, each of a communicator's calls runs. The fields are dropped in this order.
pub(crate) struct Executor {
    pub queue: Queue,
    gated: Arc<GatedStaging>,
    pub engine: Arc<Engine>,
    /// Set at the join, if the ranks may share a GPU.
    shared_gpu: OnceLock<SharedGpu>,
    /// Made at the first blocking call on device buffers.
    staging_buffer: Exclusive<Option<StagingBuffer>>,
    /// For the calls that do not fit `staging_buffer`, as where the ranks have not agreed to cut tasks into chunks.
    oversized_staging_buffer: Exclusive<Option<StagingBuffer>>,
    /// Whether any rank has a GPU, and so long tasks are cut into chunks. It is the same on every rank.
    has_gpu: AtomicBool,
    /// Whether calls may be queued behind gates. It is the same on every rank.
    may_gate: AtomicBool,
    /// Why the first staged call that held its thread did so.
    pub blocking_reason: OnceLock<BlockingReason>,
    claims: Claims,
    detached_requests: DetachedRequests,
}

impl Executor {
    pub fn new(engine: Engine, queue: Queue) -> Self {
        let engine = Arc::new(engine);
        let gated = GatedStaging::new(queue.clone(), engine.clone());
        Self {
            queue,
            gated,
            engine,
            shared_gpu: OnceLock::new(),
            staging_buffer: Exclusive::default(),
            oversized_staging_buffer: Exclusive::default(),
            has_gpu: AtomicBool::new(false),
            may_gate: AtomicBool::new(false),
            blocking_reason: OnceLock::new(),
            claims: Claims::default(),
            detached_requests: DetachedRequests::default(),
        }
    }

    /// Allows gates if a rank has a GPU and no two are in one process. In one process, a rank's stream could wait
    /// behind another's in a hardware queue, since CUDA sees no order between them. Every rank calls this, or none.
    pub fn agree_on_gates(&self) -> Result<()> {
        if !self.engine.wants_gpu() {
            return Ok(());
        }
        let has_gpu = self.engine.settings().device.is_some() && cuda::has_driver();
        let own = RankPlacement { process: process_identity(), has_gpu: has_gpu.into() };
        let ranks = self.engine.all_gather(Operation::Join, own)?;
        let process_count = BTreeSet::from_iter(ranks.iter().map(|rank| rank.process)).len();
        let gpu_count = ranks.iter().filter(|rank| rank.has_gpu != 0).count();
        if gpu_count == 0 {
            return Ok(());
        }
        self.expect_device_buffers();
        let are_apart = process_count == ranks.len();
        if gpu_count == ranks.len() {
            let shared_gpu = if process_count == 1 {
                SharedGpu::among_threads(&self.engine)?
            } else if are_apart {
                SharedGpu::among_processes(&self.engine)?
            } else {
                None
            };
            if let Some(shared_gpu) = shared_gpu {
                self.shared_gpu.get_or_init(|| shared_gpu);
            }
        }
        if !are_apart {
            return Ok(());
        }
        self.allow_gates();
        self.gated.allocate_window()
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
        let claim = if may_race { self.claim(call)? } else { CallClaim::NotNeeded };
        let outcome = self.engine.fail_on_panic(steps);
        if claim == CallClaim::Held
            && let Err(race) = self.release(call)
        {
            // An error of the call's own comes before the race.
            outcome?;
            return Err(race);
        }
        outcome
    }

    /// Counts a call that this rank will never make, in its place after the work that has been issued. From there on,
    /// this rank's calls pair only with those of ranks that have abandoned as many.
    pub fn abandon_call(&self) {
        // Any error here is the communicator's failure, after which nothing pairs.
        if self.engine.check().is_err() || self.await_graphs().is_err() {
            return;
        }
        if self.queue.is_drained() {
            return self.engine.abandon_call();
        }
        let engine = self.engine.clone();
        self.queue.push(JobOrder::Strict, move || {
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
        if !self.has_gpu() && self.queue.pending() == 0 && self.queue.detached() == 0 {
            return self.engine.run(task);
        }
        self.run_after_other_work(task)
    }

    #[inline(never)]
    fn run_after_other_work(&self, task: &Task<'_>) -> Result<()> {
        self.catch_up()?;
        self.await_memory_of(std::slice::from_ref(task))?;
        // A rank with host buffers must take the same steps as its peers, whose buffers may be on a GPU.
        if !self.has_gpu() || self.runs_in_one_step(task) {
            return self.engine.run(task);
        }
        block_on(self.advance(std::slice::from_ref(task), Caller::Alone(None)))
    }

    /// Whether `task` is neither cut into chunks nor kept on a shared GPU, wherever its buffers are.
    #[inline]
    fn runs_in_one_step(&self, task: &Task<'_>) -> bool {
        chunks::is_whole(task) && !self.shared_gpu.get().is_some_and(|gpu| gpu.takes(task))
    }

    /// Like [`run`](Self::run), for a group on any buffers.
    pub fn run_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        // The jobs in the queue are later than a detached request, whose sends and receives do not wait for them.
        let skips_queue = self.is_detached() && tasks.iter().all(Task::is_point_to_point);
        if !skips_queue {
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
            executor.refuse_if_detached()?;
            executor.await_memory_of(tasks)?;
            executor.await_jobs(|timeout| executor.queue.drain_overtakable_within(timeout))?;
        }
        if let [(executor, tasks)] = groups {
            return block_on(executor.advance(tasks, Caller::Alone(None)));
        }
        for (executor, tasks) in groups {
            executor.engine.admit_group(tasks)?;
        }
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
        match self.plan(tasks, &[])? {
            Some(plan) => self.enqueue(plan, || Ok(())),
            None => self.run_group(tasks),
        }
    }

    /// How to queue a group, or `None` if it has to be run by a thread that waits. `factors` is empty, or says where
    /// on the device each task's pre-multiplier is. A capture of what cannot be queued is refused.
    pub fn plan(&self, tasks: &[Task<'_>], factors: &[Span<'_>]) -> Result<Option<GatedPlan>> {
        self.engine.check().map_err(|error| self.engine.turned_away(error, &tasks[0]))?;
        let reason = if self.queue.is_current() {
            "it is made in a background request"
        } else if self.engine.settings().blocks_to_stage {
            "NCCL_STUB_STAGING is `blocking`"
        } else if !self.may_gate() {
            "ranks share a process, or none had loaded CUDA when they joined"
        } else {
            match self.gated.plan(tasks, factors, self.shared_gpu.get())? {
                StagingMethod::Gated(plan) => return Ok(Some(plan)),
                StagingMethod::Blocking(reason) => reason,
            }
        };
        for task in tasks.iter().filter(|task| task.on_device() || task.call.is_on_nccl()) {
            cuda::refuse_capture(task.stream, reason)?;
        }
        if !self.queue.is_current() {
            self.note_blocking(reason, &tasks[0]);
        }
        Ok(None)
    }

    /// Records and logs why `task` holds its thread, if it is the first staged call to do so.
    fn note_blocking(&self, reason: BlockingReason, task: &Task<'_>) {
        let is_first = self.blocking_reason.set(reason).is_ok();
        if is_first {
            let rank = self.engine.world().rank;
            let call = task.call;
            tracing::info!(rank, %call, reason, "a staged call holds its thread until its peers have made it");
        }
    }

    /// Queues a group. What `then` puts on its streams counts as a part of it. An error fails the communicator.
    pub fn enqueue(&self, plan: GatedPlan, then: impl FnOnce() -> Result<()>) -> Result<()> {
        self.catch_up_with_strict()?;
        self.gated.enqueue(plan, self.shared_gpu.get(), then)
    }

    /// Whether a queued call has failed.
    pub fn has_failed_in_background(&self) -> bool {
        self.gated.has_failed()
    }

    /// The event at the end of the last call that was queued or replayed, once a call has been captured into a graph.
    pub fn graphs(&self) -> Option<&Arc<Event>> {
        self.gated.last_call_if_captured()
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
        self.refuse_if_detached()?;
        if self.queue.is_drained() { Ok(()) } else { self.drain() }
    }

    #[inline(never)]
    fn drain(&self) -> Result<()> {
        self.engine.check()?;
        // A request that is busy with the caller's own code would not notice an abort.
        self.await_jobs(|timeout| self.queue.drain_within(timeout) || self.engine.check().is_err())?;
        if self.queue.is_drained() { Ok(()) } else { self.engine.check() }
    }

    /// Like [`catch_up`](Self::catch_up), and then waits for the requests that are detached.
    pub fn finish_requests(&self) -> Result<()> {
        if self.is_detached() {
            return Ok(());
        }
        self.catch_up()?;
        if self.queue.detached() == 0 {
            return Ok(());
        }
        self.engine.check()?;
        self.await_jobs(|timeout| self.queue.finish_within(timeout) || self.engine.check().is_err())?;
        if self.queue.detached() == 0 { Ok(()) } else { self.engine.check() }
    }

    /// Like [`catch_up`](Self::catch_up), for a call that may pass the jobs that [allow it](JobOrder::Overtakable).
    pub fn catch_up_with_strict(&self) -> Result<()> {
        if self.queue.is_overtakable() && self.queue.pending() < MAX_OVERTAKEN {
            self.refuse_if_detached()
        } else {
            self.catch_up()
        }
    }

    /// Calls `wait`, which sleeps for up to the given time on the queue's work, until it says that the work is done.
    /// The work's own waits have deadlines. This adds one for the caller's code in it, and heeds interrupts.
    pub fn await_jobs(&self, mut wait: impl FnMut(Duration) -> bool) -> Result<()> {
        // The jobs would be waiting for this thread's turn to end.
        self.engine.refuse_reentry()?;
        let mut stall_watch = StallWatch::new(&self.engine, "a background request");
        while !wait(Settings::INTERRUPT_PERIOD) {
            stall_watch.check()?;
        }
        Ok(())
    }
}

/// A number that is the same for ranks in one process, and all but certainly differs between processes.
pub(crate) fn process_identity() -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((os::kernel_identity(), std::process::id()))
}
