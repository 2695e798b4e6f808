//! The one step from which every algorithm is built: list some sends and receives, then
//! [`complete`](Exchange::complete) them.

use std::time::Duration;

use super::Endpoint;
use super::peers::Peers;
use super::pipes::Pipes;
use super::sharing::Sharing;
use super::wait::{self, SOCKET_SPINS, Step, Unfinished};
use super::workspace::Workspace;
use crate::engine::control::Control;
use crate::engine::plan::{Plan, even_cut};
use crate::engine::schedule::Schedules;
use crate::engine::transport::{self, Fault, Progress, Ticket};
use crate::memory::{Span, SpanMut};
use crate::operation::{Call, LabelHash, Note, World};
use crate::{Error, ErrorKind, Result, os};

/// Data on its way to a peer. Even an empty span takes one message.
struct Outgoing<'a> {
    peer: usize,
    call: Call,
    rest: Span<'a>,
    piece: usize,
    /// How many more steps may end before it does.
    slack: u16,
    done: bool,
}

/// Data on its way from a peer.
struct Incoming<'a> {
    peer: usize,
    call: Call,
    /// Where the rest goes, unless it is a loan.
    rest: SpanMut<'a>,
    /// The longest message; or a loan's length.
    piece: usize,
    landing: Landing,
    slack: u16,
    done: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Landing {
    /// Copy into the destination.
    Copy,
    /// The same, but the destination is also the source of the send at this index, which must stay ahead.
    Behind(u32),
    /// Leave the data where it arrived, until the step is finished.
    Loan,
    /// A loan, unless this rank still has something to send to the peer, which could go in that slot.
    LoanOrCopy,
}

/// One call's use of an endpoint. It borrows every span that it is given, so however the call ends, none outlasts it.
pub struct Exchange<'a> {
    pub world: World,
    pub plan: &'a Plan,
    pub schedules: &'a Schedules,
    pub control: &'a Control,
    pub sharing: &'a Sharing,
    pub scratch: &'a Workspace,
    pipes: &'a Pipes,
    number: u64,
    is_cooperative: bool,
    peers: &'a mut Peers,
    outgoing: Vec<Outgoing<'a>>,
    incoming: Vec<Incoming<'a>>,
}

impl<'a> Exchange<'a> {
    #[inline]
    pub fn new(endpoint: &'a mut Endpoint) -> Self {
        let Endpoint { plan, schedules, control, number, is_cooperative, sharing, pipes, workspace, peers } = endpoint;
        let (outgoing, incoming) = (peers.spare_lists.0.take(), peers.spare_lists.1.take());
        Self {
            world: control.world,
            plan,
            schedules,
            control,
            sharing,
            scratch: workspace,
            pipes,
            number: *number,
            is_cooperative: *is_cooperative,
            peers,
            outgoing,
            incoming,
        }
    }

    /// Lists `data` to be sent. Sends to one peer must be listed next to each other, and go in order.
    #[inline]
    pub fn send(&mut self, peer: usize, call: Call, data: Span<'a>) {
        self.push_send(peer, call, data, self.piece_of(peer, call, data.len()));
    }

    /// Lists a send of at most one piece, as a single message that the peer can [`receive_in_link`](Self::receive_in_link).
    #[inline]
    pub fn send_whole(&mut self, peer: usize, call: Call, data: Span<'a>) {
        self.push_send(peer, call, data, self.piece(peer));
    }

    #[inline]
    fn piece_of(&self, peer: usize, call: Call, total: usize) -> usize {
        match self.plan.fills_links(call) {
            true => even_cut(total, self.piece(peer), 1),
            false => self.plan.piece_of(call, total).min(self.piece(peer)),
        }
    }

    /// The longest message that the link to `peer` takes.
    #[inline]
    fn piece(&self, peer: usize) -> usize {
        self.peers.links[peer].piece()
    }

    #[inline]
    fn push_send(&mut self, peer: usize, call: Call, rest: Span<'a>, piece: usize) {
        #[cfg(test)]
        {
            self.peers.traffic.messages += rest.len().div_ceil(piece).max(1);
            self.peers.traffic.bytes += rest.len();
        }
        if self.peers.notes.are_due(peer, &call, self.number) {
            self.list_notes(peer, call);
        }
        self.list_send(peer, call, rest, piece);
    }

    #[inline]
    pub(super) fn list_send(&mut self, peer: usize, call: Call, rest: Span<'a>, piece: usize) {
        self.outgoing.push(Outgoing { peer, call, rest, piece, slack: 0, done: false });
    }

