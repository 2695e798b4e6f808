//! What else a thread that waits in a send or a receive may be holding up.

use crate::Result;
use crate::operation::Task;

/// For each peer, the place that the next receive from it gets among those, and the same for a send.
pub type Places = Vec<[u64; 2]>;

/// The thread that runs some transfers.
#[derive(Clone, Copy)]
pub enum Caller<'a> {
    /// It drives other ranks too, so a wait hands control back to it.
    Cooperative,
    Alone(Option<&'a dyn Bystanders>),
}

/// The calls that are queued behind the thread.
pub trait Bystanders {
    fn need(&self) -> Need;

    /// Lets them go on while the thread waits in `tasks`.
    fn let_pass(&self, tasks: &[Task<'_>], places: Places);

    /// Fails if one of them has taken the place before this, which should have been the thread's own.
    fn check_place(&self, peer: usize, is_send: bool, place: u64) -> Result<()>;
}

/// When the bystanders should be let pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    None,
    IfDeadlocked,
    Now,
}
