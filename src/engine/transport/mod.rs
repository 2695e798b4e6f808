//! Ordered, non-blocking message links between pairs of ranks.

mod cold;
mod link;
mod message;
mod ring;
mod shm;
mod tcp;
mod wakeup;

pub use link::Link;
pub use message::{Fault, Message, Progress};
pub use ring::sleep_fence;
pub use shm::{Layout, ShmLink};
pub use tcp::TcpLink;
pub use wakeup::{PollList, Wakeup};
