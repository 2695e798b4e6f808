//! The device memory through which processes on one GPU pass their data: an area of each, which all have mapped.
//!
//! An area has two sides, which take turns. A rank fills one, meets its peers, and then reads that side of all of them.
//! A peer that comes to the next meeting has finished that reading, so one meeting for each piece is enough.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::Result;
use crate::cuda::{self, Context, DeviceMemory, Event, FoldKernel, IpcHandle, Job, PeerMemory, Pinned, SideUse};
use crate::memory::{SpanMut, Stream};

/// Jobs and graphs share it, and any thread may drop it.
pub(in crate::executor) struct Scratch(ManuallyDrop<Resources>);

pub(in crate::executor) struct Resources {
    /// By rank. This rank's own place stays empty.
    peers: Vec<Option<PeerMemory>>,
    own: DeviceMemory,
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
unsafe impl Sync for Resources {}

impl Scratch {
    pub(super) const SIDE_BYTES: usize = 32 << 20;

    pub(super) fn new(kernel: Arc<FoldKernel>, ranks: usize) -> Result<Self> {
        let context = &kernel.context().clone();
        let _entered = context.enter()?;
        let side = Pinned::new(size_of::<AtomicU32>())?;
        Ok(Self(ManuallyDrop::new(Resources {
            peers: (0..ranks).map(|_| None).collect(),
            own: DeviceMemory::new(context, 2 * Self::SIDE_BYTES)?,
            side_on_device: side.map(context)?,
            side,
            fetched_side: DeviceMemory::new(context, size_of::<AtomicU32>())?,
            kernel,
            last_use: Event::new(context)?,
        })))
    }

    pub(super) fn handle(&self) -> Result<IpcHandle> {
        self.own.export()
    }

    pub(super) fn has_mapped(&self, peer: usize) -> bool {
        self.peers[peer].is_some()
    }

    pub(super) fn map(&mut self, peer: usize, handle: IpcHandle) -> Result<()> {
        self.0.peers[peer] = Some(PeerMemory::open(self.context(), handle, 2 * Self::SIDE_BYTES)?);
        Ok(())
    }

    pub fn context(&self) -> &Context {
        self.kernel.context()
    }

    /// One side of `rank`'s area.
    pub(super) fn area(&self, rank: usize, side: usize) -> SpanMut<'_> {
        // SAFETY: a rank writes only its own area, on the side that the meetings keep the others from.
        let whole = unsafe { self.peers[rank].as_ref().map_or_else(|| self.own.span(), |peer| peer.span()) };
        whole.part(side * Self::SIDE_BYTES, Self::SIDE_BYTES)
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the page is aligned, starts as zeros, and is used only as this word.
        unsafe { AtomicU32::from_ptr(self.side.span().as_mut_ptr().cast()) }
    }

    /// The side that is filled next.
    pub(super) fn side(&self) -> usize {
        self.word().load(Relaxed) as usize & 1
    }

    /// Called after each meeting.
    pub(super) fn change_sides(&self) {
        self.word().fetch_xor(1, Release);
    }

    /// From now on, kernels leave all the areas alone and give all-ones bytes.
    pub(super) fn fail(&self) {
        self.word().store(Job::FAILED, Release);
    }

    /// Has the later jobs on `stream` follow the word as it is when the stream gets here.
    pub(super) fn fetch_side(&self, stream: Stream) -> Result<()> {
        self.kernel.launch(&Job::copy_side(self.side_on_device, self.fetched_side()), stream)
    }

    fn fetched_side(&self) -> SpanMut<'_> {
        // SAFETY: a communicator's calls use it one after another, on whatever streams.
        unsafe { self.fetched_side.span() }
    }

    /// `job` names side 0 of the areas.
    pub(super) fn launch(&self, job: Job, side_use: SideUse, stream: Stream) -> Result<()> {
        self.kernel.launch(&job.following(side_use, self.fetched_side().address() as u64, Self::SIDE_BYTES), stream)
    }

    /// Marks the end of the work that uses the areas, outside graphs.
    pub(super) fn last_use(&self) -> &Event {
        &self.last_use
    }
}

impl Deref for Scratch {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        &self.0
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
        let _ = self.last_use.wait(&|_| Ok(()));
    }
}
