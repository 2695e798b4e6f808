//! Takes a rank through the ballot: connects each list of survivors that is proposed, votes for it, and keeps the one
//! that is decided.
//!
//! The [ballot](crate::protocol::ballot) is the state through which the survivors agree, and each rank has its copy in
//! the replica of the old communicator. A *list* is named by the ranks that it excludes, and the other ranks are its
//! *members*. Exclusions only grow, so each new list has no more members than the last. Once all members have called
//! `shrink`, each connects a new communicator for the list, and then votes. A list is *decided* when all its members
//! have voted for it.
//!
//! A *cut* is a pair of ranks that cannot connect, and so cannot both be members. An excluded rank *concedes* when it
//! learns of its exclusion, which proves that it will not go on elsewhere. `docs/membership.md` says why this is safe.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Forming, FormingStep, Tag, renumbered};
use crate::protocol::ballot::BallotState;
use crate::protocol::deadline::Deadline;
use crate::protocol::family::{CommunicatorId, Family};
use crate::protocol::message::collectives;
use crate::protocol::probing::{ProbeNumbers, Probed, Probing};
use crate::protocol::rank_set::RankSet;
use crate::protocol::replica::Replica;
use crate::{Error, ErrorKind, Result};

/// How many survivors may go on.
#[derive(Clone, Copy)]
pub enum Quorum {
    /// This many or more.
    AtLeast(usize),
    /// A majority of the ranks that may still be alive, so that the two sides of a split network cannot both go on.
    Majority,
}

/// Whether the current list has enough members.
#[derive(PartialEq)]
enum QuorumCheck {
    Met,
    /// The list has no majority, but word that a rank is dead or has conceded may be on its way.
    MayYetBeMet,
}

/// The machine that forms a communicator from the ranks that survive a failure.
pub struct Survivors {
    /// The communicator that is being shrunk, whose replica holds the ballot.
    old: CommunicatorId,
    quorum: Quorum,
    /// The list that is current, by the ranks that it excludes. The deadline restarts with each new list, of which there
    /// can be no more than there are ranks.
    list: RankSet,
    /// The current list's deadline, with one probe half-way to it and one when it comes.
    probing: Probing,
    /// Whether this list's deadline has come once already.
    has_expired: bool,
    /// Runs while this list has no majority. When it passes, the shrink fails.
    outnumbered: Option<Deadline>,
    /// The communicator that is open for this list, and has not been voted for.
    connecting: Option<CommunicatorId>,
    /// The communicators that this rank has voted for, by their lists. All stay open, because the other members may
    /// have decided on an earlier list before they heard of a later exclusion.
    voted: BTreeMap<RankSet, CommunicatorId>,
    /// The communicator to vote for if nobody is excluded. In `replace`, it is the whole job with its replacements.
    proposal: Option<CommunicatorId>,
}

impl Survivors {
    /// Fails the communicator `old` if it has not failed, and says that this rank has called `shrink`.
    ///
    /// A `proposal` is a communicator that this rank has connected already, and that the ranks keep if nothing is
    /// excluded. If any rank has a proposal, a rank that has none must exclude something first. `replace` excludes the
    /// number after the last rank, which drops the proposal and loses no survivor.
    pub fn new(
        now: Instant,
        family: &mut Family,
        old: CommunicatorId,
        quorum: Quorum,
        proposal: Option<CommunicatorId>,
    ) -> Self {
        // This is the member, if any, that this rank's last call in any related communicator timed out on.
        let overdue = family.overdue_member(old);
        let replica = family.replica_mut(old);
        let cause = cause_of_shrink(replica, overdue);
        replica.fail(&cause);
        // The ranks that a timeout has named, here or in a related communicator, are not waited for again.
        let mut timed_out = RankSet::default();
        let failure = replica.failure().map_or(&cause, |failure| &failure.error);
        if failure.kind() == ErrorKind::Timeout
            && let Some(rank) = failure.rank()
        {
            timed_out.insert(rank);
        }
        if let Some(rank) = overdue {
            timed_out.insert(rank);
        }
        replica.change_ballot(|membership| {
            membership.exclude(timed_out);
            membership.call();
        });
        let probing = Probing::new(now, replica.timers.timeout);
        let list = replica.excluded();
        // A member that went on waiting for this rank in a sub-communicator would never come to the shrink.
        family.be_absent_from_children(old);
        Self {
            old,
            quorum,
            list,
            probing,
            has_expired: false,
            outnumbered: None,
            connecting: None,
            voted: BTreeMap::new(),
            proposal,
        }
    }

    /// Starts afresh with a `list` that excludes more ranks than the last.
    fn start_list(&mut self, now: Instant, list: RankSet) {
        debug_assert!(list.includes(&self.list));
        self.list = list;
        self.probing.restart(now);
        self.has_expired = false;
        self.outnumbered = None;
    }

