//! Launches a group's transfers: onto their streams where they can be queued, and otherwise on a thread that waits.

use std::sync::Arc;

use super::comm::Comm;
use super::forwarding::{self, LaunchWait, OneSidedCall, TunedCollective};
use super::outcome::{Failure, Outcome, log};
use super::owned::CustomReducer;
use crate::comm::device::CallComparison;
use crate::cuda::{self, Context, Locator, Place};
use crate::engine::Engine;
use crate::executor::{Executor, GatedPlan, await_stream};
use crate::memory::{Span, SpanMut, Stream};
use crate::nccl::abi::ResultCode;
use crate::operation::{self, Reduction, Task};
use crate::reduce::Scalar;
use crate::{Error, ErrorKind, Result};

/// Why a call that a thread has to run cannot be captured in a graph.
const NOT_QUEUED: &str =
    "its group uses host memory, both NCCL and the CPU engine, or one stream for several communicators";

/// What a task needs beside itself: what must happen just before a thread runs it, and how NCCL is to be given it.
#[derive(Default)]
pub(super) struct Preparation {
    /// A pinned buffer. The engine uses it as host memory, so earlier work on the stream must have ended.
    pub pinned: Option<Span<'static>>,
    /// Where the factor of a pre-multiplied sum is to be read.
    pub factor: Option<Span<'static>>,
    /// Owns the task's closure.
    pub custom: Option<Arc<CustomReducer>>,
    /// Whether NVIDIA's library carries the task.
    pub is_on_nccl: bool,
    /// Present if the caller gave a config that NCCL can use.
    pub tuned: Option<Box<TunedCollective>>,
}

impl Preparation {
    /// Whether nothing has to happen before the task runs.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.pinned.is_none() && self.factor.is_none()
    }

    /// Waits for the stream's earlier work on memory that the host is about to read, and then reads the task's factor.
    fn follow_stream(&self, engine: &Engine, task: &mut Task<'_>) -> Result<()> {
        if let Some(pinned) = self.pinned {
            finish_stream(engine, task.stream, pinned)?;
        }
        if let Some(factor) = self.factor {
            task.reduction = Reduction::PreMulSum(read_factor(engine, task.stream, factor)?);
        }
        Ok(())
    }
}

/// Waits for the work on `stream`, under the engine's deadline. A default stream is that of the context of `buffer`.
fn finish_stream(engine: &Engine, stream: Stream, buffer: Span<'static>) -> Result<()> {
    cuda::finish(stream, buffer, &|waited| await_stream(engine, waited))
}

/// Reads the factor of a pre-multiplied sum, after the work on `stream` that may still write it.
fn read_factor(engine: &Engine, stream: Stream, factor: Span<'static>) -> Result<Scalar> {
    debug_assert!(factor.len() <= size_of::<Scalar>());
    if Locator::new().place(factor.address()) != Place::Host {
        finish_stream(engine, stream, factor)?;
    }
    let mut scalar = Scalar::default();
    let copy = SpanMut::of(&mut scalar).part(0, factor.len());
    if factor.on_device() {
        let _entered = Context::of_stream(stream, factor, None)?.enter()?;
        // SAFETY: a copy to memory that is not pinned is complete when it returns.
        unsafe { cuda::copy_with_host(copy, factor, stream) }?;
        finish_stream(engine, stream, factor)?;
    } else {
        copy.copy_from(factor);
    }
    Ok(scalar)
}

/// The calls of one communicator in a group that move data.
pub(super) struct CommTransfers {
    pub comm: Arc<Comm>,
    pub tasks: Vec<Task<'static>>,
    /// One for each task, in the same order.
    pub preparations: Vec<Preparation>,
    pub one_sided: Vec<OneSidedCall>,
}

// SAFETY: any thread may run the closures that these hold, and the caller leaves their buffers alone until the work is done.
unsafe impl Send for CommTransfers {}

