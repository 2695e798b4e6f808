//! Runs a [schedule](Schedule) on a task, with a different stripe in each of its phases at once.
//!
//! Stripe `s` does in tick `s + t` what the schedule lists for tick `t`. Both ends of a link therefore list the same
//! messages in the same order, and the rank that is furthest behind can always go on. The
//! [schedule](crate::engine::schedule) module has a picture.

use super::AlgorithmOutcome;
use super::fold::{Fold, FoldOperand};
use super::greeting::greet;
use super::neighbours::Neighbours;
use super::stripes::Stripes;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::schedule::{Operand, Phase, Route, Schedule};
use crate::engine::tree::RADIX;
use crate::memory::{Span, SpanMut};
use crate::operation::{Side, Task};

/// Runs `task` along `route`. Every rank declines if the task's elements are too long for a stripe.
///
/// The first and the last phase use no link if the `neighbours` reach the buffers that those phases need.
pub async fn run<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    fold: &Fold<'_>,
    route: Route,
    neighbours: Option<&Neighbours<'_>>,
) -> Result<AlgorithmOutcome> {
    let schedule = &*exchange.schedules.get(route);
    let Some(stripes) = Stripes::new(exchange, task, fold, route, schedule) else {
        return Ok(AlgorithmOutcome::Declined);
    };
    let mut pipeline = Pipeline {
        task,
        fold,
        schedule,
        stripes,
        shared_inputs: usable_shortcut(schedule.phases.first(), Side::Send, neighbours),
        shared_outputs: usable_shortcut(schedule.phases.last(), Side::Recv, neighbours),
    };
    // The last stripe needs this many more ticks after the one in which it enters.
    let draining_ticks = schedule.ticks - 1;
    if !schedule.opens_as_barrier {
        let opening_phase = schedule.phases.first().filter(|phase| phase.ticks.first == 0);
        greet(exchange, task.call, draining_ticks, opening_phase);
    }
    for tick in 0..pipeline.stripes.count() + draining_ticks {
        pipeline.admit_stripe(tick);
        pipeline.start_phases(exchange, tick)?;
        if exchange.is_busy() {
            exchange.complete().await?;
        }
        pipeline.fold_phases(exchange, tick)?;
        exchange.finish();
        pipeline.retire_stripe(tick);
    }
    Ok(AlgorithmOutcome::Ran)
}

/// The `neighbours`, if `phase` can work in their buffers on `side` and those buffers are within reach.
fn usable_shortcut<'t>(
    phase: Option<&Phase>,
    side: Side,
    neighbours: Option<&'t Neighbours<'t>>,
) -> Option<&'t Neighbours<'t>> {
    let neighbours = neighbours?;
    if phase?.shortcut == Some(side) && neighbours.reach(side) { Some(neighbours) } else { None }
}

/// How a phase moves its data in this call.
enum PhasePath<'t> {
    /// It sends and receives messages.
    Links,
    /// It reads its operands in the neighbours' inputs.
    FromInputs(&'t Neighbours<'t>),
    /// It writes the result to the neighbours' outputs.
    ToOutputs(&'t Neighbours<'t>),
}

struct Pipeline<'a, 't> {
    task: &'t Task<'a>,
    fold: &'t Fold<'t>,
    schedule: &'t Schedule,
    stripes: Stripes<'a, 't>,
    /// The ranks whose inputs the first phase reads, if it uses no link.
    shared_inputs: Option<&'t Neighbours<'t>>,
    /// The ranks whose outputs the last phase writes, if it uses no link.
    shared_outputs: Option<&'t Neighbours<'t>>,
}

impl<'a, 't> Pipeline<'a, 't> {
    /// The stripe that entered the pipeline `age` ticks before `tick`, if one did.
    fn stripe_at(&self, tick: usize, age: usize) -> Option<usize> {
        tick.checked_sub(age).filter(|&stripe| stripe < self.stripes.count())
    }

