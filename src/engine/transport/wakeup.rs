//! What a waiting rank sleeps on, and what its peers and its own control channel wake it with.

use std::sync::Mutex;
use std::time::Duration;

use crate::os::Condvar;
pub(crate) use crate::os::PollList;
use crate::os::{Doorbell, Interest, lock, wait_until};

/// A wake is remembered until the next sleep, so none is lost.
#[derive(Debug)]
pub enum Wakeup {
    /// For a world of threads, which then needs no descriptors.
    Threads { is_woken: Mutex<bool>, waking: Condvar },
    /// For a rank that also waits on sockets, or whose peers are processes.
    Polled(Doorbell),
}

impl Wakeup {
    pub fn for_threads() -> Self {
        Self::Threads { is_woken: Mutex::new(false), waking: Condvar::new() }
    }

    pub fn wake(&self) {
        match self {
            Self::Threads { is_woken, waking } => {
                *lock(is_woken) = true;
                waking.notify_one();
            }
            Self::Polled(doorbell) => doorbell.ring(),
        }
    }

    /// Sleeps until it is woken, one of `sockets` is ready or `timeout` has passed.
    pub fn sleep(&self, poller: &mut PollList, sockets: impl Iterator<Item = Interest>, timeout: Duration) {
        match self {
            Self::Threads { is_woken, waking } => *wait_until(waking, is_woken, timeout, |is_woken| *is_woken) = false,
            Self::Polled(doorbell) => {
                if poller.wait([doorbell.interest()].into_iter().chain(sockets), timeout) {
                    doorbell.silence();
                }
            }
        }
    }
}
