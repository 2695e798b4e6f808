//! How the survivors of a failure agree on who they are, with no leader. `docs/membership.md` gives the protocol
//! and why it is safe. This is its state and its rules, with no clock and no network.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::rank_set::RankSet;
use crate::operation::World;

/// The part of the state that ranks send to each other. A list of members is named by the ranks that it excludes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    /// The ranks that have called `shrink`.
    callers: RankSet,
    /// The ranks that are left out. It only grows.
    excluded: RankSet,
    /// The ranks that have voted for just this value of `excluded`.
    voters: RankSet,
    /// The lists that are decided, each with the ranks known to hold it.
    decisions: BTreeMap<RankSet, RankSet>,
}

/// What a rank inside `shrink` should do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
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

pub struct Membership {
    world: World,
    ballot: Ballot,
    last_vote: Option<RankSet>,
    decision: Option<RankSet>,
    /// Whether this rank has added something to the ballot since that was last asked.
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

    pub fn stage(&self) -> Stage {
        let (excluded, absent) = (self.ballot.excluded, self.members() - self.ballot.callers);
        match self.decision {
            Some(excluded) => Stage::Decided { excluded },
            None if excluded.contains(self.world.rank) => Stage::Excluded,
            None if !absent.is_empty() => Stage::Gathering { absent },
            None if self.last_vote != Some(excluded) => Stage::Connecting { excluded },
            None => Stage::Voting,
        }
    }

    /// Notes that this rank has called `shrink`.
    pub fn call(&mut self) {
        self.ballot.callers |= RankSet::of(self.world.rank);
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
        if !self.ballot.excluded.includes(&ranks) {
            (self.ballot.excluded, self.ballot.voters) = (self.ballot.excluded | ranks, RankSet::default());
        }
    }

    /// Votes for the list that excludes `excluded`, and says whether that list was still the current one.
    pub fn vote(&mut self, excluded: RankSet) -> bool {
        let is_current = self.stage() == Stage::Connecting { excluded };
        if is_current {
            self.ballot.voters |= RankSet::of(self.world.rank);
            (self.last_vote, self.has_contributed) = (Some(excluded), true);
            self.try_to_decide();
        }
        is_current
    }

    /// Takes in the ballot of rank `from`, and says whether it held anything new.
    pub fn merge(&mut self, from: usize, theirs: Ballot) -> bool {
        let before = self.ballot.clone();
        self.ballot.callers |= theirs.callers;
        for (excluded, holders) in theirs.decisions {
            *self.ballot.decisions.entry(excluded).or_default() |= holders;
        }
        // A rank that was cut off has excluded everyone else, which must not spread if the network heals.
        if !self.ballot.excluded.contains(from) {
            self.exclude_departed(theirs.excluded);
            if self.ballot.excluded == theirs.excluded {
                self.ballot.voters |= theirs.voters;
            }
        }
        self.try_to_decide();
        self.ballot != before
    }

    /// Says whether this rank has added anything to the ballot since the last call.
    pub fn take_contribution(&mut self) -> bool {
        std::mem::take(&mut self.has_contributed)
    }

    fn try_to_decide(&mut self) {
        let Some(last_vote) = self.last_vote.filter(|_| self.decision.is_none()) else { return };
        let is_unanimous = last_vote == self.ballot.excluded && self.ballot.voters.includes(&self.members());
        // A holder votes no more, so no later list that needs its vote can be decided: this rank's own included.
        let may_adopt = |&(&excluded, holders): &(&RankSet, &RankSet)| {
            !excluded.contains(self.world.rank) && (excluded == last_vote || !last_vote.includes(holders))
        };
        let adopted = self.ballot.decisions.iter().find(may_adopt).map(|(&excluded, _)| excluded);
        self.decision = is_unanimous.then_some(last_vote).or(adopted);
        if let Some(excluded) = self.decision {
            *self.ballot.decisions.entry(excluded).or_default() |= RankSet::of(self.world.rank);
            self.has_contributed = true;
        }
    }
}
