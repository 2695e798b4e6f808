//! One round of staging: a stream loads the inputs into pinned memory, the engine runs on those copies, and the stream
//! stores the results. Spans that are in host memory already are used where they are.
#![allow(unsafe_code)]

use std::ops::Range;

use super::chunks::{Chunk, Sequel};
use crate::Result;
use crate::cuda::{self, Gates};
use crate::engine::{Caller, Engine};
use crate::memory::{ALIGNMENT, Span, SpanMut, Stream};
use crate::operation::{Pattern, Reduction, Task};
use crate::reduce::Scalar;

/// Device addresses, and where their copy starts in a round's room.
struct Region {
    addresses: Range<usize>,
    offset: usize,
}

pub(super) struct Round<'a> {
    /// One collective, or some sends and receives.
    tasks: Vec<Task<'a>>,
    sequel: Sequel,
    /// Where the factor of a pre-multiplied sum lies, if that is on the device.
    factor: Span<'a>,
    inputs: Vec<Region>,
    outputs: Vec<Region>,
    /// The parts of the outputs that the tasks change. Their offsets are not used.
    results: Vec<Region>,
    /// Its part of the pinned memory.
    room: Range<usize>,
}

impl<'a> Round<'a> {
    pub fn of_chunk(chunk: Chunk<'a>, factor: Span<'a>) -> Self {
        Self::new(vec![chunk.task], chunk.sequel, factor)
    }

    /// For a task that is its own only chunk.
    pub fn whole(task: Task<'a>, factor: Span<'a>) -> Self {
        Self::new(vec![task], Sequel::Known, factor)
    }

    pub fn of_transfers(tasks: Vec<Task<'a>>) -> Self {
        Self::new(tasks, Sequel::Known, Span::EMPTY)
    }

    fn new(tasks: Vec<Task<'a>>, sequel: Sequel, factor: Span<'a>) -> Self {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        let mut results = Vec::new();
        Region::add(&mut inputs, factor);
        for task in &tasks {
            for blocks in task.buffers() {
                Region::add(&mut inputs, blocks.send);
                Region::add(&mut outputs, *blocks.recv);
            }
            task.results().for_each(|result| Region::add(&mut results, *result));
        }
        [&mut inputs, &mut outputs, &mut results].into_iter().for_each(Region::join);
        let loaded = Region::lay_out(&mut inputs, 0);
        // These make their result where the copy of the input is, which is already in cache.
        let pattern = tasks[0].operation.describe().pattern;
        let is_in_place = matches!(pattern, Pattern::Reduction | Pattern::Replication) && factor.is_empty();
        let stored = Region::lay_out(&mut outputs, if is_in_place { 0 } else { loaded });
        Self { tasks, sequel, factor, inputs, outputs, results, room: 0..loaded.max(stored) }
    }

    /// How much pinned memory it takes.
    pub fn bytes(&self) -> usize {
        self.room.len()
    }

    pub fn has_inputs(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Gives each of `rounds` its part of `capacity` bytes, which any one of them fits.
    pub fn place(rounds: &mut [Self], capacity: usize) {
        let mut end = 0;
        for (number, round) in rounds.iter_mut().enumerate() {
            // Going back to the start as soon as the gates do keeps the rooms in cache.
            let start = if number % Gates::COUNT == 0 || end + round.bytes() > capacity { 0 } else { end };
            end = start + round.bytes();
            round.room = start..end;
        }
    }

    /// Whether the round numbered `next` may be loaded while those from `current` up to it are not yet stored.
    pub fn may_load(rounds: &[Self], current: usize, next: usize) -> bool {
        next < rounds.len().min(current + Gates::COUNT)
            && !rounds[current..next].iter().any(|earlier| rounds[next].depends_on(earlier))
    }

    fn depends_on(&self, earlier: &Self) -> bool {
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        let is_stored =
            |input: &Region| earlier.results.iter().any(|result| overlap(&input.addresses, &result.addresses));
        overlap(&self.room, &earlier.room) || self.inputs.iter().any(is_stored)
    }

    /// Puts the copies of the inputs on `stream`, whose context is current.
    ///
    /// # Safety
    /// `pinned` stays allocated until the stream has run them.
    pub unsafe fn load(&self, pinned: SpanMut, stream: Stream) -> Result<()> {
        self.inputs.iter().try_for_each(|Region { addresses, .. }| {
            // SAFETY: the addresses are those of the tasks' spans, and the caller vouches for the rest.
            unsafe {
                let input = Span::device(addresses.start as u64, addresses.len());
                cuda::copy_with_host(self.copy_of(&self.inputs, addresses, pinned), input, stream)
            }
        })
    }

    /// Like [`load`](Self::load), for the results.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn store(&self, pinned: SpanMut, stream: Stream) -> Result<()> {
        self.results.iter().try_for_each(|Region { addresses, .. }| {
            // SAFETY: the addresses are those of spans that the tasks write, and the caller vouches for the rest.
            unsafe {
                let result = SpanMut::device(addresses.start as u64, addresses.len());
                cuda::copy_with_host(result, *self.copy_of(&self.outputs, addresses, pinned), stream)
            }
        })
    }

