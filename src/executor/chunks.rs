//! Cuts long tasks into chunks, each of which is a task that fits a part of the pinned memory.
//!
//! Ranks may mix host and device buffers in one call, so where any rank has a GPU, all ranks cut alike.

use crate::engine::{Caller, Engine};
use crate::memory::SpanMut;
use crate::operation::{Blocks, Extent, Operation, Pattern, Reduction, Task, Unit};
use crate::{Op, Result};

/// About how much pinned memory a chunk takes.
const CHUNK_BYTES: usize = 1 << 20;
/// Chunks start on whole cache lines, where that is on whole elements.
const CHUNK_ALIGNMENT: usize = 128;

/// A part of a task. It keeps the whole call's fingerprint.
#[derive(Clone)]
pub(super) struct Chunk<'a> {
    pub task: Task<'a>,
    pub next_chunk: NextChunk,
}

/// Whether another chunk of the call follows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NextChunk {
    /// Every rank can tell by itself, from the call.
    KnownToAll,
    /// Another chunk follows on this rank, which the other ranks have to be told.
    Follows,
    /// No chunk follows on this rank, but other ranks may have longer blocks.
    NoneHere,
}

impl<'a> Chunk<'a> {
    pub fn whole(task: &Task<'a>) -> Self {
        Self { task: task.clone(), next_chunk: NextChunk::KnownToAll }
    }

    /// Runs a chunk whose spans are in host memory.
    pub async fn run(&self, engine: &Engine, caller: Caller<'_>) -> Result<()> {
        step(engine, &self.task, caller).await?;
        if self.next_chunk == NextChunk::KnownToAll {
            return Ok(());
        }
        loop {
            let goes_on = self.goes_on_anywhere(engine, caller).await?;
            if !goes_on || self.next_chunk == NextChunk::Follows {
                return Ok(());
            }
            // This rank has no data left, and takes part in the other ranks' chunks with empty blocks.
            step(engine, &part(&self.task, 0, 0), caller).await?;
        }
    }

    /// Asks all the ranks whether any has another chunk.
    async fn goes_on_anywhere(&self, engine: &Engine, caller: Caller<'_>) -> Result<bool> {
        let mut goes_on = [u8::from(self.next_chunk == NextChunk::Follows)];
        let mut vote =
            Task::in_place(Operation::AllReduce, self.task.world, Unit::of::<u8>(), SpanMut::of(&mut goes_on), 0)?;
        vote.reduce_with(Reduction::BuiltIn(Op::Max))?;
        vote.call = vote.call.with_label(self.task.call.label());
        step(engine, &vote, caller).await?;
        drop(vote);
        Ok(goes_on[0] != 0)
    }
}

/// Runs one task on the engine.
pub(super) async fn step(engine: &Engine, task: &Task<'_>, caller: Caller<'_>) -> Result<()> {
    match caller {
        Caller::Alone(_) => engine.run(task),
        Caller::Cooperative => engine.advance(std::slice::from_ref(task), caller, None).await,
    }
}

/// Whether `task` is its own only chunk on every rank.
#[inline]
pub(super) fn is_whole(task: &Task<'_>) -> bool {
    task.call.is_on_nccl() || (!is_uneven(task) && longest_block(task) <= max_chunk_len(task))
}

/// The chunks of `task`, in order.
pub(super) fn cut<'a>(task: &Task<'a>) -> Vec<Chunk<'a>> {
    if is_whole(task) {
        return vec![Chunk::whole(task)];
    }
    let longest = longest_block(task);
    let max_len = max_chunk_len(task);
    if is_uneven(task) {
        // A rank whose blocks are all empty still has one chunk, since its peers may have data for each other.
        let offsets = (0..longest.max(1)).step_by(max_len);
        return offsets
            .map(|offset| {
                let next_chunk = if offset + max_len < longest { NextChunk::Follows } else { NextChunk::NoneHere };
                Chunk { task: part(task, offset, max_len), next_chunk }
            })
            .collect();
    }
    // There are as few chunks as will fit, and they are about equally long.
    let chunk_count = longest.div_ceil(max_len);
    let even_len = longest.div_ceil(chunk_count).next_multiple_of(CHUNK_ALIGNMENT);
    let len = whole_elements(task, even_len);
    let offsets = (0..longest).step_by(len);
    offsets.map(|offset| Chunk { task: part(task, offset, len), next_chunk: NextChunk::KnownToAll }).collect()
}

/// Whether each rank knows only the lengths of its own blocks.
pub(super) fn is_uneven(task: &Task<'_>) -> bool {
    let description = task.operation.describe();
    description.send == Extent::Listed && description.recv == Extent::Listed
}

/// The length of the longest block that this rank sends or receives, or of the buffer if it has no blocks.
pub(super) fn longest_block(task: &Task<'_>) -> usize {
    if !has_blocks(task) {
        return task.bytes();
    }
    let lengths = (0..task.world.ranks).map(|rank| task.blocks(rank)).map(|each| each.send.len().max(each.recv.len()));
    lengths.max().unwrap_or(0)
}

/// Whether a buffer of `task` has a block for each rank.
pub(super) fn has_blocks(task: &Task<'_>) -> bool {
    let description = task.operation.describe();
    description.send.is_per_rank() || description.recv.is_per_rank()
}

/// How many bytes of each block one chunk may hold.
fn max_chunk_len(task: &Task<'_>) -> usize {
    let ranks = task.world.ranks;
    // A chunk from every rank and one to every rank must fit the pinned memory together.
    let limit = match task.operation.describe().pattern {
        Pattern::PointToPoint => 2 * CHUNK_BYTES / ranks,
        _ if has_blocks(task) => CHUNK_BYTES / ranks,
        _ => CHUNK_BYTES,
    };
    whole_elements(task, limit / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT)
}

/// Rounds `len` down to whole elements, but to one at least, if the task runs the caller's closure.
/// That closure takes elements of any size, and never a part of one.
fn whole_elements(task: &Task<'_>, len: usize) -> usize {
    let size = if matches!(task.reduction, Reduction::Closure(_)) { task.call.unit().size.max(1) } else { 1 };
    (len / size).max(1) * size
}

/// The task that works on `len` bytes from `offset` of each of `task`'s blocks.
pub(super) fn part<'a>(task: &Task<'a>, offset: usize, len: usize) -> Task<'a> {
    if !has_blocks(task) || is_uneven(task) {
        return task.relocated(|send| send.part(offset, len), |recv| recv.part(offset, len));
    }
    // The parts of the blocks are not adjacent, so the chunk lists them, and runs as the operation's listed form.
    let blocks = (0..task.world.ranks)
        .map(|rank| {
            let Blocks { send, recv } = task.blocks(rank);
            Blocks { send: send.part(offset, len), recv: recv.part(offset, len) }
        })
        .collect();
    let mut chunk = Task::listed(task.world, task.call, blocks);
    chunk.stream = task.stream;
    chunk.reduction = task.reduction;
    if task.operation.describe().pattern == Pattern::ScatteredReduction {
        chunk.operation = Operation::ReduceListed;
        chunk.recv = task.recv.part(offset, len);
    } else if task.operation == Operation::AllGather {
        chunk.operation = Operation::AllGatherV;
        chunk.send = task.send.part(offset, len);
    }
    chunk
}
