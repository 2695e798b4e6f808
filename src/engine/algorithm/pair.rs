//! The collectives in which two ranks on one host swap equal amounts: the commonest, and where overhead shows most.
//!
//! They send just what the general algorithms do, so the peer may be running those.

use super::choice::PairAlgorithm;
use super::fold::Fold;
use crate::Result;
use crate::engine::endpoint::{Endpoint, TradeSizes};
use crate::memory::streaming;
use crate::memory::{Span, SpanMut};
use crate::operation::Task;

/// How much of a slot is read before it is refilled. It is short enough that a part is refilled while the processor
/// still waits for the next. With less than a page, buffers that come from memory take up to 1.7 times as long.
const STRIDE: usize = 4096;
/// The stride for an output that is written past the cache. It is longer, because every part ends with a fence.
const STREAMED_STRIDE: usize = 32 << 10;

#[inline(always)]
pub fn run(endpoint: &mut Endpoint, task: &Task<'_>, choice: PairAlgorithm) -> Result<()> {
    match choice {
        PairAlgorithm::ReduceAtOnce => reduce_at_once(endpoint, task),
        PairAlgorithm::Reduce => reduce(endpoint, task),
        PairAlgorithm::Shift => shift(endpoint, task),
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
        // The fold is made while the messages travel.
        #[inline(always)]
        || Fold::new(task),
        // The order of a built-in operator's operands changes no bit.
        #[inline(always)]
        |fold, theirs| fold?.combine(*recv, *send, theirs),
    )
}

/// An all-reduce or a reduce-scatter. Each rank sends the other that rank's block of the input, which in an all-reduce
/// is all of it, and folds what arrives with its own block.
#[inline(never)]
fn reduce(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let rank = task.world.rank;
    let peer = 1 - rank;
    let recv = task.recv;
    let given = task.blocks(peer).send;
    let own = task.blocks(rank).send;
    let fold = Fold::new(task)?;
    let piece = endpoint.plan.even_piece(given.len(), fold.element_size());
    let stride = fold.whole(STRIDE).max(fold.element_size());
    endpoint.trade(
        peer,
        &task.call,
        given,
        TradeSizes { piece, stride },
        #[inline(always)]
        |offset, theirs| {
            let own = own.part(offset, theirs.len());
            // Rank 0's operand comes first, since the caller's own reducer may depend on the order.
            let left = if rank == 0 { own } else { theirs };
            let right = if rank == 0 { theirs } else { own };
            fold.combine(recv.part(offset, theirs.len()), left, right)
        },
    )?;
    if task.needs_closing_round() {
        endpoint.trade(peer, &task.call, Span::EMPTY, TradeSizes { piece: STRIDE, stride: STRIDE }, |_, _| Ok(()))?;
    }
    Ok(())
}

/// An all-gather, an all-to-all or a barrier. Each rank sends the other one block, and copies its own block meanwhile.
#[inline(never)]
fn shift(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let peer = 1 - task.world.rank;
    let own = task.blocks(task.world.rank);
    let other = task.blocks(peer);
    let streams = task.recv.len() >= endpoint.plan.streamed_from;
    // An output that would fill the cache is written past it.
    let copy = |to: SpanMut, from: Span| if streams { streaming::copy(to, from) } else { to.copy_from(from) };
    let stride = if streams { STREAMED_STRIDE } else { STRIDE };
    let cuts = TradeSizes { piece: endpoint.plan.piece_of(task.call, other.send.len()), stride };
    endpoint.trade(peer, &task.call, other.send, cuts, |offset, theirs| {
        copy(other.recv.part(offset, theirs.len()), theirs);
        copy(own.recv.part(offset, theirs.len()), own.send.part(offset, theirs.len()));
        Ok(())
    })
}
