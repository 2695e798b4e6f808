//! The operations that need device scratch: an all-to-all in place, and a reduction by the caller's kernel. They run a
//! chunk at a time, so that the scratch stays bounded.
#![allow(unsafe_code)]

use crate::cuda::{self, Capture, Context, DeviceMemory, Event};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{Blocks, Operation, Pattern, Reduction, Task};
use crate::reduce::Pairing;
use crate::{Error, Result};

const SCRATCH_BYTES: usize = 8 << 20;
/// What CUDA aligns allocations to, and so what a kernel may expect of its operands.
const ALIGNMENT: usize = 256;

/// Runs one exchange, in which this rank sends and receives the blocks listed for each rank, itself included.
pub(super) type ExchangeFn<'a> = &'a dyn Fn(Vec<Blocks>) -> Result<()>;

/// A communicator's device scratch, which is allocated at first use.
#[derive(Default)]
pub(super) struct DeviceScratch {
    allocated: Option<AllocatedScratch>,
}

struct AllocatedScratch {
    memory: DeviceMemory,
    last_use: Event,
}

impl Drop for AllocatedScratch {
    fn drop(&mut self) {
        // The stream may be destroyed with its work still to run. After an error the context runs nothing more.
        let _ = self.last_use.wait(&|_| Ok(()));
    }
}

impl DeviceScratch {
    /// Has `work` use the scratch on `stream`, after all earlier work that used it on any stream.
    pub fn use_on(
        &mut self,
        context: &Context,
        stream: Stream,
        work: impl FnOnce(SpanMut) -> Result<()>,
    ) -> Result<()> {
        let _ignoring = cuda::ignore_captures();
        let AllocatedScratch { memory, last_use } = match &mut self.allocated {
            Some(allocated) => allocated,
            absent => {
                let memory = DeviceMemory::new(context, SCRATCH_BYTES)?;
                absent.insert(AllocatedScratch { memory, last_use: Event::new(context)? })
            }
        };
        // SAFETY: the event keeps other streams off the memory, and it is freed only after that event.
        let memory = unsafe { memory.span() };
        let is_captured = Capture::of(stream)?.is_some();
        if is_captured {
            last_use.hold_back_at_launch(stream)?;
        } else {
            last_use.hold_back(stream)?;
        }
        let outcome = work(memory);
        // Even after an error a part of the work may be on the stream.
        let recorded = if is_captured { last_use.record_at_launch(stream) } else { last_use.record(stream) };
        outcome?;
        recorded
    }
}

impl Drop for DeviceScratch {
    fn drop(&mut self) {
        if let Some(allocated) = self.allocated.take() {
            cuda::release(allocated);
        }
    }
}

/// Whether `task` is an all-to-all in place, which NCCL lacks.
pub(super) fn is_swap(task: &Task<'_>) -> bool {
    task.operation == Operation::AllToAll && task.send == *task.recv
}

/// How many bytes of the scratch there are for each rank's data.
pub(super) fn stride(task: &Task<'_>) -> usize {
    SCRATCH_BYTES / task.world.ranks / ALIGNMENT * ALIGNMENT
}

/// The first `len` bytes of the part of `scratch` that is for the data of `rank`.
pub(super) fn scratch_for<'a>(task: &Task<'_>, scratch: SpanMut<'a>, rank: usize, len: usize) -> SpanMut<'a> {
    debug_assert!(rank < task.world.ranks && len <= stride(task));
    scratch.part(rank * stride(task), len)
}

/// Refuses a reduction by the caller's kernel that cannot run through the scratch.
pub(super) fn admit_kernel(task: &Task<'_>) -> Result<()> {
    let size = task.call.unit().size;
    let limit = stride(task);
    if !task.is_wholly_on_device() {
        return Err(Error::argument("a kernel can reduce only device buffers"));
    }
    if size > limit {
        return Err(Error::argument(format_args!("an element of {size} bytes is over this world's limit of {limit}")));
    }
    Ok(())
}

/// Runs `task`, which is a reduction by the caller's kernel, or else a [swap](is_swap).
pub(super) fn run(task: &Task<'_>, scratch: SpanMut, exchange: ExchangeFn<'_>) -> Result<()> {
    match task.reduction {
        Reduction::Kernel(kernel) => reduce(task, kernel, scratch, exchange),
        _ => swap(task, scratch, exchange),
    }
}

