//! The lock that keeps two threads from being inside NVIDIA's library with the same communicator.
//!
//! It is no `Mutex`, because a wait for it needs a deadline, its holder may take it again, and a thread's open group
//! keeps it past the call that took it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::os::thread_token;

const NO_HOLDER: usize = 0;

pub(super) struct HandleLock {
    /// The token of the thread that is inside a call, or whose open group holds a call.
    holder: AtomicUsize,
}

impl HandleLock {
    pub fn new() -> Self {
        Self { holder: AtomicUsize::new(NO_HOLDER) }
    }

    /// Takes the lock, unless another thread holds it.
    #[inline]
    pub fn try_lock(&self) -> Option<HandleGuard<'_>> {
        let token = thread_token();
        debug_assert_ne!(token, NO_HOLDER);
        // Acquire and Release order one holder's calls into the library before the next holder's.
        match self.holder.compare_exchange(NO_HOLDER, token, Acquire, Relaxed) {
            Ok(_) => Some(HandleGuard { to_unlock: Some(self) }),
            Err(holder) if holder == token => Some(HandleGuard::without_lock()),
            Err(_) => None,
        }
    }

    pub fn is_held_by_this_thread(&self) -> bool {
        self.holder.load(Relaxed) == thread_token()
    }

    /// Releases the lock. Only its guard calls this, or the group that has taken over from the guard.
    #[inline]
    pub fn unlock(&self) {
        self.holder.store(NO_HOLDER, Release);
    }
}

/// The right to be inside the library with one handle.
pub(super) struct HandleGuard<'a> {
    to_unlock: Option<&'a HandleLock>,
}

impl HandleGuard<'_> {
    /// A guard that releases nothing, for a thread that holds the lock already or a library that needs no lock.
    #[inline]
    pub fn without_lock() -> Self {
        Self { to_unlock: None }
    }

    /// Whether dropping this guard releases the lock.
    #[inline]
    pub fn owns_lock(&self) -> bool {
        self.to_unlock.is_some()
    }
}

impl Drop for HandleGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(lock) = self.to_unlock {
            lock.unlock();
        }
    }
}
