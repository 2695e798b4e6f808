//! A communicator's device side: the choice of backend, and the route that device buffers take.

mod backend;
mod in_flight;
mod launch;
mod session;
mod windows;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use once_cell::sync::OnceCell;

pub(super) use self::backend::Lineage;
use self::in_flight::InFlight;
use self::session::Session;
use self::windows::Scratch;
use super::dispatch::Shared;
use crate::cuda::{self, Context};
use crate::engine::Engine;
use crate::memory::Stream;
use crate::operation::{self, Reduction, Task};
use crate::os::lock;
use crate::{Backend, Error, Result, os, stub};

pub(super) struct Device {
    ordinal: usize,
    /// Made at first use, so that naming a device costs nothing where there is none.
    context: OnceCell<Context>,
    /// `None` on the CPU backend.
    session: Option<Session>,
    in_flight: Arc<InFlight>,
    /// Held while a call puts work on its stream, so that calls from several threads take turns.
    scratch: Mutex<Scratch>,
    /// The thread that holds the turn, or 0.
    holder: AtomicUsize,
}

struct Turn<'a> {
    scratch: MutexGuard<'a, Scratch>,
    holder: &'a AtomicUsize,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.holder.store(0, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// Host buffers, and device buffers that are staged.
    Engine,
    /// One launch of NCCL.
    Nccl,
    /// A series of exchanges through device scratch.
    Windows,
}

impl Device {
    fn new(ordinal: usize, session: Option<Session>, in_flight: Arc<InFlight>) -> Self {
        let (context, scratch, holder) = Default::default();
        Self { ordinal, context, session, in_flight, scratch, holder }
    }

    pub fn backend(&self) -> Backend {
        if self.session.is_some() { Backend::Nccl } else { Backend::Cpu }
    }

    fn context(&self) -> Result<&Context> {
        self.context.get_or_try_init(|| Context::primary(self.ordinal))
    }

    /// Runs a group of [admitted](Self::admit) tasks, in which at least one has a device buffer.
    pub fn run(&self, shared: &Shared, tasks: &mut [Task<'_>]) -> Result<()> {
        let context = self.context()?;
        let _entered = context.enter()?;
        operation::sends_to_self(tasks)?;
        shared.await_requests()?;

        if tasks.iter().all(|task| self.route(task) == Route::Nccl) {
            return self.launch(shared, context, tasks);
        }
        for task in tasks.iter_mut().filter(|task| !task.is_point_to_point()) {
            match self.route(task) {
                Route::Engine => self.stage(shared, context, std::slice::from_mut(task))?,
                Route::Nccl => self.launch(shared, context, std::slice::from_ref(task))?,
                Route::Windows => self.run_in_windows(shared, context, task)?,
            }
        }
        self.run_transfers(shared, context, tasks)
    }

    /// Runs a group's sends and receives at once, whichever routes they take.
    fn run_transfers(&self, shared: &Shared, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let transfers = || tasks.iter().filter(|task| task.is_point_to_point());
        let is_on_nccl = |task: &Task<'_>| self.route(task) == Route::Nccl;
        let on_nccl: Vec<_> = transfers().filter(|task| is_on_nccl(task)).map(Task::transfer).collect();
        let mut on_engine: Vec<_> =
            transfers().map(|task| if is_on_nccl(task) { task.shadow() } else { task.transfer() }).collect();
        operation::sends_to_self(&on_engine)?;
        // The engine goes first: a launch may wait for a peer, and only the engine can say why that never ends.
        if !on_engine.is_empty() {
            self.stage(shared, context, &mut on_engine)?;
        }
        match &self.session {
            Some(session) if !on_nccl.is_empty() => self.enqueue(session, &self.take_turn(), context, &on_nccl),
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
            _ => Route::Engine,
        }
    }

    /// Refuses, before anything is sent, a task whose device buffers cannot be used.
    pub fn admit(&self, task: &Task<'_>) -> Result<()> {
        self.refuse_reentry()?;
        if self.session.is_some() && stub::is_group_open() {
            // NCCL would put the work off until that group ends, when the buffers may be gone.
            return Err(Error::argument("device buffers cannot be used while this thread has an NcclStub group open"));
        }
        let context = self.context()?;
        let _entered = context.enter()?;
        let buffer = if task.recv.on_device() { task.recv } else { task.send };
        if task.stream == Stream::FOREIGN || Context::of_stream(task.stream, buffer, Some(context))? != *context {
            return Err(Error::argument(format_args!(
                "a buffer or its stream is not of the primary context of device {}, which the Config names",
                self.ordinal
            )));
        }
        if matches!(task.reduction, Reduction::Kernel(_)) {
            windows::admit_kernel(task)?;
        }
        cuda::refuse_capture(task.stream)
    }

    fn stage(&self, shared: &Shared, context: &Context, tasks: &mut [Task<'_>]) -> Result<()> {
        shared.run_on_cpu(tasks)?;
        self.in_flight.record(context, tasks).map_err(|error| shared.engine.control.fail(error))
    }

    fn launch(&self, shared: &Shared, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let Some(session) = &self.session else { return Ok(()) };
        let turn = self.take_turn();
        check_calls(shared, session, tasks)?;
        self.enqueue(session, &turn, context, tasks)
    }

    fn enqueue(&self, session: &Session, _turn: &Turn<'_>, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let enqueued = session.launch(tasks).and_then(|()| self.in_flight.record(context, tasks));
        enqueued.map_err(|error| session.give_up(error, &tasks[0]))
    }

    fn run_in_windows(&self, shared: &Shared, context: &Context, task: &mut Task<'_>) -> Result<()> {
        let (mut turn, engine) = (self.take_turn(), &shared.engine);
        let (call, world, stream) = (task.call, task.world, task.stream);
        let agree = |task: &Task<'_>| match &self.session {
            Some(session) => check_calls(shared, session, std::slice::from_ref(task)),
            None => engine.agree(call),
        };
        let mut exchange = |blocks| {
            let mut step = Task::listed(world, call, blocks);
            step.stream = stream;
            match &self.session {
                Some(session) => session.launch(&[step]),
                None => engine.run(&mut step),
            }
        };
        let mut steps = || {
            agree(task)?;
            turn.scratch.lend(context, stream, |scratch| windows::run(task, scratch, &mut exchange))?;
            // The caller's code may have failed on one rank after the others had all that they needed.
            agree(task)?;
            self.in_flight.record(context, std::slice::from_ref(task))
        };
        steps().map_err(|error| match &self.session {
            Some(session) => session.give_up(error, &call),
            None => engine.control.fail_in(error, Some(&call)),
        })
    }

    fn refuse_reentry(&self) -> Result<()> {
        // Relaxed: only this thread ever stores its own token.
        if self.holder.load(Ordering::Relaxed) == os::thread_token() {
            return Err(Error::argument("a communicator cannot be called from inside one of its own calls"));
        }
        Ok(())
    }

    /// The holder's waits have deadlines, so this one has too.
    fn take_turn(&self) -> Turn<'_> {
        let scratch = lock(&self.scratch);
        self.holder.store(os::thread_token(), Ordering::Relaxed);
        Turn { scratch, holder: &self.holder }
    }

