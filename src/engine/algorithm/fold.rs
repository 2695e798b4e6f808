//! Combines operands that are all at hand, in the order of a tree.

use crate::engine::endpoint::{Exchange, Workspace};
use crate::engine::plan::FOLD_TILE;
use crate::memory::{ALIGNMENT, Span, SpanMut};
use crate::operation::{Reduction, Task};
use crate::reduce::spans::{self, Combiner};
use crate::reduce::{self, Pairing, Scalar};
use crate::{DataType, Error, MAX_RANKS, Op, Result};

/// A leaf of the binary tree along which a fold combines. The leaves' depths, from left to right, give its shape.
#[derive(Clone, Copy)]
pub struct FoldOperand<'s> {
    pub depth: u32,
    pub data: Span<'s>,
}

impl FoldOperand<'_> {
    pub const EMPTY: Self = Self { depth: 0, data: Span::EMPTY };
}

/// Gives a fold's operands by their index, from the left.
type OperandSource<'f, 's> = &'f dyn Fn(usize) -> FoldOperand<'s>;

/// What combines two operands.
enum Arithmetic<'a> {
    Kernel(Combiner),
    /// The caller's own reducer.
    Closure(&'a dyn Fn(SpanMut, Span, Span) -> Result<()>),
    /// The call combines nothing.
    None,
}

/// What a rank multiplies its input by, before any operands are combined.
#[derive(Clone, Copy)]
struct InputFactor {
    data_type: DataType,
    value: Scalar,
}

/// How a task's operands are prepared and combined, and how their total becomes the result.
pub struct Fold<'a> {
    arithmetic: Arithmetic<'a>,
    element_size: usize,
    /// Set for a pre-multiplied sum, and for an average of floats.
    factor: Option<InputFactor>,
    /// Set for an average of integers, whose total is divided by the world size.
    mean: Option<DataType>,
}

impl<'a> Fold<'a> {
    /// The fold of a call that only moves bytes, or has none.
    pub const NONE: Self = Self { arithmetic: Arithmetic::None, element_size: 1, factor: None, mean: None };

    /// The fold of a reducing task. It is an error if the CPU cannot run the task's reducer.
    #[inline(always)]
    pub fn new(task: &Task<'a>) -> Result<Self> {
        let unit = task.call.unit();
        let ranks = task.world.ranks;
        let mut fold = Self { element_size: unit.size, ..Self::NONE };
        let arithmetic = match (task.reduction, unit.data_type) {
            (Reduction::Closure(closure), _) => Some(Arithmetic::Closure(closure)),
            (Reduction::PreMulSum(value), Some(data_type)) => {
                fold.factor = Some(InputFactor { data_type, value });
                Combiner::new(data_type, Op::Sum).map(Arithmetic::Kernel)
            }
            (Reduction::BuiltIn(op), Some(data_type)) => {
                match op {
                    Op::Avg if ranks == 1 => {}
                    Op::Avg if data_type.is_float() => {
                        fold.factor = Some(InputFactor { data_type, value: reduce::reciprocal(data_type, ranks) });
                    }
                    Op::Avg => fold.mean = Some(data_type),
                    _ => {}
                }
                Combiner::new(data_type, op).map(Arithmetic::Kernel)
            }
            _ => None,
        };
        let arithmetic =
            arithmetic.ok_or_else(|| Error::argument(format_args!("the CPU engine has no such reducer for {unit}")))?;
        Ok(Self { arithmetic, ..fold })
    }

    /// The fold of any task, which is [`NONE`](Self::NONE) if the task only moves data.
    pub fn if_any(task: &Task<'a>) -> Result<Self> {
        if matches!(task.reduction, Reduction::None) { Ok(Self::NONE) } else { Self::new(task) }
    }

    /// The size of an element in bytes.
    #[inline(always)]
    pub fn element_size(&self) -> usize {
        self.element_size
    }

    /// Rounds `bytes` down to whole elements.
    #[inline]
    pub fn whole(&self, bytes: usize) -> usize {
        let size = self.element_size;
        // The usual sizes need no division.
        if size.is_power_of_two() { bytes & !(size - 1) } else { bytes - bytes % size }
    }

