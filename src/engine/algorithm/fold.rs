//! Combines operands that are all at hand, in the fixed order.

use crate::engine::endpoint::{Exchange, Workspace};
use crate::engine::plan::FOLD_BLOCK;
use crate::memory::{ALIGNMENT, Span, SpanMut};
use crate::operation::{Reduction, Task};
use crate::reduce::spans::{self, Combiner};
use crate::reduce::{self, Pairing, Scalar};
use crate::{DataType, Error, Op, Result};

enum Method<'a> {
    Kernel(Combiner),
    Closure(&'a dyn Fn(SpanMut, Span, Span) -> Result<()>),
    /// For a call with no data.
    None,
}

/// A task's arithmetic.
pub struct Fold<'a> {
    method: Method<'a>,
    /// The size of an element in bytes.
    pub size: usize,
    /// What this rank multiplies its input by.
    factor: Option<(DataType, Scalar)>,
    /// Set if the total is divided by the world size.
    mean: Option<DataType>,
}

impl<'a> Fold<'a> {
    pub const NONE: Self = Self { method: Method::None, size: 1, factor: None, mean: None };

    #[inline(always)]
    pub fn new(task: &Task<'a>) -> Result<Self> {
        let (unit, ranks) = (task.call.unit(), task.world.ranks);
        let mut fold = Self { size: unit.size, ..Self::NONE };
        let method = match (task.reduction, unit.data_type) {
            (Reduction::Closure(closure), _) => Some(Method::Closure(closure)),
            (Reduction::PreMulSum(factor), Some(data_type)) => {
                fold.factor = Some((data_type, factor));
                Combiner::new(data_type, Op::Sum).map(Method::Kernel)
            }
            (Reduction::BuiltIn(op), Some(data_type)) => {
                match op {
                    Op::Avg if ranks == 1 => {}
                    Op::Avg if data_type.is_float() => {
                        fold.factor = Some((data_type, reduce::reciprocal(data_type, ranks)))
                    }
                    Op::Avg => fold.mean = Some(data_type),
                    _ => {}
                }
                Combiner::new(data_type, op).map(Method::Kernel)
            }
            _ => None,
        };
        let method =
            method.ok_or_else(|| Error::argument(format_args!("the CPU engine has no such reducer for {unit}")))?;
        Ok(Self { method, ..fold })
    }

    /// The most whole elements that fit in `bytes`, as bytes.
    #[inline]
    pub fn whole(&self, bytes: usize) -> usize {
        if self.size.is_power_of_two() { bytes & !(self.size - 1) } else { bytes - bytes % self.size }
    }

    /// A piece of this rank's input as an operand: in host memory, and multiplied by any factor.
    #[inline]
    pub fn operand<'e>(
        &self,
        exchange: &mut Exchange<'e>,
        track: usize,
        piece: Span<'e>,
        next: Span,
    ) -> Result<Span<'e>> {
        let input = exchange.memory.load(track, piece, next)?;
        if self.factor.is_none() {
            return Ok(input);
        }
        let scaled = exchange.memory.scratch.operands.span().part(track * exchange.plan.piece(), input.len());
        self.prepare(scaled, input);
        Ok(*scaled)
    }

    /// Whether inputs are operands as they are, and only our own kernels read them.
    pub fn reads_inputs_in_place(&self) -> bool {
        self.factor.is_none() && matches!(self.method, Method::Kernel(_))
    }

    /// Copies `input` to `operand`, multiplied by any factor.
    pub fn prepare(&self, operand: SpanMut, input: Span) {
        match self.factor {
            Some((data_type, factor)) => spans::scale(data_type, operand, input, factor),
            None => operand.copy_from(input),
        }
    }

    /// Turns a total over all ranks into the result.
    #[inline]
    pub fn conclude(&self, total: SpanMut, ranks: usize) {
        if let Some(data_type) = self.mean {
            spans::divide(data_type, total, ranks);
        }
    }

    /// Folds `count` operands, each as long as `out`, into it. `own` stands at `position`, and may be `out`
    /// itself. The others are the exchange's loans, in order.
    #[inline]
    pub fn run(&self, exchange: &Exchange, out: SpanMut, own: Span, position: usize, count: usize) -> Result<()> {
        if let (2, Method::Kernel(_)) = (count, &self.method) {
            let (left, right) = if position == 0 { (own, exchange.loan(0)) } else { (exchange.loan(0), own) };
            return self.combine(out, left, right);
        }
        let loan = |index: usize| exchange.loan(index - usize::from(index > position));
        self.run_on(exchange.memory.scratch, out, count, &|index| if index == position { own } else { loan(index) })
    }

    /// Folds `count` operands, each as long as `out`, into it. One of them may be `out` itself.
    pub fn run_on<'s>(
        &self,
        scratch: &Workspace,
        out: SpanMut,
        count: usize,
        whole: &dyn Fn(usize) -> Span<'s>,
    ) -> Result<()> {
        let pairing = Pairing::new(count);
        let block = self.whole(FOLD_BLOCK).max(self.size);
        let stride = block.next_multiple_of(ALIGNMENT);
        let partials = scratch.partials.take((pairing.leaves.ilog2() as usize + 1) * stride);
        for offset in (0..out.len()).step_by(block) {
            let (out, operand) = (out.part(offset, block), |index| whole(index).part(offset, block));
            let tree = Leaves { pairing, operand: &operand, stride };
            out.copy_from(self.subtree(&tree, 0, pairing.leaves, out, partials)?);
        }
        Ok(())
    }

    /// Folds `leaves` leaves from `first`, and returns where the result is: `out`, or a lone operand.
    fn subtree<'s>(
        &self,
        tree: &Leaves<'s>,
        first: usize,
        leaves: usize,
        out: SpanMut<'s>,
        partials: SpanMut<'s>,
    ) -> Result<Span<'s>> {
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
        self.combine(out, left, right).map(|()| *out)
    }

    /// `out` may be either operand.
    #[inline(always)]
    pub fn combine(&self, out: SpanMut, left: Span, right: Span) -> Result<()> {
        match self.method {
            Method::Kernel(kernel) => kernel.apply(out, left, right),
            Method::Closure(closure) => closure(out, left, right)?,
            Method::None => {}
        }
        Ok(())
    }
}

/// One block of every operand.
struct Leaves<'a> {
    pairing: Pairing,
    operand: &'a dyn Fn(usize) -> Span<'a>,
    /// The distance between partial results.
    stride: usize,
}
