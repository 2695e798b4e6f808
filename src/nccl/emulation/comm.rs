//! What stands behind a handle: an engine, NCCL if the ranks have agreed on it, and the states that the C interface adds.

use std::ffi::{CStr, CString};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::arguments::Options;
use super::outcome::{DONE, Failure, Outcome, log};
use super::owned::Resources;
use crate::comm::device::{Device, Lineage, OnNccl};
use crate::cuda::{poll_until, within};
use crate::engine::{Engine, UniqueId};
use crate::executor::{Executor, Queue};
use crate::nccl::abi::ResultCode;
use crate::operation::World;
use crate::os::lock;
use crate::{Backend, Error, ErrorKind};

const ABORTED: &str = "it called ncclCommAbort";

/// Ways in which a communicator stops taking work, as bits.
#[derive(Clone, Copy)]
pub(super) enum End {
    Finalized = 1,
    Revoked = 2,
    Aborted = 4,
}

pub(super) struct Comm {
    pub options: Options,
    pub device: usize,
    pub resources: Mutex<Resources>,
    /// The id that this rank has made for the communicator's next grow.
    pub growth_id: Mutex<Option<UniqueId>>,
    /// Absent until it has joined.
    joined: OnceLock<Joined>,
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

/// The fields are dropped in this order.
struct Joined {
    /// Only on NCCL. On the CPU backend the executor stages device buffers by itself.
    device: Option<Device>,
    executor: Executor,
    /// Why the backend is what it is.
    reason: CString,
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.executor.engine.is_inherited() {
            // The threads that teardown waits for do not exist in a forked child.
            return std::mem::forget(self.device.take());
        }
        let _ignoring = self.device.as_ref().map(|_| crate::cuda::ignore_captures());
        self.device.iter().for_each(|device| device.close(&self.executor));
    }
}

/// What a caller's wait that timed out has found.
struct Lateness {
    error: Error,
    /// The engine's headway then. Once that has grown, the late rank has come.
    headway: u64,
}

impl Comm {
    pub fn new(options: Options, device: usize) -> Arc<Self> {
        Arc::new(Self {
            options,
            device,
            resources: Mutex::default(),
            growth_id: Mutex::default(),
            joined: OnceLock::new(),
            ends: AtomicU8::new(0),
            queue: Queue::new(),
            failure: Mutex::default(),
            stopping: Mutex::default(),
            lateness: Mutex::default(),
        })
    }

    /// Agrees on a backend with the other ranks, which all do this at once.
    pub fn start(&self, engine: Engine, lineage: Lineage<'_>) -> Outcome<()> {
        let executor = Executor::new(engine, self.queue.clone());
        let (device, reason) = match executor.engine.wants_gpu {
            true => Device::choose_backend(&executor, lineage, self.options.config.clone())?,
            false => (None, "no rank had loaded CUDA when it joined".to_owned()),
        };
        let device = device.filter(|device| device.backend() == Backend::Nccl);
        let backend = device.as_ref().map_or(Backend::Cpu, Device::backend);
        let World { rank, ranks } = executor.engine.world();
        log("INFO", format_args!("rank {rank} of {ranks} uses the {backend} backend: {reason}"));
        let joined = Joined { device, executor, reason: CString::new(reason).unwrap_or_default() };
        let _stopping = lock(&self.stopping);
        if self.has(End::Aborted) {
            let engine = &joined.executor.engine;
            return Err(engine.fail(engine.aborted(ABORTED)).into());
        }
        self.joined.get_or_init(|| joined);
        Ok(())
    }

    #[inline]
    fn is_busy(&self) -> bool {
        !self.queue.is_overtakable()
    }

    /// Waits for the calls that are queued on streams. If one fails, that shows in the [state](Self::state).
    pub fn flush(&self) {
        let _ = self.joined.get().map(|joined| joined.executor.catch_up());
        self.nccl().into_iter().for_each(OnNccl::flush);
    }

    pub fn has(&self, end: End) -> bool {
        self.ends.load(Acquire) & end as u8 != 0
    }

    pub fn mark(&self, end: End) {
        self.ends.fetch_or(end as u8, AcqRel);
    }

    fn joined(&self) -> Option<&Engine> {
        self.joined.get().map(|joined| &*joined.executor.engine)
    }

