//! Inputs that follow from rank and index, so that each rank can check its results alone.
#![allow(unsafe_code)]

use crate::{DataType, Op, reduce};

/// The number of elements after which a pattern repeats. It is prime, so that a block in the wrong place shows. It is
/// no less than the number of ranks, so that each rank and index have a seed of their own.
const PERIOD: usize = 1031;
const _: () = assert!(PERIOD >= crate::MAX_RANKS);

/// [`PERIOD`] elements, which repeat to fill a buffer.
pub(super) struct BenchPattern {
    data_type: DataType,
    bytes: Vec<u8>,
}

impl BenchPattern {
    /// What `rank` contributes to a reduction by `op`, or to a collective that only moves data.
    pub fn input(data_type: DataType, op: Option<Op>, rank: usize, ranks: usize) -> Self {
        let mut bytes = Vec::with_capacity(PERIOD * data_type.size());
        for index in 0..PERIOD {
            bytes.extend_from_slice(&element(data_type, op, index, rank, ranks)[..data_type.size()]);
        }
        Self { data_type, bytes }
    }

    /// What reducing every rank's input gives, worked out serially.
    pub fn reduced(data_type: DataType, op: Op, ranks: usize) -> Self {
        let mut total = Self::operand(data_type, op, 0, ranks);
        debug_assert_eq!(total.bytes.len(), PERIOD * data_type.size());
        let data = total.bytes.as_mut_ptr();
        if let Some(combine) = reduce::combine(data_type, op) {
            for rank in 1..ranks {
                let next = Self::operand(data_type, op, rank, ranks);
                // SAFETY: both patterns have `PERIOD` elements.
                unsafe { combine(data, data, next.bytes.as_ptr(), PERIOD) };
            }
        }
        if op == Op::Avg {
            // SAFETY: a pattern has `PERIOD` elements.
            unsafe { reduce::divide(data_type, data, ranks, PERIOD) };
        }
        total
    }

    /// The input of `rank` as it enters the reduction. For an average it is scaled first, as the engine scales it.
    fn operand(data_type: DataType, op: Op, rank: usize, ranks: usize) -> Self {
        let mut operand = Self::input(data_type, Some(op), rank, ranks);
        debug_assert_eq!(operand.bytes.len(), PERIOD * data_type.size());
        if op == Op::Avg {
            let data = operand.bytes.as_mut_ptr();
            // SAFETY: a pattern has `PERIOD` elements.
            unsafe { reduce::scale(data_type, data, data, reduce::reciprocal(data_type, ranks), PERIOD) };
        }
        operand
    }

    /// Fills `buffer` with repetitions of this pattern.
    pub fn repeat_into(&self, buffer: &mut [u8]) {
        for period in buffer.chunks_mut(self.bytes.len()) {
            period.copy_from_slice(&self.bytes[..period.len()]);
        }
    }

    /// Counts the elements of `actual` that differ from this pattern, read from byte `start` on.
    pub fn count_wrong(mut self, actual: &[u8], start: usize) -> u64 {
        let element_size = self.data_type.size();
        let period_len = self.bytes.len();
        self.bytes.rotate_left(start % period_len);
        // Comparing whole periods first is much faster, and nearly all of them are right.
        let wrong_periods = actual.chunks(period_len).filter(|period| !self.bytes.starts_with(period));
        let pairs = wrong_periods.flat_map(|period| period.chunks(element_size).zip(self.bytes.chunks(element_size)));
        pairs.filter(|(actual, expected)| actual != expected).count() as u64
    }
}

/// Element number `index` of the input of `rank`, in the first bytes of the result.
fn element(data_type: DataType, op: Option<Op>, index: usize, rank: usize, ranks: usize) -> [u8; 8] {
    // A cheap hash. The factor is 2^64 divided by the golden ratio, which spreads the seed over all the bits.
    let seed = (index * PERIOD + rank + 1) as u64;
    let mixed = seed.wrapping_pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let random = mixed ^ (mixed >> 32);
    if !data_type.is_float() {
        return random.to_ne_bytes();
    }
    // Only two ranks have a say in each float, so that no order of rounding gives another result. The other ranks give
    // the operator's identity.
    let is_neutral = (index + rank) % ranks >= 2;
    match op {
        Some(Op::Sum | Op::Avg) if is_neutral => [0; 8],
        Some(Op::Prod) if is_neutral => reduce::reciprocal(data_type, 1),
        _ => reduce::reciprocal(data_type, 1 + random as usize % 13),
    }
}
