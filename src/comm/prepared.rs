//! Turns a call's buffers into a checked task.

use super::buffer::{Guard, View};
use crate::memory::Span;
use crate::operation::Operation;
use crate::operation::{self, Task, World};
use crate::{Error, Result};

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
        recv: View<'a>,
        build: impl FnOnce(crate::operation::Unit, Span, Span) -> Result<Task<'a>>,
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
        let mut task = build(send.unit, send.span, recv.span)?;
        if task.send.on_device() && task.recv.on_device() && send.stream != recv.stream {
            return refuse(format_args!("the send and receive buffers are on different streams"));
        }
        task.stream = if task.recv.on_device() && recv.span.on_device() { recv.stream } else { send.stream };
        Ok(Self { task, guards: [send.guard, recv.guard] })
    }

    #[inline(always)]
    pub fn new(operation: Operation, world: World, send: View<'a>, recv: View<'a>, root: usize) -> Result<Self> {
        Self::with(
            operation,
            send,
            recv,
            #[inline(always)]
            |unit, send, recv| Task::new(operation, world, unit, send, recv, root),
        )
    }

    /// A call with one buffer.
    #[inline(always)]
    pub fn single(operation: Operation, world: World, buffer: View<'a>, root: usize) -> Result<Self> {
        use Operation::*;
        Self::with(
            operation,
            buffer.twin(),
            buffer,
            #[inline(always)]
            |unit, whole, _| {
                let own = || {
                    let block = operation::equal_block(whole, world, unit).map_err(|error| error.context(operation))?;
                    Ok::<_, Error>(whole.part(world.rank * block, block))
                };
                let (send, recv) = match operation {
                    AllGather | Gather => (own()?, whole),
                    ReduceScatter | Scatter => (whole, own()?),
                    _ => (whole, whole),
                };
                Task::new(operation, world, unit, send, recv, root)
            },
        )
    }

    pub fn counted(
        operation: Operation,
        world: World,
        send: View<'a>,
        recv: View<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        Self::with(operation, send, recv, |unit, send, recv| Task::counted(operation, world, unit, send, recv, counts))
    }

    pub fn counted_in_place(operation: Operation, world: World, buffer: View<'a>, counts: &[usize]) -> Result<Self> {
        Self::with(operation, buffer.twin(), buffer, |unit, whole, _| {
            let own = operation::packed("whole", whole, world, unit, counts)
                .map_err(|error| error.context(operation))?[world.rank];
            let (send, recv) = if operation == Operation::AllGatherV { (own, whole) } else { (whole, own) };
            Task::counted(operation, world, unit, send, recv, counts)
        })
    }
}

impl View<'_> {
    /// The same memory, for the other side of an in-place call.
    #[inline]
    fn twin<'b>(&self) -> View<'b> {
        View { span: self.span, unit: self.unit, stream: self.stream, guard: None }
    }
}
