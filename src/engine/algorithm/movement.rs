//! The operations that move data without combining it.

use super::agreement::agree;
use super::neighbours::Neighbours;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::operation::{Blocks, Task};

/// Sends each block straight to the rank that wants it. Those among `left_out` are the caller's to move.
pub async fn direct<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, left_out: Option<&Neighbours<'_>>) -> Result<()> {
    let world = exchange.world;
    let blocks =
        |rank| if left_out.is_some_and(|them| them.contains(rank)) { Blocks::EMPTY } else { task.blocks(rank) };
    // Uneven blocks are checked pair by pair. Otherwise a large world skips its many empty messages.
    let greets_all = exchange.plan.is_small() || task.is_checked_in_pairs() || task.call.is_on_nccl();
    if !greets_all {
        agree(exchange, task.call).await?;
    }
    for peer in world.peers() {
        let (Blocks { send, recv }, (sent, expected)) = (blocks(peer), task.calls(peer));
        if greets_all || !send.is_empty() {
            exchange.send(peer, sent, send);
        }
        if greets_all || !recv.is_empty() {
            exchange.receive(peer, expected, recv);
        }
    }
    exchange.step().await?;
    let Blocks { send, recv } = blocks(world.rank);
    if !send.is_empty() {
        recv.copy_from(send);
    }
    Ok(())
}
