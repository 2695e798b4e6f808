//! Cuts a task's buffers into windows, and finds the bytes of a [schedule](Schedule)'s intervals.

use super::fold::Fold;
use crate::engine::endpoint::Exchange;
use crate::engine::plan::{FOLD_BLOCK, PIPELINE_BYTES};
use crate::engine::schedule::{Area, Holders, Route, Schedule};
use crate::engine::tree::{Interval, Share};
use crate::memory::{ALIGNMENT, Span, SpanMut};
use crate::operation::Task;

/// A collective with blocks has a piece of every block in each window. Any other has one run of its buffer.
pub struct Windows<'a, 't> {
    task: &'t Task<'a>,
    route: Route,
    schedule: &'t Schedule,
    pub count: usize,
    /// The bytes that a whole window stands for. It may hold fewer.
    len: usize,
    /// Cuts fall on multiples of this.
    grain: usize,
    /// For each of the schedule's blocks, how much of it a window takes.
    strides: Vec<usize>,
    /// For each window in flight, where each block's piece starts in it, and where the last ends.
    starts: Vec<usize>,
    scratch: SpanMut<'a>,
    /// Whether the input can be used where it is.
    reads_input: bool,
}

/// A run of the caller's buffer, or of one rank's block in it.
pub struct Piece {
    /// Where it lies in its window.
    pub interval: Interval,
    block: Option<usize>,
    offset: usize,
    len: usize,
}

/// The length of the buffer that all ranks' data makes up.
pub fn total_len(task: &Task<'_>, route: Route) -> usize {
    match (route.input, route.output) {
        (Holders::Blocks, _) | (_, Holders::Blocks) => {
            (0..task.world.ranks).map(|rank| block_len(task, route, rank)).sum()
        }
        _ => task.send.len().max(task.recv.len()),
    }
}

fn block_len(task: &Task<'_>, route: Route, rank: usize) -> usize {
    match (route.input, route.output) {
        (Holders::Blocks, Holders::Root(_)) => task.send.len(),
        (Holders::Blocks, _) => task.blocks(rank).recv.len(),
        (Holders::Root(_), _) => task.recv.len(),
        (Holders::All, _) => task.blocks(rank).send.len(),
    }
}

/// `len` times `fraction` of a [whole](Interval::WHOLE), rounded down.
fn scaled(len: usize, fraction: usize) -> usize {
    (len as u64 * fraction as u64 / Interval::WHOLE.end as u64) as usize
}

impl<'a, 't> Windows<'a, 't> {
    /// `None`, on every rank, if the elements are too long for the memory that there is.
    pub fn new(
        exchange: &Exchange<'a>,
        task: &'t Task<'a>,
        fold: &Fold<'_>,
        route: Route,
        schedule: &'t Schedule,
    ) -> Option<Self> {
        let grain = if schedule.blocks.is_empty() { 64usize.next_multiple_of(fold.size) } else { fold.size };
        let spare = PIPELINE_BYTES.checked_sub(schedule.room.1 * Self::padding(grain))?;
        let most = (spare as u64 * Interval::WHOLE.end as u64 / schedule.room.0 as u64) as usize / grain * grain;
        let total = total_len(task, route);
        let len = if route.is_divided { exchange.plan.window(total).next_multiple_of(grain).min(most) } else { total };
        if len > most || most == 0 || fold.size > FOLD_BLOCK {
            return None;
        }
        let (len, count, strides) = if schedule.blocks.is_empty() {
            let count = total.div_ceil(len.max(1)).max(1);
            (total.div_ceil(count).next_multiple_of(grain), count, Vec::new())
        } else {
            let block = |share: &Share| block_len(task, route, share.rank);
            let windows = |share: &Share| match scaled(len, share.interval.width()) / grain * grain {
                _ if !route.is_divided => Some(1),
                0 => None,
                most => Some(block(share).div_ceil(most)),
            };
            let count = schedule.blocks.iter().try_fold(1, |count, share| Some(windows(share)?.max(count)))?;
            let stride = |share| block(share).div_ceil(count).next_multiple_of(grain);
            (len, count, schedule.blocks.iter().map(stride).collect())
        };
        Some(Self {
            starts: vec![0; if strides.is_empty() { 0 } else { count.min(schedule.ticks) * (strides.len() + 1) }],
            scratch: if total == 0 { SpanMut::EMPTY } else { exchange.scratch.work.span() },
            reads_input: strides.is_empty() && !fold.scales(),
            task,
            route,
            schedule,
            count,
            len,
            grain,
            strides,
        })
    }

    /// What a slot has beyond its width, for rounding.
    fn padding(grain: usize) -> usize {
        (3 * grain).next_multiple_of(ALIGNMENT) + ALIGNMENT
    }

