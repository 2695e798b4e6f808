//! Takes a long send between processes on one GPU through the sender's [scratch](SharedScratch), a chunk at a time.
//!
//! Each rank's segment of the scratch has two halves, its *sides*. Every rank keeps a word that says which side is
//! filled next, and flips that word at each barrier. Slower ranks may still be reading the other side, for the last
//! collective.
//!
//! The two ends pass two barriers for each chunk: when the sender has filled its next side, and when the receiver has
//! read that side. Two flips leave both ends' words as they were, and the other side is never written. So the other
//! ranks need not know of the send.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::flags::{SendFlags, SharedFlags};
use super::scratch::SharedScratch;
use crate::Result;
use crate::cuda::{KernelJob, SideUse};
use crate::engine::{BufferSupply, Caller, Delivery, Engine, block_on};
use crate::memory::Stream;
use crate::operation::{Operation, Task};

/// A chunk fills one side. The last chunk of a send may be shorter.
const CHUNK_BYTES: usize = SharedScratch::SIDE_BYTES;

/// One end of such a send, in a queued call. Both ends are between the same two collectives, so they have flipped their
/// words equally often and agree on the side.
pub(in crate::executor) struct ScratchTransfer {
    task: Task<'static>,
    scratch: Arc<SharedScratch>,
    flags: Arc<SharedFlags>,
}

impl ScratchTransfer {
    pub(super) fn new(task: Task<'static>, scratch: Arc<SharedScratch>, flags: Arc<SharedFlags>) -> Self {
        Self { task, scratch, flags }
    }

    /// How many barriers the send takes. The stream waits at a gate for each, while the host passes the barrier.
    pub fn barrier_count(&self) -> usize {
        2 * self.task.bytes().div_ceil(CHUNK_BYTES)
    }

    /// Puts on `stream` what this end does before the barrier with this number. The sender copies a chunk in before the
    /// chunk's first barrier, and the receiver copies it out before the second.
    pub fn enqueue_before_barrier(&self, barrier: usize, stream: Stream) -> Result<()> {
        debug_assert!(barrier < self.barrier_count());
        let Self { task, scratch, .. } = self;
        let offset = barrier / 2 * CHUNK_BYTES;
        let is_first_of_chunk = barrier.is_multiple_of(2);
        // The side is known only when the stream gets here. So both copies name side 0, and the kernel moves that
        // address to the side that the fetched word selects.
        if task.operation == Operation::Send && is_first_of_chunk {
            let input = task.send.part(offset, CHUNK_BYTES);
            let destination = scratch.own_side(0).part(0, input.len());
            scratch.fetch_side(stream)?;
            scratch.launch(KernelJob::copy(input, &[destination]), SideUse::Fills, stream)?;
        } else if task.operation == Operation::Recv && !is_first_of_chunk {
            let output = task.recv.part(offset, CHUNK_BYTES);
            // `root` is the sender. The first barrier has flipped the word, so the side that the sender filled is now
            // the other side.
            let source = scratch.first_side_of(task.root).part(0, output.len());
            scratch.fetch_side(stream)?;
            scratch.launch(KernelJob::copy(source, &[output]), SideUse::ReadsOther, stream)?;
        }
        Ok(())
    }

    /// Returns when the other end has come to the same barrier of a matching call, and flips the side. It never calls
    /// the driver, which another thread may have locked while it waits for the stream that stands at this gate.
    pub fn barrier(&self, engine: &Engine) -> Result<()> {
        // The task keeps its fingerprint and loses its data, so the engine only compares the two ends' calls.
        let empty = self.task.relocated(|send| send.part(0, 0), |recv| recv.part(0, 0));
        let barrier = PairBarrier { flags: self.flags.of_transfer(&self.task) };
        block_on(self.scratch.pass_barrier(engine.advance(&[empty], Caller::Alone(None), Some(&barrier))))
    }

    pub fn scratch(&self) -> &SharedScratch {
        &self.scratch
    }
}

/// A barrier between the two ends. An ordinary send of no bytes would end without waiting for its receiver. So the
/// barrier poses as a [direct](Delivery::Direct) send, which the engine keeps waiting until the receiver has taken its
/// data. The receiver compares the two calls, and then sets a flag in place of taking anything.
struct PairBarrier<'a> {
    flags: &'a SendFlags,
}

impl BufferSupply for PairBarrier<'_> {
    fn begin(&self, task: &Task<'_>) -> Result<Delivery> {
        Ok(if task.operation == Operation::Send { Delivery::Direct } else { Delivery::Data })
    }

    fn is_taken(&self, _: &Task<'_>) -> bool {
        self.flags.receiver_has_arrived.load(SeqCst)
    }

    fn take_direct(&self, _: &Task<'_>) -> Result<Option<usize>> {
        self.flags.receiver_has_arrived.store(true, SeqCst);
        // The send is taken, and it fills none of the following receives.
        Ok(Some(0))
    }

    fn end(&self, task: &Task<'_>) -> Result<()> {
        if task.operation == Operation::Send {
            // The receiver sets the flag again only for the next barrier's send, which starts after this.
            self.flags.receiver_has_arrived.store(false, SeqCst);
        }
        Ok(())
    }
}
