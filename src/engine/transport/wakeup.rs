//! What a rank's waiting threads sleep on, and what its peers and its own control channel wake them with.

use std::sync::Mutex;
use std::time::Duration;

pub(crate) use crate::os::PollList;
use crate::os::{Condvar, Doorbell, Interest, lock, wait_until};

/// A wake ends the sleep of every thread that took its [`Ticket`] before it, so none is lost.
#[derive(Debug, Default)]
pub struct Wakeup {
    /// Set for a rank that also waits on sockets, or whose peers are processes. A world of threads needs no
    /// descriptors, and sleeps on the condition variable.
    doorbell: Option<Doorbell>,
    sleepers: Mutex<Sleepers>,
    generation_changed: Condvar,
}

#[derive(Debug, Default)]
struct Sleepers {
    /// Counts the wakes, or with a doorbell, the times that it has been silenced.
    generation: u64,
    /// How many threads are polling the doorbell.
    polling: usize,
    /// Whether a polling thread has heard the doorbell. The last to stop polling silences it, so that all hear it.
    has_rung: bool,
}

/// The generation that a thread saw before its last look at what it waits for. A sleep with this ticket ends at once if
/// there has been a wake since.
#[derive(Clone, Copy)]
pub struct Ticket {
    generation: u64,
}

impl Wakeup {
    /// A wakeup that rings `doorbell`, and whose sleepers poll it.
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
                lock(&self.sleepers).generation += 1;
                self.generation_changed.notify_all();
            }
        }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket { generation: lock(&self.sleepers).generation }
    }

    /// Sleeps until there has been a wake since `ticket`, one of `sockets` is ready or `timeout` has passed.
    pub fn sleep(
        &self,
        ticket: Ticket,
        list: &mut PollList,
        sockets: impl Iterator<Item = Interest>,
        timeout: Duration,
    ) {
        let mut sleepers = lock(&self.sleepers);
        // A doorbell that has rung is about to be silenced, which starts the next generation.
        let is_woken = sleepers.has_rung || sleepers.generation != ticket.generation;
        let doorbell = match &self.doorbell {
            Some(doorbell) if !is_woken => doorbell,
            _ => {
                drop(sleepers);
                return self.await_next_generation(ticket, timeout);
            }
        };
        sleepers.polling += 1;
        drop(sleepers);
        let has_rung = list.wait([doorbell.interest()].into_iter().chain(sockets), timeout);
        let mut sleepers = lock(&self.sleepers);
        debug_assert!(sleepers.polling > 0);
        sleepers.polling -= 1;
        sleepers.has_rung |= has_rung;
        if sleepers.has_rung && sleepers.polling == 0 {
            doorbell.silence();
            sleepers.has_rung = false;
            sleepers.generation += 1;
            self.generation_changed.notify_all();
        }
    }

    fn await_next_generation(&self, ticket: Ticket, timeout: Duration) {
        let sleepers = wait_until(&self.generation_changed, &self.sleepers, timeout, |sleepers| {
            sleepers.generation != ticket.generation
        });
        drop(sleepers);
    }
}
