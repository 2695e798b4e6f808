//! Exact quantiles of one column, of many, or of the groups of one.

use super::exact::{bits_of, weight_that_reaches};
use super::real::Real;
use super::rows::{Rows, ShardRefusal, SortedRows, check_weights};
use super::selection::WeightTarget;
use super::shard::Shard;
use super::sorted_table::{SortedTable, sort_table};
use crate::{Communicator, Result};

/// Statistics of all ranks' rows together. Every rank gets the same result, which does not depend on the number of
/// ranks or on how the rows are shared out. A shard may be empty, and no rank gathers the rows.
///
/// `weights` has one finite weight of 0 or more for each row. If any rank's rows or fractions are bad, the call is
/// refused on all, and the communicator stays usable. Ranks that give different fractions are a mismatch.
impl Communicator {
    /// Returns the quantile of all ranks' `values` for each of `fractions`, which are from 0 to 1. A quantile is the
    /// least value that has that fraction of the total weight at or below it.
    ///
    /// This is NumPy's `inverted_cdf`. NaN is left out, and with no rows left the result is NaN. The call takes a
    /// sorted copy of this rank's values, and at most 19 small collectives.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let residuals = [4.0f32, f32::NAN, 1.0, 9.0];
    /// assert_eq!(comm.quantiles(&residuals, &[0.0, 0.5], None)?, [1.0, 4.0]);
    /// assert_eq!(comm.quantiles(&residuals, &[0.5], Some(&[1.0, 1.0, 1.0, 5.0]))?, [9.0]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn quantiles(
        &self,
        values: impl IntoIterator<Item: Real>,
        fractions: &[f64],
        weights: Option<&[f64]>,
    ) -> Result<Vec<f64>> {
        let mut columns = self.quantiles_of_sets("quantiles", || by_column([values], weights), &[fractions])?;
        Ok(columns.swap_remove(0))
    }

    /// Returns the [`quantiles`](Self::quantiles) of each of `columns`. This takes no more collectives than one column.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let rows = [[1.0, 30.0], [2.0, 20.0], [3.0, 10.0]];
    /// let columns = (0..2).map(|feature| rows.iter().map(move |row| row[feature]));
    /// assert_eq!(comm.column_quantiles(columns, &[0.5, 1.0], None)?, [[2.0, 3.0], [20.0, 30.0]]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn column_quantiles(
        &self,
        columns: impl IntoIterator<Item: IntoIterator<Item: Real>>,
        fractions: &[f64],
        weights: Option<&[f64]>,
    ) -> Result<Vec<Vec<f64>>> {
        self.quantiles_of_sets("column_quantiles", || by_column(columns, weights), &[fractions])
    }

    /// Returns the [`quantiles`](Self::quantiles) of each group of rows. This takes no more collectives than one group.
    ///
    /// `groups` has each row's group, from 0, and `fractions` has a list for each group. Of `n` rows with no weights,
    /// the fraction `(k + 0.5) / n` gives the one that has `k` before it in sorted order.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let residuals = [4.0, -1.0, 1.0, 9.0];
    /// let leaves = [0, 1, 0, 0];
    /// assert_eq!(comm.group_quantiles(&residuals, leaves, &vec![[0.5]; 2], None)?, [[4.0], [-1.0]]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn group_quantiles(
        &self,
        values: impl IntoIterator<Item: Real>,
        groups: impl IntoIterator<Item: Real>,
        fractions: &[impl AsRef<[f64]>],
        weights: Option<&[f64]>,
    ) -> Result<Vec<Vec<f64>>> {
        let fractions = Vec::from_iter(fractions.iter().map(AsRef::as_ref));
        self.quantiles_of_sets("group_quantiles", || by_group(values, groups, fractions.len(), weights), &fractions)
    }

    /// Reads this rank's shard, and finds the quantiles of each of its sets. `fractions` has one list for all the sets,
    /// or a list for each.
    fn quantiles_of_sets(
        &self,
        statistic: &str,
        read_shard: impl FnOnce() -> Result<Shard, ShardRefusal>,
        fractions: &[&[f64]],
    ) -> Result<Vec<Vec<f64>>> {
        self.composed(statistic, |comm| {
            let shard = check_fractions(fractions).and_then(|()| read_shard());
            let table = sort_table(comm, statistic, shard, fractions)?;
            quantiles_of_table(comm, &table, fractions)
        })
    }
}