/// Copies a chunk of each block to the scratch, and sends it from there while the peer's chunk takes its place.
fn swap(task: &Task<'_>, scratch: SpanMut<'_>, exchange: ExchangeFn<'_>) -> Result<()> {
    debug_assert!(is_swap(task));
    let world = task.world;
    let chunk_len = stride(task);
    let block_len = task.send.len() / world.ranks;
    for offset in (0..block_len).step_by(chunk_len) {
        let mut blocks = vec![Blocks::EMPTY; world.ranks];
        for peer in world.peers() {
            let recv = task.blocks(peer).recv.part(offset, chunk_len);
            let saved = scratch_for(task, scratch, peer, recv.len());
            blocks[peer] = Blocks { send: *saved, recv };
            cuda::copy(saved, *recv, task.stream)?;
        }
        exchange(blocks)?;
    }
    Ok(())
}

/// How a reduction is divided among the ranks, each of which folds one share, a chunk at a time.
pub(super) struct ReductionShares<'a> {
    task: &'a Task<'a>,
    share_len: usize,
    chunk_len: usize,
}

impl<'a> ReductionShares<'a> {
    /// `share_len` is not used in a reduce-scatter, whose shares are its blocks.
    pub fn new(task: &'a Task<'a>, share_len: usize, chunk_len: usize) -> Self {
        debug_assert!(chunk_len <= stride(task));
        Self { task, share_len, chunk_len }
    }

    /// Where each chunk starts in a share. Every rank has as many chunks, though some may be empty.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        let longest = (0..self.task.world.ranks).map(|rank| self.whole_input(rank).len()).max().unwrap_or(0);
        (0..longest).step_by(self.chunk_len)
    }

    fn whole_input(&self, rank: usize) -> Span<'a> {
        match self.task.operation.describe().pattern {
            Pattern::ScatteredReduction => self.task.blocks(rank).send,
            _ => self.task.send.part(rank * self.share_len, self.share_len),
        }
    }

    /// This rank's operand for the chunk at `offset` of the share of `rank`.
    pub fn input(&self, rank: usize, offset: usize) -> Span<'a> {
        self.whole_input(rank).part(offset, self.chunk_len)
    }

    /// Where this rank puts the result for the chunk at `offset` of the share of `rank`.
    pub fn output(&self, rank: usize, offset: usize) -> SpanMut<'a> {
        self.task.recv.part(rank * self.share_len, self.share_len).part(offset, self.chunk_len)
    }

    /// Brings each rank's operand for this rank's chunk at `offset` into `scratch`, and returns the chunk's length.
    pub fn collect(&self, offset: usize, scratch: SpanMut<'_>, exchange: ExchangeFn<'_>) -> Result<usize> {
        let world = self.task.world;
        let len = self.input(world.rank, offset).len();
        let blocks = (0..world.ranks)
            .map(|rank| Blocks { send: self.input(rank, offset), recv: scratch_for(self.task, scratch, rank, len) });
        exchange(blocks.collect())?;
        Ok(len)
    }
}

/// Each rank collects every rank's operand for its own share, folds them in the fixed order, and hands out the result.
fn reduce(
    task: &Task<'_>,
    kernel: &dyn Fn(SpanMut, Span, usize, Stream) -> Result<()>,
    scratch: SpanMut<'_>,
    exchange: ExchangeFn<'_>,
) -> Result<()> {
    let ranks = task.world.ranks;
    let description = task.operation.describe();
    // Chunks and shares are whole elements.
    let size = task.call.unit().size;
    let chunk_len = stride(task) / size * size;
    let share_len = (task.send.len() / size).div_ceil(ranks) * size;
    let shares = ReductionShares::new(task, share_len, chunk_len);
    for offset in shares.offsets() {
        let len = shares.collect(offset, scratch, exchange)?;
        if len > 0 {
            for (left, right) in Pairing::new(ranks).levels().flatten() {
                let accumulator = scratch_for(task, scratch, left, len);
                let operand = scratch_for(task, scratch, right, len);
                kernel(accumulator, *operand, len / size, task.stream)?;
            }
        }
        // The last combination leaves the result in place of rank 0's operand.
        let result = *scratch_for(task, scratch, 0, len);
        if description.pattern == Pattern::ScatteredReduction {
            cuda::copy(task.recv.part(offset, len), result, task.stream)?;
            continue;
        }
        let blocks = (0..ranks).map(|rank| {
            let gets_result = !description.has_root() || rank == task.root;
            Blocks { send: if gets_result { result } else { result.part(0, 0) }, recv: shares.output(rank, offset) }
        });
        exchange(blocks.collect())?;
    }
    Ok(())
}
