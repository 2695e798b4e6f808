//! Decides whether a stalled call can still finish, and which rank to name if it cannot.
//!
//! One fact carries the reasoning: no rank finishes a collective before every rank has entered it.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use super::knowledge::Knowledge;
use super::message::{ControlMessage, PathFault};
use super::rank_set::RankSet;
use super::state::{Control, UNNUMBERED};
use crate::os::lock;
use crate::{Error, ErrorKind, Result};

/// How long a send or a receive may stall once any rank is lost.
const SUSPICION: Duration = Duration::from_millis(50);
/// How long a call that may yet finish is given once something else has gone wrong.
const GRACE: Duration = Duration::from_secs(2);
/// How long a rank that has failed elsewhere has to come back to a call that waits for it.
const RETURN: Duration = Duration::from_millis(500);
/// How long the control channel is given to explain why a data connection ended.
const EXPLANATION: Duration = Duration::from_millis(100);

const SILENT: &str = "does not answer: it is stopped or cannot be reached";
const MTU: &str = "check that the MTU of both hosts is no larger than that of the switches between them";

/// A call that can do nothing until a peer acts.
pub struct Stalled<'a> {
    pub number: u64,
    pub waited: Duration,
    /// The count of alarms as it stood before the call last looked at its links.
    pub alarms: u64,
    /// The peers that the call waits on.
    pub awaited: RankSet,
    /// Whether the call has everything that this peer ever sent.
    pub is_drained: &'a dyn Fn(usize) -> bool,
}

/// What a stalled call has asked and seen. Times are how long it had waited by then.
#[derive(Default)]
pub struct Inquiry {
    /// The probe that it sent because a rank was lost.
    after_loss: Option<(u64, Duration)>,
    /// The rank and the version of an absence that holds it up.
    absence: Option<((usize, u64), Duration)>,
    /// When it first waited on a peer that had gone.
    departed: Option<Duration>,
    /// The probe that it sent half-way to its deadline.
    half_way: Option<u64>,
    /// When its deadline was last put off.
    extended: Duration,
}

impl Control {
    /// Fails if the alarms so far mean that the call will never finish.
    pub fn examine(&self, call: &Stalled<'_>, inquiry: &mut Inquiry) -> Result<()> {
        if let Some(failure) = self.failure().filter(|_| call.waited > GRACE) {
            return Err(failure);
        }
        let knowledge = self.knowledge();
        // A rank that went since then may have sent what the call needs.
        if self.alarms() != call.alarms {
            return Ok(());
        }
        let is_collective = call.number != UNNUMBERED;
        // What a departed peer sent may still be on its way, unless the path has been cut since.
        if !knowledge.present().includes(&call.awaited) {
            inquiry.departed.get_or_insert(call.waited);
        }
        let is_overdue = inquiry.departed.is_some_and(|since| call.waited > since + self.settings.host_timeout);
        let missed = knowledge.departures().filter_map(|(departure, ranks)| {
            let is_too_late = is_collective && call.number > departure.last_collective();
            let is_missed =
                |&peer: &usize| is_too_late || call.awaited.contains(peer) && (is_overdue || (call.is_drained)(peer));
            Some((departure, ranks.iter().find(is_missed)?))
        });
        if let Some((departure, peer)) = missed.min_by_key(|(departure, _)| !departure.is_loss()) {
            return Err(departure.error(peer));
        }
        self.examine_absences(&knowledge, call, inquiry)?;
        let Some(lost) = (call.waited > SUSPICION).then(|| knowledge.lost()).flatten() else { return Ok(()) };
        if !is_collective {
            return Err(lost);
        }
        // The lost rank may just have exited after this very collective, but only if all have entered it. Those that
        // had not would have said so, unless they are stopped.
        match inquiry.after_loss {
            None if call.waited > GRACE => {
                drop(knowledge);
                inquiry.after_loss = Some((self.probe(0), call.waited));
                Ok(())
            }
            Some((round, asked)) if call.waited > asked + self.patience() && !silent(&knowledge, round).is_empty() => {
                Err(lost)
            }
            _ => Ok(()),
        }
    }

    fn examine_absences(&self, knowledge: &Knowledge, call: &Stalled<'_>, inquiry: &mut Inquiry) -> Result<()> {
        let found = knowledge.absences().find_map(|(rank, absence)| {
            let is_needed =
                if call.number == UNNUMBERED { call.awaited.contains(rank) } else { call.number > absence.entered };
            Some(((rank, absence.version), absence.cause.filter(|_| is_needed && rank != self.world.rank)?))
        });
        let Some((key, cause)) = found else { return Ok(()) };
        inquiry.absence.take_if(|(seen, _)| *seen != key);
        let (_, since) = *inquiry.absence.get_or_insert((key, call.waited));
        if call.waited > since + RETURN { Err(self.absence_error(key.0, cause)) } else { Ok(()) }
    }

