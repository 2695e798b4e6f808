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
mod stripes;
#[cfg(test)]
mod tests;
mod zero_copy;
mod zero_copy_work;

use self::agreement::agree;
use self::choice::{Algorithm, Choice, Circumstances, Direct, General};
use self::direct::Targets;
use self::fold::Fold;
use super::endpoint::{Endpoint, Exchange, block_on};
use crate::Result;
use crate::operation::{Blocks, Task};

/// What came of trying an algorithm that does not serve every call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
enum AlgorithmOutcome {
    Ran,
    /// The algorithm cannot serve this call, which must take another.
    Declined,
}

/// Runs a collective to its end, and blocks the thread meanwhile. The endpoint must not be cooperative.
#[inline(always)]
pub fn run(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    /// Kept out of line, so that a pair's short calls do not pay for its stack frame.
    #[inline(never)]
    fn run_steps(endpoint: &mut Endpoint, task: &Task<'_>, choice: General) -> Result<()> {
        block_on(general(endpoint, task, choice))
    }

    let trades_slots = task.world.ranks == 2 && endpoint.peers.trades_with(1 - task.world.rank);
    match choose(endpoint, task, trades_slots) {
        Choice::Pair(choice) => pair::run(endpoint, task, choice),
        Choice::General(choice) => run_steps(endpoint, task, choice),
    }
}

/// Runs a collective in steps, between which a cooperative endpoint lets its thread drive other ranks.
pub async fn collective(endpoint: &mut Endpoint, task: &Task<'_>) -> Result<()> {
    match choose(endpoint, task, false) {
        Choice::Pair(_) => unreachable!("only a rank that trades slots takes a pair's short cuts"),
        Choice::General(choice) => general(endpoint, task, choice).await,
    }
}

/// Picks the algorithm. See [`Circumstances::trades_slots`].
#[inline(always)]
fn choose(endpoint: &Endpoint, task: &Task<'_>, trades_slots: bool) -> Choice {
    let circumstances = Circumstances {
        plan: &endpoint.plan,
        topology: endpoint.schedules.topology(),
        trades_slots,
        may_reach_neighbours: zero_copy::may_reach(endpoint, task.world),
    };
    choice::choose(&circumstances, task)
}

/// Runs a collective in the neighbours' buffers if that turns out to be possible, and otherwise through links.
#[inline]
async fn general(endpoint: &mut Endpoint, task: &Task<'_>, choice: General) -> Result<()> {
    let exchange = &mut Exchange::new(endpoint);
    if let Some(method) = choice.zero_copy {
        let outcome = zero_copy::try_run(exchange, task, method, choice.algorithm).await?;
        if outcome == AlgorithmOutcome::Ran {
            return Ok(());
        }
    }
    match choice.algorithm {
        Algorithm::Direct(algorithm) => run_direct(exchange, task, algorithm).await?,
        Algorithm::Broadcast => broadcast::run(exchange, task, None).await?,
        Algorithm::Relay => relay::all_to_all(exchange, task).await?,
        Algorithm::Scheduled(route) => {
            let outcome = pipeline::run(exchange, task, &Fold::if_any(task)?, route, None).await?;
            if outcome == AlgorithmOutcome::Declined {
                run_direct(exchange, task, choice::direct(task)).await?;
            }
        }
    }
    if task.needs_closing_round() {
        agree(exchange, task.call).await?;
    }
    exchange.check_nccl_order(task.call)
}

/// Runs one of the algorithms in which data goes straight to the rank that wants it.
#[inline]
async fn run_direct<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, algorithm: Direct) -> Result<()> {
    let buffers = Blocks { send: task.send, recv: task.recv };
    let targets = if task.operation.describe().has_root() { Targets::Root(task.root) } else { Targets::All };
    match algorithm {
        Direct::Agreement => agree(exchange, task.call).await,
        Direct::Flat => direct::flat(exchange, task.call, &Fold::new(task)?, buffers, targets).await,
        Direct::Shares => direct::shares(exchange, task.call, &Fold::new(task)?, buffers, targets).await,
        Direct::ReduceScatter => direct::reduce_scatter(exchange, task, &Fold::new(task)?).await,
        Direct::Scan => scan::scan(exchange, task).await,
        Direct::Movement => movement::direct(exchange, task, None).await,
    }
}
