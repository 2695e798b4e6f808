//! Lets the caller of [`transfer`](super::transfer) provide each buffer only while its transfer is under way.

use crate::Result;
use crate::operation::Task;

/// Provides the buffers of a group's sends and receives, so that they can take turns with a bounded amount of memory.
/// The transfers of one peer and direction begin and end in order.
pub trait BufferSupply {
    /// Makes the buffer of `task` ready to be sent or received into, and says how its data travels. Only a send can
    /// choose to be direct.
    fn begin(&self, task: &Task<'_>) -> Result<Delivery>;

    /// Whether the receiver has taken the data of the direct send `task`.
    fn is_taken(&self, task: &Task<'_>) -> bool;

    /// Takes the data of a direct send that has come for the receive `task`, in place of [`begin`](Self::begin).
    ///
    /// Returns how many of the following receives that data fills too, or `None` if `task` takes no direct sends.
    fn take_direct(&self, task: &Task<'_>) -> Result<Option<usize>>;

    /// Takes the buffer of `task` back, once its transfer is done.
    fn end(&self, task: &Task<'_>) -> Result<()>;
}

/// How a message's data travels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// The data follows its header through the pipe.
    Data,
    /// Only the header goes through the pipe. The receiver's supply takes the data directly from the sender's, and the
    /// send waits until it has.
    Direct,
}
