//! Statistics of the whole table, whose rows are spread over the ranks.
//!
//! Values are compared as integers and weights are added as integers, so no result depends on the sharding.
//!
//! Each rank reads its *shard* of the rows into *sets*: one for each column, group or class. `sorted_table` has the
//! ranks compare their arguments and sort their sets, and `selection` then finds values by their position in the whole
//! table.

mod auc;
mod exact;
mod quantiles;
mod real;
mod rows;
mod selection;
mod shard;
mod sorted_table;

pub use real::Real;
