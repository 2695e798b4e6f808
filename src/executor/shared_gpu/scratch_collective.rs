//! Takes one collective through the [scratch](SharedScratch) of processes that share a GPU, a chunk at a time.
//!
//! For each chunk, the stream fills this rank's segment, the host passes a barrier with the peers, and the stream reads
//! all the segments into this rank's output. So a kernel never waits, and no rank ever writes another's memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::scratch::SharedScratch;
use crate::Result;
use crate::cuda::{self, Context, KernelJob, SideUse};
use crate::engine::{Caller, Engine};
use crate::executor::chunks;
use crate::executor::stream_wait::{await_host_copy, await_stream};
use crate::memory::{Span, SpanMut, Stream, WaitCheck};
use crate::operation::{Blocks, Pattern, Task};

/// What CUDA aligns allocations to.
const DEVICE_ALIGNMENT: usize = 256;

pub(in crate::executor) struct ScratchCollective<'a> {
    task: Task<'a>,
    scratch: Arc<SharedScratch>,
    /// How much of each block a chunk holds.
    chunk_len: usize,
    /// Whether the kernel can reach the task's buffers. If not, they are copied to and from this rank's segment.
    is_in_scratch_context: bool,
}

impl<'a> ScratchCollective<'a> {
    /// `context` is the one that holds all the task's buffers, if one does.
    pub fn new(task: Task<'a>, scratch: Arc<SharedScratch>, context: Option<&Context>) -> Self {
        // A side holds a chunk of each of the input's blocks, one after another.
        let blocks = if task.operation.describe().send.is_per_rank() { task.world.ranks } else { 1 };
        let chunk_len = SharedScratch::SIDE_BYTES / blocks / DEVICE_ALIGNMENT * DEVICE_ALIGNMENT;
        debug_assert!(chunk_len > 0);
        Self { is_in_scratch_context: context == Some(scratch.context()), task, scratch, chunk_len }
    }

    pub fn chunk_count(&self) -> usize {
        chunks::longest_block(&self.task).div_ceil(self.chunk_len)
    }

    /// Whether any rank's buffers are on the GPU, and so all take this way. Every rank asks, before the first chunk.
    pub async fn is_any_rank_on_gpu(&self, engine: &Engine, caller: Caller<'_>) -> Result<bool> {
        let own = [u8::from(self.is_in_scratch_context)];
        let mut all = vec![0_u8; self.task.world.ranks];
        let blocks = all.chunks_mut(1).map(|theirs| Blocks { send: Span::of(&own), recv: SpanMut::of(theirs) });
        chunks::step(engine, &Task::listed(self.task.world, self.task.call, blocks.collect()), caller).await?;
        Ok(all.contains(&1))
    }

    /// Puts the copy of the chunk of the input with this `number` to this rank's segment on `stream`.
    pub fn fill(&self, number: usize, stream: Stream) -> Result<()> {
        let Self { task, scratch, .. } = self;
        // For a later chunk, `read` has just fetched the side.
        if number == 0 {
            scratch.fetch_side(stream)?;
        }
        let inputs = if task.operation.describe().send.is_per_rank() {
            (0..task.world.ranks).map(|rank| task.blocks(rank).send).collect()
        } else {
            vec![task.send]
        };
        for (block, input) in inputs.into_iter().enumerate() {
            let input = input.part(number * self.chunk_len, self.chunk_len);
            let offset = block * self.chunk_len;
            debug_assert!(offset + input.len() <= SharedScratch::SIDE_BYTES);
            if self.is_in_scratch_context {
                let destination = scratch.own_side(0).part(offset, input.len());
                scratch.launch(KernelJob::copy(input, &[destination]), SideUse::Fills, stream)?;
            } else {
                let destination = scratch.own_side(scratch.side()).part(offset, input.len());
                // SAFETY: only `run` comes here, and it waits for the stream.
                unsafe { cuda::copy_with_host(destination, input, stream) }?;
            }
        }
        Ok(())
    }

