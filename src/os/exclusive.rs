//! The lock with which a communicator's calls take turns.
//!
//! Unlike a mutex it knows its holder, because the caller's own code runs during a turn and must be refused, not
//! deadlocked, if it makes a call. And it is released by a plain store: an exchange would wait for the call's last
//! writes to reach the peer, which is a tenth of a short collective's time.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Condvar;
use super::sync::{lock, wait_until};
use super::thread::thread_token;
use crate::{Error, Result};

/// A release can miss a thread that has only just begun to wait, so waiters look again this soon, and then more rarely.
const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(50);

/// The refusal of a call that the caller's code makes while it runs inside another.
pub(crate) fn reentry() -> Error {
    Error::argument("a communicator cannot be called from inside one of its own calls")
}

/// A value that threads take turns with.
#[derive(Default)]
pub(crate) struct Exclusive<T> {
    value: UnsafeCell<T>,
    /// The token of the thread whose turn it is, or 0.
    holder: AtomicUsize,
    /// How many threads wait for a turn.
    waiters: AtomicUsize,
    /// Only there for `released` to wait with.
    sleep: Mutex<()>,
    released: Condvar,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for Exclusive<T> {}

/// One thread's access to the value, until it is dropped.
pub(crate) struct Turn<'a, T> {
    lock: &'a Exclusive<T>,
    /// Keeps the turn on the thread whose token is in the lock.
    not_send: PhantomData<*mut T>,
}

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: UnsafeCell::new(value),
            holder: AtomicUsize::new(0),
            waiters: AtomicUsize::new(0),
            sleep: Mutex::new(()),
            released: Condvar::default(),
        }
    }

    /// Fails if the current thread has the turn.
    #[inline]
    pub fn refuse_reentry(&self) -> Result<()> {
        // Relaxed: only this thread ever stores its own token.
        if self.holder.load(Ordering::Relaxed) == thread_token() {
            return Err(reentry());
        }
        Ok(())
    }

    /// Waits for the turn, unless `check_wait` fails first. The check is made before the first nap, and after each.
    #[inline(always)]
    pub fn take_turn(&self, check_wait: impl FnMut() -> Result<()>) -> Result<Turn<'_, T>> {
        if !self.try_acquire() {
            self.refuse_reentry()?;
            self.acquire(check_wait)?;
        }
        Ok(Turn { lock: self, not_send: PhantomData })
    }

    /// The turn, unless some thread has it.
    pub fn try_turn(&self) -> Option<Turn<'_, T>> {
        if self.try_acquire() { Some(Turn { lock: self, not_send: PhantomData }) } else { None }
    }

    #[inline(always)]
    fn try_acquire(&self) -> bool {
        // Acquire: pairs with the release of the last turn.
        self.holder.compare_exchange(0, thread_token(), Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn acquire(&self, mut check_wait: impl FnMut() -> Result<()>) -> Result<()> {
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let _waiting = scopeguard::guard((), |()| _ = self.waiters.fetch_sub(1, Ordering::Relaxed));
        let mut nap = FIRST_NAP;
        while !self.try_acquire() {
            check_wait()?;
            drop(wait_until(&self.released, &self.sleep, nap, |()| self.holder.load(Ordering::Relaxed) == 0));
            nap = (2 * nap).min(LONGEST_NAP);
        }
        Ok(())
    }

    #[cold]
    fn wake(&self) {
        // Taking the mutex waits for a waiter that has looked at the holder and has yet to fall asleep.
        drop(lock(&self.sleep));
        self.released.notify_one();
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: there is one turn at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one turn at a time, and it is borrowed uniquely.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.holder.store(0, Ordering::Release);
        if self.lock.waiters.load(Ordering::Relaxed) > 0 {
            self.lock.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_and_a_holder_is_refused_a_second() {
        let total = Exclusive::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..200 {
                        let mut turn = total.take_turn(|| Ok(())).unwrap();
                        let before = *turn;
                        std::thread::yield_now();
                        assert!(total.take_turn(|| Ok(())).is_err());
                        *turn = before + 1;
                    }
                });
            }
        });
        assert_eq!(*total.take_turn(|| Ok(())).unwrap(), 800);
    }
}
