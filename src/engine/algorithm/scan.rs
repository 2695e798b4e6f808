//! Scans, in log n rounds.
//!
//! In round k, ranks whose numbers differ in bit k swap the totals of their groups of 2^k ranks, and the higher puts
//! the lower's total before its own prefix. The order depends on the rank's number alone, and a rank's exclusive
//! result has the bits of the previous rank's inclusive one.

use super::agreement::agree;
use super::fold::Fold;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::memory::{Span, SpanMut};
use crate::operation::{Operation, Task};
use crate::types::identity;

/// Runs an inclusive or an exclusive scan, a piece at a time.
pub async fn scan<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    let fold = Fold::new(task)?;
    // Rank 0 needs nothing from the others, and must still learn that they made the same call.
    agree(exchange, task.call).await?;
    let piece = fold.whole(exchange.plan.piece());
    for offset in (0..task.send.len()).step_by(piece) {
        scan_piece(exchange, task, &fold, task.send.part(offset, piece), task.recv.part(offset, piece)).await?;
    }
    Ok(())
}

/// Sets `prefix` to this rank's result for one piece of its `input`.
async fn scan_piece<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    fold: &Fold<'_>,
    input: Span<'a>,
    prefix: SpanMut<'a>,
) -> Result<()> {
    let &Task { call, world, .. } = task;
    // The total of this rank's group, which starts as the rank alone and doubles in each round.
    let total = exchange.scratch.work.take(input.len());
    total.copy_from(fold.operand(exchange, world.rank, input));
    let mut has_prefix = task.operation == Operation::Scan;
    if has_prefix {
        prefix.copy_from(*total);
    }
    for round in 0..world.ranks.next_power_of_two().ilog2() {
        let group_size = 1 << round;
        let partner = world.rank ^ group_size;
        if partner >= world.ranks {
            continue;
        }
        // The total of the two groups is of use only if there are ranks above them.
        let last_of_both_groups = world.rank | (2 * group_size - 1);
        let keeps_total = last_of_both_groups + 1 < world.ranks;
        let is_higher = world.rank > partner;
        if !is_higher || keeps_total {
            exchange.send_whole(partner, call, *total);
        }
        if is_higher || keeps_total {
            exchange.receive_in_link(partner, call, total.len());
        }
        exchange.complete().await?;
        if is_higher {
            let lower_total = exchange.message_from(partner);
            if has_prefix {
                fold.combine(prefix, lower_total, *prefix)?;
            } else {
                prefix.copy_from(lower_total);
            }
            has_prefix = true;
        }
        if keeps_total {
            let theirs = exchange.message_from(partner);
            if is_higher {
                fold.combine(total, theirs, *total)?;
            } else {
                fold.combine(total, *total, theirs)?;
            }
        }
        exchange.finish();
    }
    if !has_prefix {
        fill_with_identity(task, prefix);
    }
    Ok(())
}

/// Writes the result of an exclusive scan on rank 0, which has no operands. The caller's own reducer has no known
/// identity, so its output is left as it is.
fn fill_with_identity(task: &Task<'_>, output: SpanMut<'_>) {
    debug_assert_eq!(task.world.rank, 0);
    let Some((data_type, op)) = task.arithmetic() else { return };
    let size = data_type.size();
    let element = identity(data_type, op);
    for offset in (0..output.len()).step_by(size) {
        output.part(offset, size).copy_from(Span::of(&element[..size]));
    }
}
