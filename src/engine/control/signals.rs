//! The part of a communicator's control state that its calls read without taking the family's lock.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::latch::Latch;
use crate::engine::transport::Wakeup;
use crate::os::lock;
use crate::protocol::Replica;
use crate::{Error, warning};

/// A function that is called with a communicator's first failure.
type Watcher = Arc<dyn Fn(&Error) + Send + Sync>;

pub(super) struct CallSignals {
    pub latch: Latch,
    /// A copy of [`Replica::alarms`].
    pub alarms: AtomicU64,
    /// Counts the deadlines that were put off because other ranks were moving data.
    pub extensions: AtomicU64,
    /// How many threads are in long waits.
    pub long_waits: AtomicUsize,
    /// The watchers that have yet to finish a call with the failure.
    watchers: Mutex<Vec<Watcher>>,
    /// Set once the failure has been given as a warning, or is not to be.
    is_muted: AtomicBool,
    wakeup: Arc<Wakeup>,
}

impl CallSignals {
    pub fn new(wakeup: Arc<Wakeup>) -> Self {
        Self {
            latch: Latch::new(),
            alarms: AtomicU64::new(0),
            extensions: AtomicU64::new(0),
            long_waits: AtomicUsize::new(0),
            watchers: Mutex::default(),
            is_muted: AtomicBool::new(false),
            wakeup,
        }
    }

    pub fn add_watcher(&self, watcher: Watcher) {
        lock(&self.watchers).push(watcher);
    }

    pub fn mute_warning(&self) {
        self.is_muted.store(true, Ordering::Relaxed);
    }

    /// Copies any new alarm of `replica`, and wakes the calls to see it. The caller holds the family's lock, so if the
    /// communicator has failed, it is added to `failures` for its watchers to be told later.
    pub fn copy_alarms(self: &Arc<Self>, replica: &Replica, failures: &mut NewFailures) {
        // Relaxed: the count is written only under the family's lock.
        if self.alarms.load(Ordering::Relaxed) == replica.alarms() {
            return;
        }
        if let Some(failure) = replica.failure() {
            self.latch.set(&failure.error, failure.spared, None);
            failures.communicators.push(self.clone());
        }
        // Release: whoever sees the count also sees all that a departed peer wrote to shared memory.
        self.alarms.store(replica.alarms(), Ordering::Release);
        self.wakeup.wake();
    }

    /// Warns the user of the failure, if there is one, and tells the watchers. The watchers are the caller's code, so no
    /// lock may be held.
    pub fn tell_watchers(&self) {
        let Some(cause) = self.latch.cause() else { return };
        let was_muted = self.is_muted.swap(true, Ordering::Relaxed);
        if !was_muted {
            warning::warn(format_args!("the communicator failed: {cause}"));
        }
        // A watcher stays listed until it has run, so no caller returns while another thread has yet to finish it.
        let watchers = lock(&self.watchers).clone();
        for watcher in watchers {
            watcher(&cause);
            lock(&self.watchers).retain(|listed| !Arc::ptr_eq(listed, &watcher));
        }
    }
}

/// The communicators that were found to have failed while a lock was held.
#[derive(Default)]
pub(super) struct NewFailures {
    communicators: Vec<Arc<CallSignals>>,
}

impl NewFailures {
    /// Tells the watchers of each communicator. All locks must have been released.
    pub fn tell_watchers(self) {
        for signals in &self.communicators {
            signals.tell_watchers();
        }
    }
}
