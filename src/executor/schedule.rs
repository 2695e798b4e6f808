//! Divides a group that is to be [queued](super::gated) into the steps at which its stream waits for the host.
//! The stream's work is fixed when the call is made, so the steps are too.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use super::chunks;
use super::shared_gpu::{ScratchCollective, ScratchTransfer, SharedScratch};
use super::staged_chunk::StagedChunk;
use super::transfers::PeerDirection;
use crate::cuda::{Capture, Gates};
use crate::memory::{Span, SpanMut};
use crate::operation::{Blocks, Task};

/// Why a call is staged the blocking way, as the end of a sentence.
pub(crate) type BlockingReason = &'static str;

const USES_HOST_MEMORY: BlockingReason = "it uses host memory";

/// A group that can be queued, before it is decided which of its tasks stay on the GPU.
pub(super) struct ScheduleDraft {
    collectives: Vec<DraftCollective>,
    transfers: Vec<Task<'static>>,
    /// The chunks in which `transfers` run if they are staged.
    staged_transfers: Vec<StagedChunk<'static>>,
}

struct DraftCollective {
    task: Task<'static>,
    /// Where the task's pre-multiplier is, if it has one on the device. Otherwise it is empty.
    factor: Span<'static>,
}

/// A group's collectives in order, and then its sends and receives.
pub(super) struct GatedSchedule {
    phases: Vec<GatedPhase>,
}

