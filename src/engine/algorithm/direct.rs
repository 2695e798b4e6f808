//! Reductions in which every operand goes straight to the rank that folds it.

use super::fold::Fold;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::memory::{Span, SpanMut};
use crate::operation::{Blocks, Call, Task};

/// The ranks that want a reduction's result.
#[derive(Clone, Copy)]
pub enum Targets {
    All,
    Root(usize),
}

impl Targets {
    #[inline]
    fn include(self, rank: usize) -> bool {
        !matches!(self, Self::Root(root) if root != rank)
    }
}

/// Every rank sends its whole input to each rank that wants the result.
#[inline]
pub async fn flat<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    buffers: Blocks<'a>,
    targets: Targets,
) -> Result<()> {
    let world = exchange.world;
    let piece = exchange.plan.even_piece(buffers.send.len(), fold.size);
    let for_peer = |peer, data| if targets.include(peer) { data } else { Span::EMPTY };
    let mut offset = 0;
    loop {
        let own = fold.operand(exchange, world.rank, buffers.send.part(offset, piece));
        if sends_ahead(exchange, fold, buffers.send.len() > piece) {
            lend_ahead(exchange, call, |peer| for_peer(peer, buffers.send), offset, piece);
        } else {
            world.peers().for_each(|peer| send_whole(exchange, peer, call, for_peer(peer, own), offset == 0));
        }
        let output = buffers.recv.part(offset, piece);
        fold_step(exchange, call, fold, own, output, offset == 0).await?;
        offset += piece;
        if offset >= buffers.send.len() {
            return Ok(());
        }
    }
}

/// Each rank folds its own block of every rank's input.
pub async fn reduce_scatter<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, fold: &Fold<'_>) -> Result<()> {
    let (call, recv, block) = (task.call, task.recv, |rank| task.blocks(rank).send);
    let longest = (0..exchange.world.ranks).map(|rank| block(rank).len()).max().unwrap_or(0);
    let piece = exchange.plan.even_piece(longest, fold.size);
    for offset in (0..longest.max(1)).step_by(piece) {
        let own = if sends_ahead(exchange, fold, longest > piece) {
            lend_ahead(exchange, call, block, offset, piece);
            block(exchange.world.rank).part(offset, piece)
        } else {
            hand_out(exchange, call, fold, |rank| block(rank).part(offset, piece), offset == 0)
        };
        fold_step(exchange, call, fold, own, recv.part(offset, piece), offset == 0).await?;
    }
    Ok(())
}

/// A reduce-scatter and then a gather, a window at a time so that the data is still in cache for the second.
pub async fn shares<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    buffers: Blocks<'a>,
    targets: Targets,
) -> Result<()> {
    let (world, piece, len) = (exchange.world, fold.whole(exchange.plan.piece()), buffers.send.len());
    // Shares are as equal as whole cache lines allow, so the last window is no straggler.
    let windows = len.div_ceil(piece * world.ranks);
    let share = len.div_ceil(windows * world.ranks).next_multiple_of(64).next_multiple_of(fold.size).min(piece);
    for offset in (0..len).step_by(share * world.ranks) {
        let input = |rank: usize| buffers.send.part(offset + rank * share, share);
        let output = |rank: usize| buffers.recv.part(offset + rank * share, share);
        let own = hand_out(exchange, call, fold, input, offset == 0);
        let result = match targets.include(world.rank) {
            true => output(world.rank),
            false => exchange.scratch.work.take(own.len()),
        };
        fold_step(exchange, call, fold, own, result, offset == 0).await?;
        for peer in world.peers() {
            if targets.include(peer) && !result.is_empty() {
                exchange.send(peer, call, *result);
            }
            if !output(peer).is_empty() {
                exchange.receive(peer, call, output(peer));
            }
        }
        exchange.step().await?;
    }
    Ok(())
}

/// Lends each peer its piece of this rank's input, and returns this rank's own.
fn hand_out<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    piece: impl Fn(usize) -> Span<'a>,
    is_first: bool,
) -> Span<'a> {
    for peer in exchange.world.peers() {
        let operand = fold.operand(exchange, peer, piece(peer));
        send_whole(exchange, peer, call, operand, is_first);
    }
    fold.operand(exchange, exchange.world.rank, piece(exchange.world.rank))
}

/// Whether later pieces leave before their step. A piece that is scaled first has no place to wait in.
#[inline]
fn sends_ahead(exchange: &Exchange<'_>, fold: &Fold<'_>, has_several_pieces: bool) -> bool {
    has_several_pieces && exchange.plan.pieces_ahead() > 0 && !fold.scales()
}

/// Tops up the pieces of each peer's `input` that are on their way, in the step that folds the piece at `offset`. They
/// wait in the kernel's buffers, so a long link stays full at no cost in memory. Each has left by the end of its own
/// step, before a fold in place overwrites it.
fn lend_ahead<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    input: impl Fn(usize) -> Span<'a>,
    offset: usize,
    piece: usize,
) {
    let furthest = exchange.plan.pieces_ahead();
    let nearest = if offset == 0 { 0 } else { furthest };
    for peer in exchange.world.peers() {
        for steps_ahead in nearest..=furthest {
            let start = offset + steps_ahead * piece;
            let data = input(peer).part(start, piece);
            if start == 0 || !data.is_empty() {
                exchange.start_send(peer, call, data, steps_ahead);
            }
        }
    }
}

/// In a call's first step even an empty message is sent, to show the call to the peer.
#[inline]
fn send_whole<'a>(exchange: &mut Exchange<'a>, peer: usize, call: Call, data: Span<'a>, is_first: bool) {
    if is_first || !data.is_empty() {
        exchange.send_whole(peer, call, data);
    }
}

/// Runs the listed sends, and folds `own` and an operand from every peer into `output`.
#[inline]
async fn fold_step<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    own: Span<'a>,
    output: SpanMut<'a>,
    is_first: bool,
) -> Result<()> {
    let world = exchange.world;
    if is_first || !output.is_empty() {
        for peer in (0..world.ranks).filter(|&peer| peer != world.rank) {
            exchange.receive_in_link(peer, call, output.len());
        }
    }
    exchange.complete().await?;
    if !output.is_empty() {
        exchange.wake_peers_before(output.len());
        let operand = |rank| if rank == world.rank { own } else { exchange.message_from(rank) };
        fold.run_on(exchange.scratch, output, world.ranks, &operand)?;
        fold.conclude(output, world.ranks);
    }
    exchange.finish();
    Ok(())
}
