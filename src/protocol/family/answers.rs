//! This rank's part in the [census](crate::protocol::census): it keeps track of its long waits, starts probes, and
//! answers them.

use std::time::Instant;

use super::{CommunicatorId, Family};
use crate::protocol::census::{Census, CensusMessage, Wait, Whereabouts};
use crate::protocol::overlay::ControlDelivery;
use crate::protocol::progress::UNNUMBERED;

/// A long wait, with the thread that is in it.
pub(super) struct ThreadWait {
    thread: usize,
    wait: Wait,
}

impl ThreadWait {
    fn is_of(&self, thread: usize, id: CommunicatorId) -> bool {
        self.thread == thread && self.wait.communicator == id
    }
}

impl Family {
    /// Records that `thread` has long been in `wait` on the communicator `id`, or with `None`, that its wait has ended.
    pub fn set_wait(&mut self, thread: usize, id: CommunicatorId, wait: Option<Wait>) {
        self.waits.retain(|known| !known.is_of(thread, id));
        if let Some(wait) = wait {
            debug_assert_eq!(wait.communicator, id);
            self.waits.push(ThreadWait { thread, wait });
        }
    }

    /// Whether `thread` is in a long wait on the communicator `id`.
    pub fn is_waiting(&self, thread: usize, id: CommunicatorId) -> bool {
        self.waits.iter().any(|known| known.is_of(thread, id))
    }

    /// The wait that most likely holds this rank up, among the waits that pass `filter`. A send or a receive may have
    /// been left to wait in the background, so a collective comes first, and then the latest wait.
    pub(in crate::protocol) fn main_wait(&self, filter: impl Fn(&Wait) -> bool) -> Option<Wait> {
        let latest_first = self.waits.iter().rev().map(|known| known.wait).filter(filter);
        latest_first.min_by_key(|wait| wait.number == UNNUMBERED)
    }

    pub(in crate::protocol) fn census(&self) -> &Census {
        &self.census
    }

    /// A number that grows whenever a call of this rank's makes progress in any communicator.
    pub(super) fn steps(&self) -> u64 {
        let open_steps: u64 = self.communicators.values().map(|replica| replica.progress.steps()).sum();
        self.closed_steps + open_steps
    }

    /// Has every rank answer a probe whose number is above `after`, and returns that number. The caller has wanted
    /// the probe since the time `due`.
    pub(in crate::protocol) fn probe(&mut self, now: Instant, id: CommunicatorId, after: u64, due: Instant) -> u64 {
        let latest = self.census.latest_probe();
        // Ranks reach their deadlines together and every answer goes to all, so a probe that has only just begun serves.
        // Its age is taken at `due`, since that very probe may have kept the caller waiting for the family's lock.
        let can_reuse = latest > after && self.census.is_fresh(due.min(now), self.replica(id).timers.answer / 8);
        if !can_reuse {
            self.census.publish(now, CensusMessage::Probe { number: latest.saturating_add(1) });
            self.answer_if_probed_since(now, latest);
        }
        self.census.latest_probe()
    }

    /// Records another rank's probe or answer, and answers a probe that is new.
    pub fn hear_census(&mut self, now: Instant, message: CensusMessage) {
        let latest = self.census.latest_probe();
        match self.delivery {
            ControlDelivery::Relayed => self.census.publish(now, message),
            ControlDelivery::Direct => _ = self.census.merge(now, message),
        }
        self.answer_if_probed_since(now, latest);
    }

    /// Answers the latest probe, unless that is still the probe with the number `earlier`. The answer is this rank's
    /// whereabouts, and its status in each communicator.
    fn answer_if_probed_since(&mut self, now: Instant, earlier: u64) {
        let probe = self.census.latest_probe();
        if probe == earlier {
            return;
        }
        let last_answer = self.census.whereabouts(self.original);
        let steps = self.steps();
        let has_moved = steps != self.reported_steps;
        self.reported_steps = steps;
        let wait = self.main_wait(|_| true);
        let whereabouts = Whereabouts {
            probe,
            moved_after: if has_moved { last_answer.probe } else { last_answer.moved_after },
            wait,
            loses_large_packets: wait.is_some_and(|wait| self.loses_large_packets(now, wait)),
        };
        self.census.publish(now, CensusMessage::Answer { original: self.original, whereabouts });
        for id in self.ids() {
            self.replica_mut(id).report_status(probe);
        }
    }

    /// Whether the path to the peer that `wait` is for loses large packets.
    fn loses_large_packets(&self, now: Instant, wait: Wait) -> bool {
        let replica = self.replica(wait.communicator);
        replica.lineage.rank_of(wait.awaited).is_some_and(|peer| replica.loses_large_packets(now, peer))
    }
}
