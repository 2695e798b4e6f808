//! Ordered, non-blocking message links between pairs of ranks.

mod cold;
mod link;
mod message;
mod pending;
mod ring;
mod shm;
mod tcp;
mod wakeup;

pub use link::{Link, LinkRequests};
pub use message::{Fault, Message, Progress};
pub use ring::sleep_fence;
pub use shm::Layout;
pub(crate) use wakeup::{PollList, Wakeup};
