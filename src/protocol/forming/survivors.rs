//! Takes a rank through the ballot: connects each list of survivors that is proposed, votes for it, and keeps the one
//! that is decided.

use std::collections::BTreeMap;
use std::time::Instant;

use super::listed::renumbered;
use super::{Forming, Step, Tag};
use crate::protocol::ballot::Stage;
use crate::protocol::census::{Probed, Probing, Rounds};
use crate::protocol::deadline::Deadline;
use crate::protocol::family::{CommunicatorId, Family};
use crate::protocol::message::PathFault;
use crate::protocol::rank_set::RankSet;
use crate::protocol::replica::{Replica, collectives};
use crate::{Error, ErrorKind, Result};

/// How many survivors may go on.
#[derive(Clone, Copy)]
pub enum Quorum {
    AtLeast(usize),
    /// A majority of the ranks that may still be alive, so that the two sides of a split network cannot both go on.
    Majority,
}

pub struct Survivors {
    old: CommunicatorId,
    quorum: Quorum,
    /// The list that is current, by the ranks that it excludes. The deadline restarts with each new one, of which there
    /// can be no more than there are ranks.
    list: RankSet,
    probing: Probing,
    /// Whether this list's deadline has come once already.
    has_expired: bool,
    /// Runs while this list has no majority. Word that a rank is dead or has conceded may be on its way.
    outnumbered: Option<Deadline>,
    /// The communicator that is open for this list, and has not been voted for.
    connecting: Option<CommunicatorId>,
    /// The communicators that this rank has voted for, by their lists. Any may turn out decided.
    voted: BTreeMap<RankSet, CommunicatorId>,
    /// What to vote for if nobody is excluded.
    proposal: Option<CommunicatorId>,
}

