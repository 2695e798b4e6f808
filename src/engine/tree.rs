//! A binary tree over the ranks, cut into levels that each take one round of messages.
//!
//! The lower levels join subtrees that lie on one host, for as long as there are any. The upper ones cross hosts.

use std::collections::BTreeMap;
use std::ops::Range;

use super::hosts::Hosts;

/// The most children of a node. More would save rounds, and cost links.
pub const RADIX: usize = 8;

/// A rank's place in a binary tree. The leaves' depths, from left to right, give the tree's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leaf {
    pub rank: usize,
    pub depth: u32,
}

/// A part of a window of data, in fractions that serve for any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub start: usize,
    pub end: usize,
}

impl Interval {
    pub const EMPTY: Self = Self { start: 0, end: 0 };
    pub const WHOLE: Self = Self { start: 0, end: 1 << 24 };

    pub fn width(self) -> usize {
        self.end - self.start
    }

    /// What the two have in common.
    pub fn and(self, other: Self) -> Self {
        let (start, end) = (self.start.max(other.start), self.end.min(other.end));
        if start < end { Self { start, end } } else { Self::EMPTY }
    }
}

/// The part of a window that one rank holds, sends or receives.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub rank: usize,
    pub interval: Interval,
}

/// A complete subtree.
#[derive(Clone)]
pub struct Node {
    /// Nodes of the level below. There is one if this subtree sits out its level.
    pub children: Range<usize>,
    /// Places in the tree's [order](Tree::order).
    pub leaves: Range<usize>,
    pub depth: u32,
    /// `None` if its ranks are on several.
    pub host: Option<usize>,
    /// How its ranks divide a window among them, from its start to its end.
    pub shares: Vec<Share>,
}

pub struct Tree {
    /// The ranks, from the leftmost leaf.
    pub order: Vec<usize>,
    /// Each rank's place in that order.
    places: Vec<usize>,
    /// From the leaves up to the root. The nodes of each level hold all the ranks, in order.
    pub levels: Vec<Vec<Node>>,
}

impl Tree {
    pub fn new(leaves: impl Iterator<Item = Leaf>, hosts: &Hosts) -> Self {
        let (mut order, mut lowest) = (Vec::new(), Vec::new());
        for (place, Leaf { rank, depth }) in leaves.enumerate() {
            let (host, shares) = (Some(hosts.of(rank)), vec![Share { rank, interval: Interval::WHOLE }]);
            order.push(rank);
            lowest.push(Node { children: 0..0, leaves: place..place + 1, depth, host, shares });
        }
        let (mut places, mut levels) = (vec![0; order.len()], vec![lowest]);
        order.iter().enumerate().for_each(|(place, &rank)| places[rank] = place);
        for crosses_hosts in [false, true] {
            loop {
                let (below, mut level) = (&levels[levels.len() - 1], Vec::new());
                Level { below, hosts, crosses_hosts, nodes: &mut level }.add(0..below.len(), 0);
                if level.len() == below.len() {
                    break;
                }
                levels.push(level);
            }
        }
        Self { order, places, levels }
    }

    /// The number of the root's level.
    pub fn top(&self) -> usize {
        self.levels.len() - 1
    }

    /// The node at `level` that `rank` is in.
    pub fn node(&self, level: usize, rank: usize) -> &Node {
        let nodes = &self.levels[level];
        &nodes[nodes.partition_point(|node| node.leaves.end <= self.places[rank])]
    }

    /// The children of `node`, which is at `level`.
    pub fn children(&self, level: usize, node: &Node) -> &[Node] {
        &self.levels[level - 1][node.children.clone()]
    }

    pub fn contains(&self, node: &Node, rank: usize) -> bool {
        node.leaves.contains(&self.places[rank])
    }

    /// The rank that acts for `node` when the data is too short to divide.
    pub fn leader(&self, node: &Node) -> usize {
        self.order[node.leaves.start]
    }

    /// Whether some node at `level` joins children that are not all on one host.
    pub fn crosses_hosts(&self, level: usize) -> bool {
        self.levels[level].iter().any(|node| node.host.is_none())
    }
}

/// A level that is being built.
struct Level<'a> {
    below: &'a [Node],
    hosts: &'a Hosts,
    crosses_hosts: bool,
    nodes: &'a mut Vec<Node>,
}

impl Level<'_> {
    /// Adds the largest nodes that are allowed within the subtree at `depth`, which consists of `children`.
    fn add(&mut self, children: Range<usize>, depth: u32) {
        let nodes = &self.below[children.clone()];
        let host = nodes[0].host.filter(|_| nodes.iter().all(|node| node.host == nodes[0].host));
        // Two equal halves send no more than the whole would, in fewer messages, and no leader has all of those to send.
        let has_halves = depth == 0 && nodes.len() == self.hosts.count && matches!(nodes.len(), 4 | RADIX);
        if nodes.len() <= RADIX && !has_halves && (self.crosses_hosts || host.is_some()) {
            let leaves = nodes[0].leaves.start..nodes[nodes.len() - 1].leaves.end;
            return self.nodes.push(Node { children, leaves, depth, host, shares: divide(nodes, self.hosts) });
        }
        // A node stands for half as much of the tree as its parent does.
        let (mut middle, mut rest) = (children.start, 1u64 << (62 - depth - 1));
        while rest > 0 {
            rest -= 1 << (62 - self.below[middle].depth);
            middle += 1;
        }
        self.add(children.start..middle, depth + 1);
        self.add(middle..children.end, depth + 1);
    }
}

/// Gives each host an equal part of a window, and each of its ranks an equal share of that. A rank's share lies near
/// the one that it has in its child, and within it if the children are alike, so that it deals with few peers.
fn divide(children: &[Node], hosts: &Hosts) -> Vec<Share> {
    /// Sums carry this many more bits than they keep, so that fractions which are equal come out equal.
    const GUARD: u32 = 26;
    let mut shares: Vec<_> = children.iter().flat_map(|child| &child.shares).copied().collect();
    shares.sort_by_key(|share| share.interval.start + share.interval.end);
    let mut ranks_on = BTreeMap::<_, u64>::new();
    shares.iter().for_each(|share| *ranks_on.entry(hosts.of(share.rank)).or_default() += 1);
    let (for_each_host, mut sum) = (((Interval::WHOLE.end as u64) << GUARD) / ranks_on.len() as u64, 0u64);
    let rounded = |sum: u64| ((sum + (1 << (GUARD - 1))) >> GUARD) as usize;
    for share in &mut shares {
        let start = rounded(sum);
        sum += for_each_host / ranks_on[&hosts.of(share.rank)];
        share.interval = Interval { start, end: rounded(sum) };
    }
    shares
}
