//! Checks lengths, counts and overlaps, and says what was expected.

use std::ops::Range;

use super::call::Unit;
use super::world::World;
use crate::memory::Span;
use crate::{Error, Result};

/// The count and the displacement of each rank's block in a buffer, in elements.
#[derive(Clone, Copy)]
pub(crate) struct Displaced<'a> {
    pub counts: &'a [usize],
    pub displacements: &'a [usize],
}

impl Displaced<'_> {
    /// Where each rank's block lies in `span`, in bytes. `role` is what errors call the buffer.
    pub(super) fn blocks(self, role: &str, span: Span, world: World, unit: Unit) -> Result<Vec<Range<usize>>> {
        let Self { counts, displacements } = self;
        check_one_each(format_args!("{role} counts"), counts, world)?;
        check_one_each(format_args!("{role} displacements"), displacements, world)?;
        let len = span.len() / unit.size;
        let mut blocks = Vec::with_capacity(world.ranks);
        for (rank, (&count, &start)) in counts.iter().zip(displacements).enumerate() {
            if count > 0 && start.saturating_add(count) > len {
                return Err(Error::argument(format_args!(
                    "rank {rank}'s block of {count} elements at {start} does not fit the {role} buffer of {len}"
                )));
            }
            // An empty block may have any displacement.
            let start = start.min(len);
            blocks.push(start * unit.size..(start + count) * unit.size);
        }
        Ok(blocks)
    }
}

/// Where each rank's block lies in `span`, in bytes, when they are end to end.
pub(super) fn packed(role: &str, span: Span, world: World, unit: Unit, counts: &[usize]) -> Result<Vec<Range<usize>>> {
    check_one_each("counts", counts, world)?;
    let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
    check_length(role, span, total.saturating_mul(unit.size), unit)?;
    let mut blocks = Vec::with_capacity(counts.len());
    let mut start = 0;
    for count in counts {
        let end = start + count * unit.size;
        blocks.push(start..end);
        start = end;
    }
    Ok(blocks)
}

/// The length in bytes of each rank's block, if `span` divides evenly among the ranks.
pub(super) fn equal_block(span: Span, world: World, unit: Unit) -> Result<usize> {
    let count = span.len() / unit.size;
    let ranks = world.ranks;
    if count.is_multiple_of(ranks) {
        return Ok(span.len() / ranks);
    }
    Err(Error::argument(format_args!(
        "the buffer has {count} elements: expected a multiple of {ranks}, the world size"
    )))
}

/// Refuses a `list` that does not have an item for each rank. `what` names the items.
pub(crate) fn check_one_each<T>(what: impl std::fmt::Display, list: &[T], world: World) -> Result<()> {
    if list.len() == world.ranks {
        return Ok(());
    }
    Err(Error::argument(format_args!("there are {} {what}: expected {}, one for each rank", list.len(), world.ranks)))
}

/// Refuses a `span` that is not `bytes` long.
#[inline(always)]
pub(super) fn check_length(role: &str, span: Span, bytes: usize, unit: Unit) -> Result<()> {
    if span.len() == bytes {
        return Ok(());
    }
    let found = span.len() / unit.size;
    let expected = bytes / unit.size;
    // The braces make a copy, so that a call that passes need not store the original.
    Err(Error::argument(format_args!("the {} buffer has {found} elements: expected {expected}", { role })))
}

/// Refuses buffers that overlap, in a call that is not in place.
#[inline(always)]
pub(super) fn check_overlap(send: Span, recv: Span) -> Result<()> {
    if !send.overlaps(recv) {
        return Ok(());
    }
    Err(Error::argument("the send and receive buffers overlap, but not as an in-place call's do"))
}

/// Refuses receive blocks of which any two overlap.
pub(super) fn check_apart(blocks: &[Range<usize>]) -> Result<()> {
    let mut ranks: Vec<_> = (0..blocks.len()).filter(|&rank| !blocks[rank].is_empty()).collect();
    ranks.sort_unstable_by_key(|&rank| blocks[rank].start);
    for (&first, &second) in ranks.iter().zip(ranks.iter().skip(1)) {
        if blocks[first].end > blocks[second].start {
            return Err(Error::argument(format_args!("the receive blocks of ranks {first} and {second} overlap")));
        }
    }
    Ok(())
}
