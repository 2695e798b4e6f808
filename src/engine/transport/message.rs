//! What every kind of link speaks of.

use crate::memory::Span;
use crate::operation::Call;

/// A message that has arrived. The link lends its data until it is released.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub call: Call,
    pub data: Span<'a>,
}

/// What an attempt achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Stuck,
    Moved,
    Done,
}

/// A peer broke the protocol.
#[derive(Debug)]
pub enum Fault {
    Oversized(usize),
}
