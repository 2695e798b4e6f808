//! A communicator's background thread, which runs jobs in the order they were pushed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::Result;
use crate::config::LONGEST_WAIT;
use crate::os::{self, Condvar, ForkGeneration, JoinHandle, Yielding, lock, wait_until};

/// How long a thread yields before it sleeps, while overtakable jobs are being pushed. Those come and end within
/// microseconds, and waking a sleeper takes tens.
const YIELD_LIMIT: Duration = Duration::from_micros(500);

/// What a job leaves to be run once it no longer counts as pending: telling whoever waits for it.
pub(crate) type Completion = Box<dyn FnOnce()>;

type QueuedJob = Box<dyn FnOnce() -> Option<Completion> + Send>;

/// Which later calls must wait for a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum JobOrder {
    /// Every later call waits for the job.
    Strict,
    /// Only the calls that run on the engine at once wait. Others may put their work on a stream meanwhile.
    Overtakable,
}

/// A handle to the background thread. The thread starts with the first job, and ends when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Queue {
    jobs: Arc<QueueState>,
    _closer: Arc<QueueCloser>,
}

/// Ends the thread when it is dropped. The queue's handles share it, and the thread does not.
struct QueueCloser {
    jobs: Arc<QueueState>,
    fork_generation: ForkGeneration,
}

/// Counts as a pending job, for work that another communicator's thread does on this one.
pub(crate) struct Reservation(Arc<QueueState>);

#[derive(Default)]
struct QueueState {
    /// Jobs that are waiting or running, and reservations.
    pending: AtomicUsize,
    /// How many of the pending jobs are [strict](JobOrder::Strict).
    strict: AtomicUsize,
    /// Jobs that have been [detached](Queue::detach_job) and have not ended.
    detached: AtomicUsize,
    /// Whether a caller has waited for the job that is running.
    is_awaited: AtomicBool,
    /// The token of the queue's thread, or 0 if it has none yet.
    thread_token: AtomicUsize,
    /// The thread's token while it is in a job, and otherwise 0, as during a completion.
    job_thread: AtomicUsize,
    backlog: Mutex<Backlog>,
    has_work: Condvar,
    is_drained: Condvar,
    yielding: Yielding,
}

#[derive(Default)]
struct Backlog {
    waiting: VecDeque<(JobOrder, QueuedJob)>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
    /// Whether the thread is waiting for a job, and so in none of the caller's code.
    is_idle: bool,
}

impl Queue {
    pub fn new() -> Self {
        let jobs = Arc::<QueueState>::default();
        Self { _closer: Arc::new(QueueCloser { jobs: jobs.clone(), fork_generation: ForkGeneration::here() }), jobs }
    }

    /// Starts the thread if need be. After this, [`push`](Self::push) cannot fail.
    pub fn start(&self) -> Result<()> {
        let mut backlog = lock(&self.jobs.backlog);
        if backlog.thread.is_none() {
            let jobs = self.jobs.clone();
            backlog.thread = Some(os::spawn("nccl-stub-work", move || jobs.serve())?);
        }
        Ok(())
    }

    /// Adds a job, which lets no panic out. What it has captured is dropped before it is seen to end.
    pub fn push(&self, order: JobOrder, job: impl FnOnce() -> Option<Completion> + Send + 'static) {
        let job = Box::new(job);
        let mut backlog = lock(&self.jobs.backlog);
        backlog.waiting.push_back((order, job));
        // The job is counted only now, or a thread that is yielding would find no job yet, and go to sleep.
        self.jobs.begin(order);
        drop(backlog);
        self.jobs.has_work.notify_one();
    }

