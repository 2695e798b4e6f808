//! A reduction in log n rounds, in which partners meet along the fixed tree.
//!
//! While the data is long, partners each keep half of it and gather the halves on the way back
//! (recursive halving and doubling). Once it is short they both keep all of it (recursive doubling).

use super::fold::Fold;
use crate::engine::endpoint::Exchange;
use crate::memory::{Span, SpanMut};
use crate::operation::{Blocks, Call};
use crate::reduce::Pairing;
use crate::{MAX_RANKS, Result};

/// Below this, sending the other half too costs less than another round.
const WORTH_HALVING: usize = 8 << 10;

pub async fn reduce<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    Blocks { send, recv }: Blocks<'a>,
) -> Result<()> {
    let (rank, ranks, piece) = (exchange.world.rank, exchange.world.ranks, fold.whole(exchange.plan.piece()));
    let work = exchange.memory.scratch.work.take(send.len());
    for offset in (0..send.len()).step_by(piece) {
        let operand = fold.operand(exchange, rank, send.part(offset, piece), send.part(offset + piece, piece))?;
        work.part(offset, piece).copy_from(operand);
    }

    let pairing = Pairing::new(ranks);
    let leaf = pairing.ranks_at(pairing.leaf_of(rank));
    if rank > leaf.start {
        // The second of a pair sits out the tree.
        trade(exchange, call, fold, leaf.start, *work, SpanMut::EMPTY).await?;
        exchange.receive(leaf.start, call, work);
        exchange.step().await?;
    } else if leaf.len() == 2 {
        trade(exchange, call, fold, rank + 1, Span::EMPTY, work).await?;
        climb(exchange, call, fold, pairing, work).await?;
        exchange.send(rank + 1, call, *work);
        exchange.step().await?;
    } else {
        climb(exchange, call, fold, pairing, work).await?;
    }
    exchange.memory.copy(recv, *work.part(0, recv.len()))
}

/// Reduces `work` over the first ranks of all the leaves.
async fn climb<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    pairing: Pairing,
    work: SpanMut<'a>,
) -> Result<()> {
    let leaf = pairing.leaf_of(exchange.world.rank);
    let partner = |level: usize| pairing.ranks_at(leaf ^ 1 << level).start;
    let mut halves = [(SpanMut::EMPTY, SpanMut::EMPTY); MAX_RANKS.ilog2() as usize];
    let (mut mine, mut halvings) = (work, 0);
    for (level, half) in halves.iter_mut().enumerate().take(pairing.leaves.ilog2() as usize) {
        let (mut given, middle) = (mine, fold.whole(mine.len() / 2));
        if mine.len() >= WORTH_HALVING {
            let (low, high) = (mine.part(0, middle), mine.part(middle, usize::MAX));
            (mine, given) = if leaf >> level & 1 == 0 { (low, high) } else { (high, low) };
            *half = (mine, given);
            halvings += 1;
        }
        trade(exchange, call, fold, partner(level), *given, mine).await?;
    }
    fold.conclude(mine, exchange.world.ranks);
    for (level, &(mine, given)) in halves[..halvings].iter().enumerate().rev() {
        exchange.send(partner(level), call, *mine);
        exchange.receive(partner(level), call, given);
        exchange.step().await?;
    }
    Ok(())
}

/// Sends `given` to `partner`, and folds what the partner gives into `kept`. The two may be the same span.
async fn trade<'a>(
    exchange: &mut Exchange<'a>,
    call: Call,
    fold: &Fold<'_>,
    partner: usize,
    given: Span<'a>,
    kept: SpanMut<'a>,
) -> Result<()> {
    let (piece, position) = (fold.whole(exchange.plan.piece()), usize::from(exchange.world.rank > partner));
    for offset in (0..given.len().max(kept.len()).max(1)).step_by(piece) {
        let kept = kept.part(offset, piece);
        exchange.lend(partner, call, given.part(offset, piece));
        exchange.borrow(partner, call, kept.len());
        exchange.complete().await?;
        fold.run(exchange, kept, *kept, position, 2)?;
        exchange.finish();
    }
    Ok(())
}
