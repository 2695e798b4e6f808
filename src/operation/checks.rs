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
    /// Where each rank's block lies in `span`, in bytes.
    pub(super) fn blocks(self, role: &str, span: Span, world: World, unit: Unit) -> Result<Vec<Range<usize>>> {
        let Self { counts, displacements } = self;
        check_one_each(format_args!("{role} counts"), counts, world)?;
        check_one_each(format_args!("{role} displacements"), displacements, world)?;
        let len = span.len() / unit.size;
        let block = |(rank, (&count, &start)): (usize, (&usize, &usize))| {
            if count > 0 && start.saturating_add(count) > len {
                return Err(Error::argument(format_args!(
                    "rank {rank}'s block of {count} elements at {start} does not fit the {role} buffer of {len}"
                )));
            }
            Ok(start.min(len) * unit.size..(start.min(len) + count) * unit.size)
        };
        counts.iter().zip(displacements).enumerate().map(block).collect()
    }
}

/// Where each rank's block lies in `span`, in bytes, when they are end to end.
pub(super) fn packed(role: &str, span: Span, world: World, unit: Unit, counts: &[usize]) -> Result<Vec<Range<usize>>> {
    check_one_each("counts", counts, world)?;
    let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
    check_length(role, span, total.saturating_mul(unit.size), unit)?;
    let cut = |end: &mut usize, count: &usize| Some(std::mem::replace(end, *end + count * unit.size)..*end);
    Ok(counts.iter().scan(0, cut).collect())
}

/// The length in bytes of each rank's share of `span`.
pub(super) fn equal_block(span: Span, world: World, unit: Unit) -> Result<usize> {
    let (count, ranks) = (span.len() / unit.size, world.ranks);
    if count.is_multiple_of(ranks) {
        return Ok(span.len() / ranks);
    }
    Err(Error::argument(format_args!(
        "the buffer has {count} elements: expected a multiple of {ranks}, the world size"
    )))
}

pub(crate) fn check_one_each<T>(what: impl std::fmt::Display, list: &[T], world: World) -> Result<()> {
    if list.len() == world.ranks {
        return Ok(());
    }
    Err(Error::argument(format_args!("there are {} {what}: expected {}, one for each rank", list.len(), world.ranks)))
}

#[inline(always)]
pub(super) fn check_length(role: &str, span: Span, bytes: usize, unit: Unit) -> Result<()> {
    if span.len() == bytes {
        return Ok(());
    }
    let (found, expected) = (span.len() / unit.size, bytes / unit.size);
    // The braces make a copy, so that a call that passes need not store the original.
    Err(Error::argument(format_args!("the {} buffer has {found} elements: expected {expected}", { role })))
}

#[inline(always)]
pub(super) fn check_overlap(send: Span, recv: Span, in_place: bool) -> Result<()> {
    if in_place || !send.overlaps(recv) {
        return Ok(());
    }
    Err(Error::argument("the send and receive buffers overlap, but not as an in-place call's do"))
}

pub(super) fn check_apart(blocks: &[Range<usize>]) -> Result<()> {
    let mut ranks: Vec<_> = (0..blocks.len()).filter(|&rank| !blocks[rank].is_empty()).collect();
    ranks.sort_unstable_by_key(|&rank| blocks[rank].start);
    match ranks.windows(2).find(|pair| blocks[pair[0]].end > blocks[pair[1]].start) {
        Some(pair) => {
            Err(Error::argument(format_args!("the receive blocks of ranks {} and {} overlap", pair[0], pair[1])))
        }
        None => Ok(()),
    }
}
