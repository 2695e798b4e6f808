//! A communicator handle that knows whether it may still be used, and by whom.
//!
//! NCCL frees a handle on abort, and allows no other call on it meanwhile. So every call passes a gate that
//! one thread holds at a time, and abort first shuts the gate to newcomers and then waits its turn.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, mem};

use super::entry::{Entries, Status};
use super::group;
use crate::cuda::{poll_until, within};
use crate::memory::WaitCheck;
use crate::nccl::abi::{RawComm, ResultCode};
use crate::nccl::emulation;
use crate::os::{self, Birthplace, thread_token};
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

/// Separate from the gate, so that a thread that is stuck in abort does not count as a user.
struct Owner(Arc<Gate>);

pub(super) struct Gate {
    pub entries: Arc<Entries>,
    /// The library writes the handle here, for a split or shrink at any later time and from its own thread.
    slot: Box<AtomicPtr<std::ffi::c_void>>,
    life: AtomicU8,
    /// The token of the thread that is inside a call, or whose open group holds a call; otherwise 0.
    holder: AtomicUsize,
    /// For the child of a split or shrink, whose progress shows on its parent.
    parent: Option<Arc<Gate>>,
    left_parent: AtomicBool,
    birthplace: Birthplace,
}

const OPEN: u8 = 0;
const ABORTED: u8 = 1;
const DESTROYED: u8 = 2;

impl CommHandle {
    pub(super) fn new(entries: &Arc<Entries>, raw: RawComm, parent: Option<&Self>) -> Self {
        Self(Arc::new(Owner(Arc::new(Gate {
            entries: entries.clone(),
            slot: Box::new(AtomicPtr::new(raw.0)),
            life: AtomicU8::new(OPEN),
            holder: AtomicUsize::new(0),
            parent: parent.map(|parent| parent.gate().clone()),
            left_parent: AtomicBool::new(parent.is_none()),
            birthplace: Birthplace::here(),
        }))))
    }

    /// Whether an abort has begun. Work that was on a stream then ends with undefined data, so ask after waiting.
    pub fn is_aborted(&self) -> bool {
        self.gate().life.load(Acquire) == ABORTED
    }

    /// The library's own `ncclComm_t`, for calls that [`NcclStub`](super::NcclStub) lacks. It fails if the communicator
    /// is closed, or has no handle yet.
    ///
    /// Calls on it are not guarded: it is freed by an abort or a destroy on any thread, and when the last clone is
    /// dropped. On the CPU backend it is no handle of NVIDIA's, and must not be given to their library.
    pub fn as_raw(&self) -> Result<RawComm> {
        self.gate().check_open()?;
        match self.gate().raw() {
            RawComm::NULL => Err(Error::argument("the communicator is not ready: busy_wait for it first")),
            raw => Ok(raw),
        }
    }

    #[inline]
    pub(super) fn gate(&self) -> &Arc<Gate> {
        &self.0.0
    }
}

impl fmt::Debug for CommHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let life = ["open", "aborted", "destroyed"][usize::from(self.gate().life.load(Relaxed))];
        write!(f, "CommHandle({:p}, {life})", self.gate().raw().0)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Err(error) = self.0.abort() {
            crate::warning::warn(format_args!("a dropped NCCL communicator was not freed: {error}"));
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.parent.is_some() && self.raw() == RawComm::NULL {
            // The library's thread may still write to the slot.
            mem::forget(mem::take(&mut self.slot));
        }
    }
}

