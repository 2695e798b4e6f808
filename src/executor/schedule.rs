//! Divides a group into rounds, and gives each round its part of the pinned memory.
//!
//! In a round the stream loads the inputs, the engine runs the tasks on those copies, and the stream stores the
//! outputs. The stream's work is fixed when the call is made, so the rounds are too.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use super::chunks;
use crate::cuda::Gates;
use crate::memory::{ALIGNMENT, Span, SpanMut};
use crate::operation::{Blocks, Operation, Pattern, Reduction, Task};
use crate::reduce::Scalar;

/// Why a call is staged the blocking way, as the end of a sentence.
pub(crate) type Obstacle = &'static str;

const ON_HOST: Obstacle = "it uses host memory";

/// Device addresses, and where their copy starts in a round's room.
pub(super) struct Region {
    addresses: Range<usize>,
    offset: usize,
}

pub(super) struct Round {
    /// One collective, or some sends and receives.
    tasks: Vec<Task<'static>>,
    /// Where the factor of a pre-multiplied sum lies, if that is on the device.
    factor: Span<'static>,
    pub loads: Vec<Region>,
    pub stores: Vec<Region>,
    room: Range<usize>,
}

// SAFETY: the tasks hold no closure, and only device spans, which the host never follows.
unsafe impl Send for Round {}
// SAFETY: as above.
unsafe impl Sync for Round {}

/// The rounds of a group: its collectives in order, and then its sends and receives. `factors` is empty, or has one
/// span for each task.
///
/// Long transfers in several directions advance in step, a chunk of each in a round, which deadlocks with a peer
/// that takes one of them at a time. So that is done only if `may_go_in_step`.
pub(super) fn rounds(tasks: &[Task<'_>], factors: &[Span<'_>], may_go_in_step: bool) -> Result<Vec<Round>, Obstacle> {
    const TOO_LONG: Obstacle = "its blocks are uneven, and together longer than the pinned memory";
    let (mut rounds, mut transfers) = (Vec::new(), Vec::new());
    for (index, task) in tasks.iter().enumerate() {
        let (task, factor) = (detached(task)?, factors.get(index).copied().unwrap_or(Span::EMPTY));
        if is_on_host(factor) {
            return Err(ON_HOST);
        }
        if task.is_point_to_point() {
            transfers.push(task);
            continue;
        }
        for chunk in chunks::cut_all(&[task]) {
            rounds.push(Round::new(vec![chunk], *unborrowed(factor)).ok_or(TOO_LONG)?);
        }
    }
    if !transfers.is_empty() {
        rounds.extend(transfer_rounds(chunks::cut_all(&transfers), may_go_in_step)?);
    }
    let mut end = 0;
    for (number, round) in rounds.iter_mut().enumerate() {
        // Going back to the start as soon as the gates do keeps the rooms in cache.
        let start = if number % Gates::COUNT == 0 || end + round.room.len() > Gates::ROOM_BYTES { 0 } else { end };
        end = start + round.room.len();
        round.room = start..end;
    }
    Ok(rounds)
}

fn transfer_rounds(chunks: Vec<Task<'static>>, may_go_in_step: bool) -> Result<Vec<Round>, Obstacle> {
    const TOO_LONG: Obstacle = "its sends and receives are together longer than the pinned memory";
    let (mut counts, mut steps) = (BTreeMap::new(), Vec::<Vec<_>>::new());
    for chunk in &chunks {
        let count = counts.entry((chunk.root, chunk.operation == Operation::Send)).or_insert(0);
        if *count == steps.len() {
            steps.push(Vec::new());
        }
        steps[*count].push(chunk.clone());
        *count += 1;
    }
    let is_one_way = counts.len() == 1;
    // A single stream of chunks is quicker in rounds, whose copies overlap.
    match Round::new(chunks, Span::EMPTY).filter(|_| !is_one_way) {
        Some(whole) => Ok(vec![whole]),
        None if is_one_way || may_go_in_step => {
            steps.into_iter().map(|step| Round::new(step, Span::EMPTY).ok_or(TOO_LONG)).collect()
        }
        None => Err(TOO_LONG),
    }
}

