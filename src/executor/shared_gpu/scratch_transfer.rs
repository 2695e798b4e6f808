//! Takes a long send between processes through the sender's [scratch](SharedScratch), a chunk at a time.
//!
//! The two ends pass two barriers a chunk: when the sender has filled the side that no collective is reading, and when
//! the receiver has read it. So that side is free again when the send ends, and the other ranks need not know of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::flags::{SendFlags, SharedFlags};
use super::scratch::SharedScratch;
use crate::Result;
use crate::cuda::{KernelJob, SideUse};
use crate::engine::{BufferSupply, Caller, Delivery, Engine, block_on};
use crate::memory::Stream;
use crate::operation::{Operation, Task};

const CHUNK_BYTES: usize = SharedScratch::SIDE_BYTES;

/// One end of such a send, in a queued call. Both ends are between the same two collectives, and so agree on the side.
pub(in crate::executor) struct ScratchTransfer {
    task: Task<'static>,
    scratch: Arc<SharedScratch>,
    flags: Arc<SharedFlags>,
}

impl ScratchTransfer {
    pub(super) fn new(task: Task<'static>, scratch: Arc<SharedScratch>, flags: Arc<SharedFlags>) -> Self {
        Self { task, scratch, flags }
    }

    pub fn barrier_count(&self) -> usize {
        2 * self.task.bytes().div_ceil(CHUNK_BYTES)
    }

    /// Puts on `stream` what this end does before the barrier with this number.
    pub fn enqueue_before_barrier(&self, barrier: usize, stream: Stream) -> Result<()> {
        debug_assert!(barrier < self.barrier_count());
        let Self { task, scratch, .. } = self;
        let offset = barrier / 2 * CHUNK_BYTES;
        let is_first_of_chunk = barrier.is_multiple_of(2);
        if task.operation == Operation::Send && is_first_of_chunk {
            let input = task.send.part(offset, CHUNK_BYTES);
            let destination = scratch.own_side(0).part(0, input.len());
            scratch.fetch_side(stream)?;
            scratch.launch(KernelJob::copy(input, &[destination]), SideUse::Fills, stream)?;
        } else if task.operation == Operation::Recv && !is_first_of_chunk {
            let output = task.recv.part(offset, CHUNK_BYTES);
            let source = scratch.first_side_of(task.root).part(0, output.len());
            scratch.fetch_side(stream)?;
            scratch.launch(KernelJob::copy(source, &[output]), SideUse::ReadsOther, stream)?;
        }
        Ok(())
    }

    /// Returns when the other end has come to the same barrier of a matching call. It never calls the driver.
    pub fn barrier(&self, engine: &Engine) -> Result<()> {
        let empty = self.task.relocated(|send| send.part(0, 0), |recv| recv.part(0, 0));
        let barrier = PairBarrier { flags: self.flags.of_transfer(&self.task) };
        block_on(self.scratch.pass_barrier(engine.advance(&[empty], Caller::Alone(None), Some(&barrier))))
    }

    pub fn scratch(&self) -> &SharedScratch {
        &self.scratch
    }
}

/// A barrier between the two ends. To the engine it is a direct send of no bytes, so
/// the send waits until its receive has compared their calls.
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
        Ok(Some(0))
    }

    fn end(&self, task: &Task<'_>) -> Result<()> {
        if task.operation == Operation::Send {
            self.flags.receiver_has_arrived.store(false, SeqCst);
        }
        Ok(())
    }
}
