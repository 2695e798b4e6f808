//! Names the rank that a wait is down to, from the answers to its probes. Every rank reasons from the same answers, so
//! all name the same rank.
//!
//! A rank that has not made a call may be waiting itself, in this communicator or in a related one. So each chain of
//! waits is followed to its end. Ranks go by their numbers in the join, since a chain may leave the communicator.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::census::{Probed, Probing, Rounds, Whereabouts};
use super::family::{CommunicatorId, Family};
use super::peer::{Ending, MTU};
use super::progress::UNNUMBERED;
use super::replica::Replica;
use super::timers::Timers;
use crate::{Error, ErrorKind};

const SILENT: &str = "does not answer: it is stopped or cannot be reached";

/// How a chain of waits ends. The earlier a variant, the surer it is to be the cause.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    /// Large packets are lost between these two.
    LargePacketsLost([usize; 2]),
    /// The `sender` has finished this collective, and what it sent has not reached the `waiter`. Both are numbered as in
    /// this communicator.
    DataLost { waiter: usize, sender: usize },
    /// It answers, waits for nobody, and moves no data.
    Idle(usize),
    /// It has answered neither probe.
    Silent(usize),
    /// It was idle at the first probe, and has not answered the second.
    FellSilent(usize),
    /// These wait for each other, each for the next.
    Cycle(Vec<usize>),
    /// A rank on it has moved data, so the wait may yet end.
    Moving(usize),
}

/// One call's view of the answers.
pub(super) struct Evidence<'a> {
    pub family: &'a Family,
    pub id: CommunicatorId,
    pub rounds: Rounds,
    pub number: u64,
    /// A peer that the call waits for.
    pub awaited: Option<usize>,
    /// How long the call has waited, for the message.
    pub timeout: Duration,
}

/// Names the rank that holds up this rank's present call on `id`, for a thread that has waited `timeout` for that call
/// and polls this with a `probing` of no length. Gives `Some(None)` if no call is waiting.
pub fn name_late_rank(
    now: Instant,
    family: &mut Family,
    id: CommunicatorId,
    probing: &mut Probing,
    awaited: Option<usize>,
    timeout: Duration,
) -> Option<Option<Error>> {
    let Probed::Answered(rounds) = probing.poll(now, family, id) else { return None };
    let replica = family.replica(id);
    let wait = family.main_wait(|wait| wait.communicator == id);
    let number = match (awaited, replica.progress.entered()) {
        (None, entered) if entered > replica.progress.completed() => entered,
        _ => UNNUMBERED,
    };
    let awaited = awaited.or_else(|| replica.lineage.rank_of(wait?.awaited));
    let evidence = Evidence { family, id, rounds, number, awaited, timeout };
    Some(evidence.likeliest_end().map(|end| evidence.describe(end)))
}

/// Looks, ever more rarely, for whether a send or a receive waits on ranks that wait on this one.
pub struct CycleSearch {
    probing: Probing,
    period: Duration,
}

impl CycleSearch {
    pub fn new(now: Instant) -> Self {
        let period = Timers::CYCLE_SEARCH.start;
        Self { probing: Probing::new(now, period), period }
    }

    /// Says whether it has found that.
    pub fn poll(&mut self, now: Instant, family: &mut Family, id: CommunicatorId, awaited: usize) -> bool {
        let Probed::Answered(rounds) = self.probing.poll(now, family, id) else { return false };
        let evidence =
            Evidence { family, id, rounds, number: UNNUMBERED, awaited: Some(awaited), timeout: self.period };
        self.period = (2 * self.period).min(Timers::CYCLE_SEARCH.end);
        self.probing = Probing::new(now, self.period);
        matches!(evidence.likeliest_end(), Some(End::Cycle(_)))
    }
}

