//! What a communicator of processes shares between its callers and the thread that makes its connections.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use super::addressing::Addressing;
use super::handshake::Secret;
use super::peer_info::PeerInfo;
use crate::Error;
use crate::engine::control::{Control, RankSet};
use crate::engine::plan::Plan;
use crate::engine::transport::LinkRequests;

/// The same on all ranks of one communicator, and on no other's.
pub type CommunicatorId = [u8; 16];

pub struct Mesh {
    pub id: CommunicatorId,
    pub control: Arc<Control>,
    pub roster: Vec<PeerInfo>,
    pub plan: Plan,
    /// The secret of the join that this communicator comes from.
    pub secret: Arc<Secret>,
    pub addressing: Addressing,
    pub links: Arc<LinkRequests>,
    /// The peers that lack a connection which is made at the start.
    pub missing: Mutex<RankSet>,
    /// What this rank lacked, if it could not make a connection by its own fault.
    pub shortage: OnceLock<Error>,
    pub is_closed: AtomicBool,
}
