//! An endpoint's working memory.

use super::sharing::BufferLocation;
use crate::engine::plan::Plan;
use crate::memory::Scratch;
use crate::operation::{LabelHash, World};

/// The scratch memory of the algorithms. Each part is allocated when it is first used.
pub struct Workspace {
    /// A private copy of the data, for the algorithms that need one.
    pub work: Scratch,
    /// Operands that have been copied or multiplied by a factor, one piece for each rank.
    pub operands: Scratch,
    /// The partial results of a fold.
    pub partials: Scratch,
    /// The text of a label, on its way to peers.
    pub(super) label: Scratch,
    /// Where the buffers of this host's ranks lie.
    pub locations: Scratch,
}

impl Workspace {
    pub(super) fn new(plan: &Plan, world: World) -> Self {
        Self {
            work: Scratch::new(plan.work_bytes()),
            operands: Scratch::new((world.ranks * plan.piece()).max(1 << 20)),
            partials: Scratch::new(plan.partials_bytes()),
            label: Scratch::new(LabelHash::MAX_TEXT),
            locations: Scratch::new(plan.hosts.fullest * size_of::<[BufferLocation; 2]>()),
        }
    }
}
