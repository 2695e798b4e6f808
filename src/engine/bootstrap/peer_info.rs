//! What a rank tells the others about itself.

use serde::{Deserialize, Serialize};

use super::addressing::{Addressing, PeerAddress};
use super::listeners::{ListenerId, ListenerInfo};
use super::secret::Secret;
use crate::config::{Encryption, Settings};
use crate::engine::profile::Profile;
use crate::{Error, Result, Transport, os};

/// One rank's entry in the roster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Makes every roster unlike any other.
    pub(super) nonce: [u8; 16],
    pub(super) listener: ListenerId,
    /// Whether the rank has been in this job before, and joins again to admit replacements.
    pub(super) is_survivor: bool,
    /// Tells a kernel's network namespaces apart.
    namespace: [u8; 8],
    pub profile: Profile,
    pub(super) allows_tcp: bool,
    /// Whether the rank encrypts what it sends to other hosts.
    encrypts: bool,
    /// Whether the rank leaves the zeros out of what it sends to other hosts.
    packs: bool,
    /// `None` for a rank with no TCP listener.
    pub(super) address: Option<PeerAddress>,
}

impl PeerInfo {
    /// Describes the calling thread as a rank with no listeners, as those of a world of threads are.
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            nonce: os::random()?,
            listener: ListenerId::default(),
            is_survivor: false,
            namespace: Secret::from_text(&["namespace", &os::network_namespace()]).prefix(),
            profile: Profile::new(settings),
            allows_tcp: settings.transport != Transport::Shm,
            encrypts: settings.encryption != Encryption::Never,
            packs: settings.packs,
            address: None,
        })
    }

    /// Describes the calling thread as a rank behind `listeners`.
    pub fn behind(listeners: ListenerInfo, addressing: &Addressing, settings: &Settings) -> Result<Self> {
        let address = listeners.tcp_port.map(|port| addressing.address(port, settings));
        let mut info = Self { listener: listeners.id, address, ..Self::new(settings)? };
        info.profile.allows_shm = listeners.has_local;
        Ok(info)
    }

    /// The name of the rank's local socket.
    pub fn local_name(&self) -> String {
        hex::encode(self.listener)
    }

    /// Whether no network lies between the two ranks.
    pub fn is_beside(&self, other: &Self) -> bool {
        if !self.shares_namespace_with(other) {
            return false;
        }
        match (&self.address, &other.address) {
            (Some(own), Some(theirs)) => own.prefers_same_host(theirs),
            _ => true,
        }
    }

    /// Whether the two ranks run under one kernel, and in one of its network namespaces.
    fn shares_namespace_with(&self, other: &Self) -> bool {
        self.profile.host == other.profile.host && self.namespace == other.namespace
    }

    /// Whether the data between the two ranks is packed.
    pub fn packs_for(&self, other: &Self) -> bool {
        self.packs && !self.is_beside(other)
    }

    /// Whether the two ranks are expected to share memory. Only trying it can tell for certain.
    pub fn can_share_memory_with(&self, other: &Self) -> bool {
        self.profile.allows_shm && other.profile.allows_shm && self.shares_namespace_with(other)
    }
}

/// Fails if a job spans hosts, and only some of its ranks turn encryption or packing off. One rank's data is part of
/// what the others send, so neither choice could be kept.
pub fn check_wire_settings(roster: &[PeerInfo]) -> Result<()> {
    let first = &roster[0];
    if roster.iter().all(|info| info.is_beside(first)) {
        return Ok(());
    }
    for (rank, info) in roster.iter().enumerate() {
        check_same_switch("NCCL_STUB_ENCRYPT", first.encrypts, rank, info.encrypts)?;
        check_same_switch("NCCL_STUB_PACK", first.packs, rank, info.packs)?;
    }
    Ok(())
}

/// Fails if the switch that `variable` sets is on at only one of rank 0 and `rank`.
fn check_same_switch(variable: &str, is_on_at_first: bool, rank: usize, is_on_at_rank: bool) -> Result<()> {
    if is_on_at_first == is_on_at_rank {
        return Ok(());
    }
    let on = format!("join without {variable}=0");
    let off = format!("join with {variable}=0");
    Err(if is_on_at_first { Error::mismatch((0, on), (rank, off)) } else { Error::mismatch((0, off), (rank, on)) })
}
