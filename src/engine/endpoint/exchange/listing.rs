//! Lists the sends and receives of a step. Nothing moves until the step is [completed](Exchange::complete).
//!
//! Both ranks cut a transfer into pieces by the same rule, so each way to send has its own way to receive:
//!
//! | Send | Receive |
//! |---|---|
//! | `send` | `receive` |
//! | `send_whole` | `receive_in_link` |
//! | `start_send` | `start_receive` or `start_receive_in_link` |

use super::{Exchange, ListedReceive, ListedSend, ReceiveMode};
use crate::engine::plan::even_cut;
use crate::memory::{Span, SpanMut};
use crate::operation::{Call, LabelHash, Note};

impl<'a> Exchange<'a> {
    /// Lists `data` to be sent. Sends to one peer must be listed next to each other, and go in order.
    #[inline]
    pub fn send(&mut self, peer: usize, call: Call, data: Span<'a>) {
        self.list_notes_and_send(peer, call, data, self.piece_of(peer, call, data.len()));
    }

    /// Lists a receive of what the peer [sends](Self::send). If the last send listed is from the very same span, each
    /// piece is sent before it is overwritten.
    #[inline]
    pub fn receive(&mut self, peer: usize, call: Call, into: SpanMut<'a>) {
        let mode = match self.sends.last() {
            Some(last) if last.rest == *into && !into.is_empty() => {
                ReceiveMode::CopyBehindSend(self.sends.len() as u32 - 1)
            }
            _ => ReceiveMode::Copy,
        };
        let piece = self.piece_of(peer, call, into.len());
        self.receives.push(ListedReceive { peer, call, rest: into, piece, mode, slack: 0, is_done: false });
    }

    /// Lists a send of at most one piece as a single message, which the peer can
    /// [receive in the link](Self::receive_in_link).
    #[inline]
    pub fn send_whole(&mut self, peer: usize, call: Call, data: Span<'a>) {
        debug_assert!(data.len() <= self.longest_piece(peer), "the data does not fit in one message");
        self.list_notes_and_send(peer, call, data, self.longest_piece(peer));
    }

    /// Lists a receive of the `len` bytes that the peer [sends whole](Self::send_whole). They are not copied, and
    /// [`message_from`](Self::message_from) shows them where they arrived.
    #[inline]
    pub fn receive_in_link(&mut self, peer: usize, call: Call, len: usize) {
        debug_assert!(len <= self.longest_piece(peer), "the data does not fit in one message");
        self.receives.push(ListedReceive {
            peer,
            call,
            rest: SpanMut::EMPTY,
            piece: len,
            mode: ReceiveMode::LeaveInLink,
            slack: 0,
            is_done: false,
        });
    }

    /// Lists a send that may go on through `slack` more steps. Transfers that are *started* may be listed in any order:
    /// each takes its turn after the others with its peer.
    pub fn start_send(&mut self, peer: usize, call: Call, data: Span<'a>, slack: usize) {
        debug_assert!(u16::try_from(slack).is_ok());
        let first_new = self.sends.len();
        self.list_notes_and_send(peer, call, data, even_cut(data.len(), self.longest_piece(peer), 1));
        // Notes may have been listed ahead of the send, and they take their turns as it does.
        for index in first_new..self.sends.len() {
            self.sends[index].slack = slack as u16;
            move_last_behind(&mut self.sends[..=index], |send| send.peer == peer);
        }
    }

    /// Lists the receive of a send that the peer [starts](Self::start_send) in the same step.
    pub fn start_receive(&mut self, peer: usize, call: Call, into: SpanMut<'a>, slack: usize) {
        self.list_started_receive(peer, call, into, slack, ReceiveMode::Copy);
    }

    /// Like [`start_receive`](Self::start_receive), for a step's last receive from `peer`. The message is left in the
    /// link if it can be, and [`message_left_in_link`](Self::message_left_in_link) tells whether it was.
    pub fn start_receive_in_link(&mut self, peer: usize, call: Call, into: SpanMut<'a>) {
        // A link that is not in shared memory would only copy the message to a buffer of its own.
        let may_stay_in_link = into.len() <= self.longest_piece(peer) && self.peers.trades_with(peer);
        let mode = if may_stay_in_link { ReceiveMode::LeaveInLinkOrCopy } else { ReceiveMode::Copy };
        self.list_started_receive(peer, call, into, 0, mode);
    }

    fn list_started_receive(&mut self, peer: usize, call: Call, into: SpanMut<'a>, slack: usize, mode: ReceiveMode) {
        debug_assert!(u16::try_from(slack).is_ok());
        let piece = even_cut(into.len(), self.longest_piece(peer), 1);
        self.receives.push(ListedReceive { peer, call, rest: into, piece, mode, slack: slack as u16, is_done: false });
        move_last_behind(&mut self.receives, |receive| receive.peer == peer);
    }

    /// The length of the pieces in which `total` bytes of `call` travel to or from `peer`.
    #[inline]
    fn piece_of(&self, peer: usize, call: Call, total: usize) -> usize {
        if self.plan.fills_links(call) {
            even_cut(total, self.longest_piece(peer), 1)
        } else {
            self.plan.piece_of(call, total).min(self.longest_piece(peer))
        }
    }

    /// The longest message that the link to `peer` takes.
    #[inline]
    fn longest_piece(&self, peer: usize) -> usize {
        self.peers.links[peer].piece()
    }

    #[inline]
    fn list_notes_and_send(&mut self, peer: usize, call: Call, data: Span<'a>, piece: usize) {
        #[cfg(test)]
        {
            self.peers.traffic.messages += data.len().div_ceil(piece).max(1);
            self.peers.traffic.bytes += data.len();
        }
        if self.peers.notes.are_due(peer, &call, self.number) {
            self.list_notes(peer, call);
        }
        self.list_send(peer, call, data, piece);
    }

    #[inline]
    fn list_send(&mut self, peer: usize, call: Call, data: Span<'a>, piece: usize) {
        debug_assert_ne!(peer, self.world.rank, "a rank has no link to itself");
        debug_assert!(piece > 0 || data.is_empty(), "the send would never end");
        self.sends.push(ListedSend { peer, call, rest: data, piece, slack: 0, is_done: false });
    }

    /// Lists the notes that go ahead of a message of `call` to `peer`.
    #[cold]
    pub(in crate::engine::endpoint) fn list_notes(&mut self, peer: usize, call: Call) {
        if let Some(text) = self.peers.notes.take_label(peer, call.label()) {
            // All of one step's messages have the same label, so one copy of its text serves every peer.
            let copy = self.scratch.label.take(text.len());
            copy.copy_from(Span::of(text.as_bytes()));
            let note = Note::Label { label: call.label(), abandoned: call.label().abandoned() };
            self.list_send(peer, note.into(), *copy, LabelHash::MAX_TEXT);
        }
        if let Some(note) = self.peers.notes.take_wait(peer, self.number) {
            self.list_send(peer, note.into(), Span::EMPTY, 1);
        }
        if call.is_on_nccl()
            && let Some(note) = self.pipes.take_nccl_note(peer)
        {
            self.list_send(peer, note.into(), Span::EMPTY, 1);
        }
    }
}

/// Moves the last transfer of `list` up to just behind the last other one that `has_same_peer`, if there is one.
fn move_last_behind<T>(list: &mut [T], has_same_peer: impl Fn(&T) -> bool) {
    let others = &list[..list.len() - 1];
    if let Some(predecessor) = others.iter().rposition(has_same_peer) {
        list[predecessor + 1..].rotate_right(1);
    }
}