    /// Detaches the calling job, which is strict: it keeps this thread to itself and counts as pending no more. A new
    /// thread runs the later jobs, after `prepare`. Returns `false`, with nothing changed, if no thread can be started.
    pub fn detach_job(&self, prepare: impl FnOnce()) -> bool {
        let jobs = self.jobs.clone();
        // The new thread takes this lock first of all.
        let mut backlog = lock(&self.jobs.backlog);
        let Ok(thread) = os::spawn("nccl-stub-work", move || jobs.serve()) else { return false };
        backlog.thread = Some(thread);
        prepare();
        self.jobs.thread_token.store(0, Ordering::Relaxed);
        self.jobs.job_thread.store(0, Ordering::Relaxed);
        self.jobs.detached.fetch_add(1, Ordering::Relaxed);
        self.jobs.uncount(JobOrder::Strict);
        drop(backlog);
        self.jobs.is_drained.notify_all();
        true
    }

    /// How many jobs have been detached and have not ended. A job is counted here before it ceases to be pending.
    #[inline]
    pub fn detached(&self) -> usize {
        // Acquire: whoever sees a job end also sees its results.
        self.jobs.detached.load(Ordering::Acquire)
    }

    /// Whether a later job or a caller waits for the job that is running.
    pub fn is_wanted(&self) -> bool {
        self.pending() > 1 || self.jobs.is_awaited.load(Ordering::Relaxed)
    }

    /// Holds up later calls as a strict job would, until the reservation is dropped.
    pub fn reserve(&self) -> Reservation {
        self.jobs.begin(JobOrder::Strict);
        Reservation(self.jobs.clone())
    }

    /// How many jobs are waiting or running.
    #[inline]
    pub fn pending(&self) -> usize {
        // Acquire: whoever sees a job end also sees its results.
        self.jobs.pending.load(Ordering::Acquire)
    }

    /// Whether no pending job is [strict](JobOrder::Strict).
    pub fn is_overtakable(&self) -> bool {
        // Acquire: whoever sees a job end also sees its results.
        self.jobs.strict.load(Ordering::Acquire) == 0
    }

    /// Whether the caller is the background thread itself.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.jobs.is_current()
    }

    /// Whether the caller is a job, and so has its place in the order of calls. A completion has none.
    #[inline]
    pub fn is_in_job(&self) -> bool {
        // Relaxed: only that thread ever finds its own token here.
        self.jobs.job_thread.load(Ordering::Relaxed) == os::thread_token()
    }

    /// Whether a call made now would come after every job. A job's own calls always do.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.pending() == 0 || self.is_current()
    }

    /// Waits for up to `timeout` until the queue [is drained](Self::is_drained).
    pub fn drain_within(&self, timeout: Duration) -> bool {
        self.jobs.is_awaited.store(true, Ordering::Relaxed);
        self.wait_for(timeout, || self.is_drained())
    }

    /// Like [`drain_within`](Self::drain_within), and the jobs that have been detached must end too.
    pub fn finish_within(&self, timeout: Duration) -> bool {
        self.wait_for(timeout, || self.is_drained() && self.detached() == 0)
    }

    /// Like [`drain_within`](Self::drain_within), for the overtakable jobs alone.
    pub fn drain_overtakable_within(&self, timeout: Duration) -> bool {
        self.wait_for(timeout, || self.pending() <= self.jobs.strict.load(Ordering::Acquire) || self.is_current())
    }

    /// Waits for up to `timeout`, and says whether `is_done`.
    fn wait_for(&self, timeout: Duration, is_done: impl Fn() -> bool) -> bool {
        self.jobs.yield_until(|| is_done() || !self.is_overtakable());
        drop(wait_until(&self.jobs.is_drained, &self.jobs.backlog, timeout, |_| is_done()));
        is_done()
    }
}

impl QueueState {
    /// Yields until `is_done`, for at most [`YIELD_LIMIT`], and not at all on a busy host.
    fn yield_until(&self, is_done: impl Fn() -> bool) {
        let began = os::now();
        while !is_done() && os::now() - began < YIELD_LIMIT {
            if !self.yielding.try_yield() {
                return;
            }
        }
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.thread_token.load(Ordering::Relaxed) == os::thread_token()
    }

    fn begin(&self, order: JobOrder) {
        self.strict.fetch_add((order == JobOrder::Strict).into(), Ordering::Relaxed);
        self.pending.fetch_add(1, Ordering::Relaxed);
    }

