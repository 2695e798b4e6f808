//! The one way in which a communicator is made from another: agree on a list of members, connect it, and keep it.
//!
//! `split` and `subgroup` are given their list, and `shrink` and `replace` find theirs by a ballot. A join has its list
//! from the [rendezvous](super::rendezvous), and then [connects](Joining) it like the rest.

mod connecting;
mod listed;
mod survivors;

use std::time::Instant;

pub use connecting::Joining;
pub use listed::Listed;
use serde::Serialize;
pub use survivors::{Quorum, Survivors};

use super::family::{CommunicatorId, Family};
use super::rank_set::RankSet;
use crate::Result;

/// Tells a communicator from all others that are made from the same parent. Its name is derived from this, so ranks
/// with different lists never meet.
#[derive(Clone, Debug, Serialize)]
pub enum Tag {
    /// The parent's split with this number.
    Split(u64),
    /// The use with this number of one list in `subgroup`.
    Subgroup(u64),
    Shrink {
        excluded: Box<RankSet>,
    },
}

/// What the driver does next.
pub enum Step {
    /// Poll again when anything changes, and within [`Timers::LONGEST_SLEEP`](super::Timers::LONGEST_SLEEP).
    Wait,
    /// Open a communicator of these members of the parent, and say so with [`Forming::opened`].
    Open { tag: Tag, members: Vec<usize> },
    /// Close this one, which was opened before.
    Close(CommunicatorId),
    /// Keep this one, and close the rest.
    Keep(CommunicatorId),
}

pub trait Forming {
    fn poll(&mut self, now: Instant, family: &mut Family) -> Result<Step>;

    fn opened(&mut self, id: CommunicatorId);

    /// The member of the parent that the last poll waited for, if it is known.
    fn awaited(&self) -> Option<usize>;
}
