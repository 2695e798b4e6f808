//! The shared-memory protocol between two ranks: a ring of messages each way, and slots that change hands.
//!
//! A message is one cache line, a *cell* (`layout.rs`). It holds a mark that gives its place in the order, its call,
//! and either a few bytes of data or the number of a slot. Sending a slot gives it to the receiver, who uses it for its
//! own next message (`slots.rs`), because writing lines that a core has just read costs a fraction of taking them from
//! another core.
//!
//! Two *roving* cells change hands for the same reason. Each rank starts with one, uses them in the order that it
//! got them, and turns to its ring only when it holds neither. So in an even exchange the rings lie idle.
//!
//! A rank's messages so take two paths, and the marks restore their order. The reader works out the mark that the next
//! message must have, and a cell with any other mark counts as empty. A roving message's mark says how many messages
//! its sender had put in the ring, so it shows only once those have been popped.
#![allow(unsafe_code)]

mod layout;
#[cfg(all(test, loom))]
mod model;
mod slots;
#[cfg(all(test, not(loom)))]
mod tests;

#[cfg(not(loom))]
use std::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, AtomicU64, Ordering, fence},
};

#[cfg(loom)]
use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, AtomicU64, Ordering, fence},
};

pub use self::layout::{Arrival, Body, INLINE, MAX_LEN, MAX_SLOTS, SharedRings};
use self::layout::{CELLS, RingCell, RingSide, ring_mark, roving_mark};
use self::slots::SlotAccount;

/// One rank's private view of the pair. All its counts wrap.
pub struct RingEnd {
    /// What this rank writes for the peer: its ring of outgoing messages, and its counters and flags.
    mine: *const RingSide,
    /// What the peer writes for this rank.
    theirs: *const RingSide,
    /// The roving cell that this rank starts with, and then the peer's.
    roving: [*const RingCell; 2],
    /// How many messages this rank has sent in roving cells.
    roved_out: u32,
    /// How many messages this rank has popped from roving cells.
    roved_in: u32,
    /// Whether the message that `front` last found is in a roving cell, which tells `pop` which count to advance.
    is_front_roving: bool,
    /// How many messages this rank has put in its ring.
    sent: u32,
    /// How many of those the peer is known to have consumed.
    acknowledged: u32,
    /// How many messages this rank has popped from the peer's ring.
    received: u32,
    slots: SlotAccount,
}

// SAFETY: the pointers are to memory that is made to be shared between threads.
unsafe impl Send for RingEnd {}

impl RingEnd {
    /// # Safety
    /// `shared` is in its starting state and outlives this end, and each `side` (0 or 1) is taken once.
    /// Both ends give the same even number of `slots`, from 2 to [`MAX_SLOTS`].
    pub unsafe fn new(shared: *const SharedRings, side: usize, slots: usize) -> Self {
        debug_assert!(!shared.is_null() && shared.is_aligned());
        debug_assert!(side < 2);
        // SAFETY: the caller vouches for the pointer.
        let SharedRings { sides, roving, spare } = unsafe { &*shared };
        let other_side = 1 - side;
        Self {
            mine: &raw const sides[side],
            theirs: &raw const sides[other_side],
            roving: [&raw const *roving[side], &raw const *roving[other_side]],
            roved_out: 0,
            roved_in: 0,
            is_front_roving: false,
            sent: 0,
            acknowledged: 0,
            received: 0,
            // SAFETY: the shared memory outlives this end, which owns the account.
            slots: unsafe { SlotAccount::new(spare, side, slots) },
        }
    }

    #[inline]
    fn mine(&self) -> &RingSide {
        // SAFETY: the shared memory outlives this end, by the contract of `new`.
        unsafe { &*self.mine }
    }

    #[inline]
    fn theirs(&self) -> &RingSide {
        // SAFETY: the shared memory outlives this end, by the contract of `new`.
        unsafe { &*self.theirs }
    }

    /// The cell of this rank's `nth` roving message. A rank answers in the cell that it last received, so its messages
    /// alternate between the two cells, and the peer's `nth` is in the other cell.
    #[inline]
    fn roving_cell(&self, nth: u32) -> &RingCell {
        // SAFETY: the shared memory outlives this end, by the contract of `new`.
        unsafe { &*self.roving[nth as usize % 2] }
    }

    /// How many roving cells are this rank's: the one that it started with, plus those received, less those sent.
    #[inline]
    fn roving_held(&self) -> u32 {
        let held = self.roved_in.wrapping_sub(self.roved_out).wrapping_add(1);
        debug_assert!(held <= 2);
        held
    }

    /// Whether every cell of this rank's ring holds a message that the peer is not known to have consumed.
    #[inline(always)]
    fn looks_full(&self) -> bool {
        self.sent.wrapping_sub(self.acknowledged) as usize == CELLS
    }

    /// Whether there is a cell for another message.
    #[inline(always)]
    pub fn has_free_cell(&mut self) -> bool {
        if self.roving_held() > 0 {
            return true;
        }
        if self.looks_full() {
            // Acquire: the peer's reads of the cell come before our writes to it.
            self.acknowledged = self.theirs().consumed.load(Ordering::Acquire);
        }
        !self.looks_full()
    }

