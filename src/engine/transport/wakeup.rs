//! What a rank's waiting threads sleep on, and what its peers and its own control channel wake them with.

use std::sync::Mutex;
use std::time::Duration;

pub(crate) use crate::os::PollList;
use crate::os::{Condvar, Doorbell, Interest, lock, wait_until};

/// A wake ends the sleep of every thread that took its [`Ticket`] before it, so none is lost.
#[derive(Debug, Default)]
pub struct Wakeup {
    /// For a rank that also waits on sockets, or whose peers are processes. A world of threads needs no descriptors.
    doorbell: Option<Doorbell>,
    sleepers: Mutex<Sleepers>,
    next_round: Condvar,
}

#[derive(Debug, Default)]
struct Sleepers {
    /// Counts the wakes, or with a doorbell, the times that it has been silenced.
    round: u64,
    /// How many threads are polling the doorbell.
    polling: usize,
    /// Whether one of them has heard it. The last to stop polling silences it, so that all hear it.
    has_rung: bool,
}

/// A thread takes one, looks once more at what it waits for, and then sleeps.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

impl Wakeup {
    pub fn polled(doorbell: Doorbell) -> Self {
        Self { doorbell: Some(doorbell), ..Self::default() }
    }

    pub fn doorbell(&self) -> Option<&Doorbell> {
        self.doorbell.as_ref()
    }

    pub fn wake(&self) {
        match &self.doorbell {
            Some(doorbell) => doorbell.ring(),
            None => {
                lock(&self.sleepers).round += 1;
                self.next_round.notify_all();
            }
        }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(lock(&self.sleepers).round)
    }

    /// Sleeps until it is woken, one of `sockets` is ready or `timeout` has passed.
    pub fn sleep(
        &self,
        ticket: Ticket,
        list: &mut PollList,
        sockets: impl Iterator<Item = Interest>,
        timeout: Duration,
    ) {
        let mut sleepers = lock(&self.sleepers);
        let (Some(doorbell), false) = (&self.doorbell, sleepers.has_rung || sleepers.round != ticket.0) else {
            drop(sleepers);
            drop(wait_until(&self.next_round, &self.sleepers, timeout, |sleepers| sleepers.round != ticket.0));
            return;
        };
        sleepers.polling += 1;
        drop(sleepers);
        let has_rung = list.wait([doorbell.interest()].into_iter().chain(sockets), timeout);
        let mut sleepers = lock(&self.sleepers);
        sleepers.polling -= 1;
        sleepers.has_rung |= has_rung;
        if sleepers.has_rung && sleepers.polling == 0 {
            doorbell.silence();
            sleepers.has_rung = false;
            sleepers.round += 1;
            self.next_round.notify_all();
        }
    }
}