impl Survivors {
    /// Fails the communicator `old` if it has not failed, and says that this rank has called `shrink`. With a
    /// `proposal`, which each rank has connected already, the ranks keep that unless one of them is excluded.
    pub fn new(
        now: Instant,
        family: &mut Family,
        old: CommunicatorId,
        quorum: Quorum,
        proposal: Option<CommunicatorId>,
    ) -> Self {
        let overdue = family.overdue_member(old);
        let replica = family.replica_mut(old);
        let cause = cause_of_shrink(replica, overdue);
        replica.fail(&cause);
        let failure = replica.failure().map_or(&cause, |failure| &failure.error);
        let named = if failure.kind() == ErrorKind::Timeout { failure.rank() } else { None };
        replica.change_ballot(|membership| {
            membership.exclude(named.into_iter().chain(overdue).collect());
            membership.call();
        });
        let probing = Probing::new(now, replica.timers.timeout);
        let list = replica.excluded();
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

    /// Says whether the current list may go on, and fails once it is clear that it may not.
    fn has_quorum(&mut self, now: Instant, replica: &Replica) -> Result<bool> {
        let members = replica.membership.members();
        let left = members.len();
        let ranks = replica.world.ranks;
        let lost = (RankSet::below(ranks) - members).first().unwrap_or(replica.world.rank);
        let message = match self.quorum {
            Quorum::AtLeast(least) if left >= least => return Ok(true),
            Quorum::AtLeast(least) => format!("only {left} of {ranks} ranks are left, and min_survivors is {least}"),
            Quorum::Majority if replica.membership.has_majority(replica.ended()) => return Ok(true),
            Quorum::Majority => {
                let patience = Deadline::after(now, replica.timers.exclusion);
                if !self.outnumbered.get_or_insert(patience).has_passed(now) {
                    return Ok(false);
                }
                let contenders = replica.membership.contenders(replica.ended());
                let silent = (contenders - members).first().unwrap_or(lost);
                let message = format!(
                    "only {left} of the {} ranks that may still be alive are left, which is no majority: rank {silent} \
                     was not seen to end, and may go on elsewhere. To go on with fewer, set NCCL_STUB_MIN_SURVIVORS",
                    contenders.len()
                );
                return Err(Error::new(ErrorKind::RankLost, message).blaming(silent));
            }
        };
        Err(Error::new(ErrorKind::RankLost, message).blaming(lost))
    }

    /// Votes if the current list is connected, and otherwise returns the members that this rank is not connected to.
    fn connect(&mut self, family: &mut Family, id: CommunicatorId, members: &[usize]) -> Result<RankSet> {
        family.retry_unreached(id);
        let new = family.replica(id);
        if let Some(shortage) = new.shortage() {
            return Err(renumbered(shortage.clone(), members));
        }
        let missing: RankSet = new.unconnected().iter().map(|peer| members[peer]).collect();
        if missing.is_empty() {
            self.connecting = None;
            self.vote(family, id);
            return Ok(missing);
        }
        // Ranks that become neighbours may find only now that they cannot reach each other.
        let own_cuts = new.cuts().filter(|(path, _)| path.by == new.world.rank);
        for peer in Vec::from_iter(own_cuts.map(|(path, _)| members[path.to])) {
            report_unreachable(family.replica_mut(self.old), peer);
        }
        Ok(missing)
    }

    fn vote(&mut self, family: &mut Family, id: CommunicatorId) {
        self.voted.insert(self.list, id);
        family.replica_mut(self.old).change_ballot(|membership| membership.vote());
    }

    /// At the deadline: leaves out the members that hold the ballot up, or else one end of each `missing` connection.
    fn leave_out_stragglers(&self, family: &mut Family, rounds: Rounds, missing: RankSet) {
        let replica = family.replica(self.old);
        let whereabouts = |rank: usize| family.census.whereabouts(replica.lineage.members[rank]);
        let peers = replica.membership.members() - RankSet::of(replica.world.rank);
        let silent_since = |round| peers.iter().filter(|&rank| whereabouts(rank).round < round).collect::<RankSet>();
        let late = match replica.membership.stage() {
            // A rank that waits for another in a related communicator will come when that wait has ended.
            Stage::Gathering { absent } if !self.has_expired => {
                let is_held_up = |rank| whereabouts(rank).round >= rounds.half_way && whereabouts(rank).wait.is_some();
                absent.iter().filter(|&rank| !is_held_up(rank)).collect()
            }
            Stage::Gathering { absent } => absent,
            // One that answered half-way may only be pausing.
            _ if !silent_since(rounds.half_way).is_empty() => silent_since(rounds.half_way),
            _ => silent_since(rounds.last),
        };
        let replica = family.replica_mut(self.old);
        replica.exclude(late);
        if late.is_empty() {
            missing.iter().for_each(|peer| report_unreachable(replica, peer));
        }
    }

    fn check_deadline(&mut self, now: Instant, family: &mut Family, missing: RankSet) -> Result<()> {
        let Probed::Answered(rounds) = self.probing.poll(now, family, self.old) else { return Ok(()) };
        self.leave_out_stragglers(family, rounds, missing);
        let replica = family.replica(self.old);
        if self.has_expired && replica.excluded() == self.list {
            let predicate = format_args!("found no agreement (timed out after {:?})", replica.timers.timeout);
            return Err(Error::of_rank(ErrorKind::Timeout, replica.world.rank, predicate));
        }
        self.has_expired = true;
        self.probing.restart(now);
        Ok(())
    }
}

impl Forming for Survivors {
    fn poll(&mut self, now: Instant, family: &mut Family) -> Result<Step> {
        let replica = family.replica(self.old);
        let stage = replica.membership.stage();
        if let Stage::Decided { excluded } = stage {
            family.note_shrunk(self.old, excluded);
            let unknown = || Error::new(ErrorKind::Protocol, "a list was decided without this rank's vote");
            return self.voted.get(&excluded).map(|&id| Step::Keep(id)).ok_or_else(unknown);
        }
        if stage == Stage::Excluded {
            return Err(why_excluded(replica));
        }
        if self.list != replica.excluded() {
            self.list = replica.excluded();
            self.probing.restart(now);
            self.has_expired = false;
            self.outnumbered = None;
            // Nobody can decide on a list that this rank has not voted for, so an unfinished one is of no more use.
            if let Some(unfinished) = self.connecting.take() {
                return Ok(Step::Close(unfinished));
            }
        }
        let mut missing = RankSet::default();
        if self.has_quorum(now, replica)? && matches!(stage, Stage::Connecting { .. }) {
            let members = Vec::from_iter(replica.membership.members().iter());
            match (self.proposal, self.connecting) {
                (Some(proposal), _) if self.list.is_empty() => self.vote(family, proposal),
                (_, Some(id)) => missing = self.connect(family, id, &members)?,
                (_, None) => return Ok(Step::Open { tag: Tag::Shrink { excluded: Box::new(self.list) }, members }),
            }
        }
        self.check_deadline(now, family, missing)?;
        // This rank's own vote or exclusion may have settled the matter.
        if family.replica(self.old).membership.stage() == stage { Ok(Step::Wait) } else { self.poll(now, family) }
    }

    fn opened(&mut self, id: CommunicatorId) {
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
    Error::of_rank(ErrorKind::Aborted, replica.world.rank, predicate)
}

fn report_unreachable(old: &mut Replica, peer: usize) {
    let error = Error::of_rank(ErrorKind::RankLost, peer, format_args!("cannot be reached by rank {}", old.world.rank));
    old.report_path_fault(peer, true, &error);
}

fn why_excluded(replica: &Replica) -> Error {
    let rank = replica.world.rank;
    // The higher end of a cut is left out, unless the lower one does not speak up in time.
    let own_cuts = replica.cuts().map(|(path, _)| path).filter(|path| path.to == rank || path.by.max(path.to) == rank);
    match own_cuts.min_by_key(|path| path.by.max(path.to) != rank) {
        Some(PathFault { by, to, .. }) => {
            let other = if by == rank { to } else { by };
            let predicate = format_args!("and rank {other} cannot reach each other, and the others go on without it");
            Error::of_rank(ErrorKind::RankLost, rank, predicate)
        }
        None => Error::of_rank(ErrorKind::Timeout, rank, "was too late, and the others go on without it"),
    }
}
