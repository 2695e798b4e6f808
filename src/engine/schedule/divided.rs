//! The phases for long data, which each node divides among its ranks: a reduce-scatter at each level on the way up,
//! and an all-gather at each level on the way down.

use super::Holders;
use super::builder::{Intake, OperandDraft, PhaseDraft, ScheduleBuilder};
use crate::engine::tree::{Interval, Node, Share, Tree, interval_of_rank};
use crate::operation::Side;

pub(super) fn add_phases(builder: &mut ScheduleBuilder<'_>) {
    debug_assert!(!matches!(builder.route.input, Holders::Root(_)));
    // The ranks' blocks are their shares at the root. So an input in blocks has no way up to go, and an output in
    // blocks has no way down.
    if builder.route.input == Holders::All {
        for level in 1..=builder.up.top() {
            builder.add_phase(reduce_scatter(builder, level));
        }
    }
    if builder.route.output != Holders::Blocks {
        for level in (1..=builder.down.top()).rev() {
            builder.add_phase(all_gather(builder, level));
        }
    }
}

/// Each rank goes from its share in its child to its share in the node at `level`, and folds that from every child.
fn reduce_scatter(builder: &ScheduleBuilder<'_>, level: usize) -> PhaseDraft {
    let &ScheduleBuilder { rank, up: tree, .. } = builder;
    let node = tree.node(level, rank);
    let children = tree.children(level, node);
    let held = interval_of_rank(&tree.node(level - 1, rank).shares, rank);

    let mut intake = None;
    if children.len() > 1 {
        let interval = interval_of_rank(&node.shares, rank);
        let operands =
            children.iter().map(|child| OperandDraft { depth: child.depth, parts: within(&child.shares, interval) });
        intake = Some(Intake { interval, operands: operands.collect() });
    }
    let operand_widths = tree.level(level).iter().map(|node| node.children.len() * node.widest_share());
    PhaseDraft {
        sends: within(&node.shares, held),
        intake,
        is_result: level == tree.top(),
        lag: lag(tree, level),
        widest_target: widest_share(tree, level),
        widest_operands: operand_widths.max().unwrap_or(0),
        shortcut: shortcut(tree, level, Side::Send),
    }
}

/// Each rank goes from its share in the node at `level` to its share in its child, if that child wants the result.
fn all_gather(builder: &ScheduleBuilder<'_>, level: usize) -> PhaseDraft {
    let &ScheduleBuilder { route, rank, up, down: tree, .. } = builder;
    let node = tree.node(level, rank);
    let own_child = tree.node(level - 1, rank);
    let children = tree.children(level, node);
    // The result starts where the way up left it, and that may have followed another tree.
    let holders = if level == tree.top() { &up.root().shares } else { &node.shares };
    let held = interval_of_rank(holders, rank);

    let mut sends = Vec::new();
    for child in children {
        if !route.output.interval_of(tree, child).is_empty() {
            sends.extend(within(&child.shares, held));
        }
    }
    let mut intake = None;
    if children.len() > 1 && !route.output.interval_of(tree, own_child).is_empty() {
        let interval = interval_of_rank(&own_child.shares, rank);
        intake = Some(Intake::collected(interval, within(holders, interval)));
    }
    PhaseDraft {
        sends,
        intake,
        is_result: true,
        lag: lag(tree, level),
        widest_target: widest_share(tree, level - 1),
        widest_operands: 0,
        shortcut: shortcut(tree, level, Side::Recv),
    }
}

/// Transfers between hosts get one more tick, so that the network has work while the ranks fold.
fn lag(tree: &Tree, level: usize) -> usize {
    usize::from(tree.crosses_hosts(level))
}

/// Only the lowest level touches the callers' buffers, and only ranks of one host can reach each other's.
fn shortcut(tree: &Tree, level: usize, side: Side) -> Option<Side> {
    if level == 1 && !tree.crosses_hosts(level) { Some(side) } else { None }
}

/// The width of the widest share that any rank has at `level`.
fn widest_share(tree: &Tree, level: usize) -> usize {
    tree.level(level).iter().map(Node::widest_share).max().unwrap_or(0)
}

/// The parts of `shares` that lie within `interval`.
fn within(shares: &[Share], interval: Interval) -> Vec<Share> {
    let clipped = shares.iter().map(|share| Share { interval: share.interval.intersection(interval), ..*share });
    clipped.filter(|share| !share.interval.is_empty()).collect()
}