    /// Lists a receive of what the peer [sends](Self::send). If the last send listed is from the very
    /// same span, each part is sent before it is overwritten.
    #[inline]
    pub fn receive(&mut self, peer: usize, call: Call, into: SpanMut<'a>) {
        let landing = match self.outgoing.last() {
            Some(last) if last.rest == *into && !into.is_empty() => Landing::Behind(self.outgoing.len() as u32 - 1),
            _ => Landing::Copy,
        };
        let piece = self.piece_of(peer, call, into.len());
        self.incoming.push(Incoming { peer, call, rest: into, piece, landing, slack: 0, done: false });
    }

    /// Lists a receive of the `len` bytes that the peer [lends](Self::send_whole).
    #[inline]
    pub fn receive_in_link(&mut self, peer: usize, call: Call, len: usize) {
        let landing = Landing::Loan;
        self.incoming.push(Incoming { peer, call, rest: SpanMut::EMPTY, piece: len, landing, slack: 0, done: false });
    }

    /// Lists a send which may go on through `slack` more steps. Transfers that are *started* may be
    /// listed in any order: each takes its turn after the others with its peer.
    pub fn start_send(&mut self, peer: usize, call: Call, data: Span<'a>, slack: usize) {
        let first = self.outgoing.len();
        self.push_send(peer, call, data, even_cut(data.len(), self.piece(peer), 1));
        // Notes may have been listed ahead of it.
        for index in first..self.outgoing.len() {
            self.outgoing[index].slack = slack as u16;
            queue_last(&mut self.outgoing[..=index], |send| send.peer == peer);
        }
    }

    /// Lists the receive of a send that the peer [starts](Self::start_send) in the same step.
    pub fn start_receive(&mut self, peer: usize, call: Call, into: SpanMut<'a>, slack: usize) {
        self.push_started(peer, call, into, slack, Landing::Copy);
    }

    /// The same for a step's last receive from `peer`, which is left in the link if it can be. See
    /// [`message_left_in_link`](Self::message_left_in_link).
    pub fn start_receive_in_link(&mut self, peer: usize, call: Call, into: SpanMut<'a>) {
        // A link that is not in shared memory would only copy it to a buffer of its own.
        let may_lend = into.len() <= self.piece(peer) && self.peers.trades_with(peer);
        let landing = if may_lend { Landing::LoanOrCopy } else { Landing::Copy };
        self.push_started(peer, call, into, 0, landing);
    }

    fn push_started(&mut self, peer: usize, call: Call, rest: SpanMut<'a>, slack: usize, landing: Landing) {
        let piece = even_cut(rest.len(), self.piece(peer), 1);
        let slack = slack as u16;
        self.incoming.push(Incoming { peer, call, rest, piece, landing, slack, done: false });
        queue_last(&mut self.incoming, |receive| receive.peer == peer);
    }

