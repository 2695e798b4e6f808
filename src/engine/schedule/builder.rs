//! Turns the sends and operands of each level into phases: gives them ticks and areas, and bounds their memory.

use super::{Area, Footprint, Holders, Operand, Phase, Route, Schedule, Ticks};
use crate::engine::topology::Topology;
use crate::engine::tree::{Interval, RADIX, Share, Tree, interval_of_rank};
use crate::operation::Side;

/// What one level asks of this rank, before it has ticks and areas.
pub(super) struct PhaseDraft {
    /// A send to this rank itself is dropped.
    pub sends: Vec<Share>,
    /// `None` if this rank goes on holding what it held.
    pub intake: Option<Intake>,
    /// Whether what the intake gives is a part of the collective's result.
    pub is_result: bool,
    /// For how many more ticks the transfers may go on, after the tick in which they start.
    pub lag: usize,
    /// The width of the widest interval that any rank holds after the phase.
    pub widest_target: usize,
    /// The greatest total width of the operands that any rank folds in the phase.
    pub widest_operands: usize,
    pub shortcut: Option<Side>,
}

/// The interval that a rank holds after a phase, and the operands from which it is made.
pub(super) struct Intake {
    pub interval: Interval,
    pub operands: Vec<OperandDraft>,
}

impl Intake {
    /// An interval that is put together from `parts`, with no fold.
    pub fn collected(interval: Interval, parts: Vec<Share>) -> Self {
        Self { interval, operands: vec![OperandDraft { depth: 0, parts }] }
    }
}

/// An [`Operand`] that has no area yet.
pub(super) struct OperandDraft {
    pub depth: u32,
    pub parts: Vec<Share>,
}

/// One rank's schedule, while its phases are being added.
pub(super) struct ScheduleBuilder<'a> {
    pub route: Route,
    pub rank: usize,
    /// The tree that the data climbs.
    pub up: &'a Tree,
    /// The tree that the result descends. Nothing is folded on the way down, so this is always the tree by hosts.
    pub down: &'a Tree,
    schedule: Schedule,
    /// The index of the area that this rank filled last.
    held_area: usize,
    /// The width of the widest interval that any rank holds after the phases so far.
    widest_held: usize,
}

impl<'a> ScheduleBuilder<'a> {
    /// Starts with no phases, and with the area for this rank's input.
    pub fn new(topology: &'a Topology, route: Route, rank: usize) -> Self {
        let down = topology.by_hosts();
        let up = if route.keeps_order { topology.fixed() } else { down };
        let blocks = lay_out_blocks(route, up, down);
        let input_interval = own_interval(route.input, &blocks, down, rank);
        let output_interval = own_interval(route.output, &blocks, down, rank);
        let schedule = Schedule {
            phases: Vec::new(),
            areas: Vec::new(),
            output_area: Schedule::INPUT_AREA,
            output_interval,
            blocks,
            ticks: 0,
            // The input's area has one entry even if no phase reads it.
            capacity: Footprint { width: Interval::WHOLE.width(), entries: 1 },
            opens_as_barrier: !route.is_divided && !route.keeps_order,
        };
        let mut builder = Self {
            route,
            rank,
            up,
            down,
            schedule,
            held_area: Schedule::INPUT_AREA,
            widest_held: Interval::WHOLE.width(),
        };
        builder.add_area(Area::new(input_interval, Ticks::only(0)));
        builder
    }