impl Evidence<'_> {
    /// The error with which the call ends, or `None` if it waits behind data that is still moving.
    pub fn verdict(&self) -> Option<Error> {
        match self.likeliest_end() {
            Some(End::Moving(_)) => None,
            Some(end) => Some(self.describe(end)),
            None => Some(self.name(self.own(), &"did not finish")),
        }
    }

    fn replica(&self) -> &Replica {
        self.family.replica(self.id)
    }

    fn own(&self) -> usize {
        self.replica().lineage.members[self.replica().world.rank]
    }

    /// A collective needs every rank, so any that has not entered it is a suspect, beside this call's own chain.
    fn likeliest_end(&self) -> Option<End> {
        let replica = self.replica();
        let is_outside = |&rank: &usize| self.number != UNNUMBERED && replica.status(rank).entered < self.number;
        let outside = replica.present().iter().filter(is_outside);
        let own_chain =
            if self.is_beside_collective() { self.awaited } else { self.awaited.and(Some(replica.world.rank)) };
        let ends: Vec<_> = outside.chain(own_chain).map(|rank| self.follow(replica.lineage.members[rank])).collect();
        // Where a rank still moves, ranks that look deadlocked may only have been caught between two messages.
        let moving = ends.iter().find(|end| matches!(end, End::Moving(_))).cloned();
        match ends.into_iter().min() {
            Some(End::Cycle(_)) if moving.is_some() => moving,
            None => self.silent_member().map(End::Silent),
            end => end,
        }
    }

    fn silent_member(&self) -> Option<usize> {
        let replica = self.replica();
        let mut present = replica.present().iter().map(|rank| replica.lineage.members[rank]);
        present.find(|&original| self.whereabouts(original).round < self.rounds.last)
    }

    fn whereabouts(&self, original: usize) -> Whereabouts {
        self.family.census.whereabouts(original)
    }

    /// Whether this call is a send or a receive, while another thread of this rank waits in a collective. A chain that
    /// comes back to this rank is then held up by that collective, and not by this call.
    fn is_beside_collective(&self) -> bool {
        self.number == UNNUMBERED && self.whereabouts(self.own()).wait.is_some_and(|wait| wait.number != UNNUMBERED)
    }

    /// The rank that `original` waits for. This rank's other threads may have moved on, but this call has not.
    fn next(&self, original: usize) -> Option<usize> {
        if original == self.own() && !self.is_beside_collective() {
            return self.awaited.map(|rank| self.replica().lineage.members[rank]);
        }
        self.whereabouts(original).wait.map(|wait| wait.awaited)
    }

    fn follow(&self, start: usize) -> End {
        let Rounds { half_way, last } = self.rounds;
        let mut chain = vec![start];
        loop {
            let original = chain[chain.len() - 1];
            let whereabouts = self.whereabouts(original);
            if whereabouts.round < half_way {
                return End::Silent(original);
            }
            let has_answered = whereabouts.round >= last;
            // An answer can be queued behind the very data that is moving.
            if original != self.own() && whereabouts.moved_after >= half_way || !has_answered && self.has_any_moved() {
                return End::Moving(original);
            }
            let Some(next) = self.next(original) else {
                if !has_answered {
                    return End::FellSilent(original);
                }
                return self.lost_data(&chain).unwrap_or(End::Idle(original));
            };
            if has_answered && whereabouts.loses_large_packets && self.whereabouts(next).round >= last {
                return End::LargePacketsLost([original.min(next), original.max(next)]);
            }
            if let Some(first) = chain.iter().position(|&earlier| earlier == next) {
                let cycle = chain.split_off(first);
                let silent = cycle.iter().find(|&&original| self.whereabouts(original).round < last);
                return silent.map_or_else(|| End::Cycle(cycle.clone()), |&original| End::FellSilent(original));
            }
            chain.push(next);
        }
    }

    /// Finds whether the last rank of `chain` has finished the collective in which the rank before it still waits.
    fn lost_data(&self, chain: &[usize]) -> Option<End> {
        let &[waiter, sender] = chain.last_chunk()?;
        let wait = self.whereabouts(waiter).wait?;
        if wait.communicator != self.id || wait.number == UNNUMBERED {
            return None;
        }
        let replica = self.replica();
        let waiter = replica.lineage.rank_of(waiter)?;
        let sender = replica.lineage.rank_of(sender)?;
        (replica.status(sender).completed >= wait.number).then_some(End::DataLost { waiter, sender })
    }

    fn has_any_moved(&self) -> bool {
        let replica = self.replica();
        let mut present = replica.present().iter().map(|rank| replica.lineage.members[rank]);
        present.any(|original| self.whereabouts(original).moved_after >= self.rounds.half_way)
    }

    fn describe(&self, end: End) -> Error {
        let replica = self.replica();
        match end {
            End::LargePacketsLost(pair) => self.name_large_packets(pair),
            End::DataLost { waiter, sender } => Ending::Silent.between_live_ranks(waiter, sender),
            End::Silent(original) | End::FellSilent(original) => self.name(original, &SILENT),
            End::Cycle(cycle) => self.name_cycle(&cycle),
            End::Idle(original) | End::Moving(original) => {
                let number = self.number;
                match replica.lineage.rank_of(original).map(|rank| replica.status(rank).entered) {
                    Some(entered) if number != UNNUMBERED && entered < number => {
                        self.name(original, &format_args!("is running but has not called collective {number}"))
                    }
                    Some(entered) if entered == number => {
                        self.name(original, &format_args!("is stuck inside collective {number}"))
                    }
                    _ => self.name(original, &"has not made the matching call"),
                }
            }
        }
    }

    fn name_large_packets(&self, [low, high]: [usize; 2]) -> Error {
        let low = self.speak_of(low);
        self.name(high, &format_args!("and {low} can exchange small packets but not large ones: {MTU}"))
    }

    fn name_cycle(&self, cycle: &[usize]) -> Error {
        let replica = self.replica();
        let mut ranks: Vec<_> = cycle.iter().filter_map(|&original| replica.lineage.rank_of(original)).collect();
        let call_of = |original| self.whereabouts(original).wait.map(|wait| (wait.communicator, wait.number));
        let this_call = Some((self.id, self.number));
        // The steps of one collective cannot deadlock, so data that was sent has not arrived.
        if self.number != UNNUMBERED
            && cycle.iter().all(|&original| call_of(original) == this_call)
            && let [first, second, ..] = ranks[..]
        {
            return Ending::Silent.between_live_ranks(first, second);
        }
        ranks.sort_unstable();
        let is_outside = |&&rank: &&usize| self.number != UNNUMBERED && replica.status(rank).entered < self.number;
        let culprit = ranks.iter().find(is_outside).or(ranks.first());
        let culprit = culprit.map_or(cycle[0], |&rank| replica.lineage.members[rank]);
        let others = if ranks.len() < cycle.len() { ", and ranks of a related communicator," } else { "" };
        self.name(culprit, &format_args!("is in a deadlock: ranks {ranks:?}{others} wait for each other"))
    }

    fn speak_of(&self, original: usize) -> String {
        let lineage = &self.replica().lineage;
        lineage.rank_of(original).map_or_else(|| lineage.name_outsider(original), |rank| format!("rank {rank}"))
    }

    fn name(&self, original: usize, predicate: &dyn Display) -> Error {
        let message = format!("{} {predicate} (timed out after {:?})", self.speak_of(original), self.timeout);
        let error = Error::new(ErrorKind::Timeout, message);
        // A rank of a related communicator has no number here.
        match self.replica().lineage.rank_of(original) {
            Some(rank) => error.blaming(rank),
            None => error,
        }
    }
}
