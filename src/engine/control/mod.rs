//! Drives the [protocol](crate::protocol)'s machines for a rank's threads: it adds the lock, the clock, the wakeups and
//! the sending of control messages.

mod channel;
mod latch;
mod shared_family;
mod signals;
mod state;
#[cfg(all(test, not(loom)))]
mod tests;
mod thread_hub;
mod waiting;

pub use channel::Channel;
pub use shared_family::{FamilyState, SharedFamily};
pub use state::Control;
pub use thread_hub::ThreadHub;
pub use waiting::LongWait;
