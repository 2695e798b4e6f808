//! Takes one collective through the [scratch](Scratch) of processes that share a GPU, a piece at a time.
//!
//! For each piece, the stream fills this rank's area, the host meets the peers, and the stream reads all the areas into
//! this rank's output. So a kernel never waits, and no rank ever writes another's memory.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::scratch::Scratch;
use crate::Result;
use crate::cuda::{self, Context, Job, SideUse};
use crate::engine::{Caller, Engine};
use crate::executor::chunks;
use crate::executor::stream_wait::{await_host_copy, await_stream};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{Blocks, Pattern, Task};

/// What CUDA aligns allocations to.
const ALIGNMENT: usize = 256;

pub(in crate::executor) struct Passage<'a> {
    task: Task<'a>,
    scratch: Arc<Scratch>,
    /// How much of each block a piece holds.
    piece: usize,
    /// Whether the kernel can reach the task's buffers. If not, they are copied to and from this rank's area.
    is_native: bool,
}

impl<'a> Passage<'a> {
    /// `context` is the one that holds all the task's buffers, if one does.
    pub fn new(task: Task<'a>, scratch: Arc<Scratch>, context: Option<&Context>) -> Self {
        let slots = if task.operation.describe().send.is_per_rank() { task.world.ranks } else { 1 };
        let piece = Scratch::SIDE_BYTES / slots / ALIGNMENT * ALIGNMENT;
        Self { is_native: context == Some(scratch.context()), task, scratch, piece }
    }

    pub fn pieces(&self) -> usize {
        chunks::longest_block(&self.task).div_ceil(self.piece)
    }

    /// Whether any rank's buffers are on the GPU, and so all take this way. Every rank asks, before the first piece.
    pub async fn is_taken(&self, engine: &Engine, caller: Caller<'_>) -> Result<bool> {
        let own = [u8::from(self.is_native)];
        let mut all = vec![0_u8; self.task.world.ranks];
        let blocks = all.chunks_mut(1).map(|theirs| Blocks { send: Span::of(&own), recv: SpanMut::of(theirs) });
        chunks::step(engine, &Task::listed(self.task.world, self.task.call, blocks.collect()), caller).await?;
        Ok(all.contains(&1))
    }

    /// Puts the copy of a piece of the input to this rank's area on `stream`.
    pub fn fill(&self, number: usize, stream: Stream) -> Result<()> {
        let Self { task, scratch, piece, .. } = self;
        if number == 0 {
            scratch.fetch_side(stream)?;
        }
        let inputs = match task.operation.describe().send.is_per_rank() {
            true => (0..task.world.ranks).map(|rank| task.blocks(rank).send).collect(),
            false => vec![task.send],
        };
        for (slot, input) in inputs.into_iter().enumerate() {
            let input = input.part(number * piece, *piece);
            let place = |side| scratch.own_area(side).part(slot * piece, input.len());
            match self.is_native {
                true => scratch.launch(Job::copy(input, &[place(0)]), SideUse::Fills, stream)?,
                // SAFETY: only `run` comes here, and it waits for the stream.
                false => unsafe { cuda::copy_with_host(place(scratch.side()), input, stream) }?,
            }
        }
        Ok(())
    }

    /// Returns when every rank has filled its area, as this one has. It never calls the driver.
    pub async fn meet(&self, engine: &Engine, caller: Caller<'_>) -> Result<()> {
        self.scratch.meet(chunks::step(engine, &Task::barrier(self.task.world, self.task.call), caller)).await
    }

    /// Puts the making of a piece of the output on `stream`.
    pub fn read(&self, number: usize, stream: Stream) -> Result<()> {
        let Self { task, scratch, piece, .. } = self;
        scratch.fetch_side(stream)?;
        let description = task.operation.describe();
        let slot = if description.send.is_per_rank() { task.world.rank } else { 0 };
        let operand = |rank, len| scratch.area(rank).part(slot * piece, len);
        let Some((data_type, op)) = task.arithmetic() else {
            return task.sources().try_for_each(|rank| {
                let output = task.blocks(rank).recv.part(number * piece, *piece);
                self.make(output, stream, |output| Job::copy(operand(rank, output.len()), &[output]))
            });
        };
        self.make(task.recv.part(number * piece, *piece), stream, |output| {
            let operands = Vec::from_iter((0..task.world.ranks).map(|rank| operand(rank, output.len())));
            match description.pattern {
                Pattern::Prefix => Job::prefix(data_type, op, &operands[..task.prefix_len()], output),
                _ => Job::reduce(data_type, op, &operands, &[output]),
            }
        })
    }

    fn make(&self, output: SpanMut<'_>, stream: Stream, job: impl Fn(SpanMut<'_>) -> Job) -> Result<()> {
        let scratch = &self.scratch;
        if self.is_native {
            return scratch.launch(job(output), SideUse::ReadsOther, stream);
        }
        // No peer reads the side that is filled next.
        let spare = scratch.own_area(scratch.side()).part(0, output.len());
        scratch.launch(job(spare), SideUse::ReadsOther, stream)?;
        // SAFETY: only `run` comes here, and it waits for the stream.
        unsafe { cuda::copy_with_host(output, *spare, stream) }
    }

    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    /// Runs all the pieces with no gate. The communicator's earlier calls have been served.
    pub async fn run(&self, engine: &Engine, caller: Caller<'_>) -> Result<()> {
        let Self { task, scratch, .. } = self;
        if !self.is_native && task.on_device() {
            cuda::finish(task.stream, task.device_buffer(), &|waited| await_stream(engine, waited))?;
        }
        let stream = if self.is_native { task.stream } else { Stream::PER_THREAD };
        // The context is entered for each step, since the thread may drive other ranks in between.
        let complete = |work: &dyn Fn() -> Result<()>, may_wait: fn(&Engine, Duration) -> Result<()>| {
            let _entered = scratch.context().enter()?;
            work().and(scratch.last_use().record(stream))?;
            scratch.last_use().wait(&|waited| may_wait(engine, waited))
        };
        let _turn = engine.await_turn(scratch.turn())?;
        // Those calls' last kernels may still be running, on other streams.
        complete(&|| scratch.last_use().hold_back(stream), await_stream)?;
        let await_piece = if self.is_native { await_stream } else { await_host_copy };
        for number in 0..self.pieces() {
            complete(&|| self.fill(number, stream), await_piece)?;
            self.meet(engine, caller).await?;
            complete(&|| self.read(number, stream), await_piece)?;
        }
        Ok(())
    }
}
