//! What trouble in one communicator means for the other communicators from the same join.
//!
//! When a call fails for a lost rank, the communicators that hold that rank fail too. In the rest this rank is *absent*
//! until it uses one of them again: it may never come back, so its peers there wait for it only briefly.

use super::{CommunicatorId, Family};
use crate::ErrorKind;
use crate::protocol::message::{AbsenceCause, lost_in_related_communicator};
use crate::protocol::rank_set::RankSet;
use crate::protocol::replica::Replica;

/// A rank that was named when one of this rank's calls timed out.
pub(super) struct OverdueRank {
    original: usize,
    /// This rank's steps at the time. Once this rank has made more, the timeout no longer counts.
    steps: u64,
}

impl Family {
    /// Notes that a call on `id` has failed. This is the one place where such a failure reaches the related communicators.
    pub fn note_failed_call(&mut self, id: CommunicatorId) {
        let replica = self.replica(id);
        let Some(failure) = replica.failure() else { return };
        // Whatever a communicator has to say once it has been shrunk is old news.
        if replica.membership().has_called() {
            return;
        }
        if failure.error.kind() == ErrorKind::Timeout
            && let Some(rank) = failure.error.rank()
            && let Some(&original) = replica.lineage.members().get(rank)
        {
            self.overdue = Some(OverdueRank { original, steps: self.steps() });
        } else if let Some(lost) = lost_original(replica)
            && !self.handled_losses.contains(lost)
        {
            self.handled_losses.insert(lost);
            self.spread_loss(lost);
        }
    }

    /// Fails the communicators that hold the rank that joined as `lost`, and makes this rank absent from the rest.
    fn spread_loss(&mut self, lost: usize) {
        for id in self.working() {
            let replica = self.replica_mut(id);
            let Some(rank) = replica.lineage.rank_of(lost) else {
                replica.set_absence(Some(AbsenceCause::Lost(lost)));
                continue;
            };
            match replica.how_gone(rank) {
                None => replica.fail(&lost_in_related_communicator(rank)),
                Some(departure) if departure.is_loss() => replica.fail(&departure.error(rank)),
                // The rank may have closed this communicator in good order before it was lost.
                Some(_) => replica.set_absence(Some(AbsenceCause::Lost(lost))),
            }
        }
    }

    /// The member of `id` that this rank's last call, in any communicator, timed out on.
    pub(in crate::protocol) fn overdue_member(&self, id: CommunicatorId) -> Option<usize> {
        let overdue = self.overdue.as_ref()?;
        if overdue.steps != self.steps() {
            return None;
        }
        self.replica(id).lineage.rank_of(overdue.original)
    }

    /// Makes this rank absent from the communicators whose ranks are all members of `id`, which is starting to shrink.
    /// A member that went on waiting for this rank in one of those would never come to the shrink.
    pub(in crate::protocol) fn be_absent_from_children(&mut self, id: CommunicatorId) {
        let parent = self.replica(id);
        let cause = lost_original(parent).map_or(AbsenceCause::Shrinking, AbsenceCause::Lost);
        let members = parent.lineage.member_set();
        for id in self.working() {
            let replica = self.replica_mut(id);
            let is_child = members.includes(&replica.lineage.member_set());
            replica.set_absence(is_child.then_some(cause));
        }
    }

    /// Notes that `id` has shrunk to leave out `excluded`. The loss of those ranks is then no news to any communicator.
    pub(in crate::protocol) fn note_shrunk(&mut self, id: CommunicatorId, excluded: RankSet) {
        let members = self.replica(id).lineage.members();
        // `replace` can exclude a number that is no rank's.
        let originals: RankSet = excluded.iter().filter_map(|rank| members.get(rank).copied()).collect();
        self.handled_losses |= originals;
        self.overdue = None;
    }

    /// Makes this rank present in all its communicators, because it is using one of them again.
    pub fn end_absences(&mut self) {
        for id in self.ids() {
            self.replica_mut(id).set_absence(None);
        }
    }

    /// The communicators that have not failed.
    fn working(&self) -> Vec<CommunicatorId> {
        let working = self.communicators.iter().filter(|(_, replica)| replica.failure().is_none());
        working.map(|(&id, _)| id).collect()
    }
}

/// The original number of the lost rank, if the communicator has failed because a rank is lost.
fn lost_original(replica: &Replica) -> Option<usize> {
    let error = &replica.failure()?.error;
    if error.kind() != ErrorKind::RankLost {
        return None;
    }
    let Some(rank) = error.rank() else {
        // The lost rank is no member, and only the absence that it caused names it.
        return replica.absences().find_map(|(_, absence)| match absence.cause? {
            AbsenceCause::Lost(original) => Some(original),
            AbsenceCause::Shrinking => None,
        });
    };
    // The error may name one end of a broken connection, which lives on and may have left since.
    let departure = replica.how_gone(rank)?;
    if departure.is_loss() { Some(replica.lineage.original_of(rank)) } else { None }
}
