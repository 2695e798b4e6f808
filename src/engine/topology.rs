//! Which ranks share a host, and the trees over them along which collectives run.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::bootstrap::PeerInfo;
use super::tree::{Leaf, Tree};
use crate::MAX_RANKS;
use crate::reduce::Pairing;

/// Each rank's host, as plain data. Hosts are numbered in the order of their lowest ranks.
#[derive(Clone, Copy, Debug)]
pub struct Hosts {
    of_rank: [u16; MAX_RANKS],
    ranks: usize,
    pub count: usize,
    /// The most ranks that any host has.
    pub fullest: usize,
}

impl Hosts {
    pub fn new(roster: &[PeerInfo]) -> Self {
        Self::from_names(roster.iter().map(|info| info.host))
    }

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

/// A world's trees, each built at its first use.
pub struct Topology {
    pub hosts: Hosts,
    /// The ranks on each host, from the lowest.
    pub members: Vec<Vec<usize>>,
    /// Whether the fixed order is also the order by hosts, as with a power of two of ranks on each, in blocks.
    pub is_aligned: bool,
    by_hosts: OnceCell<Tree>,
    fixed: OnceCell<Tree>,
}

impl Topology {
    pub fn new(hosts: Hosts) -> Self {
        let members: Vec<Vec<_>> = (0..hosts.count).map(|host| hosts.members(host).collect()).collect();
        let is_aligned = leaves_by_hosts(&members).eq(fixed_leaves(hosts.ranks));
        Self { hosts, members, is_aligned, by_hosts: OnceCell::new(), fixed: OnceCell::new() }
    }

    /// The ranks on `rank`'s host, from the lowest.
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        &self.members[self.hosts.of(rank)]
    }

    /// The tree that pairs each host's ranks, and then the hosts.
    pub fn by_hosts(&self) -> &Tree {
        self.by_hosts.get_or_init(|| Tree::new(leaves_by_hosts(&self.members), &self.hosts))
    }

    /// The tree that pairs ranks by their numbers alone.
    pub fn fixed(&self) -> &Tree {
        self.fixed.get_or_init(|| Tree::new(fixed_leaves(self.hosts.ranks), &self.hosts))
    }
}

fn fixed_leaves(ranks: usize) -> impl Iterator<Item = Leaf> {
    (0..ranks).map(move |rank| Leaf { rank, depth: Pairing::new(ranks).depth(rank) })
}

fn leaves_by_hosts(members: &[Vec<usize>]) -> impl Iterator<Item = Leaf> {
    fixed_leaves(members.len()).zip(members).flat_map(|(host, ranks)| {
        fixed_leaves(ranks.len()).map(move |leaf| Leaf { rank: ranks[leaf.rank], depth: host.depth + leaf.depth })
    })
}
