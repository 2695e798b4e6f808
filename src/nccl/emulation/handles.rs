//! Handles that are numbers and not addresses, so that a stale or made-up one is refused and never followed.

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

/// A cache line for each communicator, so that ranks on different threads do not meet here.
/// The array starts as zeros, so only the part that is used takes memory.
#[repr(align(64))]
struct Entry {
    /// The live handle, or 0.
    handle: AtomicUsize,
    owner: Mutex<Option<Arc<Comm>>>,
    /// What `owner` holds, for use without its lock. It is emptied only by whoever has set `is_pinned`.
    comm: AtomicPtr<Comm>,
    is_pinned: AtomicBool,
}

static ENTRIES: [Entry; CAPACITY] = [const {
    Entry {
        handle: AtomicUsize::new(0),
        owner: Mutex::new(None),
        comm: AtomicPtr::new(ptr::null_mut()),
        is_pinned: AtomicBool::new(false),
    }
}; CAPACITY];

/// How many handles have been issued. A handle is this count, then its entry's index.
static ISSUED: Mutex<usize> = Mutex::new(0);

impl Entry {
    #[inline]
    fn of(raw: RawComm) -> &'static Self {
        &ENTRIES[raw.0.addr() % CAPACITY]
    }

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
            drop((owner, comm));
        }
    }
}

pub(super) fn issue(comm: Arc<Comm>) -> Outcome<RawComm> {
    let mut issued = lock(&ISSUED);
    *issued = *issued % (usize::MAX / CAPACITY) + 1;
    for (index, entry) in ENTRIES.iter().enumerate().filter(|(_, entry)| entry.handle.load(Relaxed) == 0) {
        entry.vacate();
        if let free @ None = &mut *lock(&entry.owner) {
            let handle = *issued * CAPACITY + index;
            entry.comm.store(Arc::as_ptr(free.insert(comm)).cast_mut(), Relaxed);
            entry.handle.store(handle, Release);
            return Ok(RawComm(ptr::without_provenance_mut(handle)));
        }
    }
    Err(Error::new(ErrorKind::System, format_args!("this process has {CAPACITY} communicators, the most it can"))
        .into())
}

pub(super) fn find(raw: RawComm) -> Outcome<Arc<Comm>> {
    let entry = Entry::of(raw);
    lock(&entry.owner).as_ref().filter(|_| entry.has(raw)).cloned().ok_or_else(|| unknown(raw))
}

/// A communicator, for the length of one call.
pub(super) enum Loan {
    Pinned(Pin),
    /// Another thread had pinned it.
    Shared(Arc<Comm>),
}

/// Keeps an entry from being emptied.
pub(super) struct Pin(&'static Entry);

/// Like [`find`], with one atomic exchange where that takes four. They are a large part of a short collective's time.
#[inline(always)]
pub(super) fn borrow(raw: RawComm) -> Outcome<Loan> {
    let entry = Entry::of(raw);
    let pin = (!entry.is_pinned.swap(true, Acquire)).then(|| Pin(entry));
    match pin.filter(|_| entry.has(raw)) {
        Some(pin) => Ok(Loan::Pinned(pin)),
        None => find(raw).map(Loan::Shared),
    }
}

impl Deref for Loan {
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
        // With no fence here, this and a `take` at the same instant may miss each other. Then `issue` frees it.
        if self.0.handle.load(Relaxed) == 0 {
            self.0.vacate();
        }
    }
}

/// Makes the handle stale. Of several threads that try, one succeeds.
pub(super) fn take(raw: RawComm) -> Outcome<Arc<Comm>> {
    let (entry, comm) = (Entry::of(raw), find(raw)?);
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
    use crate::nccl::emulation::arguments::Options;

    fn on_device(device: usize) -> Arc<Comm> {
        Comm::new(Options { is_blocking: true, config: Default::default() }, device)
    }

    #[test]
    fn a_communicator_taken_during_calls_lasts_until_the_last_of_them_ends() {
        for pin_ends_first in [false, true] {
            let comm = on_device(7);
            let (watch, raw) = (Arc::downgrade(&comm), issue(comm).unwrap());
            let mut loans = vec![borrow(raw).unwrap(), borrow(raw).unwrap()];
            assert!(matches!(loans[..], [Loan::Pinned(_), Loan::Shared(_)]));
            drop(take(raw).unwrap());
            assert!(borrow(raw).is_err() && find(raw).is_err() && take(raw).is_err());

            let next = issue(on_device(8)).unwrap();
            drop(loans.remove(usize::from(!pin_ends_first)));
            assert_eq!((watch.strong_count(), loans[0].device), (1, 7));
            loans.clear();
            assert_eq!(watch.strong_count(), 0);
            assert!(borrow(raw).is_err() && borrow(RawComm::NULL).is_err());
            assert_eq!(take(next).unwrap().device, 8);
        }
    }
}
