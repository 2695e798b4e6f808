//! One rank's account of the slots that a pair shares.
//!
//! A rank *owns* the slots that it may write now. It *holds* those, the ones that it has sent, and the ones that it has
//! been handed back. A rank cannot tell whether the peer kept a slot that it sent, and counts the slot as held until
//! the peer sends a message in it.
//!
//! **Each direction always has a slot.** A rank keeps a slot that it has read only if it then holds at most three
//! quarters of them, and otherwise hands it back, for the peer alone to take. So the peer always holds one too, and
//! waits for a slot only while a message of its own is unread.

use super::layout::MAX_SLOTS;
use super::{AtomicU32, Ordering};

/// Each side has this many bits of the shared word of spare slots.
const BITS_PER_SIDE: u32 = 8;
const SIDE_MASK: u32 = (1 << BITS_PER_SIDE) - 1;

const _: () = assert!(MAX_SLOTS <= BITS_PER_SIDE as usize);

pub(super) struct SlotAccount {
    /// The shared word of the slots that have been handed back.
    spare: *const AtomicU32,
    /// Where this side's bits of `spare` start.
    spare_shift: u32,
    /// A stack of the slots that this rank owns, so that the one read last, which is warmest in the cache, is used
    /// first.
    owned: [u8; MAX_SLOTS],
    owned_count: usize,
    /// How many slots the pair has.
    total: usize,
    /// The slots that this rank holds, one bit each.
    held: u32,
}

impl SlotAccount {
    /// Side 0 starts with the lower half of the `total` slots, and side 1 with the upper half.
    ///
    /// # Safety
    /// `spare` outlives the account.
    pub unsafe fn new(spare: &AtomicU32, side: usize, total: usize) -> Self {
        debug_assert!(total.is_multiple_of(2) && (2..=MAX_SLOTS).contains(&total));
        let half = total / 2;
        let first = side * half;
        Self {
            spare,
            spare_shift: BITS_PER_SIDE * side as u32,
            owned: std::array::from_fn(|index| (first + index) as u8),
            owned_count: half,
            total,
            held: ((1 << half) - 1) << first,
        }
    }

    #[inline]
    fn spare(&self) -> &AtomicU32 {
        // SAFETY: the word outlives the account, by the contract of `new`.
        unsafe { &*self.spare }
    }

    /// Takes a slot to send a message in, if this rank owns one or has been handed one back.
    #[inline]
    pub fn take(&mut self) -> Option<usize> {
        if self.owned_count == 0 {
            let own_bits = SIDE_MASK << self.spare_shift;
            // Looking first keeps a waiting sender from pulling the line away from the peer.
            if self.spare().load(Ordering::Relaxed) & own_bits == 0 {
                return None;
            }
            // Acquire: the peer's reads of these slots come before our writes to them.
            let handed_back = self.spare().fetch_and(!own_bits, Ordering::Acquire) >> self.spare_shift;
            debug_assert_eq!(handed_back & SIDE_MASK & !self.held, 0, "a slot was handed back that we did not send");
            for slot in (0..self.total).filter(|slot| (handed_back >> slot) & 1 == 1) {
                self.own(slot);
            }
        }
        self.owned_count = self.owned_count.checked_sub(1)?;
        Some(self.owned[self.owned_count].into())
    }

    /// Whether `slot`, which the peer has sent, stays with this rank once it has been read.
    #[inline]
    pub fn may_keep(&self, slot: usize) -> bool {
        self.held & (1 << slot) != 0 || (self.held.count_ones() as usize) < self.total * 3 / 4
    }

    /// Counts `slot`, which the peer has sent, as held by this rank.
    #[inline]
    pub fn hold(&mut self, slot: usize) {
        debug_assert!(self.may_keep(slot));
        self.held |= 1 << slot;
        debug_assert!((self.held.count_ones() as usize) < self.total, "the peer is left with no slot");
    }

    /// Finishes with a `slot` that has been read: keeps it if this rank may, and otherwise hands it back.
    #[inline]
    pub fn keep_or_hand_back(&mut self, slot: usize) {
        if self.may_keep(slot) {
            self.hold(slot);
            self.own(slot);
        } else {
            self.held &= !(1 << slot);
            let peers_shift = BITS_PER_SIDE - self.spare_shift;
            // Release: our reads of the slot come before the peer's writes to it.
            self.spare().fetch_or((1 << slot) << peers_shift, Ordering::Release);
        }
    }

    #[inline(always)]
    fn own(&mut self, slot: usize) {
        self.owned[self.owned_count] = slot as u8;
        self.owned_count += 1;
    }
}
