//! The calling thread's open group, and the handles that it keeps locked until it ends.
//!
//! NCCL only queues the calls of a group, and uses their communicators when the outermost group ends.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::entry::Entries;
use crate::{Error, Result};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The library that has the open group.
    static LIBRARY: Cell<usize> = const { Cell::new(0) };
    static LOCKED: RefCell<Vec<LockedHandle>> = const { RefCell::new(Vec::new()) };
}

/// A handle that a group keeps from other threads.
pub(super) trait GroupMember {
    fn unlock(&self);
    fn check_open(&self) -> Result<()>;
}

/// Unlocks its handle when dropped, so that a thread that ends inside a group blocks nobody.
struct LockedHandle(Arc<dyn GroupMember>);

impl Drop for LockedHandle {
    fn drop(&mut self) {
        self.0.unlock();
    }
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Refuses to mix libraries in a group. Each library counts its own groups, so the end of another library's group would
/// unlock the handles while their calls are still queued.
pub(super) fn check_library(entries: &Entries) -> Result<()> {
    if is_open() && LIBRARY.get() != entries.library() {
        return Err(Error::argument("this thread has a group open in a stub with another backend or library"));
    }
    Ok(())
}

pub(super) fn enter(entries: &Entries) {
    LIBRARY.set(entries.library());
    DEPTH.set(DEPTH.get() + 1);
}

/// Has the open group, if there is one, take over the lock of `handle` from this thread. Returns whether it did.
#[inline]
pub(super) fn take_over_lock(handle: &Arc<impl GroupMember + 'static>) -> bool {
    if !is_open() {
        return false;
    }
    LOCKED.try_with(|locked| locked.borrow_mut().push(LockedHandle(handle.clone()))).is_ok()
}

/// Leaves one level. Leaving the outermost unlocks the handles, and fails if a handle was closed meanwhile.
pub(super) fn leave() -> Result<()> {
    DEPTH.set(DEPTH.get().saturating_sub(1));
    if is_open() {
        return Ok(());
    }
    // The drain unlocks every handle, even those after the first that fails.
    let outcome = LOCKED.try_with(|locked| locked.borrow_mut().drain(..).try_for_each(|handle| handle.0.check_open()));
    // A thread that is ending has dropped its handles already.
    outcome.unwrap_or(Ok(()))
}
