//! Cuts a task's buffers into stripes, and finds the bytes that a [schedule](Schedule)'s intervals stand for.
//!
//! Without blocks, a stripe is simply the next run of the buffer. With blocks, it has the next run of *every* rank's
//! block, so that all ranks have work in every stripe:
//!
//! ```text
//! without blocks   | 0 0 0 0 1 1 1 1 2 2 2 2 |      each digit is the number of a stripe
//! with blocks      | 0 0 1 1 2 2 | 0 0 1 1 2 2 |
//! ```

use super::fold::Fold;
use crate::engine::endpoint::Exchange;
use crate::engine::plan::{FOLD_TILE, PIPELINE_BYTES};
use crate::engine::schedule::{Holders, Route, Schedule};
use crate::engine::tree::Interval;
use crate::memory::{ALIGNMENT, Span, SpanMut};
use crate::operation::Task;

/// One task's stripes, and the memory that they pass through.
pub struct Stripes<'a, 't> {
    task: &'t Task<'a>,
    route: Route,
    schedule: &'t Schedule,
    cut: StripeCut,
    /// Every boundary within a stripe falls on a multiple of this many bytes.
    grain: usize,
    /// A row for each stripe in the pipeline: the offset in the stripe at which each block's bytes start, and then the
    /// offset at which the last block's end. Empty if there are no blocks.
    block_starts: Vec<usize>,
    /// The memory for the schedule's areas.
    scratch: SpanMut<'a>,
    /// Whether the caller's input serves as the input's area, with no copy.
    reads_input_in_place: bool,
}

/// How many stripes there are, and how long.
struct StripeCut {
    count: usize,
    /// The bytes that [`Interval::WHOLE`] stands for when areas are laid out. A stripe may hold fewer.
    len: usize,
    /// For each of the schedule's blocks, how many of its bytes each stripe takes. Empty if there are no blocks.
    strides: Vec<usize>,
}

/// A run of bytes in the caller's buffer that belongs to one stripe, and to one block if there are any.
pub struct BufferRun {
    /// Where the run lies in its stripe.
    pub interval: Interval,
    /// The rank whose block the run is in.
    block: Option<usize>,
    /// Where the run starts in that block, or else in the whole buffer.
    offset: usize,
    len: usize,
}

/// The bytes that an interval stands for in one stripe, counted from the stripe's start.
struct StripeBytes {
    start: usize,
    len: usize,
}

/// The length of the buffer that all ranks' data makes up.
pub fn total_len(task: &Task<'_>, route: Route) -> usize {
    if route.has_blocks() { (0..task.world.ranks).map(|rank| block_len(task, route, rank)).sum() } else { task.bytes() }
}

/// The length of the block of `rank`. Every rank can tell, whichever of its own buffers the call uses.
fn block_len(task: &Task<'_>, route: Route, rank: usize) -> usize {
    debug_assert!(route.has_blocks());
    match route.input {
        // The blocks of a gather or a scatter are equal, so this rank's own gives the length.
        Holders::Blocks if matches!(route.output, Holders::Root(_)) => task.send.len(),
        Holders::Root(_) => task.recv.len(),
        Holders::Blocks => task.blocks(rank).recv.len(),
        Holders::All => task.blocks(rank).send.len(),
    }
}

/// The bytes that `width` stands for in a stripe of `len` bytes, rounded down.
fn scaled(len: usize, width: usize) -> usize {
    (len as u64 * width as u64 / Interval::WHOLE.end as u64) as usize
}

/// The bytes that each entry of an area has beyond its width. They allow for rounding the entry's ends to the grain,
/// and for aligning its start.
fn padding(grain: usize) -> usize {
    (3 * grain).next_multiple_of(ALIGNMENT) + ALIGNMENT
}

/// The longest stripe for which any rank's areas fit the scratch memory, or `None` if not even one grain does.
///
/// For stripes of `len` bytes, the areas take `len * capacity.width / WHOLE` bytes, and padding for each entry.
fn longest_stripe(schedule: &Schedule, grain: usize) -> Option<usize> {
    let capacity = schedule.capacity;
    let bytes_for_data = PIPELINE_BYTES.checked_sub(capacity.entries * padding(grain))?;
    let len = (bytes_for_data as u64 * Interval::WHOLE.end as u64 / capacity.width as u64) as usize;
    if len < grain { None } else { Some(len / grain * grain) }
}

impl StripeCut {
    /// Cuts a buffer of `total` bytes into the fewest, most even stripes of up to `longest` bytes.
    fn of_buffer(total: usize, longest: usize, grain: usize) -> Self {
        // A call with no data still has one stripe, which carries its messages.
        let count = total.div_ceil(longest.max(1)).max(1);
        Self { count, len: total.div_ceil(count).next_multiple_of(grain), strides: Vec::new() }
    }

