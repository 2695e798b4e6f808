//! The table of communicator handles.
//!
//! A handle is a number and not an address, so that a stale or made-up one is refused and never followed. The number is
//! `serial * CAPACITY + index`. The index finds the handle's entry in the table, and the serial tells the handle from
//! those that had the entry before.
//!
//! A call keeps its communicator alive in one of two ways. [`find`] clones an `Arc` under the entry's lock. [`borrow`]
//! is for the calls that move data: it *pins* the entry with one atomic exchange, and nobody empties a pinned entry.

use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::comm::Comm;
use super::outcome::{Failure, Outcome};
use crate::nccl::abi::RawComm;
use crate::os::lock;
use crate::{Error, ErrorKind};

/// The most communicators that one process can have at a time.
const CAPACITY: usize = 1 << 14;

/// One communicator's place in the table. Each has a cache line of its own, so that ranks on different threads do not
/// contend. The table starts as zeros, so only the part that is used takes memory.
#[repr(align(64))]
struct HandleEntry {
    /// The live handle, or 0.
    handle: AtomicUsize,
    owner: Mutex<Option<Arc<Comm>>>,
    /// The communicator in `owner`, for use without that lock. Only a thread that has set `is_pinned` empties `owner`.
    comm: AtomicPtr<Comm>,
    is_pinned: AtomicBool,
}

static ENTRIES: [HandleEntry; CAPACITY] = [const {
    HandleEntry {
        handle: AtomicUsize::new(0),
        owner: Mutex::new(None),
        comm: AtomicPtr::new(ptr::null_mut()),
        is_pinned: AtomicBool::new(false),
    }
}; CAPACITY];

/// The serial of the latest handle. Serials start at 1, so that no handle is null.
static ISSUED: Mutex<usize> = Mutex::new(0);

impl HandleEntry {
    #[inline]
    fn of(raw: RawComm) -> &'static Self {
        &ENTRIES[raw.0.addr() % CAPACITY]
    }

    /// Whether `raw` is this entry's live handle.
    #[inline]
    fn has(&self, raw: RawComm) -> bool {
        // Acquire: pairs with `issue`, which sets `comm` first.
        raw != RawComm::NULL && self.handle.load(Acquire) == raw.0.addr()
    }

    /// Lets go of a communicator whose handle is stale, unless a call has pinned it.
    #[cold]
    fn vacate(&self) {
        let mut owner = lock(&self.owner);
        if self.handle.load(Relaxed) == 0 && !self.is_pinned.swap(true, Acquire) {
            let comm = owner.take();
            // Release: whoever pins the entry next sees that the handle is stale.
            self.is_pinned.store(false, Release);
            // The lock is released first, since freeing a communicator can take long.
            drop(owner);
            drop(comm);
        }
    }
}

/// Puts `comm` in the first free entry, and returns its new handle.
pub(super) fn issue(comm: Arc<Comm>) -> Outcome<RawComm> {
    let mut serial = lock(&ISSUED);
    // The serial wraps around before the handle would overflow.
    *serial = *serial % (usize::MAX / CAPACITY) + 1;
    for (index, entry) in ENTRIES.iter().enumerate() {
        if entry.handle.load(Relaxed) != 0 {
            continue;
        }
        entry.vacate();
        let mut owner = lock(&entry.owner);
        if owner.is_some() {
            // A call still has the entry's last communicator pinned.
            continue;
        }
        let handle = *serial * CAPACITY + index;
        debug_assert!(handle != 0 && handle % CAPACITY == index);
        entry.comm.store(Arc::as_ptr(&comm).cast_mut(), Relaxed);
        *owner = Some(comm);
        entry.handle.store(handle, Release);
        return Ok(RawComm(ptr::without_provenance_mut(handle)));
    }
    let message = format_args!("this process has {CAPACITY} communicators, the most it can");
    Err(Error::new(ErrorKind::System, message).into())
}

