//! The exact area under the ROC curve.
//!
//! The scores are cut into ranges with about the same number of distinct scores. Each rank is sent one range at a
//! time, and counts the pairs within it. The pairs between ranges follow from the ranges' total weights.

use bytemuck::{Pod, Zeroable};

use super::exact::U256;
use super::real::Real;
use super::rows::{ShardRefusal, SortedRows};
use super::selection::WeightTarget;
use super::shard::Shard;
use super::sorted_table::{SortedTable, sort_table};
use crate::{Communicator, Op, Result};

/// About the most entries that a rank receives at once: 3 MiB.
const RANGE_ENTRIES: u64 = 1 << 17;
/// The indices of the two classes among a table's sets.
const NEGATIVE: usize = 0;
const POSITIVE: usize = 1;

/// One rank's rows of one class with one score.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(8))]
struct ScoreEntry {
    /// The score, as an integer that sorts alike.
    key: u64,
    /// The rows' total weight, negated for the negative class.
    weight: i128,
}

/// What a range of scores adds to the area.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct PartialArea {
    /// The total weight of the range's negative rows.
    negative: u128,
    /// The total weight of the range's positive rows.
    positive: u128,
    /// The weight of the pairs of a negative and a positive row: twice if the positive scores higher, once if they tie.
    twice_ordered: U256,
}

impl PartialArea {
    /// The area of `entries` that all have the same score, so that every pair of them is a tie.
    fn of_ties(entries: &[ScoreEntry]) -> Self {
        let mut area = Self::default();
        for &ScoreEntry { weight, .. } in entries {
            if weight < 0 {
                area.negative += weight.unsigned_abs();
            } else {
                area.positive += weight.unsigned_abs();
            }
        }
        area.twice_ordered = U256::product(area.negative, area.positive);
        area
    }

    /// The area of this range and of the `higher` one next to it, together.
    fn followed_by(self, higher: Self) -> Self {
        // Every positive row of the higher range outscores every negative row of this one.
        let between = U256::product(2 * self.negative, higher.positive);
        Self {
            negative: self.negative + higher.negative,
            positive: self.positive + higher.positive,
            twice_ordered: self.twice_ordered.plus(higher.twice_ordered).plus(between),
        }
    }
}

impl Communicator {
    /// The area under the ROC curve of all ranks' rows: the chance that a positive row scores higher than a negative
    /// one, with ties counted as half. It is NaN if either class has no weight.
    ///
    /// A label is `true` or 1 for a positive row, and `false`, 0 or -1 for a negative one. Other labels and NaN scores
    /// are refused. As with [`quantiles`](Self::quantiles), the result does not depend on the sharding, and a refusal
    /// is made on every rank. Each rank sends its distinct scores once, and receives an even share, 3 MiB at a time.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// assert_eq!(comm.roc_auc([0.1, 0.4, 0.4, 0.8], [false, false, true, true], None)?, 0.875);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn roc_auc(
        &self,
        scores: impl IntoIterator<Item: Real>,
        labels: impl IntoIterator<Item: Real>,
        weights: Option<&[f64]>,
    ) -> Result<f64> {
        self.composed("roc_auc", |comm| {
            let shard = Shard::divided(scores, labels, "labels", 2, weights, class_of);
            let table = sort_table(comm, "roc_auc", shard, &[])?;
            let entries = entries_of(&table);
            let value_bits = table.value_bits;
            drop(table);

            let whole = area_of_all_ranges(comm, &entries, value_bits)?;
            let twice_all_pairs = U256::product(2 * whole.negative, whole.positive);
            Ok(whole.twice_ordered.to_f64() / twice_all_pairs.to_f64())
        })
    }
}

