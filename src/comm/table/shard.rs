//! One rank's part of a table, as the caller gave it.

use super::real::Real;
use super::rows::{Rows, ShardRefusal, check_weights};

/// One rank's rows, divided into sets.
#[derive(Default)]
pub struct Shard {
    /// The rows of each column, group or class.
    pub sets: Vec<Rows>,
    pub is_weighted: bool,
}

impl Shard {
    /// Divides `values` among `set_count` sets.
    ///
    /// Each row has one of `tags`, such as its label or its group, which errors call `name_of_tags`. `choose` is given
    /// a row's number, its value and its tag, and returns the index of its set.
    pub fn divided(
        values: impl IntoIterator<Item: Real>,
        tags: impl IntoIterator<Item: Real>,
        name_of_tags: &str,
        set_count: usize,
        weights: Option<&[f64]>,
        choose: impl Fn(usize, f64, f64) -> Result<usize, ShardRefusal>,
    ) -> Result<Self, ShardRefusal> {
        let mut sets = vec![Rows::default(); set_count];
        let mut tags = tags.into_iter();
        let mut rows = 0;
        for value in values {
            let value = value.into_f64();
            let tag = tags.next().ok_or_else(|| format!("has more rows than its {rows} {name_of_tags}"))?;
            let set = choose(rows, value, tag.into_f64())?;
            sets[set].push(rows, value, weights)?;
            rows += 1;
        }
        if tags.next().is_some() {
            return Err(format!("has more {name_of_tags} than its {rows} rows"));
        }
        check_weights(weights, rows)?;
        Ok(Self { sets, is_weighted: weights.is_some() })
    }
}
