//! What a waiting rank sleeps on, and what its peers and its own control channel wake it with.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::os::{Doorbell, Interest, Poller};
use crate::os::{lock, wait_until};

/// A ring is remembered until the next sleep, so none is lost.
#[derive(Debug)]
pub enum Bell {
    /// For a world of threads, which then needs no descriptors.
    Threads { rung: Mutex<bool>, ringing: Condvar },
    /// For a rank that also waits on sockets, or whose peers are processes.
    Polled(Doorbell),
}

impl Bell {
    pub fn for_threads() -> Self {
        Self::Threads { rung: Mutex::new(false), ringing: Condvar::new() }
    }

    pub fn ring(&self) {
        match self {
            Self::Threads { rung, ringing } => {
                *lock(rung) = true;
                ringing.notify_one();
            }
            Self::Polled(doorbell) => doorbell.ring(),
        }
    }

    /// Sleeps until the bell rings, one of `sockets` is ready or `timeout` has passed.
    pub fn sleep(&self, poller: &mut Poller, sockets: impl Iterator<Item = Interest>, timeout: Duration) {
        match self {
            Self::Threads { rung, ringing } => *wait_until(ringing, lock(rung), timeout, |rung| *rung) = false,
            Self::Polled(doorbell) => {
                if poller.wait([doorbell.interest()].into_iter().chain(sockets), timeout).next() == Some(true) {
                    doorbell.silence();
                }
            }
        }
    }
}
