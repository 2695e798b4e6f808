//! The exact area under the ROC curve.
//!
//! The scores are cut into ranges with about the same number of distinct scores. Each rank is sent one range at a
//! time, and counts the pairs within it. The pairs between ranges follow from the ranges' total weights.

use bytemuck::{Pod, Zeroable};

use super::census::{Shard, Table, sort_table};
use super::exact::Wide;
use super::real::Real;
use super::rows::{Refusal, Sorted};
use super::selection::Target;
use crate::{Communicator, Op, Result};

/// About the most entries that a rank receives at once: 3 MiB.
const RANGE_ENTRIES: u64 = 1 << 17;
const NEGATIVE: usize = 0;
const POSITIVE: usize = 1;

/// One rank's rows of one class with one score.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(8))]
struct Entry {
    key: u64,
    /// Below zero for the negative class.
    weight: i128,
}

/// What a range of scores adds to the area.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Area {
    negative: u128,
    positive: u128,
    /// The weight of the pairs of a negative and a positive row: twice if the positive scores higher, once if they tie.
    twice_ordered: Wide,
}

impl Area {
    /// Of rows that all have the same score.
    fn of_ties(entries: &[Entry]) -> Self {
        let mut area = Self::default();
        for &Entry { weight, .. } in entries {
            let class = if weight < 0 { &mut area.negative } else { &mut area.positive };
            *class += weight.unsigned_abs();
        }
        area.twice_ordered = Wide::product(area.negative, area.positive);
        area
    }

    fn followed_by(self, higher: Self) -> Self {
        let between = Wide::product(2 * self.negative, higher.positive);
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

            let starts = starts_of_ranges(comm, &entries, value_bits)?;
            let mut whole = Area::default();
            for first in (0..starts.len() - 1).step_by(comm.ranks()) {
                let mut range = exchange(comm, &entries, &starts[first..=first + comm.ranks()])?;
                // This sort finds the ranks' sorted runs, and merges them.
                range.sort_by_key(|entry| entry.key);
                let ties = range.chunk_by(|left, right| left.key == right.key);
                let mut areas = vec![ties.map(Area::of_ties).fold(Area::default(), Area::followed_by); comm.ranks()];
                comm.all_gather_in_place(&mut areas)?;
                whole = areas.into_iter().fold(whole, Area::followed_by);
            }
            Ok(whole.twice_ordered.to_f64() / Wide::product(2 * whole.negative, whole.positive).to_f64())
        })
    }
}

fn class_of(row: usize, score: f64, label: f64) -> Result<usize, Refusal> {
    match label {
        _ if score.is_nan() => Err(format!("has the score NaN in its row {row}")),
        1.0 => Ok(POSITIVE),
        0.0 | -1.0 => Ok(NEGATIVE),
        _ => Err(format!("has the label {label} in its row {row}: expected 1 for positive, and 0 or -1 for negative")),
    }
}

/// This rank's entries, by ascending score.
fn entries_of(table: &Table) -> Vec<Entry> {
    let negative = table.sets[NEGATIVE].distinct().map(|(key, weight)| Entry { key, weight: -weight.cast_signed() });
    let positive = table.sets[POSITIVE].distinct().map(|(key, weight)| Entry { key, weight: weight.cast_signed() });
    let mut entries = Vec::from_iter(negative.chain(positive));
    entries.sort_by_key(|entry| entry.key);
    entries
}

/// Where each range starts in `entries`, and where the last ends. There are as many ranges for each rank.
fn starts_of_ranges(comm: &Communicator, entries: &[Entry], value_bits: u32) -> Result<Vec<usize>> {
    let total = comm.all_reduce_value(entries.len() as u64, Op::Sum)?;
    let ranks = comm.ranks() as u64;
    let ranges = u128::from(total.div_ceil(ranks * RANGE_ENTRIES) * ranks);
    let targets = (1..ranges).map(|range| Target { set: 0, weight: 1 + u128::from(total) * range / ranges });
    let keys = Sorted::unweighted(entries.iter().map(|entry| entry.key).collect());
    let boundaries =
        Table { sets: vec![keys], is_weighted: false, value_bits }.select(comm, &Vec::from_iter(targets))?;

    let mut starts = vec![0];
    starts.extend(boundaries.into_iter().map(|boundary| entries.partition_point(|entry| entry.key < boundary)));
    if total > 0 {
        starts.push(entries.len());
    }
    Ok(starts)
}

/// Sends rank `r` the entries from `starts[r]` to `starts[r + 1]`, and returns all that this rank is sent.
fn exchange(comm: &Communicator, entries: &[Entry], starts: &[usize]) -> Result<Vec<Entry>> {
    let send_counts = Vec::from_iter(starts.windows(2).map(|range| range[1] - range[0]));
    let mut recv_counts = vec![0; comm.ranks()];
    comm.all_to_all(&send_counts, &mut recv_counts)?;
    let mut recv_starts = Vec::new();
    let mut total = 0;
    for count in &recv_counts {
        recv_starts.push(total);
        total += count;
    }
    let mut received = vec![Entry::zeroed(); total];
    comm.all_to_all_v(entries, &send_counts, &starts[..comm.ranks()], &mut received, &recv_counts, &recv_starts)?;
    Ok(received)
}
