//! The phases for short data, which stays whole and travels between the nodes' leaders.
//!
//! Every edge of both trees carries a message, even an empty one, so these phases are also a barrier.

use super::Holders;
use super::builder::{Intake, OperandDraft, PhaseDraft, ScheduleBuilder};
use crate::engine::tree::{Interval, Node, RADIX, Share};

/// Which leaders get the data of a node's children on the way up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ascent {
    /// The node's leader, which is its first child's, gets everything.
    ToLeader,
    /// The leaders of the root's two children swap, and each gets what its child wants of the output. That takes no
    /// more messages than going up to the root and down again, and is a round quicker.
    Swap,
}

pub(super) fn add_phases(builder: &mut ScheduleBuilder<'_>) {
    let swaps_at_root = !builder.route.keeps_order && builder.up.root().children.len() == 2;
    for level in 1..=builder.up.top() {
        let ascent = if swaps_at_root && level == builder.up.top() { Ascent::Swap } else { Ascent::ToLeader };
        builder.add_phase(phase_up(builder, level, ascent));
    }
    let highest = if swaps_at_root { builder.down.top() - 1 } else { builder.down.top() };
    for level in (1..=highest).rev() {
        builder.add_phase(phase_down(builder, level));
    }
}

/// The leader of each child of a node at `level` hands on the input that it has gathered.
fn phase_up(builder: &ScheduleBuilder<'_>, level: usize, ascent: Ascent) -> PhaseDraft {
    let &ScheduleBuilder { route, rank, up: tree, .. } = builder;
    let node = tree.node(level, rank);
    let own_child = tree.node(level - 1, rank);
    let children = tree.children(level, node);
    let mut draft = PhaseDraft {
        sends: Vec::new(),
        intake: None,
        // Inputs that are only moved are parts of the result from the start. A sum is one only at the root.
        is_result: level == tree.top() || route.input != Holders::All,
        lag: 0,
        widest_target: Interval::WHOLE.width(),
        widest_operands: RADIX * Interval::WHOLE.width(),
        shortcut: None,
    };
    if tree.leader(own_child) != rank || children.len() == 1 {
        return draft;
    }

    // The part of the input of `holder` that goes to the leader of `taker`.
    let passed = |holder: &Node, taker: &Node| {
        let wanted = match ascent {
            Ascent::ToLeader => Interval::WHOLE,
            Ascent::Swap => route.output.interval_of(tree, taker),
        };
        route.input.interval_of(tree, holder).intersection(wanted)
    };
    let takers = match ascent {
        Ascent::ToLeader => &children[..1],
        Ascent::Swap => children,
    };
    for taker in takers {
        draft.sends.push(Share { rank: tree.leader(taker), interval: passed(own_child, taker) });
    }
    if takers.iter().any(|taker| tree.leader(taker) == rank) {
        let interval = passed(node, own_child);
        let parts = children.iter().map(|child| Share { rank: tree.leader(child), interval: passed(child, own_child) });
        draft.intake = Some(if route.input == Holders::All {
            let operands =
                children.iter().zip(parts).map(|(child, part)| OperandDraft { depth: child.depth, parts: vec![part] });
            Intake { interval, operands: operands.collect() }
        } else {
            Intake::collected(interval, parts.collect())
        });
    }
    draft
}

/// The leader of a node at `level` sends the leader of each child what that child wants of the result.
fn phase_down(builder: &ScheduleBuilder<'_>, level: usize) -> PhaseDraft {
    let &ScheduleBuilder { route, rank, down: tree, .. } = builder;
    let node = tree.node(level, rank);
    let own_child = tree.node(level - 1, rank);
    let leader = tree.leader(node);
    let mut sends = Vec::new();
    let mut intake = None;
    if leader == rank {
        for child in tree.children(level, node) {
            sends.push(Share { rank: tree.leader(child), interval: route.output.interval_of(tree, child) });
        }
    } else if tree.leader(own_child) == rank {
        let interval = route.output.interval_of(tree, own_child);
        intake = Some(Intake::collected(interval, vec![Share { rank: leader, interval }]));
    }
    PhaseDraft {
        sends,
        intake,
        is_result: true,
        lag: 0,
        widest_target: Interval::WHOLE.width(),
        widest_operands: 0,
        shortcut: None,
    }
}
