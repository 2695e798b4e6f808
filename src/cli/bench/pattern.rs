//! Inputs that follow from rank and index, so that each rank can check its results alone.
#![allow(unsafe_code)]

use crate::{DataType, Op, reduce};

/// A prime, so that a block which lands in the wrong place shows, and no less than the number of ranks.
const PERIOD: usize = 1031;
const _: () = assert!(PERIOD >= crate::MAX_RANKS);

/// [`PERIOD`] elements, which repeat to fill a buffer.
pub(super) struct Pattern {
    data_type: DataType,
    bytes: Vec<u8>,
}

impl Pattern {
    /// What `rank` contributes to a reduction by `op`, or to a collective that only moves data.
    pub fn input(data_type: DataType, op: Option<Op>, rank: usize, ranks: usize) -> Self {
        let element = |index: usize| {
            let mixed = ((index * PERIOD + rank + 1) as u64).wrapping_pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let random = mixed ^ mixed >> 32;
            // Only two ranks have a say in each element, so that no order of rounding gives another result.
            let is_neutral = (index + rank) % ranks >= 2;
            match op {
                _ if !data_type.is_float() => random.to_ne_bytes(),
                Some(Op::Sum | Op::Avg) if is_neutral => [0; 8],
                Some(Op::Prod) if is_neutral => reduce::reciprocal(data_type, 1),
                _ => reduce::reciprocal(data_type, 1 + random as usize % 13),
            }
        };
        let bytes = (0..PERIOD).flat_map(|index| element(index).into_iter().take(data_type.size())).collect();
        Self { data_type, bytes }
    }

    /// What reducing every rank's input gives, worked out serially.
    pub fn reduced(data_type: DataType, op: Op, ranks: usize) -> Self {
        let term = |rank| {
            let mut term = Self::input(data_type, Some(op), rank, ranks);
            if op == Op::Avg {
                let data = term.bytes.as_mut_ptr();
                // SAFETY: a pattern has `PERIOD` elements.
                unsafe { reduce::scale(data_type, data, data, reduce::reciprocal(data_type, ranks), PERIOD) };
            }
            term
        };
        let mut total = term(0);
        let data = total.bytes.as_mut_ptr();
        if let Some(combine) = reduce::combine(data_type, op) {
            // SAFETY: both patterns have `PERIOD` elements.
            (1..ranks).for_each(|rank| unsafe { combine(data, data, term(rank).bytes.as_ptr(), PERIOD) });
        }
        if op == Op::Avg {
            // SAFETY: a pattern has `PERIOD` elements.
            unsafe { reduce::divide(data_type, data, ranks, PERIOD) };
        }
        total
    }

    pub fn tile(&self, buffer: &mut [u8]) {
        buffer.chunks_mut(self.bytes.len()).for_each(|tile| tile.copy_from_slice(&self.bytes[..tile.len()]));
    }

    /// Counts the elements of `actual` that differ from this pattern, read from byte `start` on.
    pub fn count_wrong(mut self, actual: &[u8], start: usize) -> u64 {
        let (size, len) = (self.data_type.size(), self.bytes.len());
        self.bytes.rotate_left(start % len);
        let wrong_tiles = actual.chunks(len).filter(|tile| !self.bytes.starts_with(tile));
        let pairs = wrong_tiles.flat_map(|tile| tile.chunks(size).zip(self.bytes.chunks(size)));
        pairs.filter(|(actual, expected)| actual != expected).count() as u64
    }
}
