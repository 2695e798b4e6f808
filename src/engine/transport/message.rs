//! The types that all kinds of link have in common.

use crate::memory::Span;
use crate::operation::Call;

/// A message that has arrived. Its data stays valid until the link releases it.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub call: Call,
    pub data: Span<'a>,
}

/// Which way a transfer goes, as this rank sees it. The values are used as indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkDirection {
    Receive = 0,
    Send = 1,
}

/// What an attempt achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing moved, so the caller may as well wait.
    Stuck,
    /// Something moved, and more is left to do.
    Moved,
    Done,
}

impl Progress {
    /// The progress of an attempt that has not finished its work.
    #[inline(always)]
    pub fn moved_if(has_moved: bool) -> Self {
        if has_moved { Self::Moved } else { Self::Stuck }
    }
}

/// A way in which a peer has broken the protocol.
#[derive(Debug)]
pub enum Fault {
    /// It announced a message of this many bytes, which is more than the link takes.
    Oversized(usize),
}
