//! The device memory through which processes on one GPU pass their data: an area of each, which all have mapped.
//!
//! An area has two sides, which take turns. A rank fills one, meets its peers, and then reads that side of all of them.
//! A peer that comes to the next meeting has finished that reading, so one meeting for each piece is enough.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::areas::{AREA_BYTES, Areas};
use crate::Result;
use crate::cuda::{self, Context, DeviceMemory, Event, FoldKernel, Job, Pinned, SideUse};
use crate::memory::{Span, SpanMut, Stream};
use crate::os::Exclusive;

/// Jobs and graphs share it, and any thread may drop it.
pub(in crate::executor) struct Scratch(ManuallyDrop<Resources>);

struct Resources {
    areas: Areas,
    controls: Controls,
    turn: Exclusive<()>,
}

/// What the scratch needs beside the areas. Freeing it waits for the device, so drop it through [`cuda::release`].
pub(super) struct Controls {
    /// Starts with the word that says which side is filled next. The kernel reads it, so that a graph can be replayed
    /// on either side. The host changes it only while a gate or its own wait keeps the stream from those kernels.
    side: Pinned,
    side_on_device: u64,
    /// The word as the stream last [fetched](Scratch::fetch_side) it.
    fetched_side: DeviceMemory,
    kernel: Arc<FoldKernel>,
    last_use: Event,
}

// SAFETY: the page is pinned before the value is shared, and is then reached only as the atomic word.
unsafe impl Sync for Controls {}

impl Controls {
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

impl Scratch {
    pub(super) const SIDE_BYTES: usize = AREA_BYTES / 2;

    pub(super) fn new(areas: Areas, controls: Controls) -> Self {
        Self(ManuallyDrop::new(Resources { areas, controls, turn: Exclusive::default() }))
    }

    fn controls(&self) -> &Controls {
        &self.0.controls
    }

    pub fn context(&self) -> &Context {
        self.controls().kernel.context()
    }

    /// One side of this rank's area.
    pub(super) fn own_area(&self, side: usize) -> SpanMut<'_> {
        // SAFETY: a rank writes only the side that the meetings keep the others from.
        unsafe { self.0.areas.own() }.part(side * Self::SIDE_BYTES, Self::SIDE_BYTES)
    }

    /// Side 0 of `rank`'s area, as a job names it.
    pub(super) fn area(&self, rank: usize) -> Span<'_> {
        // SAFETY: jobs read only the side that the meetings keep its owner from.
        unsafe { self.0.areas.of(rank) }.part(0, Self::SIDE_BYTES)
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the page is aligned, starts as zeros, and is used only as this word.
        unsafe { AtomicU32::from_ptr(self.controls().side.span().as_mut_ptr().cast()) }
    }

    /// The side that is filled next.
    pub(super) fn side(&self) -> usize {
        self.word().load(Relaxed) as usize & 1
    }

    /// Waits for a `meeting` with the peers, and then changes sides.
    pub(super) async fn meet(&self, meeting: impl Future<Output = Result<()>>) -> Result<()> {
        // A peer may pass a meeting that fails here, and then reads the side that a graph would fill again.
        let guard = scopeguard::guard((), |()| self.fail());
        meeting.await?;
        scopeguard::ScopeGuard::into_inner(guard);
        self.word().fetch_xor(1, Release);
        Ok(())
    }

    /// From now on, kernels leave all the areas alone and give all-ones bytes.
    pub fn fail(&self) {
        self.word().store(Job::FAILED, Release);
    }

    /// Has the later jobs on `stream` follow the word as it is when the stream gets here.
    pub(super) fn fetch_side(&self, stream: Stream) -> Result<()> {
        self.controls().kernel.launch(&Job::copy_side(self.controls().side_on_device, self.fetched_side()), stream)
    }

    fn fetched_side(&self) -> SpanMut<'_> {
        // SAFETY: a communicator's calls use it one after another, on whatever streams.
        unsafe { self.controls().fetched_side.span() }
    }

    /// `job` names side 0 of the areas.
    pub(super) fn launch(&self, job: Job, side_use: SideUse, stream: Stream) -> Result<()> {
        let job = job.following(side_use, self.fetched_side().address() as u64, Self::SIDE_BYTES);
        self.controls().kernel.launch(&job, stream)
    }

    /// Keeps a collective that holds its thread apart from a send or a receive that another thread queues meanwhile.
    pub(super) fn turn(&self) -> &Exclusive<()> {
        &self.0.turn
    }

    /// Marks the end of the work that uses the areas, outside graphs.
    pub fn last_use(&self) -> &Event {
        &self.controls().last_use
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        cuda::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // After an error the context runs nothing more.
        let _ = self.controls.last_use.wait(&|_| Ok(()));
    }
}
