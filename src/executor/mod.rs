//! When a communicator's work runs. Rust, C and Python all come through here.
//!
//! Work runs in the order in which it was issued. A blocking call runs on its caller's thread, once the
//! [`Queue`] is empty. Requests, non-blocking C calls and the checks on NCCL's calls run on the queue's thread.

mod queue;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub(crate) use queue::{Completion, Order, Queue};

use crate::config::Settings;
use crate::engine::Engine;
use crate::operation::Task;
use crate::os::{self, Stopwatch};
use crate::{Error, ErrorKind, Result, cuda};

/// How far the host may run ahead of the jobs that it need not wait for.
const MAX_OVERTAKEN: usize = 1024;
/// Stands in place of a thread's token once two threads have raced.
const RACED: usize = 1;
const RACE_GRACE: Duration = Duration::from_millis(400);

/// The fields are dropped in this order.
pub(crate) struct Executor {
    pub queue: Queue,
    pub engine: Arc<Engine>,
    /// The thread that is in a blocking collective with data, or 0.
    collective_caller: AtomicUsize,
}

impl Executor {
    pub fn new(mut engine: Engine, queue: Queue) -> Self {
        engine.stage_with(cuda::stager);
        Self { queue, engine: Arc::new(engine), collective_caller: AtomicUsize::new(0) }
    }

    /// Runs `steps`, which are one call of the user's, named `call`. A panic that leaves them fails the communicator.
    ///
    /// So does a race between two threads' [collectives with data](crate::operation::Operation::is_collective_with_data):
    /// each rank would order those in its own way, and pair the wrong buffers without any mismatch.
    #[inline(always)]
    pub fn call<T>(&self, call: &dyn Display, may_race: bool, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        let has_claimed = may_race && self.claim(call)?;
        let outcome = self.engine.fail_on_panic(steps);
        if has_claimed {
            // A racer that comes between the load and the store fails the communicator all the same.
            if self.collective_caller.load(Ordering::Relaxed) == RACED {
                return outcome.and(Err(self.raced(call)));
            }
            self.collective_caller.store(0, Ordering::Relaxed);
        }
        outcome
    }

    /// Marks this thread as the one in a collective. `false` if there is no need, or if it is already.
    #[inline(always)]
    fn claim(&self, call: &dyn Display) -> Result<bool> {
        // Requests run in the order that they were started.
        if self.engine.world().ranks == 1 || self.queue.is_current() {
            return Ok(false);
        }
        // Relaxed: it guards no data, and calls that the program has ordered are ordered for it too.
        let thread = os::thread_token();
        match self.collective_caller.compare_exchange(0, thread, Ordering::Relaxed, Ordering::Relaxed) {
            Ok(_) => Ok(true),
            Err(caller) if caller == thread => Ok(false),
            Err(_) => Err(self.lose_race(call)),
        }
    }

    /// Spoils the other thread's call. That has a moment to end first, since it may be failing for a cause of its own.
    #[cold]
    fn lose_race(&self, call: &dyn Display) -> Error {
        self.collective_caller.store(RACED, Ordering::Relaxed);
        let has_ended = || Ok(self.collective_caller.load(Ordering::Relaxed) != RACED || self.engine.check().is_err());
        let _ = cuda::poll_until(&cuda::within(RACE_GRACE, || self.raced(call)), has_ended);
        self.raced(call)
    }

    #[cold]
    fn raced(&self, call: &dyn Display) -> Error {
        if let Err(earlier) = self.engine.check() {
            return earlier;
        }
        let predicate = "made collectives on one communicator from two threads at once, which the ranks may pair \
             wrongly: order the calls, put them in a batch, or give each thread a communicator of its own";
        self.engine
            .control
            .fail_in(Error::of_rank(ErrorKind::Mismatch, self.engine.world().rank, predicate), Some(call))
    }

    /// Runs one task on the CPU engine, as a step of a [call](Self::call).
    #[inline(always)]
    pub fn run(&self, task: &Task<'_>) -> Result<()> {
        self.catch_up()?;
        self.engine.run(task)
    }

    /// Like [`run`](Self::run), for a group.
    pub fn run_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        self.catch_up()?;
        Engine::run_together(&mut [(&self.engine, tasks)])
    }

    /// Advances a group on several communicators at once. Their queues are empty, or [reserved](Queue::reserve) for it.
    pub fn run_together(groups: &[(&Self, &[Task<'_>])]) -> Result<()> {
        let mut groups: Vec<_> = groups.iter().map(|&(executor, tasks)| (&*executor.engine, tasks)).collect();
        Engine::run_together(&mut groups)
    }

    /// Waits for the queue's jobs, so that ranks make their calls in the order that the caller did.
    #[inline]
    pub fn catch_up(&self) -> Result<()> {
        if self.queue.is_drained() {
            return Ok(());
        }
        self.engine.check()?;
        // A request that is busy with the caller's own code would not notice an abort.
        self.await_jobs(|timeout| self.queue.drain_within(timeout) || self.engine.check().is_err())?;
        if self.queue.is_drained() { Ok(()) } else { self.engine.check() }
    }

    /// Like [`catch_up`](Self::catch_up), for a call that may pass the jobs that [allow it](Order::Overtakable).
    pub fn catch_up_with_strict(&self) -> Result<()> {
        if self.queue.is_overtakable() && self.queue.pending() < MAX_OVERTAKEN { Ok(()) } else { self.catch_up() }
    }

    /// Calls `wait`, which sleeps for up to the given time on the queue's work, until it says that the work is done.
    /// The work's own waits have deadlines. This adds one for the caller's code in it, and heeds interrupts.
    pub fn await_jobs(&self, mut wait: impl FnMut(Duration) -> bool) -> Result<()> {
        let control = &self.engine.control;
        let mut progress = (control.headway(), Stopwatch::start());
        while !wait(Settings::INTERRUPT_PERIOD) {
            self.engine.fail_on_panic(|| control.check_interrupt()).map_err(|error| control.fail(error))?;
            if control.headway() != progress.0 {
                progress = (control.headway(), Stopwatch::start());
            } else if progress.1.read() > 2 * control.settings.timeout + Duration::from_secs(5) {
                let predicate = "is stuck in a background request";
                return Err(control.fail(Error::of_rank(ErrorKind::Timeout, control.world.rank, predicate)));
            }
        }
        Ok(())
    }
}
