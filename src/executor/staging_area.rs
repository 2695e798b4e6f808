//! A communicator's gates and pinned memory, and the two sides of a [gated](super::gated) call: what the caller puts on
//! the stream, and what the queue's thread does at each gate.
#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use super::queue::{JobOrder, Queue};
use super::schedule::{GatedPhase, GatedSchedule};
use super::shared_gpu::{ScratchCollective, ScratchTransfer};
use super::staged_chunk::StagedChunk;
use super::stream_wait::await_stream;
use crate::Result;
use crate::cuda::{self, Context, Event, FoldKernel, GateSignals, Gates, Pinned};
use crate::engine::{Caller, Engine, Registration, block_on};
use crate::memory::{Segment, SpanMut, Stream};

/// What gated calls run through. Jobs and graphs share it, and any thread may drop it.
pub(super) struct StagingArea(ManuallyDrop<StagingResources>);

/// The contents of a [`StagingArea`], whose release may wait for the device.
pub(super) struct StagingResources {
    gates: Gates,
    /// Marks the end of the last call that was queued or replayed.
    last_call: Arc<Event>,
    /// Marks the end of the last call within one capture, where it stands for an edge of the graph.
    last_captured: Event,
    /// Orders the other streams of a group before and after the first.
    stream_join: Event,
    /// The engine's mapping of the staging memory, if that is a window. A failure detaches this mapping, and never the
    /// gates' own.
    window_segment: Option<Arc<Segment>>,
    /// Its thread lets streams through the gates of calls that have failed.
    failed_calls: Queue,
    /// Keeps the kernel loaded, so that no communicator has to load it while a stream waits at these gates.
    _kernel: Arc<FoldKernel>,
}

/// Whether a call is being captured into a graph, and whether it is this communicator's first in that capture.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CaptureState {
    NotCaptured,
    FirstInCapture,
    LaterInCapture,
}

/// Staging memory that the other ranks can reach, so that the engine works on the streams' copies where they are.
pub(super) struct StagingWindow {
    segment: Arc<Segment>,
    file: Arc<File>,
    _registration: Registration,
}

impl StagingWindow {
    /// Every rank calls this. All get `None` if the ranks cannot share memory, or are short of it.
    pub fn allocate(engine: &Engine) -> Result<Option<Self>> {
        match engine.allocate_window_with_file(Gates::STAGING_BYTES) {
            Ok((segment, Some((registration, file)))) => Ok(Some(Self { segment, file, _registration: registration })),
            Ok((_, None)) => Ok(None),
            Err(_) => {
                engine.check_so_far()?;
                Ok(None)
            }
        }
    }
}

impl StagingArea {
    /// The error is `Unavailable` if the driver has no gates.
    pub fn new(context: &Context, window: Option<&StagingWindow>) -> Result<Self> {
        let _ignoring = cuda::ignore_captures();
        let last_call = Arc::new(Event::new(context)?);
        let last_captured = Event::new(context)?;
        let stream_join = Event::new(context)?;
        let pinned = match window {
            // SAFETY: the window is made for this, and a communicator has one staging area.
            Some(window) => unsafe { Pinned::of_file(&window.file)? },
            None => Pinned::new(Gates::STAGING_BYTES)?,
        };
        let gates = Gates::new(context, pinned)?;
        Ok(Self(ManuallyDrop::new(StagingResources {
            gates,
            last_call,
            last_captured,
            stream_join,
            window_segment: window.map(|window| window.segment.clone()),
            failed_calls: Queue::new(),
            _kernel: FoldKernel::of(context),
        })))
    }

    pub fn context(&self) -> &Context {
        self.gates.context()
    }

    /// The event at the end of the last call that was queued or replayed.
    pub fn last_call(&self) -> &Arc<Event> {
        &self.last_call
    }

    /// Has the first of `streams` wait for the others, and for the call before.
    pub fn begin_call(&self, streams: &[Stream], capture: CaptureState) -> Result<()> {
        let stream = streams[0];
        for &other in &streams[1..] {
            self.stream_join.record(other)?;
            self.stream_join.hold_back(stream)?;
        }
        match capture {
            CaptureState::NotCaptured => self.last_call.hold_back(stream),
            CaptureState::FirstInCapture => self.last_call.hold_back_at_launch(stream),
            CaptureState::LaterInCapture => self.last_captured.hold_back(stream),
        }
    }

    /// Puts the work and the gates on the first of `streams`, and has the others wait for them.
    pub fn enqueue(&self, schedule: &GatedSchedule, streams: &[Stream], capture: CaptureState) -> Result<()> {
        let stream = streams[0];
        for phase in schedule.phases() {
            match phase {
                GatedPhase::Staged(chunks) => self.enqueue_staged(chunks, stream)?,
                GatedPhase::Collective(collective) => self.enqueue_collective(collective, stream)?,
                GatedPhase::Transfer(transfer) => self.enqueue_transfer(transfer, stream)?,
            }
            if let Some(scratch) = phase.scratch()
                && capture == CaptureState::NotCaptured
            {
                scratch.last_use().record(stream)?;
            }
        }
        if streams.len() > 1 {
            self.stream_join.record(stream)?;
        }
        for &other in &streams[1..] {
            self.stream_join.hold_back(other)?;
        }
        Ok(())
    }

    fn enqueue_collective(&self, collective: &ScratchCollective<'_>, stream: Stream) -> Result<()> {
        for number in 0..collective.chunk_count() {
            collective.fill(number, stream)?;
            self.gates.enqueue(stream, GateSignals::stop_at(number))?;
            collective.read(number, stream)?;
        }
        Ok(())
    }

