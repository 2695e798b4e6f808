//! Takes a long send between processes through the sender's [scratch](Scratch), a piece at a time.
//!
//! The two ends meet twice for each piece: when the sender has filled the side that no collective is reading, and when
//! the receiver has read it. So that side is free again when the send ends, and the other ranks need not know of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::board::{Board, Lane};
use super::lanes::lane_of;
use super::scratch::Scratch;
use crate::Result;
use crate::cuda::{Job, SideUse};
use crate::engine::{Caller, Engine, Form, Supply, block_on};
use crate::memory::Stream;
use crate::operation::{Operation, Task};

const PIECE: usize = Scratch::SIDE_BYTES;

/// One end of it, which is queued. Both ends are between the same two collectives, and so agree on the side.
pub(in crate::executor) struct Handover {
    task: Task<'static>,
    scratch: Arc<Scratch>,
    board: Arc<Board>,
}

impl Handover {
    pub(super) fn new(task: Task<'static>, scratch: Arc<Scratch>, board: Arc<Board>) -> Self {
        Self { task, scratch, board }
    }

    pub fn meetings(&self) -> usize {
        2 * self.task.bytes().div_ceil(PIECE)
    }

    /// Puts on `stream` what this end does before the meeting with this number.
    pub fn prepare(&self, meeting: usize, stream: Stream) -> Result<()> {
        let Self { task, scratch, .. } = self;
        let offset = meeting / 2 * PIECE;
        let is_first_of_piece = meeting.is_multiple_of(2);
        match (task.operation, is_first_of_piece) {
            (Operation::Send, true) => {
                let input = task.send.part(offset, PIECE);
                scratch.fetch_side(stream)?;
                scratch.launch(Job::copy(input, &[scratch.own_area(0).part(0, input.len())]), SideUse::Fills, stream)
            }
            (Operation::Recv, false) => {
                let output = task.recv.part(offset, PIECE);
                let filled = scratch.area(task.root).part(0, output.len());
                scratch.fetch_side(stream)?;
                scratch.launch(Job::copy(filled, &[output]), SideUse::ReadsOther, stream)
            }
            _ => Ok(()),
        }
    }

    /// Returns when the other end has come to the same meeting of a matching call. It never calls the driver.
    pub fn meet(&self, engine: &Engine) -> Result<()> {
        let empty = self.task.relocated(|send| send.part(0, 0), |recv| recv.part(0, 0));
        let meeting = Meeting(lane_of(&self.board, &self.task));
        block_on(self.scratch.meet(engine.advance(&[empty], Caller::Alone(None), Some(&meeting))))
    }

    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }
}

/// To the engine it is a loan of nothing, so the send waits until its receive has compared their calls.
struct Meeting<'a>(&'a Lane);

impl Supply for Meeting<'_> {
    fn begin(&self, task: &Task<'_>) -> Result<Form> {
        Ok(if task.operation == Operation::Send { Form::Loan } else { Form::Data })
    }

    fn is_returned(&self, _: &Task<'_>) -> bool {
        self.0.has_met.load(SeqCst)
    }

    fn borrow(&self, _: &Task<'_>) -> Result<Option<usize>> {
        self.0.has_met.store(true, SeqCst);
        Ok(Some(0))
    }

    fn end(&self, task: &Task<'_>) -> Result<()> {
        if task.operation == Operation::Send {
            self.0.has_met.store(false, SeqCst);
        }
        Ok(())
    }
}
