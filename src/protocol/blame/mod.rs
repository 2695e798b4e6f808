//! Finds the rank that holds up a wait, from the answers to the wait's probes. Every rank reasons from the same answers,
//! so all name the same rank.
//!
//! A rank that has not made a call may be waiting itself, in this communicator or in a related one. So each chain of
//! waits is followed to its end. A chain may leave the communicator, so its ranks go by their *original* numbers, which
//! they had in the join.

mod errors;
mod searches;

use std::time::Duration;

pub use self::searches::{CycleSearch, LateRank, LateRankSearch};
use super::census::Whereabouts;
use super::family::{CommunicatorId, Family};
use super::probing::ProbeNumbers;
use super::progress::UNNUMBERED;
use super::replica::Replica;
use crate::Error;

/// How a chain of waits ends. The earlier a variant, the surer it is to be the cause.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ChainEnd {
    /// Large packets are lost between these two ranks.
    LargePacketsLost { low: usize, high: usize },
    /// The `sender` has finished this collective, and what it sent has not reached the `waiter`. Unlike the ranks in the
    /// other variants, both have their numbers in this communicator.
    DataLost { waiter: usize, sender: usize },
    /// This rank answers, waits for nobody, and moves no data.
    Idle(usize),
    /// This rank has answered neither probe.
    Silent(usize),
    /// This rank answered the first probe, and has not answered the second.
    FellSilent(usize),
    /// Each of these ranks waits for the next, and the last waits for the first.
    Cycle(Vec<usize>),
    /// This rank has moved data, so the wait may yet end.
    Moving(usize),
}

/// A waiting call, with the answers to its two probes.
pub(super) struct Evidence<'a> {
    pub family: &'a Family,
    pub id: CommunicatorId,
    pub probes: ProbeNumbers,
    /// The number of the collective, or [`UNNUMBERED`] for any other call.
    pub number: u64,
    /// A peer that the call waits for, by its number in the communicator.
    pub awaited: Option<usize>,
    /// How long the call has waited, for the error's message.
    pub timeout: Duration,
}