    /// Leaves all-ones bytes to be stored, in place of the results.
    pub fn spoil(&self, pinned: SpanMut) {
        for Region { addresses, .. } in &self.results {
            self.copy_of(&self.outputs, addresses, pinned).write(|bytes| bytes.fill(u8::MAX));
        }
    }

    /// Runs the engine's part, once the inputs are in `pinned`.
    pub async fn run(&self, engine: &Engine, pinned: SpanMut<'_>, caller: Caller<'_>) -> Result<()> {
        let mut tasks = self.tasks_on(pinned);
        if tasks.len() > 1 {
            return engine.advance(&tasks, caller, None).await;
        }
        Chunk { task: tasks.swap_remove(0), sequel: self.sequel }.run(engine, caller).await
    }

    /// The tasks, with their device spans replaced by the copies in `pinned`.
    pub fn tasks_on<'b>(&self, pinned: SpanMut<'b>) -> Vec<Task<'b>>
    where
        'a: 'b,
    {
        let input = |span: Span<'b>| match span.on_device() {
            true => *self.copy_of(&self.inputs, &span.addresses(), pinned),
            false => span,
        };
        let output = |span: SpanMut<'b>| match span.on_device() {
            true => self.copy_of(&self.outputs, &span.addresses(), pinned),
            false => span,
        };
        let on_host = |task: &Task<'b>| {
            let mut task = task.relocated(input, output);
            if !self.factor.is_empty() {
                let mut factor = Scalar::default();
                SpanMut::of(&mut factor).part(0, self.factor.len()).copy_from(input(self.factor));
                task.reduction = Reduction::PreMulSum(factor);
            }
            task
        };
        self.tasks.iter().map(on_host).collect()
    }

    fn copy_of<'b>(&self, regions: &[Region], wanted: &Range<usize>, pinned: SpanMut<'b>) -> SpanMut<'b> {
        let region = regions[..regions.partition_point(|region| region.addresses.start <= wanted.start)].last();
        // The whole buffer around listed blocks may have gaps, and is then of no use to the engine.
        region.filter(|region| wanted.end <= region.addresses.end).map_or(SpanMut::EMPTY, |region| {
            pinned.part(self.room.start + region.offset + wanted.start - region.addresses.start, wanted.len())
        })
    }
}

impl Region {
    /// Adds `span` to `regions`, if it has bytes on the device.
    fn add(regions: &mut Vec<Self>, span: Span<'_>) {
        if span.on_device() && !span.is_empty() {
            regions.push(Self { addresses: span.addresses(), offset: 0 });
        }
    }

    /// Puts `regions` in order, and joins those that touch.
    fn join(regions: &mut Vec<Self>) {
        regions.sort_unstable_by_key(|region| region.addresses.start);
        regions.dedup_by(|Self { addresses: next, .. }, Self { addresses: last, .. }| {
            let touches = next.start <= last.end;
            last.end = if touches { last.end.max(next.end) } else { last.end };
            touches
        });
    }

    /// Lays `regions` out from `start`, and gives where they end.
    fn lay_out(regions: &mut [Self], start: usize) -> usize {
        let mut end = start;
        for region in regions {
            region.offset = end;
            end += region.addresses.len().next_multiple_of(ALIGNMENT);
        }
        end
    }
}
