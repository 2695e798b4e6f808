//! What a communicator of processes shares between its callers and the thread that makes its connections.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::addressing::Addressing;
use super::agenda::Seat;
use super::handshake::Secret;
use super::peer_info::PeerInfo;
use crate::engine::control::Control;
use crate::engine::plan::Plan;
use crate::engine::transport::LinkRequests;

pub struct Mesh {
    pub control: Arc<Control>,
    pub roster: Arc<[PeerInfo]>,
    pub plan: Plan,
    /// The secret of the join that this communicator comes from.
    pub secret: Arc<Secret>,
    pub addressing: Addressing,
    pub links: Arc<LinkRequests>,
    pub seat: Seat,
    pub is_closed: AtomicBool,
}
