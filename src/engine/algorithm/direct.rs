//! Reductions in which every operand goes straight to the rank that folds it.
//!
//! Each step handles one piece. In a call's first step every pair of ranks exchanges a message, even an empty one,
//! which shows the call to the peer. Later steps leave empty messages out.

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

    /// What goes to `peer` of `data`: all of it if the peer wants the result, and otherwise nothing.
    #[inline]
    fn data_for(self, peer: usize, data: Span<'_>) -> Span<'_> {
        if self.include(peer) { data } else { Span::EMPTY }
    }
}

/// Whether a step sends and receives the messages that have no data.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EmptyMessages {
    Sent,
    Skipped,
}

impl EmptyMessages {
    /// The rule for the step that handles the piece at `offset`.
    #[inline(always)]
    fn at(offset: usize) -> Self {
        if offset == 0 { Self::Sent } else { Self::Skipped }
    }

    /// Whether there is a message for `data`.
    #[inline(always)]
    fn has_message(self, data: Span<'_>) -> bool {
        self == Self::Sent || !data.is_empty()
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
    let piece = exchange.plan.even_piece(buffers.send.len(), fold.element_size());
    let mut offset = 0;
    loop {
        let own = fold.operand(exchange, world.rank, buffers.send.part(offset, piece));
        if sends_ahead(exchange, fold, buffers.send.len(), piece) {
            send_ahead(exchange, call, |peer| targets.data_for(peer, buffers.send), offset, piece);
        } else {
            for peer in world.peers() {
                send_whole(exchange, peer, call, targets.data_for(peer, own), EmptyMessages::at(offset));
            }
        }
        let output = buffers.recv.part(offset, piece);
        fold_step(exchange, call, fold, own, output, EmptyMessages::at(offset)).await?;
        offset += piece;
        if offset >= buffers.send.len() {
            return Ok(());
        }
    }
}

/// Each rank folds its own block of every rank's input.
pub async fn reduce_scatter<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, fold: &Fold<'_>) -> Result<()> {
    let &Task { call, recv, .. } = task;
    let block = |rank| task.blocks(rank).send;
    let longest = (0..exchange.world.ranks).map(|rank| block(rank).len()).max().unwrap_or(0);
    let piece = exchange.plan.even_piece(longest, fold.element_size());
    for offset in (0..longest.max(1)).step_by(piece) {
        let own = if sends_ahead(exchange, fold, longest, piece) {
            send_ahead(exchange, call, block, offset, piece);
            block(exchange.world.rank).part(offset, piece)
        } else {
            hand_out(exchange, call, fold, |rank| block(rank).part(offset, piece), EmptyMessages::at(offset))
        };
        fold_step(exchange, call, fold, own, recv.part(offset, piece), EmptyMessages::at(offset)).await?;
    }
    Ok(())
}

/// Each rank folds one share of the data, and sends it to the ranks that want the result. This is done a stripe at a
/// time, so that a share is still in the cache when it is sent.
pub async fn shares<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    buffers: Blocks<'a>,
    targets: Targets,
) -> Result<()> {
    let world = exchange.world;
    let len = buffers.send.len();
    let piece = fold.whole(exchange.plan.piece());
    // A share is at most one piece. Shares are as equal as whole cache lines allow, so no last stripe is left short.
    let stripes = len.div_ceil(piece * world.ranks);
    let even_share = len.div_ceil(stripes * world.ranks);
    let share = even_share.next_multiple_of(64).next_multiple_of(fold.element_size()).min(piece);
    for offset in (0..len).step_by(share * world.ranks) {
        let input = |rank: usize| buffers.send.part(offset + rank * share, share);
        let output = |rank: usize| buffers.recv.part(offset + rank * share, share);
        let own = hand_out(exchange, call, fold, input, EmptyMessages::at(offset));
        let result =
            if targets.include(world.rank) { output(world.rank) } else { exchange.scratch.work.take(own.len()) };
        fold_step(exchange, call, fold, own, result, EmptyMessages::at(offset)).await?;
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

/// Lists a send to each peer of its `piece` of this rank's input, and returns the operand that this rank folds itself.
fn hand_out<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    piece: impl Fn(usize) -> Span<'a>,
    empty: EmptyMessages,
) -> Span<'a> {
    for peer in exchange.world.peers() {
        let operand = fold.operand(exchange, peer, piece(peer));
        send_whole(exchange, peer, call, operand, empty);
    }
    fold.operand(exchange, exchange.world.rank, piece(exchange.world.rank))
}

/// Whether the later pieces of `len` bytes leave before their step. A piece that is scaled first has no place to
/// wait in.
#[inline]
fn sends_ahead(exchange: &Exchange<'_>, fold: &Fold<'_>, len: usize, piece: usize) -> bool {
    len > piece && exchange.plan.pieces_ahead() > 0 && !fold.scales()
}

/// Tops up the pieces of each peer's `input` that are on their way, in the step that folds the piece at `offset`. They
/// wait in the kernel's buffers, so a long link stays full at no cost in memory. Each has left by the end of its own
/// step, before a fold in place overwrites it.
fn send_ahead<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    input: impl Fn(usize) -> Span<'a>,
    offset: usize,
    piece: usize,
) {
    let furthest = exchange.plan.pieces_ahead();
    // The first step fills the link. Each later step adds the one piece that has come within range.
    let nearest = if offset == 0 { 0 } else { furthest };
    for peer in exchange.world.peers() {
        for steps_ahead in nearest..=furthest {
            let start = offset + steps_ahead * piece;
            let data = input(peer).part(start, piece);
            if EmptyMessages::at(start).has_message(data) {
                exchange.start_send(peer, call, data, steps_ahead);
            }
        }
    }
}

/// Lists `data` as a single message, which the peer folds where it arrives.
#[inline]
fn send_whole<'a>(exchange: &mut Exchange<'a>, peer: usize, call: Call, data: Span<'a>, empty: EmptyMessages) {
    if empty.has_message(data) {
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
    empty: EmptyMessages,
) -> Result<()> {
    let world = exchange.world;
    if empty.has_message(*output) {
        for peer in (0..world.ranks).filter(|&peer| peer != world.rank) {
            exchange.receive_in_link(peer, call, output.len());
        }
    }
    exchange.complete().await?;
    if !output.is_empty() {
        exchange.wake_peers_before(output.len());
        let operand = |rank| if rank == world.rank { own } else { exchange.message_from(rank) };
        fold.run_in_fixed_order(exchange.scratch, output, world.ranks, &operand)?;
        fold.conclude(output, world.ranks);
    }
    exchange.finish();
    Ok(())
}
