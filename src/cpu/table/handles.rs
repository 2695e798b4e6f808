//! Handles that are numbers and not addresses, so that a stale or made-up one is refused and never followed.

use std::ptr;
use std::sync::{Arc, Mutex};

use super::comm::Comm;
use super::outcome::{Failure, Outcome};
use crate::abi::RawComm;
use crate::sync::lock;
use crate::{Error, ErrorKind};

/// The most communicators that one process can have at a time.
const CAPACITY: usize = 1 << 14;

/// A lock and a cache line for each communicator, so that ranks on different threads do not meet here.
/// The array starts as zeros, so only the part that is used takes memory.
#[repr(align(64))]
struct Slot(Mutex<Option<(usize, Arc<Comm>)>>);

static SLOTS: [Slot; CAPACITY] = [const { Slot(Mutex::new(None)) }; CAPACITY];

/// How many handles have been issued. A handle is this count, then its slot's index.
static ISSUED: Mutex<usize> = Mutex::new(0);

pub(super) fn issue(comm: Arc<Comm>) -> Outcome<RawComm> {
    let mut issued = lock(&ISSUED);
    *issued = *issued % (usize::MAX / CAPACITY) + 1;
    for (index, slot) in SLOTS.iter().enumerate() {
        if let free @ None = &mut *lock(&slot.0) {
            let handle = *issued * CAPACITY + index;
            *free = Some((handle, comm));
            return Ok(RawComm(ptr::without_provenance_mut(handle)));
        }
    }
    Err(Error::new(ErrorKind::System, format_args!("this process has {CAPACITY} communicators, the most it can"))
        .into())
}

#[inline]
pub(super) fn find(raw: RawComm) -> Outcome<Arc<Comm>> {
    let handle = raw.0.addr();
    match &*lock(&SLOTS[handle % CAPACITY].0) {
        Some((live, comm)) if *live == handle => Ok(comm.clone()),
        _ => Err(unknown(raw)),
    }
}

/// Makes the handle stale. Of several threads that try, one succeeds.
pub(super) fn take(raw: RawComm) -> Outcome<Arc<Comm>> {
    let handle = raw.0.addr();
    let taken = lock(&SLOTS[handle % CAPACITY].0).take_if(|(live, _)| *live == handle);
    taken.map(|(_, comm)| comm).ok_or_else(|| unknown(raw))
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
