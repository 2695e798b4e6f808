//! Statistics of the whole table, whose rows are spread over the ranks.
//!
//! Values are compared as integers and weights are added as integers, so no result depends on the sharding.

mod auc;
mod census;
mod exact;
mod quantiles;
mod real;
mod rows;
mod selection;

pub use real::Real;