    /// Fails once it is clear that the current list has too few members to go on.
    fn check_quorum(&mut self, now: Instant, replica: &Replica) -> Result<QuorumCheck> {
        match self.quorum {
            Quorum::AtLeast(least) if replica.membership().members().len() >= least => Ok(QuorumCheck::Met),
            Quorum::AtLeast(least) => Err(too_few_survivors(replica, least)),
            Quorum::Majority if replica.membership().has_majority(replica.ended()) => Ok(QuorumCheck::Met),
            Quorum::Majority => {
                let outnumbered = self.outnumbered.get_or_insert(Deadline::after(now, replica.timers.exclusion));
                if outnumbered.has_passed(now) { Err(no_majority(replica)) } else { Ok(QuorumCheck::MayYetBeMet) }
            }
        }
    }

    /// Votes if the communicator `id`, which is open for the current list of `members`, is connected. Returns the members
    /// that this rank is not connected to yet, by their old numbers.
    fn vote_if_connected(&mut self, family: &mut Family, id: CommunicatorId, members: &[usize]) -> Result<RankSet> {
        // A cut may have shown in a related communicator alone, so the peers that were out of reach are tried again.
        family.retry_unreached(id);
        let new = family.replica(id);
        // A shortage lies with this rank's resources or with the settings, so no peer is excluded for it.
        if let Some(shortage) = new.shortage() {
            return Err(renumbered(shortage.clone(), members));
        }
        let missing: RankSet = new.unconnected().iter().map(|peer| members[peer]).collect();
        if missing.is_empty() {
            self.connecting = None;
            self.vote(family, id);
            return Ok(missing);
        }
        // Ranks that become neighbours may find only now that they cannot reach each other. The cut is reported again
        // in the old communicator, because the ballot that must exclude one of its ends is there.
        let own_cuts = new.cuts().filter(|(path, _)| path.by == new.rank());
        let unreachable: Vec<_> = own_cuts.map(|(path, _)| members[path.to]).collect();
        for peer in unreachable {
            report_unreachable(family.replica_mut(self.old), peer);
        }
        Ok(missing)
    }

    fn vote(&mut self, family: &mut Family, id: CommunicatorId) {
        self.voted.insert(self.list, id);
        family.replica_mut(self.old).change_ballot(|membership| membership.vote());
    }

    /// The members that hold the ballot up at its deadline, as the answers to `probes` show. Until all members have
    /// called `shrink`, those are the ones that have not. From then on, they are the ones that do not answer.
    fn stragglers(&self, family: &Family, probes: ProbeNumbers) -> RankSet {
        let replica = family.replica(self.old);
        let BallotState::Gathering { absent: yet_to_call } = replica.membership().state() else {
            // A member that answered the half-way probe may only be pausing. It is left out for missing the last probe
            // only if no member has missed both.
            let long_silent = self.silent_members(family, probes.half_way);
            return if long_silent.is_empty() { self.silent_members(family, probes.last) } else { long_silent };
        };
        if self.has_expired {
            return yet_to_call;
        }
        // A rank that waits for another in a related communicator will come when that wait has ended, so it is given a
        // second timeout.
        let mut stragglers = yet_to_call;
        for rank in yet_to_call.iter() {
            let whereabouts = family.census().whereabouts(replica.lineage.original_of(rank));
            if whereabouts.has_answered(probes.half_way) && whereabouts.wait.is_some() {
                stragglers.remove(rank);
            }
        }
        stragglers
    }

    /// The other members that have not answered the probe with this number.
    fn silent_members(&self, family: &Family, probe: u64) -> RankSet {
        let replica = family.replica(self.old);
        let census = family.census();
        let peers = replica.membership().members() - RankSet::of(replica.rank());
        peers
            .iter()
            .filter(|&rank| !census.whereabouts(replica.lineage.original_of(rank)).has_answered(probe))
            .collect()
    }

    /// At the deadline, leaves out the members that hold the ballot up, or else one end of each `missing` connection.
    /// Fails if the deadline has come twice, and that has left nobody out.
    fn check_deadline(&mut self, now: Instant, family: &mut Family, missing: RankSet) -> Result<()> {
        let Probed::Answered(probes) = self.probing.poll(now, family, self.old) else { return Ok(()) };
        let stragglers = self.stragglers(family, probes);
        let replica = family.replica_mut(self.old);
        replica.exclude(stragglers);
        if stragglers.is_empty() {
            for peer in missing.iter() {
                report_unreachable(replica, peer);
            }
        }
        if self.has_expired && replica.excluded() == self.list {
            let predicate = format_args!("found no agreement (timed out after {:?})", replica.timers.timeout);
            return Err(Error::of_rank(ErrorKind::Timeout, replica.rank(), predicate));
        }
        self.has_expired = true;
        self.probing.restart(now);
        Ok(())
    }
}

