//! The shared-memory protocol between two ranks: a ring of messages each way, and slots that change hands.
//!
//! A message is one cache line: its sequence number, its call, and either a few bytes of data or the
//! number of a slot. Sending a slot gives it to the receiver, who uses it for its own next message,
//! because writing lines that a core has just read costs a fraction of taking them from another core.
//!
//! **Each direction always has a slot.** A rank *holds* the slots that it owns, has sent, or has been handed back. It
//! keeps a slot that it has read only if it then holds at most three quarters of them, and otherwise hands it back, for
//! the peer alone to take. So the peer always holds one too, and waits for a slot only while a message of its own is
//! unread. A rank cannot tell whether a slot that it sent was kept, and counts it as held until the peer sends it one
//! in that slot.
//!
//! Two *roving* cells change hands for the same reason. Each rank starts with one, uses them in the order that it
//! got them, and turns to its ring only when it holds neither. So in an even exchange the rings lie idle.
#![allow(unsafe_code)]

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

use crate::operation::Call;

/// The most data that fits in a message's own line.
pub const INLINE: usize = 32;
/// The longest message that a cell can announce.
pub const MAX_LEN: usize = (1 << 20) - 1;
pub const MAX_SLOTS: usize = 8;
const CELLS: usize = if cfg!(loom) { 2 } else { 16 };

/// What both ranks see. All zeros is the starting state.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct Shared {
    sides: [Side; 2],
    roving: [Apart<Cell>; 2],
    /// The slots that have been handed back, one bit each: a byte for each side to take.
    spare: Apart<AtomicU32>,
}

/// What one rank writes for the other.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
struct Side {
    cells: [Cell; CELLS],
    /// How many of the other's messages this rank is done with. Read only when their ring looks full.
    consumed: Apart<AtomicU32>,
    /// Whether this rank wants its bell rung.
    sleeping: Apart<AtomicU32>,
    /// One more than the processor on which this rank last waited in vain, or 0.
    processor: Apart<AtomicU32>,
}

/// Two lines to itself, since processors fetch lines in pairs.
#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
struct Apart<T>(T);

#[repr(C, align(64))]
#[cfg_attr(loom, derive(Default))]
struct Cell {
    /// From the low end: a mark (9 bits), the slot (3), the length (20), and how many of the ring's messages
    /// the sender has consumed (32). Storing it publishes the body.
    head: AtomicU64,
    body: UnsafeCell<Body>,
}

const MARK: u64 = 0x1ff;

/// The mark of the message that follows `count` others in a ring.
#[inline]
fn ring_mark(count: u32) -> u64 {
    u64::from(count.wrapping_add(1)) & MARK
}

/// The mark of a rank's message that follows `count` in its ring and `roved` in roving cells. The ranks write
/// a roving cell by turns, so the last bit tells this message from the reader's own, which it replaces.
#[inline]
fn roving_mark(count: u32, roved: u32) -> u64 {
    u64::from(count << 1 | !roved & 1) & MARK
}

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

/// A message that has arrived. It and its slot are this rank's until it is [popped](End::pop).
pub struct Arrival {
    pub body: *const Body,
    pub len: usize,
    /// Where the data is, if it is longer than [`INLINE`].
    pub slot: usize,
    consumed: u32,
}

/// One rank's private view of the pair.
pub struct End {
    mine: *const Side,
    theirs: *const Side,
    spare: *const AtomicU32,
    /// The roving cell that we start with, and then the peer's.
    roving: [*const Cell; 2],
    /// How many messages we have sent in roving cells, and how many we have popped from them.
    roved_out: u32,
    roved_in: u32,
    /// Whether the message last found at the front is in a roving cell.
    is_front_roving: bool,
    /// This and the next two count the messages in the rings.
    sent: u32,
    /// How many of our messages the peer had consumed when we last looked.
    acknowledged: u32,
    received: u32,
    /// The slots that we own, the most recently read last.
    free: [u8; MAX_SLOTS],
    owned: usize,
    slots: usize,
    /// The slots that we may hold, one bit each.
    held: u32,
    /// Where our byte of the spare slots starts.
    spare_shift: u32,
}

// SAFETY: the pointers are to memory that is made to be shared between threads.
unsafe impl Send for End {}

