//! One rank's rows of one column or group: as they are given, and then sorted.

use std::ops::Range;

use super::exact::{WeightScale, key_of};

/// Why a rank's arguments are refused, as the words that follow "rank N".
pub type ShardRefusal = String;

/// The rows of one set that count: those whose value is not NaN, and whose weight is above 0.
#[derive(Clone, Default)]
pub struct Rows {
    keys: Vec<u64>,
    /// Empty if the rows have no weights.
    weights: Vec<f64>,
}

struct WeightedRow {
    key: u64,
    weight: f64,
}

impl Rows {
    pub fn with_capacity(rows: usize) -> Self {
        Self { keys: Vec::with_capacity(rows), weights: Vec::new() }
    }

    /// Adds the shard's row number `row`, unless it does not count. If `weights` is too short for it, the row is
    /// skipped, and [`check_weights`] refuses the shard later.
    #[inline]
    pub fn push(&mut self, row: usize, value: f64, weights: Option<&[f64]>) -> Result<(), ShardRefusal> {
        if value.is_nan() {
            return Ok(());
        }
        if let Some(weights) = weights {
            let weight = weights.get(row).copied().unwrap_or(0.0);
            if !(0.0..f64::INFINITY).contains(&weight) {
                return Err(format!("has the weight {weight} in its row {row}: expected a finite number, 0 or more"));
            }
            if weight == 0.0 {
                return Ok(());
            }
            self.weights.push(weight);
        }
        self.keys.push(key_of(value));
        Ok(())
    }

    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    pub fn largest_weight(&self) -> f64 {
        self.weights.iter().copied().fold(0.0, f64::max)
    }

    /// Sorts the rows by value, and turns their weights into units at `scale`. With no scale, each row weighs one unit.
    pub fn sort(self, scale: Option<WeightScale>) -> SortedRows {
        let Some(scale) = scale else { return SortedRows::unweighted(self.keys) };
        debug_assert_eq!(self.keys.len(), self.weights.len());
        let rows = self.keys.into_iter().zip(self.weights);
        let mut rows = Vec::from_iter(rows.map(|(key, weight)| WeightedRow { key, weight }));
        rows.sort_unstable_by_key(|row| row.key);
        let mut keys = Vec::new();
        let mut weight_before = vec![0];
        let mut total = 0;
        for ties in rows.chunk_by(|left, right| left.key == right.key) {
            total += ties.iter().map(|row| scale.units(row.weight)).sum::<u128>();
            keys.push(ties[0].key);
            weight_before.push(total);
        }
        SortedRows { keys, weight_before: Some(weight_before) }
    }
}

/// Refuses weights that are not one for each of `rows`.
pub fn check_weights(weights: Option<&[f64]>, rows: usize) -> Result<(), ShardRefusal> {
    match weights {
        Some(weights) if weights.len() != rows => Err(format!("has {} weights for {rows} rows", weights.len())),
        _ => Ok(()),
    }
}

/// Keys in ascending order, with their weights in whole units.
pub struct SortedRows {
    keys: Vec<u64>,
    /// The weight of the keys before each index, and last that of all. `None` if each key weighs one unit.
    weight_before: Option<Vec<u128>>,
}

impl SortedRows {
    pub fn unweighted(mut keys: Vec<u64>) -> Self {
        keys.sort_unstable();
        Self { keys, weight_before: None }
    }

    /// The total weight of the keys before `index`.
    #[inline]
    pub fn weight_before(&self, index: usize) -> u128 {
        self.weight_before.as_ref().map_or(index as u128, |weights| weights[index])
    }

    pub fn total(&self) -> u128 {
        self.weight_before(self.keys.len())
    }

    /// The total weight of the keys below `boundary`. The first key that is not below it is known to be among
    /// `candidates`, or just after them.
    #[inline]
    pub fn weight_below(&self, boundary: u64, candidates: Range<usize>) -> u128 {
        self.weight_before(candidates.start + self.keys[candidates].partition_point(|&key| key < boundary))
    }

    /// The indices of the keys from `first` to `last`, both included.
    pub fn between(&self, first: u64, last: u64) -> Range<usize> {
        self.keys.partition_point(|&key| key < first)..self.keys.partition_point(|&key| key <= last)
    }

    /// Each distinct key, with the weight of all its rows.
    pub fn distinct(&self) -> impl Iterator<Item = (u64, u128)> {
        let mut end = 0;
        self.keys.chunk_by(|left, right| left == right).map(move |ties| {
            let start = end;
            end += ties.len();
            (ties[0], self.weight_before(end) - self.weight_before(start))
        })
    }
}
