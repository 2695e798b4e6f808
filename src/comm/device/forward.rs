//! What NCCL's C interface asks of the device side beyond a `Communicator`'s calls: one group on several
//! communicators, and calls that go to NCCL as they are.

use std::time::Duration;

use super::checks::Check;
use super::route::Device;
use super::session::{Live, Session};
use super::windows;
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

/// One communicator's share of a group.
pub(crate) struct Share<'a> {
    pub nccl: OnNccl<'a>,
    /// The calls that the ranks compare.
    pub tasks: &'a [Task<'static>],
    /// The one-sided calls, which have no counterpart on the peers.
    pub unpaired: Vec<(Call, Stream)>,
    /// Gives NCCL all of those, in the group that is open.
    pub queue: Box<Queue<'a>>,
}

type Queue<'a> = dyn Fn(&Live) -> Result<()> + 'a;

impl Device {
    pub(crate) fn on_nccl<'a>(&'a self, executor: &'a Executor) -> Option<OnNccl<'a>> {
        Some(OnNccl { device: self, session: self.session.as_ref()?, executor })
    }
}

impl<'a> OnNccl<'a> {
    pub fn live(self) -> &'a Live {
        self.session
    }

    /// Whether NCCL is given `task`. The engine runs any other.
    pub fn carries(self, task: &Task<'_>) -> Result<bool> {
        // Nothing says where an empty message is, and both of its ends must decide alike.
        if task.is_point_to_point() && task.bytes() == 0 {
            return Ok(true);
        }
        if !task.is_wholly_on_device() || !self.session.abilities.cover(task) || windows::is_swap(task) {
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
    pub fn check_for(self, tasks: &[Task<'_>]) -> Result<Check> {
        let Some(first) = tasks.first() else { return Ok(Check::Needless) };
        let engine = &self.executor.engine;
        engine.check().map_err(|error| engine.turned_away(error, first))?;
        let _entered = self.device.context()?.enter()?;
        Check::of(self.executor, self.session, tasks)
    }

    /// Makes a call that puts nothing on a stream, and waits for what it leaves NCCL to do in the background.
    pub fn call<T>(self, name: &str, call: impl FnOnce(&Live) -> Result<T>) -> Result<T> {
        let made = self.begin(name, call)?;
        self.finish(name).map(|()| made)
    }

    /// The first half of [`call`](Self::call). An error that has not broken NCCL's communicator is only a refusal.
    pub fn begin<T>(self, name: &str, call: impl FnOnce(&Live) -> Result<T>) -> Result<T> {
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
        let is_due = || self.executor.queue.pending() > 0 && self.device.in_flight.last_needs_every_rank();
        // Asking also confirms the work that has finished, which a later failure can then not have spoilt.
        if !self.is_working() && is_due() {
            let overdue = || Error::new(ErrorKind::Timeout, "the comparison is late");
            let _ = poll_until(&within(LIMIT, overdue), || Ok(!is_due()));
        }
    }
}

impl Share<'_> {
    fn call(&self) -> Call {
        let calls = self.tasks.iter().map(|task| task.call).chain(self.unpaired.iter().map(|&(call, _)| call));
        { calls }.next().unwrap_or(Call::bare(Operation::Barrier))
    }

    fn give_up(&self, error: Error) -> Error {
        match self.tasks.first() {
            Some(task) => self.nccl.session.give_up(error, task),
            None => self.nccl.session.give_up(error, &self.call()),
        }
    }

    /// Whether its work may wait for anything on the GPU. For one rank's collective NCCL only copies or scales, with
    /// nothing of the communicator's, so there is nothing for the watchdog to end.
    fn can_wait(&self) -> bool {
        !self.unpaired.is_empty() || self.tasks.iter().any(|task| task.world.ranks > 1 || task.is_point_to_point())
    }

    /// Waits until NCCL has put the share on its streams, and has the watchdog follow it from there.
    pub fn settle(&self) -> Result<()> {
        let OnNccl { device, session, .. } = self.nccl;
        let attempt = || {
            session.await_ready(&session.comm)?;
            if !self.can_wait() {
                return Ok(());
            }
            let context = device.context()?;
            let _entered = context.enter()?;
            device.in_flight.record(context, self.tasks)?;
            self.unpaired.iter().try_for_each(|&(call, stream)| device.in_flight.record_call(context, call, stream))?;
            device.in_flight.note_whether_last_needs_every_rank(self.tasks.iter().any(needs_every_rank));
            Ok(())
        };
        attempt().map_err(|error| self.give_up(error))
    }
}

/// Whether `task` can end on this rank only after every rank has begun it.
fn needs_every_rank(task: &Task<'_>) -> bool {
    let description = task.operation.describe();
    description.pattern != Pattern::PointToPoint && !description.has_root()
}

/// Gives NCCL all the `shares` as one group, each compared as its entry in `checks` says. An error fails them all.
///
/// A launch that has to connect waits for the peers. If that outlasts `patience`, the result is `InProgress`, and
/// each share is left to be [settled](Share::settle).
pub(crate) fn launch_together(shares: &[Share<'_>], checks: Vec<Check>, patience: Option<Duration>) -> Result<Status> {
    // Threads take turns in one order, so that two groups cannot each hold what the other needs.
    let mut in_order = Vec::from_iter(shares.iter().map(|share| share.nccl));
    in_order.sort_by_key(|nccl| std::ptr::from_ref(nccl.device));
    let mut turns = Vec::with_capacity(shares.len());
    for OnNccl { device, executor, .. } in in_order {
        executor.catch_up_with_strict()?;
        turns.push(device.take_turn(&executor.engine)?);
        device.in_flight.note_whether_last_needs_every_rank(false);
    }
    // A check in the stream marks the end of the call there, which must come after NCCL's work.
    let is_in_stream = checks.iter().any(|check| matches!(check, Check::InStream(_)));
    let patience = if is_in_stream { None } else { patience };
    let mut status = Status::Success;
    let mut launch = || enqueue(shares, patience).map(|ended| status = ended);
    if let Err(error) = checked(shares, &mut checks.into_iter(), &mut launch) {
        // The peers of each may have compared a call that will never be made.
        shares.iter().for_each(|share| _ = share.give_up(error.clone()));
        return Err(error);
    }
    for share in shares {
        if let Some(last_call) = share.nccl.executor.graphs() {
            share.nccl.device.in_flight.watch_graphs(last_call, share.call());
        }
    }
    Ok(status)
}

fn checked(
    shares: &[Share<'_>],
    checks: &mut dyn Iterator<Item = Check>,
    launch: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    let Some(((share, later), check)) = shares.split_first().zip(checks.next()) else { return launch() };
    let executor = share.nccl.executor;
    let may_race = share.tasks.iter().any(|task| task.operation.is_collective_with_data());
    executor.call(&share.call(), may_race, || check.around(executor, share.tasks, || checked(later, checks, launch)))
}

fn enqueue(shares: &[Share<'_>], patience: Option<Duration>) -> Result<Status> {
    let first = &shares[0];
    let stub = &first.nccl.session.stub;
    stub.group_start()?;
    let queued = shares.iter().try_for_each(|share| {
        let _entered = share.nccl.device.context()?.enter()?;
        (share.queue)(share.nccl.session)
    });
    let status = queued.and(stub.group_end()).map_err(|error| first.give_up(error))?;
    if let (Status::InProgress, Some(patience)) = (status, patience) {
        let is_late = |share: &Share<'_>| {
            let outcome = stub.busy_wait(&share.nccl.session.comm, patience);
            outcome.is_err_and(|error| error.kind() == ErrorKind::Timeout)
        };
        if shares.iter().any(is_late) {
            return Ok(Status::InProgress);
        }
    }
    shares.iter().try_for_each(Share::settle).map(|()| Status::Success)
}
