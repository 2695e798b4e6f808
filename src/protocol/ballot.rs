//! How the survivors of a failure agree on who they are, with no leader. `docs/membership.md` gives the protocol
//! and why it is safe. A list of members is named by the ranks that it excludes, and a rank *holds* a list once it has
//! decided on that list.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::rank_set::RankSet;
use crate::operation::World;

/// The part of the state that ranks send to each other. Every field only grows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    /// The ranks that have called `shrink`.
    callers: RankSet,
    /// The ranks that are left out.
    excluded: RankSet,
    /// The excluded ranks that know that they are excluded, and so will hold no list.
    conceded: RankSet,
    /// The ranks that may have kept another communicator in the place of this one.
    elsewhere: RankSet,
    /// The lists that have had votes, each with its voters.
    votes: BTreeMap<RankSet, RankSet>,
    /// The lists that are decided, each with the ranks known to hold it.
    decisions: BTreeMap<RankSet, RankSet>,
}

/// What a rank inside `shrink` should do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BallotState {
    /// Wait for these ranks to call.
    Gathering { absent: RankSet },
    /// Connect to the ranks that are not `excluded`, and then [vote](Membership::vote).
    Connecting { excluded: RankSet },
    /// Wait for the other members' votes.
    Voting,
    /// Return the communicator that was connected for this list.
    Decided { excluded: RankSet },
    /// The others go on without this rank.
    Excluded,
}

/// One rank's part in the ballot.
pub struct Membership {
    world: World,
    ballot: Ballot,
    /// The latest list that this rank has voted for.
    last_vote: Option<RankSet>,
    /// The list that this rank holds.
    decision: Option<RankSet>,
    /// Whether this rank has added something to the ballot since [`take_contribution`](Self::take_contribution).
    has_contributed: bool,
}

impl Membership {
    pub fn new(world: World) -> Self {
        Self { world, ballot: Ballot::default(), last_vote: None, decision: None, has_contributed: false }
    }

    pub fn ballot(&self) -> &Ballot {
        &self.ballot
    }

    pub fn excluded(&self) -> RankSet {
        self.ballot.excluded
    }

    /// The ranks that are not excluded.
    pub fn members(&self) -> RankSet {
        RankSet::below(self.world.ranks) - self.ballot.excluded
    }

    /// Whether this rank has called `shrink`.
    pub fn has_called(&self) -> bool {
        self.ballot.callers.contains(self.world.rank)
    }

    pub fn state(&self) -> BallotState {
        if let Some(excluded) = self.decision {
            return BallotState::Decided { excluded };
        }
        let excluded = self.ballot.excluded;
        let absent = self.members() - self.ballot.callers;
        if excluded.contains(self.world.rank) {
            BallotState::Excluded
        } else if !absent.is_empty() {
            BallotState::Gathering { absent }
        } else if self.last_vote != Some(excluded) {
            BallotState::Connecting { excluded }
        } else {
            BallotState::Voting
        }
    }

    /// The ranks that may be in some communicator that succeeds this one:
    /// the members, and each other rank that is not proven to be in none.
    ///
    /// A rank that has `ended` or conceded proves that, unless it had voted for a list without this rank, held a
    /// list, or may be elsewhere. Others may have gone on with that list, counting on its vote.
    pub fn contenders(&self, ended: RankSet) -> RankSet {
        let mut committed = self.ballot.elsewhere;
        for (excluded, &voters) in &self.ballot.votes {
            if excluded.contains(self.world.rank) {
                committed |= voters;
            }
        }
        for &holders in self.ballot.decisions.values() {
            committed |= holders;
        }
        let proven_out = (ended | self.ballot.conceded) - committed;
        self.members() | (RankSet::below(self.world.ranks) - proven_out)
    }

    /// Whether the members are more than half of the [contenders](Self::contenders), or half with the lowest of them.
    /// Two lists with no rank in common cannot both have such a majority.
    pub fn has_majority(&self, ended: RankSet) -> bool {
        let members = self.members();
        let contenders = self.contenders(ended);
        let has_lowest = contenders.first().is_some_and(|lowest| members.contains(lowest));
        2 * members.len() + usize::from(has_lowest) > contenders.len()
    }

    /// Notes that this rank has called `shrink`.
    pub fn call(&mut self) {
        self.ballot.callers.insert(self.world.rank);
        self.has_contributed = true;
    }

