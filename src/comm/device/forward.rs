//! What NCCL's C interface asks of the device side beyond a `Communicator`'s calls: one group on several
//! communicators, and calls that go to NCCL as they are.

use std::time::Duration;

use super::checks::CallComparison;
use super::chunked;
use super::route::Device;
use super::session::{LiveNccl, Session};
use crate::cuda::{self, Capture, Context, poll_until, within};
use crate::executor::Executor;
use crate::memory::Stream;
use crate::nccl::stub::Status;
use crate::operation::{Call, Operation, Pattern, Task};
use crate::{Error, ErrorKind, Result};

/// A device side whose ranks have agreed on NCCL.
#[derive(Clone, Copy)]
pub(crate) struct OnNccl<'a> {
    device: &'a Device,
    session: &'a Session,
    executor: &'a Executor,
}

/// One communicator's part of a group.
pub(crate) struct GroupPart<'a> {
    pub nccl: OnNccl<'a>,
    /// The calls that the ranks compare.
    pub tasks: &'a [Task<'static>],
    /// The one-sided calls, which have no counterpart on the peers.
    pub unpaired: Vec<(Call, Stream)>,
    /// Gives NCCL all of both kinds of call, in the group that is open.
    pub queue: Box<QueueCalls<'a>>,
}

type QueueCalls<'a> = dyn Fn(&LiveNccl) -> Result<()> + 'a;

impl Device {
    /// Gives `None` on the CPU backend.
    pub(crate) fn on_nccl<'a>(&'a self, executor: &'a Executor) -> Option<OnNccl<'a>> {
        Some(OnNccl { device: self, session: self.session()?, executor })
    }
}

impl<'a> OnNccl<'a> {
    pub fn live(self) -> &'a LiveNccl {
        self.session
    }

    /// Whether NCCL is given `task`. The engine runs any other.
    pub fn carries(self, task: &Task<'_>) -> Result<bool> {
        // Nothing says where an empty message is, and both of its ends must decide alike.
        if task.is_point_to_point() && task.bytes() == 0 {
            return Ok(true);
        }
        if !task.is_wholly_on_device() || !self.session.abilities.cover(task) || chunked::is_swap(task) {
            return Ok(false);
        }
        let context = self.device.context()?;
        if Context::of_stream(task.stream, task.device_buffer(), Some(context))? != *context {
            return Ok(false);
        }
        // NCCL launches from a thread of its own, which cannot capture the caller's default stream.
        Ok(task.stream != Stream::PER_THREAD || Capture::of(task.stream)?.is_none())
    }

    /// When `tasks` are to be compared. It refuses a capture that cannot be made.
    pub fn check_for(self, tasks: &[Task<'_>]) -> Result<CallComparison> {
        let Some(first) = tasks.first() else { return Ok(CallComparison::Needless) };
        let engine = &self.executor.engine;
        engine.check().map_err(|error| engine.turned_away(error, first))?;
        let _entered = self.device.context()?.enter()?;
        CallComparison::of(self.executor, self.session, tasks)
    }

    /// Makes a call that puts nothing on a stream, and waits for what it leaves NCCL to do in the background.
    pub fn call<T>(self, name: &str, call: impl FnOnce(&LiveNccl) -> Result<T>) -> Result<T> {
        let made = self.begin(name, call)?;
        self.finish(name)?;
        Ok(made)
    }

    /// The first half of [`call`](Self::call). An error that has not broken NCCL's communicator is only a refusal.
    pub fn begin<T>(self, name: &str, call: impl FnOnce(&LiveNccl) -> Result<T>) -> Result<T> {
        let engine = &self.executor.engine;
        let _turn = self.device.take_turn(engine)?;
        engine.check().map_err(|error| engine.turned_away(error, &name))?;
        let _entered = self.device.context()?.enter()?;
        self.finish(name)?;
        call(self.session).map_err(|error| match self.session.stub.comm_get_async_error(&self.session.comm) {
            Ok(_) => error,
            Err(_) => self.session.give_up(error, &name),
        })
    }

    /// The second half of [`call`](Self::call).
    pub fn finish(self, name: &str) -> Result<()> {
        self.session.await_ready(&self.session.comm).map_err(|error| self.session.give_up(error, &name))
    }

    /// Whether NCCL's communicator has been aborted, or is about to be, which frees all that belongs to it.
    pub fn has_ended(self) -> bool {
        self.executor.engine.check().is_err()
    }

    /// Waits for the work that is on streams. If it fails, so has the communicator.
    pub fn flush(self) {
        let _ignoring = cuda::ignore_captures();
        let _ = self.device.synchronize(&self.executor.engine);
    }

    /// Whether work is known to be running on a stream.
    pub fn is_working(self) -> bool {
        let engine = &self.executor.engine;
        let _ignoring = cuda::ignore_captures();
        matches!(self.device.in_flight.oldest(&engine.share_control(), &|| engine.check()), Ok(Some(_)))
    }

    /// Whether a failure now may have spoilt a result.
    pub fn has_unconfirmed_work(self) -> bool {
        !self.device.in_flight.is_empty()
    }

    /// NCCL may finish a collective just before the ranks have compared it. This waits for that comparison if every
    /// rank is known to have made the call, so that whoever has waited for the stream learns of a mismatch.
    pub fn await_comparison(self) {
        /// The comparison takes microseconds, so this is only a backstop.
        const LIMIT: Duration = Duration::from_secs(1);
        // Asking also confirms the work that has finished, which a later failure can then not have spoilt.
        let is_working = self.is_working();
        if !is_working && self.is_comparison_due() {
            let check_wait = within(LIMIT, || Error::new(ErrorKind::Timeout, "the comparison is late"));
            let _ = poll_until(&check_wait, || Ok(!self.is_comparison_due()));
        }
    }

    fn is_comparison_due(self) -> bool {
        self.executor.queue.pending() > 0 && self.device.in_flight.last_needs_every_rank()
    }
}

