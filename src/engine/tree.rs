//! A binary tree over the ranks, cut into levels that each take one round of messages.
//!
//! The binary tree fixes the order in which operands are combined. A [`Node`] joins up to [`RADIX`] of its subtrees at
//! once, and folds them in that order, so the cut into levels changes no bit of a result. The lower levels join
//! subtrees that lie on one host, for as long as there are any. The upper levels cross hosts.
//! The [schedule](super::schedule) module has a picture.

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

/// A part of a stripe. Its ends are fractions of [`WHOLE`](Self::WHOLE), so it serves for a stripe of any length.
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

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// What the two intervals have in common.
    pub fn intersection(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        let end = self.end.min(other.end);
        if start < end { Self { start, end } } else { Self::EMPTY }
    }
}

/// The part of a stripe that one rank holds, sends or receives.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub rank: usize,
    pub interval: Interval,
}

/// The interval that `rank` has among `shares`. It is empty if the rank has none.
pub fn interval_of_rank(shares: &[Share], rank: usize) -> Interval {
    shares.iter().find(|share| share.rank == rank).map_or(Interval::EMPTY, |share| share.interval)
}

/// A complete subtree of the binary tree.
#[derive(Clone)]
pub struct Node {
    /// Indices among the nodes of the level below. A subtree that joins no other at this level has one child.
    pub children: Range<usize>,
    /// The depth of the subtree's root in the binary tree.
    pub depth: u32,
    /// How the node's ranks divide a stripe among them, from the stripe's start to its end.
    pub shares: Vec<Share>,
    /// Positions in the tree's [order](Tree::order).
    leaves: Range<usize>,
    /// The host of all the node's ranks, or `None` if they are on several.
    host: Option<usize>,
}

impl Node {
    /// The width of the widest of the node's shares.
    pub fn widest_share(&self) -> usize {
        self.shares.iter().map(|share| share.interval.width()).max().unwrap_or(0)
    }
}

/// A binary tree over all the ranks, as levels of nodes.
pub struct Tree {
    /// The ranks, from the leftmost leaf.
    order: Vec<usize>,
    /// Each rank's position in `order`.
    positions: Vec<usize>,
    /// From the leaves up to the root. The nodes of each level hold all the ranks, in order.
    levels: Vec<Vec<Node>>,
}

impl Tree {
    /// Builds the tree that has `leaves`, from left to right.
    pub fn new(leaves: impl Iterator<Item = Leaf>, hosts: &Hosts) -> Self {
        let mut order = Vec::new();
        let mut positions = vec![0; hosts.ranks];
        let mut lowest = Vec::new();
        for (position, Leaf { rank, depth }) in leaves.enumerate() {
            order.push(rank);
            positions[rank] = position;
            lowest.push(Node {
                children: 0..0,
                depth,
                shares: vec![Share { rank, interval: Interval::WHOLE }],
                leaves: position..position + 1,
                host: Some(hosts.of(rank)),
            });
        }
        debug_assert_eq!(order.len(), hosts.ranks);

        let mut levels = vec![lowest];
        for may_cross_hosts in [false, true] {
            loop {
                let below = &levels[levels.len() - 1];
                let mut builder = LevelBuilder { below, hosts, may_cross_hosts, nodes: Vec::new() };
                builder.add_subtree(0..below.len(), 0);
                let level = builder.nodes;
                if level.len() == below.len() {
                    break;
                }
                levels.push(level);
            }
        }
        debug_assert_eq!(levels[levels.len() - 1].len(), 1);
        Self { order, positions, levels }
    }

    /// The number of the root's level. The leaves are level 0.
    pub fn top(&self) -> usize {
        self.levels.len() - 1
    }

    pub fn root(&self) -> &Node {
        &self.levels[self.top()][0]
    }

    /// The nodes at `level`, from left to right.
    pub fn level(&self, level: usize) -> &[Node] {
        &self.levels[level]
    }

    /// The node at `level` that `rank` is in.
    pub fn node(&self, level: usize, rank: usize) -> &Node {
        let nodes = &self.levels[level];
        &nodes[nodes.partition_point(|node| node.leaves.end <= self.positions[rank])]
    }

    /// The children of `node`, which is at `level`.
    pub fn children(&self, level: usize, node: &Node) -> &[Node] {
        &self.levels[level - 1][node.children.clone()]
    }

    pub fn contains(&self, node: &Node, rank: usize) -> bool {
        node.leaves.contains(&self.positions[rank])
    }

