//! The collectives in which two ranks on one host swap equal amounts: the commonest, and where overhead shows most.
//!
//! They send just what the general algorithms do, so the peer may be running those.

use super::fold::Fold;
use crate::Result;
use crate::call::Operation::*;
use crate::cpu::lane::{Cuts, Lane};
use crate::cpu::streaming;
use crate::span::Span;
use crate::task::{Reduction, Task};

/// Short enough that a part is refilled while the processor still waits for the next. With less than a page,
/// buffers that come from memory take up to 1.7 times as long.
const STRIDE: usize = 4096;
/// The same for a streamed output, whose every part ends with a fence.
const STREAMED_STRIDE: usize = 32 << 10;

/// Runs `task` to its end if it is one of these, and otherwise leaves it untouched.
#[inline(always)]
pub fn try_pair(lane: &mut Lane, task: &mut Task<'_>) -> Option<Result<()>> {
    if task.seat.ranks != 2 || task.on_device() || !lane.shares_memory_with(1 - task.seat.rank) {
        return None;
    }
    match (task.operation, &task.reduction) {
        (_, Reduction::BuiltIn(crate::Op::Avg) | Reduction::PreMulSum(_)) => None,
        (AllReduce, Reduction::BuiltIn(_)) if task.send.len() <= STRIDE => Some(reduce_at_once(lane, task)),
        (AllReduce | ReduceScatter, _) => Some(reduce(lane, task)),
        (AllGather | AllToAll | Barrier, _) if !task.call.is_on_nccl() => Some(shift(lane, task)),
        _ => None,
    }
}

/// An all-reduce that is one short message each way.
#[inline(always)]
fn reduce_at_once(lane: &mut Lane, task: &mut Task<'_>) -> Result<()> {
    let Task { seat, call, send, recv, reduction, .. } = task;
    lane.trade_once(
        1 - seat.rank,
        call,
        *send,
        #[inline(always)]
        || Fold::new(reduction, call.unit(), 2),
        // The order of a built-in operator's operands changes no bit.
        #[inline(always)]
        |fold, theirs| fold?.combine(*recv, *send, theirs),
    )
}

/// Trades the peer's block of the input for its part of ours, and folds that into the output.
#[inline(never)]
fn reduce(lane: &mut Lane, task: &mut Task<'_>) -> Result<()> {
    let (rank, peer, recv) = (task.seat.rank, 1 - task.seat.rank, task.recv);
    let (given, own) = (task.blocks(peer).send, task.blocks(rank).send);
    let mut fold = Fold::new(&mut task.reduction, task.call.unit(), 2)?;
    let cuts = Cuts { piece: lane.plan.even_piece(given.len(), fold.size), stride: fold.whole(STRIDE).max(fold.size) };
    lane.trade(
        peer,
        &task.call,
        given,
        cuts,
        #[inline(always)]
        |offset, theirs| {
            let own = own.part(offset, theirs.len());
            let (left, right) = if rank == 0 { (own, theirs) } else { (theirs, own) };
            fold.combine(recv.part(offset, theirs.len()), left, right)
        },
    )?;
    if task.needs_closing_round() {
        lane.trade(peer, &task.call, Span::EMPTY, Cuts { piece: STRIDE, stride: STRIDE }, |_, _| Ok(()))?;
    }
    Ok(())
}

#[inline(never)]
fn shift(lane: &mut Lane, task: &Task<'_>) -> Result<()> {
    let peer = 1 - task.seat.rank;
    let (own, other) = (task.blocks(task.seat.rank), task.blocks(peer));
    let streams = task.recv.len() >= lane.plan.streamed_from;
    let copy = |to: Span, from| if streams { streaming::copy(to, from) } else { to.copy_from(from) };
    let stride = if streams { STREAMED_STRIDE } else { STRIDE };
    let cuts = Cuts { piece: lane.plan.piece_of(task.call, other.send.len()), stride };
    lane.trade(peer, &task.call, other.send, cuts, |offset, theirs| {
        copy(other.recv.part(offset, theirs.len()), theirs);
        copy(own.recv.part(offset, theirs.len()), own.send.part(offset, theirs.len()));
        Ok(())
    })
}
