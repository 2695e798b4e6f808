//! The calls that are queued behind a thread which waits in a send or a receive, and which may have to pass it.

use crate::Result;
use crate::operation::Task;

/// The calls that use one direction of a pipe are numbered in the order in which they come, and that number is a call's
/// *place*. For each peer, this holds the place of the next receive and then that of the next send.
pub type NextPlaces = Vec<[u64; 2]>;

/// What kind of thread runs a call's transfers.
#[derive(Clone, Copy)]
pub enum Caller<'a> {
    /// The thread drives other ranks too, so a wait hands control back to it.
    Cooperative,
    /// The thread drives this rank alone, so a wait blocks it, along with any calls that are queued behind it.
    Alone(Option<&'a dyn QueuedCalls>),
}

/// The calls that are queued behind the current thread's.
pub trait QueuedCalls {
    /// When the queued calls should be let pass.
    fn need(&self) -> NeedToPass;

    /// Lets the queued calls run while the current thread waits in `tasks`. `places` are those that the thread's own
    /// next transfers would get.
    fn let_pass(&self, tasks: &[Task<'_>], places: NextPlaces);

    /// Checks the `place` that the current thread's transfer with `peer` has got. It fails if a call that passed the
    /// thread has taken an earlier place, since the peer would then pair the transfers wrongly.
    fn check_place(&self, peer: usize, is_send: bool, place: u64) -> Result<()>;
}

/// When queued calls should be let pass a thread that waits.
#[derive(Clone, Copy, PartialEq)]
pub enum NeedToPass {
    /// They stay behind it.
    None,
    /// They pass if the wait turns out to be part of a cycle of waits.
    IfDeadlocked,
    /// They pass as soon as it waits.
    Now,
}
