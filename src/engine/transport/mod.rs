//! Ordered, non-blocking message links between pairs of ranks.
//!
//! A pair has a [`Link`] for its collectives and a [`Pipe`] for its sends and receives. Each runs over shared memory or
//! over TCP. Nothing here waits: a caller that is stuck sleeps on its [`Wakeup`].

mod byte_ring;
mod cold;
mod link;
mod message;
mod nccl_counts;
mod pending;
mod pipe;
mod ring;
mod shm;
mod tcp;
mod wakeup;

pub use link::{Link, LinkRequests, MadeLinks};
pub use message::{Fault, LinkDirection, Progress};
pub use pending::MonitorWaker;
pub use pipe::{Pipe, PipeEnd, PipeReader};
pub use ring::sleep_fence;
pub use shm::{Layout, ShmLink};
pub(crate) use wakeup::{PollList, Ticket, Wakeup};