/// The same task, without the borrow that would keep it from outliving its call.
fn detached(task: &Task<'_>) -> Result<Task<'static>, Obstacle> {
    if task.buffers().any(|Blocks { send, recv }| is_on_host(send) || is_on_host(*recv)) {
        return Err(ON_HOST);
    }
    task.with_spans(|span| *unborrowed(span), |span| unborrowed(*span)).ok_or("it has a custom reducer")
}

fn is_on_host(span: Span<'_>) -> bool {
    !span.on_device() && !span.is_empty()
}

fn unborrowed(span: Span<'_>) -> SpanMut<'static> {
    // SAFETY: a device span's copies go on the stream during the call, in the direction that the original allows.
    if span.on_device() { unsafe { SpanMut::device(span.address() as u64, span.len()) } } else { SpanMut::EMPTY }
}

impl Round {
    /// `None` if it does not fit the pinned memory.
    fn new(tasks: Vec<Task<'static>>, factor: Span<'static>) -> Option<Self> {
        let (mut inputs, mut outputs) = (vec![factor.addresses()], Vec::new());
        for blocks in tasks.iter().flat_map(Task::buffers) {
            inputs.push(blocks.send.addresses());
            outputs.push(blocks.recv.addresses());
        }
        let ((loads, loaded), pattern) = (regions(inputs, 0), tasks[0].operation.describe().pattern);
        // These make their result where the copy of the input is, which is already in cache.
        let is_in_place = matches!(pattern, Pattern::Reduction | Pattern::Replication) && factor.is_empty();
        let (stores, stored) = regions(outputs, if is_in_place { 0 } else { loaded });
        let room = 0..loaded.max(stored);
        (room.end <= Gates::ROOM_BYTES).then_some(Self { tasks, factor, loads, stores, room })
    }

    /// Whether the stream must store `earlier` before it loads this round.
    pub fn depends_on(&self, earlier: &Self) -> bool {
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        let is_stored = |load: &Region| earlier.stores.iter().any(|store| overlap(&load.addresses, &store.addresses));
        overlap(&self.room, &earlier.room) || self.loads.iter().any(is_stored)
    }

    /// The two ends of `region`'s copy: on the device, and in `pinned`.
    pub fn ends<'a>(&self, region: &Region, pinned: SpanMut<'a>) -> (SpanMut<'a>, SpanMut<'a>) {
        let len = region.addresses.len();
        // SAFETY: a region is made of the tasks' spans, and only those that they write are stored.
        let on_device = unsafe { SpanMut::device(region.addresses.start as u64, len) };
        (on_device, pinned.part(self.room.start + region.offset, len))
    }

    /// What the engine is to run, once the stream has loaded the inputs into `pinned`.
    pub fn tasks<'a>(&self, pinned: SpanMut<'a>) -> Vec<Task<'a>> {
        let copy = |regions: &[Region], span: Span| {
            let wanted = span.addresses();
            let region = regions[..regions.partition_point(|region| region.addresses.start <= wanted.start)].last();
            // The whole buffer around listed blocks may have gaps, and is then of no use to the engine.
            region.filter(|region| wanted.end <= region.addresses.end).map_or(SpanMut::EMPTY, |region| {
                self.ends(region, pinned).1.part(wanted.start - region.addresses.start, span.len())
            })
        };
        let on_host = |task: &Task<'static>| {
            let mut task = task.with_spans(|span| *copy(&self.loads, span), |span| copy(&self.stores, *span))?;
            if !self.factor.is_empty() {
                let mut factor = Scalar::default();
                SpanMut::of(&mut factor).part(0, self.factor.len()).copy_from(*copy(&self.loads, self.factor));
                task.reduction = Reduction::PreMulSum(factor);
            }
            Some(task)
        };
        self.tasks.iter().filter_map(on_host).collect()
    }
}

/// Joins the ranges that touch, and lays them out from `start`. Also gives where they end.
fn regions(mut ranges: Vec<Range<usize>>, start: usize) -> (Vec<Region>, usize) {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    let mut end = start;
    let place = |addresses: Range<usize>| {
        let offset = end;
        end += addresses.len().next_multiple_of(ALIGNMENT);
        Region { addresses, offset }
    };
    let regions = ranges.into_iter().map(place).collect();
    (regions, end)
}
