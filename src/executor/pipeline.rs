//! Stages one task, [chunk](StagedChunk) by chunk, with no gate: the caller's thread waits for the stream itself.
//! While the engine works on one chunk, the stream loads later ones and stores earlier ones.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use super::chunks::Chunk;
use super::staged_chunk::StagedChunk;
use super::stream_wait::await_stream;
use crate::Result;
use crate::cuda::{self, Context, Event, Pinned};
use crate::engine::Engine;
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::Task;

/// The host memory of a communicator's blocking calls. It is pinned unless it is [oversized](Self::is_oversized).
pub(super) struct StagingBuffer(ManuallyDrop<BufferResources>);

/// The contents of a [`StagingBuffer`], whose release may wait for the device.
struct BufferResources {
    pinned: Pinned,
    /// The ends of the copies that earlier tasks have left on their streams.
    unfinished: RefCell<Vec<Event>>,
}

impl StagingBuffer {
    /// The usual length, which is enough for two chunks to and from every rank.
    pub const BYTES: usize = 8 << 20;

    pub fn new(len: usize) -> Result<Self> {
        Ok(Self(ManuallyDrop::new(BufferResources { pinned: Pinned::new(len)?, unfinished: RefCell::default() })))
    }

    pub fn bytes(&self) -> usize {
        self.pinned().span().len()
    }

    fn is_oversized(&self) -> bool {
        self.bytes() > Self::BYTES
    }

    fn pinned(&self) -> &Pinned {
        &self.0.pinned
    }

    /// Notes that copies to or from the buffer may run until `end` is reached.
    fn note_unfinished(&self, end: Event) {
        self.0.unfinished.borrow_mut().push(end);
    }

    /// Waits for the copies of earlier tasks, which may be on other streams.
    fn await_unfinished(&self, engine: &Engine) -> Result<()> {
        let mut unfinished = self.0.unfinished.borrow_mut();
        for end in unfinished.iter() {
            end.wait(&|waited| await_stream(engine, waited))?;
        }
        unfinished.clear();
        Ok(())
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        cuda::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for BufferResources {
    fn drop(&mut self) {
        for end in self.unfinished.get_mut() {
            // After an error the context runs nothing more.
            let _ = end.wait(&|_| Ok(()));
        }
    }
}

/// A task's chunks, before they have been given a part of the staging buffer.
pub(super) struct StagedTask<'a> {
    chunks: Vec<StagedChunk<'a>>,
    stream: Stream,
    /// `None` if the task has no device span.
    context: Option<Context>,
}

impl<'a> StagedTask<'a> {
    pub fn new(task: &Task<'a>, chunks: Vec<Chunk<'a>>) -> Result<Self> {
        let context =
            if task.on_device() { Some(Context::of_stream(task.stream, task.device_buffer(), None)?) } else { None };
        let chunks = chunks.into_iter().map(|chunk| StagedChunk::of_chunk(chunk, Span::EMPTY)).collect();
        Ok(Self { chunks, stream: task.stream, context })
    }

    /// The least staging memory that the task can run in, which is that of its largest chunk.
    pub fn bytes(&self) -> usize {
        self.chunks.iter().map(StagedChunk::bytes).max().unwrap_or(0)
    }
}

/// A task that is being staged. For each chunk, its user calls [`load`](Self::load), runs the engine, and calls
/// [`store`](Self::store).
pub(super) struct StagingPipeline<'a> {
    task: StagedTask<'a>,
    buffer: &'a StagingBuffer,
    /// The task's part of `buffer`.
    pinned: SpanMut<'a>,
    engine: &'a Engine,
    /// The number of the chunk that is next to be stored.
    current: usize,
    /// The end of the loads of the current chunk, and of each later one whose loads are on the stream.
    loads: VecDeque<Event>,
    /// Whether the stream may have copies that `buffer` has not been told of.
    has_copies_pending: bool,
}

impl<'a> StagingPipeline<'a> {
    /// The task has `len` bytes of `buffer` from `offset` to itself, from its first load until it is done.
    pub fn new(
        mut task: StagedTask<'a>,
        buffer: &'a StagingBuffer,
        offset: usize,
        len: usize,
        engine: &'a Engine,
    ) -> Self {
        debug_assert!(task.bytes() <= len);
        debug_assert!(offset + len <= buffer.bytes());
        StagedChunk::place(&mut task.chunks, len);
        let pinned = buffer.pinned().span().part(offset, len);
        Self { task, buffer, pinned, engine, current: 0, loads: VecDeque::new(), has_copies_pending: false }
    }

    pub fn pinned(&self) -> SpanMut<'a> {
        self.pinned
    }

    /// What the engine is to run for the remaining chunks. None may have a pre-multiplier, which is not loaded yet.
    pub fn host_tasks(&self) -> impl Iterator<Item = Task<'a>> {
        self.remaining().iter().flat_map(|chunk| chunk.tasks_on(self.pinned))
    }

    /// The chunks that are not yet stored.
    pub fn remaining(&self) -> &[StagedChunk<'a>] {
        &self.task.chunks[self.current..]
    }

    /// Waits until the engine may run the current chunk. Later ones are loaded meanwhile.
    pub fn load(&mut self) -> Result<()> {
        let StagedTask { chunks, stream, context: Some(context) } = &self.task else { return Ok(()) };
        let check_wait = |waited| await_stream(self.engine, waited);
        let _entered = context.enter()?;
        if self.buffer.is_oversized() {
            // A copy with memory that is not pinned would wait for the stream with no deadline.
            Event::at_end_of(*stream, context)?.wait(&check_wait)?;
        } else {
            self.buffer.pinned().pin(context)?;
        }
        if !self.has_copies_pending {
            self.has_copies_pending = true;
            self.buffer.await_unfinished(self.engine)?;
        }

        let mut next = self.current + self.loads.len();
        while StagedChunk::may_load(chunks, self.current, next) {
            // SAFETY: the buffer is freed only after the copies, of which `store` or `drop` tells it.
            unsafe { chunks[next].load(self.pinned, *stream) }?;
            self.loads.push_back(Event::at_end_of(*stream, context)?);
            next += 1;
        }
        // Even a chunk with no inputs must wait for earlier stores from its memory, but the first has none before it.
        if self.current == 0 && !chunks[0].has_inputs() {
            return Ok(());
        }
        self.loads[0].wait(&check_wait)
    }

    /// Puts the stores of the current chunk on the stream, and moves on to the next chunk.
    pub fn store(&mut self) -> Result<()> {
        let chunk = &self.task.chunks[self.current];
        self.current += 1;
        let Some(event) = self.loads.pop_front() else { return Ok(()) };
        let Some(context) = &self.task.context else { return Ok(()) };
        let _entered = context.enter()?;
        // SAFETY: the buffer is freed only after the copies, of which this function or `drop` tells it.
        unsafe { chunk.store(self.pinned, self.task.stream) }?;
        if self.remaining().is_empty() {
            // The event of the last load has served its purpose, and now marks the end of the last store.
            event.record(self.task.stream)?;
            self.buffer.note_unfinished(event);
            self.has_copies_pending = false;
        }
        Ok(())
    }
}

impl Drop for StagingPipeline<'_> {
    fn drop(&mut self) {
        if self.has_copies_pending
            && let Some(context) = &self.task.context
            && let Ok(end) = Event::at_end_of(self.task.stream, context)
        {
            self.buffer.note_unfinished(end);
        }
    }
}
