//! One rank's links and working memory, and the steps that algorithms take with them.
//!
//! An [`Endpoint`] lasts as long as its communicator and holds nothing of the caller's. A call's buffers are only
//! ever in its [`Exchange`], which borrows them.

mod driving;
mod exchange;
mod notes;
mod peers;
mod pipes;
mod queued_calls;
pub mod sharing;
mod trade;
mod transfers;
mod wait;
mod workspace;

use std::sync::Arc;

pub use driving::{block_on, drive_together};
pub use exchange::Exchange;
pub use notes::Waits;
#[cfg(test)]
pub use peers::SentTraffic;
pub use pipes::Pipes;
pub use queued_calls::{Caller, NeedToPass, NextPlaces, QueuedCalls};
pub use trade::TradeSizes;
pub use transfers::{BufferSupply, Delivery, transfer};
pub use workspace::Workspace;

use self::peers::Peers;
use self::sharing::Sharing;
use super::control::Control;
use super::plan::Plan;
use super::schedule::Schedules;
use super::topology::Topology;
use super::transport::Link;

/// All that one rank needs to run a collective. One call at a time uses it.
pub struct Endpoint {
    pub plan: Plan,
    pub schedules: Schedules,
    pub control: Arc<Control>,
    /// The number of the call that is running.
    pub number: u64,
    /// Whether a wait hands control back to the caller, who has other ranks to drive.
    pub is_cooperative: bool,
    pub sharing: Arc<Sharing>,
    pipes: Arc<Pipes>,
    pub workspace: Workspace,
    pub peers: Peers,
}

impl Endpoint {
    /// `links` has one link for each rank of the world.
    pub fn new(control: Arc<Control>, plan: Plan, links: Vec<Link>, pipes: Arc<Pipes>) -> Self {
        debug_assert_eq!(links.len(), control.world.ranks);
        Self {
            plan,
            schedules: Schedules::new(Topology::new(plan.hosts), control.world.rank),
            number: 0,
            is_cooperative: false,
            sharing: Arc::default(),
            workspace: Workspace::new(&plan),
            peers: Peers::new(control.world, links, pipes.waits.clone(), !plan.is_crowded),
            pipes,
            control,
        }
    }
}
