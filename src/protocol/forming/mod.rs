//! The one way in which a communicator is made from another: agree on a list of members, connect it, and keep it.
//!
//! `split` and `subgroup` are given their list, and `shrink` and `replace` find theirs by a ballot. A join has its list
//! from the [rendezvous](super::rendezvous), and then [connects](Joining) it like the rest.

mod connecting;
mod listed;
mod survivors;

use std::time::Instant;

pub use connecting::Joining;
pub use listed::{Listed, ParentFailure};
use serde::Serialize;
pub use survivors::{Quorum, Survivors};

use super::family::{CommunicatorId, Family};
use super::rank_set::RankSet;
use crate::{Error, Result};

/// Tells a communicator from all others that are made from the same parent. The communicator's name is derived from
/// its tag and its members, so ranks with different lists never meet.
#[derive(Clone, Debug, Serialize)]
pub enum Tag {
    /// The parent's split with this number.
    Split(u64),
    /// The use with this number of one list in `subgroup`.
    Subgroup(u64),
    /// A shrink that leaves out these ranks.
    Shrink { excluded: Box<RankSet> },
}

/// What the driver does next.
pub enum FormingStep {
    /// Poll again when anything changes, and within [`Timers::LONGEST_SLEEP`](super::Timers::LONGEST_SLEEP).
    Wait,
    /// Open a communicator of these members of the parent, and say so with [`Forming::opened`].
    Open { tag: Tag, members: Vec<usize> },
    /// Close this communicator, which was opened before.
    Close(CommunicatorId),
    /// Keep this communicator, and close the rest.
    Keep(CommunicatorId),
}

/// A machine that forms a communicator.
pub trait Forming {
    /// Says what the driver does next, or fails if no communicator can be formed.
    fn poll(&mut self, now: Instant, family: &mut Family) -> Result<FormingStep>;

    /// Takes the id of the communicator that the driver has opened for a [`FormingStep::Open`].
    fn opened(&mut self, id: CommunicatorId);

    /// The member of the parent that the last poll waited for, if it is known.
    fn awaited(&self) -> Option<usize>;
}

/// Makes an `error` of a new communicator name its rank by the parent's number for it, which `members` gives.
fn renumbered(error: Error, members: &[usize]) -> Error {
    let Some(new) = error.rank() else { return error };
    let Some(&old) = members.get(new) else { return error };
    if new == old {
        return error;
    }
    let context = format_args!("rank {old} could not become number {new} of the new communicator, which says");
    error.context(context).blaming(old)
}
