//! Divides a group that is to be queued into rounds. The stream's work is fixed when the call is made, so they are too.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use super::chunks;
use super::round::Round;
use crate::cuda::Gates;
use crate::memory::{Span, SpanMut};
use crate::operation::{Blocks, Operation, Task};

/// Why a call is staged the blocking way, as the end of a sentence.
pub(crate) type Obstacle = &'static str;

const ON_HOST: Obstacle = "it uses host memory";

/// A group's collectives in order, and then its sends and receives.
pub(super) struct Schedule {
    pub rounds: Vec<Round<'static>>,
}

// SAFETY: the rounds hold no closure, and only device spans, which the host never follows.
unsafe impl Send for Schedule {}
// SAFETY: as above.
unsafe impl Sync for Schedule {}

impl Schedule {
    /// `factors` is empty, or has one span for each task.
    ///
    /// Long transfers in several directions advance in step, a chunk of each in a round, which deadlocks with a peer
    /// that takes one of them at a time. So that is done only if `may_go_in_step`.
    pub fn new(tasks: &[Task<'_>], factors: &[Span<'_>], may_go_in_step: bool) -> Result<Self, Obstacle> {
        let mut rounds = Vec::new();
        let mut transfers = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            let factor = factors.get(index).copied().unwrap_or(Span::EMPTY);
            if is_on_host(factor) {
                return Err(ON_HOST);
            }
            let chunks = chunks::cut(&detached(task)?).into_iter();
            if task.is_point_to_point() {
                transfers.extend(chunks.map(|chunk| chunk.task));
            } else {
                rounds.extend(chunks.map(|chunk| Round::of_chunk(chunk, *unborrowed(factor))));
            }
        }
        if !transfers.is_empty() {
            rounds.extend(transfer_rounds(transfers, may_go_in_step)?);
        }
        Round::place(&mut rounds, Gates::ROOM_BYTES);
        Ok(Self { rounds })
    }
}

fn transfer_rounds(chunks: Vec<Task<'static>>, may_go_in_step: bool) -> Result<Vec<Round<'static>>, Obstacle> {
    let mut counts = BTreeMap::new();
    let mut steps = Vec::<Vec<_>>::new();
    for chunk in &chunks {
        let count = counts.entry((chunk.root, chunk.operation == Operation::Send)).or_insert(0);
        if *count == steps.len() {
            steps.push(Vec::new());
        }
        steps[*count].push(chunk.clone());
        *count += 1;
    }
    // A single stream of chunks is quicker in rounds, whose copies overlap.
    let is_one_way = counts.len() == 1;
    let whole = Round::of_transfers(chunks);
    if !is_one_way && whole.bytes() <= Gates::ROOM_BYTES {
        return Ok(vec![whole]);
    }
    if is_one_way || may_go_in_step {
        return Ok(steps.into_iter().map(Round::of_transfers).collect());
    }
    Err("its sends and receives are together longer than the pinned memory")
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
