//! Drives the [protocol](crate::protocol)'s machines for a rank's threads: it adds the lock, the clock, the wakeups and
//! the sending of control messages.

mod latch;
mod post;
mod relatives;
mod state;
#[cfg(all(test, not(loom)))]
mod tests;
mod waiting;

pub use post::PostOffice;
pub use relatives::{Channel, Relatives, State};
pub use state::Control;
pub use waiting::LongWait;
