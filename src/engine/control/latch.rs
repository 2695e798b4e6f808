//! Holds a communicator's first failure, whichever thread finds it.

use std::fmt::Display;
#[cfg(not(loom))]
use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering},
};

#[cfg(loom)]
use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering},
};

use crate::{Error, Result};

/// A call can check the latch with one atomic load, and takes its lock only after a failure.
pub struct Latch {
    /// Calls numbered up to this may still finish. It is `u64::MAX` only until the first failure.
    spared: AtomicU64,
    failure: Mutex<Option<FirstError>>,
}

struct FirstError {
    cause: Error,
    /// The cause with the name of the first operation that it ended.
    named: Option<Error>,
}

impl FirstError {
    /// Returns the error as callers see it, after naming `operation` in it if no operation has been named.
    fn name(&mut self, operation: Option<&dyn Display>) -> &Error {
        if self.named.is_none()
            && let Some(operation) = operation
        {
            self.named = Some(self.cause.clone().context(format_args!("{operation} failed")));
        }
        self.named.as_ref().unwrap_or(&self.cause)
    }
}

impl Latch {
    pub fn new() -> Self {
        Self { spared: AtomicU64::new(u64::MAX), failure: Mutex::new(None) }
    }

    fn failure(&self) -> MutexGuard<'_, Option<FirstError>> {
        #[cfg(loom)]
        return self.failure.lock().unwrap();
        #[cfg(not(loom))]
        crate::os::lock(&self.failure)
    }

    /// Fails every call numbered above `spared`, and says whether this is the first failure. The `operation` that
    /// found it is named at once, or a thread that is only waiting for that operation could name its own.
    pub fn set(&self, error: &Error, spared: u64, operation: Option<&dyn Display>) -> bool {
        let mut failure = self.failure();
        // A call that is no collective has the number `u64::MAX`, and is never spared.
        let spared = spared.min(u64::MAX - 1);
        // Relaxed: a reader that sees this then takes the lock, which orders the rest.
        self.spared.fetch_min(spared, Ordering::Relaxed);
        let is_first = failure.is_none();
        let first = failure.get_or_insert_with(|| FirstError { cause: error.clone(), named: None });
        first.name(operation);
        is_first
    }

    /// Fails if the call with this `number` must not go on.
    #[inline]
    pub fn check(&self, number: u64) -> Result<()> {
        if number <= self.spared.load(Ordering::Relaxed) {
            return Ok(());
        }
        match self.reported(None) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// The failure as callers see it, which names the first operation that it ended. That is `operation`, if none has
    /// been named yet.
    #[cold]
    pub fn reported(&self, operation: Option<&dyn Display>) -> Option<Error> {
        self.failure().as_mut().map(|failure| failure.name(operation).clone())
    }

    /// The failure as peers are told it, without the name of an operation.
    pub fn cause(&self) -> Option<Error> {
        self.failure().as_ref().map(|failure| failure.cause.clone())
    }
}

#[cfg(all(test, loom))]
mod model {
    use loom::sync::{Arc, Condvar};
    use loom::thread;

    use super::*;

    #[test]
    fn a_failure_names_the_operation_that_found_it_and_not_one_that_waited() {
        loom::model(|| {
            let latch = Arc::new(Latch::new());
            let finder = latch.clone();
            let finder = thread::spawn(move || finder.set(&Error::argument("lost"), 0, Some(&"all_reduce")));
            let early = latch.reported(Some(&"synchronize"));
            finder.join().unwrap();
            assert_eq!(early.or(latch.reported(None)).unwrap().to_string(), "all_reduce failed: lost");
        });
    }

    /// Two threads abort while a third is about to sleep in a call, as `Control::fail` and the endpoint do it.
    #[test]
    fn racing_aborts_have_one_winner_and_free_the_caller() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let shared = Arc::new((Latch::new(), Mutex::new(false), Condvar::new()));
            let aborts = ["first", "second"].map(|reason| {
                let shared = shared.clone();
                thread::spawn(move || {
                    let (latch, is_woken, waking) = &*shared;
                    let won = latch.set(&Error::argument(reason), 0, None);
                    *is_woken.lock().unwrap() = true;
                    waking.notify_one();
                    won.then_some(reason)
                })
            });
            let (latch, is_woken, waking) = &*shared;
            let seen = loop {
                if let Err(error) = latch.check(1) {
                    break error.to_string();
                }
                let mut is_woken = is_woken.lock().unwrap();
                while !std::mem::take(&mut *is_woken) {
                    is_woken = waking.wait(is_woken).unwrap();
                }
            };
            let winners: Vec<_> = aborts.into_iter().filter_map(|abort| abort.join().unwrap()).collect();
            assert_eq!(winners, [seen]);
        });
    }
}
