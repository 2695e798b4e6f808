//! Launches a group's transfers: onto their streams where they can be queued, and otherwise on a thread that waits.

use std::sync::Arc;

use super::comm::Comm;
use super::forwarding::{self, Tuned, Unpaired};
use super::outcome::{Failure, Outcome, log};
use super::owned::Custom;
use crate::comm::device::Check;
use crate::cuda::{self, Context, Locator, Place};
use crate::engine::Engine;
use crate::executor::{Executor, Plan, await_stream};
use crate::memory::{Span, SpanMut, Stream};
use crate::nccl::abi::ResultCode;
use crate::operation::{self, Reduction, Task};
use crate::reduce::Scalar;
use crate::{Error, ErrorKind, Result};

const NOT_QUEUED: &str =
    "its group uses host memory, both NCCL and the CPU engine, or one stream for several communicators";

/// What goes with a task, and what must happen just before a thread runs it.
#[derive(Default)]
pub(super) struct Preparation {
    /// A pinned buffer. The engine uses it as host memory, so earlier work on the stream must have ended.
    pub pinned: Option<Span<'static>>,
    /// Where the factor of a pre-multiplied sum is to be read.
    pub factor: Option<Span<'static>>,
    /// Owns the task's closure.
    pub custom: Option<Arc<Custom>>,
    /// Whether NVIDIA's library carries the task.
    pub is_on_nccl: bool,
    pub tuned: Option<Box<Tuned>>,
}

impl Preparation {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.pinned.is_none() && self.factor.is_none()
    }

    fn follow_stream(&self, engine: &Engine, task: &mut Task<'_>) -> Result<()> {
        let stream = task.stream;
        let finish = |buffer| cuda::finish(stream, buffer, &|waited| await_stream(engine, waited));
        self.pinned.map_or(Ok(()), finish)?;
        let Some(factor) = self.factor else { return Ok(()) };
        if Locator::new().place(factor.address()) != Place::Host {
            finish(factor)?;
        }
        let mut scalar = Scalar::default();
        let copy = SpanMut::of(&mut scalar).part(0, factor.len());
        if factor.on_device() {
            let _entered = Context::of_stream(stream, factor, None)?.enter()?;
            // SAFETY: a copy to memory that is not pinned is complete when it returns.
            unsafe { cuda::copy_with_host(copy, factor, stream) }?;
            finish(factor)?;
        } else {
            copy.copy_from(factor);
        }
        task.reduction = Reduction::PreMulSum(scalar);
        Ok(())
    }
}

/// One communicator's part of a batch.
pub(super) struct Transfers {
    pub comm: Arc<Comm>,
    pub tasks: Vec<Task<'static>>,
    pub preparations: Vec<Preparation>,
    pub unpaired: Vec<Unpaired>,
}

// SAFETY: any thread may run the closures that these hold, and the caller leaves their buffers alone until the work is done.
unsafe impl Send for Transfers {}

/// How one communicator's part of a batch gets onto its streams.
enum Way {
    Staged(Plan),
    Nccl(Check),
}

impl Way {
    fn plan(&self) -> Option<&Plan> {
        match self {
            Self::Staged(plan) | Self::Nccl(Check::InStream(plan)) => Some(plan),
            Self::Nccl(_) => None,
        }
    }
}

impl Transfers {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { comm, tasks: Vec::new(), preparations: Vec::new(), unpaired: Vec::new() }
    }

    pub fn check(&self) -> Outcome<()> {
        operation::sends_to_self(&self.tasks).map(drop).map_err(Failure::as_usage)
    }

    /// Whether a task is on `cudaStreamPerThread`, which would be another stream on another thread.
    pub fn need_their_thread(&self) -> bool {
        let streams = self.tasks.iter().map(|task| task.stream).chain(self.unpaired.iter().map(|call| call.stream));
        { streams }.any(|stream| stream == Stream::PER_THREAD)
    }

    /// `None` if a thread has to run these.
    fn way(&self) -> Outcome<Option<Way>> {
        if self.are_for_nccl() {
            return Ok(match self.comm.forwarding()?.check_for(&self.tasks).map_err(|error| self.refusal(error))? {
                Check::First => None,
                check => Some(Way::Nccl(check)),
            });
        }
        if !self.unpaired.is_empty() || self.preparations.iter().any(|first| first.is_on_nccl) {
            return Ok(None);
        }
        Ok(self.plan()?.map(Way::Staged))
    }

    fn refusal(&self, error: Error) -> Failure {
        match error.kind() {
            ErrorKind::InvalidArgument => Failure::as_usage(error),
            _ => self.comm.note(error.into()),
        }
    }

    fn plan(&self) -> Outcome<Option<Plan>> {
        if !self.tasks.iter().any(Task::on_device) {
            return Ok(None);
        }
        let executor = self.comm.executor()?;
        let factors = Vec::from_iter(self.preparations.iter().map(|first| first.factor.unwrap_or(Span::EMPTY)));
        let had_blocked = executor.blocking_reason.get().is_some();
        let plan = executor.plan(&self.tasks, &factors).map_err(|error| self.refusal(error))?;
        if let Some(reason) = executor.blocking_reason.get().filter(|_| !had_blocked) {
            log("INFO", format_args!("a call on device buffers waits for its stream and its peers, because {reason}"));
        }
        Ok(plan)
    }
}

