//! The barrier: a reduction of nothing.

use super::direct::{self, Targets};
use super::fold::Fold;
use super::tree;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::operation::{Blocks, Call};

/// Returns when every rank has made `call`.
pub async fn agree(exchange: &mut Exchange<'_>, call: Call) -> Result<()> {
    match exchange.plan.is_small() {
        true => direct::flat(exchange, call, &Fold::NONE, Blocks::EMPTY, Targets::All).await,
        false => tree::reduce(exchange, call, &Fold::NONE, Blocks::EMPTY).await,
    }
}
