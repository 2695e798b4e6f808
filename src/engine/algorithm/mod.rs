//! The collectives, as resumable steps over bytes that know nothing of links.
//!
//! Every collective opens with a message to every peer, or at least with those by which the barrier climbs its tree.
//! Each message carries its call, so ranks that disagree find out whichever ways they chose, and no rank
//! finishes before it has heard, at first or second hand, that all ranks made the same call.

mod agreement;
mod broadcast;
mod choice;
mod direct;
mod fold;
mod greeting;
mod movement;
mod neighbours;
mod pair;
mod pipeline;
mod relay;
mod scan;
#[cfg(test)]
mod tests;
mod windows;
mod zero_copy;

pub use pair::try_pair;

use self::agreement::agree;
use self::choice::Choice;
use self::direct::Targets;
use self::fold::Fold;
use super::endpoint::{Endpoint, Exchange};
use crate::Result;
use crate::operation::{Blocks, Pattern, Task};

#[inline]
pub async fn collective(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    let may_skip_copies = zero_copy::is_worth_trying(endpoint, task);
    let exchange = &mut Exchange::new(endpoint);
    if may_skip_copies && zero_copy::try_run(exchange, task).await? {
        return Ok(());
    }
    match choice::choose(exchange, task) {
        Choice::Direct => straight(exchange, task).await?,
        Choice::Broadcast => broadcast::run(exchange, task, None).await?,
        Choice::Relay => relay::all_to_all(exchange, task).await?,
        Choice::Scheduled(route) => {
            if !pipeline::run(exchange, task, &Fold::if_any(task)?, route, None).await? {
                straight(exchange, task).await?;
            }
        }
    }
    if task.needs_closing_round() {
        agree(exchange, task.call).await?;
    }
    exchange.check_nccl_order(task.call)
}

/// The algorithms that take no account of hosts.
#[inline]
async fn straight<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    match task.operation.describe().pattern {
        Pattern::Agreement => agree(exchange, task.call).await,
        Pattern::Reduction => reduction(exchange, task).await,
        Pattern::Prefix => scan::scan(exchange, task).await,
        Pattern::ScatteredReduction => direct::reduce_scatter(exchange, task, &Fold::new(task)?).await,
        Pattern::Replication | Pattern::Movement | Pattern::PointToPoint => {
            movement::direct(exchange, task, None).await
        }
    }
}

#[inline]
async fn reduction<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    let (call, buffers, fold) = (task.call, Blocks { send: task.send, recv: task.recv }, &Fold::new(task)?);
    let targets = if task.operation.describe().has_root() { Targets::Root(task.root) } else { Targets::All };
    match exchange.plan.is_flat(buffers.send.len()) {
        true => direct::flat(exchange, call, fold, buffers, targets).await,
        false => direct::shares(exchange, call, fold, buffers, targets).await,
    }
}