/// Work of one kind, whose gates are numbered from 0.
pub(super) enum GatedPhase {
    /// Chunks that go through host memory, with a gate for each.
    Staged(Vec<StagedChunk<'static>>),
    Collective(Box<ScratchCollective<'static>>),
    Transfer(Box<ScratchTransfer>),
}

// SAFETY: the tasks hold no closure, and only device spans, which the host never follows.
unsafe impl Send for ScheduleDraft {}
// SAFETY: a schedule holds only the tasks of a draft.
unsafe impl Send for GatedSchedule {}
// SAFETY: a schedule holds only the tasks of a draft.
unsafe impl Sync for GatedSchedule {}

impl ScheduleDraft {
    /// `factors` is empty, or has one span for each task. `capture` is the capture that the group is part of, if any.
    pub fn new(tasks: &[Task<'_>], factors: &[Span<'_>], capture: Option<Capture>) -> Result<Self, BlockingReason> {
        let collective_count = tasks.iter().filter(|task| !task.is_point_to_point()).count();
        let mut collectives = Vec::with_capacity(collective_count);
        let mut transfers = Vec::new();
        let mut transfer_chunks = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            let factor = factors.get(index).copied().unwrap_or(Span::EMPTY);
            if is_on_host(factor) {
                return Err(USES_HOST_MEMORY);
            }
            let task = without_borrows(task)?;
            if task.is_point_to_point() {
                transfer_chunks.extend(chunks::cut(&task).into_iter().map(|chunk| chunk.task));
                transfers.push(task);
            } else {
                collectives.push(DraftCollective { task, factor: *unborrowed(factor) });
            }
        }
        let staged_transfers = stage_transfers(transfer_chunks, capture)?;
        Ok(Self { collectives, transfers, staged_transfers })
    }

    /// The group's sends and receives.
    pub fn transfers(&self) -> &[Task<'static>] {
        &self.transfers
    }

    /// Stages each collective for which `through_scratch` gives `None`, and the sends and receives unless a
    /// `scratch_transfer` stands for them.
    pub fn into_schedule(
        self,
        through_scratch: impl Fn(&Task<'static>) -> Option<ScratchCollective<'static>>,
        scratch_transfer: Option<ScratchTransfer>,
    ) -> GatedSchedule {
        let mut phases = Vec::with_capacity(1);
        let mut staged = Vec::with_capacity(self.collectives.len());
        for DraftCollective { task, factor } in self.collectives {
            if let Some(collective) = through_scratch(&task) {
                phases.push(GatedPhase::staged(std::mem::take(&mut staged)));
                phases.push(GatedPhase::Collective(Box::new(collective)));
            } else if chunks::is_whole(&task) {
                staged.push(StagedChunk::whole(task, factor));
            } else {
                staged.extend(chunks::cut(&task).into_iter().map(|chunk| StagedChunk::of_chunk(chunk, factor)));
            }
        }
        if let Some(transfer) = scratch_transfer {
            debug_assert_eq!(self.transfers.len(), 1);
            phases.push(GatedPhase::staged(staged));
            phases.push(GatedPhase::Transfer(Box::new(transfer)));
        } else {
            staged.extend(self.staged_transfers);
            phases.push(GatedPhase::staged(staged));
        }
        GatedSchedule { phases }
    }
}

impl GatedSchedule {
    pub fn phases(&self) -> &[GatedPhase] {
        &self.phases
    }

    /// Each gate's phase and its number in that phase, in the order in which the stream comes to them.
    pub fn gates(&self) -> impl Iterator<Item = (&GatedPhase, usize)> {
        self.phases.iter().flat_map(|phase| (0..phase.gate_count()).map(move |number| (phase, number)))
    }
}

impl GatedPhase {
    fn staged(mut chunks: Vec<StagedChunk<'static>>) -> Self {
        StagedChunk::place(&mut chunks, Gates::STAGING_BYTES);
        Self::Staged(chunks)
    }

    fn gate_count(&self) -> usize {
        match self {
            Self::Staged(chunks) => chunks.len(),
            Self::Collective(collective) => collective.chunk_count(),
            Self::Transfer(transfer) => transfer.barrier_count(),
        }
    }

    /// The device scratch that the phase goes through, unless it is staged.
    pub fn scratch(&self) -> Option<&SharedScratch> {
        match self {
            Self::Staged(_) => None,
            Self::Collective(collective) => Some(collective.scratch()),
            Self::Transfer(transfer) => Some(transfer.scratch()),
        }
    }
}

/// Decides which chunks of a group's sends and receives are staged together.
///
/// Transfers in several directions that do not fit the pinned memory at once would have to advance in step, a chunk of
/// each at a time. That deadlocks with a peer that takes one transfer at a time, so it is done only under a `capture`,
/// which cannot fall back on blocking.
fn stage_transfers(
    chunks: Vec<Task<'static>>,
    capture: Option<Capture>,
) -> Result<Vec<StagedChunk<'static>>, BlockingReason> {
    if chunks.is_empty() {
        return Ok(Vec::new());
    }
    if chunks.len() == 1 {
        return Ok(vec![StagedChunk::of_transfers(chunks)]);
    }
    // Step n has the nth chunk of each peer and direction.
    let mut steps = Vec::<Vec<_>>::new();
    let mut next_steps = BTreeMap::new();
    for chunk in &chunks {
        let next_step = next_steps.entry(PeerDirection::of(chunk)).or_insert(0);
        if *next_step == steps.len() {
            steps.push(Vec::new());
        }
        steps[*next_step].push(chunk.clone());
        *next_step += 1;
    }
    // Chunks that all go one way are quicker in steps, whose copies overlap with the engine's work.
    let is_one_way = next_steps.len() == 1;
    let all_at_once = StagedChunk::of_transfers(chunks);
    if !is_one_way && all_at_once.bytes() <= Gates::STAGING_BYTES {
        return Ok(vec![all_at_once]);
    }
    if is_one_way || capture.is_some() {
        return Ok(steps.into_iter().map(StagedChunk::of_transfers).collect());
    }
    Err("its sends and receives are together longer than the pinned memory")
}

/// A copy of `task` that can outlive its call. Only a task on device memory, with none of the caller's code, has one.
pub(super) fn without_borrows(task: &Task<'_>) -> Result<Task<'static>, BlockingReason> {
    if task.buffers().any(|Blocks { send, recv }| is_on_host(send) || is_on_host(*recv)) {
        return Err(USES_HOST_MEMORY);
    }
    task.with_spans(|span| *unborrowed(span), |span| unborrowed(*span)).ok_or("it has a custom reducer")
}

fn is_on_host(span: Span<'_>) -> bool {
    !span.on_device() && !span.is_empty()
}

fn unborrowed(span: Span<'_>) -> SpanMut<'static> {
    if !span.on_device() {
        return SpanMut::EMPTY;
    }
    // SAFETY: a device span's copies go on the stream during the call, in the direction that the original allows.
    unsafe { SpanMut::device(span.address() as u64, span.len()) }
}
