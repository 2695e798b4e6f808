//! Runs a [schedule](Schedule) on a task, with a different window in each of its stages at once.
//!
//! Window `w` does in tick `w + t` what the schedule lists for tick `t`. Both ends of a link so list the same
//! messages in the same order, and the rank that is furthest behind can always go on.

use super::fold::Fold;
use super::greeting::greet;
use super::neighbours::Neighbours;
use super::windows::Windows;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::schedule::{Operand, Route, Schedule, Stage};
use crate::engine::tree::RADIX;
use crate::memory::Span;
use crate::operation::{Side, Task};

/// Returns `false` on every rank, having done nothing, if the task's elements are too long for a window.
/// The first and the last stage use no link if the `neighbours` reach the buffers that they need.
pub async fn run<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    fold: &Fold<'_>,
    route: Route,
    neighbours: Option<&Neighbours<'_>>,
) -> Result<bool> {
    let schedule = &*exchange.schedules.get(route);
    let Some(windows) = Windows::new(exchange, task, fold, route, schedule) else { return Ok(false) };
    let (count, last) = (windows.count, schedule.ticks - 1);
    let shortcut = |side, stage: Option<&Stage>| {
        neighbours.filter(|them| stage.is_some_and(|stage| stage.shortcut == Some(side)) && them.reach(side))
    };
    let shortcuts = [shortcut(Side::Send, schedule.stages.first()), shortcut(Side::Recv, schedule.stages.last())];
    let mut pipeline = Pipeline { task, fold, schedule, windows, shortcuts };
    if !schedule.opens_as_barrier {
        greet(exchange, task.call, last, schedule.stages.first().filter(|stage| stage.ticks.0 == 0));
    }
    for tick in 0..count + last {
        let window = |delay: usize| tick.checked_sub(delay).filter(|&window| window < count);
        if let Some(window) = window(0) {
            pipeline.windows.open(window);
            if shortcuts[Side::Send as usize].is_none() {
                pipeline.windows.load(fold, window);
            }
        }
        for stage in schedule.stages.iter().rev() {
            window(stage.ticks.0).map_or(Ok(()), |window| pipeline.start(exchange, stage, window))?;
        }
        if exchange.is_busy() {
            exchange.complete().await?;
        }
        for stage in schedule.stages.iter().filter(|stage| stage.operands.len() > 1) {
            window(stage.ticks.1).map_or(Ok(()), |window| pipeline.fold(exchange, stage, window))?;
        }
        exchange.finish();
        let stored = window(schedule.areas[schedule.output.0].ticks.1);
        if let Some(window) = stored.filter(|_| shortcuts[Side::Recv as usize].is_none()) {
            pipeline.windows.store(window);
        }
    }
    Ok(true)
}

struct Pipeline<'a, 't> {
    task: &'t Task<'a>,
    fold: &'t Fold<'t>,
    schedule: &'t Schedule,
    windows: Windows<'a, 't>,
    /// For each side, the ranks in whose buffers a stage works.
    shortcuts: [Option<&'t Neighbours<'t>>; 2],
}

