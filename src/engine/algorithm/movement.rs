//! The operations that move data without combining it.

use super::agreement::agree;
use super::neighbours::Neighbours;
use crate::Result;
use crate::engine::endpoint::{Endpoint, Exchange};
use crate::memory::Stream;
use crate::operation::Operation;
use crate::operation::{self, Blocks, Task};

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
    if send.is_empty() { Ok(()) } else { exchange.memory.copy(recv, send) }
}

/// Runs the sends and receives among `tasks` together. Those with one peer keep their order.
pub async fn point_to_point(endpoint: &mut Endpoint, tasks: &[Task<'_>]) -> Result<()> {
    let exchange = &mut Exchange::new(endpoint, Stream::default());
    let rank = exchange.world.rank;
    for (from, to) in operation::sends_to_self(tasks)? {
        exchange.memory.stream = tasks[to].stream;
        exchange.memory.copy_across(tasks[to].recv, tasks[from].send, tasks[from].stream)?;
    }
    let mut others: Vec<_> = tasks.iter().filter(|task| task.is_point_to_point() && task.root != rank).collect();
    others.sort_by_key(|task| task.root);
    for task in others {
        let (sent, expected) = task.calls(task.root);
        exchange.memory.stream = task.stream;
        if task.operation == Operation::Recv {
            exchange.receive(task.root, expected, task.recv);
            continue;
        }
        // A short send would fit in the link's buffer, and be lost without a word.
        if exchange.control.alarms() != 0 {
            exchange.control.knowledge().departure(task.root).map_or(Ok(()), Err)?;
        }
        exchange.send(task.root, sent, task.send);
    }
    exchange.step().await
}
