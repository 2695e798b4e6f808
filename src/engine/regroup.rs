//! Makes a communicator of some of another's ranks, which are listed or found by color.

use std::sync::atomic::Ordering;

use super::bootstrap::Connected;
use super::rank::Engine;
use crate::operation::{Call, Operation};
use crate::os::{self, lock};
use crate::protocol::RankSet;
use crate::protocol::forming::{Listed, ParentFailure};
use crate::{Error, Result};

impl Engine {
    /// Every rank calls this. Those with one color get a communicator, ordered by key and then by old rank.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let own = [color.is_some().into(), color.unwrap_or(0), key.cast_unsigned()];
        let all = self.all_gather(Operation::Split, own)?;
        // No other split has this number, and so the same child.
        let number = self.splits.fetch_add(1, Ordering::Relaxed);
        if color.is_none() {
            return Ok(None);
        }
        let mut members: Vec<_> = (0..all.len()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2].cast_signed());
        let control = &self.control;
        let listed = control.relatives.locally(|family| Listed::split(os::now(), family, control.id, members, number));
        self.make_child(listed, true).map(Some)
    }

    /// The listed ranks call this with the same list, and get a communicator in its order. If it is not
    /// `strict`, this communicator may have failed already, as when the caller knows whom to leave out.
    pub fn regroup(&self, members: &[usize], strict: bool) -> Result<Self> {
        let world = self.world();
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
        if strict || self.is_inherited() {
            self.check()?;
        }
        let number = *lock(&self.subgroup_calls).entry(members.to_vec()).and_modify(|calls| *calls += 1).or_insert(1);
        let control = &self.control;
        let parent_failure = if strict { ParentFailure::IsFatal } else { ParentFailure::IsIgnored };
        let listed = (control.relatives)
            .update(|family| Listed::subgroup(os::now(), family, control.id, members.to_vec(), number, parent_failure));
        self.make_child(listed, strict)
    }

    fn make_child(&self, mut listed: Listed, strict: bool) -> Result<Self> {
        // The least number of survivors speaks of the whole job.
        let mut settings = self.settings().clone();
        settings.min_survivors = Some(1);
        let attempt = || -> Result<Self> {
            loop {
                let network = self.form(&mut listed, None, &settings)?;
                let child = Self::start(Connected { network, origin: None, is_replacement: false });
                match child.agree(Call::bare(Operation::Join)) {
                    Ok(()) => return Ok(child),
                    // The machine now ends in the error that this communicator should have.
                    Err(error) => {
                        self.control.relatives.locally(|family| listed.child_failed(os::now(), family, error))
                    }
                }
            }
        };
        // Members may be waiting for us, and have only this communicator to hear from.
        self.fail_on_panic(attempt).map_err(|error| {
            let first = self.control.fail_in(error.clone(), Some(&"making a sub-communicator"));
            if strict { first } else { error }
        })
    }
}
