//! The communicator behind a C handle: an engine, NCCL if the ranks have agreed on it, and the states that the C
//! interface adds, which are in progress, finalized, revoked and aborted.

use std::ffi::{CStr, CString};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::arguments::CommOptions;
use super::outcome::{DONE, Failure, Outcome, log};
use super::owned::CommResources;
use crate::comm::device::{CommOrigin, Device, OnNccl};
use crate::cuda::{poll_until, within};
use crate::engine::{Engine, UniqueId};
use crate::executor::{Executor, Queue};
use crate::nccl::abi::ResultCode;
use crate::operation::World;
use crate::os::lock;
use crate::{Backend, Error, ErrorKind};

/// The reason that the peers are given for this rank's abort.
const ABORTED: &str = "it called ncclCommAbort";

/// Ways in which a communicator stops taking work, as bits.
#[derive(Clone, Copy)]
pub(super) enum CommEnd {
    Finalized = 1,
    Revoked = 2,
    Aborted = 4,
}

/// One rank's communicator. It exists before it has joined, so that its init can be polled and aborted.
pub(super) struct Comm {
    pub options: CommOptions,
    pub device: usize,
    pub resources: Mutex<CommResources>,
    /// The id that this rank has made for the communicator's next grow.
    pub growth_id: Mutex<Option<UniqueId>>,
    /// Empty until the communicator has joined.
    joined: OnceLock<Joined>,
    /// The bits of each [`CommEnd`] that has happened.
    ends: AtomicU8,
    /// The executor's queue, which also runs a non-blocking init, before there is an executor. While the queue has
    /// strict jobs, the communicator is in progress.
    pub queue: Queue,
    /// The first failure of a call that has left the communicator unusable.
    failure: Mutex<Option<Failure>>,
    /// Held by [`start`](Self::start) and [`stop`](Self::stop), so that an abort cannot miss an engine that is joining.
    stopping: Mutex<()>,
    lateness: Mutex<Option<Lateness>>,
}

/// The parts that a communicator has once it has joined. The fields are dropped in this order.
struct Joined {
    /// Present only on NCCL. On the CPU backend the executor stages device buffers by itself.
    device: Option<Device>,
    executor: Executor,
    /// Why the backend is what it is.
    reason: CString,
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.executor.engine.is_inherited() {
            // The threads that teardown waits for do not exist in a forked child.
            std::mem::forget(self.device.take());
            return;
        }
        if let Some(device) = &self.device {
            let _ignoring = crate::cuda::ignore_captures();
            device.close(&self.executor);
        }
    }
}

/// The error that names a late rank, kept from a caller's wait that timed out.
struct Lateness {
    error: Error,
    /// The engine's count of progress at the timeout. Once the count has grown, the late rank has arrived.
    progress: u64,
}

impl Comm {
    pub fn new(options: CommOptions, device: usize) -> Arc<Self> {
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

    /// Completes the init with an engine that has joined. All ranks call this at once, to agree on a backend.
    pub fn start(&self, engine: Engine, lineage: CommOrigin<'_>) -> Outcome<()> {
        let executor = Executor::new(engine, self.queue.clone());
        let (device, reason) = if executor.engine.wants_gpu() {
            Device::choose_backend(&executor, lineage, self.options.config.clone())?
        } else {
            (None, "no rank had loaded CUDA when it joined".to_owned())
        };
        let device = device.filter(|device| device.backend() == Backend::Nccl);
        let backend = device.as_ref().map_or(Backend::Cpu, Device::backend);
        let World { rank, ranks } = executor.engine.world();
        log("INFO", format_args!("rank {rank} of {ranks} uses the {backend} backend: {reason}"));
        let joined = Joined { device, executor, reason: CString::new(reason).unwrap_or_default() };
        let _stopping = lock(&self.stopping);
        if self.has(CommEnd::Aborted) {
            let engine = &joined.executor.engine;
            return Err(engine.fail(engine.aborted(ABORTED)).into());
        }
        self.joined.get_or_init(|| joined);
        Ok(())
    }

    /// Whether a non-blocking call is still running on the queue.
    #[inline]
    fn is_busy(&self) -> bool {
        !self.queue.is_overtakable()
    }

    /// Waits for the calls that are queued on streams. If one fails, that shows in the [state](Self::state).
    pub fn flush(&self) {
        if let Some(joined) = self.joined.get() {
            let _ = joined.executor.catch_up();
        }
        if let Some(nccl) = self.nccl() {
            nccl.flush();
        }
    }

    pub fn has(&self, end: CommEnd) -> bool {
        self.ends.load(Acquire) & end as u8 != 0
    }

    pub fn mark(&self, end: CommEnd) {
        self.ends.fetch_or(end as u8, AcqRel);
    }

    fn joined_engine(&self) -> Option<&Engine> {
        self.joined.get().map(|joined| &*joined.executor.engine)
    }

    /// NCCL, if the ranks have agreed on it.
    #[inline]
    pub fn nccl(&self) -> Option<OnNccl<'_>> {
        let joined = self.joined.get()?;
        joined.device.as_ref()?.on_nccl(&joined.executor)
    }

