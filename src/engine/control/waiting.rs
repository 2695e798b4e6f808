//! How a thread waits for the protocol's machines.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::state::Control;
use crate::config::Settings;
use crate::protocol::{
    Deadline, Family, Inquiry, LateRank, LateRankSearch, Replica, Stalled, Timers, UNNUMBERED, Wait,
};
use crate::{Error, Result, os};

/// Shows a thread's wait to the ranks that ask where this one is. The wait is shown until this is dropped.
pub struct LongWait<'a> {
    control: &'a Control,
    /// The number of the collective, or [`UNNUMBERED`] for any other call.
    number: u64,
    /// The peer that the wait is shown to be for.
    awaited: Option<usize>,
}

impl LongWait<'_> {
    /// Says which peer the wait is for.
    pub fn set_awaited(&mut self, peer: Option<usize>) {
        if self.awaited == peer {
            return;
        }
        self.awaited = peer;
        let Control { id, lineage, shared_family, .. } = self.control;
        let wait = peer.map(|peer| Wait { communicator: *id, number: self.number, awaited: lineage.original_of(peer) });
        shared_family.locally(|family| family.set_wait(os::thread_token(), *id, wait));
        self.control.be_present();
    }
}

impl Drop for LongWait<'_> {
    fn drop(&mut self) {
        if self.awaited.is_some() {
            // A rank that has only just been let go, even by a failure, has not been idle.
            self.control.progress.step();
            let Control { id, shared_family, .. } = self.control;
            shared_family.locally(|family| family.set_wait(os::thread_token(), *id, None));
        }
        let long_waits = self.control.signals.long_waits.fetch_sub(1, Ordering::Relaxed);
        debug_assert!(long_waits > 0);
    }
}

impl Control {
    /// Starts a long wait of this thread, in the call with this `number`.
    pub(in crate::engine) fn begin_long_wait(&self, number: u64) -> LongWait<'_> {
        self.signals.long_waits.fetch_add(1, Ordering::Relaxed);
        LongWait { control: self, number, awaited: None }
    }

    /// Whether this thread is inside a wait on this communicator, as a signal handler that it runs would be.
    #[inline]
    pub(in crate::engine) fn is_thread_waiting(&self) -> bool {
        // Relaxed: only this thread's own waits matter.
        self.signals.long_waits.load(Ordering::Relaxed) > 0
            && self.shared_family.locally(|family| family.is_waiting(os::thread_token(), self.id))
    }

    /// Fails if the stalled `call` cannot finish. Otherwise returns how soon to ask again.
    pub(in crate::engine) fn inquire(&self, inquiry: &mut Inquiry, call: &Stalled) -> Result<Duration> {
        let earlier_extensions = inquiry.extensions();
        let outcome = self.shared_family.update(|family| inquiry.poll(os::now(), family, call));
        let new_extensions = inquiry.extensions() - earlier_extensions;
        self.signals.extensions.fetch_add(new_extensions, Ordering::Relaxed);
        outcome
    }

    /// The one loop in which a thread waits for a machine: it calls `poll` whenever anything has changed, and at least
    /// every `period`, until `poll` gives a value. `between` runs with no lock held, and can end the wait.
    pub(in crate::engine) fn await_machine<T>(
        &self,
        period: Duration,
        mut poll: impl FnMut(Instant, &mut Family) -> Result<Option<T>>,
        mut between: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        loop {
            // The revision is read first, so that a change during the poll cuts the sleep short.
            let revision = self.shared_family.revision();
            let polled = self.shared_family.update(|family| poll(os::now(), family))?;
            if let Some(output) = polled {
                return Ok(output);
            }
            between()?;
            self.shared_family.await_change(revision, period);
        }
    }

    /// Calls `is_done` as [`await_machine`](Self::await_machine) does, until it returns true. Nothing interrupts this wait.
    fn await_condition(&self, period: Duration, mut is_done: impl FnMut(Instant, &mut Family) -> bool) {
        let outcome = self.await_machine(period, |now, family| Ok(is_done(now, family).then_some(())), || Ok(()));
        debug_assert!(outcome.is_ok());
    }

    /// Waits for up to `limit` until `find` finds something in this rank's replica.
    pub fn await_replica<T>(&self, limit: Duration, find: impl Fn(&Replica) -> Option<T>) -> Option<T> {
        let mut deadline = Deadline::after(os::now(), limit);
        let mut found = None;
        self.await_condition(Settings::INTERRUPT_PERIOD, |now, family| {
            found = find(family.replica(self.id));
            found.is_some() || deadline.has_passed(now)
        });
        found
    }

    /// Names the rank that holds up this rank's present call, for a thread that has waited `timeout` for that call.
    /// This does not fail the communicator. It returns `None` if no call is waiting.
    pub fn late_rank(&self, timeout: Duration) -> Option<Error> {
        let is_in_collective = self.progress.entered() > self.completed();
        let is_waiting = self.signals.long_waits.load(Ordering::Relaxed) > 0;
        if is_in_collective || is_waiting { self.name_late_rank(None, timeout) } else { None }
    }

    /// Names the rank that holds up work on a device, which has reached its deadline. That work may wait for `awaited`.
    pub fn timed_out(&self, awaited: Option<usize>) -> Option<Error> {
        let mut wait = self.begin_long_wait(UNNUMBERED);
        wait.set_awaited(awaited);
        self.name_late_rank(awaited, self.settings.timeout)
    }

    fn name_late_rank(&self, awaited: Option<usize>, timeout: Duration) -> Option<Error> {
        let mut search = LateRankSearch::new(os::now(), awaited, timeout);
        let mut late_rank = LateRank::Pending;
        self.await_condition(Timers::ANSWER_POLL, |now, family| {
            late_rank = search.poll(now, family, self.id);
            !matches!(late_rank, LateRank::Pending)
        });
        match late_rank {
            LateRank::Named(error) => Some(error),
            LateRank::Nobody | LateRank::Pending => None,
        }
    }
}