    /// Adds the next phase. Every rank must call this for every level, so that all count the same ticks and the same
    /// capacity. The phase itself is left out if this rank has nothing to do in it.
    pub fn add_phase(&mut self, draft: PhaseDraft) {
        let ticks = Ticks { first: self.schedule.ticks, last: self.schedule.ticks + draft.lag };
        self.schedule.ticks = ticks.last + 1;
        self.add_capacity(&draft);

        let mut sends = draft.sends;
        sends.retain(|share| share.rank != self.rank);
        // Higher ranks come first, so that ranks do not all turn to the same peer at once.
        sends.sort_by_key(|share| share.rank < self.rank);
        if sends.is_empty() && draft.intake.is_none() {
            return;
        }

        let source = self.held_area;
        self.schedule.areas[source].ticks.last = ticks.last;
        let mut phase = Phase { ticks, source, sends, operands: Vec::new(), target: source, shortcut: draft.shortcut };
        if let Some(intake) = draft.intake {
            debug_assert!((1..=RADIX).contains(&intake.operands.len()));
            let folds = intake.operands.len() > 1;
            // A fold writes its target in the phase's last tick. Collected parts arrive there from the first.
            let target_ticks = if folds { Ticks::only(ticks.last) } else { ticks };
            let target = Area { is_result: draft.is_result, ..Area::new(intake.interval, target_ticks) };
            phase.target = self.add_area(target);
            self.held_area = phase.target;
            for OperandDraft { depth, parts } in intake.operands {
                let may_stay_in_link = folds && self.is_last_in_its_link(&phase, &parts);
                let area = if folds { self.add_area(Area::new(intake.interval, ticks)) } else { phase.target };
                phase.operands.push(Operand { depth, parts, area, may_stay_in_link });
            }
        }
        self.schedule.phases.push(phase);
    }

    /// Raises the bound on any rank's scratch memory by what one phase may need.
    ///
    /// An area has an entry for each tick in which it is in use, so a rank's footprint is the sum, over all ticks, of
    /// the areas in use. In each tick of a phase those are at most its source, its target and `RADIX` operands.
    fn add_capacity(&mut self, draft: &PhaseDraft) {
        let ticks = draft.lag + 1;
        let width_in_use = self.widest_held + draft.widest_target + draft.widest_operands;
        let areas_in_use = 2 + RADIX;
        self.schedule.capacity.width += ticks * width_in_use;
        self.schedule.capacity.entries += ticks * areas_in_use;
        self.widest_held = draft.widest_target;
    }

    /// Whether `parts`, the next operand of `phase`, are one message that arrives in one tick with none behind it.
    fn is_last_in_its_link(&self, phase: &Phase, parts: &[Share]) -> bool {
        let [only] = parts else { return false };
        if phase.ticks.lag() > 0 {
            return false;
        }
        // Within a tick the later phases go first, so an earlier phase would have to read past this message.
        !phase.receives_from(only.rank) && !self.schedule.phases.iter().any(|earlier| earlier.receives_from(only.rank))
    }

    /// Returns the new area's index.
    fn add_area(&mut self, area: Area) -> usize {
        self.schedule.areas.push(area);
        self.schedule.areas.len() - 1
    }

    /// Lays the areas end to end, now that it is known how long each is in use.
    pub fn finish(self) -> Schedule {
        let mut schedule = self.schedule;
        schedule.output_area = self.held_area;
        let mut total = Footprint::default();
        for area in &mut schedule.areas {
            area.preceding = total;
            total.width += area.entries() * area.interval.width();
            total.entries += area.entries();
        }
        debug_assert!(total.width <= schedule.capacity.width);
        debug_assert!(total.entries <= schedule.capacity.entries);
        schedule
    }
}

impl Area {
    /// An area for intermediate data, which has yet to be given its place.
    fn new(interval: Interval, ticks: Ticks) -> Self {
        Self { interval, is_result: false, ticks, preceding: Footprint::default() }
    }
}

/// Where each rank's block lies in a stripe.
fn lay_out_blocks(route: Route, up: &Tree, down: &Tree) -> Vec<Share> {
    if !route.has_blocks() {
        return Vec::new();
    }
    if route.is_divided {
        // A rank's block is its share at the root. A reduce-scatter so ends there, and an all-gather starts there.
        return up.root().shares.clone();
    }
    down.level(0).iter().map(|leaf| Share { rank: down.leader(leaf), interval: down.blocks_of(leaf) }).collect()
}

/// The interval that `rank` has of the input, or wants of the output.
fn own_interval(holders: Holders, blocks: &[Share], tree: &Tree, rank: usize) -> Interval {
    match holders {
        Holders::Blocks => interval_of_rank(blocks, rank),
        Holders::All | Holders::Root(_) => holders.interval_of(tree, tree.node(0, rank)),
    }
}
