//! A communicator handle that knows whether it may still be used, and by whom.
//!
//! NCCL frees a handle on abort, and allows no other call on it meanwhile. So every call takes the handle's
//! [`HandleLock`]. An abort first marks the handle as closed, which turns new calls away, and then waits for the lock.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, mem};

use super::entry::{Entries, Status};
use super::group;
use super::lock::{HandleGuard, HandleLock};
use crate::cuda::{poll_until, within};
use crate::memory::WaitCheck;
use crate::nccl::abi::{RawComm, ResultCode};
use crate::nccl::emulation;
use crate::os::{self, ForkGeneration};
use crate::{Backend, Error, ErrorKind, Result};

/// How long an abort is waited for before its thread is left behind. A healthy one takes about half a second.
pub(crate) const ABORT_GRACE: Duration = Duration::from_secs(5);

/// One rank's communicator in an [`NcclStub`](super::NcclStub).
///
/// Clones refer to the same communicator, and stay safe to use after it is aborted or destroyed: calls then
/// fail without reaching the library. Dropping the last clone aborts a communicator that is still open.
#[derive(Clone)]
#[must_use = "dropping the last clone aborts the communicator"]
pub struct CommHandle(Arc<Owner>);

/// Aborts the communicator when the last [`CommHandle`] is dropped. It is apart from the state, so that a thread that is
/// stuck in an abort can keep the state without counting as a user.
struct Owner(Arc<HandleState>);

/// What the clones of a [`CommHandle`] share.
pub(super) struct HandleState {
    entries: Arc<Entries>,
    /// The library writes the handle here, for a split or shrink at any later time and from its own thread.
    slot: Box<AtomicPtr<std::ffi::c_void>>,
    /// [`OPEN`], until it becomes [`ABORTED`] or [`DESTROYED`] for good.
    life: AtomicU8,
    lock: HandleLock,
    /// For the child of a split or shrink, whose progress shows on its parent.
    parent: Option<Arc<HandleState>>,
    /// Set once the split or shrink has ended, after which the parent's state says nothing of this communicator.
    left_parent: AtomicBool,
    fork_generation: ForkGeneration,
}

const OPEN: u8 = 0;
const ABORTED: u8 = 1;
const DESTROYED: u8 = 2;

impl CommHandle {
    pub(super) fn new(entries: &Arc<Entries>, raw: RawComm, parent: Option<&Self>) -> Self {
        Self(Arc::new(Owner(Arc::new(HandleState {
            entries: entries.clone(),
            slot: Box::new(AtomicPtr::new(raw.0)),
            life: AtomicU8::new(OPEN),
            lock: HandleLock::new(),
            parent: parent.map(|parent| parent.state().clone()),
            left_parent: AtomicBool::new(parent.is_none()),
            fork_generation: ForkGeneration::here(),
        }))))
    }

    /// Whether an abort has begun. Work that was on a stream then ends with undefined data, so ask after waiting.
    pub fn is_aborted(&self) -> bool {
        self.state().life.load(Acquire) == ABORTED
    }

    /// The library's own `ncclComm_t`, for calls that [`NcclStub`](super::NcclStub) lacks. It fails if the communicator
    /// is closed, or has no handle yet.
    ///
    /// Calls on it are not guarded: it is freed by an abort or a destroy on any thread, and when the last clone is
    /// dropped. On the CPU backend it is no handle of NVIDIA's, and must not be given to their library.
    pub fn as_raw(&self) -> Result<RawComm> {
        self.state().check_open()?;
        match self.state().raw() {
            RawComm::NULL => Err(Error::argument("the communicator is not ready: busy_wait for it first")),
            raw => Ok(raw),
        }
    }

    #[inline]
    pub(super) fn state(&self) -> &Arc<HandleState> {
        &self.0.0
    }
}

impl fmt::Debug for CommHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let life = match self.state().life.load(Relaxed) {
            OPEN => "open",
            ABORTED => "aborted",
            _ => "destroyed",
        };
        write!(f, "CommHandle({:p}, {life})", self.state().raw().0)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Err(error) = self.0.abort() {
            crate::warning::warn(format_args!("a dropped NCCL communicator was not freed: {error}"));
        }
    }
}

impl Drop for HandleState {
    fn drop(&mut self) {
        if self.parent.is_some() && self.raw() == RawComm::NULL {
            // The library's thread may still write to the slot.
            mem::forget(mem::take(&mut self.slot));
        }
    }
}

impl HandleState {
    /// Identifies the library that made the handle, as [`Entries::library`] does.
    #[inline]
    pub fn library(&self) -> usize {
        self.entries.library()
    }

    /// Where the library is to write the handle.
    pub fn slot(&self) -> *mut RawComm {
        self.slot.as_ptr().cast()
    }

    #[inline]
    fn raw(&self) -> RawComm {
        RawComm(self.slot.load(Acquire))
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        match self.life.load(Acquire) {
            OPEN => Ok(()),
            ABORTED => Err(Error::new(ErrorKind::Aborted, "the communicator was aborted")),
            _ => Err(Error::argument("the communicator was destroyed")),
        }
    }

    /// Makes one call on the handle, unless it is closed.
    #[inline]
    pub fn call(self: &Arc<Self>, name: &'static str, call: impl FnOnce(RawComm) -> ResultCode) -> Result<Status> {
        let guard = self.lock()?;
        self.check_open()?;
        let raw = self.raw();
        if raw == RawComm::NULL {
            return Err(Error::argument(format_args!("{name}: the communicator is not ready: busy_wait for it first")));
        }
        let status = self.entries.status(name, call(raw));
        self.pass_lock_to_group(guard);
        // An abort during the call is the better explanation of whatever the call returned.
        self.check_open()?;
        status
    }

