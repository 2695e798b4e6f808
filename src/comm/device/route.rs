//! Sends each call on device buffers to NCCL, to the CPU engine, or through device scratch.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::checks::Check;
use super::folds::Folds;
use super::in_flight::InFlight;
use super::session::Session;
use super::windows::{self, Scratch};
use crate::cuda::{self, Context};
use crate::engine::Engine;
use crate::executor::Executor;
use crate::memory::Stream;
use crate::operation::{self, Blocks, DataFreeCall, Reduction, Task};
use crate::os::{Exclusive, Turn};
use crate::{Backend, Error, Result, stub};

pub(crate) struct Device {
    pub(super) ordinal: usize,
    /// Made at first use, so that naming a device costs nothing where there is none.
    context: OnceCell<Context>,
    /// `None` on the CPU backend.
    pub(super) session: Option<Session>,
    pub(super) in_flight: Arc<InFlight>,
    /// Held while a call puts work on its stream, so that calls from several threads take turns.
    scratch: Exclusive<Scratch>,
    /// Dropped after the scratch, which waits for its launches.
    folds: Folds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// Host buffers, and device buffers that are staged.
    Engine,
    /// One launch of NCCL.
    Nccl,
    /// A series of exchanges through device scratch.
    Windows,
    /// The same on NCCL, for a built-in reduction that it lacks.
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

    pub(super) fn context(&self) -> Result<&Context> {
        self.context.get_or_try_init(|| Context::primary(self.ordinal))
    }