/// The communicator behind a live handle.
pub(super) fn find(raw: RawComm) -> Outcome<Arc<Comm>> {
    let entry = HandleEntry::of(raw);
    match &*lock(&entry.owner) {
        Some(comm) if entry.has(raw) => Ok(comm.clone()),
        _ => Err(unknown(raw)),
    }
}

/// A communicator that is kept alive for the length of one call.
pub(super) enum BorrowedComm {
    Pinned(Pin),
    /// Another call had pinned the entry, so this call holds a counted reference.
    Shared(Arc<Comm>),
}

/// Keeps an entry from being emptied.
pub(super) struct Pin(&'static HandleEntry);

/// Like [`find`], but with one atomic exchange where `find` takes four, which is much of a short collective's time.
#[inline(always)]
pub(super) fn borrow(raw: RawComm) -> Outcome<BorrowedComm> {
    let entry = HandleEntry::of(raw);
    let was_pinned = entry.is_pinned.swap(true, Acquire);
    if !was_pinned {
        let pin = Pin(entry);
        if entry.has(raw) {
            return Ok(BorrowedComm::Pinned(pin));
        }
    }
    find(raw).map(BorrowedComm::Shared)
}

impl Deref for BorrowedComm {
    type Target = Comm;

    #[inline]
    fn deref(&self) -> &Comm {
        match self {
            // SAFETY: the handle was live after the entry was pinned, so the entry still owns this communicator.
            Self::Pinned(Pin(entry)) => unsafe { &*entry.comm.load(Relaxed) },
            Self::Shared(comm) => comm,
        }
    }
}

impl Drop for Pin {
    #[inline]
    fn drop(&mut self) {
        // Release: the call's use of the communicator comes before it is freed.
        self.0.is_pinned.store(false, Release);
        // With no fence here, this drop and a simultaneous `take` may each leave the entry to the other.
        // The next `issue` then frees the communicator.
        if self.0.handle.load(Relaxed) == 0 {
            self.0.vacate();
        }
    }
}

/// Makes the handle stale, and returns its communicator. Of several threads that try, exactly one succeeds.
pub(super) fn take(raw: RawComm) -> Outcome<Arc<Comm>> {
    let entry = HandleEntry::of(raw);
    let comm = find(raw)?;
    entry.handle.compare_exchange(raw.0.addr(), 0, Relaxed, Relaxed).map_err(|_| unknown(raw))?;
    entry.vacate();
    Ok(comm)
}

#[cold]
fn unknown(raw: RawComm) -> Failure {
    match raw {
        RawComm::NULL => Failure::argument("the communicator is null"),
        RawComm(handle) => Failure::argument(format_args!(
            "{handle:p} is not a live communicator: it was aborted or destroyed, or this library did not make it"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nccl::emulation::arguments::CommOptions;

    fn on_device(device: usize) -> Arc<Comm> {
        Comm::new(CommOptions { is_blocking: true, config: Default::default() }, device)
    }

    #[test]
    fn a_communicator_taken_during_calls_lasts_until_the_last_of_them_ends() {
        for pin_ends_first in [false, true] {
            let comm = on_device(7);
            let watch = Arc::downgrade(&comm);
            let raw = issue(comm).unwrap();
            let mut borrows = vec![borrow(raw).unwrap(), borrow(raw).unwrap()];
            assert!(matches!(borrows[..], [BorrowedComm::Pinned(_), BorrowedComm::Shared(_)]));
            drop(take(raw).unwrap());
            assert!(borrow(raw).is_err() && find(raw).is_err() && take(raw).is_err());

            let next = issue(on_device(8)).unwrap();
            drop(borrows.remove(usize::from(!pin_ends_first)));
            assert_eq!((watch.strong_count(), borrows[0].device), (1, 7));
            borrows.clear();
            assert_eq!(watch.strong_count(), 0);
            assert!(borrow(raw).is_err() && borrow(RawComm::NULL).is_err());
            assert_eq!(take(next).unwrap().device, 8);
        }
    }
}
