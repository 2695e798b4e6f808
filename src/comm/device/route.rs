//! Routes each call on device buffers to NCCL, to the CPU engine, or through device scratch.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::checks::CallComparison;
use super::chunked::{self, DeviceScratch};
use super::folds::Folds;
use super::in_flight::InFlight;
use super::session::{NcclTeardown, Session};
use crate::cuda::{self, Context};
use crate::engine::Engine;
use crate::executor::Executor;
use crate::memory::Stream;
use crate::operation::{self, Blocks, Call, DataFreeCall, Reduction, Task};
use crate::os::{Exclusive, Turn};
use crate::{Backend, Error, Result, stub};

/// A communicator's device, and its NCCL communicator if the ranks have agreed on one.
pub(crate) struct Device {
    pub(super) ordinal: usize,
    /// Made at first use, so that naming a device costs nothing where there is none.
    context: OnceCell<Context>,
    /// `None` on the CPU backend.
    session: Option<Session>,
    pub(super) in_flight: Arc<InFlight>,
    /// Held while a call puts work on its stream, so that calls from several threads take turns.
    scratch: Exclusive<DeviceScratch>,
    /// Dropped after the scratch, which waits for its launches.
    folds: Folds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DeviceRoute {
    /// Host buffers, and device buffers that are staged.
    Engine,
    /// One launch of NCCL.
    Nccl,
    /// A series of exchanges through device scratch, for the caller's kernel or an all-to-all in place.
    Chunked,
    /// Exchanges on NCCL and folds by our kernel, for a built-in reduction that NCCL lacks.
    Folds,
}

impl Device {
    /// With a session, every rank calls this.
    pub(super) fn new(
        engine: &Engine,
        ordinal: usize,
        session: Option<Session>,
        in_flight: Arc<InFlight>,
    ) -> Result<Self> {
        let folds = if session.is_some() { Folds::agree(engine, ordinal)? } else { Folds::NONE };
        Ok(Self { ordinal, context: OnceCell::new(), session, in_flight, scratch: Exclusive::default(), folds })
    }

    pub fn backend(&self) -> Backend {
        if self.session.is_some() { Backend::Nccl } else { Backend::Cpu }
    }

    pub(super) fn session(&self) -> Option<&Session> {
        self.session.as_ref()
    }

    pub(super) fn context(&self) -> Result<&Context> {
        self.context.get_or_try_init(|| Context::primary(self.ordinal))
    }

