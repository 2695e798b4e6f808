//! The CPU engine: a collective library of its own, over shared memory and TCP.

mod algorithm;
mod bootstrap;
mod control;
mod endpoint;
mod failures;
mod forming;
mod hosts;
mod plan;
mod profile;
mod rank;
mod register;
mod regroup;
mod replace;
mod schedule;
mod shrink;
mod stall_watch;
mod topology;
mod transport;
mod tree;
mod wire;

pub use bootstrap::UniqueId;
#[cfg(feature = "cli")]
pub(crate) use bootstrap::{HostFindings, LinkFindings, interfaces, probe_network};
pub(crate) use control::Control;
pub(crate) use endpoint::sharing::{HeldWindow, Registration};
pub(crate) use endpoint::{
    BufferSupply, Caller, Delivery, NeedToPass, NextPlaces, QueuedCalls, Waits, block_on, drive_together,
};
pub(crate) use rank::Engine;
pub(crate) use stall_watch::StallWatch;
