//! An even exchange with one peer in shared memory, without the lists that a general step keeps.
//!
//! While a rank reads the peer's piece out of a slot, it writes its own next piece in behind, and then sends
//! the slot back. Each line is then written while it is still in the first-level cache, and the reads from
//! the other core overlap those from memory.

use super::Endpoint;
use super::exchange::Exchange;
use super::wait::block_on;
use crate::Result;
use crate::engine::transport::{self, Progress, ShmLink};
use crate::memory::Span;
use crate::operation::Call;

/// How often to look for the peer's message before waiting in earnest: a microsecond or two.
const LOOKS: u32 = 64;

/// How a [trade](Endpoint::trade) is cut up.
#[derive(Clone, Copy)]
pub struct Cuts {
    /// The length of a message.
    pub piece: usize,
    /// How much of a slot is read before it is refilled.
    pub stride: usize,
}

impl Endpoint {
    /// Sends `peer` the host span `data`, and gives `take` as much from it, part by part with their offsets.
    /// By then that part of `data` has been sent. On the wire this is what the general steps send. It blocks.
    #[inline(always)]
    pub fn trade(
        &mut self,
        peer: usize,
        call: &Call,
        data: Span,
        Cuts { piece, stride }: Cuts,
        mut take: impl FnMut(usize, Span) -> Result<()>,
    ) -> Result<()> {
        let (mut offset, mut has_sent) = (0, false);
        loop {
            self.obtain(peer, call, data.part(offset, piece), has_sent, || ())?;
            let (next, link) = (data.part(offset + piece, piece), self.slots_of(peer));
            has_sent = link.can_send_back(next.len());
            let theirs = link.peeked();
            if has_sent {
                for start in (0..theirs.len()).step_by(stride) {
                    take(offset + start, *theirs.part(start, stride))?;
                    let refill = next.part(start, stride);
                    theirs.part(start, refill.len()).copy_from(refill);
                }
                link.send_back(call, next.len());
            } else {
                take(offset, *theirs)?;
                link.release();
            }
            if next.is_empty() {
                // A peer that sleeps for the room just freed is woken by the next step, which is what it sends to.
                self.peers.owes_wakes = true;
                return Ok(());
            }
            offset += piece;
            self.control.step();
            self.control.check(self.number)?;
        }
    }

    /// A trade of at most one piece. What `prepare` makes for `take` costs no time, since the messages travel meanwhile.
    #[inline(always)]
    pub fn trade_once<T>(
        &mut self,
        peer: usize,
        call: &Call,
        data: Span,
        prepare: impl FnOnce() -> T,
        take: impl FnOnce(T, Span) -> Result<()>,
    ) -> Result<()> {
        let prepared = self.obtain(peer, call, data, false, prepare)?;
        let link = self.slots_of(peer);
        take(prepared, *link.peeked())?;
        link.release();
        self.peers.owes_wakes = true;
        Ok(())
    }

    #[inline(always)]
    fn slots_of(&mut self, peer: usize) -> &mut ShmLink {
        self.peers.links[peer].slots().expect("a trade is chosen only for a peer in shared memory")
    }

    /// Sends `data` unless that is done, runs `meanwhile`, and waits until the link lends the peer's message of the same length.
    #[inline(always)]
    fn obtain<T>(
        &mut self,
        peer: usize,
        call: &Call,
        data: Span,
        mut has_sent: bool,
        meanwhile: impl FnOnce() -> T,
    ) -> Result<T> {
        if !has_sent && self.peers.notes.are_due(peer, call, self.number) {
            self.send_notes(peer, *call)?;
        }
        let looks = if self.peers.spins { LOOKS } else { 1 };
        let link = self.slots_of(peer);
        has_sent = has_sent || link.send(call, data) == Progress::Done;
        let made = meanwhile();
        // The fence waits for our message to leave, which takes as long as the peer's does to arrive.
        transport::sleep_fence();
        link.wake_peer();
        if has_sent
            && let Some(message) = link.watch(data.len(), looks)
            && (message.call, message.data.len()) == (*call, data.len())
        {
            return Ok(made);
        }
        self.obtain_slowly(peer, call, data, has_sent).map(|()| made)
    }

    /// Sends the notes that are due, as a step of their own.
    #[cold]
    fn send_notes(&mut self, peer: usize, call: Call) -> Result<()> {
        let mut exchange = Exchange::new(self);
        exchange.list_notes(peer, call);
        block_on(exchange.step())
    }

    #[inline(never)]
    fn obtain_slowly(&mut self, peer: usize, call: &Call, data: Span, has_sent: bool) -> Result<()> {
        let mut exchange = Exchange::new(self);
        if !has_sent {
            exchange.send_whole(peer, *call, data);
        }
        exchange.receive_in_link(peer, *call, data.len());
        block_on(exchange.complete())?;
        // Our message may have left only just now, for a peer that is asleep.
        exchange.wake_peers();
        Ok(())
    }
}
