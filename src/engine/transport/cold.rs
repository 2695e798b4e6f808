//! Slots that one core writes while the other still holds their lines, as in one-way traffic.
//!
//! Where the two cores share a cache, ordinary stores are best. Where they do not, taking each line from
//! the other core is several times slower than streaming it to memory. Which holds can change whenever a
//! thread or a virtual processor is moved, so a link times both ways and keeps to the quicker.

use std::time::Instant;

use crate::memory::streaming;
use crate::memory::{Span, SpanMut};

/// For a write of fewer bytes, the clock and the fence cost more than the choice can save.
const WORTH_CHOOSING: usize = 8 << 10;
/// One write in this many goes the way that has been losing, to see whether it still does.
const RETRY: u32 = 64;
/// The reader of a streamed slot must go to memory, which takes about four times as long as the writing did. So
/// streaming wins only if it writes this many times as fast.
const STREAMING_HANDICAP: u64 = 4;

/// Writes slots with ordinary or with streaming stores, whichever has been quicker.
#[derive(Default)]
pub struct ColdWriter {
    writes: u32,
    /// The nanoseconds that a KiB last took with ordinary stores, or 0 before the first such write.
    ordinary_cost: u64,
    /// The nanoseconds that a KiB last took with streaming stores, or 0 before the first such write.
    streaming_cost: u64,
}

impl ColdWriter {
    /// Copies `data` into `slot`, which is as long and starts on a cache line.
    #[inline]
    pub fn write(&mut self, slot: SpanMut, data: Span) {
        debug_assert!(slot.address().is_multiple_of(64));
        if data.len() < WORTH_CHOOSING || !cfg!(target_arch = "x86_64") {
            slot.copy_from(data)
        } else {
            self.write_timed(slot, data)
        }
    }

    fn write_timed(&mut self, slot: SpanMut, data: Span) {
        let streaming_wins = self.ordinary_cost > STREAMING_HANDICAP * self.streaming_cost;
        self.writes = self.writes.wrapping_add(1);
        let is_retry = self.writes.is_multiple_of(RETRY);
        let streams = if is_retry { !streaming_wins } else { streaming_wins };

        let began = Instant::now();
        if streams {
            streaming::copy(slot, data)
        } else {
            slot.copy_from(data)
        }
        let kibibytes = data.len() as u64 >> 10;
        let cost = began.elapsed().as_nanos() as u64 / kibibytes;

        let last_cost = if streams { &mut self.streaming_cost } else { &mut self.ordinary_cost };
        // A cost at most doubles, so that a write that was interrupted, or met fresh pages, does not settle the matter.
        *last_cost = if *last_cost == 0 { cost } else { cost.min(2 * *last_cost) };
    }
}

/// Prepares a slot that has been read for the peer to write again. What it held is lost.
///
/// An AMD core takes a line that the other has written several times as fast as one that it has only read.
pub fn hand_back(slot: SpanMut) {
    if streaming::is_amd() {
        streaming::dirty_lines(slot);
    }
}
