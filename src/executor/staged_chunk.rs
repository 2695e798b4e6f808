//! The staging of one chunk: a stream loads the inputs into pinned memory, the engine runs on those copies, and the
//! stream stores the results. Spans that are in host memory already are used where they are.
#![allow(unsafe_code)]

use std::ops::Range;

use super::chunks::{Chunk, NextChunk};
use crate::Result;
use crate::cuda::{self, Gates};
use crate::engine::{Caller, Engine};
use crate::memory::{ALIGNMENT, Span, SpanMut, Stream};
use crate::operation::{Pattern, Reduction, Task};
use crate::reduce::Scalar;

/// Work that goes through pinned memory at once, and where each of its device spans has its copy there.
pub(super) struct StagedChunk<'a> {
    /// One collective, or some sends and receives.
    tasks: Vec<Task<'a>>,
    next_chunk: NextChunk,
    /// Where the factor of a pre-multiplied sum lies, if that is on the device. Otherwise it is empty.
    factor: Span<'a>,
    /// What is loaded. This list and the next two are in order of address, and no two ranges of a list touch.
    inputs: Vec<DeviceRange>,
    outputs: Vec<DeviceRange>,
    /// What is stored: the parts of the outputs that the tasks change. Their offsets are not used.
    results: Vec<DeviceRange>,
    /// The chunk's part of the pinned memory.
    pinned_range: Range<usize>,
}

/// Device addresses, and where their copy starts in a chunk's part of the pinned memory.
struct DeviceRange {
    addresses: Range<usize>,
    offset: usize,
}

impl<'a> StagedChunk<'a> {
    pub fn of_chunk(chunk: Chunk<'a>, factor: Span<'a>) -> Self {
        Self::new(vec![chunk.task], chunk.next_chunk, factor)
    }

    /// Stages a task that is its own only chunk.
    pub fn whole(task: Task<'a>, factor: Span<'a>) -> Self {
        Self::new(vec![task], NextChunk::KnownToAll, factor)
    }

    /// Stages sends and receives that run together.
    pub fn of_transfers(tasks: Vec<Task<'a>>) -> Self {
        Self::new(tasks, NextChunk::KnownToAll, Span::EMPTY)
    }

    fn new(tasks: Vec<Task<'a>>, next_chunk: NextChunk, factor: Span<'a>) -> Self {
        debug_assert!(tasks.len() == 1 || tasks.iter().all(Task::is_point_to_point));
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        let mut results = Vec::new();
        DeviceRange::add(&mut inputs, factor);
        for task in &tasks {
            for blocks in task.buffers() {
                DeviceRange::add(&mut inputs, blocks.send);
                DeviceRange::add(&mut outputs, *blocks.recv);
            }
            for result in task.results() {
                DeviceRange::add(&mut results, *result);
            }
        }
        DeviceRange::merge(&mut inputs);
        DeviceRange::merge(&mut outputs);
        DeviceRange::merge(&mut results);

        let inputs_end = DeviceRange::lay_out(&mut inputs, 0);
        // These patterns make their result where the copy of the input is, which is already in cache.
        let pattern = tasks[0].operation.describe().pattern;
        let is_in_place = matches!(pattern, Pattern::Reduction | Pattern::Replication) && factor.is_empty();
        let outputs_start = if is_in_place { 0 } else { inputs_end };
        let outputs_end = DeviceRange::lay_out(&mut outputs, outputs_start);
        Self { tasks, next_chunk, factor, inputs, outputs, results, pinned_range: 0..inputs_end.max(outputs_end) }
    }

    /// How much pinned memory the chunk takes.
    pub fn bytes(&self) -> usize {
        self.pinned_range.len()
    }