    fn uncount(&self, order: JobOrder) {
        self.strict.fetch_sub((order == JobOrder::Strict).into(), Ordering::Release);
        self.pending.fetch_sub(1, Ordering::Release);
    }

    /// Counts a job as ended. The lock keeps a waiter from missing that, and lets it see `change` together with the
    /// counts.
    fn end(&self, order: JobOrder, change: impl FnOnce(&mut Backlog)) {
        let mut backlog = lock(&self.backlog);
        self.uncount(order);
        change(&mut backlog);
        drop(backlog);
        self.is_drained.notify_all();
    }

    /// The body of the queue's thread.
    fn serve(&self) {
        // `detach_job` holds the lock until it has cleared the token of the thread before this.
        let backlog = lock(&self.backlog);
        self.thread_token.store(os::thread_token(), Ordering::Relaxed);
        drop(backlog);
        loop {
            lock(&self.backlog).is_idle = true;
            let mut backlog = wait_until(&self.has_work, &self.backlog, LONGEST_WAIT, |backlog| {
                backlog.is_closed || !backlog.waiting.is_empty()
            });
            let Some((order, job)) = backlog.waiting.pop_front() else { return };
            backlog.is_idle = false;
            drop(backlog);
            self.job_thread.store(os::thread_token(), Ordering::Relaxed);
            self.is_awaited.store(false, Ordering::Relaxed);
            let completion = job();
            if !self.is_current() {
                // The job was detached, and another thread serves the queue now.
                return self.end_detached(completion);
            }
            self.job_thread.store(0, Ordering::Relaxed);
            self.end(order, |backlog| backlog.is_idle = completion.is_none());
            if let Some(completion) = completion {
                completion();
            }
            self.yield_until(|| order == JobOrder::Strict || self.pending.load(Ordering::Relaxed) > 0);
        }
    }

    fn end_detached(&self, completion: Option<Completion>) {
        let backlog = lock(&self.backlog);
        self.detached.fetch_sub(1, Ordering::Release);
        drop(backlog);
        self.is_drained.notify_all();
        if let Some(completion) = completion {
            completion();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.end(JobOrder::Strict, |_| ());
    }
}

impl Drop for QueueCloser {
    fn drop(&mut self) {
        let Self { jobs, fork_generation } = self;
        if fork_generation.is_inherited() {
            // The thread does not exist in a forked child, and may have held the lock.
            return std::mem::forget(jobs.clone());
        }
        let mut backlog = lock(&jobs.backlog);
        backlog.is_closed = true;
        // A thread that is in a callback may be waiting for the one that drops us, so it is left to end by itself.
        let mut thread = backlog.thread.take();
        let may_join = backlog.is_idle && backlog.waiting.is_empty() && !jobs.is_current();
        if !may_join {
            thread = None;
        }
        drop(backlog);
        jobs.has_work.notify_one();
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(60);

    #[test]
    fn jobs_run_in_order_and_complete_only_once_they_are_no_longer_pending() {
        let queue = Queue::new();
        let (sender, events) = mpsc::channel();
        let (resume, paused) = mpsc::channel::<()>();
        queue.start().unwrap();
        queue.push(JobOrder::Overtakable, move || {
            let _ = paused.recv();
            None
        });
        assert!(queue.is_overtakable() && !queue.is_drained());
        for number in 0..3 {
            let sender = sender.clone();
            let same = queue.clone();
            queue
                .push(JobOrder::Strict, move || Some(Box::new(move || sender.send((number, same.pending())).unwrap())));
        }
        assert!(!queue.is_overtakable());
        resume.send(()).unwrap();
        assert_eq!([(); 3].map(|()| events.recv_timeout(DEADLINE).unwrap()), [(0, 2), (1, 1), (2, 0)]);
    }

    #[test]
    fn a_reservation_holds_up_callers_until_it_is_dropped() {
        let queue = Queue::new();
        let reservation = queue.reserve();
        assert!(!queue.drain_within(Duration::from_millis(1)));
        std::thread::spawn(move || drop(reservation));
        assert!(queue.drain_within(DEADLINE));
    }
}
