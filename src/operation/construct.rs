//! Makes a [`Task`] from a caller's arguments, and refuses those that the operation's description does not allow.

use std::ops::Range;

use super::call::{Call, Unit};
use super::checks::{Displaced, check_apart, check_length, check_overlap, equal_block, packed};
use super::description::{Extent, Operation};
use super::task::{Blocks, PairCounts, Task};
use super::world::World;
use crate::memory::{Span, SpanMut};
use crate::{Error, Result};

impl<'a> Task<'a> {
    /// A collective with equal blocks, or a send or receive. Buffers that this rank does not use are ignored.
    /// The spans hold whole elements, and overlap only as NCCL's in-place rules allow.
    #[inline(always)]
    pub fn new(operation: Operation, world: World, unit: Unit, buffers: Blocks<'a>, root: usize) -> Result<Self> {
        let description = operation.describe();
        let block_len = match (description.send, description.recv) {
            (Extent::One, _) => buffers.send.len(),
            (_, Extent::One) => buffers.recv.len(),
            _ => equal_block(buffers.send, world, unit).map_err(|error| error.context(operation))?,
        };
        let send_blocks = description.send.blocks(world, root);
        let recv_blocks = description.recv.blocks(world, root);
        let send = if send_blocks == 0 { Span::EMPTY } else { buffers.send };
        let recv = if recv_blocks == 0 { SpanMut::EMPTY } else { buffers.recv };
        let mut call = Call::new(operation, unit, block_len / unit.size.max(1));
        if !operation.is_point_to_point() {
            call = call.with_root(root);
        }

        let role = if operation.is_point_to_point() { "peer" } else { "root" };
        let in_context = |error: Error| error.context(operation);
        world.check(role, root).map_err(in_context)?;
        check_length("send", send, block_len.saturating_mul(send_blocks), unit).map_err(in_context)?;
        check_length("receive", *recv, block_len.saturating_mul(recv_blocks), unit).map_err(in_context)?;
        // A call is in place if this rank's own block is the same memory on both sides.
        let own_send = if send_blocks > 1 { send.part(world.rank * block_len, block_len) } else { send };
        let own_recv = if recv_blocks > 1 { recv.part(world.rank * block_len, block_len) } else { recv };
        if own_send != *own_recv {
            check_overlap(send, *recv).map_err(in_context)?;
        }
        Ok(Self::unchecked(operation, call, world, Blocks { send, recv }, root))
    }

    /// A collective with equal blocks, in one buffer. Where only one side has a block for each rank, the other side is
    /// this rank's block.
    #[inline(always)]
    pub fn in_place(operation: Operation, world: World, unit: Unit, whole: SpanMut<'a>, root: usize) -> Result<Self> {
        let buffers = in_place_sides(operation, whole, || {
            let block_len = equal_block(*whole, world, unit)?;
            Ok(world.rank * block_len..(world.rank + 1) * block_len)
        })?;
        Self::new(operation, world, unit, buffers, root)
    }

    /// An all-gather-v or a reduce-scatter-v, in which rank `r`'s block has `counts[r]` elements.
    pub fn counted(
        operation: Operation,
        world: World,
        unit: Unit,
        buffers: Blocks<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        let blocks = if operation.describe().recv == Extent::Listed {
            gathered_blocks(world, unit, buffers, counts)
        } else {
            scattered_blocks(world, unit, buffers, counts)
        };
        let blocks = blocks.map_err(|error| error.context(operation))?;
        let call = Call::new(operation, unit, 0).with_counts(counts);
        Ok(Self::unchecked(operation, call, world, buffers, 0).with_uneven(blocks, Vec::new()))
    }

    /// An all-gather-v or a reduce-scatter-v in one buffer, which has every rank's block.
    pub fn counted_in_place(
        operation: Operation,
        world: World,
        unit: Unit,
        whole: SpanMut<'a>,
        counts: &[usize],
    ) -> Result<Self> {
        let buffers = in_place_sides(operation, whole, || {
            let ranges = packed("whole", *whole, world, unit, counts)?;
            Ok(ranges[world.rank].clone())
        })?;
        Self::counted(operation, world, unit, buffers, counts)
    }

