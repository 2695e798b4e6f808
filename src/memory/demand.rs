//! Whether the memory that the ranks ask for at one time fits within all the limits that they are under.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::os::MemoryLimit;

/// How many of a rank's limits are compared, from the tightest.
const MAX_LIMITS: usize = 8;

/// What one rank asks for, and the limits that it is under.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Demand {
    host: u64,
    pub bytes: u64,
    limit_count: u64,
    limits: [MemoryLimit; MAX_LIMITS],
}

/// A limit that the ranks under it would exceed together.
pub struct Shortage {
    /// The one of them that asks for the most.
    pub rank: usize,
    asked: u64,
    limit: MemoryLimit,
}

impl Demand {
    /// `limits` has the tightest first.
    pub fn new(host: u64, bytes: usize, limits: &[MemoryLimit]) -> Self {
        let address_space = [MemoryLimit { group: MemoryLimit::HOST, available: isize::MAX as u64 }];
        let limits = if limits.is_empty() { &address_space } else { &limits[..limits.len().min(MAX_LIMITS)] };
        let mut demand = Self { host, bytes: bytes as u64, limit_count: limits.len() as u64, ..Self::zeroed() };
        demand.limits[..limits.len()].copy_from_slice(limits);
        demand
    }

    fn limits(&self) -> impl Iterator<Item = MemoryLimit> {
        self.limits.into_iter().take(self.limit_count as usize)
    }

    /// Every rank finds the same one in the same `demands`, which are in rank order.
    pub fn find_shortage(demands: &[Self]) -> Option<Shortage> {
        let mut totals = BTreeMap::new();
        for demand in demands {
            for limit in demand.limits() {
                let total: &mut u64 = totals.entry((demand.host, limit.group)).or_default();
                *total = total.saturating_add(demand.bytes);
            }
        }
        let shortages = demands.iter().enumerate().filter_map(|(rank, demand)| {
            let asked = |limit: MemoryLimit| totals[&(demand.host, limit.group)];
            let limit = demand.limits().find(|&limit| asked(limit) > limit.available)?;
            Some(Shortage { rank, asked: asked(limit), limit })
        });
        shortages.max_by_key(|shortage| (demands[shortage.rank].bytes, Reverse(shortage.rank)))
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holder = if self.limit.group == MemoryLimit::HOST { "host" } else { "control group" };
        write!(f, "its {holder} is asked for {}, and has {}", self.asked, self.limit.available)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_counts_the_ranks_under_it_and_no_others() {
        let shortage = |second_host, second_task, job_has| {
            let demand = |host, task, bytes| {
                let limits = [(task, 100), (1, job_has), (MemoryLimit::HOST, 1000)];
                Demand::new(host, bytes, &limits.map(|(group, available)| MemoryLimit { group, available }))
            };
            let found = Demand::find_shortage(&[demand(0, 2, 70), demand(second_host, second_task, 80)]);
            found.map(|shortage| format!("rank {}: {shortage}", shortage.rank))
        };
        assert_eq!(shortage(0, 3, 150), None);
        assert_eq!(shortage(1, 2, 149), None);
        assert_eq!(shortage(0, 2, 150).unwrap(), "rank 1: its control group is asked for 150, and has 100");
        assert_eq!(shortage(0, 3, 149).unwrap(), "rank 1: its control group is asked for 150, and has 149");
    }
}
