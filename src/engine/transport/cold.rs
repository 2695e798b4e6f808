//! Slots that one core writes while the other still holds their lines, as in one-way traffic.
//!
//! Where the two cores share a cache, ordinary stores are best. Where they do not, taking each line from
//! the other core is several times slower than streaming it to memory. Which holds can change whenever a
//! thread or a virtual processor is moved, so a link times both ways and keeps to the quicker.

use std::time::Instant;

use crate::memory::streaming;
use crate::memory::{Span, SpanMut};

/// Below this, the clock and the fence cost more than the choice can save.
const WORTH_CHOOSING: usize = 8 << 10;
/// One write in this many goes the way that has been losing.
const RETRY: u32 = 64;

#[derive(Default)]
pub struct ColdWriter {
    writes: u32,
    /// The nanoseconds that a KiB last took, with ordinary stores and with streaming ones.
    costs: [u64; 2],
}

impl ColdWriter {
    /// Copies into `slot`, which starts on a cache line.
    #[inline]
    pub fn write(&mut self, slot: SpanMut, data: Span) {
        if data.len() < WORTH_CHOOSING || !cfg!(target_arch = "x86_64") {
            slot.copy_from(data)
        } else {
            self.choose(slot, data)
        }
    }

    fn choose(&mut self, slot: SpanMut, data: Span) {
        // The reader of a streamed slot must go to memory, which takes about four times as long as the writing did.
        let streaming_wins = self.costs[0] > 4 * self.costs[1];
        self.writes = self.writes.wrapping_add(1);
        let (streams, began) = (streaming_wins != self.writes.is_multiple_of(RETRY), Instant::now());
        if streams {
            streaming::copy(slot, data)
        } else {
            slot.copy_from(data)
        }
        let (cost, last) =
            ((began.elapsed().as_nanos() as u64) / (data.len() as u64 >> 10), &mut self.costs[usize::from(streams)]);
        // A write that was interrupted, or met fresh pages, must not settle the matter by itself.
        *last = if *last == 0 { cost } else { cost.min(2 * *last) };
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
