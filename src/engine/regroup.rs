//! Makes a communicator of some of another's ranks, which are listed or found by color.

use std::sync::atomic::Ordering;

use super::bootstrap::Connected;
use super::rank::Engine;
use crate::config::Settings;
use crate::operation::{Call, Operation, World};
use crate::os::{self, lock};
use crate::protocol::RankSet;
use crate::protocol::forming::{Listed, ParentFailure};
use crate::{Error, Result};

/// One rank's arguments to `split`.
#[derive(Clone, Copy)]
struct SplitArguments {
    color: Option<u64>,
    key: i64,
}

impl SplitArguments {
    fn to_words(self) -> [u64; 3] {
        [self.color.is_some().into(), self.color.unwrap_or(0), self.key.cast_unsigned()]
    }

    fn from_words([has_color, color, key]: [u64; 3]) -> Self {
        Self { color: (has_color == 1).then_some(color), key: key.cast_signed() }
    }
}

impl Engine {
    /// Every rank calls this. The ranks with one color get a communicator, ordered by key and then by old rank. A rank
    /// with no color gets `None`.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let all = self.all_gather(Operation::Split, SplitArguments { color, key }.to_words())?;
        // The number tells this split's children from the children of any other split.
        let number = self.splits.fetch_add(1, Ordering::Relaxed);
        if color.is_none() {
            return Ok(None);
        }
        let all: Vec<_> = all.into_iter().map(SplitArguments::from_words).collect();
        let mut members: Vec<_> = (0..all.len()).filter(|&rank| all[rank].color == color).collect();
        // The sort is stable, so ranks with equal keys stay in their old order.
        members.sort_by_key(|&rank| all[rank].key);
        let control = &self.control;
        let listed =
            control.shared_family.locally(|family| Listed::split(os::now(), family, control.id, members, number));
        self.make_child(listed, ParentFailure::IsFatal).map(Some)
    }

    /// The listed ranks call this with the same list, and get a communicator in the list's order. Unless the call is
    /// `strict`, this communicator may have failed already, as when the caller knows which ranks to leave out.
    pub fn regroup(&self, members: &[usize], strict: bool) -> Result<Self> {
        check_members(self.world(), members)?;
        if strict || self.is_inherited() {
            self.check()?;
        }
        let parent_failure = if strict { ParentFailure::IsFatal } else { ParentFailure::IsIgnored };
        let number = self.count_subgroup_call(members);
        let control = &self.control;
        let listed = control
            .shared_family
            .update(|family| Listed::subgroup(os::now(), family, control.id, members.to_vec(), number, parent_failure));
        self.make_child(listed, parent_failure)
    }

    /// Returns how often the list `members` has been used, this use included.
    fn count_subgroup_call(&self, members: &[usize]) -> u64 {
        let mut calls_by_list = lock(&self.subgroup_calls);
        let calls = calls_by_list.entry(members.to_vec()).or_default();
        *calls += 1;
        *calls
    }

    /// Makes the communicator that `listed` forms. If that fails, so does this communicator.
    fn make_child(&self, mut listed: Listed, parent_failure: ParentFailure) -> Result<Self> {
        // The least number of survivors speaks of the whole job, and so does not hold for a part of it.
        let mut settings = self.settings().clone();
        settings.min_survivors = Some(1);
        let error = match self.fail_on_panic(|| self.connect_child(&mut listed, &settings)) {
            Ok(child) => return Ok(child),
            Err(error) => error,
        };
        // Members may be waiting for this rank, and have only this communicator to hear from.
        let first_failure = self.control.fail_in(error.clone(), Some(&"making a sub-communicator"));
        match parent_failure {
            ParentFailure::IsFatal => Err(first_failure),
            // The first failure may be an old one, which says nothing of this call.
            ParentFailure::IsIgnored => Err(error),
        }
    }

    /// Forms the child, and returns it once all its members have.
    fn connect_child(&self, listed: &mut Listed, settings: &Settings) -> Result<Self> {
        loop {
            let network = self.form(listed, None, settings)?;
            let child = Self::start(Connected { network, origin: None, is_replacement: false });
            let Err(error) = child.agree(Call::bare(Operation::Join)) else { return Ok(child) };
            // The machine runs once more, and ends in the error that this communicator should have.
            self.control.shared_family.locally(|family| listed.child_failed(os::now(), family, error));
        }
    }
}

/// Refuses a list that holds a rank twice, holds a number that is no rank of `world`, or lacks this rank.
fn check_members(world: World, members: &[usize]) -> Result<()> {
    let mut seen = RankSet::default();
    for &member in members {
        world.check("member", member)?;
        if seen.contains(member) {
            return Err(Error::argument(format_args!("rank {member} is listed twice")));
        }
        seen.insert(member);
    }
    if !seen.contains(world.rank) {
        return Err(Error::argument(format_args!(
            "rank {} is not listed: only the listed ranks make this call",
            world.rank
        )));
    }
    Ok(())
}
