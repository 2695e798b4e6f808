//! One checked operation on one rank: what every backend is given to run.

use super::World;
use super::checks::{Displaced, check_apart, check_length, check_overlap, equal_block, packed};
use crate::memory::{Span, Stream};
use crate::operation::{Call, Operation, Operator, Unit};
use crate::reduce::Scalar;
use crate::{Error, Op, Result};

/// How a task combines operands.
pub(crate) enum Reduction<'a> {
    None,
    BuiltIn(Op),
    /// The sum of each rank's input times that rank's own factor.
    PreMulSum(Scalar),
    /// Sets the first host span to the second combined with the third. They are equally long, and hold whole,
    /// aligned elements. The first may be either of the others; if it is the third, the second may be overwritten.
    Closure(&'a mut dyn FnMut(Span, Span, Span) -> Result<()>),
    /// Enqueues work on the stream that folds the second device span into the first, given their count.
    Kernel(&'a mut dyn FnMut(Span, Span, usize, Stream) -> Result<()>),
}

/// What a rank sends to one peer and receives from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub send: Span,
    pub recv: Span,
}

/// An operation whose lengths, root and overlaps have been checked.
pub(crate) struct Task<'a> {
    pub operation: Operation,
    pub call: Call,
    pub world: World,
    /// Empty where this rank sends nothing.
    pub send: Span,
    /// Empty where this rank receives nothing.
    pub recv: Span,
    /// The root, or the peer of a send or receive.
    pub root: usize,
    pub reduction: Reduction<'a>,
    /// Orders the work on device spans.
    pub stream: Stream,
    /// For the uneven operations, one entry for each rank.
    uneven: Vec<Blocks>,
}

impl<'a> Task<'a> {
    /// A collective with equal blocks, or a send or receive. Buffers that this rank does not use are ignored.
    /// The spans hold whole elements, and overlap only as NCCL's in-place rules allow.
    #[inline(always)]
    pub fn new(operation: Operation, world: World, unit: Unit, send: Span, recv: Span, root: usize) -> Result<Self> {
        use Operation::*;
        let at_root = world.rank == root;
        let (one, all, if_root) = (1, world.ranks, |blocks| if at_root { blocks } else { 0 });
        // The block's length in bytes, and how many blocks this rank sends and receives.
        let (block, sent, received) = match operation {
            AllReduce => (send.len(), one, one),
            Reduce => (send.len(), one, if_root(one)),
            Broadcast => (recv.len(), if_root(one), one),
            AllGather => (send.len(), one, all),
            Gather => (send.len(), one, if_root(all)),
            ReduceScatter => (recv.len(), all, one),
            Scatter => (recv.len(), if_root(all), one),
            AllToAll => (equal_block(send, world, unit).map_err(|error| error.context(operation))?, all, all),
            Send => (send.len(), one, 0),
            Recv => (recv.len(), 0, one),
            _ => (0, 0, 0),
        };
        let used = |span, blocks| if blocks == 0 { Span::EMPTY } else { span };
        let (send, recv) = (used(send, sent), used(recv, received));
        let call = Call::new(operation, unit, block / unit.size.max(1));
        let (role, call) =
            if matches!(operation, Send | Recv) { ("peer", call) } else { ("root", call.with_root(root)) };
        let own = |span: Span, blocks| if blocks == all { span.part(world.rank * block, block) } else { span };
        (world.check(role, root))
            .and_then(|()| check_length("send", send, block.saturating_mul(sent), unit))
            .and_then(|()| check_length("receive", recv, block.saturating_mul(received), unit))
            .and_then(|()| check_overlap(send, recv, own(send, sent) == own(recv, received)))
            .map_err(|error| error.context(operation))?;
        Ok(Self::unchecked(call, operation, world, send, recv, root))
    }

    /// A collective that only checks that all ranks made `call`.
    pub fn barrier(world: World, call: Call) -> Self {
        Self::unchecked(call, Operation::Barrier, world, Span::EMPTY, Span::EMPTY, 0)
    }

