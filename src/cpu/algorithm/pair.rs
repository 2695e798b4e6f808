//! The collectives in which two ranks on one host swap equal amounts: the commonest, and where overhead shows most.
//!
//! They send just what the general algorithms do, so the peer may be running those.

use super::fold::Fold;
use crate::Result;
use crate::call::Operation::*;
use crate::cpu::lane::{Cuts, Lane};
use crate::span::Span;
use crate::task::{Reduction, Task};

/// Short enough that a part is refilled while the processor still waits for the next. With less than a page,
/// buffers that come from memory take up to 1.7 times as long.
const STRIDE: usize = 4096;

/// Runs `task` to its end if it is one of these, and otherwise leaves it untouched.
#[inline(always)]
pub fn try_pair(lane: &mut Lane, task: &mut Task<'_>) -> Option<Result<()>> {
    if task.seat.ranks != 2 || task.on_device() || !lane.shares_memory_with(1 - task.seat.rank) {
        return None;
    }
    match (task.operation, &task.reduction) {
        (_, Reduction::BuiltIn(crate::Op::Avg) | Reduction::PreMulSum(_)) => None,
        (AllReduce, Reduction::BuiltIn(_)) => Some(reduce(lane, task, task.send, task.send)),
        (AllReduce | ReduceScatter, _) => Some(reduce_blocks(lane, task)),
        (AllGather | AllToAll | Barrier, _) if !task.call.is_on_nccl() => Some(shift(lane, task)),
        _ => None,
    }
}

/// Trades `given` for the peer's operand, and folds that and `own` into the task's output.
#[inline(always)]
fn reduce(lane: &mut Lane, task: &mut Task<'_>, given: Span, own: Span) -> Result<()> {
    let (rank, recv) = (task.seat.rank, task.recv);
    let mut fold = Fold::new(&mut task.reduction, task.call.unit(), 2)?;
    let cuts = Cuts { piece: lane.plan.even_piece(given.len(), fold.size), stride: fold.whole(STRIDE).max(fold.size) };
    lane.trade(
        1 - rank,
        &task.call,
        given,
        cuts,
        #[inline(always)]
        |offset, theirs| {
            let own = own.part(offset, theirs.len());
            let (left, right) = if rank == 0 { (own, theirs) } else { (theirs, own) };
            fold.combine(recv.part(offset, theirs.len()), left, right)
        },
    )
}

#[inline(never)]
fn reduce_blocks(lane: &mut Lane, task: &mut Task<'_>) -> Result<()> {
    let (rank, peer) = (task.seat.rank, 1 - task.seat.rank);
    reduce(lane, task, task.blocks(peer).send, task.blocks(rank).send)?;
    if task.needs_closing_round() {
        lane.trade(peer, &task.call, Span::EMPTY, Cuts { piece: STRIDE, stride: STRIDE }, |_, _| Ok(()))?;
    }
    Ok(())
}

#[inline(never)]
fn shift(lane: &mut Lane, task: &Task<'_>) -> Result<()> {
    let peer = 1 - task.seat.rank;
    let (own, other) = (task.blocks(task.seat.rank), task.blocks(peer));
    let cuts = Cuts { piece: lane.plan.piece_of(task.call, other.send.len()), stride: STRIDE };
    lane.trade(peer, &task.call, other.send, cuts, |offset, theirs| {
        other.recv.part(offset, theirs.len()).copy_from(theirs);
        own.recv.part(offset, theirs.len()).copy_from(own.send.part(offset, theirs.len()));
        Ok(())
    })
}