    /// Runs a group of [admitted](Self::admit) tasks, in which at least one has a device buffer.
    pub fn run(&self, executor: &Executor, tasks: &[Task<'_>]) -> Result<()> {
        let context = self.context()?;
        let _entered = context.enter()?;
        // This refuses a send to self that has no matching receive.
        operation::sends_to_self(tasks)?;
        executor.catch_up_with_strict()?;

        if tasks.iter().all(|task| self.route(task) == DeviceRoute::Nccl) {
            return self.launch(executor, context, tasks);
        }
        if self.session.is_none() && tasks.iter().all(|task| self.route(task) == DeviceRoute::Engine) {
            return self.stage(executor, context, tasks);
        }
        for task in tasks.iter().filter(|task| !task.is_point_to_point()) {
            match self.route(task) {
                DeviceRoute::Engine => self.stage(executor, context, std::slice::from_ref(task))?,
                DeviceRoute::Nccl => self.launch(executor, context, std::slice::from_ref(task))?,
                DeviceRoute::Folds => self.fold(executor, context, task)?,
                DeviceRoute::Chunked => self.run_chunked(executor, context, task)?,
            }
        }
        self.run_transfers(executor, context, tasks)
    }

    /// Runs a group's sends and receives at once, whichever routes they take.
    fn run_transfers(&self, executor: &Executor, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let transfers = tasks.iter().filter(|task| task.is_point_to_point());
        let on_nccl: Vec<_> = transfers.clone().filter(|task| self.route(task) == DeviceRoute::Nccl).cloned().collect();
        if !on_nccl.is_empty() && on_nccl.len() == transfers.clone().count() {
            return self.launch(executor, context, &on_nccl);
        }
        // The engine runs the other transfers, and in the same group it checks those that NCCL carries.
        let on_engine: Vec<_> = transfers
            .map(|task| match self.route(task) {
                DeviceRoute::Nccl => DataFreeCall::of(task).task(),
                _ => task.clone(),
            })
            .collect();
        operation::sends_to_self(&on_engine)?;
        // The engine goes first: a launch may wait for a peer, and only the engine can say why that never ends.
        if !on_engine.is_empty() {
            self.stage(executor, context, &on_engine)?;
        }
        match &self.session {
            Some(session) if !on_nccl.is_empty() => {
                let _turn = self.take_turn(&executor.engine)?;
                self.enqueue(session, context, &on_nccl)
            }
            _ => Ok(()),
        }
    }

    fn route(&self, task: &Task<'_>) -> DeviceRoute {
        if matches!(task.reduction, Reduction::Kernel(_)) {
            return DeviceRoute::Chunked;
        }
        let Some(session) = &self.session else { return DeviceRoute::Engine };
        if task.is_wholly_on_device() && session.abilities.cover(task) {
            return if chunked::is_swap(task) { DeviceRoute::Chunked } else { DeviceRoute::Nccl };
        }
        if self.folds.cover(task) { DeviceRoute::Folds } else { DeviceRoute::Engine }
    }

    /// Refuses, before anything is sent, a task whose device buffers cannot be used.
    pub fn admit(&self, task: &Task<'_>) -> Result<()> {
        self.scratch.refuse_reentry()?;
        if self.session.is_some() && stub::is_group_open() {
            // NCCL would put the work off until that group ends, when the buffers may be gone.
            return Err(Error::argument("device buffers cannot be used while this thread has an NcclStub group open"));
        }
        let context = self.context()?;
        let _entered = context.enter()?;
        let buffer = task.device_buffer();
        if task.stream == Stream::FOREIGN || Context::of_stream(task.stream, buffer, Some(context))? != *context {
            return Err(Error::argument(format_args!(
                "a buffer or its stream is not of the primary context of device {}, which the Config names",
                self.ordinal
            )));
        }
        if matches!(task.reduction, Reduction::Kernel(_)) {
            chunked::admit_kernel(task)?;
        }
        match self.route(task) {
            DeviceRoute::Chunked => {
                cuda::refuse_capture(task.stream, "it is a kernel's reduction or an all-to-all in place")
            }
            // NCCL launches from a thread of its own.
            DeviceRoute::Nccl | DeviceRoute::Folds if task.stream == Stream::PER_THREAD => {
                cuda::refuse_capture(task.stream, "it is on the per-thread stream")
            }
            DeviceRoute::Nccl | DeviceRoute::Folds | DeviceRoute::Engine => Ok(()),
        }
    }

    /// Runs or queues `tasks` on the engine.
    fn stage(&self, executor: &Executor, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        executor.stage(tasks)?;
        self.in_flight.record(context, tasks).map_err(|error| executor.engine.fail(error))
    }

    /// Gives `tasks` to NCCL as one group, and has the ranks compare them.
    fn launch(&self, executor: &Executor, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let Some(session) = &self.session else { return Ok(()) };
        let _turn = self.take_turn(&executor.engine)?;
        let check = CallComparison::of(executor, session, tasks)?;
        check.around(executor, tasks, || self.enqueue(session, context, tasks))?;
        self.watch_graphs(executor, tasks[0].call);
        Ok(())
    }

    /// Gives `tasks` to NCCL, with no comparison. The caller has the turn.
    fn enqueue(&self, session: &Session, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let enqueued = session.launch(tasks).and_then(|()| self.in_flight.record(context, tasks));
        enqueued.map_err(|error| session.give_up(error, &tasks[0]))
    }

    /// Has the watchdog follow replays, if `call` or an earlier one has been captured.
    pub(super) fn watch_graphs(&self, executor: &Executor, call: Call) {
        if let Some(last_call) = executor.graphs() {
            self.in_flight.watch_graphs(last_call, call);
        }
    }

    /// Runs a task whose route is [`DeviceRoute::Folds`].
    fn fold(&self, executor: &Executor, context: &Context, task: &Task<'_>) -> Result<()> {
        let Some(session) = &self.session else { return Ok(()) };
        let mut scratch = self.take_turn(&executor.engine)?;
        // The task is checked as what it is to NCCL, which is sends and receives between all the ranks.
        let checked = [exchange_in(task, vec![Blocks::EMPTY; task.world.ranks])];
        let check = CallComparison::of(executor, session, &checked)?;
        check.around(executor, &checked, || {
            self.enqueue_fold(executor, context, &mut scratch, task).map_err(|error| session.give_up(error, task))
        })?;
        self.watch_graphs(executor, task.call);
        Ok(())
    }

    fn enqueue_fold(
        &self,
        executor: &Executor,
        context: &Context,
        scratch: &mut DeviceScratch,
        task: &Task<'_>,
    ) -> Result<()> {
        scratch.use_on(context, task.stream, |memory| {
            self.folds.run(task, memory, &|blocks| self.exchange(executor, task, blocks))
        })?;
        self.in_flight.record(context, std::slice::from_ref(task))
    }

    /// Runs a task whose route is [`DeviceRoute::Chunked`].
    fn run_chunked(&self, executor: &Executor, context: &Context, task: &Task<'_>) -> Result<()> {
        let engine = &executor.engine;
        let mut scratch = self.take_turn(engine)?;
        self.enqueue_chunked(executor, context, &mut scratch, task).map_err(|error| match &self.session {
            Some(session) => session.give_up(error, &task.call),
            None => engine.fail_in(error, Some(&task.call)),
        })
    }

    fn enqueue_chunked(
        &self,
        executor: &Executor,
        context: &Context,
        scratch: &mut DeviceScratch,
        task: &Task<'_>,
    ) -> Result<()> {
        self.compare(executor, task)?;
        scratch.use_on(context, task.stream, |memory| {
            chunked::run(task, memory, &|blocks| self.exchange(executor, task, blocks))
        })?;
        // The caller's code may have failed on one rank after the others had all that they needed.
        self.compare(executor, task)?;
        self.in_flight.record(context, std::slice::from_ref(task))
    }

    /// Has the ranks check that all have come to `task`, and moves no data.
    fn compare(&self, executor: &Executor, task: &Task<'_>) -> Result<()> {
        match &self.session {
            Some(session) => {
                let tasks = std::slice::from_ref(task);
                CallComparison::of(executor, session, tasks)?.around(executor, tasks, || Ok(()))
            }
            None => executor.stage(&[on_stream(Task::barrier(task.world, task.call), task.stream)]),
        }
    }

    /// Exchanges `blocks` with all the ranks as a step of `task`, on whichever backend there is.
    fn exchange(&self, executor: &Executor, task: &Task<'_>, blocks: Vec<Blocks<'_>>) -> Result<()> {
        let step = [exchange_in(task, blocks)];
        match &self.session {
            Some(session) => session.launch(&step),
            None => executor.stage(&step),
        }
    }

    /// Waits until no other thread is putting this communicator's work on a stream.
    pub(super) fn take_turn(&self, engine: &Engine) -> Result<Turn<'_, DeviceScratch>> {
        engine.await_turn(&self.scratch)
    }

