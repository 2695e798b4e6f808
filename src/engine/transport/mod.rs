//! Ordered, non-blocking message links between pairs of ranks.

mod byte_ring;
mod cold;
mod link;
mod message;
mod pending;
mod pipe;
mod ring;
mod shm;
mod tcp;
mod wakeup;

pub use link::{Link, LinkRequests, MadeLinks};
pub use message::{Fault, Progress};
pub use pending::Nudge;
pub use pipe::{PipeEnd, PipeReader};
pub use ring::sleep_fence;
pub use shm::{Layout, ShmLink};
pub(crate) use wakeup::{PollList, Ticket, Wakeup};
