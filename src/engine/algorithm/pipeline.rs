//! Runs a [schedule](Schedule) on a task, with a different window in each of its stages at once.
//!
//! Window `w` does in tick `w + t` what the schedule lists for tick `t`. Both ends of a link so list the same
//! messages in the same order, and the rank that is furthest behind can always go on.

use super::agreement::greet;
use super::fold::Fold;
use super::windows::Windows;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::schedule::{Operand, Route, Schedule, Stage};
use crate::engine::tree::RADIX;
use crate::memory::Span;
use crate::operation::{Call, Task};

/// Returns `false` on every rank, having done nothing, if the task's elements are too long for a window.
pub async fn run<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, fold: &Fold<'_>, route: Route) -> Result<bool> {
    let schedule = &*exchange.schedules.get(route);
    let Some(windows) = Windows::new(exchange, task, fold, route, schedule) else { return Ok(false) };
    let (count, last) = (windows.count, schedule.ticks - 1);
    let mut pipeline = Pipeline { call: task.call, rank: task.world.rank, fold, schedule, windows };
    if !schedule.opens_as_barrier {
        greet(exchange, task.call, last, schedule.stages.first().filter(|stage| stage.ticks.0 == 0));
    }
    for tick in 0..count + last {
        let window = |delay: usize| tick.checked_sub(delay).filter(|&window| window < count);
        if let Some(window) = window(0) {
            pipeline.windows.load(exchange, fold, window)?;
        }
        for stage in schedule.stages.iter().rev() {
            window(stage.ticks.0).into_iter().for_each(|window| pipeline.start(exchange, stage, window));
        }
        if exchange.is_busy() {
            exchange.complete().await?;
        }
        for stage in schedule.stages.iter().filter(|stage| stage.operands.len() > 1) {
            window(stage.ticks.1).map_or(Ok(()), |window| pipeline.fold(exchange, stage, window))?;
        }
        exchange.finish();
        if let Some(window) = window(schedule.areas[schedule.output.0].ticks.1) {
            pipeline.windows.store(exchange, window)?;
        }
    }
    Ok(true)
}

struct Pipeline<'a, 't> {
    call: Call,
    rank: usize,
    fold: &'t Fold<'t>,
    schedule: &'t Schedule,
    windows: Windows<'a, 't>,
}

impl<'a> Pipeline<'a, '_> {
    /// Lists a stage's transfers. The first window sends even empty messages, so that no rank can finish alone.
    fn start(&self, exchange: &mut Exchange<'a>, stage: &Stage, window: usize) {
        let (call, windows, lag) = (self.call, &self.windows, stage.ticks.1 - stage.ticks.0);
        for share in &stage.sends {
            let data = windows.data(stage.source, window, share.interval);
            if window == 0 || !data.is_empty() {
                exchange.start_send(share.rank, call, data, lag);
            }
        }
        for operand in stage.operands.iter().filter(|operand| !self.is_at_hand(stage, operand)) {
            for part in &operand.parts {
                let room = windows.room(operand.area, window, part.interval);
                if part.rank == self.rank {
                    room.copy_from(windows.data(stage.source, window, part.interval));
                } else if operand.may_borrow && !room.is_empty() {
                    exchange.start_borrow(part.rank, call, room);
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
        let mut operands = [(0, Span::EMPTY); RADIX];
        for (found, operand) in operands.iter_mut().zip(&stage.operands) {
            let area = if self.is_at_hand(stage, operand) { stage.source } else { operand.area };
            let loan = operand.may_borrow.then(|| exchange.borrowed(operand.parts[0].rank)).flatten();
            *found = (operand.depth, loan.unwrap_or_else(|| windows.data(area, window, target.interval)));
        }
        self.fold.run(exchange.memory.scratch, out, stage.operands.len(), &|index| operands[index])?;
        if target.is_result {
            self.fold.conclude(out, exchange.world.ranks);
        }
        Ok(())
    }

    /// Whether a fold can read `operand` where this rank already has it.
    fn is_at_hand(&self, stage: &Stage, operand: &Operand) -> bool {
        stage.operands.len() > 1 && matches!(operand.parts[..], [part] if part.rank == self.rank)
    }
}
