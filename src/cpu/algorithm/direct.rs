//! Reductions in which every operand goes straight to the rank that folds it.

use super::fold::Fold;
use super::{Buffers, Targets};
use crate::Result;
use crate::call::Call;
use crate::cpu::lane::Lane;
use crate::span::Span;

/// Every rank sends its whole input to each rank that wants the result.
#[inline]
pub async fn flat(lane: &mut Lane, call: Call, fold: &mut Fold<'_>, buffers: Buffers, targets: Targets) -> Result<()> {
    let (seat, piece) = (lane.seat, lane.plan.even_piece(buffers.send.len(), fold.size));
    let mut offset = 0;
    loop {
        let (input, output) = (buffers.send.part(offset, piece), buffers.recv.part(offset, piece));
        let own = fold.operand(lane, seat.rank, input, buffers.send.part(offset + piece, piece))?;
        for peer in seat.peers() {
            lend(lane, peer, call, if targets.include(peer) { own } else { Span::EMPTY }, offset == 0);
        }
        fold_step(lane, call, fold, own, output, offset == 0).await?;
        offset += piece;
        if offset >= buffers.send.len() {
            return Ok(());
        }
    }
}

/// Each rank folds its own block of every rank's input. `block` gives a rank's block of this rank's.
pub async fn reduce_scatter(
    lane: &mut Lane,
    call: Call,
    fold: &mut Fold<'_>,
    block: impl Fn(usize) -> Span,
    recv: Span,
) -> Result<()> {
    let longest = (0..lane.seat.ranks).map(|rank| block(rank).len()).max().unwrap_or(0);
    let piece = lane.plan.even_piece(longest, fold.size);
    for offset in (0..longest.max(1)).step_by(piece) {
        let pieces = |rank| (block(rank).part(offset, piece), block(rank).part(offset + piece, piece));
        let own = hand_out(lane, call, fold, pieces, offset == 0)?;
        fold_step(lane, call, fold, own, recv.part(offset, piece), offset == 0).await?;
    }
    Ok(())
}

/// A reduce-scatter and then a gather, a window at a time so that the data is still in cache for the second.
pub async fn shares(
    lane: &mut Lane,
    call: Call,
    fold: &mut Fold<'_>,
    buffers: Buffers,
    targets: Targets,
) -> Result<()> {
    let (seat, piece, len) = (lane.seat, fold.whole(lane.plan.piece()), buffers.send.len());
    // Shares are as equal as whole cache lines allow, so the last window is no straggler.
    let windows = len.div_ceil(piece * seat.ranks);
    let share = len.div_ceil(windows * seat.ranks).next_multiple_of(64).next_multiple_of(fold.size).min(piece);
    for offset in (0..len).step_by(share * seat.ranks) {
        let share_of = |span: Span, rank: usize| span.part(offset + rank * share, share);
        let pieces = |rank| (share_of(buffers.send, rank), share_of(buffers.send, rank + seat.ranks));
        let own = hand_out(lane, call, fold, pieces, offset == 0)?;
        let output = match targets.include(seat.rank) {
            true => share_of(buffers.recv, seat.rank),
            false => lane.memory.work.take(own.len()),
        };
        let result = fold_step(lane, call, fold, own, output, offset == 0).await?;
        for peer in seat.peers() {
            if targets.include(peer) && !result.is_empty() {
                lane.send(peer, call, result);
            }
            if !share_of(buffers.recv, peer).is_empty() {
                lane.receive(peer, call, share_of(buffers.recv, peer));
            }
        }
        lane.step().await?;
    }
    Ok(())
}

/// Lends each peer its piece of this rank's input, and returns this rank's own.
/// `pieces` gives a rank's piece and the one after it.
fn hand_out(
    lane: &mut Lane,
    call: Call,
    fold: &Fold<'_>,
    pieces: impl Fn(usize) -> (Span, Span),
    is_first: bool,
) -> Result<Span> {
    for peer in lane.seat.peers() {
        let (piece, next) = pieces(peer);
        let operand = fold.operand(lane, peer, piece, next)?;
        lend(lane, peer, call, operand, is_first);
    }
    let (piece, next) = pieces(lane.seat.rank);
    fold.operand(lane, lane.seat.rank, piece, next)
}

/// In a call's first step even an empty message is sent, to show the call to the peer.
#[inline]
fn lend(lane: &mut Lane, peer: usize, call: Call, data: Span, is_first: bool) {
    if is_first || !data.is_empty() {
        lane.lend(peer, call, data);
    }
}

/// Runs the listed sends, and folds `own` and an operand from every peer into `output`.
/// Returns the result in host memory.
#[inline]
async fn fold_step(
    lane: &mut Lane,
    call: Call,
    fold: &mut Fold<'_>,
    own: Span,
    output: Span,
    is_first: bool,
) -> Result<Span> {
    let seat = lane.seat;
    if is_first || !output.is_empty() {
        for peer in (0..seat.ranks).filter(|&peer| peer != seat.rank) {
            lane.borrow(peer, call, output);
        }
    }
    lane.exchange().await?;
    lane.produce(output, own, |lane, result| {
        if !result.is_empty() {
            // A sleeping peer should not have to wait for a long fold, but a short one is quicker than the fence.
            if result.len() > 4096 {
                lane.wake_peers();
            }
            fold.run(lane, result, own, seat.rank, seat.ranks)?;
            fold.conclude(result, seat.ranks);
        }
        lane.finish();
        Ok(())
    })
}