/// Adds up the areas of all the ranges of scores, from the lowest. In each round, every rank works out one range.
fn area_of_all_ranges(comm: &Communicator, entries: &[ScoreEntry], value_bits: u32) -> Result<PartialArea> {
    let starts = starts_of_ranges(comm, entries, value_bits)?;
    let ranges = starts.len() - 1;
    debug_assert!(ranges.is_multiple_of(comm.ranks()));
    let mut whole = PartialArea::default();
    for first in (0..ranges).step_by(comm.ranks()) {
        let mut range = exchange(comm, entries, &starts[first..=first + comm.ranks()])?;
        // This sort finds the ranks' sorted runs, and merges them.
        range.sort_by_key(|entry| entry.key);
        let ties = range.chunk_by(|left, right| left.key == right.key);
        let own = ties.map(PartialArea::of_ties).fold(PartialArea::default(), PartialArea::followed_by);
        let mut areas = vec![own; comm.ranks()];
        comm.all_gather_in_place(&mut areas)?;
        whole = areas.into_iter().fold(whole, PartialArea::followed_by);
    }
    Ok(whole)
}

/// The set that a row belongs to: [`POSITIVE`] or [`NEGATIVE`].
fn class_of(row: usize, score: f64, label: f64) -> Result<usize, ShardRefusal> {
    if score.is_nan() {
        return Err(format!("has the score NaN in its row {row}"));
    }
    match label {
        1.0 => Ok(POSITIVE),
        0.0 | -1.0 => Ok(NEGATIVE),
        _ => Err(format!("has the label {label} in its row {row}: expected 1 for positive, and 0 or -1 for negative")),
    }
}

/// This rank's entries, by ascending score.
fn entries_of(table: &SortedTable) -> Vec<ScoreEntry> {
    let negative =
        table.sets[NEGATIVE].distinct().map(|(key, weight)| ScoreEntry { key, weight: -weight.cast_signed() });
    let positive =
        table.sets[POSITIVE].distinct().map(|(key, weight)| ScoreEntry { key, weight: weight.cast_signed() });
    let mut entries = Vec::from_iter(negative.chain(positive));
    entries.sort_by_key(|entry| entry.key);
    entries
}

/// Cuts the scores into ranges, of which each rank gets the same number. Returns the index in `entries` at which each
/// range starts, followed by the index at which the last one ends.
fn starts_of_ranges(comm: &Communicator, entries: &[ScoreEntry], value_bits: u32) -> Result<Vec<usize>> {
    let total = comm.all_reduce_value(entries.len() as u64, Op::Sum)?;
    let ranks = comm.ranks() as u64;
    let ranges = u128::from(total.div_ceil(ranks * RANGE_ENTRIES) * ranks);
    // The boundaries are the quantiles of all ranks' entries, with each entry counted once.
    let targets = (1..ranges).map(|range| WeightTarget { set: 0, weight: 1 + u128::from(total) * range / ranges });
    let keys = SortedRows::unweighted(entries.iter().map(|entry| entry.key).collect());
    let boundaries = SortedTable::of_one_set(keys, value_bits).select(comm, &Vec::from_iter(targets))?;

    let mut starts = vec![0];
    starts.extend(boundaries.into_iter().map(|boundary| entries.partition_point(|entry| entry.key < boundary)));
    if total > 0 {
        starts.push(entries.len());
    }
    Ok(starts)
}

/// Sends rank `r` the entries from `starts[r]` to `starts[r + 1]`, and returns all that this rank is sent.
fn exchange(comm: &Communicator, entries: &[ScoreEntry], starts: &[usize]) -> Result<Vec<ScoreEntry>> {
    debug_assert_eq!(starts.len(), comm.ranks() + 1);
    let send_counts = Vec::from_iter(starts.windows(2).map(|range| range[1] - range[0]));
    let mut recv_counts = vec![0; comm.ranks()];
    comm.all_to_all(&send_counts, &mut recv_counts)?;
    let mut recv_starts = Vec::new();
    let mut total = 0;
    for count in &recv_counts {
        recv_starts.push(total);
        total += count;
    }
    let mut received = vec![ScoreEntry::zeroed(); total];
    comm.all_to_all_v(entries, &send_counts, &starts[..comm.ranks()], &mut received, &recv_counts, &recv_starts)?;
    Ok(received)
}