    /// Runs a group of [admitted](Self::admit) tasks, in which at least one has a device buffer.
    pub fn run(&self, executor: &Executor, tasks: &[Task<'_>]) -> Result<()> {
        let context = self.context()?;
        let _entered = context.enter()?;
        operation::sends_to_self(tasks)?;
        executor.catch_up_with_strict()?;

        if tasks.iter().all(|task| self.route(task) == Route::Nccl) {
            return self.launch(executor, context, tasks);
        }
        if self.session.is_none() && tasks.iter().all(|task| self.route(task) == Route::Engine) {
            return self.stage(executor, context, tasks);
        }
        for task in tasks.iter().filter(|task| !task.is_point_to_point()) {
            match self.route(task) {
                Route::Engine => self.stage(executor, context, std::slice::from_ref(task))?,
                Route::Nccl => self.launch(executor, context, std::slice::from_ref(task))?,
                Route::Folds => self.fold(executor, context, task)?,
                Route::Windows => self.run_in_windows(executor, context, task)?,
            }
        }
        self.run_transfers(executor, context, tasks)
    }

    /// Runs a group's sends and receives at once, whichever routes they take.
    fn run_transfers(&self, executor: &Executor, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let transfers = || tasks.iter().filter(|task| task.is_point_to_point());
        let is_on_nccl = |task: &Task<'_>| self.route(task) == Route::Nccl;
        let on_nccl: Vec<_> = transfers().filter(|task| is_on_nccl(task)).cloned().collect();
        if !on_nccl.is_empty() && on_nccl.len() == transfers().count() {
            return self.launch(executor, context, &on_nccl);
        }
        let on_engine: Vec<_> = transfers()
            .map(|task| if is_on_nccl(task) { DataFreeCall::of(task).task() } else { task.clone() })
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

    fn route(&self, task: &Task<'_>) -> Route {
        match &self.session {
            _ if matches!(task.reduction, Reduction::Kernel(_)) => Route::Windows,
            Some(session) if task.is_wholly_on_device() && session.abilities.cover(task) => {
                if windows::is_swap(task) {
                    Route::Windows
                } else {
                    Route::Nccl
                }
            }
            Some(_) if self.folds.cover(task) => Route::Folds,
            _ => Route::Engine,
        }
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
            windows::admit_kernel(task)?;
        }
        match self.route(task) {
            Route::Windows => cuda::refuse_capture(task.stream, "it is a kernel's reduction or an all-to-all in place"),
            // NCCL launches from a thread of its own.
            Route::Nccl | Route::Folds if task.stream == Stream::PER_THREAD => {
                cuda::refuse_capture(task.stream, "it is on the per-thread stream")
            }
            Route::Nccl | Route::Folds | Route::Engine => Ok(()),
        }
    }

    fn stage(&self, executor: &Executor, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        executor.stage(tasks)?;
        self.in_flight.record(context, tasks).map_err(|error| executor.engine.fail(error))
    }

    fn launch(&self, executor: &Executor, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let Some(session) = &self.session else { return Ok(()) };
        let _turn = self.take_turn(&executor.engine)?;
        Check::of(executor, session, tasks)?.around(executor, tasks, || self.enqueue(session, context, tasks))?;
        executor.graphs().into_iter().for_each(|last_call| self.in_flight.watch_graphs(last_call, tasks[0].call));
        Ok(())
    }

    /// The caller has the turn.
    fn enqueue(&self, session: &Session, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let enqueued = session.launch(tasks).and_then(|()| self.in_flight.record(context, tasks));
        enqueued.map_err(|error| session.give_up(error, &tasks[0]))
    }

    fn fold(&self, executor: &Executor, context: &Context, task: &Task<'_>) -> Result<()> {
        let Some(session) = &self.session else { return Ok(()) };
        let mut turn = self.take_turn(&executor.engine)?;
        let exchange = |blocks: Vec<Blocks<'_>>| session.launch(&[exchange_in(task, blocks)]);
        let launch = || {
            let lent = turn.lend(context, task.stream, |scratch| self.folds.run(task, scratch, &exchange));
            let enqueued = lent.and_then(|()| self.in_flight.record(context, std::slice::from_ref(task)));
            enqueued.map_err(|error| session.give_up(error, task))
        };
        // It is checked as what it is to NCCL, which is sends and receives between all the ranks.
        let checked = [exchange_in(task, vec![Blocks::EMPTY; task.world.ranks])];
        Check::of(executor, session, &checked)?.around(executor, &checked, launch)?;
        executor.graphs().into_iter().for_each(|last_call| self.in_flight.watch_graphs(last_call, task.call));
        Ok(())
    }

    fn run_in_windows(&self, executor: &Executor, context: &Context, task: &Task<'_>) -> Result<()> {
        let engine = &executor.engine;
        let mut turn = self.take_turn(engine)?;
        let (call, world, stream) = (task.call, task.world, task.stream);
        let agree = |task: &Task<'_>| match &self.session {
            Some(session) => {
                let tasks = std::slice::from_ref(task);
                Check::of(executor, session, tasks)?.around(executor, tasks, || Ok(()))
            }
            None => executor.stage(&[on_stream(Task::barrier(world, call), stream)]),
        };
        let exchange = |blocks: Vec<Blocks<'_>>| {
            let step = [exchange_in(task, blocks)];
            match &self.session {
                Some(session) => session.launch(&step),
                None => executor.stage(&step),
            }
        };
        let mut steps = || {
            agree(task)?;
            turn.lend(context, stream, |scratch| windows::run(task, scratch, &exchange))?;
            // The caller's code may have failed on one rank after the others had all that they needed.
            agree(task)?;
            self.in_flight.record(context, std::slice::from_ref(task))
        };
        steps().map_err(|error| match &self.session {
            Some(session) => session.give_up(error, &call),
            None => engine.fail_in(error, Some(&call)),
        })
    }

    pub(super) fn take_turn(&self, engine: &Engine) -> Result<Turn<'_, Scratch>> {
        engine.await_turn(&self.scratch)
    }

    /// Waits for all the work that has been put on streams.
    pub fn synchronize(&self, engine: &Engine) -> Result<()> {
        self.scratch.refuse_reentry()?;
        // After any failure NCCL is aborted, and its kernels then end early with undefined data.
        let check = || if self.session.is_some() { engine.check() } else { engine.check_so_far() };
        if engine.is_inherited() { engine.check() } else { self.in_flight.finish(&engine.share_control(), &check) }
    }

    /// Finishes what the peers may still need from this rank.
    pub fn close(&self, executor: &Executor) {
        let caught_up = executor.catch_up();
        if let Some(session) = &self.session {
            let is_sound = caught_up.and_then(|()| self.synchronize(&executor.engine)).is_ok();
            // NCCL's teardown may wait for peers, which must not be left waiting for this rank meanwhile.
            executor.engine.leave();
            session.close(is_sound);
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
