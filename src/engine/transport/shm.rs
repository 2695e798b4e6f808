//! A link through memory that two ranks share, whether they are processes or threads.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::Arc;

use super::cold::{self, ColdWriter};
use super::message::{Fault, Message, Progress};
use super::pipe::Pipe;
use super::ring::{Arrival, Body, INLINE, MAX_LEN, MAX_SLOTS, RingEnd, SharedRings};
use super::wakeup::Wakeup;
use crate::memory::{Region, Span, SpanMut, streaming};
use crate::operation::Call;
use crate::os::Mapping;

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
/// The longest reply whose slot is prefetched while it is awaited. Prefetching more would take lines from the peer
/// while it still writes them.
const WATCHED: usize = 512;

/// However large the world, a slot takes an element of this size.
const LEAST_PIECE: usize = 1 << 10;
/// The fewest slots that a link has.
const LEAST_SLOTS: usize = 4;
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
    /// Fits at least four slots into `budget`, each as near to `wanted` bytes as it can be. The pipes get an eighth of
    /// the budget, and what the slots leave.
    pub fn within(budget: usize, wanted: usize) -> Self {
        let total = round_down(budget, PAGE) - size_of::<SharedRings>();
        let for_slots = (total - budget / 8).max(LEAST_SLOTS * LEAST_PIECE);
        let piece = round_down(wanted.min(for_slots / LEAST_SLOTS).min(MAX_LEN), CACHE_LINE);
        // Each rank starts with half of the slots, so their number is even.
        let slots = round_down((for_slots / piece).min(MAX_SLOTS), 2);
        debug_assert!(slots >= LEAST_SLOTS);
        let for_each_pipe = (total - slots * piece) / 2;
        Self { piece, slots, pipe: round_down(for_each_pipe.min(LONGEST_PIPE), CACHE_LINE) }
    }

    /// The length of the rings and the slots.
    fn link_bytes(self) -> usize {
        size_of::<SharedRings>() + self.slots * self.piece
    }

    /// The length of all the memory that the pair shares.
    pub fn bytes(self) -> usize {
        self.link_bytes() + 2 * self.pipe
    }
}

fn round_down(value: usize, multiple: usize) -> usize {
    value / multiple * multiple
}

/// One rank's end of a link in shared memory.
pub struct ShmLink {
    end: RingEnd,
    /// The rings, then the slots.
    region: Region,
    /// The size of a slot.
    pub(super) piece: usize,
    peeked: PeekedData,
    last_sent_slot: usize,
    /// The slot that had been sent last when the latest send began. The peer's reply will most likely come in it.
    likely_reply_slot: usize,
    /// How much of each slot this rank has read since it last wrote it, and so has in its own cache.
    warm: [usize; MAX_SLOTS],
    cold: ColdWriter,
    peer_wakeup: Arc<Wakeup>,
}

/// Where the data lies of the message that has been peeked at and not yet released. With no such message, it is empty.
#[derive(Default)]
struct PeekedData {
    /// `None` if the data is inline.
    slot: Option<usize>,
    /// From the start of the region.
    offset: usize,
    len: usize,
}

/// The link and the pipe that one rank has in a pair's memory.
pub(super) struct ShmEnds {
    pub link: ShmLink,
    pub pipe: Pipe,
}

/// Where slot number `slot` starts in a region.
#[inline(always)]
fn slot_offset(slot: usize, piece: usize) -> usize {
    size_of::<SharedRings>() + slot * piece
}

impl ShmLink {
    /// This process's ends in a fresh mapping of `layout.bytes()`. The peer takes the other `side`.
    pub(super) fn mapped(mapping: Mapping, side: usize, layout: Layout, peer_wakeup: Wakeup) -> ShmEnds {
        // SAFETY: the mapping has that length, and the rings give each byte to one rank at a time.
        let region = unsafe { Region::mapped(mapping, layout.bytes()) };
        Self::ends_in(region, side, layout, Arc::new(peer_wakeup))
    }

    /// The ends of two threads, given their wakeups.
    pub(super) fn pair(layout: Layout, [first, second]: [Arc<Wakeup>; 2]) -> [ShmEnds; 2] {
        // SAFETY: the rings give each byte to one rank at a time.
        let [low, high] = unsafe { Region::pair(layout.bytes()) };
        [Self::ends_in(low, 0, layout, second), Self::ends_in(high, 1, layout, first)]
    }

    fn ends_in(mut region: Region, side: usize, layout: Layout, peer_wakeup: Arc<Wakeup>) -> ShmEnds {
        debug_assert_eq!(region.span().len(), layout.bytes());
        // The upward pipe goes from side 0 to side 1.
        let mut upward = region.split_off(layout.link_bytes());
        let downward = upward.split_off(layout.pipe);
        let [outgoing, incoming] = if side == 0 { [upward, downward] } else { [downward, upward] };
        // SAFETY: a region is zeroed and aligned, the link keeps it, and both callers give each side once.
        let end = unsafe { RingEnd::new(region.span().as_ptr().cast(), side, layout.slots) };
        let pipe = Pipe::in_memory(outgoing, incoming, &peer_wakeup);
        let link = Self {
            end,
            region,
            piece: layout.piece,
            peeked: PeekedData::default(),
            last_sent_slot: 0,
            likely_reply_slot: 0,
            warm: [0; MAX_SLOTS],
            cold: ColdWriter::default(),
            peer_wakeup,
        };
        ShmEnds { link, pipe }
    }

