//! What a failure in one communicator means for the others that a rank has made from the same join.
//!
//! Those that hold the lost rank fail too. In the rest this rank is *absent* until it uses one of them again: it
//! may never come back, so its peers there wait for it only briefly.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use super::message::{Absence, AbsenceCause, ControlMessage};
use super::rank_set::RankSet;
use super::state::{Control, Family};
use crate::os::lock;
use crate::{Error, ErrorKind};

impl Control {
    /// Records that `child` is made of these `members` of this communicator.
    pub fn add_child(self: &Arc<Self>, child: &Arc<Self>, members: &[usize]) {
        let family = self.family.get_or_init(|| Family {
            communicators: Arc::new(Mutex::new(vec![Arc::downgrade(self)])),
            original_ranks: (0..self.world.ranks).collect(),
            parent_ranks: Vec::new(),
            has_spread_loss: false.into(),
        });
        child.family.get_or_init(|| Family {
            communicators: family.communicators.clone(),
            original_ranks: members.iter().map(|&member| family.original_ranks[member]).collect(),
            parent_ranks: family.original_ranks.clone(),
            has_spread_loss: false.into(),
        });
        let mut communicators = lock(&family.communicators);
        communicators.retain(|each| each.strong_count() > 0);
        communicators.push(Arc::downgrade(child));
    }

    /// The number that `rank` had in the join that this communicator comes from.
    pub fn original_rank(&self, rank: usize) -> usize {
        self.family.get().and_then(|family| family.original_ranks.get(rank).copied()).unwrap_or(rank)
    }

    /// The family's communicators that have not failed.
    fn working_relatives(&self) -> Vec<Arc<Self>> {
        let Some(family) = self.family.get() else { return Vec::new() };
        let all: Vec<_> = lock(&family.communicators).iter().filter_map(Weak::upgrade).collect();
        all.into_iter().filter(|relative| relative.failure().is_none()).collect()
    }

    fn original_ranks(&self) -> RankSet {
        (0..self.world.ranks).map(|rank| self.original_rank(rank)).collect()
    }

    /// The original number of the lost rank that this communicator failed for, if it did.
    fn lost_original(&self) -> Option<usize> {
        let failure = self.failure().filter(|failure| failure.kind() == ErrorKind::RankLost)?;
        let knowledge = self.knowledge();
        match failure.rank() {
            Some(rank) => knowledge.departure(rank).map(|_| self.original_rank(rank)),
            None => knowledge.absences().find_map(|(_, absence)| match absence.cause {
                Some(AbsenceCause::Lost(original)) => Some(original),
                _ => None,
            }),
        }
    }

    /// Called when a call here has failed.
    pub(super) fn spread_loss(&self) {
        let (Some(family), Some(lost)) = (self.family.get(), self.lost_original()) else { return };
        if family.has_spread_loss.swap(true, Ordering::Relaxed) {
            return;
        }
        for relative in self.working_relatives() {
            let Some(rank) = (0..relative.world.ranks).find(|&rank| relative.original_rank(rank) == lost) else {
                relative.set_absence(Some(AbsenceCause::Lost(lost)));
                continue;
            };
            let unseen = || Error::of_rank(ErrorKind::RankLost, rank, "is lost, as a related communicator has seen");
            let error = relative.knowledge().departure(rank).unwrap_or_else(unseen);
            match error.kind() {
                ErrorKind::RankLost => relative.fail_from_outside(error),
                _ => relative.set_absence(Some(AbsenceCause::Lost(lost))),
            }
        }
    }

    /// Called as this communicator shrinks, which a rank that waits in one made of its members would never do.
    /// Those for which `is_successor` holds are what it shrinks to.
    pub fn be_absent_from_children(&self, is_successor: impl Fn(&Arc<Self>) -> bool) {
        let (own, cause) =
            (self.original_ranks(), self.lost_original().map_or(AbsenceCause::Shrinking, AbsenceCause::Lost));
        let children = self.working_relatives().into_iter().filter(|relative| own.includes(&relative.original_ranks()));
        children.filter(|child| !is_successor(child)).for_each(|child| child.set_absence(Some(cause)));
    }

    #[cold]
    pub fn end_absences(&self) {
        self.set_absent(false);
        self.working_relatives().iter().for_each(|relative| relative.set_absence(None));
    }

    fn set_absence(&self, cause: Option<AbsenceCause>) {
        self.update(|knowledge| {
            let (rank, last) = (self.world.rank, knowledge.absence(self.world.rank));
            self.set_absent(cause.is_some());
            if last.cause != cause {
                let absence = Absence { version: last.version + 1, entered: knowledge.own.entered, cause };
                knowledge.publish(ControlMessage::Absence { rank, absence });
            }
        });
    }

    /// Why a wait for the absent `rank` has ended.
    pub(super) fn absence_error(&self, rank: usize, cause: AbsenceCause) -> Error {
        let AbsenceCause::Lost(original) = cause else {
            return Error::of_rank(ErrorKind::Aborted, rank, "has left to shrink the parent communicator");
        };
        let parent_ranks = self.family.get().map_or(&[][..], |family| &family.parent_ranks);
        let lost = match parent_ranks.iter().position(|&each| each == original) {
            Some(number) => format!("rank {number} of the parent communicator"),
            None => format!("rank {original} of the original communicator"),
        };
        // It is no rank of this communicator, so the error has no number to give.
        Error::new(
            ErrorKind::RankLost,
            format_args!("{lost} is lost, and this call waits for a rank that failed with it"),
        )
    }
}
