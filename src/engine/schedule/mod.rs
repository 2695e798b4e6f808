//! What one rank sends, receives and folds to take a window of a collective up a [`Tree`] and down again.
//!
//! On the way up, each node combines what its children have. On the way down, each child gets what it wants of
//! the result. Short data stays whole, with each node's leader. Long data is divided among each node's ranks.
//! A schedule holds no lengths, so it serves every call that takes the same [`Route`].

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::sync::Arc;

use super::topology::Topology;
use super::tree::{Interval, Node, Share, Tree};
use crate::operation::Side;

/// How many schedules a rank keeps.
const KEPT: usize = 16;

/// Which ranks have a collective's input, or want its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holders {
    /// Every rank, all of it. Such inputs are folded.
    All,
    /// Every rank, its own block.
    Blocks,
    Root(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub input: Holders,
    pub output: Holders,
    /// Whether a node's ranks divide the data among them. Only an input that is not the root's alone can be.
    pub is_divided: bool,
    /// Whether the way up must be the fixed tree, and that is not the tree by hosts.
    pub keeps_order: bool,
}

impl Route {
    pub const BARRIER: Self = Self { input: Holders::All, output: Holders::All, is_divided: false, keeps_order: false };
}

/// Room for an interval of each of several windows, which take turns in it.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub interval: Interval,
    /// Whether it holds the collective's result, and so can be the output itself.
    pub is_result: bool,
    /// The first and the last tick in which a window uses it.
    pub ticks: (usize, usize),
    /// The total width and number of the slots of the areas before this one.
    pub before: (usize, usize),
}

impl Area {
    pub fn slots(&self) -> usize {
        self.ticks.1 - self.ticks.0 + 1
    }
}

/// One of the things that a stage folds, or the only one, which it just collects.
#[derive(Debug)]
pub struct Operand {
    /// Its depth in the binary tree.
    pub depth: u32,
    /// Who has each part. One of them may be this rank.
    pub parts: Vec<Share>,
    /// Where the parts are put together.
    pub area: usize,
    /// Whether it comes whole from a peer whose link has nothing else to deliver in that tick.
    pub may_borrow: bool,
}

/// This rank's part in one level of a tree.
#[derive(Debug)]
pub struct Stage {
    /// The tick in which its transfers start, counted from the window's first, and the one in which they have ended.
    pub ticks: (usize, usize),
    /// The area that has what this rank held before.
    pub source: usize,
    pub sends: Vec<Share>,
    pub operands: Vec<Operand>,
    /// The area for what the operands give.
    pub target: usize,
    /// If it stays within a host, and can work in its ranks' buffers: those from which the first stage takes its
    /// operands, or those in which the last puts the result.
    pub shortcut: Option<Side>,
}

#[derive(Debug)]
pub struct Schedule {
    pub stages: Vec<Stage>,
    /// The input's comes first.
    pub areas: Vec<Area>,
    /// The area from which this rank takes its output, and the interval that it wants.
    pub output: (usize, Interval),
    /// Where in a window each rank's block lies, if the collective has blocks.
    pub blocks: Vec<Share>,
    /// How many ticks a window takes. This and the next are the same on every rank.
    pub ticks: usize,
    /// At least the total width and number of the slots of any rank's areas.
    pub room: (usize, usize),
    /// Whether its first messages are those of the barrier, in the same order.
    pub opens_as_barrier: bool,
}

impl Schedule {
    pub fn new(topology: &Topology, route: Route, rank: usize) -> Self {
        let down = topology.by_hosts();
        let up = if route.keeps_order { topology.fixed() } else { down };
        let blocks = match route.is_divided {
            _ if route.input != Holders::Blocks && route.output != Holders::Blocks => Vec::new(),
            true => up.levels[up.top()][0].shares.clone(),
            false => down.levels[0]
                .iter()
                .map(|leaf| Share { rank: down.leader(leaf), interval: span(down, leaf) })
                .collect(),
        };
        let held = |holders| match holders {
            Holders::Blocks => {
                blocks.iter().find(|share| share.rank == rank).map_or(Interval::EMPTY, |own| own.interval)
            }
            _ => carried(holders, down, down.node(0, rank)),
        };
        let (input, wanted) = (held(route.input), held(route.output));
        let opens_as_barrier = !route.is_divided && !route.keeps_order;
        let (stages, areas, output) = (Vec::new(), Vec::new(), (0, wanted));
        let schedule = Self { stages, areas, output, blocks, ticks: 0, room: (0, 0), opens_as_barrier };
        let mut builder = Builder { schedule, route, rank, up, down, held: 0, widest: Interval::WHOLE.width() };
        builder.schedule.room = (builder.widest, 1);
        builder.add_area(input, false, (0, 0));
        if route.is_divided {
            builder.divided()
        } else {
            builder.through_leaders()
        }
        builder.finish()
    }
}