impl End {
    /// # Safety
    /// `shared` is in its starting state and outlives this end, and each `side` (0 or 1) is taken once.
    /// Both ends give the same even number of `slots`, from 2 to [`MAX_SLOTS`].
    pub unsafe fn new(shared: *const Shared, side: usize, slots: usize) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let Shared { sides, roving, spare } = unsafe { &*shared };
        let free = std::array::from_fn(|index| (side * slots / 2 + index) as u8);
        let (mine, theirs) = (&raw const sides[side], &raw const sides[1 - side]);
        Self {
            mine,
            theirs,
            spare: &raw const spare.0,
            roving: [side, 1 - side].map(|nth| &raw const roving[nth].0),
            roved_out: 0,
            roved_in: 0,
            is_front_roving: false,
            sent: 0,
            acknowledged: 0,
            received: 0,
            free,
            owned: slots / 2,
            slots,
            held: ((1 << (slots / 2)) - 1) << (side * slots / 2),
            spare_shift: 8 * side as u32,
        }
    }

    #[inline]
    fn sides(&self) -> (&Side, &Side) {
        // SAFETY: the memory outlives this end, by `new`'s contract.
        unsafe { (&*self.mine, &*self.theirs) }
    }

    #[inline]
    fn spare(&self) -> &AtomicU32 {
        // SAFETY: as for the sides.
        unsafe { &*self.spare }
    }

    /// The roving cell that takes our message number `nth` among such messages, and the peer's before and after it.
    #[inline]
    fn roving(&self, nth: u32) -> &Cell {
        // SAFETY: as for the sides.
        unsafe { &*self.roving[nth as usize % 2] }
    }

    /// How many roving cells are ours: 0, 1 or 2.
    #[inline]
    fn roving_held(&self) -> u32 {
        self.roved_in.wrapping_sub(self.roved_out).wrapping_add(1)
    }

    /// Sends a message of `len` bytes, unless there is no room. `fill` writes the body and, for data that
    /// is longer than [`INLINE`], the slot whose number it is given.
    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(*mut Body, usize)) -> bool {
        if !self.has_room() {
            return false;
        }
        let slot = if len > INLINE { self.take_slot() } else { Some(0) };
        let Some(slot) = slot else { return false };
        self.publish(slot, len, fill);
        true
    }

    /// Pops the front message, and sends a message in its `slot`. There must [be room](Self::has_room), and the
    /// slot must be [ours to keep](Self::may_keep).
    #[inline]
    pub fn pop_and_push(&mut self, slot: usize, len: usize, fill: impl FnOnce(*mut Body, usize)) {
        self.hold(slot);
        self.publish(slot, len, fill);
        self.pop(None);
    }

    /// Whether there is a cell for another message.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        if self.roving_held() > 0 {
            return true;
        }
        if self.sent.wrapping_sub(self.acknowledged) as usize == CELLS {
            // Acquire: the peer's reads of the cell come before our writes to it.
            self.acknowledged = self.sides().1.consumed.0.load(Ordering::Acquire);
        }
        self.sent.wrapping_sub(self.acknowledged) as usize != CELLS
    }

    #[inline(always)]
    fn publish(&mut self, slot: usize, len: usize, fill: impl FnOnce(*mut Body, usize)) {
        let (sent, roved, roves) = (self.sent, self.roved_out, self.roving_held() > 0);
        (self.sent, self.roved_out) = (sent.wrapping_add((!roves).into()), roved.wrapping_add(roves.into()));
        let (cell, mark) = match roves {
            true => (self.roving(roved), roving_mark(sent, roved)),
            false => (&self.sides().0.cells[sent as usize % CELLS], ring_mark(sent)),
        };
        #[cfg(loom)]
        cell.body.with_mut(|body| fill(body, slot));
        #[cfg(not(loom))]
        fill(cell.body.get(), slot);
        let head = mark | (slot as u64) << 9 | (len as u64) << 12 | u64::from(self.received) << 32;
        // Release: the body and the slot are written before the peer sees the mark.
        cell.head.store(head, Ordering::Release);
    }

    #[inline]
    fn take_slot(&mut self) -> Option<usize> {
        if self.owned == 0 {
            // Looking first keeps a waiting sender from pulling the line away from the peer.
            let ours = 0xff << self.spare_shift;
            if self.spare().load(Ordering::Relaxed) & ours == 0 {
                return None;
            }
            // Acquire: the peer's reads of these slots come before our writes to them.
            let spare = self.spare().fetch_and(!ours, Ordering::Acquire) >> self.spare_shift;
            debug_assert_eq!(spare & 0xff & !self.held, 0, "a slot was handed back that we did not send");
            for slot in (0..self.slots).filter(|slot| spare >> slot & 1 == 1) {
                self.free[self.owned] = slot as u8;
                self.owned += 1;
            }
        }
        self.owned = self.owned.checked_sub(1)?;
        Some(self.free[self.owned].into())
    }

    /// The oldest message that has not been popped.
    #[inline(always)]
    pub fn front(&mut self) -> Option<Arrival> {
        // Acquire: pairs with the store in `publish`.
        let look = |cell: &Cell, mark| {
            let head = cell.head.load(Ordering::Acquire);
            (head & MARK == mark).then(|| {
                #[cfg(loom)]
                let body = cell.body.with(|body| body);
                #[cfg(not(loom))]
                let body = cell.body.get().cast_const();
                let (len, slot) = ((head as u32 >> 12) as usize, (head >> 9) as usize % MAX_SLOTS);
                Arrival { body, len, slot, consumed: (head >> 32) as u32 }
            })
        };
        // The ring is read first, so that a roving message which was sent before the ring's is seen too.
        let in_ring = look(&self.sides().1.cells[self.received as usize % CELLS], ring_mark(self.received));
        let roving = match self.roving_held() {
            2 => None,
            _ => look(self.roving(!self.roved_in), roving_mark(self.received, self.roved_in)),
        };
        self.is_front_roving = roving.is_some();
        roving.or(in_ring)
    }

    /// Learns from `arrival` what the peer has consumed, which in two-way traffic saves ever asking. A message lies
    /// unread only during its collective, so the counts cannot have wrapped since.
    #[inline]
    pub fn heed(&mut self, arrival: &Arrival) {
        if self.sent.wrapping_sub(arrival.consumed) < self.sent.wrapping_sub(self.acknowledged) {
            self.acknowledged = arrival.consumed;
        }
    }

    /// Whether `slot`, which the peer has sent, stays with this rank when it is popped.
    #[inline]
    pub fn may_keep(&self, slot: usize) -> bool {
        self.held & 1 << slot != 0 || (self.held.count_ones() as usize) < self.slots * 3 / 4
    }

    #[inline]
    fn hold(&mut self, slot: usize) {
        self.held |= 1 << slot;
        debug_assert!((self.held.count_ones() as usize) < self.slots, "the peer is left with no slot");
    }

    /// Finishes with the message at the front, which came in `slot` or in its own line.
    #[inline]
    pub fn pop(&mut self, slot: Option<usize>) {
        match slot {
            Some(slot) if self.may_keep(slot) => {
                self.hold(slot);
                self.free[self.owned] = slot as u8;
                self.owned += 1;
            }
            Some(slot) => {
                self.held &= !(1 << slot);
                self.spare().fetch_or(1 << slot << (8 - self.spare_shift), Ordering::Release);
            }
            None => {}
        }
        if self.is_front_roving {
            self.roved_in = self.roved_in.wrapping_add(1);
        } else {
            self.received = self.received.wrapping_add(1);
            self.sides().0.consumed.0.store(self.received, Ordering::Release);
        }
    }

    /// Asks to be woken, or withdraws the request. After asking, a rank calls [`sleep_fence`] and looks once
    /// more before it sleeps.
    #[inline]
    pub fn set_sleeping(&self, sleeping: bool) {
        self.sides().0.sleeping.0.store(sleeping.into(), Ordering::Relaxed);
    }

    /// Tells the peer where this rank is running, and says whether the peer last told of the same place.
    pub fn shares_processor(&self, processor: usize) -> bool {
        let (here, (mine, theirs)) = (processor as u32 + 1, self.sides());
        // Relaxed: it is only a hint. Looking first leaves the line in the peer's cache.
        if mine.processor.0.load(Ordering::Relaxed) != here {
            mine.processor.0.store(here, Ordering::Relaxed);
        }
        theirs.processor.0.load(Ordering::Relaxed) == here
    }

    /// Whether the peer's bell must be rung for what was pushed or popped before the last [`sleep_fence`].
    #[inline]
    pub fn must_wake_peer(&self) -> bool {
        let sleeping = &self.sides().1.sleeping.0;
        sleeping.load(Ordering::Relaxed) != 0 && sleeping.swap(0, Ordering::Relaxed) != 0
    }
}

/// Stands between a rank's stores and its loads on both sides of a sleep, so that either the sleeper sees
/// the message or the sender sees the sleeper. One call serves any number of ends.
#[inline]
pub fn sleep_fence() {
    fence(Ordering::SeqCst);
}

#[cfg(all(test, loom))]
#[path = "ring_model.rs"]
mod model;

#[cfg(all(test, not(loom)))]
#[path = "ring_tests.rs"]
mod tests;
