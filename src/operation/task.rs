//! One checked operation on one rank: what every backend is given to run.
//!
//! The constructors that check a caller's arguments are in `construct.rs`.

use std::fmt;

use super::call::{Call, Operator};
use super::description::{Checked, Description, Extent, Operation, Pattern};
use super::world::World;
use crate::memory::{Span, SpanMut, Stream};
use crate::reduce::Scalar;
use crate::{DataType, Error, Op, Result};

/// How a task combines operands.
#[derive(Clone, Copy)]
pub(crate) enum Reduction<'a> {
    None,
    BuiltIn(Op),
    /// The sum of each rank's input times that rank's own factor.
    PreMulSum(Scalar),
    /// Sets the first host span to the second combined with the third. They are equally long, and hold whole,
    /// aligned elements. The first may be either of the others.
    Closure(&'a dyn Fn(SpanMut, Span, Span) -> Result<()>),
    /// Enqueues work on the stream that folds the second device span into the first, given their count.
    Kernel(&'a dyn Fn(SpanMut, Span, usize, Stream) -> Result<()>),
}

/// Which of a call's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Recv,
}

/// What a rank sends to one peer and receives from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks<'a> {
    pub send: Span<'a>,
    pub recv: SpanMut<'a>,
}

impl Blocks<'_> {
    pub const EMPTY: Self = Self { send: Span::EMPTY, recv: SpanMut::EMPTY };
}

/// An operation whose lengths, root and overlaps have been checked.
#[derive(Clone)]
pub(crate) struct Task<'a> {
    /// Says how the task's data moves. `call` may name another operation, of which this task is a step.
    pub operation: Operation,
    /// The fingerprint that the task's messages bear.
    pub call: Call,
    pub world: World,
    /// The input, which is empty if this rank sends nothing.
    pub send: Span<'a>,
    /// The output, which is empty if this rank receives nothing.
    pub recv: SpanMut<'a>,
    /// The root, or the peer of a send or receive.
    pub root: usize,
    pub reduction: Reduction<'a>,
    /// Orders the work on device spans.
    pub stream: Stream,
    /// Set if the blocks are listed one by one. It is boxed to keep the usual task small.
    uneven: Option<Box<Uneven<'a>>>,
}

/// The blocks of a task that [lists](Extent::Listed) them.
#[derive(Clone)]
struct Uneven<'a> {
    /// The blocks for and from each rank.
    blocks: Vec<Blocks<'a>>,
    /// The counts for each rank, if they are [checked in pairs](Checked::PairCounts). Otherwise this is empty.
    pair_counts: Vec<PairCounts>,
}

/// How many elements this rank sends to one peer, and receives from it.
#[derive(Clone, Copy)]
pub(super) struct PairCounts {
    pub sent: u64,
    pub received: u64,
}

impl<'a> Task<'a> {
    /// An exchange of `blocks`, one for each rank, whose lengths the ranks have already told each other.
    /// `call` is the whole operation of which this is a part. Unlike sends and receives, it is a collective.
    pub fn listed(world: World, call: Call, blocks: Vec<Blocks<'a>>) -> Self {
        // The task has no whole buffers. These spans only show whether, and on which device, it uses device memory.
        let send = blocks.iter().map(|each| each.send).find(|span| span.on_device()).unwrap_or(Span::EMPTY);
        let recv = blocks.iter().map(|each| each.recv).find(|span| span.on_device()).unwrap_or(SpanMut::EMPTY);
        Self::unchecked(Operation::LISTED, call, world, Blocks { send, recv }, 0).with_uneven(blocks, Vec::new())
    }

    /// A collective that only checks that all ranks made `call`.
    pub fn barrier(world: World, call: Call) -> Self {
        Self::unchecked(Operation::Barrier, call, world, Blocks::EMPTY, 0)
    }

