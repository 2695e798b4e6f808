//! Takes a rank through the membership protocol of `docs/membership.md`: connects each list of survivors that is
//! proposed, votes for it, and keeps the one that is decided.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::bootstrap::Network;
use super::control::{Control, ControlMessage, PathFault, RankSet, Stage};
use super::rank::Engine;
use super::regroup::renumbered;
use super::wire;
use crate::config::Settings;
use crate::os::Stopwatch;
use crate::{Error, ErrorKind, Result};

pub(super) struct Shrinking<'a> {
    old: &'a Engine,
    control: &'a Control,
    /// The communicators that this rank has voted for, by the ranks that they exclude. Any may turn out decided.
    voted: BTreeMap<RankSet, Engine>,
    /// The one that it is connecting.
    connecting: Option<(RankSet, Network)>,
    /// What to vote for if nobody is excluded.
    proposal: Option<Engine>,
}

impl Engine {
    /// Fails this communicator if it has not failed, and returns one of the ranks that call this too.
    pub fn shrink(&self) -> Result<Self> {
        Shrinking::begin(self)?.run().map(|(_, new)| new)
    }
}

impl<'a> Shrinking<'a> {
    pub fn begin(old: &'a Engine) -> Result<Self> {
        if old.is_inherited() {
            old.check()?;
        }
        if old.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(Error::argument("shrink was called on this communicator already"));
        }
        let control = &*old.control;
        let lost = control.knowledge().lost();
        let failure = control.fail(lost.unwrap_or_else(|| control.aborted("it is shrinking the communicator")));
        control.end_absences();
        control.update(|knowledge| {
            let late = failure.rank().filter(|_| failure.kind() == ErrorKind::Timeout);
            knowledge.membership.exclude(late.into_iter().collect());
            knowledge.membership.call();
        });
        Ok(Self { old, control, voted: BTreeMap::new(), connecting: None, proposal: None })
    }

    /// Has the ranks keep `proposal`, which each has connected already, unless one of them is excluded.
    pub fn proposing(self, proposal: Option<Engine>) -> Self {
        Self { proposal, ..self }
    }

    /// Returns the ranks that were left out, and the communicator of the rest.
    pub fn run(mut self) -> Result<(RankSet, Engine)> {
        let control = self.control;
        // The others need not wait for a rank that has given up, whether by an error or a panic.
        let leave = scopeguard::guard((), |()| control.leave());
        let outcome = self.agree();
        self.control.end_absences();
        let outcome = outcome.map_err(|error| error.or_of_rank(control.world.rank).context("shrink failed"));
        outcome.inspect(|_| scopeguard::ScopeGuard::into_inner(leave))
    }

    fn agree(&mut self) -> Result<(RankSet, Engine)> {
        let (control, rank) = (self.control, self.control.world.rank);
        // The deadline restarts with each new list, of which there can be no more than there are ranks.
        let (mut list, mut waited, mut has_expired) = (RankSet::default(), Stopwatch::start(), false);
        loop {
            let (stage, members) = {
                let knowledge = control.knowledge();
                (knowledge.membership.stage(), knowledge.membership.members())
            };
            if std::mem::replace(&mut list, members) != members {
                (waited, has_expired) = (Stopwatch::start(), false);
            }
            let mut missing = RankSet::default();
            match stage {
                Stage::Decided { excluded } => {
                    let unknown = || Error::new(ErrorKind::Protocol, "a list was decided without this rank's vote");
                    return self.voted.remove_entry(&excluded).ok_or_else(unknown);
                }
                Stage::Excluded => return Err(self.why_excluded()),
                _ if members.iter().count() < control.settings.min_survivors.unwrap_or(1) => {
                    return Err(self.too_few(members));
                }
                Stage::Connecting { excluded } => missing = self.connect(excluded, members)?,
                Stage::Gathering { .. } | Stage::Voting => {
                    drop(
                        control.await_knowledge(Settings::INTERRUPT_PERIOD, |known| known.membership.stage() != stage),
                    );
                }
            }
            control.check_interrupt()?;
            control.be_absent_from_children(|child| self.voted.values().any(|new| Arc::ptr_eq(&new.control, child)));
            if waited.read() >= control.settings.timeout {
                if std::mem::replace(&mut has_expired, true) {
                    let predicate = format_args!("found no agreement (timed out after {:?})", control.settings.timeout);
                    return Err(Error::of_rank(ErrorKind::Timeout, rank, predicate));
                }
                self.leave_out_stragglers(members, missing);
                waited = Stopwatch::start();
            }
        }
    }

    /// Connects the list that leaves out `excluded` for a short while, and votes for it if that is done. Returns
    /// the peers that are not connected yet.
    fn connect(&mut self, excluded: RankSet, members: RankSet) -> Result<RankSet> {
        if let Some(proposal) = self.proposal.take().filter(|_| excluded.is_empty()) {
            return Ok(self.vote(excluded, proposal));
        }
        let (old, members) = (self.old, Vec::from_iter(members.iter()));
        let name = old.name.derive(&wire::encode(&("shrink", excluded)));
        // Nobody can decide on a list that this rank has not voted for, so an unfinished one is of no more use.
        let unfinished = self.connecting.take().filter(|(list, _)| *list == excluded).map(|(_, network)| network);
        let connected =
            match unfinished.map_or_else(|| old.start_child(name, &members, old.settings()), |it| Ok(Some(it)))? {
                Some(network) => {
                    let missing = network.await_neighbours().map_err(|error| renumbered(error, &members))?;
                    if !missing.is_empty() {
                        self.report_path_faults(network.control(), &members);
                        self.connecting = Some((excluded, network));
                        return Ok(missing.iter().map(|peer| members[peer]).collect());
                    }
                    network.finish()
                }
                None => {
                    let is_current = || self.control.knowledge().membership.excluded() == excluded;
                    let mut watch = || if is_current() { Ok(()) } else { Err(Error::argument("the list has changed")) };
                    match old.meet_as_child(name, &members, old.settings(), &mut watch) {
                        Ok(connected) => connected,
                        Err(error) => {
                            // Another thread that is interrupted leaves, and so changes the list.
                            let error = renumbered(error, &members);
                            let is_interrupt = error.kind() == ErrorKind::Aborted;
                            let may_retry =
                                if is_interrupt { error.rank() != Some(old.world().rank) } else { !is_current() };
                            return if may_retry { Ok(RankSet::default()) } else { Err(error) };
                        }
                    }
                }
            };
        Ok(self.vote(excluded, old.start_as_child(connected, &members, old.origin.clone())))
    }

    /// Returns the peers that are missing, which is none.
    fn vote(&mut self, excluded: RankSet, new: Engine) -> RankSet {
        if self.control.update(|knowledge| knowledge.membership.vote(excluded)) {
            self.voted.insert(excluded, new);
        }
        RankSet::default()
    }

    /// Ranks that become neighbours may find only now that they cannot reach each other.
    fn report_path_faults(&self, new: &Control, members: &[usize]) {
        let is_own = |(path, _): &(PathFault, _)| path.is_lasting && path.by == new.world.rank;
        let peers: Vec<_> = new.knowledge().path_faults().filter(is_own).map(|(path, _)| members[path.to]).collect();
        peers.into_iter().for_each(|peer| self.report_unreachable(peer));
    }

    fn report_unreachable(&self, peer: usize) {
        let path = PathFault { by: self.control.world.rank, to: peer, is_lasting: true };
        let error = Error::of_rank(ErrorKind::RankLost, peer, format_args!("cannot be reached by rank {}", path.by));
        self.control.publish(ControlMessage::PathFault { path, error: (&error).into() });
    }

    /// At the deadline: leaves out those that have not called, or else those that do not answer, or else one end of
    /// each connection that is `missing`.
    fn leave_out_stragglers(&self, members: RankSet, missing: RankSet) {
        let stage = self.control.knowledge().membership.stage();
        let late = match stage {
            Stage::Gathering { absent } => absent,
            _ => self.control.silent_ranks() - (RankSet::below(self.control.world.ranks) - members),
        };
        let is_current = self.control.update(|knowledge| {
            let is_current = knowledge.membership.members() == members;
            knowledge.membership.exclude(if is_current { late } else { RankSet::default() });
            is_current
        });
        missing.iter().filter(|_| is_current && late.is_empty()).for_each(|peer| self.report_unreachable(peer));
    }

    fn why_excluded(&self) -> Error {
        let rank = self.control.world.rank;
        let is_cut = |(path, _): &(PathFault, _)| path.is_lasting && path.by.max(path.to) == rank;
        match self.control.knowledge().path_faults().find(is_cut) {
            Some((PathFault { by, to, .. }, _)) => {
                let other = by.min(to);
                let predicate =
                    format_args!("and rank {other} cannot reach each other, and the others go on without it");
                Error::of_rank(ErrorKind::RankLost, rank, predicate)
            }
            None => Error::of_rank(ErrorKind::Timeout, rank, "was too late, and the others go on without it"),
        }
    }

    fn too_few(&self, members: RankSet) -> Error {
        let (ranks, least) = (self.control.world.ranks, self.control.settings.min_survivors.unwrap_or(1));
        let lost = (RankSet::below(ranks) - members).first().unwrap_or(self.control.world.rank);
        let left = members.iter().count();
        let message = format_args!("only {left} of {ranks} ranks are left, and min_survivors is {least}");
        Error::new(ErrorKind::RankLost, message).blaming(lost)
    }
}