    /// The [loan](Self::message_from) from `peer`, if this step has one.
    pub fn message_left_in_link(&self, peer: usize) -> Option<Span<'_>> {
        self.incoming
            .iter()
            .any(|each| each.peer == peer && each.landing == Landing::Loan)
            .then(|| self.message_from(peer))
    }

    /// Whether any transfer is listed.
    pub fn is_busy(&self) -> bool {
        !self.outgoing.is_empty() || !self.incoming.is_empty()
    }

    /// What was borrowed from `peer`, once the step is [complete](Self::complete).
    #[inline]
    pub fn message_from(&self, peer: usize) -> Span<'_> {
        *self.peers.links[peer].peeked()
    }

    /// Ends a step: returns the loans, wakes whom it must, and keeps only the transfers that go on.
    #[inline]
    pub fn finish(&mut self) {
        for incoming in self.incoming.iter().filter(|incoming| incoming.landing == Landing::Loan) {
            self.peers.links[incoming.peer].release();
            self.peers.owes_wakes = true;
        }
        self.wake_peers();
        let goes_on = |done: bool, slack: &mut u16| {
            *slack = slack.saturating_sub(1);
            !done
        };
        self.outgoing.retain_mut(|send| goes_on(send.done, &mut send.slack));
        self.incoming.retain_mut(|receive| goes_on(receive.done, &mut receive.slack));
    }

    /// Runs the listed sends and receives to their end.
    #[inline]
    pub async fn complete(&mut self) -> Result<()> {
        #[cfg(test)]
        {
            self.peers.traffic.rounds += 1;
        }
        wait::complete(self).await?;
        self.peers.notes.end_step(self.number);
        Ok(())
    }

    /// A whole step that borrows nothing.
    #[inline]
    pub async fn step(&mut self) -> Result<()> {
        self.complete().await?;
        self.finish();
        Ok(())
    }

    /// Counts work that used no link as progress, and fails if the call must not go on.
    #[inline]
    pub fn note_progress(&self) -> Result<()> {
        self.control.step();
        self.control.check(self.number)
    }

    /// Fails if the collective `call` is on NCCL and has overtaken a send there, whose data NCCL might give to it.
    #[inline]
    pub fn check_nccl_order(&self, call: Call) -> Result<()> {
        self.peers.notes.overtaken.map_or(Ok(()), |send| Err(Error::mismatch((self.world.rank, call), send)))
    }

    /// Wakes the listed peers that sleep. The fence waits for our stores to reach them, so this is put
    /// off until we have nothing better to do.
    #[inline]
    pub fn wake_peers(&mut self) {
        if std::mem::take(&mut self.peers.owes_wakes) {
            transport::sleep_fence();
            self.listed().for_each(|(peer, _)| self.peers.links[peer].wake_peer());
        }
    }

    /// A sleeping peer should not have to wait for a long fold, but a short one is quicker than the fence.
    #[inline]
    pub fn wake_peers_before(&mut self, folded_bytes: usize) {
        if folded_bytes > 4096 {
            self.wake_peers();
        }
    }

    /// The peer of each transfer in this step, and whether it is done.
    #[inline]
    fn listed(&self) -> impl Iterator<Item = (usize, bool)> {
        let receives = self.incoming.iter().map(|each| (each.peer, each.done));
        receives.chain(self.outgoing.iter().map(|each| (each.peer, each.done)))
    }

    /// Moves each transfer on by at most one message. The step is done when only those with slack are left.
    #[inline]
    fn advance(&mut self) -> Result<Progress> {
        let (mut moved, mut done) = (false, true);
        let mut busy = usize::MAX;
        for index in 0..self.outgoing.len() {
            let Outgoing { peer, done: was_done, .. } = self.outgoing[index];
            if !was_done && peer != busy {
                moved |= self.advance_send(index);
            }
            if let Outgoing { done: false, slack, .. } = self.outgoing[index] {
                (done, busy) = (done && slack > 0, peer);
            }
        }
        busy = usize::MAX;
        for index in 0..self.incoming.len() {
            let Incoming { peer, done: was_done, .. } = self.incoming[index];
            if !was_done && peer != busy {
                moved |= self.advance_receive(index)?;
            }
            if let Incoming { done: false, slack, .. } = self.incoming[index] {
                (done, busy) = (done && slack > 0, peer);
            }
        }
        self.peers.owes_wakes |= moved;
        Ok(match (done, moved) {
            (true, _) => Progress::Done,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Stuck,
        })
    }

    #[inline]
    fn advance_send(&mut self, index: usize) -> bool {
        let send = &mut self.outgoing[index];
        let data = send.rest.part(0, send.piece);
        let rest = send.rest.part(send.piece, usize::MAX);
        let progress = self.peers.links[send.peer].send(&send.call, data);
        if progress == Progress::Done {
            send.rest = rest;
            send.done = rest.is_empty();
        }
        progress != Progress::Stuck
    }

    #[inline]
    fn advance_receive(&mut self, index: usize) -> Result<bool> {
        let Incoming { peer, call, rest, piece, landing, .. } = self.incoming[index];
        let room = rest.part(0, piece);
        let len = if landing == Landing::Loan { piece } else { room.len() };
        let link = &mut self.peers.links[peer];
        let arrived = link.arrived();
        let message = match link.peek(&call, len, (landing == Landing::Copy).then_some(room)) {
            Ok(Some(message)) => message,
            Ok(None) => return Ok(link.arrived() != arrived),
            Err(fault) => return Err(broke_protocol(peer, &fault)),
        };
        if message.call != call || message.data.len() != len {
            let found = message.call;
            return self.set_aside(peer, call, found).map(|()| true);
        }
        let receive = &mut self.incoming[index];
        match landing {
            Landing::Loan => receive.done = true,
            Landing::LoanOrCopy if self.outgoing.iter().all(|send| send.done || send.peer != peer) => {
                (receive.landing, receive.done) = (Landing::Loan, true)
            }
            Landing::Behind(send) if self.outgoing[send as usize].rest.len() >= rest.len() => return Ok(false),
            Landing::Behind(_) | Landing::Copy | Landing::LoanOrCopy => {
                room.copy_from(message.data);
                link.release();
                receive.rest = rest.part(len, usize::MAX);
                receive.done = receive.rest.is_empty();
            }
        }
        Ok(true)
    }

    /// Deals with a message that is not the one expected: a note, or a mismatch.
    #[cold]
    fn set_aside(&mut self, peer: usize, expected: Call, found: Call) -> Result<()> {
        let Peers { links, notes, .. } = &mut *self.peers;
        match found.note() {
            None => return Err(Error::mismatch((self.world.rank, expected.counterpart()), (peer, found))),
            Some(Note::Sent { last, count }) if !self.pipes.has_received(peer, count) => {
                notes.overtaken = Some((peer, last));
            }
            Some(note) => notes.hear(peer, note, *links[peer].peeked(), self.number),
        }
        links[peer].release();
        Ok(())
    }
}