    /// Works out where the blocks lie in a window. It comes before any other use of the window.
    pub fn open(&mut self, window: usize) {
        let table = self.table(window);
        for (index, (share, stride)) in self.schedule.blocks.iter().zip(&self.strides).enumerate() {
            let piece = block_len(self.task, self.route, share.rank).saturating_sub(window * stride).min(*stride);
            self.starts[table + index + 1] = self.starts[table + index] + piece;
        }
    }

    /// Brings a window of the input to its area.
    pub fn load(&self, fold: &Fold<'_>, window: usize) {
        if self.reads_input {
            return;
        }
        for piece in self.pieces(window, self.schedule.areas[0].interval) {
            fold.prepare(self.room(0, window, piece.interval), self.input(&piece));
        }
    }

    /// Brings a window of the result to the output, unless it was made there.
    pub fn store(&self, window: usize) {
        let (area, wanted) = self.schedule.output;
        for piece in self.pieces(window, wanted) {
            self.output(&piece).copy_from(self.data(area, window, piece.interval));
        }
    }

    /// The runs of the caller's buffer that `interval` of a window stands for. None is empty.
    pub fn pieces(&self, window: usize, interval: Interval) -> impl Iterator<Item = Piece> {
        let whole = self.strides.is_empty().then_some((None, Interval::WHOLE, self.len));
        let blocks = self.schedule.blocks.iter().zip(&self.strides);
        let blocks = blocks.map(|(share, &stride)| (Some(share.rank), share.interval, stride));
        whole.into_iter().chain(blocks).filter_map(move |(block, within, stride)| {
            let interval = Some(within.and(interval)).filter(|&common| common != Interval::EMPTY)?;
            let (start, len) = self.bytes(window, interval);
            let offset = window * stride + start - self.offset(window, within.start);
            (len > 0).then_some(Piece { interval, block, offset, len })
        })
    }

    pub fn input(&self, piece: &Piece) -> Span<'a> {
        let block = |rank| match self.route {
            Route { input: Holders::Blocks, output: Holders::Root(root), .. } => self.task.blocks(root).send,
            _ => self.task.blocks(rank).send,
        };
        piece.block.map_or(self.task.send, block).part(piece.offset, piece.len)
    }

    pub fn output(&self, piece: &Piece) -> SpanMut<'a> {
        let block = piece.block.filter(|_| self.route.output != Holders::Blocks);
        block.map_or(self.task.recv, |rank| self.task.blocks(rank).recv).part(piece.offset, piece.len)
    }

    /// What `area` holds of `interval` of a window.
    pub fn data(&self, area: usize, window: usize, interval: Interval) -> Span<'a> {
        if area > 0 || !self.reads_input {
            return *self.room(area, window, interval);
        }
        let (start, len) = self.bytes(window, interval);
        self.task.send.part(window * self.len + start, len)
    }

    /// Where `area` holds `interval` of a window.
    pub fn room(&self, area: usize, window: usize, interval: Interval) -> SpanMut<'a> {
        let (area @ &Area { before, .. }, recv) = (&self.schedule.areas[area], self.task.recv);
        let (start, len) = self.bytes(window, interval);
        if len == 0 {
            return SpanMut::EMPTY;
        }
        if area.is_result && self.strides.is_empty() && !recv.is_empty() {
            return recv.part(window * self.len + start, len);
        }
        let turn = window % area.slots();
        // With whole data, a narrow interval may hold most of the bytes.
        let width = match self.route.is_divided {
            true => before.0 + turn * area.interval.width(),
            false => before.1 * Interval::WHOLE.width(),
        };
        let slot = scaled(self.len, width).next_multiple_of(ALIGNMENT) + (before.1 + turn) * Self::padding(self.grain);
        self.scratch.part(slot + start - self.offset(window, area.interval.start), len)
    }

    /// Where `interval` starts in a window, and its length.
    fn bytes(&self, window: usize, interval: Interval) -> (usize, usize) {
        let start = self.offset(window, interval.start);
        (start, self.offset(window, interval.end) - start)
    }

    fn offset(&self, window: usize, at: usize) -> usize {
        let blocks = &self.schedule.blocks;
        let (start, len, within) = if blocks.is_empty() {
            let total = self.task.send.len().max(self.task.recv.len());
            (0, total.saturating_sub(window * self.len).min(self.len), Interval::WHOLE)
        } else {
            let index = blocks.partition_point(|share| share.interval.end < at);
            let starts = &self.starts[self.table(window) + index..];
            (starts[0], starts[1] - starts[0], blocks[index].interval)
        };
        match (len as u64 * (at - within.start) as u64 / within.width() as u64) as usize {
            offset if offset == len => start + len,
            offset => start + offset - offset % self.grain,
        }
    }

    /// Where a window's entries in `starts` begin.
    fn table(&self, window: usize) -> usize {
        window % self.schedule.ticks * (self.strides.len() + 1)
    }
}
