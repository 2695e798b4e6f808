//! One rank's rows of one column or group: as they are given, and then sorted.

use std::ops::Range;

use super::exact::{Scale, key_of};

/// Why a rank's arguments are refused, as the words that follow "rank N".
pub type Refusal = String;

/// The rows that count: those with a value, and with a weight above 0.
#[derive(Clone, Default)]
pub struct Rows {
    keys: Vec<u64>,
    /// Empty if the rows have no weights.
    weights: Vec<f64>,
}

impl Rows {
    pub fn with_capacity(rows: usize) -> Self {
        Self { keys: Vec::with_capacity(rows), weights: Vec::new() }
    }

    /// Adds the row with this number in the shard. A missing weight is left to [`check_weights`].
    #[inline]
    pub fn push(&mut self, row: usize, value: f64, weights: Option<&[f64]>) -> Result<(), Refusal> {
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

    /// With no `scale`, each row weighs one unit.
    pub fn sort(self, scale: Option<Scale>) -> Sorted {
        let Some(scale) = scale else { return Sorted::unweighted(self.keys) };
        let mut rows = Vec::from_iter(self.keys.into_iter().zip(self.weights));
        rows.sort_unstable_by_key(|&(key, _)| key);
        let mut keys = Vec::new();
        let mut weight_before = vec![0];
        let mut total = 0;
        for ties in rows.chunk_by(|left, right| left.0 == right.0) {
            total += ties.iter().map(|&(_, weight)| scale.units(weight)).sum::<u128>();
            keys.push(ties[0].0);
            weight_before.push(total);
        }
        Sorted { keys, weight_before: Some(weight_before) }
    }
}

/// Refuses weights that are not one for each of `rows`.
pub fn check_weights(weights: Option<&[f64]>, rows: usize) -> Result<(), Refusal> {
    match weights {
        Some(weights) if weights.len() != rows => Err(format!("has {} weights for {rows} rows", weights.len())),
        _ => Ok(()),
    }
}

/// Keys in ascending order, with their weights in whole units.
pub struct Sorted {
    pub keys: Vec<u64>,
    /// The weight of the keys before each index, and last that of all. `None` if each key weighs one unit.
    weight_before: Option<Vec<u128>>,
}

impl Sorted {
    pub fn unweighted(mut keys: Vec<u64>) -> Self {
        keys.sort_unstable();
        Self { keys, weight_before: None }
    }

    #[inline]
    pub fn weight_before(&self, index: usize) -> u128 {
        self.weight_before.as_ref().map_or(index as u128, |weights| weights[index])
    }

    pub fn total(&self) -> u128 {
        self.weight_before(self.keys.len())
    }

    /// The indices of the keys from `first` to `last`.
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
