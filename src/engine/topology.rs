//! The trees over a world's ranks and hosts, along which collectives run.

use std::cell::OnceCell;

use super::hosts::Hosts;
use super::tree::{Leaf, Tree};
use crate::reduce::Pairing;

/// A world's trees, each built at its first use.
pub struct Topology {
    pub hosts: Hosts,
    /// The ranks on each host, from the lowest.
    pub members: Vec<Vec<usize>>,
    /// Whether the two trees are the same. They are when, for instance, each host has the same power of two of
    /// consecutive ranks.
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

    /// The ranks on the host of `rank`, from the lowest, with `rank` among them.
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

/// The leaves of the fixed order's tree over `ranks` ranks.
fn fixed_leaves(ranks: usize) -> impl Iterator<Item = Leaf> {
    (0..ranks).map(move |rank| Leaf { rank, depth: Pairing::new(ranks).depth(rank) })
}

/// The leaves of the fixed order's tree over the hosts, with each host replaced by such a tree over its own ranks.
fn leaves_by_hosts(members: &[Vec<usize>]) -> impl Iterator<Item = Leaf> {
    fixed_leaves(members.len()).zip(members).flat_map(|(host, ranks)| {
        fixed_leaves(ranks.len()).map(move |leaf| Leaf { rank: ranks[leaf.rank], depth: host.depth + leaf.depth })
    })
}
