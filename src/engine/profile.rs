//! What a rank's machine and settings mean for a world's [plan](super::plan).

use serde::{Deserialize, Serialize};

use crate::config::{Order, Settings};
use crate::operation::digest;
use crate::{Backend, Transport, os};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    /// The same for ranks that share processors.
    pub host: u64,
    /// The processors that the rank may use, one bit each.
    processors: Vec<u64>,
    quota: Option<os::CpuQuota>,
    /// The size of a core's own cache, in bytes.
    pub cache: usize,
    pub allows_shm: bool,
    /// Whether the rank names a device or requires NCCL.
    pub wants_gpu: bool,
    /// Whether the rank is set to [`Order::Hosts`].
    pub follows_hosts: bool,
}

impl Profile {
    /// That of the calling thread.
    pub fn new(settings: &Settings) -> Self {
        let mut processors = Vec::new();
        for processor in os::usable_processors() {
            processors.resize(processor / 64 + 1, 0);
            processors[processor / 64] |= 1 << (processor % 64);
        }
        Self {
            host: digest(os::kernel_identity().bytes().map(u64::from)),
            processors,
            quota: os::cpu_quota(),
            cache: os::cache_size(2).unwrap_or(512 << 10),
            allows_shm: settings.transport != Transport::Tcp,
            wants_gpu: settings.device.is_some() || settings.backend == Backend::Nccl,
            follows_hosts: settings.order == Order::Hosts,
        }
    }

    /// Whether those of this rank's `neighbours` that share its CPU quota would overdraw it if they all spun.
    pub fn overdraws_quota<'a>(&self, neighbours: impl Iterator<Item = &'a Self>) -> bool {
        let sharing = neighbours.filter(|other| other.quota == self.quota);
        self.quota.is_some_and(|quota| sharing.count() > quota.processors)
    }

    pub fn allowance(&self) -> os::Allowance {
        os::Allowance { processors: self.processors().collect(), quota: self.quota }
    }

    pub fn processors(&self) -> impl Iterator<Item = usize> {
        (0..self.processors.len() * 64).filter(|processor| self.processors[processor / 64] >> (processor % 64) & 1 == 1)
    }
}
