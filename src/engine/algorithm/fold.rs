//! Combines operands that are all at hand, in the fixed order.
#![allow(unsafe_code)]

use crate::engine::endpoint::Endpoint;
use crate::memory::ALIGNMENT;
use crate::memory::Span;
use crate::operation::Reduction;
use crate::operation::Unit;
use crate::reduce::Pairing;
use crate::reduce::{self, Combine, Scalar};
use crate::{DataType, Error, Op, Result};

/// Operands are folded a block at a time, so that partial results never leave the first-level cache.
const BLOCK: usize = 8 << 10;

enum Combiner<'a> {
    Kernel(Combine),
    Closure(&'a mut dyn FnMut(Span, Span, Span) -> Result<()>),
    /// For a call with no data.
    None,
}

/// A task's arithmetic.
pub struct Fold<'a> {
    combiner: Combiner<'a>,
    /// The size of an element in bytes.
    pub size: usize,
    /// What this rank multiplies its input by.
    factor: Option<(DataType, Scalar)>,
    /// Set if the total is divided by the world size.
    mean: Option<DataType>,
}

impl<'a> Fold<'a> {
    pub const NONE: Self = Self { combiner: Combiner::None, size: 1, factor: None, mean: None };

    #[inline(always)]
    pub fn new(reduction: &'a mut Reduction<'_>, unit: Unit, ranks: usize) -> Result<Self> {
        let mut fold = Self { size: unit.size, ..Self::NONE };
        let combiner = match (reduction, unit.data_type) {
            (Reduction::Closure(closure), _) => Some(Combiner::Closure(&mut **closure)),
            (&mut Reduction::PreMulSum(factor), Some(data_type)) => {
                fold.factor = Some((data_type, factor));
                reduce::combine(data_type, Op::Sum).map(Combiner::Kernel)
            }
            (&mut Reduction::BuiltIn(op), Some(data_type)) => {
                match op {
                    Op::Avg if ranks == 1 => {}
                    Op::Avg if data_type.is_float() => {
                        fold.factor = Some((data_type, reduce::reciprocal(data_type, ranks)))
                    }
                    Op::Avg => fold.mean = Some(data_type),
                    _ => {}
                }
                reduce::combine(data_type, op).map(Combiner::Kernel)
            }
            _ => None,
        };
        let combiner =
            combiner.ok_or_else(|| Error::argument(format_args!("the CPU engine has no such reducer for {unit}")))?;
        Ok(Self { combiner, ..fold })
    }

    /// The most whole elements that fit in `bytes`, as bytes.
    #[inline]
    pub fn whole(&self, bytes: usize) -> usize {
        if self.size.is_power_of_two() { bytes & !(self.size - 1) } else { bytes - bytes % self.size }
    }

    /// A piece of this rank's input as an operand: in host memory, and multiplied by any factor.
    #[inline]
    pub fn operand(&self, endpoint: &mut Endpoint, track: usize, piece: Span, next: Span) -> Result<Span> {
        let input = endpoint.memory.load(track, piece, next)?;
        let Some((data_type, factor)) = self.factor else { return Ok(input) };
        let stride = endpoint.plan.piece();
        let scaled = endpoint.memory.scaled.take(endpoint.world.ranks * stride).part(track * stride, input.len());
        // SAFETY: both are host spans, and the count comes from the shorter.
        unsafe { reduce::scale(data_type, scaled.start(), input.start(), factor, scaled.len() / self.size) };
        Ok(scaled)
    }

    /// Turns a total over all ranks into the result.
    #[inline]
    pub fn conclude(&self, total: Span, ranks: usize) {
        if let Some(data_type) = self.mean {
            // SAFETY: a total is a writable host span.
            unsafe { reduce::divide(data_type, total.start(), ranks, total.len() / self.size) }
        }
    }

    /// Folds `count` operands, each as long as `out`, into it. `own` stands at `position`, and may be `out`
    /// itself. The others are the endpoint's loans, in order.
    #[inline]
    pub fn run(&mut self, endpoint: &mut Endpoint, out: Span, own: Span, position: usize, count: usize) -> Result<()> {
        if let (2, Combiner::Kernel(_)) = (count, &self.combiner) {
            let (left, right) = if position == 0 { (own, endpoint.loan(0)) } else { (endpoint.loan(0), own) };
            return self.combine(out, left, right);
        }
        self.run_in_blocks(endpoint, out, own, position, count)
    }

    fn run_in_blocks(
        &mut self,
        endpoint: &mut Endpoint,
        out: Span,
        own: Span,
        position: usize,
        count: usize,
    ) -> Result<()> {
        let pairing = Pairing::new(count);
        let block = self.whole(BLOCK).max(self.size);
        let stride = block.next_multiple_of(ALIGNMENT);
        let partials = endpoint.memory.partials.take((pairing.leaves.ilog2() as usize + 1) * stride);
        for offset in (0..out.len()).step_by(block) {
            let operand = |index: usize| {
                let whole = if index == position { own } else { endpoint.loan(index - usize::from(index > position)) };
                whole.part(offset, block)
            };
            let out = out.part(offset, block);
            let tree = Operands { pairing, operand: &operand, stride };
            out.copy_from(self.subtree(&tree, 0, pairing.leaves, out, partials)?);
        }
        Ok(())
    }

    /// Folds `leaves` leaves from `first`, and returns where the result is: `out`, or a lone operand.
    fn subtree(&mut self, tree: &Operands<'_>, first: usize, leaves: usize, out: Span, partials: Span) -> Result<Span> {
        let (left, right) = if leaves == 1 {
            let ranks = tree.pairing.ranks_at(first);
            if ranks.len() == 1 {
                return Ok((tree.operand)(ranks.start));
            }
            ((tree.operand)(ranks.start), (tree.operand)(ranks.start + 1))
        } else {
            // `out` may be an operand that has yet to be read, so only the last step writes it.
            let (half, deeper) = (leaves / 2, partials.part(tree.stride, usize::MAX));
            let left = self.subtree(tree, first, half, partials.part(0, out.len()), partials)?;
            (left, self.subtree(tree, first + half, half, deeper.part(0, out.len()), deeper)?)
        };
        self.combine(out, left, right).map(|()| out)
    }

    /// `out` may be either operand. Where it is `right`, `left` is a loan or a partial result, and may be overwritten.
    #[inline(always)]
    pub fn combine(&mut self, out: Span, left: Span, right: Span) -> Result<()> {
        match &mut self.combiner {
            Combiner::Kernel(kernel) => {
                let count = out.len().min(left.len()).min(right.len()) >> self.size.trailing_zeros();
                // SAFETY: all three are host spans of at least that many elements, the same or apart.
                unsafe { kernel(out.start(), left.start(), right.start(), count) }
            }
            Combiner::Closure(closure) => closure(out, left, right)?,
            Combiner::None => {}
        }
        Ok(())
    }
}

/// One block of every operand.
struct Operands<'a> {
    pairing: Pairing,
    operand: &'a dyn Fn(usize) -> Span,
    /// The distance between partial results.
    stride: usize,
}
