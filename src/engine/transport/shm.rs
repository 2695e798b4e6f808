//! A link through memory that two ranks share, whether they are processes or threads.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::cold::{self, ColdWriter};
use super::ring::{End, INLINE, MAX_LEN, MAX_SLOTS, Shared};
use super::{Bell, Fault, Message};
use crate::memory::Scratch;
use crate::memory::Span;
use crate::operation::{Call, Operation};
use crate::os::Mapping;

const PAGE: usize = 4096;
/// Watching for more data than this would take lines from the peer while it still writes them.
const WATCHED: usize = 512;

/// How a pair's memory is cut up: the rings, then the slots.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The size of a slot, and so of the longest message.
    pub piece: usize,
    slots: usize,
}

impl Layout {
    /// Slots as near to `wanted` bytes as fit in `budget`, of which there are at least four.
    pub fn within(budget: usize, wanted: usize) -> Self {
        let room = budget / PAGE * PAGE - size_of::<Shared>();
        let piece = wanted.min(room / 4).min(MAX_LEN) / 64 * 64;
        Self { piece, slots: (room / piece).min(MAX_SLOTS) / 2 * 2 }
    }

    pub fn bytes(self) -> usize {
        size_of::<Shared>() + self.slots * self.piece
    }
}

/// Keeps a pair's memory alive.
#[expect(dead_code, reason = "held for its destructor")]
enum Memory {
    Mapped(Mapping),
    Heap(Arc<Scratch>),
}

pub struct ShmLink {
    end: End,
    slots: Span,
    piece: usize,
    /// The slot of the message that is lent out.
    lent: Option<usize>,
    /// The slot that was last sent.
    given: usize,
    /// How much of each slot this rank has read since it last wrote it, and so has in its own cache.
    warm: [usize; MAX_SLOTS],
    cold: ColdWriter,
    peer_bell: Arc<Bell>,
    _memory: Memory,
}

impl ShmLink {
    /// This process's end of a fresh mapping of `layout.bytes()`. The peer takes the other `side`.
    pub fn mapped(mapping: Mapping, side: usize, layout: Layout, peer_bell: Bell) -> Self {
        // SAFETY: the mapping has that length, and the link keeps it.
        let span = unsafe { Span::host(mapping.start(), layout.bytes()) };
        Self::new(span, side, layout, Arc::new(peer_bell), Memory::Mapped(mapping))
    }

    /// Both ends of a link between two threads, given their bells.
    pub fn pair(layout: Layout, [first, second]: [Arc<Bell>; 2]) -> [Self; 2] {
        let mut memory = Scratch::default();
        let span = memory.take(layout.bytes());
        let memory = Arc::new(memory);
        [(0, second), (1, first)].map(|(side, bell)| Self::new(span, side, layout, bell, Memory::Heap(memory.clone())))
    }

    fn new(span: Span, side: usize, layout: Layout, peer_bell: Arc<Bell>, memory: Memory) -> Self {
        // SAFETY: both callers give zeroed, aligned memory that `memory` keeps alive, and each side once.
        let end = unsafe { End::new(span.start().cast(), side, layout.slots) };
        let slots = span.part(size_of::<Shared>(), usize::MAX);
        Self {
            end,
            slots,
            piece: layout.piece,
            lent: None,
            given: 0,
            warm: [0; MAX_SLOTS],
            cold: ColdWriter::default(),
            peer_bell,
            _memory: memory,
        }
    }

    #[inline(always)]
    pub fn send(&mut self, call: &Call, data: Span) -> bool {
        let (slots, piece) = (self.slots, self.piece);
        self.end.push(
            data.len(),
            #[inline(always)]
            |body, slot| {
                // SAFETY: the ring gives us the body until this closure returns.
                let body = unsafe { &mut *body };
                if data.len() > INLINE {
                    let room = slots.part(slot * piece, data.len().min(piece));
                    let is_warm = std::mem::take(&mut self.warm[slot % MAX_SLOTS]) >= data.len() / 2;
                    if is_warm {
                        room.copy_from(data)
                    } else {
                        self.cold.write(room, data)
                    }
                    self.given = slot;
                } else {
                    // SAFETY: the array is at least that long, and is not otherwise used during the copy.
                    unsafe { Span::host(body.inline.as_mut_ptr(), data.len()) }.copy_from(data);
                }
                body.call = *call;
            },
        )
    }

    /// Where the peer will most likely put `len` bytes: the slot that it was last given.
    #[inline(always)]
    pub fn likely_slot(&self, len: usize) -> Span {
        self.slots.part(self.given * self.piece, if (INLINE + 1..=WATCHED).contains(&len) { len } else { 0 })
    }

    /// Looks up to `looks` times for a message, and says whether one is here. Watching `likely` too
    /// brings the data along with the message, instead of one trip after it.
    #[inline(always)]
    pub fn watch(&mut self, likely: Span, looks: u32) -> bool {
        for _ in 0..looks {
            likely.prefetch();
            if self.end.front().is_some() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message>, Fault> {
        let Some(arrival) = self.end.front() else { return Ok(None) };
        self.lent = (arrival.len > INLINE).then_some(arrival.slot);
        let data = match self.lent {
            Some(slot) => {
                self.warm[slot % MAX_SLOTS] = arrival.len;
                self.slots.part(slot * self.piece, arrival.len.min(self.piece))
            }
            // SAFETY: the body is ours until it is popped, and `len` is within the array.
            None => unsafe { Span::host((&raw const (*arrival.body).inline).cast(), arrival.len) },
        };
        if data.len() != arrival.len {
            return Err(Fault::Oversized(arrival.len));
        }
        // SAFETY: as above.
        let call = unsafe { (*arrival.body).call };
        // A send can lie unread for any length of time, and a collective's message only during that collective.
        if !call.is(Operation::Send) {
            self.end.heed(&arrival);
        }
        Ok(Some(Message { call, data }))
    }

    #[inline(always)]
    pub fn release(&mut self) {
        if let Some(slot) = self.lent
            && !self.end.keeps_next_slot()
        {
            cold::hand_back(self.slots.part(slot * self.piece, self.warm[slot % MAX_SLOTS].min(self.piece)));
        }
        self.end.pop(self.lent.take());
    }

    /// Whether `len` bytes can be written over the lent message and [sent back](Self::send_back).
    #[inline(always)]
    pub fn can_send_back(&mut self, len: usize) -> bool {
        len > INLINE && self.lent.is_some() && self.end.has_room()
    }

    /// Releases the lent message, and sends the first `len` bytes of its slot as they are now.
    #[inline]
    pub fn send_back(&mut self, call: &Call, len: usize) {
        self.given = self.lent.take().unwrap_or_default();
        self.warm[self.given % MAX_SLOTS] = 0;
        // SAFETY: the ring gives us the body until this closure returns.
        self.end.pop_and_push(self.given, len, |body, _| unsafe { (*body).call = *call });
    }

    #[inline]
    pub fn set_sleeping(&self, sleeping: bool) {
        self.end.set_sleeping(sleeping);
    }

    pub fn shares_processor(&self, processor: usize) -> bool {
        self.end.shares_processor(processor)
    }

    /// Call after [`sleep_fence`](super::sleep_fence).
    #[inline]
    pub fn wake_peer(&self) {
        if self.end.must_wake_peer() {
            self.peer_bell.ring();
        }
    }
}
