//! The memory that both ranks see, byte for byte. It is part of the wire protocol.

use super::{AtomicU32, AtomicU64, Ordering, UnsafeCell};
use crate::operation::Call;

/// The most data that fits in a message's own line.
pub const INLINE: usize = 32;
/// The longest message that a cell can announce.
pub const MAX_LEN: usize = (1 << LEN_BITS) - 1;
/// The most slots that a cell can tell apart.
pub const MAX_SLOTS: usize = 1 << SLOT_BITS;
/// The length of each ring. Under loom it is short, so that a model fills it.
pub(super) const CELLS: usize = if cfg!(loom) { 2 } else { 16 };

/// What both ranks see. All zeros is the starting state.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct SharedRings {
    pub(super) sides: [RingSide; 2],
    pub(super) roving: [Padded<RingCell>; 2],
    /// The slots that have been handed back, one bit each. Side 0 takes those in the lowest byte, and side 1 the next.
    pub(super) spare: Padded<AtomicU32>,
}

/// What one rank writes for the other.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub(super) struct RingSide {
    pub cells: [RingCell; CELLS],
    /// How many messages of the other's ring this rank is done with. The other reads it only when its ring looks full.
    pub consumed: Padded<AtomicU32>,
    /// 1 while this rank wants to be woken, and otherwise 0.
    pub sleeping: Padded<AtomicU32>,
    /// One more than the processor on which this rank last waited in vain, or 0.
    pub processor: Padded<AtomicU32>,
}

/// A value with two cache lines to itself, since processors fetch lines in pairs.
#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
pub(super) struct Padded<T>(T);

impl<T> std::ops::Deref for Padded<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// The cache line that carries one message.
#[repr(C, align(64))]
#[cfg_attr(loom, derive(Default))]
pub(super) struct RingCell {
    /// From the low end: a mark (9 bits), the slot (3), the length (20), and how many of the ring's messages the sender
    /// has consumed (32). The reader knows which mark the next message has, so storing the head publishes the body.
    head: AtomicU64,
    body: UnsafeCell<Body>,
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<RingCell>() == 64, "a message must take one cache line");

const MARK_BITS: u32 = 9;
const SLOT_BITS: u32 = 3;
const LEN_BITS: u32 = 20;
const SLOT_SHIFT: u32 = MARK_BITS;
const LEN_SHIFT: u32 = SLOT_SHIFT + SLOT_BITS;
const CONSUMED_SHIFT: u32 = LEN_SHIFT + LEN_BITS;
pub(super) const MARK_MASK: u64 = (1 << MARK_BITS) - 1;

// The length ends where the low half of the head does, which `RingCell::read` relies on.
const _: () = assert!(CONSUMED_SHIFT == u32::BITS);

/// The mark of the message that follows `count` others in a ring. It counts from 1, since a fresh cell holds 0.
#[inline]
pub(super) fn ring_mark(count: u32) -> u64 {
    u64::from(count.wrapping_add(1)) & MARK_MASK
}

/// The mark of a rank's message that follows `count` in its ring and `roved` in roving cells.
///
/// The count places the message among those of the ring. The ranks write a roving cell by turns, so the lowest bit
/// tells this message from the reader's own, which it replaces.
#[inline]
pub(super) fn roving_mark(count: u32, roved: u32) -> u64 {
    let turn = !roved & 1;
    u64::from((count << 1) | turn) & MARK_MASK
}

/// A message's call, and its data if that is no longer than [`INLINE`].
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(loom, derive(bytemuck::Zeroable))]
pub struct Body {
    pub call: Call,
    pub inline: [u8; INLINE],
}

#[cfg(loom)]
impl Default for Body {
    fn default() -> Self {
        bytemuck::Zeroable::zeroed()
    }
}

/// A message that has arrived. Its body and its slot are this rank's until it is [popped](super::RingEnd::pop).
pub struct Arrival {
    pub body: *const Body,
    pub len: usize,
    /// Where the data is, if it is longer than [`INLINE`].
    pub slot: usize,
    /// How many messages of this rank's ring the peer had consumed when it sent this one.
    pub(super) consumed: u32,
}

impl RingCell {
    /// Gives `fill` the body to write. The cell must be this rank's.
    #[inline(always)]
    pub fn fill_body(&self, fill: impl FnOnce(*mut Body)) {
        #[cfg(loom)]
        self.body.with_mut(fill);
        #[cfg(not(loom))]
        fill(self.body.get());
    }

    /// Hands the cell to the peer, as the message with `mark`.
    #[inline(always)]
    pub fn publish(&self, mark: u64, slot: usize, len: usize, consumed: u32) {
        debug_assert!(mark <= MARK_MASK && slot < MAX_SLOTS && len <= MAX_LEN);
        let head = mark
            | ((slot as u64) << SLOT_SHIFT)
            | ((len as u64) << LEN_SHIFT)
            | (u64::from(consumed) << CONSUMED_SHIFT);
        // Release: the body and the slot are written before the peer sees the mark.
        self.head.store(head, Ordering::Release);
    }

    /// The message in this cell, if it is the one with `mark`.
    #[inline(always)]
    pub fn read(&self, mark: u64) -> Option<Arrival> {
        // Acquire: pairs with the store in `publish`.
        let head = self.head.load(Ordering::Acquire);
        if head & MARK_MASK != mark {
            return None;
        }
        #[cfg(loom)]
        let body = self.body.with(|body| body);
        #[cfg(not(loom))]
        let body = self.body.get().cast_const();
        Some(Arrival {
            body,
            len: (head as u32 >> LEN_SHIFT) as usize,
            slot: (head >> SLOT_SHIFT) as usize % MAX_SLOTS,
            consumed: (head >> CONSUMED_SHIFT) as u32,
        })
    }
}
