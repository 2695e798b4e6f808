//! What a rank tells the others about itself, and the listeners that it speaks of.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use super::addressing::Addressing as Site;
use super::addressing::{Addressing, PeerAddress};
use super::handshake::Secret;
use crate::config::Settings;
use crate::os::{self, Socket};
use crate::{Backend, Error, ErrorKind, Result, Transport};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Names the rank's local listener, and makes every roster unlike any other.
    nonce: [u8; 16],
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
    /// `None` for a rank with no TCP listener.
    pub address: Option<PeerAddress>,
}

/// The listeners of a rank that is joining. They close once it is connected.
#[derive(Default)]
pub struct Listeners {
    pub local: Option<Socket>,
    pub tcp: Option<Socket>,
}

impl PeerInfo {
    /// Describes the calling thread, and opens its listeners as `addressing` says. A world of threads has none.
    pub fn new(addressing: Option<&Addressing>, settings: &Settings) -> Result<(Self, Listeners)> {
        let mut processors = Vec::new();
        for processor in os::usable_processors() {
            processors.resize(processor / 64 + 1, 0);
            processors[processor / 64] |= 1 << (processor % 64);
        }
        let mut info = Self {
            nonce: os::random()?,
            host: Secret::from_text(&["host", &os::kernel_identity()]).prefix(),
            processors,
            quota: os::cpu_quota(),
            cache: os::cache_size(2).unwrap_or(512 << 10),
            allows_shm: settings.transport != Transport::Tcp,
            allows_tcp: settings.transport != Transport::Shm,
            wants_gpu: settings.device.is_some() || settings.backend == Backend::Nccl,
            address: None,
        };
        let mut listeners = Listeners::default();
        let Some(addressing) = addressing else { return Ok((info, listeners)) };
        if info.allows_shm {
            match os::listen_locally(&info.local_name()) {
                Ok(listener) => listeners.local = Some(listener),
                Err(_) if info.allows_tcp => info.allows_shm = false,
                Err(cause) => {
                    let message = format_args!("shared memory is required, but cannot be offered: {cause}");
                    return Err(Error::new(ErrorKind::Unavailable, message));
                }
            }
        }
        if info.allows_tcp {
            let (listener, address) = addressing.listen(settings)?;
            (listeners.tcp, info.address) = (Some(listener), Some(address));
        }
        Ok((info, listeners))
    }

    pub fn local_name(&self) -> String {
        hex::encode(self.nonce)
    }

    /// Where a rank at `addressing` can dial this one. Names are looked up once, and the call blocks meanwhile.
    pub fn addresses(&self, addressing: &Addressing) -> Result<Vec<SocketAddr>> {
        let (reactor, Some(address)) = (super::reactor::Reactor::default(), &self.address) else { return Ok(vec![]) };
        let mut lookup: super::reactor::Job<'_, _> = Box::pin(addressing.candidates(&reactor, address));
        loop {
            match super::reactor::advance(&mut lookup) {
                Some(found) => return found.map_err(|cause| Error::system("find a peer", cause)),
                None => reactor.wait(),
            }
        }
    }

    /// Whether the ranks of `roster` that share this one's CPU quota would overdraw it if they all spun.
    #[allow(dead_code)]
    pub fn overdraws_quota(&self, roster: &[Self]) -> bool {
        let sharing = roster.iter().filter(|other| other.host == self.host && other.quota == self.quota);
        self.quota.is_some_and(|quota| sharing.count() > quota.processors)
    }

    pub fn processors(&self) -> impl Iterator<Item = usize> {
        (0..self.processors.len() * 64).filter(|processor| self.processors[processor / 64] >> (processor % 64) & 1 == 1)
    }
}
