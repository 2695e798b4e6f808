//! Divides a group that is to be queued into rounds. The stream's work is fixed when the call is made, so they are too.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use super::card::{Handover, Passage, Scratch};
use super::chunks;
use super::round::Round;
use crate::cuda::Gates;
use crate::memory::{Span, SpanMut};
use crate::operation::{Blocks, Operation, Task};

/// Why a call is staged the blocking way, as the end of a sentence.
pub(crate) type Obstacle = &'static str;

const ON_HOST: Obstacle = "it uses host memory";

/// A group that can be queued. Its collectives have yet to be given their ways.
pub(super) struct Draft {
    /// Each with the place on the device of its pre-multiplier, if it has one there.
    collectives: Vec<(Task<'static>, Span<'static>)>,
    pub transfers: Vec<Task<'static>>,
    /// The transfers as they are staged.
    transfer_rounds: Vec<Round<'static>>,
}

/// A group's collectives in order, and then its sends and receives.
pub(super) struct Schedule {
    pub legs: Vec<Leg>,
}

/// A run of gates, numbered from 0.
pub(super) enum Leg {
    Staged(Vec<Round<'static>>),
    OnCard(Box<Passage<'static>>),
    HandedOver(Box<Handover>),
}

impl Leg {
    /// The scratch that it goes through, if it does.
    pub fn scratch(&self) -> Option<&Scratch> {
        match self {
            Self::Staged(_) => None,
            Self::OnCard(passage) => Some(passage.scratch()),
            Self::HandedOver(handover) => Some(handover.scratch()),
        }
    }
}

// SAFETY: the tasks hold no closure, and only device spans, which the host never follows.
unsafe impl Send for Draft {}
// SAFETY: as above.
unsafe impl Send for Schedule {}
// SAFETY: as above.
unsafe impl Sync for Schedule {}

impl Draft {
    /// `factors` is empty, or has one span for each task.
    ///
    /// Long transfers in several directions advance in step, a chunk of each in a round, which deadlocks with a peer
    /// that takes one of them at a time. So that is done only if `may_go_in_step`.
    pub fn new(tasks: &[Task<'_>], factors: &[Span<'_>], may_go_in_step: bool) -> Result<Self, Obstacle> {
        let mut collectives = Vec::with_capacity(tasks.iter().filter(|task| !task.is_point_to_point()).count());
        let mut transfers = Vec::new();
        let mut chunks = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            let factor = factors.get(index).copied().unwrap_or(Span::EMPTY);
            if is_on_host(factor) {
                return Err(ON_HOST);
            }
            let task = detached(task)?;
            if task.is_point_to_point() {
                chunks.extend(chunks::cut(&task).into_iter().map(|chunk| chunk.task));
                transfers.push(task);
            } else {
                collectives.push((task, *unborrowed(factor)));
            }
        }
        let transfer_rounds = if chunks.is_empty() { Vec::new() } else { transfer_rounds(chunks, may_go_in_step)? };
        Ok(Self { collectives, transfers, transfer_rounds })
    }

    /// Stages each collective for which `on_card` gives no passage, and the transfers unless they have a `handover`.
    pub fn schedule(
        self,
        on_card: impl Fn(&Task<'static>) -> Option<Passage<'static>>,
        handover: Option<Handover>,
    ) -> Schedule {
        let staged = |mut rounds: Vec<Round<'static>>| {
            Round::place(&mut rounds, Gates::ROOM_BYTES);
            Leg::Staged(rounds)
        };
        let mut legs = Vec::with_capacity(1);
        let mut rounds = Vec::with_capacity(self.collectives.len());
        for (task, factor) in self.collectives {
            match on_card(&task) {
                Some(passage) => legs.extend([staged(std::mem::take(&mut rounds)), Leg::OnCard(Box::new(passage))]),
                None if chunks::is_whole(&task) => rounds.push(Round::whole(task, factor)),
                None => rounds.extend(chunks::cut(&task).into_iter().map(|chunk| Round::of_chunk(chunk, factor))),
            }
        }
        match handover {
            Some(handover) => legs.extend([staged(rounds), Leg::HandedOver(Box::new(handover))]),
            None => {
                rounds.extend(self.transfer_rounds);
                legs.push(staged(rounds));
            }
        }
        Schedule { legs }
    }
}

impl Schedule {
    /// Each gate's leg and number, in the order in which the stream comes to them.
    pub fn gates(&self) -> impl Iterator<Item = (&Leg, usize)> {
        let count = |leg: &Leg| match leg {
            Leg::Staged(rounds) => rounds.len(),
            Leg::OnCard(passage) => passage.pieces(),
            Leg::HandedOver(handover) => handover.meetings(),
        };
        self.legs.iter().flat_map(move |leg| (0..count(leg)).map(move |number| (leg, number)))
    }
}

fn transfer_rounds(chunks: Vec<Task<'static>>, may_go_in_step: bool) -> Result<Vec<Round<'static>>, Obstacle> {
    if chunks.len() == 1 {
        return Ok(vec![Round::of_transfers(chunks)]);
    }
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
pub(super) fn detached(task: &Task<'_>) -> Result<Task<'static>, Obstacle> {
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