    /// Waits for all the work that has been put on streams.
    pub fn synchronize(&self, engine: &Engine) -> Result<()> {
        self.scratch.refuse_reentry()?;
        if engine.is_inherited() {
            return engine.check();
        }
        // After any failure NCCL is aborted, and its kernels then end early with undefined data.
        let check = || if self.session.is_some() { engine.check() } else { engine.check_so_far() };
        self.in_flight.finish(&engine.share_control(), &check)
    }

    /// Finishes what the peers may still need from this rank.
    pub fn close(&self, executor: &Executor) {
        let caught_up = executor.catch_up();
        if let Some(session) = &self.session {
            let finished = caught_up.and_then(|()| self.synchronize(&executor.engine));
            let teardown = if finished.is_ok() { NcclTeardown::Orderly } else { NcclTeardown::Abort };
            // NCCL's teardown may wait for peers, which must not be left waiting for this rank meanwhile.
            executor.engine.leave();
            session.close(teardown);
        }
    }
}

/// An exchange of `blocks` that is a step of `task`.
fn exchange_in<'a>(task: &Task<'_>, blocks: Vec<Blocks<'a>>) -> Task<'a> {
    on_stream(Task::listed(task.world, task.call, blocks), task.stream)
}

fn on_stream(mut task: Task<'_>, stream: Stream) -> Task<'_> {
    task.stream = stream;
    task
}
