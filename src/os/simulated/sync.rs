//! Locks and condition variables, on the pretend kernel.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use super::simulated::kernel::{self, ThreadId, with_kernel};
use super::thread::now;

#[derive(Debug, Default)]
pub(crate) struct Condvar {
    waiters: Mutex<Vec<ThreadId>>,
}

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn notify_one(&self) {
        if let Some(waiter) = self.waiters().pop() {
            with_kernel(|kernel| kernel.wake(waiter));
        }
    }

    pub fn notify_all(&self) {
        for waiter in self.waiters().drain(..) {
            with_kernel(|kernel| kernel.wake(waiter));
        }
    }

    fn waiters(&self) -> MutexGuard<'_, Vec<ThreadId>> {
        self.waiters.try_lock().expect("no thread is preempted while it changes the list")
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    kernel::preempt();
    loop {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            // The holder was preempted.
            Err(TryLockError::WouldBlock) => kernel::yield_now(),
        }
    }
}

pub(crate) fn wait_until<'a, T>(
    changed: &Condvar,
    mutex: &'a Mutex<T>,
    timeout: Duration,
    mut ready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    let end = now() + timeout;
    let thread = with_kernel(|kernel| kernel.current);
    kernel::preempt();
    loop {
        let mut guard = lock(mutex);
        if ready(&mut guard) || now() >= end {
            return guard;
        }
        drop(guard);
        changed.waiters().push(thread);
        kernel::block(end - now());
        changed.waiters().retain(|&waiter| waiter != thread);
    }
}
