//! What a rank's machine and settings mean for a world's [plan](super::plan).

use serde::{Deserialize, Serialize};

use crate::config::{Order, Settings};
use crate::operation::digest;
use crate::{Backend, Transport, os};

/// What a rank tells the others at the join, so that all of them make the same plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    /// A hash that identifies the running kernel, and so is equal for ranks that share processors.
    pub host: u64,
    /// The processors that the rank may use, one bit each.
    processors: Vec<u64>,
    /// The limit that the rank's control group puts on its processor time.
    quota: Option<os::CpuQuota>,
    /// The size of a core's own cache, in bytes.
    pub cache: usize,
    /// Whether the rank's links may use shared memory.
    pub allows_shm: bool,
    /// Whether the rank names a device or requires NCCL.
    pub wants_gpu: bool,
    /// Whether the rank is set to [`Order::Hosts`].
    pub follows_hosts: bool,
}

impl Profile {
    /// The profile of a rank that runs on the calling thread.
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

    /// The order in which the rank is set to reduce.
    pub fn order(&self) -> Order {
        if self.follows_hosts { Order::Hosts } else { Order::Fixed }
    }

    /// Whether those of this rank's `neighbours` that share its CPU quota would overdraw it if they all spun.
    pub fn overdraws_quota<'a>(&self, neighbours: impl Iterator<Item = &'a Self>) -> bool {
        let Some(quota) = self.quota else { return false };
        neighbours.filter(|other| other.quota == self.quota).count() > quota.processors
    }

    /// The processors and the processor time that the rank may use.
    pub fn allowance(&self) -> os::Allowance {
        os::Allowance { processors: self.processors().collect(), quota: self.quota }
    }

    /// The numbers of the processors that the rank may use.
    pub fn processors(&self) -> impl Iterator<Item = usize> {
        (0..self.processors.len() * 64).filter(|processor| self.processors[processor / 64] >> (processor % 64) & 1 == 1)
    }
}
