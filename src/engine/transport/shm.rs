//! A link through memory that two ranks share, whether they are processes or threads.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::Arc;

use super::cold::{self, ColdWriter};
use super::message::{Fault, Message, Progress};
use super::pipe::Pipe;
use super::ring::{Arrival, Body, End, INLINE, MAX_LEN, MAX_SLOTS, Shared};
use super::wakeup::Wakeup;
use crate::memory::{Region, Span, SpanMut, streaming};
use crate::operation::Call;
use crate::os::Mapping;

const PAGE: usize = 4096;
/// Watching for more data than this would take lines from the peer while it still writes them.
const WATCHED: usize = 512;

/// However large the world, a slot takes an element of this size.
const LEAST_PIECE: usize = 1 << 10;
/// The most that a pipe holds each way.
const LONGEST_PIPE: usize = 1 << 20;

/// How a pair's memory is cut up: the rings and the slots for collectives, and then a pipe each way for sends.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The size of a slot, and so of the longest message.
    pub piece: usize,
    slots: usize,
    /// The memory of one direction of the pipe.
    pipe: usize,
}

impl Layout {
    /// Slots as near to `wanted` bytes as fit in `budget`, of which there are at least four. The pipes get an eighth of
    /// the budget, and what the slots leave.
    pub fn within(budget: usize, wanted: usize) -> Self {
        let total = budget / PAGE * PAGE - size_of::<Shared>();
        let room = (total - budget / 8).max(4 * LEAST_PIECE);
        let piece = wanted.min(room / 4).min(MAX_LEN) / 64 * 64;
        let slots = (room / piece).min(MAX_SLOTS) / 2 * 2;
        Self { piece, slots, pipe: ((total - slots * piece) / 2).min(LONGEST_PIPE) / 64 * 64 }
    }

    fn link_bytes(self) -> usize {
        size_of::<Shared>() + self.slots * self.piece
    }

    pub fn bytes(self) -> usize {
        self.link_bytes() + 2 * self.pipe
    }
}

pub struct ShmLink {
    end: End,
    /// The rings, then the slots.
    region: Region,
    pub(super) piece: usize,
    /// The slot of the message that is lent out.
    lent: Option<usize>,
    /// Where that message's data lies in the region, as an offset and a length.
    lent_data: (usize, usize),
    /// The slot that was last sent, and the one before it.
    given: [usize; 2],
    /// How much of each slot this rank has read since it last wrote it, and so has in its own cache.
    warm: [usize; MAX_SLOTS],
    cold: ColdWriter,
    peer_wakeup: Arc<Wakeup>,
}

/// Where slot number `slot` starts in a region.
#[inline(always)]
fn slot_offset(slot: usize, piece: usize) -> usize {
    size_of::<Shared>() + slot * piece
}

impl ShmLink {
    /// This process's ends in a fresh mapping of `layout.bytes()`. The peer takes the other `side`.
    pub fn mapped(mapping: Mapping, side: usize, layout: Layout, peer_wakeup: Wakeup) -> (Self, Pipe) {
        // SAFETY: the mapping has that length, and the rings give each byte to one rank at a time.
        Self::new(unsafe { Region::mapped(mapping, layout.bytes()) }, side, layout, Arc::new(peer_wakeup))
    }

    /// The ends of two threads, given their wakeups.
    pub fn pair(layout: Layout, [first, second]: [Arc<Wakeup>; 2]) -> [(Self, Pipe); 2] {
        // SAFETY: the rings give each byte to one rank at a time.
        let [low, high] = unsafe { Region::pair(layout.bytes()) };
        [Self::new(low, 0, layout, second), Self::new(high, 1, layout, first)]
    }

    fn new(mut region: Region, side: usize, layout: Layout, peer_wakeup: Arc<Wakeup>) -> (Self, Pipe) {
        let mut upward = region.split_off(layout.link_bytes());
        let downward = upward.split_off(layout.pipe);
        let [outgoing, incoming] = if side == 0 { [upward, downward] } else { [downward, upward] };
        // SAFETY: a region is zeroed and aligned, the link keeps it, and both callers give each side once.
        let end = unsafe { End::new(region.span().as_ptr().cast(), side, layout.slots) };
        let pipe = Pipe::in_memory(outgoing, incoming, &peer_wakeup);
        let link = Self {
            end,
            region,
            piece: layout.piece,
            lent: None,
            lent_data: (0, 0),
            given: [0; 2],
            warm: [0; MAX_SLOTS],
            cold: ColdWriter::default(),
            peer_wakeup,
        };
        (link, pipe)
    }