impl Forming for Survivors {
    fn poll(&mut self, now: Instant, family: &mut Family) -> Result<FormingStep> {
        let replica = family.replica(self.old);
        let state = replica.membership().state();
        if let BallotState::Decided { excluded } = state {
            family.note_shrunk(self.old, excluded);
            return match self.voted.get(&excluded) {
                Some(&id) => Ok(FormingStep::Keep(id)),
                None => Err(Error::new(ErrorKind::Protocol, "a list was decided without this rank's vote")),
            };
        }
        if state == BallotState::Excluded {
            return Err(why_excluded(replica));
        }
        if self.list != replica.excluded() {
            self.start_list(now, replica.excluded());
            // Nobody can decide on a list that this rank has not voted for, so an unfinished communicator is of no use.
            if let Some(unfinished) = self.connecting.take() {
                return Ok(FormingStep::Close(unfinished));
            }
        }
        let quorum = self.check_quorum(now, replica)?;
        let mut missing = RankSet::default();
        if quorum == QuorumCheck::Met && matches!(state, BallotState::Connecting { .. }) {
            let members: Vec<_> = replica.membership().members().iter().collect();
            if self.list.is_empty()
                && let Some(proposal) = self.proposal
            {
                self.vote(family, proposal);
            } else if let Some(id) = self.connecting {
                missing = self.vote_if_connected(family, id, &members)?;
            } else {
                let tag = Tag::Shrink { excluded: Box::new(self.list) };
                return Ok(FormingStep::Open { tag, members });
            }
        }
        self.check_deadline(now, family, missing)?;
        // This rank's own vote or exclusion may have changed the ballot's state. The next step is then due at once, so
        // the machine is polled again.
        let has_moved_on = family.replica(self.old).membership().state() != state;
        if has_moved_on { self.poll(now, family) } else { Ok(FormingStep::Wait) }
    }

    fn opened(&mut self, id: CommunicatorId) {
        debug_assert!(self.connecting.is_none());
        self.connecting = Some(id);
    }

    /// A rank that has gone to shrink is not held up by a peer: it has left the calls that others wait in.
    fn awaited(&self) -> Option<usize> {
        None
    }
}

/// What the peers' calls fail with, if the communicator has not failed before.
fn cause_of_shrink(replica: &Replica, overdue: Option<usize>) -> Error {
    if let Some(lost) = replica.lost() {
        return lost;
    }
    if let Some(rank) = overdue {
        let timeout = replica.timers.timeout;
        let predicate = format_args!("held up a call in a related communicator (timed out after {timeout:?})");
        return Error::of_rank(ErrorKind::Timeout, rank, predicate);
    }
    let completed = collectives(replica.progress.completed());
    let predicate = format_args!("aborted after {completed}: it is shrinking the communicator");
    Error::of_rank(ErrorKind::Aborted, replica.rank(), predicate)
}

fn too_few_survivors(replica: &Replica, least: usize) -> Error {
    let left = replica.membership().members().len();
    let ranks = replica.world.ranks;
    let message = format!("only {left} of {ranks} ranks are left, and min_survivors is {least}");
    Error::new(ErrorKind::RankLost, message).blaming(first_excluded(replica))
}

fn no_majority(replica: &Replica) -> Error {
    let members = replica.membership().members();
    let contenders = replica.membership().contenders(replica.ended());
    let silent = (contenders - members).first().unwrap_or(first_excluded(replica));
    let message = format!(
        "only {} of the {} ranks that may still be alive are left, which is no majority: rank {silent} \
         was not seen to end, and may go on elsewhere. To go on with fewer, set NCCL_STUB_MIN_SURVIVORS",
        members.len(),
        contenders.len()
    );
    Error::new(ErrorKind::RankLost, message).blaming(silent)
}

/// The lowest rank that is left out, or this rank if none is.
fn first_excluded(replica: &Replica) -> usize {
    // `replace` can exclude the number after the last rank, which an error must not name.
    let excluded = RankSet::below(replica.world.ranks) & replica.excluded();
    excluded.first().unwrap_or(replica.rank())
}

/// Reports a cut between this rank and `peer`, so that the ballot excludes one of the two.
fn report_unreachable(old: &mut Replica, peer: usize) {
    let error = Error::of_rank(ErrorKind::RankLost, peer, format_args!("cannot be reached by rank {}", old.rank()));
    old.report_cut(peer, &error);
}

/// The error of a rank that the others go on without.
fn why_excluded(replica: &Replica) -> Error {
    let rank = replica.rank();
    // A cut is reported `by` one rank, about its path `to` another. If that other rank speaks up in time, the
    // higher-numbered of the two is left out, and otherwise the silent one is. So these are the cuts that can have
    // excluded this rank, and one whose higher end is this rank is the likelier cause.
    let own_cuts = replica.cuts().map(|(path, _)| path).filter(|path| path.to == rank || path.higher_end() == rank);
    match own_cuts.min_by_key(|path| path.higher_end() != rank) {
        Some(path) => {
            let other = if path.by == rank { path.to } else { path.by };
            let predicate = format_args!("and rank {other} cannot reach each other, and the others go on without it");
            Error::of_rank(ErrorKind::RankLost, rank, predicate)
        }
        None => Error::of_rank(ErrorKind::Timeout, rank, "was too late, and the others go on without it"),
    }
}
