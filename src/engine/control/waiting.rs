//! How a thread waits for the protocol's machines.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::state::Control;
use crate::config::Settings;
use crate::protocol::{
    Deadline, Family, Inquiry, LateRank, LateRankSearch, Replica, Stalled, Timers, UNNUMBERED, Wait,
};
use crate::{Error, Result, os};

/// Shows a thread's wait to the ranks that ask where this one is. Dropping it ends that.
pub struct LongWait<'a> {
    control: &'a Control,
    number: u64,
    awaited: Option<usize>,
}

impl LongWait<'_> {
    /// Says which peer the wait is for.
    pub fn set_awaited(&mut self, peer: Option<usize>) {
        if std::mem::replace(&mut self.awaited, peer) == peer {
            return;
        }
        let Control { id, lineage, relatives, .. } = self.control;
        let wait = peer.map(|peer| Wait { communicator: *id, number: self.number, awaited: lineage.original_of(peer) });
        relatives.locally(|family| family.set_wait(os::thread_token(), *id, wait));
        self.control.be_present();
    }
}

impl Drop for LongWait<'_> {
    fn drop(&mut self) {
        if self.awaited.is_some() {
            // A rank that has only just been let go, even by a failure, has not been idle.
            self.control.progress.step();
            let Control { id, relatives, .. } = self.control;
            relatives.locally(|family| family.set_wait(os::thread_token(), *id, None));
        }
        self.control.signals.long_waits.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Control {
    /// For the call with this `number`.
    pub(in crate::engine) fn begin_long_wait(&self, number: u64) -> LongWait<'_> {
        self.signals.long_waits.fetch_add(1, Ordering::Relaxed);
        LongWait { control: self, number, awaited: None }
    }

    /// Whether this thread is inside a wait on this communicator, as a signal handler that it runs would be.
    #[inline]
    pub(in crate::engine) fn is_thread_waiting(&self) -> bool {
        // Relaxed: only this thread's own waits matter.
        self.signals.long_waits.load(Ordering::Relaxed) > 0
            && self.relatives.locally(|family| family.is_waiting(os::thread_token(), self.id))
    }

    /// Fails if the stalled `call` cannot finish. Otherwise returns how soon to ask again.
    pub(in crate::engine) fn inquire(&self, inquiry: &mut Inquiry, call: &Stalled) -> Result<Duration> {
        let extensions = inquiry.extensions();
        let outcome = self.relatives.update(|family| inquiry.poll(os::now(), family, call));
        self.signals.extensions.fetch_add(inquiry.extensions() - extensions, Ordering::Relaxed);
        outcome
    }

    /// The one loop in which a thread waits for a machine: it calls `poll` whenever anything has changed, and at least
    /// every `period`, until that gives a value. `between` runs with no lock held, and can end the wait.
    pub(in crate::engine) fn await_machine<T>(
        &self,
        period: Duration,
        mut poll: impl FnMut(Instant, &mut Family) -> Result<Option<T>>,
        mut between: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        loop {
            let revision = self.relatives.revision();
            if let Some(output) = self.relatives.update(|family| poll(os::now(), family))? {
                return Ok(output);
            }
            between()?;
            self.relatives.await_change(revision, period);
        }
    }

    /// Waits for up to `limit` until `find` finds something in what is known.
    pub fn await_replica<T>(&self, limit: Duration, find: impl Fn(&Replica) -> Option<T>) -> Option<T> {
        let mut deadline = Deadline::after(os::now(), limit);
        let poll = |now, family: &mut Family| {
            let found = find(family.replica(self.id));
            Ok((found.is_some() || deadline.has_passed(now)).then_some(found))
        };
        self.await_machine(Settings::INTERRUPT_PERIOD, poll, || Ok(())).ok()?
    }

    /// Names the rank that holds up this rank's present call, for a thread that has waited `timeout` for that call.
    /// It fails nothing. `None` if no call is waiting.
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
        let poll = |now, family: &mut Family| match search.poll(now, family, self.id) {
            LateRank::Pending => Ok(None),
            LateRank::Nobody => Ok(Some(None)),
            LateRank::Named(error) => Ok(Some(Some(error))),
        };
        self.await_machine(Timers::ANSWER_POLL, poll, || Ok(())).ok()?
    }
}