    /// Cuts every block into the same number of runs, so that each run fits its block's interval in a stripe of `len`
    /// bytes. Returns `None` if some interval is too narrow for one grain.
    fn of_blocks(task: &Task<'_>, route: Route, schedule: &Schedule, len: usize, grain: usize) -> Option<Self> {
        let mut count = 1;
        if route.is_divided {
            for block in &schedule.blocks {
                let longest_run = scaled(len, block.interval.width()) / grain * grain;
                if longest_run == 0 {
                    return None;
                }
                count = count.max(block_len(task, route, block.rank).div_ceil(longest_run));
            }
        }
        let block_lens = schedule.blocks.iter().map(|block| block_len(task, route, block.rank));
        let strides = block_lens.map(|len| len.div_ceil(count).next_multiple_of(grain)).collect();
        Some(Self { count, len, strides })
    }
}

impl<'a, 't> Stripes<'a, 't> {
    /// Returns `None`, on every rank, if the task's elements are too long for the scratch memory.
    pub fn new(
        exchange: &Exchange<'a>,
        task: &'t Task<'a>,
        fold: &Fold<'_>,
        route: Route,
        schedule: &'t Schedule,
    ) -> Option<Self> {
        let has_blocks = !schedule.blocks.is_empty();
        let element_size = fold.element_size();
        // Without blocks the ranks' shares can start anywhere, so they are made at least a cache line long.
        let grain = if has_blocks { element_size } else { 64usize.next_multiple_of(element_size) };
        let longest = longest_stripe(schedule, grain)?;
        let total = total_len(task, route);
        // Data that stays whole goes in one stripe.
        let len =
            if route.is_divided { exchange.plan.stripe_len(total).next_multiple_of(grain).min(longest) } else { total };
        if len > longest || element_size > FOLD_TILE {
            return None;
        }

        let cut = if has_blocks {
            StripeCut::of_blocks(task, route, schedule, len, grain)?
        } else {
            StripeCut::of_buffer(total, len, grain)
        };
        let rows = if has_blocks { cut.count.min(schedule.ticks) } else { 0 };
        Some(Self {
            block_starts: vec![0; rows * (cut.strides.len() + 1)],
            scratch: if total == 0 { SpanMut::EMPTY } else { exchange.scratch.work.span() },
            reads_input_in_place: !has_blocks && !fold.scales(),
            task,
            route,
            schedule,
            cut,
            grain,
        })
    }

    /// The number of stripes, which is at least one.
    pub fn count(&self) -> usize {
        self.cut.count
    }

    pub fn has_blocks(&self) -> bool {
        !self.cut.strides.is_empty()
    }

    /// Works out where the blocks lie in a stripe. This must come before any other use of the stripe.
    pub fn open(&mut self, stripe: usize) {
        debug_assert!(stripe < self.cut.count);
        let row = self.row_start(stripe);
        for (index, (block, &stride)) in self.schedule.blocks.iter().zip(&self.cut.strides).enumerate() {
            let remaining = block_len(self.task, self.route, block.rank).saturating_sub(stripe * stride);
            self.block_starts[row + index + 1] = self.block_starts[row + index] + remaining.min(stride);
        }
    }

    /// Copies a stripe of the input to its area, unless the input is read in place.
    pub fn load(&self, fold: &Fold<'_>, stripe: usize) {
        if self.reads_input_in_place {
            return;
        }
        for run in self.runs(stripe, self.schedule.areas[Schedule::INPUT_AREA].interval) {
            fold.prepare(self.destination(Schedule::INPUT_AREA, stripe, run.interval), self.input(&run));
        }
    }

    /// Copies a stripe of the result to the output. That costs nothing if the result was made there.
    pub fn store(&self, stripe: usize) {
        for run in self.runs(stripe, self.schedule.output_interval) {
            self.output(&run).copy_from(self.data(self.schedule.output_area, stripe, run.interval));
        }
    }

    /// The runs of the caller's buffer that `interval` of a stripe stands for. Empty runs are left out.
    pub fn runs(&self, stripe: usize, interval: Interval) -> impl Iterator<Item = BufferRun> {
        // A buffer without blocks counts as one block that fills the stripe.
        let blocks = self.schedule.blocks.len().max(1);
        (0..blocks).filter_map(move |index| self.run_in_block(stripe, interval, index))
    }