    /// Lets the next stripe of the input into the pipeline.
    fn admit_stripe(&mut self, tick: usize) {
        let Some(stripe) = self.stripe_at(tick, 0) else { return };
        self.stripes.open(stripe);
        if self.shared_inputs.is_none() {
            self.stripes.load(self.fold, stripe);
        }
    }

    /// Starts every phase that a stripe reaches in this tick, the oldest stripe's first.
    fn start_phases(&self, exchange: &mut Exchange<'a>, tick: usize) -> Result<()> {
        for phase in self.schedule.phases.iter().rev() {
            let Some(stripe) = self.stripe_at(tick, phase.ticks.first) else { continue };
            match self.path(phase) {
                PhasePath::Links => self.list_transfers(exchange, phase, stripe),
                PhasePath::FromInputs(_) if self.folds_inputs_in_place() => {}
                PhasePath::FromInputs(neighbours) => self.pull(neighbours, phase, stripe)?,
                PhasePath::ToOutputs(neighbours) => self.push(neighbours, phase, stripe)?,
            }
        }
        Ok(())
    }

    /// Runs the fold of every phase whose operands have arrived in this tick.
    fn fold_phases(&self, exchange: &mut Exchange<'a>, tick: usize) -> Result<()> {
        for phase in self.schedule.phases.iter().filter(|phase| phase.folds()) {
            if let Some(stripe) = self.stripe_at(tick, phase.ticks.last) {
                self.fold_stripe(exchange, phase, stripe)?;
            }
        }
        Ok(())
    }

    /// Brings the stripe that is finished in this tick to the output, unless the neighbours write it there.
    fn retire_stripe(&self, tick: usize) {
        let age = self.schedule.areas[self.schedule.output_area].ticks.last;
        if self.shared_outputs.is_none()
            && let Some(stripe) = self.stripe_at(tick, age)
        {
            self.stripes.store(stripe);
        }
    }

