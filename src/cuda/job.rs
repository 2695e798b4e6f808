//! What one launch of the kernel in `fold.cu` is to do.

use crate::memory::{Span, SpanMut};
use crate::reduce::{self, Pairing, Scalar};
use crate::types::identity;
use crate::{DataType, Op};

/// The kernel's argument, laid out as in `fold.cu`. Its operands and outputs are equally long device spans. Any two
/// of them are the same bytes, or have none in common.
#[derive(Clone)]
#[repr(C)]
pub(crate) struct KernelJob {
    operands: [u64; Self::MOST_OPERANDS],
    outputs: [u64; Self::MOST_OPERANDS],
    /// After each operand is put on a stack, how many times the top two there are combined.
    merges: [u8; Self::MOST_OPERANDS],
    pub(super) bytes: u64,
    /// Unless it is 0, a word of the elements by which every operand is multiplied.
    factor: u64,
    /// A word of the result of folding no operands.
    constant: u64,
    /// The address of the word that [`SideUse`] speaks of.
    side: u64,
    /// How far side 1 is from side 0.
    side_bytes: u64,
    /// A [`SideUse`], or 0 for a job that follows no word.
    side_use: u32,
    operand_count: u32,
    output_count: u32,
    data_type: u32,
    element_bits: u32,
    op: u32,
    /// What an integer result is divided by, if it is over 1.
    divisor: u32,
    /// If it is 1, the second operand goes to the second output, and neither is counted.
    swaps: u32,
}

/// How a job follows a word, read when it runs, that says which of two sides of some memory is filled next.
/// The job's own addresses are those of side 0.
#[derive(Clone, Copy)]
pub(crate) enum SideUse {
    /// The outputs are on that side. After a failure, the job does nothing.
    Fills = 1,
    /// The operands are on the other side. After a failure they are not read, and the result is all-ones bytes.
    ReadsOther = 2,
    /// The word itself is copied to the output. Reading host memory takes microseconds, and the kernel's thread blocks
    /// do it one at a time, so the other jobs follow such a copy.
    Copies = 3,
}

impl KernelJob {
    pub const MOST_OPERANDS: usize = 32;
    /// The value of the side's word after a failure.
    pub const FAILED: u32 = 2;

    fn new(operands: &[Span<'_>], outputs: &[SpanMut<'_>]) -> Self {
        let bytes = outputs.first().map_or(0, |output| output.len());
        let mut spans = operands.iter().copied().chain(outputs.iter().map(|output| **output));
        assert!(bytes == 0 || spans.all(|span| span.on_device() && span.len() == bytes));
        assert!(operands.len().max(outputs.len()) <= Self::MOST_OPERANDS);
        Self {
            operands: std::array::from_fn(|index| operands.get(index).map_or(0, |span| span.address() as u64)),
            outputs: std::array::from_fn(|index| outputs.get(index).map_or(0, |span| span.address() as u64)),
            merges: [0; _],
            bytes: bytes as u64,
            factor: 0,
            constant: 0,
            side: 0,
            side_bytes: 0,
            side_use: 0,
            operand_count: operands.len() as u32,
            output_count: outputs.len() as u32,
            data_type: DataType::U8 as u32,
            element_bits: 8,
            op: 0,
            divisor: 1,
            swaps: 0,
        }
    }

    /// Copies `from` to each of `outputs`.
    pub fn copy(from: Span<'_>, outputs: &[SpanMut<'_>]) -> Self {
        Self::new(&[from], outputs)
    }

    /// Copies the side's word, which is in pinned memory at the device address `side`, to `output`.
    pub fn copy_side(side: u64, output: SpanMut<'_>) -> Self {
        Self::new(&[], &[output]).following(SideUse::Copies, side, 0)
    }

    /// Copies each operand to its output. Both are read before either is written.
    pub fn swap(operands: [Span<'_>; 2], outputs: [SpanMut<'_>; 2]) -> Self {
        Self { operand_count: 1, output_count: 1, swaps: 1, ..Self::new(&operands, &outputs) }
    }

    /// Reduces one operand of each rank's, in the fixed order.
    pub fn reduce(data_type: DataType, op: Op, operands: &[Span<'_>], outputs: &[SpanMut<'_>]) -> Self {
        let ranks = operands.len();
        let mut job = Self::combining(data_type, op, operands, outputs);
        // The depths, in the tree of the fixed order, of the partial results on the kernel's stack. Two at the same
        // depth are siblings, and combine into their parent.
        let mut stack = Vec::new();
        for rank in 0..ranks {
            let mut depth = Pairing::new(ranks).depth(rank);
            while stack.last() == Some(&depth) {
                stack.pop();
                job.merges[rank] += 1;
                depth -= 1;
            }
            stack.push(depth);
        }
        debug_assert!(stack.len() <= 1);
        match op {
            Op::Avg if ranks == 1 => {}
            Op::Avg if data_type.is_float() => job.factor = repeated(data_type, reduce::reciprocal(data_type, ranks)),
            Op::Avg => job.divisor = ranks as u32,
            _ => {}
        }
        job
    }

    /// Reduces the operands of the first ranks as a scan does: in whole groups of 2^k ranks, the last of them first.
    pub fn prefix(data_type: DataType, op: Op, operands: &[Span<'_>], output: SpanMut<'_>) -> Self {
        let mut job = Self::combining(data_type, op, operands, &[output]);
        for rank in 0..operands.len() {
            // The stack holds a partial result for each set bit of `rank`. Adding an operand carries as in a binary
            // counter, and the last operand is combined with all that is left.
            let is_last = rank + 1 == operands.len();
            job.merges[rank] = if is_last { rank.count_ones() } else { rank.trailing_ones() } as u8;
        }
        job.constant = repeated(data_type, identity(data_type, op));
        job
    }

    fn combining(data_type: DataType, op: Op, operands: &[Span<'_>], outputs: &[SpanMut<'_>]) -> Self {
        let element_bits = 8 * data_type.size() as u32;
        Self { data_type: data_type as u32, element_bits, op: op as u32, ..Self::new(operands, outputs) }
    }

    /// Has the job follow the word at the device address `side`. The sides are `side_bytes` apart.
    pub fn following(self, side_use: SideUse, side: u64, side_bytes: usize) -> Self {
        Self { side_use: side_use as u32, side, side_bytes: side_bytes as u64, ..self }
    }
}

/// A word that is filled with copies of `element`.
fn repeated(data_type: DataType, element: Scalar) -> u64 {
    u64::from_ne_bytes(std::array::from_fn(|index| element[index % data_type.size()]))
}
