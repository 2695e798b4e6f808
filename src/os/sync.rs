//! Locking that never panics.
//!
//! Poisoning is ignored. A panic that leaves a call fails its communicator, whose data is then not used again.

pub(crate) use std::sync::Condvar;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `ready` holds or `timeout` has passed.
pub(crate) fn wait_until<'a, T>(
    changed: &Condvar,
    mutex: &'a Mutex<T>,
    timeout: Duration,
    mut ready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    let outcome = changed.wait_timeout_while(lock(mutex), timeout, |value| !ready(value));
    let (guard, _timed_out) = outcome.unwrap_or_else(PoisonError::into_inner);
    guard
}
