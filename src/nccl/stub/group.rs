//! The handles that the calling thread's open group has queued calls on.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::entry::Entries;
use crate::{Error, Result};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The library that has the open group.
    static LIBRARY: Cell<usize> = const { Cell::new(0) };
    static HELD: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) };
}

/// A handle that a group keeps from other threads.
pub(super) trait Hold {
    fn release(&self);
    fn check_open(&self) -> Result<()>;
}

/// Opens the handle's gate when dropped, so a thread that ends inside a group blocks nobody.
struct Held(Arc<dyn Hold>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.release();
    }
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Each library counts its own groups, so another's end would open the gates while the calls are still queued.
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

/// Takes over `gate`, which this thread holds, if a group is open.
#[inline]
pub(super) fn hold(gate: &Arc<impl Hold + 'static>) -> bool {
    is_open() && HELD.try_with(|held| held.borrow_mut().push(Held(gate.clone()))).is_ok()
}

/// Leaves one level. Leaving the outermost opens the gates, and fails if a handle was closed meanwhile.
pub(super) fn leave() -> Result<()> {
    DEPTH.set(DEPTH.get().saturating_sub(1));
    if is_open() {
        return Ok(());
    }
    let release = |held: &RefCell<Vec<Held>>| held.borrow_mut().drain(..).try_for_each(|held| held.0.check_open());
    HELD.try_with(release).unwrap_or(Ok(()))
}
