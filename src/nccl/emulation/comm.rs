//! What stands behind a handle: an engine, and the states that NCCL's interface adds to it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::outcome::{DONE, Failure, Outcome};
use super::owned::Resources;
use crate::cuda::{poll_until, within};
use crate::engine::Engine;
use crate::executor::{Executor, Queue};
use crate::nccl::abi::ResultCode;
use crate::os::lock;
use crate::{Error, ErrorKind};

const ABORTED: &str = "it called ncclCommAbort";

/// Ways in which a communicator stops taking work, as bits.
#[derive(Clone, Copy)]
pub(super) enum End {
    Finalized = 1,
    Revoked = 2,
    Aborted = 4,
}

pub(super) struct Comm {
    pub is_blocking: bool,
    pub device: usize,
    pub resources: Mutex<Resources>,
    /// Absent until it has joined.
    executor: OnceLock<Executor>,
    ends: AtomicU8,
    /// The executor's queue, which also serves before there is one. While it has strict jobs, the communicator is
    /// in progress.
    pub queue: Queue,
    /// What ended one of this rank's calls for good.
    failure: Mutex<Option<Failure>>,
    /// Keeps a stop from missing an engine that arrives at the same time.
    stopping: Mutex<()>,
    lateness: Mutex<Option<Lateness>>,
}

/// What a caller's wait that timed out has found.
struct Lateness {
    error: Error,
    /// The engine's headway then. Once that has grown, the late rank has come.
    headway: u64,
}

impl Comm {
    pub fn new(is_blocking: bool, device: usize) -> Arc<Self> {
        Arc::new(Self {
            is_blocking,
            device,
            resources: Mutex::default(),
            executor: OnceLock::new(),
            ends: AtomicU8::new(0),
            queue: Queue::new(),
            failure: Mutex::default(),
            stopping: Mutex::default(),
            lateness: Mutex::default(),
        })
    }

    /// Every rank does this at once.
    pub fn start(&self, engine: Engine) -> Outcome<()> {
        let executor = Executor::new(engine, self.queue.clone());
        executor.agree_on_gates()?;
        self.start_with(executor)
    }

    /// For ranks that one thread starts in turn.
    pub fn start_with(&self, executor: Executor) -> Outcome<()> {
        let _stopping = lock(&self.stopping);
        if self.has(End::Aborted) {
            return Err(executor.engine.control.abort(ABORTED).into());
        }
        self.executor.get_or_init(|| executor);
        Ok(())
    }

    #[inline]
    fn is_busy(&self) -> bool {
        !self.queue.is_overtakable()
    }

    /// Waits for the calls that are queued on streams. If one fails, that shows in the [state](Self::state).
    pub fn flush(&self) {
        let _ = self.executor.get().map(Executor::catch_up);
    }

    pub fn has(&self, end: End) -> bool {
        self.ends.load(Acquire) & end as u8 != 0
    }

    pub fn mark(&self, end: End) {
        self.ends.fetch_or(end as u8, AcqRel);
    }

    fn joined(&self) -> Option<&Engine> {
        self.executor.get().map(|executor| &*executor.engine)
    }

    fn is_stopped(&self) -> bool {
        self.has(End::Revoked) || self.has(End::Aborted)
    }

    /// The engine, whatever it is doing.
    #[inline]
    pub fn engine(&self) -> Outcome<&Engine> {
        Ok(&self.executor()?.engine)
    }

    #[inline]
    pub fn executor(&self) -> Outcome<&Executor> {
        self.executor.get().ok_or_else(|| lock(&self.failure).clone().unwrap_or_else(in_progress))
    }

    /// The executor, unless it has jobs.
    #[inline]
    pub fn idle_executor(&self) -> Outcome<&Executor> {
        if self.is_busy() { Err(in_progress()) } else { self.executor() }
    }

    /// The executor, if it may be given data to move.
    #[inline]
    pub fn working_executor(&self) -> Outcome<&Executor> {
        match self.ends.load(Acquire) {
            0 => self.idle_executor(),
            _ if self.has(End::Aborted) => Err(Failure::usage("the communicator was aborted")),
            _ if self.has(End::Revoked) => Err(Failure::usage("the communicator was revoked")),
            _ => Err(Failure::argument("the communicator was finalized")),
        }
    }

    /// What `ncclCommGetAsyncError` reports.
    pub fn state(&self) -> Outcome {
        if self.is_busy() || self.has(End::Finalized) && self.queue.pending() > 0 {
            return Ok(ResultCode::IN_PROGRESS);
        }
        match (self.executor.get(), lock(&self.failure).clone()) {
            (_, Some(failure)) => Err(failure),
            (Some(_), None) if self.has(End::Revoked) => DONE,
            (None, None) => Ok(ResultCode::IN_PROGRESS),
            // Programs often end with an abort, so a peer's is no error until a call here needs that peer.
            (Some(executor), None) => match executor.engine.check() {
                Err(error) if error.kind() != ErrorKind::Aborted || executor.has_failed_in_background() => {
                    Err(error.into())
                }
                _ => DONE,
            },
        }
    }

    /// Keeps a call's failure as the communicator's state, unless the call was only refused.
    #[cold]
    pub fn note(&self, mut failure: Failure) -> Failure {
        if self.is_stopped() && failure.code == ResultCode::REMOTE_ERROR {
            failure.code = ResultCode::INVALID_USAGE;
        }
        if self.joined().is_none_or(|engine| engine.check().is_err() && !self.has(End::Revoked)) {
            self.fail(&failure);
        }
        failure
    }

    pub fn fail(&self, failure: &Failure) {
        lock(&self.failure).get_or_insert_with(|| failure.clone());
    }

    /// Who holds up the present call, after a wait of `timeout` for it. A stop that follows is put down to that rank.
    pub fn late_rank(&self, timeout: Duration) -> Option<Error> {
        let control = &self.joined()?.control;
        let headway = control.headway();
        let error = control.late_rank(timeout)?;
        *lock(&self.lateness) = Some(Lateness { error: error.clone(), headway });
        Some(error)
    }

    /// Stops the work, and leaves a communicator that can only be split, shrunk or freed.
    pub fn revoke(&self, reason: &str) -> Outcome {
        self.engine()?;
        self.mark(End::Revoked);
        // Whatever failed before is no longer news, and would hide how a split or shrink ends.
        self.stop(reason).inspect(|_| *lock(&self.failure) = None)
    }

    pub fn abort(&self) -> Outcome {
        self.mark(End::Aborted);
        self.stop(ABORTED)
    }

    /// Ends the calls in flight, here and on the peers, and waits until no job uses the caller's memory or holds
    /// up a stream.
    fn stop(&self, reason: &str) -> Outcome {
        /// A job notices within the engine's period for interrupts, so this is only a backstop.
        const GRACE: Duration = Duration::from_secs(5);
        let stopping = lock(&self.stopping);
        if let Some(engine) = self.joined() {
            match lock(&self.lateness).take() {
                Some(late) if late.headway == engine.control.headway() && !engine.is_inherited() => {
                    engine.control.fail(late.error);
                }
                _ => engine.abort(reason),
            }
        }
        drop(stopping);
        let overdue = || Error::new(ErrorKind::Timeout, format_args!("its background work still runs after {GRACE:?}"));
        poll_until(&within(GRACE, overdue), || Ok(self.queue.pending() == 0))?;
        DONE
    }
}

#[cold]
pub(super) fn in_progress() -> Failure {
    Failure::argument("the communicator is still in progress: poll ncclCommGetAsyncError until it is not")
}