    /// NCCL, if the ranks have agreed on it.
    #[inline]
    pub fn nccl(&self) -> Option<OnNccl<'_>> {
        let joined = self.joined.get()?;
        joined.device.as_ref()?.on_nccl(&joined.executor)
    }

    /// NCCL, for a call that the CPU backend cannot serve.
    pub fn forwarding(&self) -> Outcome<OnNccl<'_>> {
        let reason = self.reason()?;
        self.nccl().ok_or_else(|| Failure::needs_nccl(reason.to_string_lossy()))
    }

    /// Why the backend is what it is.
    pub fn reason(&self) -> Outcome<&CStr> {
        Ok(&self.parts()?.reason)
    }

    /// The device side, for a split.
    pub fn device_side(&self) -> Option<&Device> {
        self.joined.get()?.device.as_ref()
    }

    #[inline]
    fn parts(&self) -> Outcome<&Joined> {
        self.joined.get().ok_or_else(|| self.why_not_joined())
    }

    #[cold]
    fn why_not_joined(&self) -> Failure {
        lock(&self.failure).clone().unwrap_or_else(in_progress)
    }

    fn is_stopped(&self) -> bool {
        self.has(End::Revoked) || self.has(End::Aborted)
    }

    /// The engine, whatever it is doing.
    #[inline]
    pub fn engine(&self) -> Outcome<&Engine> {
        Ok(&self.executor()?.engine)
    }

    #[inline(always)]
    pub fn executor(&self) -> Outcome<&Executor> {
        Ok(&self.parts()?.executor)
    }

    /// The executor, unless it has jobs.
    #[inline(always)]
    pub fn idle_executor(&self) -> Outcome<&Executor> {
        if self.is_busy() { Err(in_progress()) } else { self.executor() }
    }

    /// The executor, if it may be given data to move.
    #[inline(always)]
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
        let nccl = self.nccl();
        // Graphs come first: by the time that a stream has ended, it has pushed all its jobs.
        let has_graphs = || self.joined.get().is_some_and(|joined| joined.executor.has_unfinished_graphs());
        let has_work = || has_graphs() || self.queue.pending() > 0 || nccl.is_some_and(OnNccl::is_working);
        if self.is_busy() || self.has(End::Finalized) && has_work() {
            return Ok(ResultCode::IN_PROGRESS);
        }
        nccl.into_iter().for_each(OnNccl::await_comparison);
        let is_needed =
            |executor: &Executor| executor.has_failed_in_background() || nccl.is_some_and(OnNccl::has_unconfirmed_work);
        match (self.joined.get().map(|joined| &joined.executor), lock(&self.failure).clone()) {
            (_, Some(failure)) => Err(failure),
            (Some(_), None) if self.has(End::Revoked) => DONE,
            (None, None) => Ok(ResultCode::IN_PROGRESS),
            // Programs often end with an abort, so a peer's is no error until a call here needs that peer.
            (Some(executor), None) => match executor.engine.check() {
                Err(error) if error.kind() != ErrorKind::Aborted || is_needed(executor) => Err(error.into()),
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
        let engine = self.joined()?;
        let headway = engine.headway();
        let error = engine.late_rank(timeout)?;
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

    /// Whether this rank is on NCCL and has done its part of every call. Its abort then spoils no peer's result, and
    /// must not have the peers abort kernels that are about to end.
    fn has_finished_on_nccl(&self) -> bool {
        let Some(nccl) = self.nccl().filter(|nccl| !nccl.has_ended()) else { return false };
        nccl.await_comparison();
        self.queue.pending() == 0 && !nccl.is_working()
    }

    /// Ends the calls in flight, here and on the peers, and waits until no job uses the caller's memory or holds
    /// up a stream.
    fn stop(&self, reason: &str) -> Outcome {
        /// A job notices within the engine's period for interrupts, so this is only a backstop.
        const GRACE: Duration = Duration::from_secs(5);
        let stopping = lock(&self.stopping);
        if let Some(engine) = self.joined() {
            match lock(&self.lateness).take() {
                Some(late) if late.headway == engine.headway() && !engine.is_inherited() => {
                    engine.fail(late.error);
                }
                _ if self.has(End::Aborted) && self.has_finished_on_nccl() => engine.leave_at_once(reason),
                _ => engine.abort(reason),
            }
        }
        drop(stopping);
        if let Some(nccl) = self.nccl().filter(|_| self.joined().is_some_and(|engine| !engine.is_inherited())) {
            nccl.live().abort();
        }
        let overdue = || Error::new(ErrorKind::Timeout, format_args!("its background work still runs after {GRACE:?}"));
        poll_until(&within(GRACE, overdue), || Ok(self.queue.pending() == 0))?;
        DONE
    }
}

#[cold]
pub(super) fn in_progress() -> Failure {
    Failure::argument("the communicator is still in progress: poll ncclCommGetAsyncError until it is not")
}
