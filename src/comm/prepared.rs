//! Turns a call's buffers into a checked task.

use super::buffer::{Guard, View, ViewMut};
use super::reducer::sealed::Reduce;
use crate::memory::SpanMut;
use crate::operation::{Blocks, Operation, Reduction, Task, Unit, World};
use crate::{Error, Op, Result};

/// A task, and what must be kept until it has run or is on its stream.
pub(super) struct Prepared<'a> {
    pub task: Task<'a>,
    pub guards: [Option<Box<dyn Guard + 'a>>; 2],
}

impl<'a> Prepared<'a> {
    /// A call with two buffers, from whose spans `build` makes the task.
    #[inline(always)]
    pub fn with(
        operation: Operation,
        send: View<'a>,
        recv: ViewMut<'a>,
        build: impl FnOnce(Unit, Blocks<'a>) -> Result<Task<'a>>,
    ) -> Result<Self> {
        let refuse = |why: std::fmt::Arguments<'_>| Err(Error::argument(format_args!("{operation}: {why}")));
        if send.unit != recv.unit {
            return refuse(format_args!("the send buffer holds {} but the receive buffer {}", send.unit, recv.unit));
        }
        if !(1..=u32::MAX as usize).contains(&send.unit.size) {
            return refuse(format_args!(
                "an element has {} bytes: expected at least 1, and under 4 GiB",
                send.unit.size
            ));
        }
        let mut task = build(send.unit, Blocks { send: send.span, recv: recv.span })?;
        if task.send.on_device() && task.recv.on_device() && send.stream != recv.stream {
            return refuse(format_args!("the send and receive buffers are on different streams"));
        }
        task.stream = if task.recv.on_device() { recv.stream } else { send.stream };
        Ok(Self { task, guards: [send.guard, recv.guard] })
    }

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

    /// A call with one buffer, which it may write.
    #[inline(always)]
    pub fn in_place(operation: Operation, world: World, buffer: ViewMut<'a>, root: usize) -> Result<Self> {
        Self::with(
            operation,
            buffer.twin(*buffer.span),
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
        self.task.reduce_with(Reduction::BuiltIn(op)).map(|()| self)
    }

    pub fn send(world: World, buffer: View<'a>, peer: usize) -> Result<Self> {
        let nothing = buffer.twin(SpanMut::EMPTY);
        Self::new(Operation::Send, world, buffer, nothing, peer)
    }

    pub fn counted(
        operation: Operation,
        world: World,
        send: View<'a>,
        recv: ViewMut<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        Self::with(operation, send, recv, |unit, buffers| Task::counted(operation, world, unit, buffers, counts))
    }

    pub fn counted_in_place(operation: Operation, world: World, buffer: ViewMut<'a>, counts: &[usize]) -> Result<Self> {
        Self::with(operation, buffer.twin(*buffer.span), buffer, |unit, buffers| {
            Task::counted_in_place(operation, world, unit, buffers.recv, counts)
        })
    }
}
