//! Forms a communicator whose members are given: by `subgroup`, or by the exchange that opens a `split`.

use std::time::{Duration, Instant};

use super::connecting::Connecting;
use super::{Forming, FormingStep, Tag, renumbered};
use crate::protocol::deadline::Deadline;
use crate::protocol::family::{CommunicatorId, Family};
use crate::protocol::inquiry::{Inquiry, Stalled};
use crate::protocol::message::{ControlMessage, SubgroupCalls};
use crate::protocol::rank_set::RankSet;
use crate::protocol::replica::Replica;
use crate::{Error, ErrorKind, Result};

/// What a failure of the parent means for a communicator that is being formed from it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ParentFailure {
    /// The forming fails too.
    IsFatal,
    /// The forming goes on, because the caller knows which ranks to leave out.
    IsIgnored,
}

/// The machine that forms a *child* communicator from a list of its parent's ranks.
pub struct Listed {
    parent: CommunicatorId,
    /// The parent's number for each rank of the child.
    members: Vec<usize>,
    parent_failure: ParentFailure,
    state: ListedState,
    /// The wait counts as a wait on the parent, which can tell which rank is stopped or held up elsewhere.
    inquiry: Inquiry,
    /// The member of the parent that the last poll waited for.
    awaited: Option<usize>,
}

enum ListedState {
    /// Some members have yet to say that they make the use of the list that has this `number`.
    Gathering { number: u64 },
    /// All the members make this call, and the child is to be opened.
    Agreed(Tag),
    /// The child is open, and makes its first connections.
    Connecting(Connecting),
    /// The child has failed. Its errors count in its own ranks, and a member that gives up looks lost to it, so the
    /// parent is given time to find a better explanation.
    Explaining { error: Error, deadline: Deadline },
}

impl Listed {
    /// Starts forming for ranks that have just agreed on `members` in the parent's split with this `number`.
    pub fn split(now: Instant, family: &Family, parent: CommunicatorId, members: Vec<usize>, number: u64) -> Self {
        Self::new(now, family, parent, members, ParentFailure::IsFatal, ListedState::Agreed(Tag::Split(number)))
    }

    /// Starts forming for a call of `subgroup`, and tells the peers. `number` counts this rank's uses of the list.
    pub fn subgroup(
        now: Instant,
        family: &mut Family,
        parent: CommunicatorId,
        members: Vec<usize>,
        number: u64,
        parent_failure: ParentFailure,
    ) -> Self {
        let replica = family.replica_mut(parent);
        let calls = SubgroupCalls { number, callers: RankSet::of(replica.rank()) };
        replica.publish(ControlMessage::Subgroup { members: members.clone(), calls });
        Self::new(now, family, parent, members, parent_failure, ListedState::Gathering { number })
    }

    fn new(
        now: Instant,
        family: &Family,
        parent: CommunicatorId,
        members: Vec<usize>,
        parent_failure: ParentFailure,
        state: ListedState,
    ) -> Self {
        let replica = family.replica(parent);
        debug_assert!(members.contains(&replica.rank()));
        let inquiry = Inquiry::new(now, parent, &replica.timers);
        Self { parent, members, parent_failure, state, inquiry, awaited: None }
    }

    /// Takes an `error` of the child's. Polling then ends in the error that the parent should have.
    pub fn child_failed(&mut self, now: Instant, family: &Family, error: Error) {
        let parent = family.replica(self.parent);
        let is_own = error.rank().is_none_or(|rank| self.members.get(rank) == Some(&parent.rank()));
        let needs_no_explanation = is_own || error.kind() == ErrorKind::Timeout;
        let limit = if needs_no_explanation { Duration::ZERO } else { parent.timers.answer };
        self.state = ListedState::Explaining { error, deadline: Deadline::after(now, limit) };
    }

    /// Fails if the parent knows of something that ends the forming. A lost member is named before a member that left.
    fn check_parent(&self, parent: &Replica) -> Result<()> {
        if self.parent_failure == ParentFailure::IsFatal
            && let Some(failure) = parent.failure()
        {
            return Err(failure.error.clone());
        }
        let peers = self.members.iter().filter(|&&member| member != parent.rank());
        let departures = peers.filter_map(|&member| parent.departure(member));
        match departures.min_by_key(|error| error.kind() != ErrorKind::RankLost) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// The members that have not said that they make the use of the list that has this `number`.
    fn absent(&self, parent: &Replica, number: u64) -> RankSet {
        let calls = parent.subgroups()[&self.members];
        debug_assert!(calls.number >= number);
        let listed: RankSet = self.members.iter().copied().collect();
        // A member can go on to the next use only once all have made this one.
        if calls.number == number { listed - calls.callers } else { RankSet::default() }
    }

    /// Fails if an `absent` member waits for this rank in a call with another list, and so will never make this call.
    fn check_other_lists(&self, parent: &Replica, absent: RankSet) -> Result<()> {
        let rank = parent.rank();
        for (list, calls) in parent.subgroups() {
            let waits_for_this_rank = list.contains(&rank) && !calls.callers.contains(rank);
            if waits_for_this_rank && let Some(peer) = (calls.callers & absent).first() {
                let ours = format!("subgroup({:?})", self.members);
                let theirs = format!("subgroup({list:?})");
                return Err(Error::mismatch((rank, ours), (peer, theirs)));
            }
        }
        Ok(())
    }

    /// Goes on waiting for these `ranks` of the parent, unless the wait cannot end well or is overdue.
    fn wait_for(&mut self, now: Instant, family: &mut Family, ranks: RankSet) -> Result<FormingStep> {
        let call = Stalled::on_ranks(ranks);
        self.awaited = call.first_awaited;
        let parent = family.replica(self.parent);
        self.check_parent(parent)?;
        if self.parent_failure == ParentFailure::IsFatal {
            self.inquiry.check_absences(now, parent, &call)?;
        }
        self.inquiry.check_deadline(now, family, &call)?;
        Ok(FormingStep::Wait)
    }
}

impl Forming for Listed {
    fn poll(&mut self, now: Instant, family: &mut Family) -> Result<FormingStep> {
        let parent = family.replica(self.parent);
        match &mut self.state {
            &mut ListedState::Gathering { number } => {
                let absent = self.absent(parent, number);
                if absent.is_empty() {
                    self.state = ListedState::Agreed(Tag::Subgroup(number));
                    return self.poll(now, family);
                }
                self.check_other_lists(parent, absent)?;
                self.wait_for(now, family, absent)
            }
            ListedState::Agreed(tag) => Ok(FormingStep::Open { tag: tag.clone(), members: self.members.clone() }),
            ListedState::Connecting(connecting) => match connecting.poll(now, family) {
                Ok(missing) if missing.is_empty() => Ok(FormingStep::Keep(connecting.id())),
                Ok(missing) => {
                    let missing_in_parent = missing.iter().map(|peer| self.members[peer]).collect();
                    self.wait_for(now, family, missing_in_parent)
                }
                Err(error) => {
                    self.child_failed(now, family, error);
                    self.poll(now, family)
                }
            },
            ListedState::Explaining { error, deadline } => {
                let is_overdue = deadline.has_passed(now);
                let error = error.clone();
                self.check_parent(parent)?;
                if is_overdue { Err(renumbered(error, &self.members)) } else { Ok(FormingStep::Wait) }
            }
        }
    }

    fn opened(&mut self, id: CommunicatorId) {
        debug_assert!(matches!(self.state, ListedState::Agreed(_)));
        self.state = ListedState::Connecting(Connecting::new(id));
    }

    fn awaited(&self) -> Option<usize> {
        self.awaited
    }
}
