//! Decides whether a stalled call can still finish, and which rank to name if it cannot.
//!
//! One fact carries the reasoning: no rank finishes a collective before every rank has entered it.

use std::fmt::Display;
use std::time::Duration;

use super::{Control, Gone, Knowledge, Note, Peer, UNNUMBERED, collectives};
use crate::{Error, ErrorKind, Result};

/// How long a call stalls after a rank is lost before we ask whether that rank can have finished it.
const SUSPICION: Duration = Duration::from_millis(50);
/// How long a call that may yet finish is given once something else has gone wrong.
const GRACE: Duration = Duration::from_secs(2);

const SILENT: &str = "does not answer: it is stopped or cannot be reached";

/// A call that can do nothing until a peer acts.
pub struct Stalled<'a> {
    pub number: u64,
    pub waited: Duration,
    /// The count of alarms as it stood before the call last looked at its links.
    pub alarms: u64,
    /// Whether the call waits on this peer, and has everything that the peer ever sent.
    pub starved_by: &'a dyn Fn(usize) -> bool,
}

/// The probe that a stalled call has sent, and how long it had waited by then.
#[derive(Default)]
pub struct Inquiry(Option<(u64, Duration)>);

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
        let missed = |&(peer, gone): &(usize, &Gone)| {
            let (Gone::Left { completed: last } | Gone::Lost { entered: last }) = *gone;
            is_collective && call.number > last || (call.starved_by)(peer)
        };
        if let Some((peer, gone)) = knowledge.departures().filter(missed).min_by_key(|(_, gone)| gone.is_orderly()) {
            return Err(gone.error(peer));
        }
        let Some(lost) = (call.waited > SUSPICION).then(|| knowledge.lost()).flatten() else { return Ok(()) };
        if !is_collective {
            return Err(lost);
        }
        // The lost rank may just have exited after this very collective, but only if all have entered it.
        let Some((round, asked)) = inquiry.0 else {
            drop(knowledge);
            inquiry.0 = Some((self.probe(), call.waited));
            return Ok(());
        };
        let is_outside = |peer: &Peer| match peer.status.round >= round {
            true => peer.status.entered < call.number,
            false => call.waited > asked + GRACE,
        };
        if self.present(&knowledge).any(|(_, peer)| is_outside(peer)) { Err(lost) } else { Ok(()) }
    }

    /// Asks every rank where it is, and names the one that held up a call which reached its deadline.
    /// Every rank reasons from the same answers, so all name the same rank.
    pub fn timed_out(&self, number: u64, awaited: Option<usize>) -> Error {
        self.set_awaited(awaited);
        let round = self.probe();
        let first = |knowledge: &Knowledge, test: &dyn Fn(&Peer) -> bool| {
            self.present(knowledge).find(|(_, peer)| test(peer)).map(|(rank, _)| rank)
        };
        let silent = |knowledge: &Knowledge| first(knowledge, &|peer| peer.status.round < round);
        let knowledge =
            self.await_knowledge(self.patience(), |knowledge| silent(knowledge).is_none() || self.failure().is_some());
        let blame = |rank, what: &dyn Display| self.overdue(rank, what);
        if let Some(rank) = silent(&knowledge) {
            return blame(rank, &SILENT);
        }
        let is_collective = number != UNNUMBERED;
        let outside = first(&knowledge, &|peer| is_collective && peer.status.entered < number);
        let inside = first(&knowledge, &|peer| peer.status.entered == number && peer.status.awaited.is_none());
        let Some(suspect) = outside.or(inside).or(awaited) else { return blame(self.world.rank, &"did not finish") };

        // The suspect may itself be waiting, as in a pipeline of sends.
        let next =
            |rank: usize| if rank == self.world.rank { awaited } else { knowledge.peers.get(rank)?.status.awaited };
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

    /// Corrects a timeout that came as `members` were making a new communicator. The rank that it names may only
    /// have been waiting for a stopped one, which this communicator's lines can tell.
    pub fn second_opinion(&self, error: Error, members: &[usize]) -> Error {
        if error.kind() != ErrorKind::Timeout {
            return error;
        }
        let round = self.probe();
        let silent = |knowledge: &Knowledge| {
            let is_silent = |(rank, peer): &(usize, &Peer)| members.contains(rank) && peer.status.round < round;
            self.present(knowledge).find(is_silent).map(|(rank, _)| rank)
        };
        let knowledge = self.await_knowledge(self.patience(), |knowledge| silent(knowledge).is_none());
        silent(&knowledge).map_or(error, |rank| self.overdue(rank, &SILENT))
    }

    /// How long a running rank may take to answer a probe on a busy host.
    fn patience(&self) -> Duration {
        Duration::from_millis(500 + 4 * self.world.ranks as u64)
    }

    fn overdue(&self, rank: usize, what: &dyn Display) -> Error {
        Error::of_rank(ErrorKind::Timeout, rank, format_args!("{what} (timed out after {:?})", self.settings.timeout))
    }

    fn probe(&self) -> u64 {
        let mut knowledge = self.knowledge();
        knowledge.probes += 1;
        let round = knowledge.probes;
        drop(knowledge);
        self.tell_all(&Note::Probe { round });
        round
    }

    fn present<'a>(&self, knowledge: &'a Knowledge) -> impl Iterator<Item = (usize, &'a Peer)> + use<'a> {
        let rank = self.world.rank;
        knowledge.peers.iter().enumerate().filter(move |(other, peer)| *other != rank && peer.gone.is_none())
    }
}

impl Knowledge {
    fn departures(&self) -> impl Iterator<Item = (usize, &Gone)> {
        self.peers.iter().enumerate().filter_map(|(rank, peer)| Some((rank, peer.gone.as_ref()?)))
    }

    /// Names the first rank that went without closing its communicator, if any did.
    pub fn lost(&self) -> Option<Error> {
        self.departures().find(|(_, gone)| !gone.is_orderly()).map(|(rank, gone)| gone.error(rank))
    }

    /// Says how `rank` went, if it has.
    pub fn departure(&self, rank: usize) -> Option<Error> {
        self.peers[rank].gone.as_ref().map(|gone| gone.error(rank))
    }
}

impl Gone {
    fn is_orderly(&self) -> bool {
        matches!(self, Self::Left { .. })
    }

    fn error(&self, rank: usize) -> Error {
        match *self {
            Self::Left { completed } => {
                let predicate = format!("left: it closed its communicator after {}", collectives(completed));
                Error::of_rank(ErrorKind::RankLeft, rank, predicate)
            }
            Self::Lost { .. } => Error::of_rank(
                ErrorKind::RankLost,
                rank,
                "is lost: its process died, or exited without closing its communicator",
            ),
        }
    }
}
