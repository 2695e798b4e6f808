//! Cuts long tasks into chunks, each of which is a task that fits a part of the pinned memory.
//!
//! Ranks may mix host and device buffers in one call, so where any rank may use gates, all ranks cut alike.

use crate::operation::{Blocks, Operation, Pattern, Reduction, Task};

/// About how much pinned memory a chunk takes.
const CHUNK_BYTES: usize = 1 << 20;
/// Chunks start on whole elements and whole cache lines.
const GRAIN: usize = 128;

/// The chunks of `task` in order, if it has several. Each keeps the whole call's fingerprint.
pub(super) fn cut<'a, 't>(task: &'t Task<'a>) -> Option<impl Iterator<Item = Task<'a>> + use<'a, 't>> {
    let (longest, most) = (longest_block(task)?, most_per_block(task));
    let len = (longest > most).then(|| longest.div_ceil(longest.div_ceil(most)).next_multiple_of(GRAIN))?;
    Some((0..longest).step_by(len).map(move |offset| chunk(task, offset, len)))
}

/// `tasks`, with each long one replaced by its chunks.
pub(super) fn cut_all<'a>(tasks: &[Task<'a>]) -> Vec<Task<'a>> {
    let mut chunks = Vec::with_capacity(tasks.len());
    for task in tasks {
        match cut(task) {
            Some(parts) => chunks.extend(parts),
            None => chunks.push(task.clone()),
        }
    }
    chunks
}

/// `None` if `task` is never cut: the ranks do not all know its length, or it runs the caller's code.
fn longest_block(task: &Task<'_>) -> Option<usize> {
    let has_known_length = task.call.count > 0 || task.call.has_hashed_counts();
    let is_whole_call = task.call.is(task.operation) && has_known_length && !task.call.is_on_nccl();
    if !is_whole_call || matches!(task.reduction, Reduction::Closure(_) | Reduction::Kernel(_)) {
        return None;
    }
    if !has_blocks(task) {
        return Some(task.send.len().max(task.recv.len()));
    }
    (0..task.world.ranks).map(|rank| task.blocks(rank)).map(|each| each.send.len().max(each.recv.len())).max()
}

fn has_blocks(task: &Task<'_>) -> bool {
    let description = task.operation.describe();
    description.send.is_per_rank() || description.recv.is_per_rank()
}

fn most_per_block(task: &Task<'_>) -> usize {
    let ranks = task.world.ranks;
    // A chunk from every rank and one to every rank must fit the pinned memory together.
    let most = match task.operation.describe().pattern {
        Pattern::PointToPoint => 2 * CHUNK_BYTES / ranks,
        _ if has_blocks(task) => CHUNK_BYTES / ranks,
        _ => CHUNK_BYTES,
    };
    most / GRAIN * GRAIN
}

fn chunk<'a>(task: &Task<'a>, offset: usize, len: usize) -> Task<'a> {
    let part = |Blocks { send, recv }| Blocks { send: send.part(offset, len), recv: recv.part(offset, len) };
    if !has_blocks(task) {
        let mut chunk = task.clone();
        Blocks { send: chunk.send, recv: chunk.recv } = part(Blocks { send: task.send, recv: task.recv });
        return chunk;
    }
    let blocks = (0..task.world.ranks).map(|rank| part(task.blocks(rank))).collect();
    let mut chunk = Task::listed(task.world, task.call, blocks);
    (chunk.stream, chunk.reduction) = (task.stream, task.reduction);
    if task.operation.describe().pattern == Pattern::ScatteredReduction {
        (chunk.operation, chunk.recv) = (Operation::ReduceListed, task.recv.part(offset, len));
    } else if task.operation == Operation::AllGather {
        (chunk.operation, chunk.send) = (Operation::AllGatherV, task.send.part(offset, len));
    }
    chunk
}
