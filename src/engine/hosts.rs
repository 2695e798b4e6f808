//! Which ranks share a host.

use std::collections::BTreeMap;

use crate::MAX_RANKS;
use crate::reduce::Pairing;

/// Each rank's host, as plain data. Hosts are numbered in the order of their lowest ranks.
#[derive(Clone, Copy, Debug)]
pub struct Hosts {
    of_rank: [u16; MAX_RANKS],
    pub ranks: usize,
    pub count: usize,
    /// The most ranks that any host has.
    pub fullest: usize,
}

impl Hosts {
    /// Given the name of each rank's host.
    pub fn from_names<T: Ord>(names: impl IntoIterator<Item = T>) -> Self {
        let (mut hosts, mut seen) = (Self { of_rank: [0; MAX_RANKS], ranks: 0, count: 0, fullest: 0 }, BTreeMap::new());
        for (rank, name) in names.into_iter().enumerate() {
            let (host, members) = seen.entry(name).or_insert((hosts.count, 0));
            *members += 1;
            (hosts.of_rank[rank], hosts.ranks) = (*host as u16, rank + 1);
            (hosts.count, hosts.fullest) = (hosts.count.max(*host + 1), hosts.fullest.max(*members));
        }
        hosts
    }

    #[inline]
    pub fn of(&self, rank: usize) -> usize {
        self.of_rank[rank].into()
    }

    /// The ranks on `host`, from the lowest.
    pub fn members(&self, host: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.ranks).filter(move |&rank| self.of(rank) == host)
    }

    /// Like [`Pairing::levels`], for each host's ranks and then for the hosts.
    pub fn levels(&self) -> Vec<Vec<(usize, usize)>> {
        let members: Vec<Vec<_>> = (0..self.count).map(|host| self.members(host).collect()).collect();
        let pair_up = |groups: &[Vec<usize>]| {
            let mut levels = Vec::new();
            for ranks in groups {
                for (height, level) in Pairing::new(ranks.len()).levels().enumerate() {
                    levels.resize(levels.len().max(height + 1), Vec::new());
                    levels[height].extend(level.into_iter().map(|(left, right)| (ranks[left], ranks[right])));
                }
            }
            levels
        };
        [pair_up(&members), pair_up(&[members.iter().map(|ranks| ranks[0]).collect()])].concat()
    }
}
