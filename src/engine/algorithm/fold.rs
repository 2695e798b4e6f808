//! Combines operands that are all at hand, in the order of a tree.

use crate::engine::endpoint::{Exchange, Workspace};
use crate::engine::plan::FOLD_BLOCK;
use crate::memory::{ALIGNMENT, Span, SpanMut};
use crate::operation::{Reduction, Task};
use crate::reduce::spans::{self, Combiner};
use crate::reduce::{self, Pairing, Scalar};
use crate::{DataType, Error, MAX_RANKS, Op, Result};

type Operands<'f, 's> = &'f dyn Fn(usize) -> (u32, Span<'s>);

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

    /// The same, for a task that may only move data.
    pub fn if_any(task: &Task<'a>) -> Result<Self> {
        if matches!(task.reduction, Reduction::None) { Ok(Self::NONE) } else { Self::new(task) }
    }

    /// The most whole elements that fit in `bytes`, as bytes.
    #[inline]
    pub fn whole(&self, bytes: usize) -> usize {
        if self.size.is_power_of_two() { bytes & !(self.size - 1) } else { bytes - bytes % self.size }
    }

    /// A piece of this rank's input as an operand for `rank`, multiplied by any factor.
    #[inline]
    pub fn operand<'e>(&self, exchange: &Exchange<'e>, rank: usize, input: Span<'e>) -> Span<'e> {
        if self.factor.is_none() {
            return input;
        }
        let scaled = exchange.scratch.operands.span().part(rank * exchange.plan.piece(), input.len());
        self.prepare(scaled, input);
        *scaled
    }

    /// Whether inputs are operands as they are, and only our own kernels read them.
    pub fn reads_inputs_in_place(&self) -> bool {
        self.factor.is_none() && matches!(self.method, Method::Kernel(_))
    }

    pub fn scales(&self) -> bool {
        self.factor.is_some()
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

    /// Folds an operand from each of `ranks` ranks, in the fixed order. See [`run`](Self::run).
    #[inline]
    pub fn run_on<'s>(
        &self,
        scratch: &Workspace,
        out: SpanMut,
        ranks: usize,
        operand: &impl Fn(usize) -> Span<'s>,
    ) -> Result<()> {
        let pairing = Pairing::new(ranks);
        self.run(scratch, out, ranks, &|rank| (pairing.depth(rank), operand(rank)))
    }

    /// Folds `count` operands, each as long as `out`, into it. One of them may be `out` itself.
    /// They are the leaves of a binary tree, from left to right, and each comes with its depth.
    #[inline]
    pub fn run<'s>(&self, scratch: &Workspace, out: SpanMut, count: usize, operand: Operands<'_, 's>) -> Result<()> {
        match (count, &self.method) {
            (2, Method::Kernel(_)) => self.combine(out, operand(0).1, operand(1).1),
            _ => self.run_in_blocks(scratch, out, count, operand),
        }
    }

    fn run_in_blocks(&self, scratch: &Workspace, out: SpanMut, count: usize, operand: Operands<'_, '_>) -> Result<()> {
        let block = self.whole(FOLD_BLOCK).max(self.size);
        let (stride, partials) = (block.next_multiple_of(ALIGNMENT), scratch.partials.span());
        // The subtrees that wait for their right siblings.
        let mut waiting = [(0, Span::EMPTY); MAX_RANKS.ilog2() as usize + 1];
        for offset in (0..out.len()).step_by(block) {
            let (out, mut height) = (out.part(offset, block), 0);
            for index in 0..count {
                let (mut depth, whole) = operand(index);
                let mut right = whole.part(offset, block);
                while height > 0 && waiting[height - 1].0 == depth {
                    (height, depth) = (height - 1, depth - 1);
                    // `out` may be an operand that has yet to be read, so only the last step writes it.
                    let is_last = height == 0 && index == count - 1;
                    let total = if is_last { out } else { partials.part(height * stride, out.len()) };
                    self.combine(total, waiting[height].1, right)?;
                    right = *total;
                }
                waiting[height] = (depth, right);
                height += 1;
            }
            out.copy_from(waiting[0].1);
        }
        Ok(())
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