impl GroupPart<'_> {
    /// The call that stands for the whole part in errors.
    fn call(&self) -> Call {
        if let Some(task) = self.tasks.first() {
            return task.call;
        }
        self.unpaired.first().map_or(Call::bare(Operation::Barrier), |&(call, _)| call)
    }

    fn give_up(&self, error: Error) -> Error {
        match self.tasks.first() {
            Some(task) => self.nccl.session.give_up(error, task),
            None => self.nccl.session.give_up(error, &self.call()),
        }
    }

    /// Whether the part's work may wait for anything on the GPU. For one rank's collective NCCL only copies or scales,
    /// with nothing of the communicator's, so there is nothing for the watchdog to end.
    fn can_wait(&self) -> bool {
        !self.unpaired.is_empty() || self.tasks.iter().any(|task| task.world.ranks > 1 || task.is_point_to_point())
    }

    /// Waits until NCCL has put the part on its streams, and has the watchdog follow it from there.
    pub fn settle(&self) -> Result<()> {
        self.try_settle().map_err(|error| self.give_up(error))
    }

    fn try_settle(&self) -> Result<()> {
        let OnNccl { device, session, .. } = self.nccl;
        session.await_ready(&session.comm)?;
        if !self.can_wait() {
            return Ok(());
        }
        let context = device.context()?;
        let _entered = context.enter()?;
        device.in_flight.record(context, self.tasks)?;
        for &(call, stream) in &self.unpaired {
            device.in_flight.record_call(context, call, stream)?;
        }
        device.in_flight.set_last_needs_every_rank(self.tasks.iter().any(needs_every_rank));
        Ok(())
    }
}

/// Whether `task` can end on this rank only after every rank has begun it.
fn needs_every_rank(task: &Task<'_>) -> bool {
    let description = task.operation.describe();
    description.pattern != Pattern::PointToPoint && !description.has_root()
}

/// Gives NCCL all the `parts` as one group, each compared as its entry in `checks` says. An error fails them all.
///
/// A launch that has to connect waits for the peers. If that outlasts `timeout`, the result is `InProgress`, and
/// each part is left to be [settled](GroupPart::settle).
pub(crate) fn launch_together(
    parts: &[GroupPart<'_>],
    checks: Vec<CallComparison>,
    timeout: Option<Duration>,
) -> Result<Status> {
    debug_assert_eq!(parts.len(), checks.len());
    // Threads take turns in one order, so that two groups cannot each hold what the other needs.
    let mut in_order = Vec::from_iter(parts.iter().map(|part| part.nccl));
    in_order.sort_by_key(|nccl| std::ptr::from_ref(nccl.device));
    let mut turns = Vec::with_capacity(parts.len());
    for OnNccl { device, executor, .. } in in_order {
        executor.catch_up_with_strict()?;
        turns.push(device.take_turn(&executor.engine)?);
        device.in_flight.set_last_needs_every_rank(false);
    }
    // A check in the stream marks the end of the call there, which must come after NCCL's work.
    let is_in_stream = checks.iter().any(|check| matches!(check, CallComparison::InStream(_)));
    let timeout = if is_in_stream { None } else { timeout };
    let mut status = Status::Success;
    let mut launch = || {
        status = enqueue(parts, timeout)?;
        Ok(())
    };
    if let Err(error) = launch_checked(parts, &mut checks.into_iter(), &mut launch) {
        // The peers of each part may have compared a call that will never be made.
        for part in parts {
            part.give_up(error.clone());
        }
        return Err(error);
    }
    for part in parts {
        part.nccl.device.watch_graphs(part.nccl.executor, part.call());
    }
    Ok(status)
}

/// Calls `launch` inside the checks of all the `parts`. Each check surrounds the launch, so they nest, by recursion.
fn launch_checked(
    parts: &[GroupPart<'_>],
    checks: &mut dyn Iterator<Item = CallComparison>,
    launch: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    let Some((part, later)) = parts.split_first() else { return launch() };
    let Some(check) = checks.next() else { return launch() };
    let executor = part.nccl.executor;
    let may_race = part.tasks.iter().any(|task| task.operation.is_collective_with_data());
    executor
        .call(&part.call(), may_race, || check.around(executor, part.tasks, || launch_checked(later, checks, launch)))
}

/// Gives NCCL the `parts` as one group, and settles them unless that would take longer than `timeout`.
fn enqueue(parts: &[GroupPart<'_>], timeout: Option<Duration>) -> Result<Status> {
    let first = &parts[0];
    let stub = &first.nccl.session.stub;
    stub.group_start()?;
    let queued = parts.iter().try_for_each(|part| {
        let _entered = part.nccl.device.context()?.enter()?;
        (part.queue)(part.nccl.session)
    });
    // The group is ended even after an error, or it would stay open on this thread.
    let ended = stub.group_end();
    let status = queued.and(ended).map_err(|error| first.give_up(error))?;
    if let Some(timeout) = timeout
        && matches!(status, Status::InProgress)
    {
        for part in parts {
            // Any other error is found again when the part is settled.
            let outcome = stub.busy_wait(&part.nccl.session.comm, timeout);
            if outcome.is_err_and(|error| error.kind() == ErrorKind::Timeout) {
                return Ok(Status::InProgress);
            }
        }
    }
    for part in parts {
        part.settle()?;
    }
    Ok(Status::Success)
}