    /// Fails at a stalled call's deadline, unless it waits behind data that is still moving. Otherwise returns the
    /// value of `waited` at which to ask again.
    pub fn check_deadline(
        &self,
        number: u64,
        awaited: Option<usize>,
        waited: Duration,
        inquiry: &mut Inquiry,
    ) -> Result<Duration> {
        let (timeout, elapsed) = (self.settings.timeout, waited - inquiry.extended);
        if elapsed < timeout / 2 {
            return Ok(inquiry.extended + timeout / 2);
        }
        let half_way = *inquiry.half_way.get_or_insert_with(|| {
            lock(&self.path_test).wanted = awaited;
            self.probe(0)
        });
        if elapsed < timeout {
            return Ok(inquiry.extended + timeout);
        }
        self.set_awaited(awaited);
        let round = self.probe(half_way);
        let knowledge = self.await_answers(round);
        if !waits_behind_data(&knowledge, awaited, half_way, round) {
            return Err(self.blame(&knowledge, round, number, awaited, timeout));
        }
        (inquiry.half_way, inquiry.extended) = (None, waited);
        self.note_extension();
        Ok(waited)
    }

    /// Asks every rank where it is, and names the one that held up a call which reached its deadline.
    pub fn timed_out(&self, number: u64, awaited: Option<usize>) -> Error {
        self.set_awaited(awaited);
        let round = self.probe(0);
        self.blame(&self.await_answers(round), round, number, awaited, self.settings.timeout)
    }

    /// Names the rank that holds up this rank's present call, for a thread that has waited `timeout` for that call.
    /// It fails nothing. `None` if no call is waiting.
    #[allow(dead_code)]
    pub fn late_rank(&self, timeout: Duration) -> Option<Error> {
        let own = self.own_progress();
        let number = if own.entered > own.completed { own.entered } else { own.awaited.and(Some(UNNUMBERED))? };
        let round = self.probe(0);
        let error = self.blame(&self.await_answers(round), round, number, own.awaited, timeout);
        (error.rank() != Some(self.world.rank) || own.awaited.is_some()).then_some(error)
    }

    /// Every rank reasons from the same answers, so all name the same rank.
    fn blame(
        &self,
        knowledge: &Knowledge,
        round: u64,
        number: u64,
        awaited: Option<usize>,
        timeout: Duration,
    ) -> Error {
        let blame = |rank, what: &dyn Display| overdue(rank, what, timeout);
        if let Some(rank) = silent(knowledge, round).first() {
            return blame(rank, &SILENT);
        }
        let statuses = (0..self.world.ranks).map(|rank| (rank, knowledge.status(rank)));
        let mut blocked = statuses.filter(|(_, status)| status.round >= round && status.loses_large_packets);
        if let Some((rank, peer)) = blocked.find_map(|(rank, status)| Some((rank, status.awaited?))) {
            let (low, high) = (rank.min(peer), rank.max(peer));
            return blame(high, &format_args!("and rank {low} can exchange small packets but not large ones: {MTU}"));
        }
        let first = |test: &dyn Fn(u64, Option<usize>) -> bool| {
            knowledge
                .present()
                .iter()
                .find(|&rank| test(knowledge.status(rank).entered, knowledge.status(rank).awaited))
        };
        let outside = first(&|entered, _| number != UNNUMBERED && entered < number);
        let inside = first(&|entered, awaited| entered == number && awaited.is_none());
        let Some(suspect) = outside.or(inside).or(awaited) else { return blame(self.world.rank, &"did not finish") };

        // The suspect may itself be waiting, as in a pipeline of sends.
        let next = |rank: usize| if rank == self.world.rank { awaited } else { knowledge.status(rank).awaited };
        let (mut chain, mut last) = (vec![suspect], suspect);
        while let Some(rank) = next(last) {
            if let Some(start) = chain.iter().position(|&earlier| earlier == rank) {
                let mut cycle = chain.split_off(start);
                cycle.sort_unstable();
                return blame(cycle[0], &format_args!("is in a deadlock: ranks {cycle:?} wait for each other"));
            }
            chain.push(rank);
            last = rank;
        }
        match Some(last) {
            rank if rank == outside => blame(last, &format_args!("is running but has not called collective {number}")),
            rank if rank == inside => blame(last, &format_args!("is stuck inside collective {number}")),
            _ => blame(last, &"has not made the matching call"),
        }
    }