    #[inline(always)]
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        let (region, piece) = (self.region.span(), self.piece);
        self.given[1] = self.given[0];
        let is_sent = self.end.push(
            data.len(),
            #[inline(always)]
            |body, slot| {
                // SAFETY: the ring gives us the body until this closure returns.
                let body = unsafe { &mut *body };
                if data.len() > INLINE {
                    let room = region.part(slot_offset(slot, piece), data.len().min(piece));
                    let is_warm = std::mem::take(&mut self.warm[slot % MAX_SLOTS]) >= data.len() / 2;
                    if is_warm {
                        room.copy_from(data)
                    } else {
                        self.cold.write(room, data)
                    }
                    self.given[0] = slot;
                } else {
                    SpanMut::of(&mut body.inline).part(0, data.len()).copy_from(data);
                }
                body.call = *call;
            },
        );
        if is_sent { Progress::Done } else { Progress::Stuck }
    }

    /// Looks up to `looks` times for the reply to what was just sent, and lends it. It is expected to have `len` bytes.
    ///
    /// The reply will most likely be in the slot that the peer was given before it saw our last. Watching that slot
    /// too brings the data along with the message, instead of one trip after it.
    #[inline(always)]
    pub fn watch(&mut self, len: usize, looks: u32) -> Option<Message<'_>> {
        let watched = if (INLINE + 1..=WATCHED).contains(&len) { len } else { 0 };
        let likely = self.region.span().part(slot_offset(self.given[1], self.piece), watched);
        // A look that runs ahead of our own message takes the cell from a peer that is about to write it, which costs
        // that peer a trip to get it back.
        streaming::stop_speculation();
        for _ in 0..looks {
            likely.prefetch();
            if let Some(arrival) = self.end.front() {
                return self.lend(&arrival).ok();
            }
            std::hint::spin_loop();
        }
        None
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message<'_>>, Fault> {
        let Some(arrival) = self.end.front() else { return Ok(None) };
        self.lend(&arrival).map(Some)
    }

    #[inline(always)]
    fn lend(&mut self, arrival: &Arrival) -> Result<Message<'_>, Fault> {
        self.lent = (arrival.len > INLINE).then_some(arrival.slot);
        let offset = match self.lent {
            Some(slot) => {
                self.warm[slot % MAX_SLOTS] = arrival.len;
                slot_offset(slot, self.piece)
            }
            None => arrival.body.addr() + offset_of!(Body, inline) - self.region.span().address(),
        };
        self.lent_data = (offset, arrival.len.min(self.piece));
        if self.peeked().len() != arrival.len {
            return Err(Fault::Oversized(arrival.len));
        }
        // SAFETY: the body is ours until it is popped.
        let call = unsafe { (*arrival.body).call };
        self.end.heed(arrival);
        Ok(Message { call, data: *self.peeked() })
    }

    #[inline(always)]
    pub fn peeked(&self) -> SpanMut<'_> {
        self.region.span().part(self.lent_data.0, self.lent_data.1)
    }

    #[inline(always)]
    pub fn release(&mut self) {
        if self.lent.is_some_and(|slot| !self.end.may_keep(slot)) {
            cold::hand_back(self.peeked());
        }
        self.lent_data.1 = 0;
        self.end.pop(self.lent.take());
    }

    /// Whether `len` bytes can be written over the [lent](Self::peeked) message and [sent back](Self::send_back).
    #[inline(always)]
    pub fn can_send_back(&mut self, len: usize) -> bool {
        len > INLINE && self.lent.is_some_and(|slot| self.end.may_keep(slot)) && self.end.has_room()
    }

    /// Releases the lent message, and sends its first `len` bytes as they are now.
    #[inline]
    pub fn send_back(&mut self, call: &Call, len: usize) {
        let slot = self.lent.take().unwrap_or_default();
        (self.given, self.lent_data.1, self.warm[slot % MAX_SLOTS]) = ([slot; 2], 0, 0);
        // SAFETY: the ring gives us the body until this closure returns.
        self.end.pop_and_push(slot, len, |body, _| unsafe { (*body).call = *call });
    }

    #[inline]
    pub fn set_sleeping(&self, sleeping: bool) {
        self.end.set_sleeping(sleeping);
    }

    pub fn shares_processor(&self, processor: usize) -> bool {
        self.end.shares_processor(processor)
    }

    #[inline]
    pub fn wake_peer(&self) {
        if self.end.must_wake_peer() {
            self.peer_wakeup.wake();
        }
    }
}
