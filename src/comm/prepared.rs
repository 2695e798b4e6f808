//! Turns a call's buffers into a checked task.

use super::buffer::{Guard, View, ViewMut};
use super::reducer::sealed::Reduce;
use crate::memory::SpanMut;
use crate::operation::{Blocks, Operation, Reduction, Task, Unit, World};
use crate::{Error, Op, Result};

/// A checked task, with the guards of its buffers.
pub(super) struct Prepared<'a> {
    pub task: Task<'a>,
    /// The guards of the send and the receive buffer, which must live until the task has run or is on its stream.
    pub guards: [Option<Box<dyn Guard + 'a>>; 2],
}

impl<'a> Prepared<'a> {
    /// Checks that a call's two buffers go together, and has `build` make the task from their spans.
    #[inline(always)]
    pub fn with(
        operation: Operation,
        send: View<'a>,
        recv: ViewMut<'a>,
        build: impl FnOnce(Unit, Blocks<'a>) -> Result<Task<'a>>,
    ) -> Result<Self> {
        if send.unit != recv.unit {
            let why = format_args!("the send buffer holds {} but the receive buffer {}", send.unit, recv.unit);
            return Err(refusal(operation, why));
        }
        // A call's fingerprint has 32 bits for the size of an element.
        if !(1..=u32::MAX as usize).contains(&send.unit.size) {
            let why = format_args!("an element has {} bytes: expected at least 1, and under 4 GiB", send.unit.size);
            return Err(refusal(operation, why));
        }
        let mut task = build(send.unit, Blocks { send: send.span, recv: recv.span })?;
        if task.send.on_device() && task.recv.on_device() && send.stream != recv.stream {
            return Err(refusal(operation, format_args!("the send and receive buffers are on different streams")));
        }
        task.stream = if task.recv.on_device() { recv.stream } else { send.stream };
        Ok(Self { task, guards: [send.guard, recv.guard] })
    }

    /// Prepares a call with a buffer to send and a buffer to receive. `root` is the peer of a send, and is 0 for an
    /// operation that has no root.
    #[inline(always)]
    pub fn new(operation: Operation, world: World, send: View<'a>, recv: ViewMut<'a>, root: usize) -> Result<Self> {
        Self::with(
            operation,
            send,
            recv,
            #[inline(always)]
            |unit, buffers| Task::new(operation, world, unit, buffers, root),
        )
    }

    /// Prepares a call with one buffer, which it may write.
    #[inline(always)]
    pub fn in_place(operation: Operation, world: World, buffer: ViewMut<'a>, root: usize) -> Result<Self> {
        Self::with(
            operation,
            buffer.with_span(*buffer.span),
            buffer,
            #[inline(always)]
            |unit, buffers| Task::in_place(operation, world, unit, buffers.recv, root),
        )
    }

    /// Gives a reduction over elements of type `T` its built-in operator.
    #[inline(always)]
    pub fn reducing<T>(mut self, op: Op) -> Result<Self>
    where
        Op: Reduce<T>,
    {
        self.task.call = self.task.call.flattened(<Op as Reduce<T>>::LANE);
        self.task.reduce_with(Reduction::BuiltIn(op))?;
        Ok(self)
    }

    /// Prepares a send of `buffer` to `peer`.
    pub fn send(world: World, buffer: View<'a>, peer: usize) -> Result<Self> {
        let nothing = buffer.with_span(SpanMut::EMPTY);
        Self::new(Operation::Send, world, buffer, nothing, peer)
    }

    /// Prepares a call with two buffers, in which the block of rank `r` has `counts[r]` elements.
    pub fn counted(
        operation: Operation,
        world: World,
        send: View<'a>,
        recv: ViewMut<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        Self::with(operation, send, recv, |unit, buffers| Task::counted(operation, world, unit, buffers, counts))
    }

    /// Prepares a call with one buffer, in which the block of rank `r` has `counts[r]` elements.
    pub fn counted_in_place(operation: Operation, world: World, buffer: ViewMut<'a>, counts: &[usize]) -> Result<Self> {
        Self::with(operation, buffer.with_span(*buffer.span), buffer, |unit, buffers| {
            Task::counted_in_place(operation, world, unit, buffers.recv, counts)
        })
    }
}

#[inline]
fn refusal(operation: Operation, why: std::fmt::Arguments<'_>) -> Error {
    Error::argument(format_args!("{operation}: {why}"))
}