    /// A piece of this rank's input as an operand for `rank`. If there is a factor, the product is made in scratch
    /// memory. That has one piece for the algorithm's own use, and then one for each rank.
    #[inline]
    pub fn operand<'e>(&self, exchange: &Exchange<'e>, rank: usize, input: Span<'e>) -> Span<'e> {
        if self.factor.is_none() {
            return input;
        }
        debug_assert!(input.len() <= exchange.plan.piece());
        let scaled = exchange.scratch.work.span().part((1 + rank) * exchange.plan.piece(), input.len());
        self.prepare(scaled, input);
        *scaled
    }

    /// Whether inputs are operands as they are, and only our own kernels read them.
    pub fn reads_inputs_in_place(&self) -> bool {
        self.factor.is_none() && matches!(self.arithmetic, Arithmetic::Kernel(_))
    }

    /// Whether the input is multiplied by a factor before it is an operand.
    pub fn scales(&self) -> bool {
        self.factor.is_some()
    }

    /// Copies `input` to `operand`, multiplied by any factor.
    pub fn prepare(&self, operand: SpanMut, input: Span) {
        match self.factor {
            Some(InputFactor { data_type, value }) => spans::scale(data_type, operand, input, value),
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
    pub fn run_in_fixed_order<'s>(
        &self,
        scratch: &Workspace,
        out: SpanMut,
        ranks: usize,
        operand: &impl Fn(usize) -> Span<'s>,
    ) -> Result<()> {
        let pairing = Pairing::new(ranks);
        self.run(scratch, out, ranks, &|rank| FoldOperand { depth: pairing.depth(rank), data: operand(rank) })
    }

    /// Folds `count` operands, each as long as `out`, into it. One of them may be `out` itself.
    #[inline]
    pub fn run<'s>(
        &self,
        scratch: &Workspace,
        out: SpanMut,
        count: usize,
        operand: OperandSource<'_, 's>,
    ) -> Result<()> {
        match (count, &self.arithmetic) {
            (2, Arithmetic::Kernel(_)) => self.combine(out, operand(0).data, operand(1).data),
            _ => self.run_in_tiles(scratch, out, count, operand),
        }
    }

    /// Folds one tile of all the operands, and then the next, so that partial results stay in the first-level cache.
    ///
    /// The operands are taken from left to right. A stack holds the totals of subtrees that wait for their right
    /// siblings. When the newest total is as deep as the top of the stack, the two are siblings, and are combined.
    fn run_in_tiles(
        &self,
        scratch: &Workspace,
        out: SpanMut,
        count: usize,
        operand: OperandSource<'_, '_>,
    ) -> Result<()> {
        let tile = self.whole(FOLD_TILE).max(self.element_size);
        // Each place on the stack has its own tile of scratch memory.
        let partials = scratch.partials.span();
        let stride = tile.next_multiple_of(ALIGNMENT);
        let mut stack = [FoldOperand::EMPTY; MAX_RANKS.ilog2() as usize + 1];
        for offset in (0..out.len()).step_by(tile) {
            let out = out.part(offset, tile);
            let mut height = 0;
            for index in 0..count {
                let FoldOperand { mut depth, data } = operand(index);
                let mut right = data.part(offset, tile);
                while height > 0 && stack[height - 1].depth == depth {
                    height -= 1;
                    depth -= 1;
                    // `out` may be an operand that has yet to be read, so only the last step writes it.
                    let is_last = height == 0 && index == count - 1;
                    let total = if is_last { out } else { partials.part(height * stride, out.len()) };
                    debug_assert_eq!(total.len(), out.len());
                    self.combine(total, stack[height].data, right)?;
                    right = *total;
                }
                stack[height] = FoldOperand { depth, data: right };
                height += 1;
            }
            debug_assert_eq!(height, 1, "the depths are those of a whole tree");
            // This copies only if there was a single operand.
            out.copy_from(stack[0].data);
        }
        Ok(())
    }

    /// Sets `out` to `left` combined with `right`. `out` may be either operand.
    #[inline(always)]
    pub fn combine(&self, out: SpanMut, left: Span, right: Span) -> Result<()> {
        match self.arithmetic {
            Arithmetic::Kernel(kernel) => kernel.apply(out, left, right),
            Arithmetic::Closure(closure) => closure(out, left, right)?,
            Arithmetic::None => {}
        }
        Ok(())
    }
}