    /// Sends all of `data` as one message, or nothing if there is no free cell or slot.
    #[inline(always)]
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        debug_assert!(data.len() <= self.piece);
        let region = self.region.span();
        let piece = self.piece;
        self.likely_reply_slot = self.last_sent_slot;
        let is_sent = self.end.push(
            data.len(),
            #[inline(always)]
            |body, slot| {
                // SAFETY: the ring gives us the body until this closure returns.
                let body = unsafe { &mut *body };
                if data.len() > INLINE {
                    let destination = region.part(slot_offset(slot, piece), data.len().min(piece));
                    let warm_bytes = std::mem::take(&mut self.warm[slot % MAX_SLOTS]);
                    let is_warm = warm_bytes >= data.len() / 2;
                    if is_warm {
                        destination.copy_from(data)
                    } else {
                        self.cold.write(destination, data)
                    }
                    self.last_sent_slot = slot;
                } else {
                    SpanMut::of(&mut body.inline).part(0, data.len()).copy_from(data);
                }
                body.call = *call;
            },
        );
        if is_sent { Progress::Done } else { Progress::Stuck }
    }

    /// Looks up to `looks` times for the reply to what was just sent, which should have `len` bytes, and peeks at it.
    ///
    /// The reply will most likely be in the slot that the peer was given before it saw our last message. Watching
    /// that slot too brings the data along with the message, instead of one trip after it.
    #[inline(always)]
    pub fn watch(&mut self, len: usize, looks: u32) -> Option<Message<'_>> {
        let watched = if (INLINE + 1..=WATCHED).contains(&len) { len } else { 0 };
        let likely = self.region.span().part(slot_offset(self.likely_reply_slot, self.piece), watched);
        // A look that runs ahead of our own message takes the cell from a peer that is about to write it, which costs
        // that peer a trip to get it back.
        streaming::stop_speculation();
        for _ in 0..looks {
            likely.prefetch();
            if let Some(arrival) = self.end.front() {
                return self.hold_as_peeked(&arrival).ok();
            }
            std::hint::spin_loop();
        }
        None
    }

    /// The next message, if it has arrived. It stays in the link until it is [released](Self::release).
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message<'_>>, Fault> {
        let Some(arrival) = self.end.front() else { return Ok(None) };
        self.hold_as_peeked(&arrival).map(Some)
    }

    /// Finds the data of `arrival`, and checks that it lies within the region.
    #[inline(always)]
    fn hold_as_peeked(&mut self, arrival: &Arrival) -> Result<Message<'_>, Fault> {
        self.peeked.slot = if arrival.len > INLINE { Some(arrival.slot) } else { None };
        self.peeked.offset = match self.peeked.slot {
            Some(slot) => {
                self.warm[slot % MAX_SLOTS] = arrival.len;
                slot_offset(slot, self.piece)
            }
            None => arrival.body.addr() + offset_of!(Body, inline) - self.region.span().address(),
        };
        self.peeked.len = arrival.len.min(self.piece);
        if self.peeked().len() != arrival.len {
            return Err(Fault::Oversized(arrival.len));
        }
        // SAFETY: the body is ours until it is popped.
        let call = unsafe { (*arrival.body).call };
        self.end.learn_consumed(arrival);
        Ok(Message { call, data: *self.peeked() })
    }

    /// The data of the message that has been peeked at. It is this rank's to overwrite.
    #[inline(always)]
    pub fn peeked(&self) -> SpanMut<'_> {
        self.region.span().part(self.peeked.offset, self.peeked.len)
    }

    /// Finishes with the message that has been peeked at.
    #[inline(always)]
    pub fn release(&mut self) {
        if self.peeked.slot.is_some_and(|slot| !self.end.may_keep(slot)) {
            cold::hand_back(self.peeked());
        }
        self.peeked.len = 0;
        self.end.pop(self.peeked.slot.take());
    }

    /// Whether `len` bytes can be written over the [peeked](Self::peeked) message and [sent back](Self::send_back).
    #[inline(always)]
    pub fn can_send_back(&mut self, len: usize) -> bool {
        len > INLINE && self.peeked.slot.is_some_and(|slot| self.end.may_keep(slot)) && self.end.has_free_cell()
    }

    /// Releases the peeked message, and sends the first `len` bytes of its slot as they are now.
    #[inline]
    pub fn send_back(&mut self, call: &Call, len: usize) {
        debug_assert!(self.peeked.slot.is_some() && len <= self.piece);
        let slot = self.peeked.slot.take().unwrap_or_default();
        self.last_sent_slot = slot;
        self.likely_reply_slot = slot;
        self.peeked.len = 0;
        self.warm[slot % MAX_SLOTS] = 0;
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