    /// Notes that this rank may keep another communicator in the place of this one.
    pub fn consider_another(&mut self) {
        self.ballot.elsewhere.insert(self.world.rank);
        self.has_contributed = true;
    }

    /// Leaves out `ranks`, unless this rank is left out itself, and so has no say.
    pub fn exclude(&mut self, ranks: RankSet) {
        if !self.ballot.excluded.contains(self.world.rank) && !self.ballot.excluded.includes(&ranks) {
            self.exclude_departed(ranks);
            self.has_contributed = true;
        }
    }

    /// Leaves out ranks whose departure every rank learns of anyway.
    pub fn exclude_departed(&mut self, ranks: RankSet) {
        self.ballot.excluded |= ranks;
        self.settle();
    }

    /// Votes for the current list, which this rank has connected.
    pub fn vote(&mut self) {
        let excluded = self.ballot.excluded;
        debug_assert_eq!(self.state(), BallotState::Connecting { excluded });
        self.ballot.votes.entry(excluded).or_default().insert(self.world.rank);
        self.last_vote = Some(excluded);
        self.has_contributed = true;
        self.settle();
    }

    /// Takes in the ballot of rank `from`, and says whether it held anything new.
    pub fn merge(&mut self, from: usize, theirs: Ballot) -> bool {
        let before = self.ballot.clone();
        self.ballot.callers |= theirs.callers;
        self.ballot.conceded |= theirs.conceded;
        self.ballot.elsewhere |= theirs.elsewhere;
        for (excluded, voters) in theirs.votes {
            *self.ballot.votes.entry(excluded).or_default() |= voters;
        }
        for (excluded, holders) in theirs.decisions {
            *self.ballot.decisions.entry(excluded).or_default() |= holders;
        }
        // A rank that was cut off has excluded everyone else, which must not spread if the network heals.
        if !self.ballot.excluded.contains(from) {
            self.ballot.excluded |= theirs.excluded;
        }
        self.settle();
        self.ballot != before
    }

    /// Says whether this rank has added anything to the ballot since the last call.
    pub fn take_contribution(&mut self) -> bool {
        std::mem::take(&mut self.has_contributed)
    }

    /// Decides, or concedes, if the ballot now lets this rank. It does one of the two at most, and once.
    fn settle(&mut self) {
        let rank = self.world.rank;
        if self.decision.is_some() || self.ballot.conceded.contains(rank) {
            return;
        }
        self.decision = self.decidable();
        if let Some(excluded) = self.decision {
            self.ballot.decisions.entry(excluded).or_default().insert(rank);
            self.has_contributed = true;
        } else if self.ballot.excluded.contains(rank) {
            self.ballot.conceded.insert(rank);
            self.has_contributed = true;
        }
    }

    /// The list that this rank can decide on: its last vote if every member has voted for that, or else a list that it
    /// can adopt from a holder.
    fn decidable(&self) -> Option<RankSet> {
        let last_vote = self.last_vote?;
        let is_current = last_vote == self.ballot.excluded;
        if is_current && self.ballot.votes[&last_vote].includes(&self.members()) {
            return Some(last_vote);
        }
        for (&excluded, holders) in &self.ballot.decisions {
            let is_member = !excluded.contains(self.world.rank);
            // A holder votes no more, so this rank's last list can never be decided if a holder is a member of it.
            let blocks_last_vote = !last_vote.includes(holders);
            if is_member && (excluded == last_vote || blocks_last_vote) {
                return Some(excluded);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether rank 0 of three has a majority after the other two have done `act`, sent it their ballots, and gone.
    fn has_majority_alone(act: impl Fn(&mut Membership)) -> bool {
        let [mut own, others @ ..] = [0, 1, 2].map(|rank| Membership::new(World { rank, ranks: 3 }));
        for mut other in others {
            act(&mut other);
            own.merge(other.world.rank, other.ballot);
        }
        let gone = RankSet::below(3) - RankSet::of(0);
        own.exclude_departed(gone);
        own.has_majority(gone)
    }

    #[test]
    fn ranks_that_have_left_still_count_if_they_may_go_on_in_another_communicator() {
        assert!(has_majority_alone(|_| ()));
        assert!(!has_majority_alone(Membership::consider_another));
    }
}
