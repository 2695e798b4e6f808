//! Locking that never panics.
//!
//! Poisoning is ignored. A panic that leaves a call fails its communicator, whose data is then not used again.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::thread::thread_token;
use crate::{Error, Result};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `ready` holds or `timeout` has passed.
pub(crate) fn wait_until<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout: Duration,
    mut ready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    changed.wait_timeout_while(guard, timeout, |value| !ready(value)).unwrap_or_else(PoisonError::into_inner).0
}

/// What a communicator's calls take turns with. The caller's own code runs during a turn, so a call that it makes
/// is refused, where a plain lock would deadlock.
#[derive(Default)]
pub(crate) struct Exclusive<T> {
    value: Mutex<T>,
    /// The thread whose turn it is, or 0.
    holder: AtomicUsize,
}

pub(crate) struct Turn<'a, T> {
    value: MutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), holder: AtomicUsize::new(0) }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn refuse_reentry(&self) -> Result<()> {
        // Relaxed: only this thread ever stores its own token.
        if self.holder.load(Ordering::Relaxed) == thread_token() {
            return Err(Error::argument("a communicator cannot be called from inside one of its own calls"));
        }
        Ok(())
    }

    /// Waits for the turn, unless `before_waiting` fails. The holder's waits have deadlines, so this one has too.
    #[inline(always)]
    pub fn take_turn(&self, before_waiting: impl FnOnce() -> Result<()>) -> Result<Turn<'_, T>> {
        let value = match self.value.try_lock() {
            Ok(value) => value,
            Err(_) => self.refuse_reentry().and_then(|()| before_waiting()).map(|()| lock(&self.value))?,
        };
        self.holder.store(thread_token(), Ordering::Relaxed);
        Ok(Turn { value, holder: &self.holder })
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.holder.store(0, Ordering::Relaxed);
    }
}
