//! Divides a host's processors among its ranks.

use std::collections::BTreeMap;

use super::CpuQuota;

/// The processors that one rank may run on, and the quota that bounds its time on them.
#[derive(Clone)]
pub(crate) struct Allowance {
    pub processors: Vec<usize>,
    pub quota: Option<CpuQuota>,
}

/// A rank's place on its host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct HostShare {
    /// The ranks on the host, this one included.
    pub ranks: usize,
    /// How many threads this rank can keep busy without taking time from the others. It is at least 1.
    pub cores: usize,
}

impl HostShare {
    /// `neighbours` are all the ranks on the host, and include `own`.
    pub fn new(own: &Allowance, neighbours: impl Iterator<Item = Allowance>) -> Self {
        let neighbours = Vec::from_iter(neighbours);
        // Each processor is divided evenly among the ranks that may use it.
        let mut users = BTreeMap::<usize, u32>::new();
        for &processor in neighbours.iter().flat_map(|neighbour| &neighbour.processors) {
            *users.entry(processor).or_default() += 1;
        }
        let parts: f64 = own.processors.iter().map(|processor| 1.0 / f64::from(users[processor])).sum();
        // Six sixths must not round down to less than one.
        let mut cores = (parts + 1e-6) as usize;
        if let Some(quota) = own.quota {
            let sharers = neighbours.iter().filter(|neighbour| neighbour.quota == own.quota).count();
            cores = cores.min(quota.processors / sharers);
        }
        Self { ranks: neighbours.len(), cores: cores.max(1) }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn cores(ranks: &[(Range<usize>, Option<CpuQuota>)]) -> Vec<usize> {
        let all =
            ranks.iter().cloned().map(|(processors, quota)| Allowance { processors: processors.collect(), quota });
        let all = Vec::from_iter(all);
        all.iter().map(|own| HostShare::new(own, all.iter().cloned()).cores).collect()
    }

    #[test]
    fn each_processor_is_divided_among_the_ranks_that_may_use_it() {
        assert_eq!(cores(&vec![(0..12, None); 6]), [2; 6]);
        assert_eq!(cores(&vec![(0..8, None); 3]), [2; 3]);
        assert_eq!(cores(&vec![(0..2, None); 5]), [1; 5]);
        assert_eq!(cores(&[(0..4, None), (4..16, None)]), [4, 12]);
        assert_eq!(cores(&[(0..4, None), (0..16, None)]), [2, 14]);
    }

    #[test]
    fn a_quota_is_divided_among_the_ranks_under_it() {
        let quota = |group| Some(CpuQuota { group, processors: 6 });
        assert_eq!(cores(&[(0..64, quota(1)), (0..64, quota(1)), (0..64, quota(2)), (0..64, None)]), [3, 3, 6, 16]);
    }
}
