//! Reductions in which every operand goes straight to the rank that folds it.

use super::fold::Fold;
use super::{Buffers, Targets};
use crate::Result;
use crate::engine::endpoint::Endpoint;
use crate::memory::Span;
use crate::operation::Call;

/// Every rank sends its whole input to each rank that wants the result.
#[inline]
pub async fn flat(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &mut Fold<'_>,
    buffers: Buffers,
    targets: Targets,
) -> Result<()> {
    let (world, piece) = (endpoint.world, endpoint.plan.even_piece(buffers.send.len(), fold.size));
    let mut offset = 0;
    loop {
        let (input, output) = (buffers.send.part(offset, piece), buffers.recv.part(offset, piece));
        let own = fold.operand(endpoint, world.rank, input, buffers.send.part(offset + piece, piece))?;
        for peer in world.peers() {
            lend(endpoint, peer, call, if targets.include(peer) { own } else { Span::EMPTY }, offset == 0);
        }
        fold_step(endpoint, call, fold, own, output, offset == 0).await?;
        offset += piece;
        if offset >= buffers.send.len() {
            return Ok(());
        }
    }
}

/// Each rank folds its own block of every rank's input. `block` gives a rank's block of this rank's.
pub async fn reduce_scatter(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &mut Fold<'_>,
    block: impl Fn(usize) -> Span,
    recv: Span,
) -> Result<()> {
    let longest = (0..endpoint.world.ranks).map(|rank| block(rank).len()).max().unwrap_or(0);
    let piece = endpoint.plan.even_piece(longest, fold.size);
    for offset in (0..longest.max(1)).step_by(piece) {
        let pieces = |rank| (block(rank).part(offset, piece), block(rank).part(offset + piece, piece));
        let own = hand_out(endpoint, call, fold, pieces, offset == 0)?;
        fold_step(endpoint, call, fold, own, recv.part(offset, piece), offset == 0).await?;
    }
    Ok(())
}

/// A reduce-scatter and then a gather, a window at a time so that the data is still in cache for the second.
pub async fn shares(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &mut Fold<'_>,
    buffers: Buffers,
    targets: Targets,
) -> Result<()> {
    let (world, piece, len) = (endpoint.world, fold.whole(endpoint.plan.piece()), buffers.send.len());
    // Shares are as equal as whole cache lines allow, so the last window is no straggler.
    let windows = len.div_ceil(piece * world.ranks);
    let share = len.div_ceil(windows * world.ranks).next_multiple_of(64).next_multiple_of(fold.size).min(piece);
    for offset in (0..len).step_by(share * world.ranks) {
        let share_of = |span: Span, rank: usize| span.part(offset + rank * share, share);
        let pieces = |rank| (share_of(buffers.send, rank), share_of(buffers.send, rank + world.ranks));
        let own = hand_out(endpoint, call, fold, pieces, offset == 0)?;
        let output = match targets.include(world.rank) {
            true => share_of(buffers.recv, world.rank),
            false => endpoint.memory.work.take(own.len()),
        };
        let result = fold_step(endpoint, call, fold, own, output, offset == 0).await?;
        for peer in world.peers() {
            if targets.include(peer) && !result.is_empty() {
                endpoint.send(peer, call, result);
            }
            if !share_of(buffers.recv, peer).is_empty() {
                endpoint.receive(peer, call, share_of(buffers.recv, peer));
            }
        }
        endpoint.step().await?;
    }
    Ok(())
}

/// Lends each peer its piece of this rank's input, and returns this rank's own.
/// `pieces` gives a rank's piece and the one after it.
fn hand_out(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &Fold<'_>,
    pieces: impl Fn(usize) -> (Span, Span),
    is_first: bool,
) -> Result<Span> {
    for peer in endpoint.world.peers() {
        let (piece, next) = pieces(peer);
        let operand = fold.operand(endpoint, peer, piece, next)?;
        lend(endpoint, peer, call, operand, is_first);
    }
    let (piece, next) = pieces(endpoint.world.rank);
    fold.operand(endpoint, endpoint.world.rank, piece, next)
}

/// In a call's first step even an empty message is sent, to show the call to the peer.
#[inline]
fn lend(endpoint: &mut Endpoint, peer: usize, call: Call, data: Span, is_first: bool) {
    if is_first || !data.is_empty() {
        endpoint.lend(peer, call, data);
    }
}

/// Runs the listed sends, and folds `own` and an operand from every peer into `output`.
/// Returns the result in host memory.
#[inline]
async fn fold_step(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &mut Fold<'_>,
    own: Span,
    output: Span,
    is_first: bool,
) -> Result<Span> {
    let world = endpoint.world;
    if is_first || !output.is_empty() {
        for peer in (0..world.ranks).filter(|&peer| peer != world.rank) {
            endpoint.borrow(peer, call, output);
        }
    }
    endpoint.exchange().await?;
    endpoint.produce(output, own, |endpoint, result| {
        if !result.is_empty() {
            // A sleeping peer should not have to wait for a long fold, but a short one is quicker than the fence.
            if result.len() > 4096 {
                endpoint.wake_peers();
            }
            fold.run(endpoint, result, own, world.rank, world.ranks)?;
            fold.conclude(result, world.ranks);
        }
        endpoint.finish();
        Ok(())
    })
}