/// How one communicator's calls get onto their streams, with no thread waiting for them.
enum Queueing {
    Staged(GatedPlan),
    Nccl(CallComparison),
}

impl Queueing {
    fn plan(&self) -> Option<&GatedPlan> {
        match self {
            Self::Staged(plan) | Self::Nccl(CallComparison::InStream(plan)) => Some(plan),
            Self::Nccl(_) => None,
        }
    }
}

impl CommTransfers {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { comm, tasks: Vec::new(), preparations: Vec::new(), one_sided: Vec::new() }
    }

    pub fn push(&mut self, task: Task<'static>, preparation: Preparation) {
        debug_assert_eq!(self.tasks.len(), self.preparations.len());
        self.tasks.push(task);
        self.preparations.push(preparation);
    }

    /// Refuses sends of a rank to itself that do not pair with its receives.
    pub fn check(&self) -> Outcome<()> {
        operation::sends_to_self(&self.tasks).map(drop).map_err(Failure::as_usage)
    }

    /// Whether a task is on `cudaStreamPerThread`, which would be another stream on another thread.
    pub fn uses_per_thread_stream(&self) -> bool {
        self.tasks.iter().any(|task| task.stream == Stream::PER_THREAD)
            || self.one_sided.iter().any(|call| call.stream == Stream::PER_THREAD)
    }

    /// How these calls can be queued on their streams, or `None` if a thread has to run them.
    fn queueing(&self) -> Outcome<Option<Queueing>> {
        if self.are_for_nccl() {
            let check = self.comm.forwarding()?.check_for(&self.tasks).map_err(|error| self.refusal(error))?;
            return Ok(match check {
                CallComparison::First => None,
                check => Some(Queueing::Nccl(check)),
            });
        }
        if !self.one_sided.is_empty() || self.preparations.iter().any(|preparation| preparation.is_on_nccl) {
            return Ok(None);
        }
        Ok(self.plan()?.map(Queueing::Staged))
    }

    fn refusal(&self, error: Error) -> Failure {
        match error.kind() {
            ErrorKind::InvalidArgument => Failure::as_usage(error),
            _ => self.comm.note(error.into()),
        }
    }

    /// The executor's plan for staging the tasks in stream order, or `None` if they cannot be queued.
    fn plan(&self) -> Outcome<Option<GatedPlan>> {
        if !self.tasks.iter().any(Task::on_device) {
            return Ok(None);
        }
        let executor = self.comm.executor()?;
        let factors =
            Vec::from_iter(self.preparations.iter().map(|preparation| preparation.factor.unwrap_or(Span::EMPTY)));
        let had_blocked = executor.blocking_reason.get().is_some();
        let plan = executor.plan(&self.tasks, &factors).map_err(|error| self.refusal(error))?;
        if !had_blocked && let Some(reason) = executor.blocking_reason.get() {
            log("INFO", format_args!("a call on device buffers waits for its stream and its peers, because {reason}"));
        }
        Ok(plan)
    }
}

/// Puts every communicator's tasks on their streams, and returns the call's result code. If some cannot be queued, this
/// does nothing and returns `None`.
pub(super) fn try_queue(batch: &mut Vec<CommTransfers>) -> Outcome<Option<ResultCode>> {
    let ways = batch.iter().map(CommTransfers::queueing).collect::<Outcome<Vec<_>>>()?;
    let Some(ways) = ways.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
    // A stream would take its communicators in turn, and another rank may have listed them in another order.
    if any_share_a_stream(&ways) {
        return Ok(None);
    }
    let needs_this_thread = batch.iter().any(|each| each.comm.options.is_blocking || each.uses_per_thread_stream());
    let wait = if needs_this_thread { LaunchWait::UntilQueued } else { LaunchWait::Briefly };
    let mut for_nccl = Vec::new();
    let mut checks = Vec::new();
    for (transfers, way) in batch.drain(..).zip(ways) {
        match way {
            Queueing::Staged(plan) => {
                let CommTransfers { comm, tasks, .. } = &transfers;
                let executor = comm.executor()?;
                let outcome = executor.call(&tasks[0], may_race(tasks), || executor.enqueue(plan, || Ok(())));
                outcome.map_err(|error| comm.note(error.into()))?;
            }
            Queueing::Nccl(check) => {
                for_nccl.push(transfers);
                checks.push(check);
            }
        }
    }
    forwarding::launch(for_nccl, checks, wait).map(Some)
}

