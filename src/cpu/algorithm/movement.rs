//! The operations that move data without combining it.

use super::agree;
use crate::Result;
use crate::call::Operation;
use crate::cpu::lane::Lane;
use crate::task::{self, Blocks, Task};

/// Sends each block straight to the rank that wants it.
pub async fn direct(lane: &mut Lane, task: &Task<'_>) -> Result<()> {
    let seat = lane.seat;
    // Uneven blocks are checked pair by pair. Otherwise a large world skips its many empty messages.
    let greets_all = lane.plan.is_small() || task.operation == Operation::AllToAllV || task.call.is_on_nccl();
    if !greets_all {
        agree(lane, task.call).await?;
    }
    for peer in seat.peers() {
        let (Blocks { send, recv }, (sent, expected)) = (task.blocks(peer), task.calls(peer));
        if greets_all || !send.is_empty() {
            lane.send(peer, sent, send);
        }
        if greets_all || !recv.is_empty() {
            lane.receive(peer, expected, recv);
        }
    }
    lane.step().await?;
    let Blocks { send, recv } = task.blocks(seat.rank);
    if send.is_empty() { Ok(()) } else { lane.memory.copy(recv, send) }
}

/// Passes pieces down a binary tree, so that no rank sends the data more than twice.
pub async fn broadcast(lane: &mut Lane, task: &Task<'_>) -> Result<()> {
    let (seat, call, piece) = (lane.seat, task.call, lane.plan.piece());
    agree(lane, call).await?;
    let place = (seat.rank + seat.ranks - task.root) % seat.ranks;
    let rank_at = |place: usize| (place + task.root) % seat.ranks;
    let source = if place == 0 { task.send } else { task.recv };
    // Each step receives one piece and passes on the one before.
    for offset in (0..task.recv.len() + piece).step_by(piece) {
        if place > 0 && offset < task.recv.len() {
            lane.receive(rank_at((place - 1) / 2), call, task.recv.part(offset, piece));
        }
        for child in [2 * place + 1, 2 * place + 2].into_iter().filter(|&child| child < seat.ranks && offset > 0) {
            lane.send(rank_at(child), call, source.part(offset - piece, piece));
        }
        lane.step().await?;
    }
    lane.memory.copy(task.recv, source)
}

/// Runs the sends and receives among `tasks` together. Those with one peer keep their order.
pub async fn point_to_point(lane: &mut Lane, tasks: &[Task<'_>]) -> Result<()> {
    let rank = lane.seat.rank;
    for (from, to) in task::sends_to_self(tasks)? {
        lane.memory.stream = tasks[to].stream;
        lane.memory.copy_across(tasks[to].recv, tasks[from].send, tasks[from].stream)?;
    }
    let mut others: Vec<_> = tasks.iter().filter(|task| task.is_point_to_point() && task.root != rank).collect();
    others.sort_by_key(|task| task.root);
    for task in others {
        let (sent, expected) = task.calls(task.root);
        lane.memory.stream = task.stream;
        if task.operation == Operation::Recv {
            lane.receive(task.root, expected, task.recv);
            continue;
        }
        // A short send would fit in the link's buffer, and be lost without a word.
        if lane.control.alarms() != 0 {
            lane.control.news().departure(task.root).map_or(Ok(()), Err)?;
        }
        lane.send(task.root, sent, task.send);
    }
    lane.step().await
}