/// What a node's ranks have of the input, or want of the output, when the data stays whole.
fn carried(holders: Holders, tree: &Tree, node: &Node) -> Interval {
    match holders {
        Holders::Blocks => span(tree, node),
        Holders::Root(root) if !tree.contains(node, root) => Interval::EMPTY,
        Holders::Root(_) | Holders::All => Interval::WHOLE,
    }
}

/// Where a node's blocks lie, if all are equally wide and in the tree's order.
fn span(tree: &Tree, node: &Node) -> Interval {
    let at = |place: usize| (place as u64 * Interval::WHOLE.end as u64 / tree.order.len() as u64) as usize;
    Interval { start: at(node.leaves.start), end: at(node.leaves.end) }
}

/// The parts of `shares` that lie within `interval`.
fn within(shares: &[Share], interval: Interval) -> Vec<Share> {
    let clipped = shares.iter().map(|share| Share { interval: share.interval.and(interval), ..*share });
    clipped.filter(|share| share.interval != Interval::EMPTY).collect()
}

/// What a rank gets in a stage: an interval, and the depth and parts of each operand.
type Gain = (Interval, Vec<(u32, Vec<Share>)>);

struct Builder<'a> {
    schedule: Schedule,
    route: Route,
    rank: usize,
    up: &'a Tree,
    down: &'a Tree,
    /// The area that this rank filled last.
    held: usize,
    /// The widest interval that any rank holds.
    widest: usize,
}