/// Puts every communicator's tasks on their streams, and gives the call's result. `None`, with nothing done, if some
/// cannot be.
pub(super) fn try_queue(batch: &mut Vec<Transfers>) -> Outcome<Option<ResultCode>> {
    let ways = batch.iter().map(Transfers::way).collect::<Outcome<Vec<_>>>()?;
    let Some(ways) = ways.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
    // A stream would take its communicators in turn, and another rank may have listed them in another order.
    let plans = Vec::from_iter(ways.iter().filter_map(Way::plan));
    if plans.iter().enumerate().any(|(at, plan)| plans[..at].iter().any(|earlier| plan.shares_a_stream_with(earlier))) {
        return Ok(None);
    }
    let may_go_on = batch.iter().all(|each| !each.comm.options.is_blocking && !each.need_their_thread());
    let mut for_nccl = Vec::new();
    let mut checks = Vec::new();
    for (transfers, way) in batch.drain(..).zip(ways) {
        match way {
            Way::Staged(plan) => {
                let Transfers { comm, tasks, .. } = &transfers;
                let executor = comm.executor()?;
                let outcome = executor.call(&tasks[0], may_race(tasks), || executor.enqueue(plan, || Ok(())));
                outcome.map_err(|error| comm.note(error.into()))?;
            }
            Way::Nccl(check) => {
                for_nccl.push(transfers);
                checks.push(check);
            }
        }
    }
    forwarding::launch(for_nccl, checks, may_go_on).map(Some)
}

fn may_race(tasks: &[Task<'_>]) -> bool {
    tasks.iter().any(|task| task.operation.is_collective_with_data())
}

/// Advances every communicator's tasks together, as one thread that drives several ranks needs. Those that NCCL
/// carries are compared in their places, and launched afterwards.
pub(super) fn run(mut batch: Vec<Transfers>) -> Outcome {
    for Transfers { tasks, preparations, .. } in &batch {
        for (task, _) in
            tasks.iter().zip(preparations).filter(|(task, first)| task.on_device() || first.pinned.is_some())
        {
            cuda::refuse_capture(task.stream, NOT_QUEUED).map_err(Failure::as_usage)?;
        }
    }
    let for_nccl = Vec::from_iter(batch.iter_mut().filter_map(Transfers::take_for_nccl));
    let mut groups = Vec::with_capacity(batch.len());
    let mut with_tasks = batch.iter_mut().filter(|each| !each.tasks.is_empty());
    let outcome: Outcome<()> = with_tasks.try_for_each(|Transfers { comm, tasks, preparations, .. }| {
        let executor = comm.executor()?;
        for (first, task) in preparations.iter().zip(&mut *tasks) {
            // The peers are waiting for this call, so they must be told.
            first.follow_stream(&executor.engine, task).map_err(|error| executor.engine.fail(error))?;
        }
        groups.push((executor, &tasks[..]));
        Ok(())
    });
    let run = || match groups[..] {
        [(executor, tasks)] => executor.call(&tasks[0], may_race(tasks), || Executor::run_together(&groups)),
        _ => Executor::run_together(&groups),
    };
    if let Err(failure) = outcome.and_then(|()| Ok(run()?)) {
        // Where the comparison has passed, the peers go on to launch, and would wait for this rank's kernel.
        for engine in for_nccl.iter().filter_map(|each| each.comm.engine().ok()) {
            if failure.error.kind() != ErrorKind::InvalidArgument {
                engine.abort(&format!("its group failed: {}", failure.error));
            }
        }
        return Err(batch.iter().fold(failure, |failure, each| each.comm.note(failure)));
    }
    let checks = for_nccl.iter().map(|_| Check::Needless).collect();
    forwarding::launch(for_nccl, checks, false)
}
