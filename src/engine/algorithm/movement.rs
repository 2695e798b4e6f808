//! The operations that move data without combining it.

use super::agreement::agree;
use super::neighbours::Neighbours;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::operation::{Blocks, Task};

/// Sends each block straight to the rank that wants it. The caller itself moves the blocks for and from the ranks
/// that are `left_out`.
pub async fn direct<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, left_out: Option<&Neighbours<'_>>) -> Result<()> {
    let world = exchange.world;
    // Uneven blocks are checked pair by pair, so every pair needs a message. Otherwise a large world agrees along the
    // tree, and skips its many empty messages.
    let greets_all = exchange.plan.is_small() || task.is_checked_in_pairs() || task.call.is_on_nccl();
    if !greets_all {
        agree(exchange, task.call).await?;
    }
    for peer in world.peers() {
        let Blocks { send, recv } = blocks_to_move(task, peer, left_out);
        let (sent_call, expected_call) = task.calls(peer);
        if greets_all || !send.is_empty() {
            exchange.send(peer, sent_call, send);
        }
        if greets_all || !recv.is_empty() {
            exchange.receive(peer, expected_call, recv);
        }
    }
    exchange.step().await?;
    let Blocks { send, recv } = blocks_to_move(task, world.rank, left_out);
    if !send.is_empty() {
        recv.copy_from(send);
    }
    Ok(())
}

/// What this rank sends to `rank` and receives from it, which is nothing if `rank` is left out.
#[inline]
fn blocks_to_move<'a>(task: &Task<'a>, rank: usize, left_out: Option<&Neighbours<'_>>) -> Blocks<'a> {
    if left_out.is_some_and(|neighbours| neighbours.contains(rank)) { Blocks::EMPTY } else { task.blocks(rank) }
}