    fn path(&self, phase: &Phase) -> PhasePath<'t> {
        match phase.shortcut {
            Some(Side::Send) => self.shared_inputs.map_or(PhasePath::Links, PhasePath::FromInputs),
            Some(Side::Recv) => self.shared_outputs.map_or(PhasePath::Links, PhasePath::ToOutputs),
            None => PhasePath::Links,
        }
    }

    /// Whether the neighbours' inputs serve as operands where they lie, with no copy to an area.
    fn folds_inputs_in_place(&self) -> bool {
        !self.stripes.has_blocks() && self.fold.reads_inputs_in_place()
    }

    /// Copies a phase's operands from the neighbours' inputs to their areas.
    fn pull(&self, neighbours: &Neighbours, phase: &Phase, stripe: usize) -> Result<()> {
        let access = neighbours.enter()?;
        for operand in &phase.operands {
            // At the lowest level each child is a single rank.
            debug_assert_eq!(operand.parts.len(), 1);
            let part = operand.parts[0];
            for run in self.stripes.runs(stripe, part.interval) {
                let range = self.stripes.input(&run).range_in(self.task.send);
                let input = neighbours.input(&access, part.rank, &range)?;
                self.fold.prepare(self.stripes.destination(operand.area, stripe, run.interval), input);
            }
        }
        Ok(())
    }

    /// Writes this rank's share of the result to the outputs of all the neighbours that want it, its own included.
    /// In a call in place, the bytes that this overwrites have been read, since the result depends on them.
    fn push(&self, neighbours: &Neighbours, phase: &Phase, stripe: usize) -> Result<()> {
        let access = neighbours.enter()?;
        let own = phase.operands[0].parts.iter().filter(|part| part.rank == self.task.world.rank);
        for share in own.chain(&phase.sends) {
            for run in self.stripes.runs(stripe, share.interval) {
                let range = self.stripes.output(&run).range_in(*self.task.recv);
                let output = neighbours.output(&access, share.rank, &range)?;
                output.copy_from(self.stripes.data(phase.source, stripe, run.interval));
            }
        }
        Ok(())
    }

    /// Lists a phase's sends and receives, and copies the parts that this rank has itself.
    fn list_transfers(&self, exchange: &mut Exchange<'a>, phase: &Phase, stripe: usize) {
        let call = self.task.call;
        let lag = phase.ticks.lag();
        // The first stripe sends even empty messages, so that no rank can finish alone.
        let is_first = stripe == 0;
        for share in &phase.sends {
            let data = self.stripes.data(phase.source, stripe, share.interval);
            if is_first || !data.is_empty() {
                exchange.start_send(share.rank, call, data, lag);
            }
        }
        for operand in phase.operands.iter().filter(|operand| !self.is_read_from_source(phase, operand)) {
            for part in &operand.parts {
                let destination = self.stripes.destination(operand.area, stripe, part.interval);
                if part.rank == self.task.world.rank {
                    destination.copy_from(self.stripes.data(phase.source, stripe, part.interval));
                } else if operand.may_stay_in_link && !destination.is_empty() {
                    exchange.start_receive_in_link(part.rank, call, destination);
                } else if is_first || !destination.is_empty() {
                    exchange.start_receive(part.rank, call, destination, lag);
                }
            }
        }
    }

    /// Folds a phase's operands for one stripe into the phase's target.
    fn fold_stripe(&self, exchange: &mut Exchange<'a>, phase: &Phase, stripe: usize) -> Result<()> {
        let target = &self.schedule.areas[phase.target];
        let out = self.stripes.destination(phase.target, stripe, target.interval);
        if out.is_empty() {
            return Ok(());
        }
        exchange.wake_peers_before(out.len());

        let held_in = |area| self.stripes.data(area, stripe, target.interval);
        match self.path(phase) {
            PhasePath::FromInputs(neighbours) if self.folds_inputs_in_place() => {
                let access = neighbours.enter()?;
                let range = held_in(Schedule::INPUT_AREA).range_in(self.task.send);
                self.fold_operands(exchange, phase, out, |operand| {
                    neighbours.input(&access, operand.parts[0].rank, &range)
                })
            }
            PhasePath::FromInputs(_) => self.fold_operands(exchange, phase, out, |operand| Ok(held_in(operand.area))),
            PhasePath::Links => self.fold_operands(exchange, phase, out, |operand| {
                if self.is_read_from_source(phase, operand) {
                    return Ok(held_in(phase.source));
                }
                if operand.may_stay_in_link
                    && let Some(message) = exchange.message_left_in_link(operand.parts[0].rank)
                {
                    return Ok(message);
                }
                Ok(held_in(operand.area))
            }),
            PhasePath::ToOutputs(_) => unreachable!("nothing is folded on the way down"),
        }
    }

    /// Folds a phase's operands into `out`, given a way to `find` the data of each.
    fn fold_operands<'s>(
        &self,
        exchange: &Exchange<'a>,
        phase: &Phase,
        out: SpanMut<'_>,
        find: impl Fn(&Operand) -> Result<Span<'s>>,
    ) -> Result<()> {
        debug_assert!(phase.operands.len() <= RADIX);
        let mut operands = [FoldOperand::EMPTY; RADIX];
        for (found, operand) in operands.iter_mut().zip(&phase.operands) {
            *found = FoldOperand { depth: operand.depth, data: find(operand)? };
        }
        self.fold.run(exchange.scratch, out, phase.operands.len(), &|index| operands[index])?;
        if self.schedule.areas[phase.target].is_result {
            self.fold.conclude(out, exchange.world.ranks);
        }
        Ok(())
    }

    /// Whether `operand` is wholly this rank's own, so that the fold reads it in the phase's source, with no copy.
    fn is_read_from_source(&self, phase: &Phase, operand: &Operand) -> bool {
        phase.folds() && matches!(operand.parts[..], [part] if part.rank == self.task.world.rank)
    }
}