    /// Keeps the lock to the end of the thread's open group, since only then does the library use the handles of the
    /// calls that it has queued. With no group open, this releases the lock.
    #[inline]
    pub fn pass_lock_to_group(self: &Arc<Self>, guard: HandleGuard<'_>) {
        if guard.owns_lock() && group::take_over_lock(self) {
            mem::forget(guard);
        }
    }

    /// Takes the lock. A wait for it ends at the timeout, or as soon as the handle is closed.
    #[inline]
    pub fn lock(&self) -> Result<HandleGuard<'_>> {
        if let Some(guard) = self.try_lock() {
            return Ok(guard);
        }
        let check_wait = self.entries.wait_check(self.entries.settings.timeout, "another thread's call to end");
        self.await_lock(&|waited| {
            self.check_open()?;
            check_wait(waited)
        })
    }

    #[inline]
    fn try_lock(&self) -> Option<HandleGuard<'_>> {
        if self.entries.is_thread_safe() { Some(HandleGuard::without_lock()) } else { self.lock.try_lock() }
    }

    #[cold]
    fn await_lock(&self, check_wait: WaitCheck<'_>) -> Result<HandleGuard<'_>> {
        let mut guard = None;
        poll_until(check_wait, || {
            guard = self.try_lock();
            Ok(guard.is_some())
        })?;
        Ok(guard.expect("the wait succeeds only once the lock is taken"))
    }

    /// The state of the communicator's background work. Never waits.
    pub fn poll(&self) -> Result<Status> {
        self.check_open()?;
        if let Some(parent) = &self.parent
            && !self.left_parent.load(Relaxed)
        {
            let parent_status = parent.poll();
            if self.raw() == RawComm::NULL {
                return parent_status.map(|_| Status::InProgress);
            }
            // The library writes the slot after a failure too. A parent that was merely closed says nothing.
            if parent.check_open().is_ok() && parent_status? == Status::InProgress {
                return Ok(Status::InProgress);
            }
            self.left_parent.store(true, Relaxed);
        }
        let Some(_guard) = self.try_lock() else { return Ok(Status::InProgress) };
        self.check_open()?;
        let status = match self.raw() {
            RawComm::NULL => Ok(Status::InProgress),
            raw => self.entries.async_status(raw),
        };
        self.check_open()?;
        status
    }

    /// An error that names the rank that holds up the communicator's work, after a wait of `timeout` for that work.
    /// Only the CPU backend can tell.
    pub fn late_rank(&self, timeout: Duration) -> Option<Error> {
        if self.entries.report.backend != Backend::Cpu {
            return None;
        }
        match &self.parent {
            Some(parent) if !self.left_parent.load(Relaxed) => parent.late_rank(timeout),
            _ => emulation::late_rank(self.raw(), timeout),
        }
    }

    pub fn abort(self: &Arc<Self>) -> Result<()> {
        self.close(ABORTED, ABORT_GRACE)
    }

    pub fn destroy(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        self.close(DESTROYED, timeout)
    }

    /// Frees the handle, once, on a thread that can be left behind, because NCCL may never return from that.
    fn close(self: &Arc<Self>, end: u8, timeout: Duration) -> Result<()> {
        debug_assert!(end == ABORTED || end == DESTROYED);
        let was_open = self.life.compare_exchange(OPEN, end, AcqRel, Acquire).is_ok();
        // A forked child shares the parent's sockets, so freeing its copy would break the parent's communicator.
        if !was_open || self.fork_generation.is_inherited() {
            return Ok(());
        }
        if self.entries.is_thread_safe() {
            return self.free(end);
        }
        let (done, outcome) = mpsc::channel();
        let state = self.clone();
        os::spawn("nccl-stub-close", move || done.send(state.free(end)))?;
        if self.lock.is_held_by_this_thread() {
            // This thread's own open group holds the lock, so the handle is freed when that group ends.
            return Ok(());
        }
        let name = if end == ABORTED { "ncclCommAbort" } else { "ncclCommDestroy" };
        let overdue = || {
            let message = format_args!("{name} did not finish within {timeout:?}, and goes on in the background");
            Error::new(ErrorKind::Timeout, message)
        };
        poll_until(&within(timeout, overdue), || match outcome.try_recv() {
            Ok(freed) => freed.map(|()| true),
            Err(_) => Ok(false),
        })
    }

    /// Waits for the lock, for however long that takes, and has the library free the closed handle.
    fn free(&self, end: u8) -> Result<()> {
        debug_assert_eq!(self.life.load(Relaxed), end);
        let _guard = self.await_lock(&|_| Ok(()))?;
        let raw = self.raw();
        let entries = &self.entries;
        if raw == RawComm::NULL {
            return Ok(());
        }
        // NCCL's destroy frees nothing while a communicator is busy or broken.
        let is_quiet = end == DESTROYED && matches!(entries.async_status(raw), Ok(Status::Success));
        let name = if is_quiet { "ncclCommDestroy" } else { "ncclCommAbort" };
        let free = if is_quiet { entries.table.comm_destroy } else { entries.table.comm_abort };
        // SAFETY: the handle is live, only one thread gets here, and no call is inside it or will enter it.
        entries.status(name, unsafe { free(raw) }).map(drop)
    }
}

impl group::GroupMember for HandleState {
    fn unlock(&self) {
        self.lock.unlock();
    }

    fn check_open(&self) -> Result<()> {
        Self::check_open(self)
    }
}
