//! The collectives, as resumable steps over bytes that know nothing of links.
//!
//! Every collective opens in one of two ways: with a message to every peer, or by climbing the tree.
//! Each message carries its call, so ranks that disagree find out whichever ways they chose, and no rank
//! finishes before it has heard, at first or second hand, that all ranks made the same call.

mod agreement;
mod direct;
mod fold;
mod movement;
mod pair;
mod scan;
#[cfg(test)]
mod tests;
mod tree;
mod zero_copy;

pub use movement::point_to_point;
pub use pair::try_pair;

use self::agreement::agree;
use self::direct::Targets;
use self::fold::Fold;
use super::endpoint::{Endpoint, Exchange};
use super::plan::Method;
use crate::Result;
use crate::operation::{Blocks, Pattern, Task};

#[inline]
pub async fn collective(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let may_skip_copies = zero_copy::is_worth_trying(endpoint, task);
    let exchange = &mut Exchange::new(endpoint, task.stream);
    if may_skip_copies && zero_copy::try_run(exchange, task).await? {
        return Ok(());
    }
    match task.operation.describe().pattern {
        Pattern::Agreement => agree(exchange, task.call).await,
        Pattern::Reduction => reduction(exchange, task).await,
        Pattern::Prefix => scan::scan(exchange, task).await,
        Pattern::ScatteredReduction => direct::reduce_scatter(exchange, task, &Fold::new(task)?).await,
        Pattern::Replication if !exchange.plan.is_small() => movement::broadcast(exchange, task).await,
        Pattern::Replication | Pattern::Movement | Pattern::PointToPoint => movement::direct(exchange, task).await,
    }?;
    if task.needs_closing_round() {
        agree(exchange, task.call).await?;
    }
    exchange.check_nccl_order(task.call)
}

#[inline]
async fn reduction<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    let (call, buffers, fold) = (task.call, Blocks { send: task.send, recv: task.recv }, &Fold::new(task)?);
    let targets = if task.operation.describe().has_root() { Targets::Root(task.root) } else { Targets::All };
    match exchange.plan.method(buffers.send.len()) {
        Method::Flat => direct::flat(exchange, call, fold, buffers, targets).await,
        Method::Tree => tree::reduce(exchange, call, fold, buffers).await,
        Method::Shares => direct::shares(exchange, call, fold, buffers, targets).await,
    }
}