    /// Waits for all the work that has been put on streams.
    pub fn synchronize(&self, shared: &Shared) -> Result<()> {
        self.refuse_reentry()?;
        let engine = &shared.engine;
        // After any failure NCCL is aborted, and its kernels then end early with undefined data.
        let check = || if self.session.is_some() { engine.check() } else { engine.check_so_far() };
        if engine.is_inherited() { engine.check() } else { self.in_flight.finish(&engine.control, &check) }
    }

    /// Lets NCCL finish what the peers may still need from this rank.
    pub fn close(&self, shared: &Shared) {
        if let Some(session) = &self.session {
            let is_sound = shared.catch_up().and_then(|()| self.synchronize(shared)).is_ok();
            // NCCL's teardown may wait for peers, which must not be left waiting for this rank meanwhile.
            shared.engine.control.leave();
            session.close(is_sound);
        }
    }
}

struct Shadows(Vec<Task<'static>>);

#[allow(unsafe_code)]
// SAFETY: only a reducer ties a task to a thread, and a shadow has none.
unsafe impl Send for Shadows {}

impl Shadows {
    fn run(&mut self, engine: &Engine) -> Result<()> {
        Engine::run_together(&mut [(engine, &mut self.0)])
    }
}

/// Has the ranks compare calls that NCCL carries, on the background thread, while NCCL works.
fn check_calls(shared: &Shared, session: &Session, tasks: &[Task<'_>]) -> Result<()> {
    if shared.engine.world().ranks == 1 {
        return Ok(());
    }
    let (engine, mut shadows) = (shared.engine.clone(), Shadows(tasks.iter().map(Task::shadow).collect()));
    let mut check = move || shadows.run(&engine);
    // Where a mismatch could overrun a buffer, the check comes first.
    if shared.worker.is_current() || session.abilities.writes_directly {
        return check();
    }
    shared.worker.start()?;
    // An error has failed the communicator, which is where it is read.
    shared.worker.push(Box::new(move || check().ok().and(None)));
    Ok(())
}
