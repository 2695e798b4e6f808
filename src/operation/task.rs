//! One checked operation on one rank: what every backend is given to run.

use std::fmt;
use std::ops::Range;

use super::call::{Call, Operator, Unit};
use super::checks::{Displaced, check_apart, check_length, check_overlap, equal_block, packed};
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
    /// Gives the shape. The call may name another operation, of which this is a step.
    pub operation: Operation,
    pub call: Call,
    pub world: World,
    /// Empty where this rank sends nothing.
    pub send: Span<'a>,
    /// Empty where this rank receives nothing.
    pub recv: SpanMut<'a>,
    /// The root, or the peer of a send or receive.
    pub root: usize,
    pub reduction: Reduction<'a>,
    /// Orders the work on device spans.
    pub stream: Stream,
    uneven: Option<Box<Uneven<'a>>>,
}

/// For each rank, its [listed](Extent::Listed) blocks and, where they are [checked](Checked::PairCounts), their counts.
#[derive(Clone)]
struct Uneven<'a> {
    blocks: Vec<Blocks<'a>>,
    pair_counts: Vec<[u64; 2]>,
}

impl<'a> Task<'a> {
    /// A collective with equal blocks, or a send or receive. Buffers that this rank does not use are ignored.
    /// The spans hold whole elements, and overlap only as NCCL's in-place rules allow.
    #[inline(always)]
    pub fn new(operation: Operation, world: World, unit: Unit, buffers: Blocks<'a>, root: usize) -> Result<Self> {
        let (description, Blocks { send, recv }) = (operation.describe(), buffers);
        let block = match (description.send, description.recv) {
            (Extent::One, _) => send.len(),
            (_, Extent::One) => recv.len(),
            _ => equal_block(send, world, unit).map_err(|error| error.context(operation))?,
        };
        let blocks = |extent: Extent| extent.blocks(world.ranks, world.rank == root);
        let (sent, received) = (blocks(description.send), blocks(description.recv));
        let send = if sent == 0 { Span::EMPTY } else { send };
        let recv = if received == 0 { SpanMut::EMPTY } else { recv };
        let call = Call::new(operation, unit, block / unit.size.max(1));
        let (role, call) = if operation.is_point_to_point() { ("peer", call) } else { ("root", call.with_root(root)) };
        let own = |span: Span<'a>, blocks| if blocks > 1 { span.part(world.rank * block, block) } else { span };
        (world.check(role, root))
            .and_then(|()| check_length("send", send, block.saturating_mul(sent), unit))
            .and_then(|()| check_length("receive", *recv, block.saturating_mul(received), unit))
            .and_then(|()| check_overlap(send, *recv, own(send, sent) == own(*recv, received)))
            .map_err(|error| error.context(operation))?;
        Ok(Self::unchecked(operation, call, world, Blocks { send, recv }, root))
    }

    /// Like [`new`](Self::new), in one buffer. Where one side has a block for each rank, the other is this rank's.
    #[inline(always)]
    pub fn in_place(operation: Operation, world: World, unit: Unit, whole: SpanMut<'a>, root: usize) -> Result<Self> {
        let own = || equal_block(*whole, world, unit).map(|block| world.rank * block..(world.rank + 1) * block);
        Self::new(operation, world, unit, sides(operation, whole, own)?, root)
    }

    /// An operation with one listed side, in which rank `r`'s block has `counts[r]` elements.
    pub fn counted(
        operation: Operation,
        world: World,
        unit: Unit,
        buffers: Blocks<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        let (gathers, Blocks { send, recv }) = (operation.describe().recv == Extent::Listed, buffers);
        let ((whole_role, whole), (own_role, own)) =
            if gathers { (("receive", *recv), ("send", send)) } else { (("send", send), ("receive", *recv)) };
        let check = || {
            let blocks = packed(whole_role, whole, world, unit, counts)?;
            let own_block = whole.part(blocks[world.rank].start, blocks[world.rank].len());
            check_length(own_role, own, own_block.len(), unit)?;
            check_overlap(send, *recv, own == own_block).map(|()| blocks)
        };
        let pair = |block: Range<usize>| match gathers {
            true => Blocks { send, recv: recv.part(block.start, block.len()) },
            false => Blocks { send: send.part(block.start, block.len()), recv },
        };
        let blocks = check().map_err(|error| error.context(operation))?.into_iter().map(pair).collect();
        let call = Call::new(operation, unit, 0).with_counts(counts);
        Ok(Self::unchecked(operation, call, world, buffers, 0).with_uneven(blocks, Vec::new()))
    }