/// Returns a list of quantiles for each set of `table`.
fn quantiles_of_table(comm: &Communicator, table: &SortedTable, fractions: &[&[f64]]) -> Result<Vec<Vec<f64>>> {
    let mut totals = Vec::from_iter(table.sets.iter().map(SortedRows::total));
    table.add_up(comm, &mut totals)?;
    let totals_and_fractions = totals.into_iter().zip(fractions.iter().cycle());

    // Each fraction becomes a weight to search for. A set with no rows has nothing to search.
    let weight_for = if table.is_weighted { weight_that_reaches } else { count_that_reaches };
    let mut targets = Vec::new();
    for (set, (total, fractions)) in totals_and_fractions.clone().enumerate() {
        if total > 0 {
            targets.extend(fractions.iter().map(|&fraction| WeightTarget { set, weight: weight_for(fraction, total) }));
        }
    }
    let keys = table.select(comm, &targets)?;

    // Only the leading bits of a key have been worked out. In the value, all the others are zeros.
    let known_bits = u64::MAX << (u64::BITS - table.value_bits);
    let mut values = keys.into_iter().map(|key| f64::from_bits(bits_of(key) & known_bits));
    let mut results = Vec::with_capacity(table.sets.len());
    for (total, fractions) in totals_and_fractions {
        if total == 0 {
            results.push(vec![f64::NAN; fractions.len()]);
        } else {
            results.push(values.by_ref().take(fractions.len()).collect());
        }
    }
    Ok(results)
}

/// The least number of `rows` that reaches `fraction` of them. This differs from [`weight_that_reaches`] because NumPy
/// rounds the product where there are no weights, and the ratio where there are.
fn count_that_reaches(fraction: f64, rows: u128) -> u128 {
    ((rows as f64 * fraction).ceil() as u128).clamp(1, rows)
}

fn check_fractions(fractions: &[&[f64]]) -> Result<(), ShardRefusal> {
    match fractions.iter().copied().flatten().find(|fraction| !(0.0..=1.0).contains(*fraction)) {
        Some(fraction) => Err(format!("has the fraction {fraction}: expected 0 to 1")),
        None => Ok(()),
    }
}

/// Reads a shard that has a set for each of `columns`.
fn by_column(
    columns: impl IntoIterator<Item: IntoIterator<Item: Real>>,
    weights: Option<&[f64]>,
) -> Result<Shard, ShardRefusal> {
    let mut sets = Vec::new();
    for column in columns {
        let column = column.into_iter();
        let mut set = Rows::with_capacity(column.size_hint().0);
        let mut rows = 0;
        for value in column {
            set.push(rows, value.into_f64(), weights)?;
            rows += 1;
        }
        check_weights(weights, rows)?;
        sets.push(set);
    }
    Ok(Shard { sets, is_weighted: weights.is_some() })
}

/// Reads a shard that has a set for each of `count` groups.
fn by_group(
    values: impl IntoIterator<Item: Real>,
    groups: impl IntoIterator<Item: Real>,
    count: usize,
    weights: Option<&[f64]>,
) -> Result<Shard, ShardRefusal> {
    Shard::divided(values, groups, "groups", count, weights, |row, _, group| {
        if group.fract() == 0.0 && (0.0..count as f64).contains(&group) {
            return Ok(group as usize);
        }
        Err(format!("has the group {group} in its row {row}: expected a whole number below {count}, from 0"))
    })
}