impl<'a> Step<'a> for Exchange<'a> {
    #[inline]
    fn control(&self) -> &'a Control {
        self.control
    }

    fn pipes(&self) -> &'a Pipes {
        self.pipes
    }

    #[inline]
    fn number(&self) -> u64 {
        self.number
    }

    #[inline]
    fn is_cooperative(&self) -> bool {
        self.is_cooperative
    }

    #[inline]
    fn attempt(&mut self) -> Result<Progress> {
        self.advance()
    }

    #[inline]
    fn note_moved(&self) {
        self.control.step();
    }

    #[inline]
    fn spin_cost(&self) -> Option<u32> {
        self.peers.spins.then_some(if self.peers.has_sockets { SOCKET_SPINS } else { 1 })
    }

    #[inline]
    fn wake_peers(&mut self) {
        Exchange::wake_peers(self);
    }

    /// Spinning is futile while a listed peer is on this rank's processor. A scheduler can leave it there for many
    /// milliseconds, even while another is idle.
    fn stop_spinning(&mut self) {
        let (false, Some(here)) = (self.plan.is_crowded, os::current_processor()) else { return };
        let is_here = |&(peer, _): &(usize, _)| self.peers.links[peer].shares_processor(here);
        // Counting asks every peer, so that each learns where this rank is.
        self.peers.spins = self.listed().filter(is_here).count() == 0;
    }

    fn set_sleeping(&self, is_sleeping: bool) {
        // Asking a peer that owes us nothing would only cost a needless wake.
        for (peer, _) in self.listed().filter(|&(_, done)| !(is_sleeping && done)) {
            self.peers.links[peer].set_sleeping(is_sleeping);
        }
    }

    fn sleep(&mut self, ticket: Ticket, timeout: Duration) {
        let Peers { links, poller, .. } = &mut *self.peers;
        let sends = self.outgoing.iter().filter(|each| !each.done).map(|each| (each.peer, true));
        let receives = self.incoming.iter().filter(|each| !each.done).map(|each| (each.peer, false));
        let sockets = sends.chain(receives).filter_map(|(peer, writing)| links[peer].interest(writing));
        self.control.wakeup.sleep(ticket, poller, sockets, timeout);
    }

    fn unfinished(&self) -> impl Iterator<Item = Unfinished<'_>> {
        self.listed().filter(|&(_, done)| !done).map(|(peer, _)| {
            let link = &self.peers.links[peer];
            Unfinished { peer, may_deliver_late: link.may_deliver_late(), ended: link.ended() }
        })
    }

    fn add_wait(&mut self, waited: Duration, peer: Option<usize>) {
        self.peers.notes.add_wait(waited, peer);
    }
}

impl Drop for Exchange<'_> {
    #[inline]
    fn drop(&mut self) {
        self.peers.spare_lists.0.keep(&mut self.outgoing);
        self.peers.spare_lists.1.keep(&mut self.incoming);
    }
}

/// Moves the last of `list` up to just behind the others that are `alike`.
fn queue_last<T>(list: &mut [T], alike: impl Fn(&T) -> bool) {
    if let Some(before) = list[..list.len() - 1].iter().rposition(alike) {
        list[before + 1..].rotate_right(1);
    }
}

#[cold]
fn broke_protocol(peer: usize, Fault::Oversized(len): &Fault) -> Error {
    Error::of_rank(ErrorKind::Protocol, peer, format_args!("sent a message of {len} bytes, which is over the limit"))
}

impl Exchange<'_> {
    /// Lists the notes that go ahead of a message of `call` to `peer`.
    #[cold]
    pub(super) fn list_notes(&mut self, peer: usize, call: Call) {
        if let Some(text) = self.peers.notes.take_label(peer, call.label()) {
            // All of one step's messages have the same label.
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
