//! Which ranks share a host.

use std::collections::BTreeMap;

use crate::MAX_RANKS;
use crate::reduce::Pairing;

/// Each rank's host, as plain data. Hosts are numbered in the order of their lowest ranks.
#[derive(Clone, Copy, Debug)]
pub struct Hosts {
    of_rank: [u16; MAX_RANKS],
    /// The world size.
    pub ranks: usize,
    /// The number of hosts.
    pub count: usize,
    /// The most ranks that any host has.
    pub fullest: usize,
}

impl Hosts {
    /// Numbers the hosts, given the name of each rank's host in the order of the ranks.
    pub fn from_names<T: Ord>(names: impl IntoIterator<Item = T>) -> Self {
        struct SeenHost {
            number: usize,
            ranks: usize,
        }

        let mut hosts = Self { of_rank: [0; MAX_RANKS], ranks: 0, count: 0, fullest: 0 };
        let mut seen = BTreeMap::new();
        for (rank, name) in names.into_iter().enumerate() {
            let host = seen.entry(name).or_insert(SeenHost { number: hosts.count, ranks: 0 });
            host.ranks += 1;
            hosts.of_rank[rank] = host.number as u16;
            hosts.ranks = rank + 1;
            hosts.fullest = hosts.fullest.max(host.ranks);
            hosts.count = seen.len();
        }
        hosts
    }

    /// The number of the host that `rank` is on.
    #[inline]
    pub fn of(&self, rank: usize) -> usize {
        self.of_rank[rank].into()
    }

    /// The ranks on `host`, from the lowest.
    pub fn members(&self, host: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.ranks).filter(move |&rank| self.of(rank) == host)
    }

    /// The combinations of the order by hosts, in the form of [`Pairing::levels`]: first within each host, and then
    /// among the hosts' lowest ranks.
    pub fn levels(&self) -> Vec<Vec<(usize, usize)>> {
        let members: Vec<Vec<_>> = (0..self.count).map(|host| self.members(host).collect()).collect();
        let lowest_ranks = members.iter().map(|ranks| ranks[0]).collect();
        let mut levels = levels_within(&members);
        levels.extend(levels_within(&[lowest_ranks]));
        levels
    }
}

/// The combinations that reduce each of the `groups` of ranks to its first rank. The groups go through their levels
/// side by side.
fn levels_within(groups: &[Vec<usize>]) -> Vec<Vec<(usize, usize)>> {
    let mut levels = Vec::new();
    for ranks in groups {
        for (height, level) in Pairing::new(ranks.len()).levels().enumerate() {
            if height == levels.len() {
                levels.push(Vec::new());
            }
            levels[height].extend(level.into_iter().map(|(left, right)| (ranks[left], ranks[right])));
        }
    }
    levels
}
