//! Lets the survivors of a failure agree on who they are, and connect anew. No rank leads, so any may have died.
//!
//! Each survivor proposes itself to all, and waits until every rank has proposed or is gone. If a rank goes
//! while they connect, they start a new attempt. A rank that sees all connected says so before it returns, and
//! the others then keep that attempt whatever happened since, so that the survivors never part ways.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use super::Engine;
use super::bootstrap::PeerInfo;
use super::control::{Knowledge, Note, Proposal};
use crate::config::Settings;
use crate::operation::{Call, Operation};
use crate::os::Stopwatch;
use crate::{Error, ErrorKind, Result};

struct Shrinking<'a> {
    old: &'a Engine,
    attempt: u32,
    /// Ranks that may be alive but are not waited for: those that a timeout named.
    excluded: BTreeSet<usize>,
    /// The attempts that connected here, in case they turn out to have connected everywhere.
    connected: Vec<(u32, Engine)>,
}

impl Engine {
    /// Fails this communicator if it has not failed, and returns one of the ranks that call this too.
    pub fn shrink(&self) -> Result<Self> {
        if self.is_inherited() {
            self.check()?;
        }
        if self.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(Error::argument("shrink was called on this communicator already"));
        }
        let failure = self.control.abort("it is shrinking the communicator");
        let named = failure.rank().filter(|_| matches!(failure.kind(), ErrorKind::Timeout | ErrorKind::RankLost));
        let shrinking =
            Shrinking { old: self, attempt: 0, excluded: named.into_iter().collect(), connected: Vec::new() };
        shrinking.run().map_err(|error| {
            // The others need not wait for this rank any longer.
            self.control.leave();
            error.context("shrink failed")
        })
    }
}

impl Shrinking<'_> {
    fn run(mut self) -> Result<Engine> {
        let control = &self.old.control;
        loop {
            let decided = self.decided(&control.knowledge());
            if let Some(index) = decided {
                let (attempt, new) = self.connected.swap_remove(index);
                control.tell_all(&Note::Commit { attempt });
                return Ok(new);
            }
            let newest = control
                .knowledge()
                .peers
                .iter()
                .filter_map(|peer| peer.proposals.last())
                .map(|last| last.attempt)
                .max();
            self.attempt = newest.unwrap_or(0).max(self.attempt + 1);
            let Err(error) = self.try_once() else { continue };
            // Every new attempt should be one rank smaller, so more than this is a fault that will not pass.
            let is_hopeless = self.attempt as usize > 2 * control.world.ranks + 2;
            match (error.kind(), error.rank()) {
                (_, rank) if is_hopeless || rank.is_none_or(|rank| rank == control.world.rank) => return Err(error),
                (ErrorKind::Timeout, rank) => self.excluded.extend(rank),
                _ => {}
            }
        }
    }

    /// `Ok` means "look again": this attempt or an earlier one is committed, or a later one has begun.
    fn try_once(&mut self) -> Result<()> {
        let (old, attempt) = (self.old, self.attempt);
        let (card, listeners) = PeerInfo::new(old.site.as_ref(), old.settings())?;
        let Some((members, cards)) = self.gather(card)? else { return Ok(()) };
        let mut watch = || {
            let knowledge = old.control.knowledge();
            let moved_on = |peer| {
                self.has_moved_on(&knowledge, peer).then(|| Error::of_rank(ErrorKind::Aborted, peer, "began again"))
            };
            members.iter().find_map(|&peer| knowledge.departure(peer).or_else(|| moved_on(peer))).map_or(Ok(()), Err)
        };
        let new = old.connect_members(&members, &cards, listeners, &mut watch);
        let new = new.map_err(|error| old.control.second_opinion(error, &members))?;
        let agreed = new.agree(Call::bare(Operation::Join));
        self.connected.push((attempt, new));
        let as_old = |error: Error| match error.rank() {
            Some(rank) => error.blaming(members[rank.min(members.len() - 1)]),
            None => error,
        };
        agreed.map_err(|error| old.control.second_opinion(as_old(error), &members))?;
        old.control.knowledge().committed = Some(attempt);
        Ok(())
    }

    fn has_moved_on(&self, knowledge: &Knowledge, peer: usize) -> bool {
        let is_later = knowledge.peers[peer].proposals.last().is_some_and(|last| last.attempt > self.attempt);
        peer != self.old.world().rank && (is_later || self.decided(knowledge).is_some())
    }

    /// The place in `connected` of the attempt that is known to have connected everywhere.
    fn decided(&self, knowledge: &Knowledge) -> Option<usize> {
        self.connected.iter().position(|(attempt, _)| Some(*attempt) == knowledge.committed)
    }

    /// Proposes this rank, and returns the attempt's members and their cards, unless it is overtaken.
    fn gather(&mut self, card: PeerInfo) -> Result<Option<(Vec<usize>, Vec<PeerInfo>)>> {
        let (control, attempt, mut waited) = (&self.old.control, self.attempt, Stopwatch::start());
        let (world, timeout) = (control.world, control.settings.timeout);
        let own = Proposal { attempt, excluded: self.excluded.iter().copied().collect(), card };
        if !self.excluded.contains(&world.rank) {
            control.tell_all(&Note::Proposal(own.clone()));
        }
        let mut heard = 0;
        loop {
            let count = |knowledge: &Knowledge| {
                knowledge.peers.iter().map(|peer| peer.proposals.len() + usize::from(peer.gone.is_some())).sum()
            };
            let knowledge = control
                .await_knowledge(Settings::INTERRUPT_PERIOD, |knowledge| world.ranks == 1 || count(knowledge) != heard);
            heard = count(&knowledge);
            for (rank, peer) in knowledge.peers.iter().enumerate() {
                if let Some(last) = peer.proposals.last().filter(|_| !self.excluded.contains(&rank)) {
                    self.excluded.extend(&last.excluded);
                }
            }
            if self.excluded.contains(&world.rank) {
                return Err(Error::of_rank(
                    ErrorKind::Timeout,
                    world.rank,
                    "was too late, and the others go on without it",
                ));
            }
            let is_member = |rank: &usize| knowledge.peers[*rank].gone.is_none() && !self.excluded.contains(rank);
            let members: Vec<_> = (0..world.ranks).filter(is_member).collect();
            if self.decided(&knowledge).is_some() || members.iter().any(|&peer| self.has_moved_on(&knowledge, peer)) {
                return Ok(None);
            }
            let proposal = |rank: usize| match rank == world.rank {
                true => Some(&own),
                false => knowledge.peers[rank].proposals.iter().find(|proposal| proposal.attempt == attempt),
            };
            let absent: Vec<_> = members.iter().copied().filter(|&rank| proposal(rank).is_none()).collect();
            if absent.is_empty() {
                let cards =
                    members.iter().filter_map(|&rank| proposal(rank)).map(|proposal| proposal.card.clone()).collect();
                return Ok(Some((members, cards)));
            }
            drop(knowledge);
            control.check_interrupt()?;
            if waited.read() >= timeout {
                self.excluded.extend(absent);
                return Ok(None);
            }
        }
    }
}