    /// The rank that acts for `node` when the data is too short to divide: its leftmost.
    pub fn leader(&self, node: &Node) -> usize {
        self.order[node.leaves.start]
    }

    /// Where the blocks of the ranks of `node` lie in a stripe, if all blocks are equally wide and in the tree's order.
    pub fn blocks_of(&self, node: &Node) -> Interval {
        Interval { start: self.block_start(node.leaves.start), end: self.block_start(node.leaves.end) }
    }

    fn block_start(&self, position: usize) -> usize {
        (position as u64 * Interval::WHOLE.end as u64 / self.order.len() as u64) as usize
    }

    /// Whether some node at `level` has ranks on several hosts.
    pub fn crosses_hosts(&self, level: usize) -> bool {
        self.levels[level].iter().any(|node| node.host.is_none())
    }
}

/// Groups the nodes of one level into those of the next.
struct LevelBuilder<'a> {
    below: &'a [Node],
    hosts: &'a Hosts,
    may_cross_hosts: bool,
    nodes: Vec<Node>,
}

impl LevelBuilder<'_> {
    /// Adds the subtree at `depth`, which consists of the nodes `children` of the level below. It becomes one node if
    /// that is allowed. Otherwise its two halves are tried in the same way.
    fn add_subtree(&mut self, children: Range<usize>, depth: u32) {
        let nodes = &self.below[children.clone()];
        let host = common_host(nodes);
        // Two equal halves send no more than the whole would, in fewer messages, and no leader has to send them all.
        let is_better_halved = depth == 0 && nodes.len() == self.hosts.count && matches!(nodes.len(), 4 | RADIX);
        if nodes.len() <= RADIX && !is_better_halved && (self.may_cross_hosts || host.is_some()) {
            let leaves = nodes[0].leaves.start..nodes[nodes.len() - 1].leaves.end;
            self.nodes.push(Node { children, depth, shares: divide(nodes, self.hosts), leaves, host });
            return;
        }
        let middle = self.end_of_subtree(children.start, depth + 1);
        debug_assert!(middle < children.end);
        self.add_subtree(children.start..middle, depth + 1);
        self.add_subtree(middle..children.end, depth + 1);
    }

    /// The index after the last node of the subtree at `depth` whose first node is `start`.
    fn end_of_subtree(&self, start: usize, depth: u32) -> usize {
        let mut end = start;
        let mut missing = weight(depth);
        while missing > 0 {
            missing -= weight(self.below[end].depth);
            end += 1;
        }
        end
    }
}

/// How much of a binary tree a subtree at `depth` stands for: half as much as its parent. So the weights of the nodes
/// that make up a subtree add up to the subtree's own.
fn weight(depth: u32) -> u64 {
    1 << (62 - depth)
}

/// The one host that all the ranks of `nodes` are on, if there is one.
fn common_host(nodes: &[Node]) -> Option<usize> {
    let host = nodes[0].host;
    if nodes.iter().all(|node| node.host == host) { host } else { None }
}

/// Gives each host an equal part of a stripe, and each of its ranks an equal share of that. A rank's share lies near
/// the one that it has in its child, and within it if the children are alike, so that it deals with few peers.
fn divide(children: &[Node], hosts: &Hosts) -> Vec<Share> {
    let mut shares: Vec<_> = children.iter().flat_map(|child| &child.shares).copied().collect();
    // This orders the ranks by the midpoints of their old shares.
    shares.sort_by_key(|share| share.interval.start + share.interval.end);

    let mut ranks_on_host = BTreeMap::<usize, u64>::new();
    for share in &shares {
        *ranks_on_host.entry(hosts.of(share.rank)).or_default() += 1;
    }
    let width_for_host = ((Interval::WHOLE.end as u64) << GUARD_BITS) / ranks_on_host.len() as u64;
    let mut position = 0;
    for share in &mut shares {
        let start = without_guard_bits(position);
        position += width_for_host / ranks_on_host[&hosts.of(share.rank)];
        share.interval = Interval { start, end: without_guard_bits(position) };
    }
    debug_assert_eq!(without_guard_bits(position), Interval::WHOLE.end);
    shares
}

/// Sums of widths carry this many more bits than intervals keep, so that fractions which are equal come out equal.
const GUARD_BITS: u32 = 26;

/// Rounds a position to the nearest that an interval can have.
fn without_guard_bits(position: u64) -> usize {
    ((position + (1 << (GUARD_BITS - 1))) >> GUARD_BITS) as usize
}
