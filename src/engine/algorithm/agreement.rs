//! How ranks find out that they all made the same call.

use super::direct::{self, Targets};
use super::fold::Fold;
use super::{AlgorithmOutcome, pipeline};
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::schedule::Route;
use crate::operation::{Blocks, Call, Task};

/// The barrier, which is a reduction of nothing. Returns when every rank has made `call`.
pub async fn agree(exchange: &mut Exchange<'_>, call: Call) -> Result<()> {
    if exchange.plan.is_small() {
        return direct::flat(exchange, call, &Fold::NONE, Blocks::EMPTY, Targets::All).await;
    }
    let task = Task::barrier(exchange.world, call);
    let outcome = pipeline::run(exchange, &task, &Fold::NONE, Route::BARRIER, None).await?;
    debug_assert_eq!(outcome, AlgorithmOutcome::Ran, "a call with no data fits any pipeline");
    Ok(())
}
