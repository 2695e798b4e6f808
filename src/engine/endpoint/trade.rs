//! An even exchange with one peer in shared memory, without the lists that a general step keeps.
//!
//! While a rank reads the peer's piece out of a slot, it writes its own next piece in behind, and then sends
//! the slot back. Each line is then written while it is still in the first-level cache, and the reads from
//! the other core overlap those from memory.

use super::Endpoint;
use super::driving::block_on;
use super::exchange::Exchange;
use crate::Result;
use crate::engine::transport::{self, Progress, ShmLink};
use crate::memory::Span;
use crate::operation::Call;

/// How often to look for the peer's message before waiting in earnest: a microsecond or two.
const LOOKS: u32 = 64;

/// The sizes in which a [trade](Endpoint::trade) moves its data.
#[derive(Clone, Copy)]
pub struct TradeSizes {
    /// The length of a message.
    pub piece: usize,
    /// How much of a slot is read before it is refilled.
    pub stride: usize,
}

/// Whether this rank's own piece of a trade has been handed to the link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OwnPiece {
    Unsent,
    Sent,
}

impl Endpoint {
    /// Sends the host span `data` to `peer`, and receives as many bytes from it. It blocks until both are done.
    ///
    /// `take` is given the peer's bytes part by part, each with its offset. By then the same part of `data` has been
    /// sent, so `take` may overwrite it. On the wire, a trade is just what the general steps would send.
    #[inline(always)]
    pub fn trade(
        &mut self,
        peer: usize,
        call: &Call,
        data: Span,
        TradeSizes { piece, stride }: TradeSizes,
        mut take: impl FnMut(usize, Span) -> Result<()>,
    ) -> Result<()> {
        let mut offset = 0;
        let mut own_piece = OwnPiece::Unsent;
        loop {
            self.send_and_peek(peer, call, data.part(offset, piece), own_piece, || ())?;
            let next = data.part(offset + piece, piece);
            let link = self.shm_link(peer);
            let can_refill_slot = link.can_send_back(next.len());
            let theirs = link.peeked();
            if can_refill_slot {
                debug_assert!(next.len() <= theirs.len(), "only the last piece is shorter than the others");
                for start in (0..theirs.len()).step_by(stride) {
                    take(offset + start, *theirs.part(start, stride))?;
                    let refill = next.part(start, stride);
                    theirs.part(start, refill.len()).copy_from(refill);
                }
                link.send_back(call, next.len());
                own_piece = OwnPiece::Sent;
            } else {
                take(offset, *theirs)?;
                link.release();
                own_piece = OwnPiece::Unsent;
            }
            if next.is_empty() {
                // A peer that sleeps for the slot just freed is already sending for the next step, so that step can
                // wake it.
                self.peers.owes_wakes = true;
                return Ok(());
            }
            offset += piece;
            self.control.step();
            self.control.check(self.number)?;
        }
    }

    /// A [trade](Self::trade) of at most one piece. `prepare` runs while the two messages travel, so it costs no time,
    /// and `take` is given its result with the peer's data.
    #[inline(always)]
    pub fn trade_once<T>(
        &mut self,
        peer: usize,
        call: &Call,
        data: Span,
        prepare: impl FnOnce() -> T,
        take: impl FnOnce(T, Span) -> Result<()>,
    ) -> Result<()> {
        let prepared = self.send_and_peek(peer, call, data, OwnPiece::Unsent, prepare)?;
        let link = self.shm_link(peer);
        take(prepared, *link.peeked())?;
        link.release();
        self.peers.owes_wakes = true;
        Ok(())
    }

    #[inline(always)]
    fn shm_link(&mut self, peer: usize) -> &mut ShmLink {
        self.peers.links[peer].slots().expect("a trade is chosen only for a peer in shared memory")
    }

    /// Sends `data` unless it is sent already, runs `meanwhile`, and waits until the link has peeked the peer's message
    /// of the same length. Returns the result of `meanwhile`.
    #[inline(always)]
    fn send_and_peek<T>(
        &mut self,
        peer: usize,
        call: &Call,
        data: Span,
        mut own_piece: OwnPiece,
        meanwhile: impl FnOnce() -> T,
    ) -> Result<T> {
        if own_piece == OwnPiece::Unsent && self.peers.notes.are_due(peer, call, self.number) {
            self.send_notes(peer, *call)?;
        }
        let looks = if self.peers.spins { LOOKS } else { 1 };
        let link = self.shm_link(peer);
        if own_piece == OwnPiece::Unsent {
            let progress = link.send(call, data);
            if progress == Progress::Done {
                own_piece = OwnPiece::Sent;
            }
        }
        let result = meanwhile();
        // The fence waits for our message to leave, which takes as long as the peer's does to arrive.
        transport::sleep_fence();
        link.wake_peer();
        if own_piece == OwnPiece::Sent
            && let Some(message) = link.watch(data.len(), looks)
            && message.call == *call
            && message.data.len() == data.len()
        {
            return Ok(result);
        }
        self.send_and_peek_slowly(peer, call, data, own_piece)?;
        Ok(result)
    }

    /// Sends the notes that are due, as a step of their own.
    #[cold]
    fn send_notes(&mut self, peer: usize, call: Call) -> Result<()> {
        let mut exchange = Exchange::new(self);
        exchange.list_notes(peer, call);
        block_on(exchange.step())
    }

    /// Falls back on a general step, which can sleep, take in notes and report a mismatch. The step is not finished, so
    /// the peer's message stays in the link.
    #[inline(never)]
    fn send_and_peek_slowly(&mut self, peer: usize, call: &Call, data: Span, own_piece: OwnPiece) -> Result<()> {
        let mut exchange = Exchange::new(self);
        if own_piece == OwnPiece::Unsent {
            exchange.send_whole(peer, *call, data);
        }
        exchange.receive_in_link(peer, *call, data.len());
        block_on(exchange.complete())?;
        // Our message may have left only just now, for a peer that is asleep.
        exchange.wake_peers();
        Ok(())
    }
}
