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

#[derive(Default)]
pub(crate) struct Exclusive<T> {
    value: UnsafeCell<T>,
    /// The thread whose turn it is, or 0.
    holder: AtomicUsize,
    waiters: AtomicUsize,
    sleep: Mutex<()>,
    released: Condvar,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for Exclusive<T> {}

/// It stays on the thread whose token is in the lock.
pub(crate) struct Turn<'a, T>(&'a Exclusive<T>, PhantomData<*mut T>);

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        let (holder, waiters, sleep, released) = Default::default();
        Self { value: UnsafeCell::new(value), holder, waiters, sleep, released }
    }

    #[inline]
    pub fn refuse_reentry(&self) -> Result<()> {
        // Relaxed: only this thread ever stores its own token.
        if self.holder.load(Ordering::Relaxed) == thread_token() {
            return Err(reentry());
        }
        Ok(())
    }

    /// Waits for the turn until `patience` fails. That is asked before the first nap, and after each.
    #[inline(always)]
    pub fn take_turn(&self, patience: impl FnMut() -> Result<()>) -> Result<Turn<'_, T>> {
        if !self.try_acquire() {
            self.refuse_reentry()?;
            self.acquire(patience)?;
        }
        Ok(Turn(self, PhantomData))
    }

    /// The turn, unless some thread has it.
    pub fn try_turn(&self) -> Option<Turn<'_, T>> {
        self.try_acquire().then(|| Turn(self, PhantomData))
    }

    #[inline(always)]
    fn try_acquire(&self) -> bool {
        // Acquire: pairs with the release of the last turn.
        self.holder.compare_exchange(0, thread_token(), Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn acquire(&self, mut patience: impl FnMut() -> Result<()>) -> Result<()> {
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let _waiting = scopeguard::guard((), |()| _ = self.waiters.fetch_sub(1, Ordering::Relaxed));
        let mut nap = FIRST_NAP;
        while !self.try_acquire() {
            patience()?;
            drop(wait_until(&self.released, &self.sleep, nap, |()| self.holder.load(Ordering::Relaxed) == 0));
            nap = (2 * nap).min(LONGEST_NAP);
        }
        Ok(())
    }

    #[cold]
    fn wake(&self) {
        drop(lock(&self.sleep));
        self.released.notify_one();
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: there is one turn at a time.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.holder.store(0, Ordering::Release);
        if self.0.waiters.load(Ordering::Relaxed) > 0 {
            self.0.wake();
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