    /// NCCL, for a call that the CPU backend cannot serve. On the CPU backend, the error says why that is in use.
    pub fn forwarding(&self) -> Outcome<OnNccl<'_>> {
        let reason = self.reason()?;
        self.nccl().ok_or_else(|| Failure::needs_nccl(reason.to_string_lossy()))
    }

    /// Why the backend is what it is.
    pub fn reason(&self) -> Outcome<&CStr> {
        Ok(&self.parts()?.reason)
    }

    /// The state of the NCCL backend, from which a split makes the child's.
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
        self.has(CommEnd::Revoked) || self.has(CommEnd::Aborted)
    }

    /// The engine, even if the communicator is in progress or has ended. This fails only if it has not joined.
    #[inline]
    pub fn engine(&self) -> Outcome<&Engine> {
        Ok(&self.executor()?.engine)
    }

    #[inline(always)]
    pub fn executor(&self) -> Outcome<&Executor> {
        Ok(&self.parts()?.executor)
    }

    /// The executor, unless the communicator is in progress.
    #[inline(always)]
    pub fn idle_executor(&self) -> Outcome<&Executor> {
        if self.is_busy() { Err(in_progress()) } else { self.executor() }
    }

    /// The executor, if it may be given data to move.
    #[inline(always)]
    pub fn working_executor(&self) -> Outcome<&Executor> {
        match self.ends.load(Acquire) {
            0 => self.idle_executor(),
            _ if self.has(CommEnd::Aborted) => Err(Failure::usage("the communicator was aborted")),
            _ if self.has(CommEnd::Revoked) => Err(Failure::usage("the communicator was revoked")),
            _ => Err(Failure::argument("the communicator was finalized")),
        }
    }

    /// The state that `ncclCommGetAsyncError` reports: success, in progress, or the failure.
    pub fn state(&self) -> Outcome {
        let nccl = self.nccl();
        if self.is_busy() || (self.has(CommEnd::Finalized) && self.has_unfinished_work(nccl)) {
            return Ok(ResultCode::IN_PROGRESS);
        }
        if let Some(nccl) = nccl {
            nccl.await_comparison();
        }
        let joined = self.joined.get();
        let failure = lock(&self.failure);
        if let Some(failure) = &*failure {
            return Err(failure.clone());
        }
        let Some(Joined { executor, .. }) = joined else { return Ok(ResultCode::IN_PROGRESS) };
        if self.has(CommEnd::Revoked) {
            return DONE;
        }
        let Err(error) = executor.engine.check() else { return DONE };
        // Programs often end with an abort, so a peer's abort is no error until a call here needs that peer.
        let affects_this_rank = error.kind() != ErrorKind::Aborted
            || executor.has_failed_in_background()
            || nccl.is_some_and(OnNccl::has_unconfirmed_work);
        if affects_this_rank { Err(error.into()) } else { DONE }
    }

    /// Whether a graph, a queued job or one of NCCL's kernels has yet to end.
    fn has_unfinished_work(&self, nccl: Option<OnNccl<'_>>) -> bool {
        // Graphs are asked before the queue: by the time that a stream has ended, it has pushed all its jobs.
        let has_graphs = self.joined.get().is_some_and(|joined| joined.executor.has_unfinished_graphs());
        has_graphs || self.queue.pending() > 0 || nccl.is_some_and(OnNccl::is_working)
    }

    /// Keeps a call's failure as the communicator's state, unless the call was only refused. Returns the failure to
    /// give to the caller.
    #[cold]
    pub fn note(&self, mut failure: Failure) -> Failure {
        // After this rank's own revoke or abort, the fault is not a peer's.
        if self.is_stopped() && failure.code == ResultCode::REMOTE_ERROR {
            failure.code = ResultCode::INVALID_USAGE;
        }
        let is_fatal = match self.joined_engine() {
            Some(engine) => engine.check().is_err() && !self.has(CommEnd::Revoked),
            None => true,
        };
        if is_fatal {
            self.fail(&failure);
        }
        failure
    }

    /// Makes `failure` the communicator's state, unless it has failed already.
    pub fn fail(&self, failure: &Failure) {
        lock(&self.failure).get_or_insert_with(|| failure.clone());
    }

    /// An error that names the rank that holds up the present call, after a wait of `timeout` for that call.
    /// A revoke or an abort that follows is blamed on that rank.
    pub fn late_rank(&self, timeout: Duration) -> Option<Error> {
        let engine = self.joined_engine()?;
        let progress = engine.progress_count();
        let error = engine.late_rank(timeout)?;
        *lock(&self.lateness) = Some(Lateness { error: error.clone(), progress });
        Some(error)
    }

    /// Stops the work, and leaves a communicator that can only be split, shrunk or freed.
    pub fn revoke(&self, reason: &str) -> Outcome {
        self.engine()?;
        self.mark(CommEnd::Revoked);
        let code = self.stop(reason)?;
        // An earlier failure would hide how the split or shrink that follows ends.
        *lock(&self.failure) = None;
        Ok(code)
    }

    pub fn abort(&self) -> Outcome {
        self.mark(CommEnd::Aborted);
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
        if let Some(engine) = self.joined_engine() {
            match lock(&self.lateness).take() {
                Some(late) if late.progress == engine.progress_count() && !engine.is_inherited() => {
                    engine.fail(late.error);
                }
                _ if self.has(CommEnd::Aborted) && self.has_finished_on_nccl() => engine.leave_at_once(reason),
                _ => engine.abort(reason),
            }
        }
        drop(stopping);
        if let Some(nccl) = self.nccl()
            && self.joined_engine().is_some_and(|engine| !engine.is_inherited())
        {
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