impl Gate {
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
        let admission = self.admit()?;
        self.check_open()?;
        let raw = self.raw();
        if raw == RawComm::NULL {
            return Err(Error::argument(format_args!("{name}: the communicator is not ready: busy_wait for it first")));
        }
        let status = self.entries.status(name, call(raw));
        self.stay_for_group(admission);
        self.check_open().and(status)
    }

    /// Holds the gate to the end of the thread's open group, if there is one: only then does the library
    /// use the handles of the calls that it has queued.
    #[inline]
    pub fn stay_for_group(self: &Arc<Self>, admission: Option<Admission<'_>>) {
        if admission.is_some() && group::hold(self) {
            mem::forget(admission);
        }
    }

    /// Waits for the gate. `None` means that this thread holds it already, or that the library needs no gate.
    #[inline]
    pub fn admit(&self) -> Result<Option<Admission<'_>>> {
        self.try_admit().map(Ok).unwrap_or_else(|| {
            let patience = self.entries.patience(self.entries.settings.timeout, "another thread's call to end");
            self.await_admission(&|waited| self.check_open().and_then(|()| patience(waited)))
        })
    }

    #[inline]
    fn try_admit(&self) -> Option<Option<Admission<'_>>> {
        if self.entries.is_thread_safe() {
            return Some(None);
        }
        let token = thread_token();
        // Acquire and Release order one holder's calls into the library before the next holder's.
        match self.holder.compare_exchange(0, token, Acquire, Relaxed) {
            Ok(_) => Some(Some(Admission(self))),
            Err(holder) => (holder == token).then_some(None),
        }
    }

    #[cold]
    fn await_admission(&self, patience: WaitCheck<'_>) -> Result<Option<Admission<'_>>> {
        let mut admission = None;
        poll_until(patience, || {
            admission = self.try_admit();
            Ok(admission.is_some())
        })?;
        Ok(admission.flatten())
    }

    pub fn release(&self) {
        self.holder.store(0, Release);
    }

    /// The state of the communicator's background work. Never waits.
    pub fn poll(&self) -> Result<Status> {
        self.check_open()?;
        if let Some(parent) = self.parent.as_ref().filter(|_| !self.left_parent.load(Relaxed)) {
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
        let Some(_admission) = self.try_admit() else { return Ok(Status::InProgress) };
        self.check_open()?;
        let status = match self.raw() {
            RawComm::NULL => Ok(Status::InProgress),
            raw => self.entries.async_status(raw),
        };
        self.check_open().and(status)
    }

    /// Who holds up the communicator's work, after a wait of `timeout` for it. Only the CPU backend can tell.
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
    fn close(self: &Arc<Self>, end: u8, patience: Duration) -> Result<()> {
        // A forked child shares the parent's sockets, so freeing its copy would break the parent's communicator.
        if self.life.compare_exchange(OPEN, end, AcqRel, Acquire).is_err() || self.birthplace.is_inherited() {
            return Ok(());
        }
        if self.entries.is_thread_safe() {
            return self.free(end);
        }
        let (done, outcome) = mpsc::channel();
        let state = self.clone();
        os::spawn("nccl-stub-close", move || done.send(state.free(end)))?;
        if self.holder.load(Relaxed) == thread_token() {
            // This thread's own open group holds the gate, so the handle is freed when that group ends.
            return Ok(());
        }
        let name = if end == ABORTED { "ncclCommAbort" } else { "ncclCommDestroy" };
        let overdue = || {
            let message = format_args!("{name} did not finish within {patience:?}, and goes on in the background");
            Error::new(ErrorKind::Timeout, message)
        };
        poll_until(&within(patience, overdue), || outcome.try_recv().map_or(Ok(false), |freed| freed.map(|()| true)))
    }

    fn free(&self, end: u8) -> Result<()> {
        let _admission = self.await_admission(&|_| Ok(()))?;
        let (raw, entries) = (self.raw(), &self.entries);
        if raw == RawComm::NULL {
            return Ok(());
        }
        // NCCL's destroy frees nothing while a communicator is busy or broken.
        let is_quiet = end == DESTROYED && matches!(entries.async_status(raw), Ok(Status::Success));
        let (name, free) = match is_quiet {
            true => ("ncclCommDestroy", entries.table.comm_destroy),
            false => ("ncclCommAbort", entries.table.comm_abort),
        };
        // SAFETY: the handle is live, only one thread gets here, and no call is inside it or will enter it.
        entries.status(name, unsafe { free(raw) }).map(drop)
    }
}

/// The right to be inside the library with one handle.
pub(super) struct Admission<'a>(&'a Gate);

impl Drop for Admission<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.release();
    }
}

impl group::Hold for Gate {
    fn release(&self) {
        Self::release(self);
    }

    fn check_open(&self) -> Result<()> {
        Self::check_open(self)
    }
}
