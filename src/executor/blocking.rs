//! Runs a group on the caller's thread, in a world that has a GPU or on buffers that are on one.

use super::Executor;
use super::chunks::{self, Chunk};
use super::pipeline::{StagedTask, StagingBuffer, StagingPipeline};
use super::shared_gpu::GpuOutcome;
use crate::cuda::{self, Context};
use crate::engine::Caller;
use crate::operation::Task;
use crate::os::Turn;
use crate::{Error, ErrorKind, Result};

impl Executor {
    /// Runs the collectives among `tasks` in order, and then all the sends and receives at once.
    pub(super) async fn advance(&self, tasks: &[Task<'_>], caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if !self.has_gpu() && !tasks.iter().any(Task::on_device) {
            return engine.advance(tasks, caller, None).await;
        }
        engine.admit_group(tasks)?;
        if let Err(error) = engine.check() {
            return Err(match tasks.first() {
                Some(first) => engine.turned_away(error, first),
                None => error,
            });
        }
        engine.refuse_reentry()?;
        let (transfers, collectives): (Vec<_>, Vec<_>) = tasks.iter().partition(|task| task.is_point_to_point());
        for (index, task) in collectives.iter().enumerate() {
            if let Err(error) = self.run_collective(task, caller).await {
                let unfinished = [&collectives[index..], &transfers].concat();
                return Err(self.give_up(error, &unfinished));
            }
        }
        if transfers.is_empty() {
            return Ok(());
        }
        self.run_transfers(&transfers, caller).await.map_err(|error| self.give_up(error, &transfers))
    }

    /// Fails the communicator in the first of the `unfinished` tasks, and spoils their results.
    fn give_up(&self, error: Error, unfinished: &[&Task<'_>]) -> Error {
        // A call that a signal handler makes inside another is refused, and changes nothing.
        if error.kind() == ErrorKind::InvalidArgument && self.engine.check().is_ok() {
            return error;
        }
        for task in unfinished.iter().filter(|task| task.on_device()) {
            // If this fails too, the context runs nothing more, and so nothing reads the results.
            let _ = spoil(task);
        }
        self.engine.fail_in(error, Some(unfinished[0]))
    }

    /// The chunks in which every rank runs `task`.
    pub(super) fn chunks<'a>(&self, task: &Task<'a>) -> Vec<Chunk<'a>> {
        if self.has_gpu() { chunks::cut(task) } else { vec![Chunk::whole(task)] }
    }

    /// Waits for this thread's turn with a staging buffer of at least `len` bytes. The turn never holds `None`.
    pub(super) fn take_staging_buffer(&self, len: usize) -> Result<Turn<'_, Option<StagingBuffer>>> {
        let buffer = if len > StagingBuffer::BYTES { &self.oversized_staging_buffer } else { &self.staging_buffer };
        let mut turn = self.engine.await_turn(buffer)?;
        if turn.as_ref().is_none_or(|buffer| buffer.bytes() < len) {
            let _ignoring = cuda::ignore_captures();
            *turn = Some(StagingBuffer::new(len.max(StagingBuffer::BYTES).next_power_of_two())?);
        }
        Ok(turn)
    }

    async fn run_collective(&self, task: &Task<'_>, caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if self.try_on_shared_gpu(task, caller).await? == GpuOutcome::Enqueued {
            return Ok(());
        }
        let chunks = self.chunks(task);
        if !task.on_device() {
            for chunk in chunks {
                chunk.run(engine, caller).await?;
            }
            return Ok(());
        }
        let staged = StagedTask::new(task, chunks)?;
        let turn = self.take_staging_buffer(staged.bytes())?;
        let Some(buffer) = &*turn else { return Ok(()) };
        let mut pipeline = StagingPipeline::new(staged, buffer, 0, buffer.bytes(), engine);
        while !pipeline.remaining().is_empty() {
            pipeline.load()?;
            pipeline.remaining()[0].run(engine, pipeline.pinned(), caller).await?;
            pipeline.store()?;
        }
        Ok(())
    }

    /// Runs a collective with its data kept on the GPU, if the ranks share one and all find that they can.
    async fn try_on_shared_gpu(&self, task: &Task<'_>, caller: Caller<'_>) -> Result<GpuOutcome> {
        let engine = &*self.engine;
        let Some(shared_gpu) = self.shared_gpu.get().filter(|gpu| gpu.takes(task)) else {
            return Ok(GpuOutcome::MustBeStaged);
        };
        if let Some(threads) = shared_gpu.threads() {
            return threads.run(task, engine, caller).await;
        }
        let context = primary_context_of(task)?;
        let Some(collective) = shared_gpu.scratch_collective(task, context.as_ref(), None) else {
            return Ok(GpuOutcome::MustBeStaged);
        };
        if !collective.is_any_rank_on_gpu(engine, caller).await? {
            return Ok(GpuOutcome::MustBeStaged);
        }
        collective.run(engine, caller).await?;
        Ok(GpuOutcome::Enqueued)
    }
}

/// The primary context that holds all the buffers of `task`, if one does.
fn primary_context_of(task: &Task<'_>) -> Result<Option<Context>> {
    if !task.is_wholly_on_device() {
        return Ok(None);
    }
    let context = Context::of_stream(task.stream, task.device_buffer(), None)?;
    Ok(if context.is_primary() { Some(context) } else { None })
}

/// Has the task's stream fill the results that are on its device with all-ones bytes.
fn spoil(task: &Task<'_>) -> Result<()> {
    let _entered = Context::of_stream(task.stream, task.device_buffer(), None)?.enter()?;
    for result in task.results().filter(|result| result.on_device()) {
        cuda::fill(result, u8::MAX, task.stream)?;
    }
    Ok(())
}