    pub fn has_inputs(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Gives each of `chunks` its part of `capacity` bytes, which any one of them fits. The memory is used as a ring.
    pub fn place(chunks: &mut [Self], capacity: usize) {
        let mut end = 0;
        for (number, chunk) in chunks.iter_mut().enumerate() {
            // Going back to the start as soon as the gates do keeps the memory in cache.
            let wraps = number % Gates::COUNT == 0 || end + chunk.bytes() > capacity;
            let start = if wraps { 0 } else { end };
            end = start + chunk.bytes();
            chunk.pinned_range = start..end;
        }
    }

    /// Whether the chunk numbered `next` may be loaded while those from `current` up to it are not yet stored.
    pub fn may_load(chunks: &[Self], current: usize, next: usize) -> bool {
        debug_assert!(current <= next);
        // Each chunk that is under way needs a gate of its own.
        if next >= chunks.len() || next >= current + Gates::COUNT {
            return false;
        }
        !chunks[current..next].iter().any(|earlier| chunks[next].depends_on(earlier))
    }

    /// Whether this chunk reuses the pinned memory of `earlier`, or reads one of its results.
    fn depends_on(&self, earlier: &Self) -> bool {
        overlap(&self.pinned_range, &earlier.pinned_range)
            || self
                .inputs
                .iter()
                .any(|input| earlier.results.iter().any(|result| overlap(&input.addresses, &result.addresses)))
    }

    /// Puts the copies of the inputs to `pinned` on `stream`, whose context is current.
    ///
    /// # Safety
    /// `pinned` stays allocated until the stream has run the copies.
    pub unsafe fn load(&self, pinned: SpanMut, stream: Stream) -> Result<()> {
        for DeviceRange { addresses, .. } in &self.inputs {
            let copy = self.copy_of(&self.inputs, addresses, pinned);
            // SAFETY: the addresses are those of the tasks' spans, and the caller vouches for the rest.
            unsafe {
                let input = Span::device(addresses.start as u64, addresses.len());
                cuda::copy_with_host(copy, input, stream)?;
            }
        }
        Ok(())
    }

    /// Puts the copies of the results from `pinned` on `stream`, whose context is current.
    ///
    /// # Safety
    /// `pinned` stays allocated until the stream has run the copies.
    pub unsafe fn store(&self, pinned: SpanMut, stream: Stream) -> Result<()> {
        for DeviceRange { addresses, .. } in &self.results {
            let copy = self.copy_of(&self.outputs, addresses, pinned);
            // SAFETY: the addresses are those of spans that the tasks write, and the caller vouches for the rest.
            unsafe {
                let result = SpanMut::device(addresses.start as u64, addresses.len());
                cuda::copy_with_host(result, *copy, stream)?;
            }
        }
        Ok(())
    }

    /// Leaves all-ones bytes to be stored, in place of the results.
    pub fn spoil(&self, pinned: SpanMut) {
        for DeviceRange { addresses, .. } in &self.results {
            self.copy_of(&self.outputs, addresses, pinned).write(|bytes| bytes.fill(u8::MAX));
        }
    }

    /// Runs the engine's part, once the inputs are in `pinned`.
    pub async fn run(&self, engine: &Engine, pinned: SpanMut<'_>, caller: Caller<'_>) -> Result<()> {
        let mut tasks = self.tasks_on(pinned);
        if tasks.len() > 1 {
            return engine.advance(&tasks, caller, None).await;
        }
        let chunk = Chunk { task: tasks.swap_remove(0), next_chunk: self.next_chunk };
        chunk.run(engine, caller).await
    }

    /// The tasks, with their device spans replaced by the copies in `pinned`.
    pub fn tasks_on<'b>(&self, pinned: SpanMut<'b>) -> Vec<Task<'b>>
    where
        'a: 'b,
    {
        self.tasks.iter().map(|task| self.task_on_host(task, pinned)).collect()
    }

    fn task_on_host<'b>(&self, task: &Task<'b>, pinned: SpanMut<'b>) -> Task<'b> {
        let mut task =
            task.relocated(|input| self.input_on_host(input, pinned), |output| self.output_on_host(output, pinned));
        if !self.factor.is_empty() {
            let mut factor = Scalar::default();
            SpanMut::of(&mut factor).part(0, self.factor.len()).copy_from(self.input_on_host(self.factor, pinned));
            task.reduction = Reduction::PreMulSum(factor);
        }
        task
    }

    fn input_on_host<'b>(&self, input: Span<'b>, pinned: SpanMut<'b>) -> Span<'b> {
        if input.on_device() { *self.copy_of(&self.inputs, &input.addresses(), pinned) } else { input }
    }

    fn output_on_host<'b>(&self, output: SpanMut<'b>, pinned: SpanMut<'b>) -> SpanMut<'b> {
        if output.on_device() { self.copy_of(&self.outputs, &output.addresses(), pinned) } else { output }
    }

    /// The part of `pinned` that holds the copy of the device addresses `wanted`, which are looked for in `ranges`.
    fn copy_of<'b>(&self, ranges: &[DeviceRange], wanted: &Range<usize>, pinned: SpanMut<'b>) -> SpanMut<'b> {
        let starting_no_later = ranges.partition_point(|range| range.addresses.start <= wanted.start);
        match ranges[..starting_no_later].last() {
            Some(range) if wanted.end <= range.addresses.end => {
                let offset_in_range = wanted.start - range.addresses.start;
                pinned.part(self.pinned_range.start + range.offset + offset_in_range, wanted.len())
            }
            // The whole buffer around listed blocks may have gaps, and is then of no use to the engine.
            _ => SpanMut::EMPTY,
        }
    }
}

impl DeviceRange {
    /// Adds `span` to `ranges`, if it has bytes on the device.
    fn add(ranges: &mut Vec<Self>, span: Span<'_>) {
        if span.on_device() && !span.is_empty() {
            ranges.push(Self { addresses: span.addresses(), offset: 0 });
        }
    }

    /// Puts `ranges` in order, and merges those that touch, so that each takes one copy.
    fn merge(ranges: &mut Vec<Self>) {
        ranges.sort_unstable_by_key(|range| range.addresses.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.addresses.start <= kept.addresses.end;
            if touches {
                kept.addresses.end = kept.addresses.end.max(next.addresses.end);
            }
            touches
        });
        debug_assert!(ranges.is_sorted_by(|left, right| left.addresses.end < right.addresses.start));
    }

    /// Gives `ranges` consecutive aligned offsets from `start`, and returns where they end.
    fn lay_out(ranges: &mut [Self], start: usize) -> usize {
        debug_assert!(start.is_multiple_of(ALIGNMENT));
        let mut end = start;
        for range in ranges {
            range.offset = end;
            end += range.addresses.len().next_multiple_of(ALIGNMENT);
        }
        end
    }
}

/// Whether two ranges have a number in common.
pub(super) fn overlap(left: &Range<usize>, right: &Range<usize>) -> bool {
    left.start.max(right.start) < left.end.min(right.end)
}