    /// The task of a [`DataFreeCall`](super::DataFreeCall).
    pub(super) fn without_data(
        operation: Operation,
        call: Call,
        world: World,
        root: usize,
        pairs: Vec<PairCounts>,
    ) -> Self {
        let task = Self::unchecked(operation, call, world, Blocks::EMPTY, root);
        if pairs.is_empty() { task } else { task.with_uneven(vec![Blocks::EMPTY; world.ranks], pairs) }
    }

    /// A task with no reduction, on buffers that the caller has checked.
    #[inline(always)]
    pub(super) fn unchecked(
        operation: Operation,
        call: Call,
        world: World,
        Blocks { send, recv }: Blocks<'a>,
        root: usize,
    ) -> Self {
        Self {
            operation,
            call,
            world,
            send,
            recv,
            root,
            reduction: Reduction::None,
            stream: Stream::default(),
            uneven: None,
        }
    }

    pub(super) fn with_uneven(self, blocks: Vec<Blocks<'a>>, pair_counts: Vec<PairCounts>) -> Self {
        debug_assert!(pair_counts.is_empty() || pair_counts.len() == blocks.len());
        Self { uneven: Some(Box::new(Uneven { blocks, pair_counts })), ..self }
    }

    /// Gives a reducing collective its operator.
    #[inline(always)]
    pub fn reduce_with(&mut self, reduction: Reduction<'a>) -> Result<()> {
        let unit = self.call.unit();
        let operator = match reduction {
            Reduction::None => return Ok(()),
            Reduction::BuiltIn(op) if op.is_bitwise() && unit.data_type.is_some_and(|each| each.is_float()) => {
                return Err(Error::argument(format_args!("{}: {op} needs integers, not {unit}", self.operation)));
            }
            Reduction::BuiltIn(op) if unit.data_type.is_none() => {
                return Err(Error::argument(format_args!(
                    "{}: {op} needs a built-in data type, not a {unit}",
                    self.operation
                )));
            }
            Reduction::BuiltIn(Op::Avg) if self.operation.describe().pattern == Pattern::Prefix => {
                return Err(Error::argument(format_args!("{}: avg has no running form: use sum", self.operation)));
            }
            Reduction::BuiltIn(op) => Operator::BuiltIn(op),
            Reduction::PreMulSum(_) => Operator::PreMulSum,
            Reduction::Closure(_) => Operator::Closure,
            Reduction::Kernel(_) => Operator::Kernel,
        };
        self.call = self.call.with_operator(operator);
        self.reduction = reduction;
        Ok(())
    }

    /// A copy of this task for a rank that has abandoned `calls` calls, which its label then tells.
    #[cold]
    pub fn after_abandoning(&self, calls: u64) -> Box<Self> {
        Box::new(Self { call: self.call.with_label(self.call.label().after_abandoning(calls)), ..self.clone() })
    }

