//! Gives a forked child a copy of its own of the pages that this process shares with its peers.
//!
//! A child inherits a shared mapping as it is, so each would see the other's writes. The kernel has no copy-on-write
//! for that: a private view of the same file would still show the parent's later writes. So the pages are copied just
//! before the fork, and the child moves the copy into their place.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{Pages, lock};

/// The length of each mapping, by its address.
static MAPPINGS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// While this value lasts, a fork gives the child a copy of one mapping.
#[derive(Debug)]
pub(crate) struct CopiedAtFork {
    address: usize,
}

impl CopiedAtFork {
    /// # Safety
    /// The result is dropped before `pages` are.
    pub unsafe fn new(pages: &Pages) -> Self {
        #[cfg(unix)]
        unix::watch();
        let address = pages.start().expose_provenance();
        lock(&MAPPINGS).insert(address, pages.len());
        Self { address }
    }
}

impl Drop for CopiedAtFork {
    fn drop(&mut self) {
        lock(&MAPPINGS).remove(&self.address);
    }
}

#[cfg(unix)]
mod unix {
    use std::cell::Cell;
    use std::collections::BTreeMap;
    use std::ptr::with_exposed_provenance_mut;
    use std::sync::{MutexGuard, Once};

    use super::super::memory_file::move_mapping;
    use super::super::memory_limits;
    use super::{MAPPINGS, Pages, lock};

    /// What the forking thread carries across the fork.
    struct Fork {
        mappings: MutexGuard<'static, BTreeMap<usize, usize>>,
        /// A copy of each mapping, or `None` where there was no memory for one.
        copies: Vec<Option<Pages>>,
    }

    thread_local! {
        static FORK: Cell<Option<Fork>> = const { Cell::new(None) };
    }

    /// Installs the handlers that run around each fork, once.
    pub fn watch() {
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| {
            // SAFETY: the handlers are plain functions that do not unwind.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
    }

    extern "C" fn before() {
        let _ = FORK.try_with(|fork| {
            let mappings = lock(&MAPPINGS);
            let copies = mappings.iter().map(|(&address, &len)| copy(address, len)).collect();
            fork.set(Some(Fork { mappings, copies }));
        });
    }

    fn copy(address: usize, len: usize) -> Option<Pages> {
        if memory_limits().iter().any(|limit| limit.available < len as u64) {
            return None;
        }
        let copy = Pages::new(len).ok()?;
        // SAFETY: the lock keeps the mapping in place. Bytes that another thread is writing are as uncertain in the
        // copy as in any memory that is forked.
        unsafe { copy.start().copy_from_nonoverlapping(with_exposed_provenance_mut(address), len) };
        Some(copy)
    }

    extern "C" fn in_parent() {
        let _ = FORK.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        let Ok(Some(Fork { mut mappings, copies })) = FORK.try_with(Cell::take) else { return };
        for ((&address, &len), copy) in mappings.iter().zip(&copies) {
            let start = with_exposed_provenance_mut(address);
            // SAFETY: these are plain system calls, and only this thread exists. A copy is as long as its mapping.
            unsafe {
                let is_replaced = match copy {
                    Some(copy) => move_mapping(copy.start(), start, len).is_ok(),
                    None => false,
                };
                if !is_replaced {
                    // A child that only runs another program is unharmed, and any other cannot reach its parent's data.
                    libc::mprotect(start.cast(), len, libc::PROT_NONE);
                }
            }
        }
        // The copies have moved, the mappings are private now, and the allocator may not be used yet.
        std::mem::forget(copies);
        std::mem::forget(std::mem::take(&mut *mappings));
    }
}
