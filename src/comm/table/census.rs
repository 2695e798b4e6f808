//! The first steps of a statistic: the ranks compare their arguments, and sort their rows at one scale of weights.

use bytemuck::{Pod, Zeroable};

use super::exact::{Scale, bits_of};
use super::real::Real;
use super::rows::{Refusal, Rows, Sorted, check_weights};
use crate::operation::digest;
use crate::{Communicator, Error, Op, Result};

/// One rank's part of the table.
#[derive(Default)]
pub struct Shard {
    /// The rows of each column, group or class.
    pub sets: Vec<Rows>,
    pub is_weighted: bool,
}

impl Shard {
    /// Deals `values` out to `sets` sets. `choose` is given each row's number, its value and its one of `tags`.
    pub fn divided(
        values: impl IntoIterator<Item: Real>,
        tags: impl IntoIterator<Item: Real>,
        name_of_tags: &str,
        sets: usize,
        weights: Option<&[f64]>,
        choose: impl Fn(usize, f64, f64) -> Result<usize, Refusal>,
    ) -> Result<Self, Refusal> {
        let mut sets = vec![Rows::default(); sets];
        let mut tags = tags.into_iter();
        let mut rows = 0;
        for value in values {
            let value = value.into_f64();
            let tag = tags.next().ok_or_else(|| format!("has more rows than its {rows} {name_of_tags}"))?;
            sets[choose(rows, value, tag.into_f64())?].push(rows, value, weights)?;
            rows += 1;
        }
        if tags.next().is_some() {
            return Err(format!("has more {name_of_tags} than its {rows} rows"));
        }
        check_weights(weights, rows)?;
        Ok(Self { sets, is_weighted: weights.is_some() })
    }
}

/// What a rank tells the others of its arguments.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Summary {
    is_refused: u64,
    is_weighted: u64,
    sets: u64,
    /// Over all the sets.
    rows: u64,
    /// The bits that are set in any value.
    used_bits: u64,
    fractions_digest: u64,
}

/// This rank's sorted sets, and what all ranks know of the table.
pub struct Table {
    pub sets: Vec<Sorted>,
    pub is_weighted: bool,
    /// How many of the 64 leading bits any value uses. Values that were `f32` use 35.
    pub value_bits: u32,
}

/// Bad arguments often come from one shard's data, so they are refused on every rank and nobody is left waiting.
pub fn sort_table(
    comm: &Communicator,
    statistic: &str,
    shard: Result<Shard, Refusal>,
    fractions: &[&[f64]],
) -> Result<Table> {
    let refusal = shard.as_ref().err().cloned();
    let Shard { mut sets, is_weighted } = shard.unwrap_or_default();
    let keys = sets.iter().flat_map(Rows::keys);
    let own = Summary {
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
        comm.agree_as_step(&format!("the fractions of {statistic}"), fractions)?;
    }
    // An empty shard need not know how many columns there are, nor whether the rows have weights.
    let most_sets = all.iter().map(|summary| summary.sets).max().unwrap_or(0);
    if sets.is_empty() {
        sets.resize(most_sets as usize, Rows::default());
    }
    if all.iter().any(|summary| ![0, most_sets].contains(&summary.sets)) {
        comm.agree_as_step(&format!("the number of columns of {statistic}"), &sets.len())?;
    }
    let weighted = all.iter().position(|summary| summary.rows > 0 && summary.is_weighted != 0);
    let unweighted = all.iter().position(|summary| summary.rows > 0 && summary.is_weighted == 0);
    if let (Some(weighted), Some(unweighted)) = (weighted, unweighted) {
        return Err(refuse(statistic, unweighted, &format!("has no weights, but rank {weighted} has")));
    }

    let mut scales = vec![None; sets.len()];
    if weighted.is_some() {
        let rows = all.iter().map(|summary| summary.rows).sum();
        let mut largest = Vec::from_iter(sets.iter().map(Rows::largest_weight));
        comm.all_reduce_in_place(&mut largest, Op::Max)?;
        scales = largest.into_iter().map(|largest| Some(Scale::new(largest, rows))).collect();
    }
    let used_bits = all.iter().fold(0, |bits, summary| bits | summary.used_bits);
    Ok(Table {
        sets: sets.into_iter().zip(scales).map(|(rows, scale)| rows.sort(scale)).collect(),
        is_weighted: weighted.is_some(),
        value_bits: u64::BITS - used_bits.trailing_zeros().min(63),
    })
}

fn refuse(statistic: &str, rank: usize, refusal: &Refusal) -> Error {
    Error::argument(format_args!("{statistic}: rank {rank} {refusal}")).blaming(rank)
}