    /// Returns when every rank has filled its segment, as this one has. It never calls the driver.
    pub async fn barrier(&self, engine: &Engine, caller: Caller<'_>) -> Result<()> {
        self.scratch.pass_barrier(chunks::step(engine, &Task::barrier(self.task.world, self.task.call), caller)).await
    }

    /// Puts on `stream` the kernels that make the chunk of the output with this `number` from the ranks' segments.
    pub fn read(&self, number: usize, stream: Stream) -> Result<()> {
        let task = &self.task;
        let offset = number * self.chunk_len;
        self.scratch.fetch_side(stream)?;
        let Some((data_type, op)) = task.arithmetic() else {
            for rank in task.sources() {
                let output = task.blocks(rank).recv.part(offset, self.chunk_len);
                self.write_output(output, stream, |output| {
                    KernelJob::copy(self.operand(rank, output.len()), &[output])
                })?;
            }
            return Ok(());
        };
        self.write_output(task.recv.part(offset, self.chunk_len), stream, |output| {
            let operands = Vec::from_iter((0..task.world.ranks).map(|rank| self.operand(rank, output.len())));
            match task.operation.describe().pattern {
                Pattern::Prefix => KernelJob::prefix(data_type, op, &operands[..task.prefix_len()], output),
                _ => KernelJob::reduce(data_type, op, &operands, &[output]),
            }
        })
    }

    /// The `len` bytes that `rank` has put in its segment for this rank.
    fn operand(&self, rank: usize, len: usize) -> Span<'_> {
        debug_assert!(len <= self.chunk_len);
        let block = if self.task.operation.describe().send.is_per_rank() { self.task.world.rank } else { 0 };
        self.scratch.first_side_of(rank).part(block * self.chunk_len, len)
    }

    /// Launches the job that `job` makes for a destination, so that its result ends up in `output`.
    fn write_output(&self, output: SpanMut<'_>, stream: Stream, job: impl Fn(SpanMut<'_>) -> KernelJob) -> Result<()> {
        let scratch = &self.scratch;
        if self.is_in_scratch_context {
            return scratch.launch(job(output), SideUse::ReadsOther, stream);
        }
        // No peer reads the side that is filled next.
        let spare = scratch.own_side(scratch.side()).part(0, output.len());
        scratch.launch(job(spare), SideUse::ReadsOther, stream)?;
        // SAFETY: only `run` comes here, and it waits for the stream.
        unsafe { cuda::copy_with_host(output, *spare, stream) }
    }

    pub fn scratch(&self) -> &SharedScratch {
        &self.scratch
    }

    /// Runs all the chunks with no gate. The communicator's earlier calls have been served.
    pub async fn run(&self, engine: &Engine, caller: Caller<'_>) -> Result<()> {
        let Self { task, scratch, .. } = self;
        if !self.is_in_scratch_context && task.on_device() {
            cuda::finish(task.stream, task.device_buffer(), &|waited| await_stream(engine, waited))?;
        }
        let _turn = engine.await_turn(scratch.turn())?;
        let stream = if self.is_in_scratch_context { task.stream } else { Stream::PER_THREAD };
        // The last kernels of those calls may still be running, on other streams.
        self.complete(stream, &|waited| await_stream(engine, waited), || scratch.last_use().hold_back(stream))?;
        let check_wait = |waited| {
            if self.is_in_scratch_context { await_stream(engine, waited) } else { await_host_copy(engine, waited) }
        };
        for number in 0..self.chunk_count() {
            self.complete(stream, &check_wait, || self.fill(number, stream))?;
            self.barrier(engine, caller).await?;
            self.complete(stream, &check_wait, || self.read(number, stream))?;
        }
        Ok(())
    }

    /// Waits for the work that `enqueue` puts on `stream`. The context is entered for each such step, since the thread
    /// may drive other ranks in between.
    fn complete(&self, stream: Stream, check_wait: WaitCheck<'_>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let last_use = self.scratch.last_use();
        let _entered = self.scratch.context().enter()?;
        let enqueued = enqueue();
        // Even after an error a part of the work may be on the stream, and the scratch must outlast it.
        let recorded = last_use.record(stream);
        enqueued?;
        recorded?;
        last_use.wait(check_wait)
    }
}