    /// An all-to-all-v. `to` says where the blocks lie in the input, and `from` where they lie in the output.
    pub fn displaced(world: World, unit: Unit, buffers: Blocks<'a>, to: Displaced, from: Displaced) -> Result<Self> {
        let operation = Operation::AllToAllV;
        let blocks = displaced_blocks(world, unit, buffers, to, from).map_err(|error| error.context(operation))?;
        let counts = to.counts.iter().zip(from.counts);
        let pair_counts = counts.map(|(&sent, &received)| PairCounts { sent: sent as u64, received: received as u64 });
        let call = Call::new(operation, unit, 0);
        Ok(Self::unchecked(operation, call, world, buffers, 0).with_uneven(blocks, pair_counts.collect()))
    }
}

/// The two sides of an in-place call on `whole`. `own_block` finds this rank's block in it, if one side is only that.
#[inline(always)]
fn in_place_sides(
    operation: Operation,
    whole: SpanMut,
    own_block: impl FnOnce() -> Result<Range<usize>>,
) -> Result<Blocks> {
    let description = operation.describe();
    if description.send.is_per_rank() == description.recv.is_per_rank() {
        return Ok(Blocks { send: *whole, recv: whole });
    }
    let range = own_block().map_err(|error| error.context(operation))?;
    let own = whole.part(range.start, range.len());
    Ok(if description.recv.is_per_rank() {
        Blocks { send: *own, recv: whole }
    } else {
        Blocks { send: *whole, recv: own }
    })
}

/// Checks the buffers of an all-gather-v, and returns the blocks for and from each rank.
fn gathered_blocks<'a>(world: World, unit: Unit, buffers: Blocks<'a>, counts: &[usize]) -> Result<Vec<Blocks<'a>>> {
    let Blocks { send, recv } = buffers;
    let ranges = packed("receive", *recv, world, unit, counts)?;
    let own = recv.part(ranges[world.rank].start, ranges[world.rank].len());
    check_length("send", send, own.len(), unit)?;
    if send != *own {
        check_overlap(send, *recv)?;
    }
    Ok(ranges.into_iter().map(|range| Blocks { send, recv: recv.part(range.start, range.len()) }).collect())
}

/// Checks the buffers of a reduce-scatter-v, and returns the blocks for and from each rank.
fn scattered_blocks<'a>(world: World, unit: Unit, buffers: Blocks<'a>, counts: &[usize]) -> Result<Vec<Blocks<'a>>> {
    let Blocks { send, recv } = buffers;
    let ranges = packed("send", send, world, unit, counts)?;
    let own = send.part(ranges[world.rank].start, ranges[world.rank].len());
    check_length("receive", *recv, own.len(), unit)?;
    if *recv != own {
        check_overlap(send, *recv)?;
    }
    Ok(ranges.into_iter().map(|range| Blocks { send: send.part(range.start, range.len()), recv }).collect())
}

/// Checks the buffers of an all-to-all-v, and returns the blocks for and from each rank.
fn displaced_blocks<'a>(
    world: World,
    unit: Unit,
    buffers: Blocks<'a>,
    to: Displaced,
    from: Displaced,
) -> Result<Vec<Blocks<'a>>> {
    let Blocks { send, recv } = buffers;
    let send_ranges = to.blocks("send", send, world, unit)?;
    let recv_ranges = from.blocks("receive", *recv, world, unit)?;
    check_overlap(send, *recv)?;
    check_apart(&recv_ranges)?;
    let own_sent = to.counts[world.rank];
    let own_received = from.counts[world.rank];
    if own_sent != own_received {
        return Err(Error::argument(format_args!(
            "this rank sends itself {own_sent} elements but expects {own_received}"
        )));
    }
    let blocks = send_ranges.into_iter().zip(recv_ranges).map(|(sent, received)| Blocks {
        send: send.part(sent.start, sent.len()),
        recv: recv.part(received.start, received.len()),
    });
    Ok(blocks.collect())
}