    /// An all-gather-v or a reduce-scatter-v, in which rank `r`'s block has `counts[r]` elements.
    pub fn counted(
        operation: Operation,
        world: World,
        unit: Unit,
        send: Span,
        recv: Span,
        counts: &[usize],
    ) -> Result<Self> {
        let gathers = operation == Operation::AllGatherV;
        let ((whole_role, whole), (own_role, own)) =
            if gathers { (("receive", recv), ("send", send)) } else { (("send", send), ("receive", recv)) };
        let blocks = packed(whole_role, whole, world, unit, counts)
            .and_then(|blocks| {
                check_length(own_role, own, blocks[world.rank].len(), unit)?;
                check_overlap(send, recv, own == blocks[world.rank]).map(|()| blocks)
            })
            .map_err(|error| error.context(operation))?;
        let pair = |block| if gathers { Blocks { send, recv: block } } else { Blocks { send: block, recv } };
        let call = Call::new(operation, unit, whole.len() / unit.size).with_counts(counts);
        Ok(Self {
            uneven: blocks.into_iter().map(pair).collect(),
            ..Self::unchecked(call, operation, world, send, recv, 0)
        })
    }

    /// An all-to-all-v. Each side is a buffer with its counts and displacements, in elements.
    pub fn displaced(world: World, unit: Unit, send: Displaced<'_>, recv: Displaced<'_>) -> Result<Self> {
        let operation = Operation::AllToAllV;
        let check = || {
            let (sent, received) = (send.blocks("send", world, unit)?, recv.blocks("receive", world, unit)?);
            check_overlap(send.0, recv.0, false)?;
            check_apart(&received)?;
            if sent[world.rank].len() != received[world.rank].len() {
                let (sent, received) = (send.1[world.rank], recv.1[world.rank]);
                return Err(Error::argument(format_args!(
                    "this rank sends itself {sent} elements but expects {received}"
                )));
            }
            Ok(sent.into_iter().zip(received).map(|(send, recv)| Blocks { send, recv }).collect())
        };
        let uneven = check().map_err(|error: Error| error.context(operation))?;
        Ok(Self { uneven, ..Self::unchecked(Call::new(operation, unit, 0), operation, world, send.0, recv.0, 0) })
    }

    /// An exchange of `blocks`, one for each rank, whose lengths the ranks have already told each other.
    /// `call` is the whole operation of which this is a part. Unlike sends and receives, it is a collective.
    pub fn listed(world: World, call: Call, blocks: Vec<Blocks>) -> Self {
        let any =
            |pick: fn(&Blocks) -> Span| blocks.iter().map(pick).find(|span| span.on_device()).unwrap_or(Span::EMPTY);
        let (send, recv) = (any(|blocks| blocks.send), any(|blocks| blocks.recv));
        Self { uneven: blocks, ..Self::unchecked(call, Operation::AllToAllEach, world, send, recv, 0) }
    }

