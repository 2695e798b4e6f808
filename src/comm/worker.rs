//! A communicator's background thread, which runs jobs in the order they were started.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::config::{LONGEST_WAIT, Settings};
use crate::engine::Control;
use crate::os::Stopwatch;
use crate::os::{lock, wait_until};
use crate::{Error, ErrorKind, Result, os};

/// Work for the thread. What it returns is run once the job no longer counts as pending.
pub(super) type Job = Box<dyn FnOnce() -> Option<Sequel> + Send>;
pub(super) type Sequel = Box<dyn FnOnce()>;

/// The thread starts with the first job, and ends when this is dropped.
#[derive(Default)]
pub(super) struct Worker(Arc<Queue>);

#[derive(Default)]
struct Queue {
    /// Jobs that are waiting or running.
    pending: AtomicUsize,
    thread_token: AtomicUsize,
    state: Mutex<State>,
    has_work: Condvar,
    is_drained: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
    /// Whether the thread is waiting for a job, and so in none of the caller's code.
    is_idle: bool,
}

impl Worker {
    /// Starts the thread if need be. After this, [`push`](Self::push) cannot fail.
    pub fn start(&self) -> Result<()> {
        let (mut state, queue) = (lock(&self.0.state), self.0.clone());
        if state.thread.is_none() {
            state.thread = Some(os::spawn("nccl-stub-work", move || queue.serve())?);
        }
        Ok(())
    }

    pub fn push(&self, job: Job) {
        self.0.pending.fetch_add(1, Ordering::Relaxed);
        lock(&self.0.state).jobs.push_back(job);
        self.0.has_work.notify_one();
    }

    /// How many jobs are waiting or running.
    pub fn pending(&self) -> usize {
        self.0.pending.load(Ordering::Relaxed)
    }

    /// Whether the caller is the background thread itself.
    pub fn is_current(&self) -> bool {
        self.0.thread_token.load(Ordering::Relaxed) == os::thread_token()
    }

    /// Whether a call made now would come after every job. A job's own calls always do.
    #[inline]
    pub fn is_drained(&self) -> bool {
        // Acquire: pairs with the end of the last job.
        self.0.pending.load(Ordering::Acquire) == 0 || self.is_current()
    }

    /// Waits for up to `timeout` until it [is drained](Self::is_drained).
    pub fn drain_within(&self, timeout: Duration) -> bool {
        drop(wait_until(&self.0.is_drained, lock(&self.0.state), timeout, |_| self.is_drained()));
        self.is_drained()
    }
}

impl Queue {
    fn serve(&self) {
        self.thread_token.store(os::thread_token(), Ordering::Relaxed);
        loop {
            let mut state = lock(&self.state);
            state.is_idle = true;
            let mut state =
                wait_until(&self.has_work, state, LONGEST_WAIT, |state| state.is_closed || !state.jobs.is_empty());
            let Some(job) = state.jobs.pop_front() else { return };
            state.is_idle = false;
            drop(state);
            let sequel = job();
            let mut state = lock(&self.state);
            self.pending.fetch_sub(1, Ordering::Release);
            state.is_idle = sequel.is_none();
            drop(state);
            self.is_drained.notify_all();
            sequel.into_iter().for_each(|sequel| sequel());
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.is_closed = true;
        // A thread that is in a callback may be waiting for the one that drops us, so it is left to end by itself.
        let thread = state.thread.take().filter(|_| state.is_idle && state.jobs.is_empty() && !self.is_current());
        drop(state);
        self.0.has_work.notify_one();
        let _ = thread.map(JoinHandle::join);
    }
}

/// Calls `wait`, which sleeps for up to the given time on background work, until it says that the work is done.
/// The work's own waits have deadlines. This adds one for the caller's code in it, and heeds interrupts.
pub(super) fn await_background(control: &Control, mut wait: impl FnMut(Duration) -> bool) -> Result<()> {
    let mut progress = (control.headway(), Stopwatch::start());
    while !wait(Settings::INTERRUPT_PERIOD) {
        control.check_interrupt().map_err(|error| control.fail(error))?;
        if control.headway() != progress.0 {
            progress = (control.headway(), Stopwatch::start());
        } else if progress.1.read() > 2 * control.settings.timeout + Duration::from_secs(5) {
            return Err(control.fail(Error::of_rank(
                ErrorKind::Timeout,
                control.world.rank,
                "is stuck in a background request",
            )));
        }
    }
    Ok(())
}