impl Builder<'_> {
    /// Every edge of both trees carries a message, however empty, so that this is also a barrier.
    fn through_leaders(&mut self) {
        let (Route { input, output, keeps_order, .. }, rank, up, down) = (self.route, self.rank, self.up, self.down);
        // Two leaders that swap what they have are done a round sooner, with no more messages.
        let swaps = !keeps_order && up.levels[up.top()][0].children.len() == 2;
        for level in 1..=up.top() {
            let (node, own) = (up.node(level, rank), up.node(level - 1, rank));
            let (children, is_top) = (up.children(level, node), level == up.top());
            let has = |child| Share { rank: up.leader(child), interval: carried(input, up, child) };
            let wants = |child| if is_top && swaps { carried(output, up, child) } else { Interval::WHOLE };
            let takers = &children[..if is_top && swaps { 2 } else { 1 }];
            let (mut sends, mut gain) = (Vec::new(), None);
            if up.leader(own) == rank && children.len() > 1 {
                let send = |taker| Share { rank: up.leader(taker), interval: has(own).interval.and(wants(taker)) };
                sends = takers.iter().map(send).collect();
                let part = |child| Share { interval: has(child).interval.and(wants(own)), ..has(child) };
                let operands = match input {
                    Holders::All => children.iter().map(|child| (child.depth, vec![part(child)])).collect(),
                    _ => vec![(0, children.iter().map(part).collect())],
                };
                let takes = takers.iter().any(|taker| up.leader(taker) == rank);
                gain = takes.then(|| (carried(input, up, node).and(wants(own)), operands));
            }
            let whole = Interval::WHOLE.width();
            self.add_stage(sends, gain, is_top || input != Holders::All, 0, (whole, super::tree::RADIX * whole));
        }
        for level in (1..=down.top() - usize::from(swaps)).rev() {
            let (node, own) = (down.node(level, rank), down.node(level - 1, rank));
            let (leader, wanted) = (down.leader(node), carried(output, down, own));
            let send = |child| Share { rank: down.leader(child), interval: carried(output, down, child) };
            let sends = down.children(level, node).iter().filter(|_| leader == rank).map(send).collect();
            let gain = (leader != rank && down.leader(own) == rank)
                .then(|| (wanted, vec![(0, vec![Share { rank: leader, interval: wanted }])]));
            self.add_stage(sends, gain, true, 0, (Interval::WHOLE.width(), 0));
        }
    }

    /// A reduce-scatter from level to level on the way up, and an all-gather on the way down.
    fn divided(&mut self) {
        let (Route { input, output, .. }, rank, up, down) = (self.route, self.rank, self.up, self.down);
        let own = |shares: &[Share]| {
            shares.iter().find(|share| share.rank == rank).map_or(Interval::EMPTY, |own| own.interval)
        };
        let widest = |node: &Node| node.shares.iter().map(|share| share.interval.width()).max().unwrap_or(0);
        for level in (1..=up.top()).filter(|_| input == Holders::All) {
            let (node, nodes) = (up.node(level, rank), up.levels[level].iter());
            let (children, share) = (up.children(level, node), own(&node.shares));
            let sends = within(&node.shares, own(&up.node(level - 1, rank).shares));
            let operands = children.iter().map(|child| (child.depth, within(&child.shares, share)));
            let gain = (children.len() > 1).then(|| (share, operands.collect()));
            let operands = nodes.clone().map(|node| node.children.len() * widest(node)).max().unwrap_or(0);
            let room = (nodes.map(widest).max().unwrap_or(0), operands);
            let stage = self.add_stage(sends, gain, level == up.top(), up.crosses_hosts(level).into(), room);
            if let Some(stage) = stage.filter(|_| level == 1 && !up.crosses_hosts(level)) {
                stage.shortcut = Some(Side::Send);
            }
        }
        for level in (1..=down.top()).rev().filter(|_| output != Holders::Blocks) {
            let node = down.node(level, rank);
            let shares = if level == down.top() { &up.levels[up.top()][0].shares } else { &node.shares };
            let (children, child) = (down.children(level, node), down.node(level - 1, rank));
            let wants = |node| carried(output, down, node) != Interval::EMPTY;
            let takers = children.iter().filter(|child| wants(child));
            let sends = takers.flat_map(|taker| within(&taker.shares, own(shares))).collect();
            let share = own(&child.shares);
            let gain = (wants(child) && children.len() > 1).then(|| (share, vec![(0, within(shares, share))]));
            let room = (down.levels[level - 1].iter().map(widest).max().unwrap_or(0), 0);
            let stage = self.add_stage(sends, gain, true, down.crosses_hosts(level).into(), room);
            if let Some(stage) = stage.filter(|_| level == 1 && !down.crosses_hosts(level)) {
                stage.shortcut = Some(Side::Recv);
            }
        }
    }

    /// Adds a stage whose transfers may run on for `lag` more ticks, so that the wire has work while a host folds.
    /// `widths` are the most that any rank's target and operands have. There is none if this rank has nothing to do.
    fn add_stage(
        &mut self,
        mut sends: Vec<Share>,
        gain: Option<Gain>,
        is_result: bool,
        lag: usize,
        widths: (usize, usize),
    ) -> Option<&mut Stage> {
        let (rank, source, ticks) = (self.rank, self.held, (self.schedule.ticks, self.schedule.ticks + lag));
        let Schedule { room, ticks: next, .. } = &mut self.schedule;
        room.0 += (lag + 1) * (self.widest + widths.0 + widths.1);
        room.1 += (lag + 1) * (2 + super::tree::RADIX);
        (*next, self.widest) = (ticks.1 + 1, widths.0);

        sends.retain(|share| share.rank != rank);
        // Ranks do not all turn to the same peer first.
        sends.sort_by_key(|share| share.rank < rank);
        if sends.is_empty() && gain.is_none() {
            return None;
        }
        self.schedule.areas[source].ticks.1 = ticks.1;
        let (mut stage, (interval, operands)) = (
            Stage { ticks, source, sends, operands: Vec::new(), target: source, shortcut: None },
            gain.unwrap_or((Interval::EMPTY, vec![])),
        );
        let folds = operands.len() > 1;
        if !operands.is_empty() {
            self.held = self.add_area(interval, is_result, if folds { (ticks.1, ticks.1) } else { ticks });
            stage.target = self.held;
        }
        for (depth, parts) in operands {
            // Within a tick the later stages go first, so an earlier one would have to read past this message.
            let earlier = self.schedule.stages.iter().chain([&stage]).flat_map(|stage| &stage.operands);
            let is_last = earlier.flat_map(|operand| &operand.parts).all(|part| part.rank != parts[0].rank);
            let may_borrow = folds && lag == 0 && parts.len() == 1 && is_last;
            let area = if folds { self.add_area(interval, false, ticks) } else { stage.target };
            stage.operands.push(Operand { depth, parts, area, may_borrow });
        }
        self.schedule.stages.push(stage);
        self.schedule.stages.last_mut()
    }

    fn add_area(&mut self, interval: Interval, is_result: bool, ticks: (usize, usize)) -> usize {
        self.schedule.areas.push(Area { interval, is_result, ticks, before: (0, 0) });
        self.schedule.areas.len() - 1
    }

    fn finish(self) -> Schedule {
        let mut schedule = self.schedule;
        schedule.output.0 = self.held;
        let mut before = (0, 0);
        for area in &mut schedule.areas {
            area.before = before;
            before = (before.0 + area.slots() * area.interval.width(), before.1 + area.slots());
        }
        debug_assert!(before.0 <= schedule.room.0 && before.1 <= schedule.room.1);
        schedule
    }
}

/// One rank's topology, and the schedules that it used last.
pub struct Schedules {
    pub topology: Topology,
    rank: usize,
    kept: RefCell<Vec<(Route, Arc<Schedule>)>>,
}

impl Schedules {
    pub fn new(topology: Topology, rank: usize) -> Self {
        Self { topology, rank, kept: RefCell::default() }
    }

    pub fn get(&self, route: Route) -> Arc<Schedule> {
        let mut kept = self.kept.borrow_mut();
        let place = kept.iter().position(|kept| kept.0 == route).unwrap_or_else(|| {
            kept.truncate(KEPT - 1);
            kept.push((route, Arc::new(Schedule::new(&self.topology, route, self.rank))));
            kept.len() - 1
        });
        kept[..=place].rotate_right(1);
        kept[0].1.clone()
    }
}
