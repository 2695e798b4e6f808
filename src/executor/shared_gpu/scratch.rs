//! The device memory through which processes on one GPU pass their data: a segment of each, which all have mapped.
//!
//! A segment is a double buffer of two sides. A rank fills one, passes a barrier, and reads that side of every segment.
//! A peer that comes to the next barrier has finished that reading, so one barrier for each chunk is enough.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::segments::{SEGMENT_BYTES, ScratchSegments};
use crate::Result;
use crate::cuda::{self, Context, DeviceMemory, Event, FoldKernel, KernelJob, Pinned, SideUse};
use crate::memory::{Span, SpanMut, Stream};
use crate::os::Exclusive;

/// One rank's view of the scratch. Jobs and graphs share it, and any thread may drop it.
pub(in crate::executor) struct SharedScratch(ManuallyDrop<ScratchResources>);

/// The contents of a [`SharedScratch`], whose release may wait for the device.
struct ScratchResources {
    segments: ScratchSegments,
    controls: ScratchControls,
    turn: Exclusive<()>,
}

/// What the scratch needs beside the segments. Freeing it waits for the device, so drop it through [`cuda::release`].
pub(super) struct ScratchControls {
    /// Starts with the word that says which side is filled next. The kernel reads it, so that a graph can be replayed
    /// on either side. The host changes it only while a gate or its own wait keeps the stream from those kernels.
    side: Pinned,
    /// The address at which the device sees `side`.
    side_on_device: u64,
    /// The word as the stream last [fetched](SharedScratch::fetch_side) it.
    fetched_side: DeviceMemory,
    kernel: Arc<FoldKernel>,
    last_use: Event,
}

// SAFETY: the page is pinned before the value is shared, and is then reached only as the atomic word.
unsafe impl Sync for ScratchControls {}

impl ScratchControls {
    pub fn new(kernel: Arc<FoldKernel>) -> Result<Self> {
        let context = &kernel.context().clone();
        let _entered = context.enter()?;
        let side = Pinned::new(size_of::<AtomicU32>())?;
        Ok(Self {
            side_on_device: side.map(context)?,
            side,
            fetched_side: DeviceMemory::new(context, size_of::<AtomicU32>())?,
            kernel,
            last_use: Event::new(context)?,
        })
    }
}

impl SharedScratch {
    pub(super) const SIDE_BYTES: usize = SEGMENT_BYTES / 2;

    pub(super) fn new(segments: ScratchSegments, controls: ScratchControls) -> Self {
        Self(ManuallyDrop::new(ScratchResources { segments, controls, turn: Exclusive::default() }))
    }

    fn controls(&self) -> &ScratchControls {
        &self.0.controls
    }

    pub fn context(&self) -> &Context {
        self.controls().kernel.context()
    }

    /// One side of this rank's segment.
    pub(super) fn own_side(&self, side: usize) -> SpanMut<'_> {
        debug_assert!(side < 2);
        // SAFETY: a rank writes only the side that the barriers keep the others from.
        unsafe { self.0.segments.own() }.part(side * Self::SIDE_BYTES, Self::SIDE_BYTES)
    }

    /// Side 0 of `rank`'s segment. A job names side 0, and the kernel adds the offset of the side that is in use.
    pub(super) fn first_side_of(&self, rank: usize) -> Span<'_> {
        // SAFETY: jobs read only the side that the barriers keep its owner from.
        unsafe { self.0.segments.of(rank) }.part(0, Self::SIDE_BYTES)
    }

    fn side_word(&self) -> &AtomicU32 {
        let word = self.controls().side.span().as_mut_ptr().cast::<u32>();
        debug_assert!(word.is_aligned());
        // SAFETY: the page is aligned, starts as zeros, and is used only as this word.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// The side that is filled next.
    pub(super) fn side(&self) -> usize {
        self.side_word().load(Relaxed) as usize & 1
    }

    /// Waits for a `barrier` with the peers, and then changes sides.
    pub(super) async fn pass_barrier(&self, barrier: impl Future<Output = Result<()>>) -> Result<()> {
        // A peer may pass a barrier that fails here, and then reads the side that a graph would fill again.
        let guard = scopeguard::guard((), |()| self.fail());
        barrier.await?;
        scopeguard::ScopeGuard::into_inner(guard);
        self.side_word().fetch_xor(1, Release);
        Ok(())
    }

    /// From now on, kernels leave all the segments alone and give all-ones bytes.
    pub fn fail(&self) {
        self.side_word().store(KernelJob::FAILED, Release);
    }

    /// Has the later jobs on `stream` follow the side word as it is when the stream gets here.
    pub(super) fn fetch_side(&self, stream: Stream) -> Result<()> {
        self.controls()
            .kernel
            .launch(&KernelJob::copy_side(self.controls().side_on_device, self.fetched_side()), stream)
    }

    fn fetched_side(&self) -> SpanMut<'_> {
        // SAFETY: a communicator's calls use it one after another, on whatever streams.
        unsafe { self.controls().fetched_side.span() }
    }

    /// Launches `job`, which names side 0 of the segments, on the side that was last [fetched](Self::fetch_side).
    pub(super) fn launch(&self, job: KernelJob, side_use: SideUse, stream: Stream) -> Result<()> {
        let job = job.following(side_use, self.fetched_side().address() as u64, Self::SIDE_BYTES);
        self.controls().kernel.launch(&job, stream)
    }

    /// Keeps a collective that holds its thread apart from a send or a receive that another thread queues meanwhile.
    pub(super) fn turn(&self) -> &Exclusive<()> {
        &self.0.turn
    }

    /// Marks the end of the work that uses the segments, outside graphs.
    pub fn last_use(&self) -> &Event {
        &self.controls().last_use
    }
}

impl Drop for SharedScratch {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        cuda::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for ScratchResources {
    fn drop(&mut self) {
        // After an error the context runs nothing more.
        let _ = self.controls.last_use.wait(&|_| Ok(()));
    }
}
