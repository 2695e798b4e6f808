//! One attempt at a step's transfers, which moves what can be moved and never waits.

use super::{Exchange, ListedReceive, ListedSend, ReceiveMode};
use crate::engine::endpoint::notes::OvertakenSend;
use crate::engine::endpoint::peers::Peers;
use crate::engine::transport::{Fault, Progress};
use crate::operation::{Call, Note};
use crate::{Error, ErrorKind, Result};

/// A rank that no peer has.
const NO_PEER: usize = usize::MAX;

impl Exchange<'_> {
    /// Moves each transfer on by at most one message. The step is done when only transfers with slack are left.
    #[inline]
    pub(super) fn advance(&mut self) -> Result<Progress> {
        let mut has_moved = false;
        let mut is_step_done = true;

        // A link keeps its messages in order, so an unfinished transfer holds up those behind it with the same peer.
        let mut busy_peer = NO_PEER;
        for index in 0..self.sends.len() {
            let ListedSend { peer, is_done, .. } = self.sends[index];
            if !is_done && peer != busy_peer {
                has_moved |= self.advance_send(index) != Progress::Stuck;
            }
            if let ListedSend { is_done: false, slack, .. } = self.sends[index] {
                is_step_done = is_step_done && slack > 0;
                busy_peer = peer;
            }
        }

        let mut busy_peer = NO_PEER;
        for index in 0..self.receives.len() {
            let ListedReceive { peer, is_done, .. } = self.receives[index];
            if !is_done && peer != busy_peer {
                has_moved |= self.advance_receive(index)? != Progress::Stuck;
            }
            if let ListedReceive { is_done: false, slack, .. } = self.receives[index] {
                is_step_done = is_step_done && slack > 0;
                busy_peer = peer;
            }
        }

        self.peers.owes_wakes |= has_moved;
        Ok(if is_step_done { Progress::Done } else { Progress::moved_if(has_moved) })
    }

    /// Tries to send the next piece of the send at `index`, and returns how far that piece got.
    #[inline]
    fn advance_send(&mut self, index: usize) -> Progress {
        let send = &mut self.sends[index];
        debug_assert!(!send.is_done);
        let piece = send.rest.part(0, send.piece);
        let after_piece = send.rest.part(send.piece, usize::MAX);
        let progress = self.peers.links[send.peer].send(&send.call, piece);
        if progress == Progress::Done {
            send.rest = after_piece;
            send.is_done = after_piece.is_empty();
        }
        progress
    }

    /// Tries to take the next piece of the receive at `index`, and returns whether it moved or is stuck.
    #[inline]
    fn advance_receive(&mut self, index: usize) -> Result<Progress> {
        debug_assert!(!self.receives[index].is_done);
        let ListedReceive { peer, call, rest, piece, mode, .. } = self.receives[index];
        let destination = rest.part(0, piece);
        let expected_len = if mode == ReceiveMode::LeaveInLink { piece } else { destination.len() };
        // In the other modes the destination may not be written yet, or at all.
        let free_destination = if mode == ReceiveMode::Copy { Some(destination) } else { None };

        let link = &mut self.peers.links[peer];
        let arrived_before = link.arrived();
        let message = match link.peek(&call, expected_len, free_destination) {
            Ok(Some(message)) => message,
            Ok(None) => return Ok(Progress::moved_if(link.arrived() != arrived_before)),
            Err(fault) => return Err(broke_protocol(peer, &fault)),
        };
        if message.call != call || message.data.len() != expected_len {
            let found = message.call;
            self.take_unexpected(peer, call, found)?;
            return Ok(Progress::Moved);
        }

        let receive = &mut self.receives[index];
        match mode {
            ReceiveMode::LeaveInLink => receive.is_done = true,
            ReceiveMode::LeaveInLinkOrCopy if self.sends.iter().all(|send| send.is_done || send.peer != peer) => {
                receive.mode = ReceiveMode::LeaveInLink;
                receive.is_done = true;
            }
            // The send has yet to take the bytes that this piece would overwrite.
            ReceiveMode::CopyBehindSend(send) if self.sends[send as usize].rest.len() >= rest.len() => {
                return Ok(Progress::Stuck);
            }
            ReceiveMode::CopyBehindSend(_) | ReceiveMode::Copy | ReceiveMode::LeaveInLinkOrCopy => {
                destination.copy_from(message.data);
                link.release();
                receive.rest = rest.part(expected_len, usize::MAX);
                receive.is_done = receive.rest.is_empty();
            }
        }
        Ok(Progress::Moved)
    }

    /// Deals with a message from `peer` that is not the expected one. A note is taken in and released, and any other
    /// message shows that the ranks' calls disagree.
    #[cold]
    fn take_unexpected(&mut self, peer: usize, expected: Call, found: Call) -> Result<()> {
        let Peers { links, notes, .. } = &mut *self.peers;
        match found.note() {
            None => return Err(Error::mismatch((self.world.rank, expected.counterpart()), (peer, found))),
            Some(Note::Sent { last, count }) if !self.pipes.has_received(peer, count) => {
                notes.set_overtaken_send(OvertakenSend { peer, call: last });
            }
            Some(note) => notes.hear(peer, note, *links[peer].peeked(), self.number),
        }
        links[peer].release();
        Ok(())
    }
}

#[cold]
fn broke_protocol(peer: usize, Fault::Oversized(len): &Fault) -> Error {
    Error::of_rank(ErrorKind::Protocol, peer, format_args!("sent a message of {len} bytes, which is over the limit"))
}
