//! The kernels, applied safely to host spans. Each stops at the end of its shortest span.

use super::{Combine, Scalar};
use crate::memory::{Span, SpanMut};
use crate::{DataType, Op};

/// The kernel for one data type and operator.
#[derive(Clone, Copy)]
pub(crate) struct Combiner {
    kernel: Combine,
    /// The size of an element, as a power of two.
    shift: u32,
}

impl Combiner {
    /// `None` for a bitwise operator on floats. [`Op::Avg`] gives the sum.
    #[inline]
    pub fn new(data_type: DataType, op: Op) -> Option<Self> {
        Some(Self { kernel: super::combine(data_type, op)?, shift: data_type.size().trailing_zeros() })
    }

    /// Sets `out` to `left` combined with `right`. `out` may be either of them.
    #[inline(always)]
    pub fn apply(self, out: SpanMut, left: Span, right: Span) {
        debug_assert!([left, right].iter().all(|&input| input.address() == out.address() || !input.overlaps(*out)));
        let count = out.len().min(left.len()).min(right.len()) >> self.shift;
        // SAFETY: all three cover that many elements. Kernels make no references, so an overlap spoils only the result.
        unsafe { (self.kernel)(out.as_mut_ptr(), left.as_ptr(), right.as_ptr(), count) }
    }
}

/// Sets `out` to `input` times `factor`.
pub(crate) fn scale(data_type: DataType, out: SpanMut, input: Span, factor: Scalar) {
    let count = out.len().min(input.len()) / data_type.size();
    // SAFETY: both spans cover that many elements. Kernels make no references, so an overlap spoils only the result.
    unsafe { super::scale(data_type, out.as_mut_ptr(), input.as_ptr(), factor, count) }
}

/// Divides each integer by `ranks`, toward zero.
pub(crate) fn divide(data_type: DataType, data: SpanMut, ranks: usize) {
    // SAFETY: the span covers that many elements.
    unsafe { super::divide(data_type, data.as_mut_ptr(), ranks, data.len() / data_type.size()) }
}