    #[inline(always)]
    fn unchecked(call: Call, operation: Operation, world: World, send: Span, recv: Span, root: usize) -> Self {
        let (reduction, stream, uneven) = (Reduction::None, Stream::default(), Vec::new());
        Self { operation, call, world, send, recv, root, reduction, stream, uneven }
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
            Reduction::BuiltIn(op) => Operator::BuiltIn(op),
            Reduction::PreMulSum(_) => Operator::PreMulSum,
            Reduction::Closure(_) => Operator::Closure,
            Reduction::Kernel(_) => Operator::Kernel,
        };
        self.call = self.call.with_operator(operator);
        self.reduction = reduction;
        Ok(())
    }

    /// [`reduce_with`](Self::reduce_with), for a reducer that is borrowed for less long than the buffers.
    #[inline(always)]
    pub fn reduced<'b>(self, reduction: Reduction<'b>) -> Result<Task<'b>> {
        let Self { operation, call, world, send, recv, root, stream, uneven, reduction: _ } = self;
        let mut task = Task { operation, call, world, send, recv, root, stream, uneven, reduction: Reduction::None };
        task.reduce_with(reduction).map(|()| task)
    }

    #[inline]
    pub fn on_device(&self) -> bool {
        self.send.on_device() || self.recv.on_device()
    }

    /// Whether this has device buffers, and uses no host memory.
    pub fn is_wholly_on_device(&self) -> bool {
        self.on_device() && [self.send, self.recv].iter().all(|span| span.on_device() || span.is_empty())
    }

    /// A copy of a send or a receive.
    pub fn transfer(&self) -> Task<'static> {
        let Self { call, operation, world, send, recv, root, stream, .. } = *self;
        Task { stream, ..Task::unchecked(call, operation, world, send, recv, root) }
    }

    /// For a task that NCCL carries, one that moves no data and only checks that the ranks agree on it.
    pub fn shadow(&self) -> Task<'static> {
        use Operation::*;
        let (operation, uneven) = match self.operation {
            Send | Recv => (self.operation, Vec::new()),
            AllToAllV => (AllToAllV, self.uneven.clone()),
            AllReduce | Reduce | Broadcast | AllGather | ReduceScatter => (Barrier, Vec::new()),
            // These are sends underneath, so each pair of ranks must know that no other send is ahead.
            _ => (AllToAll, Vec::new()),
        };
        Task {
            uneven,
            ..Task::unchecked(self.call.on_nccl(), operation, self.world, Span::EMPTY, Span::EMPTY, self.root)
        }
    }

    /// Whether the caller's code runs in this task, and so may panic on one rank after the others have all they need.
    #[inline]
    pub fn needs_closing_round(&self) -> bool {
        self.call.operator() == Some(Operator::Closure)
    }

    #[inline]
    pub fn is_point_to_point(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Recv)
    }

    /// What this rank sends to `peer` and receives from it, itself included, if data went straight there.
    /// In a reduction, `recv` is where all the peers' operands end up.
    #[inline]
    pub fn blocks(&self, peer: usize) -> Blocks {
        use Operation::*;
        let block = self.call.count as usize * self.call.unit().size;
        let nth = |span: Span| span.part(peer * block, block);
        let if_root = |span| if peer == self.root { span } else { Span::EMPTY };
        let (send, recv) = match self.operation {
            AllToAllV if self.call.is_on_nccl() => (Span::EMPTY, Span::EMPTY),
            AllGatherV | ReduceScatterV | AllToAllV | AllToAllEach => return self.uneven[peer],
            Reduce => (if_root(self.send), self.recv),
            Broadcast => (self.send, if_root(self.recv)),
            AllGather => (self.send, nth(self.recv)),
            Gather => (if_root(self.send), nth(self.recv)),
            ReduceScatter => (nth(self.send), self.recv),
            Scatter => (nth(self.send), if_root(self.recv)),
            AllToAll => (nth(self.send), nth(self.recv)),
            _ => (self.send, self.recv),
        };
        Blocks { send, recv }
    }

    /// The fingerprints of this call as sent to `peer`, and as expected from it.
    #[inline]
    pub fn calls(&self, peer: usize) -> (Call, Call) {
        match self.operation {
            Operation::Recv => (self.call, self.call.renamed(Operation::Send)),
            Operation::AllToAllV => {
                let (mut call, Blocks { send, recv }) = (self.call, self.uneven[peer]);
                let count = |span: Span| (span.len() / self.call.unit().size) as u64;
                (call.count, call.detail) = (count(send), count(recv));
                (call, call.mirrored())
            }
            _ => (self.call, self.call),
        }
    }
}

impl std::fmt::Display for Task<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.operation {
            Operation::Send => write!(f, "{} to rank {}", self.call, self.root),
            Operation::Recv => write!(f, "{} from rank {}", self.call, self.root),
            Operation::AllToAllV => self.operation.fmt(f),
            _ => self.call.fmt(f),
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
        (send, recv) if send == recv.renamed(Operation::Send) => Ok((from, to)),
        (send, recv) => Err(Error::argument(format_args!("{send} to this rank itself does not match {recv}"))),
    };
    to_self(Operation::Send).zip(to_self(Operation::Recv)).map(check).collect()
}