    /// Says why the data connection to `peer` ended with `cause`: the peer has gone, or only the connection has.
    pub fn explain_broken_link(&self, peer: usize, cause: &io::Error) -> Error {
        let explanation = |knowledge: &Knowledge| knowledge.departure(peer).or_else(|| self.failure());
        let await_explanation = |limit| explanation(&self.await_knowledge(limit, |known| explanation(known).is_some()));
        let (rank, error) = (self.world.rank, self.broken_connection(peer, cause));
        // Only this end can see that bytes were altered.
        if cause.kind() == io::ErrorKind::InvalidData {
            return error;
        }
        let ask_peer = || {
            let path = PathFault { by: rank, to: peer, is_lasting: false };
            self.publish(ControlMessage::PathFault { path, error: (&error).into() });
            await_explanation(self.patience())
        };
        let unexplained = format_args!("is lost: it does not answer, and its connection to rank {rank} ended: {cause}");
        (await_explanation(EXPLANATION).or_else(ask_peer))
            .unwrap_or_else(|| Error::of_rank(ErrorKind::RankLost, peer, unexplained))
    }

    /// The failure if the connection to `peer` has ended with `cause`, and both are alive. Both ends word it alike.
    pub fn broken_connection(&self, peer: usize, cause: &io::Error) -> Error {
        let (low, high) = (self.world.rank.min(peer), self.world.rank.max(peer));
        let (kind, what) = match cause.kind() {
            io::ErrorKind::InvalidData => (ErrorKind::Protocol, format!("carried bad data: {cause}")),
            io::ErrorKind::UnexpectedEof => (ErrorKind::RankLost, "was closed, though both are alive".into()),
            _ if crate::os::is_reset(cause) => (ErrorKind::RankLost, "was reset, though both are alive".into()),
            _ => (ErrorKind::RankLost, format!("went silent, though both are alive: check the route, and {MTU}")),
        };
        let error = Error::new(kind, format_args!("the connection between rank {low} and rank {high} {what}"));
        error.blaming(if kind == ErrorKind::Protocol { self.world.rank } else { high })
    }

    /// The ranks that do not answer now.
    pub fn silent_ranks(&self) -> RankSet {
        let round = self.probe(0);
        silent(&self.await_knowledge(self.patience(), |knowledge| silent(knowledge, round).is_empty()), round)
    }

    /// Corrects a timeout that came as `members` were making a new communicator. The rank that it names may only
    /// have been waiting for a stopped one, which this communicator can tell.
    pub fn second_opinion(&self, error: Error, members: &[usize]) -> Error {
        if error.kind() != ErrorKind::Timeout {
            return error;
        }
        self.silent_ranks()
            .iter()
            .find(|rank| members.contains(rank))
            .map_or(error, |rank| overdue(rank, &SILENT, self.settings.timeout))
    }

    /// How long a running rank may take to answer on a busy host.
    pub fn patience(&self) -> Duration {
        Duration::from_millis(500 + 4 * self.world.ranks as u64)
    }

    /// Has every rank report its status, and returns the round, which is later than `after`. Ranks reach their
    /// deadlines together and every answer goes to all, so a round that has only just begun serves.
    fn probe(&self, after: u64) -> u64 {
        self.update(|knowledge| {
            if knowledge.round() <= after || crate::os::now() - *lock(&self.probed_at) > self.patience() / 8 {
                knowledge.publish(ControlMessage::Probe { round: knowledge.round() + 1 });
            }
            knowledge.round()
        })
    }

    fn await_answers(&self, round: u64) -> std::sync::MutexGuard<'_, Knowledge> {
        self.await_knowledge(self.patience(), |knowledge| {
            silent(knowledge, round).is_empty() || self.failure().is_some()
        })
    }
}

fn overdue(rank: usize, what: &dyn Display, timeout: Duration) -> Error {
    Error::of_rank(ErrorKind::Timeout, rank, format_args!("{what} (timed out after {timeout:?})"))
}

fn silent(knowledge: &Knowledge, round: u64) -> RankSet {
    knowledge.present().iter().filter(|&rank| knowledge.status(rank).round < round).collect()
}

/// Whether the chain of waits from `awaited` leads to a rank that has moved data since round `half_way`.
fn waits_behind_data(knowledge: &Knowledge, awaited: Option<usize>, half_way: u64, round: u64) -> bool {
    let (present, has_moved) = (knowledge.present(), |rank| knowledge.status(rank).moved_after >= half_way);
    let chain = std::iter::successors(awaited, |&rank| knowledge.status(rank).awaited);
    // An answer can be queued behind the very data that is moving.
    let is_lagging = |rank| (half_way..round).contains(&knowledge.status(rank).round) && present.iter().any(has_moved);
    chain.take(present.iter().count()).any(|rank| present.contains(rank) && (has_moved(rank) || is_lagging(rank)))
}
