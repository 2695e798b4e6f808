//! The operations that move data without combining it.

use super::agree;
use crate::Result;
use crate::engine::endpoint::Endpoint;
use crate::operation::Operation;
use crate::operation::{self, Blocks, Task};

/// Sends each block straight to the rank that wants it.
pub async fn direct(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let world = endpoint.world;
    // Uneven blocks are checked pair by pair. Otherwise a large world skips its many empty messages.
    let greets_all = endpoint.plan.is_small() || task.operation == Operation::AllToAllV || task.call.is_on_nccl();
    if !greets_all {
        agree(endpoint, task.call).await?;
    }
    for peer in world.peers() {
        let (Blocks { send, recv }, (sent, expected)) = (task.blocks(peer), task.calls(peer));
        if greets_all || !send.is_empty() {
            endpoint.send(peer, sent, send);
        }
        if greets_all || !recv.is_empty() {
            endpoint.receive(peer, expected, recv);
        }
    }
    endpoint.step().await?;
    let Blocks { send, recv } = task.blocks(world.rank);
    if send.is_empty() { Ok(()) } else { endpoint.memory.copy(recv, send) }
}

/// Passes pieces down a binary tree, so that no rank sends the data more than twice.
pub async fn broadcast(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let (world, call, piece) = (endpoint.world, task.call, endpoint.plan.piece());
    agree(endpoint, call).await?;
    let place = (world.rank + world.ranks - task.root) % world.ranks;
    let rank_at = |place: usize| (place + task.root) % world.ranks;
    let source = if place == 0 { task.send } else { task.recv };
    // Each step receives one piece and passes on the one before.
    for offset in (0..task.recv.len() + piece).step_by(piece) {
        if place > 0 && offset < task.recv.len() {
            endpoint.receive(rank_at((place - 1) / 2), call, task.recv.part(offset, piece));
        }
        for child in [2 * place + 1, 2 * place + 2].into_iter().filter(|&child| child < world.ranks && offset > 0) {
            endpoint.send(rank_at(child), call, source.part(offset - piece, piece));
        }
        endpoint.step().await?;
    }
    endpoint.memory.copy(task.recv, source)
}

/// Runs the sends and receives among `tasks` together. Those with one peer keep their order.
pub async fn point_to_point(endpoint: &mut Endpoint, tasks: &[Task<'_>]) -> Result<()> {
    let rank = endpoint.world.rank;
    for (from, to) in operation::sends_to_self(tasks)? {
        endpoint.memory.stream = tasks[to].stream;
        endpoint.memory.copy_across(tasks[to].recv, tasks[from].send, tasks[from].stream)?;
    }
    let mut others: Vec<_> = tasks.iter().filter(|task| task.is_point_to_point() && task.root != rank).collect();
    others.sort_by_key(|task| task.root);
    for task in others {
        let (sent, expected) = task.calls(task.root);
        endpoint.memory.stream = task.stream;
        if task.operation == Operation::Recv {
            endpoint.receive(task.root, expected, task.recv);
            continue;
        }
        // A short send would fit in the link's buffer, and be lost without a word.
        if endpoint.control.alarms() != 0 {
            endpoint.control.news().departure(task.root).map_or(Ok(()), Err)?;
        }
        endpoint.send(task.root, sent, task.send);
    }
    endpoint.step().await
}
