//! The collectives in which two ranks on one host swap equal amounts: the commonest, and where overhead shows most.
//!
//! They send just what the general algorithms do, so the peer may be running those.

use super::choice::Pair;
use super::fold::Fold;
use crate::Result;
use crate::engine::endpoint::{Cuts, Endpoint};
use crate::memory::streaming;
use crate::memory::{Span, SpanMut};
use crate::operation::Task;

/// Short enough that a part is refilled while the processor still waits for the next. With less than a page,
/// buffers that come from memory take up to 1.7 times as long.
const STRIDE: usize = 4096;
/// The same for a streamed output, whose every part ends with a fence.
const STREAMED_STRIDE: usize = 32 << 10;

#[inline(always)]
pub fn run(endpoint: &mut Endpoint, task: &Task<'_>, choice: Pair) -> Result<()> {
    match choice {
        Pair::ReduceAtOnce => reduce_at_once(endpoint, task),
        Pair::Reduce => reduce(endpoint, task),
        Pair::Shift => shift(endpoint, task),
    }
}

/// An all-reduce that is one short message each way.
#[inline(always)]
fn reduce_at_once(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let Task { world, call, send, recv, .. } = task;
    endpoint.trade_once(
        1 - world.rank,
        call,
        *send,
        #[inline(always)]
        || Fold::new(task),
        // The order of a built-in operator's operands changes no bit.
        #[inline(always)]
        |fold, theirs| fold?.combine(*recv, *send, theirs),
    )
}

/// Trades the peer's block of the input for its part of ours, and folds that into the output.
#[inline(never)]
fn reduce(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let (rank, peer, recv) = (task.world.rank, 1 - task.world.rank, task.recv);
    let (given, own) = (task.blocks(peer).send, task.blocks(rank).send);
    let fold = Fold::new(task)?;
    let cuts =
        Cuts { piece: endpoint.plan.even_piece(given.len(), fold.size), stride: fold.whole(STRIDE).max(fold.size) };
    endpoint.trade(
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
        endpoint.trade(peer, &task.call, Span::EMPTY, Cuts { piece: STRIDE, stride: STRIDE }, |_, _| Ok(()))?;
    }
    Ok(())
}

#[inline(never)]
fn shift(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let peer = 1 - task.world.rank;
    let (own, other) = (task.blocks(task.world.rank), task.blocks(peer));
    let streams = task.recv.len() >= endpoint.plan.streamed_from;
    let copy = |to: SpanMut, from: Span| if streams { streaming::copy(to, from) } else { to.copy_from(from) };
    let stride = if streams { STREAMED_STRIDE } else { STRIDE };
    let cuts = Cuts { piece: endpoint.plan.piece_of(task.call, other.send.len()), stride };
    endpoint.trade(peer, &task.call, other.send, cuts, |offset, theirs| {
        copy(other.recv.part(offset, theirs.len()), theirs);
        copy(own.recv.part(offset, theirs.len()), own.send.part(offset, theirs.len()));
        Ok(())
    })
}