fn any_share_a_stream(ways: &[Queueing]) -> bool {
    let plans = Vec::from_iter(ways.iter().filter_map(Queueing::plan));
    for (index, plan) in plans.iter().enumerate() {
        if plans[..index].iter().any(|earlier| plan.shares_a_stream_with(earlier)) {
            return true;
        }
    }
    false
}

/// Whether another thread's simultaneous call could make the ranks see these tasks in different orders.
fn may_race(tasks: &[Task<'_>]) -> bool {
    tasks.iter().any(|task| task.operation.is_collective_with_data())
}

/// Advances every communicator's tasks together, as one thread that drives several ranks needs. Those that NCCL
/// carries are compared in their places, and launched afterwards.
pub(super) fn run(mut batch: Vec<CommTransfers>) -> Outcome {
    refuse_captures(&batch)?;
    let for_nccl = Vec::from_iter(batch.iter_mut().filter_map(CommTransfers::take_for_nccl));
    if let Err(failure) = run_on_engines(&mut batch) {
        // Where the comparison has passed, the peers go on to launch, and would wait for this rank's kernel.
        if failure.error.kind() != ErrorKind::InvalidArgument {
            abort_all(&for_nccl, &failure);
        }
        return Err(note_on_all(&batch, failure));
    }
    let checks = for_nccl.iter().map(|_| CallComparison::Needless).collect();
    forwarding::launch(for_nccl, checks, LaunchWait::UntilQueued)
}

/// Tells the peers that `failure` keeps this rank from launching `batch`.
pub(super) fn abort_all(batch: &[CommTransfers], failure: &Failure) {
    for engine in batch.iter().filter_map(|each| each.comm.engine().ok()) {
        engine.abort(&format!("its group failed: {}", failure.error));
    }
}

/// Fails if a task uses a stream that is capturing a graph, since a graph cannot replay what a thread does.
fn refuse_captures(batch: &[CommTransfers]) -> Outcome<()> {
    for transfers in batch {
        for (task, preparation) in transfers.tasks.iter().zip(&transfers.preparations) {
            if task.on_device() || preparation.pinned.is_some() {
                cuda::refuse_capture(task.stream, NOT_QUEUED).map_err(Failure::as_usage)?;
            }
        }
    }
    Ok(())
}

/// Runs the tasks on this thread, each on the engine of its communicator.
fn run_on_engines(batch: &mut [CommTransfers]) -> Outcome<()> {
    let mut groups = Vec::with_capacity(batch.len());
    for CommTransfers { comm, tasks, preparations, .. } in batch {
        if tasks.is_empty() {
            continue;
        }
        let executor = comm.executor()?;
        for (preparation, task) in preparations.iter().zip(&mut *tasks) {
            // The peers are waiting for this call, so they must be told of a failure.
            preparation.follow_stream(&executor.engine, task).map_err(|error| executor.engine.fail(error))?;
        }
        groups.push((executor, &tasks[..]));
    }
    match groups[..] {
        [(executor, tasks)] => executor.call(&tasks[0], may_race(tasks), || Executor::run_together(&groups))?,
        _ => Executor::run_together(&groups)?,
    }
    Ok(())
}

/// [Notes](Comm::note) `failure` on every communicator of `batch`, and returns the failure to give to the caller.
pub(super) fn note_on_all(batch: &[CommTransfers], mut failure: Failure) -> Failure {
    for transfers in batch {
        failure = transfers.comm.note(failure);
    }
    failure
}