    /// The length of the longer of the task's two buffers.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.send.len().max(self.recv.len())
    }

    /// Whether either buffer is in device memory.
    #[inline]
    pub fn on_device(&self) -> bool {
        self.send.on_device() || self.recv.on_device()
    }

    /// One of the task's device buffers, if it has any. It says which device a default stream belongs to.
    pub fn device_buffer(&self) -> Span<'a> {
        if self.recv.on_device() { *self.recv } else { self.send }
    }

    /// All that the task reads and writes: its listed blocks, or else its two whole buffers.
    pub fn buffers(&self) -> impl Iterator<Item = Blocks<'a>> {
        let listed = self.uneven.as_ref().map_or(&[][..], |uneven| &uneven.blocks);
        let whole = if self.uneven.is_none() { Some(Blocks { send: self.send, recv: self.recv }) } else { None };
        listed.iter().copied().chain(whole)
    }

    /// The parts of its output that the task changes.
    pub fn results(&self) -> impl Iterator<Item = SpanMut<'a>> {
        let moves = matches!(self.operation.describe().pattern, Pattern::Movement | Pattern::Replication);
        // Moved data changes the blocks that come from elsewhere. Any other task changes its whole output.
        let sources = if moves { Some(self.sources()) } else { None };
        let whole = if moves { None } else { Some(self.recv) };
        let moved = sources.into_iter().flatten().map(|rank| self.blocks(rank).recv);
        moved.chain(whole).filter(|result| !result.is_empty())
    }

    /// The ranks whose blocks come to this rank, in a collective that only moves data. This rank is left out if its
    /// own block is already in place.
    pub fn sources(&self) -> impl Iterator<Item = usize> {
        let own = self.blocks(self.world.rank);
        (0..self.world.ranks).filter(move |&rank| rank != self.world.rank || own.send != *own.recv)
    }

    /// The type and the operator of a built-in reduction.
    pub fn arithmetic(&self) -> Option<(DataType, Op)> {
        let Reduction::BuiltIn(op) = self.reduction else { return None };
        Some((self.call.unit().data_type?, op))
    }

    /// How many ranks' operands make up this rank's result of a scan.
    pub fn prefix_len(&self) -> usize {
        self.world.rank + usize::from(self.operation == Operation::Scan)
    }

    /// A copy of this task on other memory, which `input` and `output` give for each span.
    pub fn relocated(&self, input: impl Fn(Span<'a>) -> Span<'a>, output: impl Fn(SpanMut<'a>) -> SpanMut<'a>) -> Self {
        self.rebuilt(input, output, self.reduction)
    }

    /// A copy of this task on memory that has another lifetime. Returns `None` if the task runs the caller's code,
    /// which is borrowed for the original lifetime only.
    pub fn with_spans<'b>(
        &self,
        input: impl Fn(Span<'a>) -> Span<'b>,
        output: impl Fn(SpanMut<'a>) -> SpanMut<'b>,
    ) -> Option<Task<'b>> {
        let reduction = match self.reduction {
            Reduction::None => Reduction::None,
            Reduction::BuiltIn(op) => Reduction::BuiltIn(op),
            Reduction::PreMulSum(factor) => Reduction::PreMulSum(factor),
            Reduction::Closure(_) | Reduction::Kernel(_) => return None,
        };
        Some(self.rebuilt(input, output, reduction))
    }

    /// A copy of this task with `reduction`, and with every span replaced by what `input` or `output` gives for it.
    fn rebuilt<'b>(
        &self,
        input: impl Fn(Span<'a>) -> Span<'b>,
        output: impl Fn(SpanMut<'a>) -> SpanMut<'b>,
        reduction: Reduction<'b>,
    ) -> Task<'b> {
        let whole = Blocks { send: input(self.send), recv: output(self.recv) };
        let mut task = Task::unchecked(self.operation, self.call, self.world, whole, self.root);
        task.stream = self.stream;
        task.reduction = reduction;
        let Some(uneven) = &self.uneven else { return task };
        let blocks = uneven.blocks.iter().map(|each| Blocks { send: input(each.send), recv: output(each.recv) });
        task.with_uneven(blocks.collect(), uneven.pair_counts.clone())
    }

    /// Whether the task has device buffers, and uses no host memory.
    pub fn is_wholly_on_device(&self) -> bool {
        self.on_device() && [self.send, *self.recv].iter().all(|span| span.on_device() || span.is_empty())
    }

    /// Whether the task must end with a barrier. It must if the caller's code runs in it, since that may panic on one
    /// rank after the others have all that they need.
    #[inline]
    pub fn needs_closing_round(&self) -> bool {
        matches!(self.reduction, Reduction::Closure(_))
    }

    #[inline]
    pub fn is_point_to_point(&self) -> bool {
        self.operation.is_point_to_point()
    }

    /// What this rank sends to `peer` and receives from it, itself included, if data went straight there.
    /// In a reduction, `recv` is where all the peers' operands end up.
    #[inline]
    pub fn blocks(&self, peer: usize) -> Blocks<'a> {
        if let Some(uneven) = &self.uneven {
            return uneven.blocks[peer];
        }
        let Description { send, recv, .. } = self.operation.describe();
        // A step with no data may bear a call whose count is a hash.
        let block = (self.call.count as usize).saturating_mul(self.call.unit().size).min(self.bytes());
        let sent = self.bounds_for(peer, block, send, recv);
        let received = self.bounds_for(peer, block, recv, send);
        Blocks { send: self.send.part(sent.offset, sent.len), recv: self.recv.part(received.offset, received.len) }
    }

    /// The part of one of this rank's buffers that concerns `peer`. `ours` is that buffer's extent, `theirs` is the
    /// extent of the buffer at the peer's end, and `block` is the length of a block.
    #[inline(always)]
    fn bounds_for(&self, peer: usize, block: usize, ours: Extent, theirs: Extent) -> PartBounds {
        if theirs.is_root_only() && peer != self.root {
            PartBounds::NOTHING
        } else if ours.is_per_rank() {
            PartBounds { offset: peer * block, len: block }
        } else {
            PartBounds::EVERYTHING
        }
    }

    pub(super) fn pair_counts(&self) -> &[PairCounts] {
        self.uneven.as_ref().map_or(&[], |uneven| &uneven.pair_counts)
    }

    /// Whether each pair of ranks has a fingerprint of its own, and so must exchange a message.
    #[inline]
    pub fn is_checked_in_pairs(&self) -> bool {
        self.operation.describe().checked == Checked::PairCounts
    }

    /// The fingerprints of this call as sent to `peer`, and as expected from it.
    #[inline]
    pub fn calls(&self, peer: usize) -> (Call, Call) {
        match self.pair_counts().get(peer) {
            Some(&PairCounts { sent, received }) => {
                (self.call.with_pair_counts(sent, received), self.call.with_pair_counts(received, sent))
            }
            None => (self.call, self.call.counterpart()),
        }
    }
}

