//! What a rank tells the others about itself, and the listeners that it speaks of.

use serde::{Deserialize, Serialize};

use super::addressing::{Addressing, PeerAddress};
use super::handshake::Secret;
use crate::config::{Encryption, Settings};
use crate::engine::profile::Profile;
use crate::os::{self, Socket};
use crate::{Error, ErrorKind, Result, Transport};

/// Tells a process's listeners from all others, and names the local one.
pub type ListenerId = [u8; 16];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Makes every roster unlike any other.
    pub nonce: [u8; 16],
    pub listener: ListenerId,
    /// Whether the rank has been in this job before, and joins again to admit replacements.
    pub is_survivor: bool,
    /// Tells a kernel's network namespaces apart.
    namespace: [u8; 8],
    pub profile: Profile,
    pub allows_tcp: bool,
    /// Whether what it sends to other hosts is encrypted, and whether that is packed.
    encrypts: bool,
    packs: bool,
    /// `None` for a rank with no TCP listener.
    pub address: Option<PeerAddress>,
}

pub struct Listeners {
    pub local: Option<Socket>,
    pub tcp: Option<Socket>,
    pub info: ListenerInfo,
}

#[derive(Clone, Copy)]
pub struct ListenerInfo {
    pub id: ListenerId,
    has_local: bool,
    port: Option<u16>,
}

impl Listeners {
    pub fn open(addressing: &Addressing, settings: &Settings) -> Result<Self> {
        let id = os::random()?;
        let local = match (settings.transport != Transport::Tcp).then(|| os::listen_locally(&hex::encode(id))) {
            Some(Err(cause)) if settings.transport == Transport::Shm => {
                let message = format_args!("shared memory is required, but cannot be offered: {cause}");
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            local => local.and_then(Result::ok),
        };
        let (tcp, port) =
            (settings.transport != Transport::Shm).then(|| addressing.listen(settings)).transpose()?.unzip();
        Ok(Self { info: ListenerInfo { id, has_local: local.is_some(), port }, local, tcp })
    }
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
        let address = listeners.port.map(|port| addressing.address(port, settings));
        let mut info = Self { listener: listeners.id, address, ..Self::new(settings)? };
        info.profile.allows_shm = listeners.has_local;
        Ok(info)
    }

    pub fn local_name(&self) -> String {
        hex::encode(self.listener)
    }

    /// Whether no network lies between the two.
    pub fn is_beside(&self, other: &Self) -> bool {
        let mut addresses = self.address.iter().zip(&other.address);
        (self.profile.host, self.namespace) == (other.profile.host, other.namespace)
            && addresses.all(|(own, theirs)| own.prefers_same_host(theirs))
    }

    /// Whether the data between the two is packed.
    pub fn packs_for(&self, other: &Self) -> bool {
        self.packs && !self.is_beside(other)
    }

    /// Whether the two are expected to share memory. Only trying it can tell for certain.
    pub fn can_share_memory_with(&self, other: &Self) -> bool {
        let place = |info: &Self| info.profile.allows_shm.then_some((info.profile.host, info.namespace));
        place(self).is_some() && place(self) == place(other)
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
        let (variable, is_on) = if info.encrypts != first.encrypts {
            ("NCCL_STUB_ENCRYPT", info.encrypts)
        } else if info.packs != first.packs {
            ("NCCL_STUB_PACK", info.packs)
        } else {
            continue;
        };
        let call = |is_on| format!("join {} {variable}=0", if is_on { "without" } else { "with" });
        return Err(Error::mismatch((0, call(!is_on)), (rank, call(is_on))));
    }
    Ok(())
}
