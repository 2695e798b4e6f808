//! Launches a group's transfers: onto their streams where they can be queued, and otherwise on a thread that waits.

use std::sync::Arc;

use super::comm::Comm;
use super::outcome::{DONE, Failure, Outcome, log};
use crate::cuda::{self, Context, Locator, Place};
use crate::engine::Engine;
use crate::executor::{Executor, Plan, await_stream};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{self, Reduction, Task};
use crate::reduce::Scalar;
use crate::{ErrorKind, Result};

const NOT_QUEUED: &str = "its group uses host memory, or one stream for several communicators";

/// What must happen just before a thread runs a task.
#[derive(Default)]
pub(super) struct Preparation {
    /// A pinned buffer. The engine uses it as host memory, so earlier work on the stream must have ended.
    pub pinned: Option<Span<'static>>,
    /// Where the factor of a pre-multiplied sum is to be read.
    pub factor: Option<Span<'static>>,
}

impl Preparation {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.pinned.is_none() && self.factor.is_none()
    }

    fn follow_stream(&self, engine: &Engine, task: &mut Task<'_>) -> Result<()> {
        let stream = task.stream;
        let finish = |buffer| cuda::finish(stream, buffer, &|waited| await_stream(&engine.control, waited));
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
}

// SAFETY: these hold no closure, and the caller leaves their buffers alone until the work is done.
unsafe impl Send for Transfers {}

impl Transfers {
    pub fn check(&self) -> Outcome<()> {
        operation::sends_to_self(&self.tasks).map(drop).map_err(Failure::as_usage)
    }

    /// Whether a task is on `cudaStreamPerThread`, which would be another stream on another thread.
    pub fn need_their_thread(&self) -> bool {
        self.tasks.iter().any(|task| task.stream == Stream::PER_THREAD)
    }

    /// `None` if a thread has to run these.
    fn plan(&self) -> Outcome<Option<Plan>> {
        if !self.tasks.iter().any(Task::on_device) {
            return Ok(None);
        }
        let executor = self.comm.executor()?;
        let factors = Vec::from_iter(self.preparations.iter().map(|first| first.factor.unwrap_or(Span::EMPTY)));
        let had_blocked = executor.blocking_reason.get().is_some();
        let plan = executor.plan(&self.tasks, &factors).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument => Failure::as_usage(error),
            _ => self.comm.note(error.into()),
        })?;
        if let Some(reason) = executor.blocking_reason.get().filter(|_| !had_blocked) {
            log("INFO", format_args!("a call on device buffers waits for its stream and its peers, because {reason}"));
        }
        Ok(plan)
    }
}

/// Puts every communicator's tasks on their streams and says so, unless some cannot be.
pub(super) fn try_queue(batch: &[Transfers]) -> Outcome<bool> {
    let plans = batch.iter().map(Transfers::plan).collect::<Outcome<Vec<_>>>()?;
    let Some(plans) = plans.into_iter().collect::<Option<Vec<_>>>() else { return Ok(false) };
    // A stream would take its communicators in turn, and another rank may have listed them in another order.
    if plans.iter().enumerate().any(|(at, plan)| plans[..at].iter().any(|earlier| plan.shares_a_stream_with(earlier))) {
        return Ok(false);
    }
    for (Transfers { comm, tasks, .. }, plan) in batch.iter().zip(plans) {
        let executor = comm.executor()?;
        let outcome = executor.call(&tasks[0], may_race(tasks), || executor.enqueue(plan, || Ok(())));
        outcome.map_err(|error| comm.note(error.into()))?;
    }
    Ok(true)
}

fn may_race(tasks: &[Task<'_>]) -> bool {
    tasks.iter().any(|task| task.operation.is_collective_with_data())
}

/// Advances every communicator's tasks together, as one thread that drives several ranks needs.
pub(super) fn run(mut batch: Vec<Transfers>) -> Outcome {
    let mut groups = Vec::with_capacity(batch.len());
    let outcome = batch.iter_mut().try_for_each(|Transfers { comm, tasks, preparations }| {
        let executor = comm.executor()?;
        for (first, task) in preparations.iter().zip(&mut *tasks) {
            if task.on_device() || first.pinned.is_some() {
                cuda::refuse_capture(task.stream, NOT_QUEUED).map_err(Failure::as_usage)?;
            }
            // The peers are waiting for this call, so they must be told.
            first.follow_stream(&executor.engine, task).map_err(|error| executor.engine.control.fail(error))?;
        }
        groups.push((executor, &tasks[..]));
        Ok(())
    });
    let run = || match groups[..] {
        [(executor, tasks)] => executor.call(&tasks[0], may_race(tasks), || Executor::run_together(&groups)),
        _ => Executor::run_together(&groups),
    };
    match outcome.and_then(|()| Ok(run()?)) {
        Ok(()) => DONE,
        Err(failure) => Err(batch.iter().fold(failure, |failure, each| each.comm.note(failure))),
    }
}
