//! What a rank tells the others about itself, and the listeners that it speaks of.

use serde::{Deserialize, Serialize};

use super::addressing::{Addressing, PeerAddress};
use super::handshake::Secret;
use crate::config::{Order, Settings};
use crate::os::{self, Socket};
use crate::{Backend, Error, ErrorKind, Result, Transport};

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
    /// The same for ranks that share processors.
    pub host: [u8; 8],
    /// The processors that the rank may use, one bit each.
    processors: Vec<u64>,
    quota: Option<os::CpuQuota>,
    /// The size of a core's own cache, in bytes.
    pub cache: usize,
    pub allows_shm: bool,
    pub allows_tcp: bool,
    /// Whether the rank names a device or requires NCCL.
    pub wants_gpu: bool,
    /// Whether the rank is set to [`Order::Hosts`].
    pub follows_hosts: bool,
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
        let mut processors = Vec::new();
        for processor in os::usable_processors() {
            processors.resize(processor / 64 + 1, 0);
            processors[processor / 64] |= 1 << (processor % 64);
        }
        let namespace = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
        Ok(Self {
            nonce: os::random()?,
            listener: ListenerId::default(),
            is_survivor: false,
            namespace: Secret::from_text(&["namespace", &namespace.to_string_lossy()]).prefix(),
            host: Secret::from_text(&["host", &os::kernel_identity()]).prefix(),
            processors,
            quota: os::cpu_quota(),
            cache: os::cache_size(2).unwrap_or(512 << 10),
            allows_shm: settings.transport != Transport::Tcp,
            allows_tcp: settings.transport != Transport::Shm,
            wants_gpu: settings.device.is_some() || settings.backend == Backend::Nccl,
            follows_hosts: settings.order == Order::Hosts,
            address: None,
        })
    }

    /// Describes the calling thread as a rank behind `listeners`.
    pub fn behind(listeners: ListenerInfo, addressing: &Addressing, settings: &Settings) -> Result<Self> {
        let address = listeners.port.map(|port| addressing.address(port, settings));
        Ok(Self { listener: listeners.id, allows_shm: listeners.has_local, address, ..Self::new(settings)? })
    }

    pub fn local_name(&self) -> String {
        hex::encode(self.listener)
    }

    /// Whether the two are expected to share memory. Only trying it can tell for certain.
    pub fn can_share_memory_with(&self, other: &Self) -> bool {
        self.allows_shm && other.allows_shm && (self.host, self.namespace) == (other.host, other.namespace)
    }

    /// Whether the ranks of `roster` that share this one's CPU quota would overdraw it if they all spun.
    pub fn overdraws_quota(&self, roster: &[Self]) -> bool {
        let sharing = roster.iter().filter(|other| other.host == self.host && other.quota == self.quota);
        self.quota.is_some_and(|quota| sharing.count() > quota.processors)
    }

    pub fn processors(&self) -> impl Iterator<Item = usize> {
        (0..self.processors.len() * 64).filter(|processor| self.processors[processor / 64] >> (processor % 64) & 1 == 1)
    }
}