    fn enqueue_transfer(&self, transfer: &ScratchTransfer, stream: Stream) -> Result<()> {
        for number in 0..transfer.barrier_count() {
            transfer.enqueue_before_barrier(number, stream)?;
            self.gates.enqueue(stream, GateSignals::stop_at(number))?;
        }
        Ok(())
    }

    /// Loads run as far ahead as they can, so that the engine has its next chunk when it ends one.
    fn enqueue_staged(&self, chunks: &[StagedChunk<'_>], stream: Stream) -> Result<()> {
        // SAFETY: only the stream's copies use the memory here.
        let pinned = unsafe { self.gates.staging_memory() };
        let mut loaded = 0;
        // The signal that a chunk is loaded is held until the next one, so that it can share a driver call with a wait.
        let mut unsignalled = None;
        for (number, chunk) in chunks.iter().enumerate() {
            while StagedChunk::may_load(chunks, number, loaded) {
                self.gates.enqueue(stream, GateSignals { reached: unsignalled, pass: None })?;
                // SAFETY: the pinned memory is freed only after the last call.
                unsafe { chunks[loaded].load(pinned, stream) }?;
                unsignalled = Some(loaded);
                loaded += 1;
            }
            debug_assert!(number < loaded);
            self.gates.enqueue(stream, GateSignals { reached: unsignalled.take(), pass: Some(number) })?;
            // SAFETY: the pinned memory is freed only after the last call.
            unsafe { chunk.store(pinned, stream) }?;
        }
        Ok(())
    }

    /// Marks the end of a call on `stream`, for the next call to wait for.
    pub fn end_call(&self, stream: Stream, capture: CaptureState) -> Result<()> {
        if capture == CaptureState::NotCaptured {
            return self.last_call.record(stream);
        }
        self.last_call.record_at_launch(stream)?;
        self.last_captured.record(stream)
    }

    /// Does the host's work at each gate as the stream reaches it, and counts the gates in `gates_opened`.
    /// This never calls the driver.
    pub fn serve(&self, schedule: &GatedSchedule, engine: &Engine, gates_opened: &mut usize) -> Result<()> {
        // SAFETY: the stream leaves a chunk's part of the memory alone until its gate opens.
        let pinned = unsafe {
            match &self.window_segment {
                Some(segment) => SpanMut::host(segment.start(), segment.addresses().len()),
                None => self.gates.staging_memory(),
            }
        };
        let caller = Caller::Alone(None);
        for (phase, number) in schedule.gates() {
            cuda::poll_until(&|waited| await_stream(engine, waited), || Ok(self.gates.is_reached(number)))?;
            match phase {
                GatedPhase::Staged(chunks) => block_on(chunks[number].run(engine, pinned, caller))?,
                GatedPhase::Collective(collective) => {
                    if number == 0 {
                        // This rank's buffers are on the GPU, so it knows the answer, but its peers may not.
                        block_on(collective.is_any_rank_on_gpu(engine, caller))?;
                    }
                    block_on(collective.barrier(engine, caller))?;
                }
                GatedPhase::Transfer(transfer) => transfer.barrier(engine)?,
            }
            self.gates.open(number);
            *gates_opened += 1;
        }
        Ok(())
    }

    /// Has the stream store all-ones bytes at the gates after the first `gates_opened`. This returns at once, though
    /// the stream may have other work to do first. No gate may be served afterwards.
    pub fn spoil(self: &Arc<Self>, schedule: Arc<GatedSchedule>, gates_opened: usize) {
        if self.failed_calls.start().is_err() {
            return self.open_for_good(&schedule);
        }
        let area = self.clone();
        self.failed_calls.push(JobOrder::Strict, move || {
            if area.spoil_at_gates(&schedule, gates_opened).is_err() {
                area.open_for_good(&schedule);
            }
            None
        });
    }

    /// The waits have no deadline: no caller waits for them, and a stream that came after a deadline would store
    /// plausible numbers.
    fn spoil_at_gates(&self, schedule: &GatedSchedule, gates_opened: usize) -> Result<()> {
        for (phase, number) in schedule.gates().skip(gates_opened) {
            cuda::poll_until(&|_| Ok(()), || Ok(self.gates.is_open_for_good() || self.gates.is_reached(number)))?;
            // SAFETY: the stream leaves a chunk's part of the memory alone until its gate opens. A peer that still
            // reads the memory fails, since this rank never ends the call.
            let pinned = unsafe { self.gates.staging_memory() };
            match phase {
                GatedPhase::Staged(chunks) => chunks[number].spoil(pinned),
                GatedPhase::Collective(collective) => collective.scratch().fail(),
                GatedPhase::Transfer(transfer) => transfer.scratch().fail(),
            }
            self.gates.open(number);
        }
        Ok(())
    }

    /// Lets every stream through every gate from now on. It is for when a stream's work may not match `schedule`.
    pub fn open_for_good(&self, schedule: &GatedSchedule) {
        for scratch in schedule.phases().iter().filter_map(GatedPhase::scratch) {
            scratch.fail();
        }
        self.gates.open_for_good();
    }
}

impl Deref for StagingArea {
    type Target = StagingResources;

    fn deref(&self) -> &StagingResources {
        &self.0
    }
}

impl Drop for StagingArea {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        cuda::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for StagingResources {
    fn drop(&mut self) {
        // After an error the context runs nothing more.
        let _ = self.last_call.wait(&|_| Ok(()));
    }
}