    /// Like [`counted`](Self::counted), in one buffer.
    pub fn counted_in_place(
        operation: Operation,
        world: World,
        unit: Unit,
        whole: SpanMut<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        let own = || Ok(packed("whole", *whole, world, unit, counts)?.swap_remove(world.rank));
        Self::counted(operation, world, unit, sides(operation, whole, own)?, counts)
    }

    /// An all-to-all-v.
    pub fn displaced(world: World, unit: Unit, buffers: Blocks<'a>, to: Displaced, from: Displaced) -> Result<Self> {
        let (operation, Blocks { send, recv }) = (Operation::AllToAllV, buffers);
        let check = || {
            let (sent, received) = (to.blocks("send", send, world, unit)?, from.blocks("receive", *recv, world, unit)?);
            check_overlap(send, *recv, false)?;
            check_apart(&received)?;
            let (own_sent, own_received) = (to.counts[world.rank], from.counts[world.rank]);
            if own_sent != own_received {
                return Err(Error::argument(format_args!(
                    "this rank sends itself {own_sent} elements but expects {own_received}"
                )));
            }
            let pair = |(to, from): (Range<usize>, Range<usize>)| Blocks {
                send: send.part(to.start, to.len()),
                recv: recv.part(from.start, from.len()),
            };
            Ok(sent.into_iter().zip(received).map(pair).collect())
        };
        let blocks = check().map_err(|error: Error| error.context(operation))?;
        let pair_counts = to.counts.iter().zip(from.counts).map(|(&to, &from)| [to as u64, from as u64]).collect();
        Ok(Self::unchecked(operation, Call::new(operation, unit, 0), world, buffers, 0)
            .with_uneven(blocks, pair_counts))
    }

    /// An exchange of `blocks`, one for each rank, whose lengths the ranks have already told each other.
    /// `call` is the whole operation of which this is a part. Unlike sends and receives, it is a collective.
    pub fn listed(world: World, call: Call, blocks: Vec<Blocks<'a>>) -> Self {
        let send = blocks.iter().map(|each| each.send).find(|span| span.on_device()).unwrap_or(Span::EMPTY);
        let recv = blocks.iter().map(|each| each.recv).find(|span| span.on_device()).unwrap_or(SpanMut::EMPTY);
        Self::unchecked(Operation::LISTED, call, world, Blocks { send, recv }, 0).with_uneven(blocks, Vec::new())
    }

    /// A collective that only checks that all ranks made `call`.
    pub fn barrier(world: World, call: Call) -> Self {
        Self::unchecked(Operation::Barrier, call, world, Blocks::EMPTY, 0)
    }

    pub(super) fn without_data(
        operation: Operation,
        call: Call,
        world: World,
        root: usize,
        pairs: Vec<[u64; 2]>,
    ) -> Self {
        let task = Self::unchecked(operation, call, world, Blocks::EMPTY, root);
        if pairs.is_empty() { task } else { task.with_uneven(vec![Blocks::EMPTY; world.ranks], pairs) }
    }

    #[inline(always)]
    fn unchecked(
        operation: Operation,
        call: Call,
        world: World,
        Blocks { send, recv }: Blocks<'a>,
        root: usize,
    ) -> Self {
        let (reduction, stream) = (Reduction::None, Stream::default());
        Self { operation, call, world, send, recv, root, reduction, stream, uneven: None }
    }

    fn with_uneven(self, blocks: Vec<Blocks<'a>>, pair_counts: Vec<[u64; 2]>) -> Self {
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

    /// The same task on a rank that has abandoned that many calls.
    #[cold]
    pub fn after_abandoning(&self, calls: u64) -> Box<Self> {
        Box::new(Self { call: self.call.with_label(self.call.label().after_abandoning(calls)), ..self.clone() })
    }

    /// The length of the longer of its buffers.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.send.len().max(self.recv.len())
    }

    #[inline]
    pub fn on_device(&self) -> bool {
        self.send.on_device() || self.recv.on_device()
    }

