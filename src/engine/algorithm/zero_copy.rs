//! Collectives on buffers that a host's ranks can all reach, with no copy through a link.
//!
//! The ranks swap their buffers' locations, each does its share of the [work](ZeroCopyWork) in the others' memory, and
//! a barrier ends the call. If some buffer is out of reach, all of them see that, and take the ordinary path. Across
//! hosts, the two paths differ only in the messages within a host, so each host decides for itself.

use std::sync::Arc;

use scopeguard::ScopeGuard;

use super::agreement::agree;
use super::choice::Algorithm;
use super::fold::Fold;
use super::neighbours::{self, Neighbours, all_gather};
use super::zero_copy_work::{ZeroCopyMethod, ZeroCopyWork};
use super::{AlgorithmOutcome, broadcast, movement, pipeline};
use crate::engine::endpoint::sharing::Exposure;
use crate::engine::endpoint::{Endpoint, Exchange};
use crate::memory::{AccessLock, AccessLockName};
use crate::operation::{Call, Side, Task, World};
use crate::os::random;
use crate::{Result, Transport};

/// Whether a host's ranks have reason to compare their buffers' locations: they may be threads of one process, or they
/// have registered a window. They all answer alike.
#[inline(always)]
pub fn may_reach(endpoint: &Endpoint, world: World) -> bool {
    let Endpoint { plan, sharing, schedules, .. } = endpoint;
    // Until the first attempt, it is not known whether the ranks are threads.
    let may_be_threads = plan.is_local() && sharing.threads.get().is_none_or(Option::is_some);
    (may_be_threads || sharing.has_had_windows()) && schedules.topology().neighbours(world.rank).len() > 1
}

/// Runs `task` if the buffers of this host's ranks can be reached, and otherwise declines on all of those ranks.
/// `algorithm` is the ordinary one, which a world of several hosts still needs between them.
pub async fn try_run<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    method: ZeroCopyMethod,
    algorithm: Algorithm,
) -> Result<AlgorithmOutcome> {
    let sharing = exchange.sharing;
    let control = exchange.control;
    let is_local = exchange.plan.is_local();
    if is_local && sharing.threads.get().is_none() {
        let lock = find_common_lock(exchange, task.call).await?;
        let are_threads = sharing.threads.get_or_init(|| lock).is_some();
        if !are_threads && !sharing.has_had_windows() {
            return Ok(AlgorithmOutcome::Declined);
        }
    }
    let mut send = task.send;
    if is_local && method == ZeroCopyMethod::Push {
        // The root's output stands in for its input. The input then need not be shared, and all ranks have both
        // buffers in one window.
        if task.world.rank == task.root {
            task.recv.copy_from(task.send);
        }
        send = *task.recv;
    }

    // If this rank panics or fails, its peers must be out of its buffers before its caller has them back.
    let exposure = sharing.expose(send, task.recv);
    let on_panic = scopeguard::guard((), |()| exposure.revoke(control.aborted("it panicked inside a call")));
    let outcome = run_exposed(exchange, task, method, algorithm, &exposure).await;
    ScopeGuard::into_inner(on_panic);
    if let Err(error) = &outcome {
        exposure.revoke(error.clone().or_of_rank(task.world.rank));
    }
    outcome
}

/// Finds out whether the ranks are threads of one process. They are if all can find a lock that rank 0 makes, and that
/// lock then guards their access to each other's buffers.
async fn find_common_lock(exchange: &mut Exchange<'_>, call: Call) -> Result<Option<Arc<AccessLock>>> {
    let own_name: AccessLockName = random()?;
    // This keeps the lock alive while the other ranks look for it.
    let _made = if exchange.world.rank == 0 { Some(AccessLock::new(own_name)) } else { None };
    let names = all_gather(exchange, call, own_name).await?;
    let mut lock = AccessLock::find(names.get(0));
    // Asking for shared memory by name asks for what processes would get.
    if exchange.control.settings.transport == Transport::Shm {
        lock = None;
    }
    let found = all_gather(exchange, call, u8::from(lock.is_some())).await?;
    Ok(if found.all().all(|each| each == 1) { lock } else { None })
}

/// The part of [`try_run`] during which the neighbours may be in this rank's buffers.
async fn run_exposed<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    mut method: ZeroCopyMethod,
    algorithm: Algorithm,
    exposure: &Exposure<'_>,
) -> Result<AlgorithmOutcome> {
    let neighbours = &Neighbours::meet(exchange, task, exposure).await?;
    let overwrites_input = task.operation.describe().send.is_per_rank() && neighbours.work_in_place();
    if method == ZeroCopyMethod::Pull && overwrites_input {
        method = ZeroCopyMethod::Swap;
    }
    let is_local = exchange.plan.is_local();
    if is_local {
        if !method.is_possible(neighbours) {
            return Ok(AlgorithmOutcome::Declined);
        }
        ZeroCopyWork::new(exchange, task, neighbours).run(method)?;
    } else {
        let outcome = run_across_hosts(exchange, task, method, algorithm, neighbours).await?;
        if outcome == AlgorithmOutcome::Declined {
            return Ok(outcome);
        }
    }

    // A neighbour that has read this rank's output must not succeed if that was no longer in the shared pages.
    exposure.check()?;
    neighbours::barrier(exchange, task.call).await?;
    // A GPU goes on writing the pages that a failed rank has detached. So no rank succeeds until it has heard
    // that every other was still sound after all the reading was done.
    if exchange.plan.wants_gpu || (!is_local && task.needs_closing_round()) {
        agree(exchange, task.call).await?;
    }
    exposure.check()?;
    Ok(AlgorithmOutcome::Ran)
}

/// Runs the ordinary algorithm, but does its steps within this host in the neighbours' buffers.
async fn run_across_hosts<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    method: ZeroCopyMethod,
    algorithm: Algorithm,
    neighbours: &Neighbours<'_>,
) -> Result<AlgorithmOutcome> {
    let moves_blocks = matches!(method, ZeroCopyMethod::Pull | ZeroCopyMethod::Swap);
    match algorithm {
        Algorithm::Scheduled(route) => {
            pipeline::run(exchange, task, &Fold::if_any(task)?, route, Some(neighbours)).await
        }
        Algorithm::Broadcast if neighbours.reach(Side::Recv) => {
            broadcast::run(exchange, task, Some(neighbours)).await?;
            Ok(AlgorithmOutcome::Ran)
        }
        Algorithm::Direct(_) if moves_blocks && method.is_possible(neighbours) => {
            movement::direct(exchange, task, Some(neighbours)).await?;
            ZeroCopyWork::new(exchange, task, neighbours).run(method)?;
            Ok(AlgorithmOutcome::Ran)
        }
        Algorithm::Broadcast | Algorithm::Direct(_) | Algorithm::Relay => Ok(AlgorithmOutcome::Declined),
    }
}
