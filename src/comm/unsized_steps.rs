//! The steps that calls on data of unknown length are made of. Each runs inside a call that has begun already.

use super::Communicator;
use super::buffer::sealed::{Read, Write};
use super::buffer::{Allocate, Buffer, View, ViewMut};
use super::prepared::Prepared;
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{Blocks, Call, Operation, Task};
use crate::{Error, ErrorKind, Result};

impl Communicator {
    /// Broadcasts the bytes of `source` from `root`, first their length and then the data. Returns them in a new
    /// buffer, in the same kind of memory as `like`.
    pub(super) fn broadcast_unsized<B: Allocate + ?Sized>(
        &self,
        call: Call,
        like: &B,
        source: View<'_>,
        root: usize,
    ) -> Result<B::Owned> {
        let mut len = [source.span.len()];
        let mut length = Prepared::in_place(Operation::Broadcast, self.world(), len.view_mut(), root)?;
        // The first step carries the whole call's fingerprint, so that a mismatch names the call that the user made.
        length.task.call = call;
        self.dispatcher.run(&length.task)?;
        drop(length);
        self.admit_lengths(call, Some((root, len[0])))?;

        let mut received = like.make(len[0])?;
        let mut data = Prepared::new(Operation::Broadcast, self.world(), source, received.view_mut(), root)?;
        data.task.call = data.task.call.with_label(call.label());
        self.dispatcher.run(&data.task)?;
        drop(data);
        Ok(received)
    }

    /// Tells each rank `r` how many elements `blocks[r]` has, and returns how many each rank will send to this one.
    pub(super) fn swap_counts(&self, call: Call, blocks: &[impl Buffer]) -> Result<Vec<usize>> {
        debug_assert_eq!(blocks.len(), self.ranks());
        let sent: Vec<_> = blocks.iter().map(element_count).collect();
        let mut counts = vec![0; blocks.len()];
        let pairs = sent.chunks(1).zip(counts.chunks_mut(1));
        let pairs = pairs.map(|(send, recv)| Blocks { send: Span::of(send), recv: SpanMut::of(recv) });
        let mut task = Task::listed(self.world(), call, pairs.collect());
        // All the blocks have one length, and in an all-to-all such blocks can share packets.
        task.operation = Operation::AllToAll;
        self.dispatcher.run(&task)?;
        drop(task);
        self.admit_lengths(call, counts.iter().copied().enumerate())?;
        Ok(counts)
    }

    /// Checks that this rank may allocate what its peers are about to send, and adds that to the statistics.
    ///
    /// Each of `counts` is a rank and its number of elements. If together they pass the limit, the rank that sends the
    /// most is blamed.
    pub(super) fn admit_lengths(&self, call: Call, counts: impl IntoIterator<Item = (usize, usize)>) -> Result<()> {
        let limit = self.dispatcher.engine().settings().max_bytes;
        let own = self.rank();
        let mut total: usize = 0;
        let mut largest = 0;
        let mut culprit = own;
        for (rank, count) in counts {
            if rank == own {
                continue;
            }
            let bytes = count.saturating_mul(call.unit().size);
            total = total.saturating_add(bytes);
            if bytes > largest || (bytes == largest && rank > culprit) {
                largest = bytes;
                culprit = rank;
            }
        }
        if total > limit {
            let predicate = format_args!(
                "sends {largest} of {total} bytes, over rank {own}'s limit of {limit} (NCCL_STUB_MAX_BYTES)"
            );
            return Err(Error::of_rank(ErrorKind::LimitExceeded, culprit, predicate));
        }
        if let Some(operation) = call.operation() {
            self.account.add_bytes(operation, total);
        }
        Ok(())
    }

    /// Runs one collective step. Each of `sends` and `receives` is a rank and the buffer that goes to it or comes from
    /// it. The ranks have told each other the lengths before.
    pub(super) fn exchange_step(
        &self,
        call: Call,
        sends: Vec<(usize, View<'_>)>,
        receives: Vec<(usize, ViewMut<'_>)>,
    ) -> Result<()> {
        let mut blocks = vec![Blocks::EMPTY; self.ranks()];
        for (to, view) in &sends {
            blocks[*to].send = view.span;
        }
        for (from, view) in &receives {
            blocks[*from].recv = view.span;
        }
        let mut task = Task::listed(self.world(), call, blocks);
        // All the buffers are on one stream, so any of them can name it.
        task.stream = if let Some((_, view)) = sends.first() {
            view.stream
        } else if let Some((_, view)) = receives.first() {
            view.stream
        } else {
            Stream::default()
        };
        self.dispatcher.run(&task)
    }
}

/// The number of elements in `buffer`. Elements of no size count as none here, and the call refuses them later.
pub(super) fn element_count(buffer: &(impl Read + ?Sized)) -> usize {
    let view = buffer.view();
    view.span.len().checked_div(view.unit.size).unwrap_or(0)
}