/// The arguments of [`Span::part`], which stops at the span's end.
struct PartBounds {
    offset: usize,
    len: usize,
}

impl PartBounds {
    const NOTHING: Self = Self { offset: 0, len: 0 };
    const EVERYTHING: Self = Self { offset: 0, len: usize::MAX };
}

impl fmt::Display for Task<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_point_to_point() {
            let way = if self.operation == Operation::Send { "to" } else { "from" };
            write!(f, "{} {way} rank {}", self.call, self.root)
        } else if self.is_checked_in_pairs() {
            write!(f, "{}{}", self.operation, self.call.label())
        } else {
            self.call.fmt(f)
        }
    }
}

/// Pairs each of a group's sends to its own rank with the receive that takes it. Each pair has the index in `tasks` of
/// the send, and then that of the receive.
pub(crate) fn sends_to_self(tasks: &[Task<'_>]) -> Result<Vec<(usize, usize)>> {
    let sends = indices_with_self(tasks, Operation::Send);
    let receives = indices_with_self(tasks, Operation::Recv);
    if sends.clone().count() != receives.clone().count() {
        return Err(Error::argument("a rank that sends to itself must receive from itself in the same group"));
    }
    let mut pairs = Vec::new();
    for (from, to) in sends.zip(receives) {
        let send = tasks[from].call;
        let recv = tasks[to].call;
        if send != recv.counterpart() {
            return Err(Error::argument(format_args!("{send} to this rank itself does not match {recv}")));
        }
        pairs.push((from, to));
    }
    Ok(pairs)
}

/// The indices of the `tasks` that are an `operation` whose peer is their own rank.
fn indices_with_self(tasks: &[Task<'_>], operation: Operation) -> impl Iterator<Item = usize> + Clone {
    (0..tasks.len()).filter(move |&index| {
        let task = &tasks[index];
        task.operation == operation && task.root == task.world.rank
    })
}