    /// Sends a message of `len` bytes, and returns whether it could: that takes a free cell and, for data that is
    /// longer than [`INLINE`], a slot. `fill` writes the body, and for such data, the slot whose number it is given.
    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(*mut Body, usize)) -> bool {
        if !self.has_free_cell() {
            return false;
        }
        // Inline data takes no slot, and the peer ignores the number that comes with it.
        let slot = if len > INLINE { self.slots.take() } else { Some(0) };
        let Some(slot) = slot else { return false };
        self.publish(slot, len, fill);
        true
    }

    /// Pops the front message, and sends a message in its `slot`. `fill` runs before the pop, so it can read the old
    /// data as it writes the new. There must be a [free cell](Self::has_free_cell), and this rank must be [allowed to
    /// keep](Self::may_keep) the slot.
    #[inline]
    pub fn pop_and_push(&mut self, slot: usize, len: usize, fill: impl FnOnce(*mut Body, usize)) {
        debug_assert!(len > INLINE, "the peer would not look in the slot");
        self.slots.hold(slot);
        self.publish(slot, len, fill);
        // The slot has gone out again, so the pop has none to keep or hand back.
        self.pop(None);
    }

    /// Writes a message to the next cell: a roving one if this rank holds any, and otherwise one of its ring.
    #[inline(always)]
    fn publish(&mut self, slot: usize, len: usize, fill: impl FnOnce(*mut Body, usize)) {
        let cell;
        let mark;
        if self.roving_held() > 0 {
            let nth = self.roved_out;
            self.roved_out = nth.wrapping_add(1);
            cell = self.roving_cell(nth);
            mark = roving_mark(self.sent, nth);
        } else {
            debug_assert!(!self.looks_full(), "an unread message would be overwritten");
            let nth = self.sent;
            self.sent = nth.wrapping_add(1);
            cell = &self.mine().cells[nth as usize % CELLS];
            mark = ring_mark(nth);
        }
        cell.fill_body(
            #[inline(always)]
            |body| fill(body, slot),
        );
        // Every message also tells the peer how much of the peer's ring this rank has consumed.
        cell.publish(mark, slot, len, self.received);
    }

    /// The oldest message that has not been popped.
    #[inline(always)]
    pub fn front(&mut self) -> Option<Arrival> {
        // The ring is read first. Seeing a message there makes the peer's earlier stores visible, so a roving message
        // that was sent before it cannot be missed below.
        let in_ring = self.theirs().cells[self.received as usize % CELLS].read(ring_mark(self.received));
        // While this rank holds both roving cells, the peer can send in neither. They still hold messages that were
        // popped, whose marks could pass for the next.
        let is_roving_possible = self.roving_held() != 2;
        let roving = if is_roving_possible {
            // The peer's `nth` message is in the other cell than this rank's `nth`, and `!` flips the lowest bit, which
            // picks the cell.
            self.roving_cell(!self.roved_in).read(roving_mark(self.received, self.roved_in))
        } else {
            None
        };
        self.is_front_roving = roving.is_some();
        // If both are there, the roving message is the older: its mark shows that it was sent before the ring's.
        roving.or(in_ring)
    }

    /// Learns from `arrival` what the peer has consumed, which in two-way traffic saves ever asking. A message lies
    /// unread only during its collective, so the counts cannot have wrapped since.
    #[inline]
    pub fn learn_consumed(&mut self, arrival: &Arrival) {
        // The counts wrap, so they are compared by how far each lies behind `sent`.
        let is_newer = self.sent.wrapping_sub(arrival.consumed) < self.sent.wrapping_sub(self.acknowledged);
        if is_newer {
            self.acknowledged = arrival.consumed;
        }
    }

    /// Whether `slot`, which the peer has sent, stays with this rank when its message is popped.
    #[inline]
    pub fn may_keep(&self, slot: usize) -> bool {
        self.slots.may_keep(slot)
    }

    /// Finishes with the message at the front. `slot` is the one that its data came in, if that was not inline.
    #[inline]
    pub fn pop(&mut self, slot: Option<usize>) {
        if let Some(slot) = slot {
            self.slots.keep_or_hand_back(slot);
        }
        if self.is_front_roving {
            self.roved_in = self.roved_in.wrapping_add(1);
        } else {
            self.received = self.received.wrapping_add(1);
            // Release: our reads of the cell come before the peer's writes to it.
            self.mine().consumed.store(self.received, Ordering::Release);
        }
    }

    /// Asks to be woken, or withdraws the request. After asking, a rank calls [`sleep_fence`] and looks once more
    /// before it sleeps. That fence orders the flag, so its accesses are all relaxed.
    #[inline]
    pub fn set_sleeping(&self, sleeping: bool) {
        self.mine().sleeping.store(sleeping.into(), Ordering::Relaxed);
    }

    /// Tells the peer that this rank is on `processor`, and returns whether the peer last told of the same one. If so,
    /// a rank that spins would only keep its peer from running.
    pub fn shares_processor(&self, processor: usize) -> bool {
        // The word starts as 0, which must not pass for a processor's number.
        let here = processor as u32 + 1;
        // Relaxed: it is only a hint. Looking first leaves the line in the peer's cache.
        if self.mine().processor.load(Ordering::Relaxed) != here {
            self.mine().processor.store(here, Ordering::Relaxed);
        }
        self.theirs().processor.load(Ordering::Relaxed) == here
    }

    /// Whether the peer must be woken for what was pushed or popped before the last [`sleep_fence`]. It clears the
    /// peer's request, so each request costs one wake.
    #[inline]
    pub fn must_wake_peer(&self) -> bool {
        let sleeping = &self.theirs().sleeping;
        sleeping.load(Ordering::Relaxed) != 0 && sleeping.swap(0, Ordering::Relaxed) != 0
    }
}

/// Stands between a rank's stores and its loads on both sides of a sleep, so that either the sleeper sees
/// the message or the sender sees the sleeper. One call serves any number of ends.
#[inline]
pub fn sleep_fence() {
    fence(Ordering::SeqCst);
}
