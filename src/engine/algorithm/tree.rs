//! A reduction in log n rounds, in which partners meet along the fixed tree.
//!
//! While the data is long, partners each keep half of it and gather the halves on the way back
//! (recursive halving and doubling). Once it is short they both keep all of it (recursive doubling).

use super::Buffers;
use super::fold::Fold;
use crate::engine::endpoint::Endpoint;
use crate::memory::Span;
use crate::operation::Call;
use crate::reduce::Pairing;
use crate::{MAX_RANKS, Result};

/// Below this, sending the other half too costs less than another round.
const WORTH_HALVING: usize = 8 << 10;

pub async fn reduce(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &mut Fold<'_>,
    Buffers { send, recv }: Buffers,
) -> Result<()> {
    let (rank, ranks, piece) = (endpoint.world.rank, endpoint.world.ranks, fold.whole(endpoint.plan.piece()));
    let work = endpoint.memory.work.take(send.len());
    for offset in (0..send.len()).step_by(piece) {
        let operand = fold.operand(endpoint, rank, send.part(offset, piece), send.part(offset + piece, piece))?;
        work.part(offset, piece).copy_from(operand);
    }

    let pairing = Pairing::new(ranks);
    let leaf = pairing.ranks_at(pairing.leaf_of(rank));
    if rank > leaf.start {
        // The second of a pair sits out the tree.
        trade(endpoint, call, fold, leaf.start, work, Span::EMPTY).await?;
        endpoint.receive(leaf.start, call, work);
        endpoint.step().await?;
    } else if leaf.len() == 2 {
        trade(endpoint, call, fold, rank + 1, Span::EMPTY, work).await?;
        climb(endpoint, call, fold, pairing, work).await?;
        endpoint.send(rank + 1, call, work);
        endpoint.step().await?;
    } else {
        climb(endpoint, call, fold, pairing, work).await?;
    }
    endpoint.memory.copy(recv, work.part(0, recv.len()))
}

/// Reduces `work` over the first ranks of all the leaves.
async fn climb(endpoint: &mut Endpoint, call: Call, fold: &mut Fold<'_>, pairing: Pairing, work: Span) -> Result<()> {
    let leaf = pairing.leaf_of(endpoint.world.rank);
    let partner = |level: usize| pairing.ranks_at(leaf ^ 1 << level).start;
    let mut halves = [(Span::EMPTY, Span::EMPTY); MAX_RANKS.ilog2() as usize];
    let (mut mine, mut halvings) = (work, 0);
    for (level, half) in halves.iter_mut().enumerate().take(pairing.leaves.ilog2() as usize) {
        let (mut given, middle) = (mine, fold.whole(mine.len() / 2));
        if mine.len() >= WORTH_HALVING {
            let (low, high) = (mine.part(0, middle), mine.part(middle, usize::MAX));
            (mine, given) = if leaf >> level & 1 == 0 { (low, high) } else { (high, low) };
            *half = (mine, given);
            halvings += 1;
        }
        trade(endpoint, call, fold, partner(level), given, mine).await?;
    }
    fold.conclude(mine, endpoint.world.ranks);
    for (level, &(mine, given)) in halves[..halvings].iter().enumerate().rev() {
        endpoint.send(partner(level), call, mine);
        endpoint.receive(partner(level), call, given);
        endpoint.step().await?;
    }
    Ok(())
}

/// Sends `given` to `partner`, and folds what the partner gives into `kept`. The two may be the same span.
async fn trade(
    endpoint: &mut Endpoint,
    call: Call,
    fold: &mut Fold<'_>,
    partner: usize,
    given: Span,
    kept: Span,
) -> Result<()> {
    let (piece, position) = (fold.whole(endpoint.plan.piece()), usize::from(endpoint.world.rank > partner));
    for offset in (0..given.len().max(kept.len()).max(1)).step_by(piece) {
        let kept = kept.part(offset, piece);
        endpoint.lend(partner, call, given.part(offset, piece));
        endpoint.borrow(partner, call, kept);
        endpoint.exchange().await?;
        fold.run(endpoint, kept, kept, position, 2)?;
        endpoint.finish();
    }
    Ok(())
}
