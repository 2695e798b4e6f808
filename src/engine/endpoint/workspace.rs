//! An endpoint's working memory.

use super::sharing::BufferLocation;
use crate::engine::plan::Plan;
use crate::memory::Scratch;
use crate::operation::LabelHash;

/// The scratch memory of the algorithms. Each part is allocated when it is first used.
pub struct Workspace {
    /// Private copies of the data. One algorithm runs at a time, and divides this memory as it needs.
    pub work: Scratch,
    /// The partial results of a fold.
    pub partials: Scratch,
    /// The text of a label, on its way to peers.
    pub(super) label: Scratch,
    /// Where the buffers of this host's ranks lie.
    pub locations: Scratch,
}

impl Workspace {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            work: Scratch::new(plan.work_bytes()),
            partials: Scratch::new(plan.partials_bytes()),
            label: Scratch::new(LabelHash::MAX_TEXT),
            locations: Scratch::new(plan.hosts.fullest * size_of::<[BufferLocation; 2]>()),
        }
    }
}