    /// A buffer that says which device a default stream is of.
    pub fn device_buffer(&self) -> Span<'a> {
        if self.recv.on_device() { *self.recv } else { self.send }
    }

    /// All that the task reads and writes: its listed blocks, or else its two whole buffers.
    pub fn buffers(&self) -> impl Iterator<Item = Blocks<'a>> {
        let whole = self.uneven.is_none().then_some(Blocks { send: self.send, recv: self.recv });
        self.uneven.iter().flat_map(|uneven| uneven.blocks.iter().copied()).chain(whole)
    }

    /// The parts of its output that the task changes.
    pub fn results(&self) -> impl Iterator<Item = SpanMut<'a>> {
        let moves = matches!(self.operation.describe().pattern, Pattern::Movement | Pattern::Replication);
        let moved = moves.then(|| self.sources().map(|rank| self.blocks(rank).recv)).into_iter().flatten();
        moved.chain((!moves).then_some(self.recv)).filter(|result| !result.is_empty())
    }

    /// The ranks whose blocks come to this one, in a collective that only moves data. Its own may already be in place.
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

    /// The same task on other memory, which `input` and `output` give for each span.
    pub fn relocated(&self, input: impl Fn(Span<'a>) -> Span<'a>, output: impl Fn(SpanMut<'a>) -> SpanMut<'a>) -> Self {
        self.rebuilt(input, output, self.reduction)
    }

    /// Like [`relocated`](Self::relocated), on memory that lasts longer. `None` if the task runs the caller's code.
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

    fn rebuilt<'b>(
        &self,
        input: impl Fn(Span<'a>) -> Span<'b>,
        output: impl Fn(SpanMut<'a>) -> SpanMut<'b>,
        reduction: Reduction<'b>,
    ) -> Task<'b> {
        let moved = |&Blocks { send, recv }: &Blocks<'a>| Blocks { send: input(send), recv: output(recv) };
        let whole = moved(&Blocks { send: self.send, recv: self.recv });
        let mut task = Task::unchecked(self.operation, self.call, self.world, whole, self.root);
        task.stream = self.stream;
        task.reduction = reduction;
        match &self.uneven {
            Some(uneven) => task.with_uneven(uneven.blocks.iter().map(moved).collect(), uneven.pair_counts.clone()),
            None => task,
        }
    }

    /// Whether this has device buffers, and uses no host memory.
    pub fn is_wholly_on_device(&self) -> bool {
        self.on_device() && [self.send, *self.recv].iter().all(|span| span.on_device() || span.is_empty())
    }

    /// Whether the caller's code runs in this task, and so may panic on one rank after the others have all they need.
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
        // Our side of the exchange, given what the peer has on the other.
        let part = |ours: Extent, theirs: Extent| match ours.is_per_rank() {
            _ if theirs.is_root_only() && peer != self.root => (0, 0),
            true => (peer * block, block),
            false => (0, usize::MAX),
        };
        let (sent, received) = (part(send, recv), part(recv, send));
        Blocks { send: self.send.part(sent.0, sent.1), recv: self.recv.part(received.0, received.1) }
    }

    pub(super) fn pair_counts(&self) -> &[[u64; 2]] {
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
            Some(&[to, from]) => (self.call.with_pair_counts(to, from), self.call.with_pair_counts(from, to)),
            None => (self.call, self.call.counterpart()),
        }
    }
}

/// The two sides of an in-place call on `whole`, given where this rank's block lies in it.
#[inline(always)]
fn sides(operation: Operation, whole: SpanMut, own: impl FnOnce() -> Result<Range<usize>>) -> Result<Blocks> {
    let description = operation.describe();
    let own = || own().map(|own| whole.part(own.start, own.len())).map_err(|error| error.context(operation));
    Ok(match (description.send.is_per_rank(), description.recv.is_per_rank()) {
        (false, true) => Blocks { send: *own()?, recv: whole },
        (true, false) => Blocks { send: *whole, recv: own()? },
        _ => Blocks { send: *whole, recv: whole },
    })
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

/// Pairs each of a group's sends to its own rank with the receive that takes it, as `(from, to)`.
pub(crate) fn sends_to_self(tasks: &[Task<'_>]) -> Result<Vec<(usize, usize)>> {
    let to_self = |operation| {
        (0..tasks.len()).filter(move |&at| tasks[at].operation == operation && tasks[at].root == tasks[at].world.rank)
    };
    if to_self(Operation::Send).count() != to_self(Operation::Recv).count() {
        return Err(Error::argument("a rank that sends to itself must receive from itself in the same group"));
    }
    let check = |(from, to): (usize, usize)| match (tasks[from].call, tasks[to].call) {
        (send, recv) if send == recv.counterpart() => Ok((from, to)),
        (send, recv) => Err(Error::argument(format_args!("{send} to this rank itself does not match {recv}"))),
    };
    to_self(Operation::Send).zip(to_self(Operation::Recv)).map(check).collect()
}