    /// The part of `interval` that lies in the schedule's block number `index`, if it has any bytes.
    fn run_in_block(&self, stripe: usize, interval: Interval, index: usize) -> Option<BufferRun> {
        let block = self.schedule.blocks.get(index);
        let block_interval = block.map_or(Interval::WHOLE, |block| block.interval);
        let interval = block_interval.intersection(interval);
        if interval.is_empty() {
            return None;
        }
        let StripeBytes { start, len } = self.bytes(stripe, interval);
        if len == 0 {
            return None;
        }
        let stride = if self.has_blocks() { self.cut.strides[index] } else { self.cut.len };
        let offset = stripe * stride + start - self.offset(stripe, block_interval.start);
        Some(BufferRun { interval, block: block.map(|block| block.rank), offset, len })
    }

    /// The bytes of `run` in this rank's input.
    pub fn input(&self, run: &BufferRun) -> Span<'a> {
        let buffer = match (run.block, self.route) {
            (None, _) => self.task.send,
            // In a gather, a rank's one block is what it would send to the root.
            (Some(_), Route { input: Holders::Blocks, output: Holders::Root(root), .. }) => self.task.blocks(root).send,
            (Some(rank), _) => self.task.blocks(rank).send,
        };
        buffer.part(run.offset, run.len)
    }

    /// The bytes of `run` in this rank's output.
    pub fn output(&self, run: &BufferRun) -> SpanMut<'a> {
        let buffer = match run.block {
            Some(rank) if self.route.output != Holders::Blocks => self.task.blocks(rank).recv,
            // The output has no blocks, or is this rank's block alone.
            _ => self.task.recv,
        };
        buffer.part(run.offset, run.len)
    }

    /// What the area with the index `area` holds of `interval` of a stripe.
    pub fn data(&self, area: usize, stripe: usize, interval: Interval) -> Span<'a> {
        if area == Schedule::INPUT_AREA && self.reads_input_in_place {
            let StripeBytes { start, len } = self.bytes(stripe, interval);
            return self.task.send.part(stripe * self.cut.len + start, len);
        }
        *self.destination(area, stripe, interval)
    }

    /// Where `interval` of a stripe is written in the area with the index `area`.
    pub fn destination(&self, area: usize, stripe: usize, interval: Interval) -> SpanMut<'a> {
        let area = &self.schedule.areas[area];
        let StripeBytes { start, len } = self.bytes(stripe, interval);
        if len == 0 {
            return SpanMut::EMPTY;
        }
        debug_assert_eq!(area.interval.intersection(interval), interval);
        // Without blocks a stripe is laid out as the output is, so a result can be made in its final place.
        if area.is_result && !self.has_blocks() && !self.task.recv.is_empty() {
            return self.task.recv.part(stripe * self.cut.len + start, len);
        }

        let entry = stripe % area.entries();
        let width_before = if self.route.is_divided {
            area.preceding.width + entry * area.interval.width()
        } else {
            // Uneven blocks get equal intervals when the data stays whole, so a narrow interval may hold most of the
            // bytes. Each entry is therefore as long as the one stripe.
            area.preceding.entries * Interval::WHOLE.width()
        };
        let padding_before = (area.preceding.entries + entry) * padding(self.grain);
        let entry_start = scaled(self.cut.len, width_before).next_multiple_of(ALIGNMENT) + padding_before;
        let offset = entry_start + start - self.offset(stripe, area.interval.start);
        debug_assert!(offset + len <= self.scratch.len());
        self.scratch.part(offset, len)
    }

    fn bytes(&self, stripe: usize, interval: Interval) -> StripeBytes {
        let start = self.offset(stripe, interval.start);
        let end = self.offset(stripe, interval.end);
        StripeBytes { start, len: end - start }
    }

    /// The offset in a stripe that `position`, an end of an interval, stands for.
    fn offset(&self, stripe: usize, position: usize) -> usize {
        if !self.has_blocks() {
            let remaining = self.task.bytes().saturating_sub(stripe * self.cut.len);
            return self.interpolate(position, Interval::WHOLE, remaining.min(self.cut.len));
        }
        let blocks = &self.schedule.blocks;
        let index = blocks.partition_point(|block| block.interval.end < position);
        let starts = &self.block_starts[self.row_start(stripe) + index..];
        starts[0] + self.interpolate(position, blocks[index].interval, starts[1] - starts[0])
    }

    /// The offset of `position` among the `len` bytes that `interval` stands for. It is rounded down to the grain,
    /// except at the interval's end, so that no byte is left out.
    fn interpolate(&self, position: usize, interval: Interval, len: usize) -> usize {
        debug_assert!((interval.start..=interval.end).contains(&position));
        let offset = (len as u64 * (position - interval.start) as u64 / interval.width() as u64) as usize;
        if offset == len { len } else { offset - offset % self.grain }
    }

    /// Where a stripe's row begins in `block_starts`. A stripe has left the pipeline before its row is used again.
    fn row_start(&self, stripe: usize) -> usize {
        let row = stripe % self.schedule.ticks;
        row * (self.cut.strides.len() + 1)
    }
}
