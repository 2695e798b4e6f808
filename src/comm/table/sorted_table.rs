//! The first steps of a statistic: the ranks compare their arguments, and sort their rows at one scale of weights.

use bytemuck::{Pod, Zeroable};

use super::exact::{WeightScale, bits_of};
use super::rows::{Rows, ShardRefusal, SortedRows};
use super::shard::Shard;
use crate::operation::digest;
use crate::{Communicator, Error, Op, Result};

/// This rank's sorted sets, and what all ranks know of the table.
pub struct SortedTable {
    pub(super) sets: Vec<SortedRows>,
    /// Whether the rows have weights. If not, each row weighs one unit.
    pub(super) is_weighted: bool,
    /// How many of the 64 leading bits any value uses. Values that were `f32` use 35.
    pub(super) value_bits: u32,
}

impl SortedTable {
    /// A table of one set of `rows` without weights.
    pub fn of_one_set(rows: SortedRows, value_bits: u32) -> Self {
        Self { sets: vec![rows], is_weighted: false, value_bits }
    }
}

/// What a rank tells the others of its arguments. The flags are 0 or 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ShardSummary {
    is_refused: u64,
    is_weighted: u64,
    sets: u64,
    /// The number of rows in all the sets together.
    rows: u64,
    /// The bits that are set in any value.
    used_bits: u64,
    fractions_digest: u64,
}

/// Checks that the ranks' arguments to `statistic` go together, and sorts this rank's `shard`.
///
/// Bad arguments often come from one shard's data. So a shard that one rank refuses is refused on every rank, and
/// nobody is left waiting.
pub fn sort_table(
    comm: &Communicator,
    statistic: &str,
    shard: Result<Shard, ShardRefusal>,
    fractions: &[&[f64]],
) -> Result<SortedTable> {
    let refusal = shard.as_ref().err().cloned();
    let Shard { mut sets, is_weighted } = shard.unwrap_or_default();
    let keys = sets.iter().flat_map(Rows::keys);
    let own = ShardSummary {
        is_refused: refusal.is_some().into(),
        is_weighted: is_weighted.into(),
        sets: sets.len() as u64,
        rows: sets.iter().map(|rows| rows.keys().len() as u64).sum(),
        used_bits: keys.fold(0, |bits, &key| bits | bits_of(key)),
        fractions_digest: digest(fractions.iter().map(|list| digest(list.iter().map(|each| each.to_bits())))),
    };
    let mut all = vec![own; comm.ranks()];
    comm.all_gather_in_place(&mut all)?;

    if let Some(rank) = all.iter().position(|summary| summary.is_refused != 0) {
        return Err(refuse(statistic, rank, &comm.broadcast_object(refusal.as_ref(), rank)?));
    }
    if all.iter().any(|summary| summary.fractions_digest != own.fractions_digest) {
        // The ranks are known to differ. This call is made for its error, which shows their values.
        comm.agree_as_step(&format!("the fractions of {statistic}"), fractions)?;
    }
    agree_on_sets(comm, statistic, &all, &mut sets)?;

    // An empty shard need not know whether the rows have weights.
    let weighted = all.iter().position(|summary| summary.rows > 0 && summary.is_weighted != 0);
    let unweighted = all.iter().position(|summary| summary.rows > 0 && summary.is_weighted == 0);
    if let Some(weighted) = weighted
        && let Some(unweighted) = unweighted
    {
        return Err(refuse(statistic, unweighted, &format!("has no weights, but rank {weighted} has")));
    }
    let is_weighted = weighted.is_some();
    let sets = if is_weighted {
        let rows = all.iter().map(|summary| summary.rows).sum();
        sort_weighted(comm, sets, rows)?
    } else {
        sets.into_iter().map(|rows| rows.sort(None)).collect()
    };
    let used_bits = all.iter().fold(0, |bits, summary| bits | summary.used_bits);
    let value_bits = u64::BITS - used_bits.trailing_zeros().min(63);
    Ok(SortedTable { sets, is_weighted, value_bits })
}

/// Checks that all ranks have the same number of sets. An empty shard need not know that number, and is given it here.
fn agree_on_sets(comm: &Communicator, statistic: &str, all: &[ShardSummary], sets: &mut Vec<Rows>) -> Result<()> {
    let most_sets = all.iter().map(|summary| summary.sets).max().unwrap_or(0);
    if sets.is_empty() {
        sets.resize(most_sets as usize, Rows::default());
    }
    if all.iter().any(|summary| summary.sets != 0 && summary.sets != most_sets) {
        comm.agree_as_step(&format!("the number of columns of {statistic}"), &sets.len())?;
    }
    Ok(())
}

/// Sorts each of `sets` at a scale of weights that all ranks share. `rows` is the number of rows on all ranks.
fn sort_weighted(comm: &Communicator, sets: Vec<Rows>, rows: u64) -> Result<Vec<SortedRows>> {
    let mut largest = Vec::from_iter(sets.iter().map(Rows::largest_weight));
    comm.all_reduce_in_place(&mut largest, Op::Max)?;
    Ok(sets.into_iter().zip(largest).map(|(set, largest)| set.sort(Some(WeightScale::new(largest, rows)))).collect())
}

fn refuse(statistic: &str, rank: usize, refusal: &ShardRefusal) -> Error {
    Error::argument(format_args!("{statistic}: rank {rank} {refusal}")).blaming(rank)
}