impl<'a> Pipeline<'a, '_> {
    fn start(&self, exchange: &mut Exchange<'a>, stage: &Stage, window: usize) -> Result<()> {
        match self.shortcut(stage) {
            Some((Side::Send, _)) if self.folds_in_place() => {}
            Some((Side::Send, neighbours)) => self.pull(neighbours, stage, window)?,
            Some((Side::Recv, neighbours)) => self.push(neighbours, stage, window)?,
            None => self.list(exchange, stage, window),
        }
        Ok(())
    }

    fn shortcut(&self, stage: &Stage) -> Option<(Side, &Neighbours<'_>)> {
        stage.shortcut.and_then(|side| Some((side, self.shortcuts[side as usize]?)))
    }

    /// Whether the neighbours' inputs are operands as they lie.
    fn folds_in_place(&self) -> bool {
        self.schedule.blocks.is_empty() && self.fold.reads_inputs_in_place()
    }

    /// Takes a stage's operands from the neighbours' inputs.
    fn pull(&self, neighbours: &Neighbours, stage: &Stage, window: usize) -> Result<()> {
        let (windows, access) = (&self.windows, &neighbours.enter()?);
        for (area, part) in stage.operands.iter().map(|operand| (operand.area, operand.parts[0])) {
            for piece in windows.pieces(window, part.interval) {
                let input = neighbours.input(access, part.rank, &windows.input(&piece).range_in(self.task.send))?;
                self.fold.prepare(windows.room(area, window, piece.interval), input);
            }
        }
        Ok(())
    }

    /// Writes this rank's share of the result to the outputs of all that want it. In place, the bytes that it
    /// overwrites have been read, since the result depends on them.
    fn push(&self, neighbours: &Neighbours, stage: &Stage, window: usize) -> Result<()> {
        let (windows, access) = (&self.windows, &neighbours.enter()?);
        let own = stage.operands[0].parts.iter().filter(|part| part.rank == self.task.world.rank);
        for share in own.chain(&stage.sends) {
            for piece in windows.pieces(window, share.interval) {
                let output =
                    neighbours.output(access, share.rank, &windows.output(&piece).range_in(*self.task.recv))?;
                output.copy_from(windows.data(stage.source, window, piece.interval));
            }
        }
        Ok(())
    }

    /// Lists a stage's transfers. The first window sends even empty messages, so that no rank can finish alone.
    fn list(&self, exchange: &mut Exchange<'a>, stage: &Stage, window: usize) {
        let (call, windows, lag) = (self.task.call, &self.windows, stage.ticks.1 - stage.ticks.0);
        for share in &stage.sends {
            let data = windows.data(stage.source, window, share.interval);
            if window == 0 || !data.is_empty() {
                exchange.start_send(share.rank, call, data, lag);
            }
        }
        for operand in stage.operands.iter().filter(|operand| !self.is_at_hand(stage, operand)) {
            for part in &operand.parts {
                let room = windows.room(operand.area, window, part.interval);
                if part.rank == self.task.world.rank {
                    room.copy_from(windows.data(stage.source, window, part.interval));
                } else if operand.may_borrow && !room.is_empty() {
                    exchange.start_receive_in_link(part.rank, call, room);
                } else if window == 0 || !room.is_empty() {
                    exchange.start_receive(part.rank, call, room, lag);
                }
            }
        }
    }

    fn fold(&self, exchange: &mut Exchange<'a>, stage: &Stage, window: usize) -> Result<()> {
        let (windows, target) = (&self.windows, &self.schedule.areas[stage.target]);
        let out = windows.room(stage.target, window, target.interval);
        if out.is_empty() {
            return Ok(());
        }
        exchange.wake_peers_before(out.len());
        let neighbours = self.shortcut(stage).map(|(_, neighbours)| neighbours);
        let access = neighbours.filter(|_| self.folds_in_place()).map(Neighbours::enter).transpose()?;
        let mut operands = [(0, Span::EMPTY); RADIX];
        for (found, operand) in operands.iter_mut().zip(&stage.operands) {
            let held = |area| windows.data(area, window, target.interval);
            let data = match (neighbours, &access) {
                (Some(them), Some(access)) => {
                    them.input(access, operand.parts[0].rank, &held(0).range_in(self.task.send))?
                }
                (Some(_), None) => held(operand.area),
                _ if self.is_at_hand(stage, operand) => held(stage.source),
                _ if operand.may_borrow => {
                    exchange.message_left_in_link(operand.parts[0].rank).unwrap_or_else(|| held(operand.area))
                }
                _ => held(operand.area),
            };
            *found = (operand.depth, data);
        }
        self.fold.run(exchange.scratch, out, stage.operands.len(), &|index| operands[index])?;
        if target.is_result {
            self.fold.conclude(out, exchange.world.ranks);
        }
        Ok(())
    }

    /// Whether a fold can read `operand` where this rank already has it.
    fn is_at_hand(&self, stage: &Stage, operand: &Operand) -> bool {
        stage.operands.len() > 1 && matches!(operand.parts[..], [part] if part.rank == self.task.world.rank)
    }
}