impl Evidence<'_> {
    /// The error with which the call ends, or `None` if the call waits behind data that is still moving.
    pub fn verdict(&self) -> Option<Error> {
        match self.likeliest_end() {
            Some(ChainEnd::Moving(_)) => None,
            Some(end) => Some(self.describe(end)),
            None => Some(self.timeout_error(self.own_original(), "did not finish")),
        }
    }

    /// Follows the chains that may hold up the call, and returns the end that is most likely the cause.
    fn likeliest_end(&self) -> Option<ChainEnd> {
        let replica = self.replica();
        // A collective needs every rank, so any rank that has not entered it starts a chain too.
        let outside = replica.present().iter().filter(|&rank| self.has_yet_to_enter(rank));
        let starts = outside.chain(self.start_of_own_chain());
        let ends: Vec<_> = starts.map(|rank| self.follow(replica.lineage.original_of(rank))).collect();
        let Some(surest) = ends.iter().min() else { return self.silent_member().map(ChainEnd::Silent) };
        // Where a rank still moves, ranks that look deadlocked may only have been caught between two messages.
        if let ChainEnd::Cycle(_) = surest
            && let Some(moving) = ends.iter().find(|end| matches!(end, ChainEnd::Moving(_)))
        {
            return Some(moving.clone());
        }
        Some(surest.clone())
    }

    /// The member at which the chain of this call's own wait starts, if the call waits for a known peer.
    fn start_of_own_chain(&self) -> Option<usize> {
        let awaited = self.awaited?;
        Some(if self.is_beside_collective() { awaited } else { self.replica().rank() })
    }

    /// Follows the waits from the rank that joined as `start`, until they end or come round again.
    fn follow(&self, start: usize) -> ChainEnd {
        let ProbeNumbers { half_way, last } = self.probes;
        let mut chain = vec![start];
        let mut original = start;
        loop {
            let whereabouts = self.whereabouts(original);
            if !whereabouts.has_answered(half_way) {
                return ChainEnd::Silent(original);
            }
            if original != self.own_original() && whereabouts.has_moved_since(half_way) {
                return ChainEnd::Moving(original);
            }
            let has_answered = whereabouts.has_answered(last);
            // An answer can be queued behind the very data that is moving.
            if !has_answered && self.has_any_peer_moved() {
                return ChainEnd::Moving(original);
            }
            let Some(next) = self.awaited_by(original) else {
                if !has_answered {
                    return ChainEnd::FellSilent(original);
                }
                return self.lost_data(&chain).unwrap_or(ChainEnd::Idle(original));
            };
            if has_answered && whereabouts.loses_large_packets && self.has_answered_last_probe(next) {
                return ChainEnd::LargePacketsLost { low: original.min(next), high: original.max(next) };
            }
            if let Some(first) = chain.iter().position(|&earlier| earlier == next) {
                return self.end_in_cycle(chain.split_off(first));
            }
            chain.push(next);
            original = next;
        }
    }

    /// Ranks that wait for each other are in a deadlock only if all of them still answer.
    fn end_in_cycle(&self, cycle: Vec<usize>) -> ChainEnd {
        match cycle.iter().find(|&&original| !self.has_answered_last_probe(original)) {
            Some(&silent) => ChainEnd::FellSilent(silent),
            None => ChainEnd::Cycle(cycle),
        }
    }

    /// Finds whether the last rank of `chain` has finished the collective in which the rank before it still waits.
    fn lost_data(&self, chain: &[usize]) -> Option<ChainEnd> {
        let &[waiter, sender] = chain.last_chunk()?;
        let wait = self.whereabouts(waiter).wait?;
        if wait.communicator != self.id || wait.number == UNNUMBERED {
            return None;
        }
        let replica = self.replica();
        let waiter = replica.lineage.rank_of(waiter)?;
        let sender = replica.lineage.rank_of(sender)?;
        let has_finished = replica.status(sender).completed >= wait.number;
        has_finished.then_some(ChainEnd::DataLost { waiter, sender })
    }

    /// The rank that `original` waits for.
    fn awaited_by(&self, original: usize) -> Option<usize> {
        // This rank's answer may be about another of its threads, but it is this call that matters.
        if original == self.own_original() && !self.is_beside_collective() {
            return self.awaited.map(|rank| self.replica().lineage.original_of(rank));
        }
        self.whereabouts(original).wait.map(|wait| wait.awaited)
    }

    /// Whether this call is a send or a receive, while another thread of this rank waits in a collective. A chain that
    /// comes back to this rank is then held up by that collective, and not by this call.
    fn is_beside_collective(&self) -> bool {
        let main_wait = self.whereabouts(self.own_original()).wait;
        !self.is_collective() && main_wait.is_some_and(|wait| wait.number != UNNUMBERED)
    }

    fn is_collective(&self) -> bool {
        self.number != UNNUMBERED
    }

    /// Whether this call is a collective that the member `rank` has not entered.
    fn has_yet_to_enter(&self, rank: usize) -> bool {
        self.is_collective() && self.replica().status(rank).entered < self.number
    }

    /// The original number of the first peer that has not answered the last probe.
    fn silent_member(&self) -> Option<usize> {
        self.present_originals().find(|&original| !self.has_answered_last_probe(original))
    }

    fn has_any_peer_moved(&self) -> bool {
        self.present_originals().any(|original| self.whereabouts(original).has_moved_since(self.probes.half_way))
    }

    fn has_answered_last_probe(&self, original: usize) -> bool {
        self.whereabouts(original).has_answered(self.probes.last)
    }

    /// The original numbers of the peers that have not gone.
    fn present_originals(&self) -> impl Iterator<Item = usize> {
        let replica = self.replica();
        replica.present().iter().map(|rank| replica.lineage.original_of(rank))
    }

    fn own_original(&self) -> usize {
        let replica = self.replica();
        replica.lineage.original_of(replica.rank())
    }

    fn whereabouts(&self, original: usize) -> Whereabouts {
        self.family.census().whereabouts(original)
    }

    fn replica(&self) -> &Replica {
        self.family.replica(self.id)
    }
}
