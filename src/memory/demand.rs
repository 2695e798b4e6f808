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
    /// The same for the ranks under one kernel.
    host: u64,
    pub bytes: u64,
    /// How many of `limits` are filled in.
    limit_count: u64,
    limits: [MemoryLimit; MAX_LIMITS],
}

/// A limit that the ranks under it would exceed together.
pub struct Shortage {
    /// Of the ranks under the limit, the one that asks for the most.
    pub rank: usize,
    /// How many bytes those ranks ask for in all.
    asked: u64,
    limit: MemoryLimit,
}

impl Demand {
    /// `limits` has the tightest first. A rank that knows of no limit is still bounded by its address space.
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

    /// A limit that `demands`, which are in rank order, would exceed. Every rank finds the same one.
    pub fn find_shortage(demands: &[Self]) -> Option<Shortage> {
        // How much is asked of each control group of each host.
        let mut totals = BTreeMap::new();
        for demand in demands {
            for limit in demand.limits() {
                let total: &mut u64 = totals.entry((demand.host, limit.group)).or_default();
                *total = total.saturating_add(demand.bytes);
            }
        }
        let shortages = demands.iter().enumerate().filter_map(|(rank, demand)| {
            demand.limits().find_map(|limit| {
                let asked = totals[&(demand.host, limit.group)];
                if asked > limit.available { Some(Shortage { rank, asked, limit }) } else { None }
            })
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

    /// The demand of a rank in the control group `task`, which lies in a job that has `job_has` bytes left.
    fn demand(host: u64, task: u64, job_has: u64, bytes: usize) -> Demand {
        let limits = [
            MemoryLimit { group: task, available: 100 },
            MemoryLimit { group: 1, available: job_has },
            MemoryLimit { group: MemoryLimit::HOST, available: 1000 },
        ];
        Demand::new(host, bytes, &limits)
    }

    /// The shortage between a rank in task 2 of host 0 and a second rank.
    fn shortage(second_host: u64, second_task: u64, job_has: u64) -> Option<String> {
        let found = Demand::find_shortage(&[demand(0, 2, job_has, 70), demand(second_host, second_task, job_has, 80)]);
        found.map(|shortage| format!("rank {}: {shortage}", shortage.rank))
    }

    #[test]
    fn a_limit_counts_the_ranks_under_it_and_no_others() {
        assert_eq!(shortage(0, 3, 150), None);
        assert_eq!(shortage(1, 2, 149), None);
        assert_eq!(shortage(0, 2, 150).unwrap(), "rank 1: its control group is asked for 150, and has 100");
        assert_eq!(shortage(0, 3, 149).unwrap(), "rank 1: its control group is asked for 150, and has 149");
    }
}
