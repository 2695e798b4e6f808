//! Forms a communicator whose members are given: by `subgroup`, or by the exchange that opens a `split`.

use std::time::Instant;

use super::connecting::Connecting;
use super::{Forming, Step, Tag};
use crate::protocol::deadline::Deadline;
use crate::protocol::family::{CommunicatorId, Family};
use crate::protocol::inquiry::{Inquiry, Stalled};
use crate::protocol::message::{ControlMessage, SubgroupCalls};
use crate::protocol::rank_set::RankSet;
use crate::protocol::replica::Replica;
use crate::{Error, ErrorKind, Result};

pub struct Listed {
    parent: CommunicatorId,
    members: Vec<usize>,
    /// Whether a failure of the parent ends the forming. If not, the caller knows whom to leave out.
    is_strict: bool,
    stage: Stage,
    /// The wait is one on the parent, which can tell who is stopped or held up elsewhere.
    inquiry: Inquiry,
    awaited: Option<usize>,
}

enum Stage {
    /// The members have yet to say that they make this call.
    Gathering {
        number: u64,
    },
    Agreed(Tag),
    Connecting(Connecting),
    /// The child has failed. Its errors count in its own ranks, and a member that gives up looks lost to it, so the
    /// parent is given time to say better.
    Explaining {
        error: Error,
        deadline: Deadline,
    },
}

impl Listed {
    /// For ranks that have just agreed on `members` in the parent's split with this `number`.
    pub fn split(now: Instant, family: &Family, parent: CommunicatorId, members: Vec<usize>, number: u64) -> Self {
        let inquiry = Inquiry::new(now, parent, &family.replica(parent).timers);
        Self { parent, members, is_strict: true, stage: Stage::Agreed(Tag::Split(number)), inquiry, awaited: None }
    }

    /// For this rank's use with this `number` of the list `members`.
    pub fn subgroup(
        now: Instant,
        family: &mut Family,
        parent: CommunicatorId,
        members: Vec<usize>,
        number: u64,
        is_strict: bool,
    ) -> Self {
        let replica = family.replica_mut(parent);
        let calls = SubgroupCalls { number, callers: RankSet::of(replica.world.rank) };
        replica.publish(ControlMessage::Subgroup { members: members.clone(), calls });
        Self { is_strict, stage: Stage::Gathering { number }, ..Self::split(now, family, parent, members, 0) }
    }

    /// Takes an `error` of the child's, after which polling ends in the error that the parent should have.
    pub fn child_failed(&mut self, now: Instant, family: &Family, error: Error) {
        let parent = family.replica(self.parent);
        let is_own = error.rank().is_none_or(|rank| self.members.get(rank) == Some(&parent.world.rank));
        let needs_no_explanation = is_own || error.kind() == ErrorKind::Timeout;
        let patience = if needs_no_explanation { Default::default() } else { parent.timers.answer };
        self.stage = Stage::Explaining { error, deadline: Deadline::after(now, patience) };
    }

    /// What the parent knows that ends the forming.
    fn trouble(&self, parent: &Replica) -> Option<Error> {
        if let (Some(failure), true) = (parent.failure(), self.is_strict) {
            return Some(failure.error.clone());
        }
        let peers = self.members.iter().filter(|&&member| member != parent.world.rank);
        peers.filter_map(|&member| parent.departure(member)).min_by_key(|error| error.kind() != ErrorKind::RankLost)
    }

    /// The members that have not listed themselves for the use with this `number`.
    fn absent(&self, parent: &Replica, number: u64) -> RankSet {
        let calls = parent.subgroups()[&self.members];
        let listed: RankSet = self.members.iter().copied().collect();
        // A member can go on to the next use only once all have made this one.
        if calls.number == number { listed - calls.callers } else { RankSet::default() }
    }

    /// A member that waits for this rank in a call with another list will never make this one.
    fn mismatch(&self, parent: &Replica, absent: RankSet) -> Option<Error> {
        let rank = parent.world.rank;
        let mut unanswered =
            parent.subgroups().iter().filter(|(list, calls)| list.contains(&rank) && !calls.callers.contains(rank));
        let (peer, theirs) = unanswered.find_map(|(list, calls)| Some(((calls.callers & absent).first()?, list)))?;
        let call = |members: &[usize]| format!("subgroup({members:?})");
        Some(Error::mismatch((rank, call(&self.members)), (peer, call(theirs))))
    }

    fn wait_for(&mut self, now: Instant, family: &mut Family, ranks: RankSet) -> Result<Step> {
        let call = Stalled::on_ranks(ranks);
        self.awaited = call.first_awaited;
        self.trouble(family.replica(self.parent)).map_or(Ok(()), Err)?;
        if self.is_strict {
            self.inquiry.check_absences(now, family.replica(self.parent), &call)?;
        }
        self.inquiry.check_deadline(now, family, &call).map(|_| Step::Wait)
    }
}

impl Forming for Listed {
    fn poll(&mut self, now: Instant, family: &mut Family) -> Result<Step> {
        let parent = family.replica(self.parent);
        match &mut self.stage {
            &mut Stage::Gathering { number } => {
                let absent = self.absent(parent, number);
                if absent.is_empty() {
                    self.stage = Stage::Agreed(Tag::Subgroup(number));
                    return self.poll(now, family);
                }
                self.mismatch(parent, absent).map_or(Ok(()), Err)?;
                self.wait_for(now, family, absent)
            }
            Stage::Agreed(tag) => Ok(Step::Open { tag: tag.clone(), members: self.members.clone() }),
            Stage::Connecting(connecting) => match connecting.poll(now, family) {
                Ok(missing) if missing.is_empty() => Ok(Step::Keep(connecting.id)),
                Ok(missing) => self.wait_for(now, family, missing.iter().map(|peer| self.members[peer]).collect()),
                Err(error) => {
                    self.child_failed(now, family, error);
                    self.poll(now, family)
                }
            },
            Stage::Explaining { error, deadline } => {
                let unexplained = deadline.has_passed(now).then(|| renumbered(error.clone(), &self.members));
                self.trouble(parent).or(unexplained).map_or(Ok(Step::Wait), Err)
            }
        }
    }

    fn opened(&mut self, id: CommunicatorId) {
        self.stage = Stage::Connecting(Connecting::new(id));
    }

    fn awaited(&self) -> Option<usize> {
        self.awaited
    }
}

/// Makes an error of a new communicator of `members` name the rank as its parent counts.
pub fn renumbered(error: Error, members: &[usize]) -> Error {
    match error.rank().and_then(|new| Some((new, *members.get(new)?))) {
        Some((new, old)) if new != old => error
            .context(format_args!("rank {old} could not become number {new} of the new communicator, which says"))
            .blaming(old),
        _ => error,
    }
}
