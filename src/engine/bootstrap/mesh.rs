//! What a communicator of processes shares between its callers and the thread that makes its connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::addressing::Addressing;
use super::peer_info::PeerInfo;
use super::ready_queue::BackgroundTask;
use super::secret::Secret;
use crate::engine::control::Control;
use crate::engine::plan::Plan;
use crate::engine::transport::LinkRequests;

/// All that the background thread needs to connect this rank to any peer of one communicator.
pub struct Mesh {
    pub(super) control: Arc<Control>,
    pub(super) roster: Arc<[PeerInfo]>,
    pub(super) plan: Plan,
    /// The secret of the join that this communicator comes from.
    pub(super) secret: Arc<Secret>,
    pub(super) addressing: Addressing,
    pub(super) links: Arc<LinkRequests>,
    pub(super) task: BackgroundTask,
    pub(super) is_closed: AtomicBool,
}

impl Mesh {
    pub fn own_rank(&self) -> usize {
        self.control.world.rank
    }

    /// Has the background thread close the communicator's connections, and let go of it.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
        (self.task.nudge)();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }
}
