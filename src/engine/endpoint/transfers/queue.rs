//! Moves a group's sends to one peer, or its receives from one, through their pipe in order.

use std::sync::MutexGuard;

use super::head::MessageHead;
use super::supply::{BufferSupply, Delivery};
use crate::engine::control::Control;
use crate::engine::endpoint::pipes::Pipes;
use crate::engine::transport::{LinkDirection, PipeEnd, PipeReader, Progress};
use crate::memory::Span;
use crate::operation::{Operation, Task};
use crate::{Error, ErrorKind, Result};

/// A group's transfers with one peer in one direction.
pub(super) struct TransferQueue<'a> {
    peer: usize,
    /// The transfers that are not done. The first is under way, and the fields from `head` on describe it.
    tasks: &'a [&'a Task<'a>],
    /// This queue's place among the calls that use the same peer and direction.
    place: u64,
    end: HeldEnd<'a>,
    head: MessageHead,
    /// How much of the data has gone through the pipe.
    data_moved: usize,
    /// What the supply answered when it was told that the transfer begins.
    form: Option<Delivery>,
}

/// The end of the pipe, which a queue holds from its turn until its last transfer is done.
enum HeldEnd<'a> {
    /// The pipe is not made yet, or another thread's call is using this direction.
    Awaited,
    Writer(MutexGuard<'a, PipeEnd>),
    Reader(MutexGuard<'a, PipeReader>),
}

/// Whether the point-to-point `task` sends or receives.
#[inline]
pub(super) fn direction_of(task: &Task<'_>) -> LinkDirection {
    if task.operation == Operation::Send { LinkDirection::Send } else { LinkDirection::Receive }
}

impl<'a> TransferQueue<'a> {
    pub fn new(peer: usize, tasks: &'a [&'a Task<'a>], place: u64) -> Self {
        debug_assert!(!tasks.is_empty());
        debug_assert!(tasks.iter().all(|task| task.root == peer && direction_of(task) == direction_of(tasks[0])));
        Self { peer, tasks, place, end: HeldEnd::Awaited, head: MessageHead::new(), data_moved: 0, form: None }
    }

    #[inline]
    pub fn peer(&self) -> usize {
        self.peer
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.tasks.is_empty()
    }

    /// The end of the pipe, once this queue holds it.
    pub fn pipe_end(&self) -> Option<&PipeEnd> {
        match &self.end {
            HeldEnd::Awaited => None,
            HeldEnd::Writer(writer) => Some(writer),
            HeldEnd::Reader(reader) => Some(reader.end()),
        }
    }

    /// A count that changes whenever bytes of the first transfer move, even within a record that is not yet whole.
    fn bytes_moved(&self) -> usize {
        self.head.moved() + self.data_moved + self.pipe_end().map_or(0, PipeEnd::uncounted)
    }

    /// Moves the first transfer on, and returns whether the queue moved or is stuck.
    pub fn advance(
        &mut self,
        control: &Control,
        pipes: &'a Pipes,
        supply: Option<&dyn BufferSupply>,
    ) -> Result<Progress> {
        let task = self.tasks[0];
        let has_taken_end = self.try_take_end(pipes);
        let moved_before = self.bytes_moved();
        let state = match direction_of(task) {
            LinkDirection::Send => self.send(task, supply)?,
            LinkDirection::Receive => self.receive(task, pipes, supply)?,
        };
        let has_moved = self.bytes_moved() != moved_before;
        // A peer that sleeps should copy its part of a long message while this rank copies the next.
        if has_moved && let Some(end) = self.pipe_end() {
            end.wake_peer();
        }
        if state == TransferState::Done {
            if let Some(supply) = supply {
                supply.end(task)?;
            }
            self.finish_first(control, pipes);
            return Ok(Progress::Moved);
        }
        Ok(Progress::moved_if(has_moved || has_taken_end))
    }

    /// Takes the end of the pipe if this queue's turn has come. Returns whether it has only now got the end.
    fn try_take_end(&mut self, pipes: &'a Pipes) -> bool {
        let HeldEnd::Awaited = self.end else { return false };
        let Some(pipe) = pipes.pipe(self.peer) else { return false };
        let direction = direction_of(self.tasks[0]);
        if !pipes.order(self.peer, direction).is_turn_of(self.place) {
            return false;
        }
        let end = match direction {
            LinkDirection::Send => pipe.writer().take_or_ask().map(HeldEnd::Writer),
            LinkDirection::Receive => pipe.reader().take_or_ask().map(HeldEnd::Reader),
        };
        let Some(end) = end else { return false };
        self.end = end;
        true
    }

    /// Removes the first transfer, which is done. After the last, the pipe goes to the next call.
    fn finish_first(&mut self, control: &Control, pipes: &Pipes) {
        let task = self.tasks[0];
        if task.call.is_on_nccl() {
            pipes.count_on_nccl(self.peer, task.call, direction_of(task));
        }
        self.tasks = &self.tasks[1..];
        self.form = None;
        self.head.clear();
        self.data_moved = 0;
        if self.is_done() {
            self.give_back_end(control, pipes, direction_of(task));
        }
    }

    fn give_back_end(&mut self, control: &Control, pipes: &Pipes, direction: LinkDirection) {
        let Some(pipe) = pipes.pipe(self.peer) else { return };
        match std::mem::replace(&mut self.end, HeldEnd::Awaited) {
            HeldEnd::Awaited => {}
            HeldEnd::Writer(writer) => pipe.writer().give_back(writer, &control.wakeup),
            HeldEnd::Reader(reader) => pipe.reader().give_back(reader, &control.wakeup),
        }
        let has_successor = pipes.order(self.peer, direction).leave();
        if has_successor {
            control.wakeup.wake();
        }
    }

    /// Writes as much of the send `task` as the pipe takes.
    fn send(&mut self, task: &Task<'a>, supply: Option<&dyn BufferSupply>) -> Result<TransferState> {
        let HeldEnd::Writer(writer) = &mut self.end else { return Ok(TransferState::UnderWay) };
        if !self.head.is_begun() {
            if let Some(supply) = supply {
                self.form = Some(supply.begin(task)?);
            }
            self.head.compose(task, self.form, writer);
        }
        let is_direct = self.form == Some(Delivery::Direct);
        let data = if is_direct { Span::EMPTY } else { task.send.part(self.data_moved, usize::MAX) };
        let head = self.head.unwritten();
        let written = writer.write(head, data);
        let data_written = written.saturating_sub(head.len());
        self.head.count_written(written - data_written);
        self.data_moved += data_written;
        debug_assert!(self.data_moved <= task.send.len());

        let has_data_left = match supply {
            Some(supply) if is_direct => !supply.is_taken(task),
            _ => self.data_moved != task.send.len(),
        };
        Ok(if self.head.is_through() && !has_data_left { TransferState::Done } else { TransferState::UnderWay })
    }

    /// Reads as much of the receive `task` as has arrived.
    fn receive(&mut self, task: &Task<'a>, pipes: &Pipes, supply: Option<&dyn BufferSupply>) -> Result<TransferState> {
        let HeldEnd::Reader(reader) = &mut self.end else { return Ok(TransferState::UnderWay) };
        self.head.read(task, reader, pipes.read_ahead_allowance())?;
        if !self.head.is_through() {
            return Ok(TransferState::UnderWay);
        }
        if self.head.is_direct() {
            self.receive_direct(task, supply)?;
            return Ok(TransferState::Done);
        }
        if self.form.is_none()
            && let Some(supply) = supply
        {
            self.form = Some(supply.begin(task)?);
        }
        let rest = task.recv.part(self.data_moved, usize::MAX);
        if !rest.is_empty() {
            self.data_moved += reader.read(rest, pipes.read_ahead_allowance());
        }
        debug_assert!(self.data_moved <= task.recv.len());
        Ok(if self.data_moved == task.recv.len() { TransferState::Done } else { TransferState::UnderWay })
    }

    /// Has the supply take the data of a direct send, and skips the further receives that this data fills.
    fn receive_direct(&mut self, task: &Task<'a>, supply: Option<&dyn BufferSupply>) -> Result<()> {
        let also_filled = match supply {
            Some(supply) => supply.take_direct(task)?,
            None => None,
        };
        let Some(also_filled) = also_filled else {
            return Err(Error::of_rank(
                ErrorKind::Protocol,
                self.peer,
                "offered a direct send that this rank cannot read",
            ));
        };
        debug_assert!(also_filled < self.tasks.len());
        self.tasks = &self.tasks[also_filled..];
        Ok(())
    }
}

/// Where a queue's first transfer stands after an attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TransferState {
    UnderWay,
    Done,
}
