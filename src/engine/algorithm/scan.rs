//! Scans, in log n rounds.
//!
//! In round k, ranks whose numbers differ in bit k swap the totals of their blocks of 2^k ranks, and the higher puts
//! the lower's total before its own prefix. The order depends on the rank's number alone, and a rank's exclusive
//! result has the bits of the previous rank's inclusive one.

use super::agreement::agree;
use super::fold::Fold;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::memory::Span;
use crate::operation::{Operation, Reduction, Task};
use crate::types::identity;

pub async fn scan<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    let (&Task { call, world, send, recv, .. }, fold) = (task, Fold::new(task)?);
    // Rank 0 needs nothing from the others, and must still learn that they made the same call.
    agree(exchange, call).await?;
    let piece = fold.whole(exchange.plan.piece());
    for offset in (0..send.len()).step_by(piece) {
        let input = send.part(offset, piece);
        let total = exchange.scratch.work.take(input.len());
        total.copy_from(fold.operand(exchange, world.rank, input));
        let prefix = recv.part(offset, piece);
        let mut has_prefix = task.operation == Operation::Scan;
        if has_prefix {
            prefix.copy_from(*total);
        }
        let bits = (0..world.ranks.next_power_of_two().ilog2()).map(|round| 1 << round);
        for (bit, partner) in bits.map(|bit| (bit, world.rank ^ bit)).filter(|&(_, partner)| partner < world.ranks) {
            // A total is of use only if there are ranks above the two blocks.
            let keeps_total = (world.rank | (2 * bit - 1)) + 1 < world.ranks;
            let is_higher = world.rank > partner;
            if !is_higher || keeps_total {
                exchange.send_whole(partner, call, *total);
            }
            if is_higher || keeps_total {
                exchange.receive_in_link(partner, call, total.len());
            }
            exchange.complete().await?;
            match (is_higher, has_prefix) {
                (true, true) => fold.combine(prefix, exchange.message_from(partner), *prefix)?,
                (true, false) => prefix.copy_from(exchange.message_from(partner)),
                (false, _) => {}
            }
            has_prefix |= is_higher;
            if keeps_total {
                let theirs = exchange.message_from(partner);
                let (left, right) = if is_higher { (theirs, *total) } else { (*total, theirs) };
                fold.combine(total, left, right)?;
            }
            exchange.finish();
        }
        if let (false, Reduction::BuiltIn(op), Some(data_type)) = (has_prefix, task.reduction, call.unit().data_type) {
            let element = identity(data_type, op);
            let fill = |at| prefix.part(at, fold.size).copy_from(Span::of(&element[..fold.size]));
            (0..prefix.len()).step_by(fold.size).for_each(fill);
        }
    }
    Ok(())
}
