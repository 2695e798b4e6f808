//! The direct path: collectives on buffers that a host's ranks can all reach, with no copy through a link.
//!
//! The ranks swap their buffers' locations, each does its share of the work in the others' memory, and a barrier
//! ends the call. If some buffer is out of reach, all of them see that, and take the ordinary path. Across hosts
//! only the messages within a host differ between the two, so each host decides for itself.

use std::ops::Range;

use scopeguard::ScopeGuard;

use super::agreement::agree;
use super::choice::Algorithm;
use super::fold::Fold;
use super::neighbours::{self, Neighbours, all_gather};
use super::{broadcast, movement, pipeline};
use crate::engine::endpoint::sharing::{Access, Exposure};
use crate::engine::endpoint::{Endpoint, Exchange};
use crate::memory::{AccessLock, AccessLockName, Span};
use crate::operation::{Call, Side, Task, World};
use crate::os::random;
use crate::{Result, Transport};

/// Results are handed out while they are still in the first-level cache.
const BLOCK: usize = 8 << 10;
/// How much is done between looks at whether the communicator has failed.
const STRETCH: usize = 256 << 10;

/// What a rank does in its peers' memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Folds its share of every input, and writes it to every output.
    FoldAndPush,
    /// Folds its own block of every input.
    Fold,
    /// Copies its share of the root's input to every output.
    Push,
    /// Copies its block of every input.
    Pull,
    /// Trades half of each block with its peer, because some rank's input is also its output.
    Swap,
}

impl Method {
    fn is_possible(self, neighbours: &Neighbours) -> bool {
        neighbours.reach(Side::Send) && (matches!(self, Self::Fold | Self::Pull) || neighbours.reach(Side::Recv))
    }
}

/// Whether a host's ranks have reason to compare their buffers' locations. They all answer alike.
#[inline(always)]
pub fn may_reach(endpoint: &Endpoint, world: World) -> bool {
    let Endpoint { plan, sharing, schedules, .. } = endpoint;
    let may_be_threads = plan.is_local() && sharing.threads.get().is_none_or(Option::is_some);
    (may_be_threads || sharing.has_had_windows()) && schedules.topology.neighbours(world.rank).len() > 1
}

/// The longest block, such that one of every rank's fits the scratch for operands.
pub fn block(world: World) -> usize {
    BLOCK.min((1 << 20) / world.ranks / 64 * 64)
}

/// Runs `task` if the buffers of this host's ranks can be reached, and says whether it did.
pub async fn try_run<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    method: Method,
    algorithm: Algorithm,
) -> Result<bool> {
    let (sharing, control, is_local) = (exchange.sharing, exchange.control, exchange.plan.is_local());
    if is_local && sharing.threads.get().is_none() {
        let gate = meet_as_threads(exchange, task.call).await?;
        if sharing.threads.get_or_init(|| gate).is_none() && !sharing.has_had_windows() {
            return Ok(false);
        }
    }
    let mut send = task.send;
    if is_local && method == Method::Push {
        // The root's input then need not be shared, and all ranks have both buffers in one window.
        if task.world.rank == task.root {
            task.recv.copy_from(task.send);
        }
        send = *task.recv;
    }
    let exposure = sharing.expose(send, task.recv);
    let guard = scopeguard::guard((), |()| exposure.revoke(control.aborted("it panicked inside a call")));
    let outcome = run_exposed(exchange, task, method, algorithm, &exposure).await;
    ScopeGuard::into_inner(guard);
    outcome.inspect_err(|error| exposure.revoke(error.clone().or_of_rank(task.world.rank)))
}

/// The ranks are threads of one process if all can find a gate that rank 0 makes.
async fn meet_as_threads(exchange: &mut Exchange<'_>, call: Call) -> Result<Option<std::sync::Arc<AccessLock>>> {
    let name: AccessLockName = random()?;
    let _own = (exchange.world.rank == 0).then(|| AccessLock::new(name));
    let gate = AccessLock::find(all_gather(exchange, call, name).await?.get(0));
    // Asking for shared memory by name asks for what processes would get.
    let gate = gate.filter(|_| exchange.control.settings.transport != Transport::Shm);
    let found = all_gather(exchange, call, u8::from(gate.is_some())).await?;
    Ok(gate.filter(|_| found.all().all(|each| each == 1)))
}

async fn run_exposed<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    method: Method,
    algorithm: Algorithm,
    exposure: &Exposure<'_>,
) -> Result<bool> {
    let neighbours = &Neighbours::meet(exchange, task, exposure).await?;
    let overwrites_input = task.operation.describe().send.is_per_rank() && neighbours.work_in_place();
    let method = if method == Method::Pull && overwrites_input { Method::Swap } else { method };
    let is_local = exchange.plan.is_local();
    if is_local && method.is_possible(neighbours) {
        Work { exchange, task, neighbours }.run(method)?;
    } else if is_local || !run_across_hosts(exchange, task, method, algorithm, neighbours).await? {
        return Ok(false);
    }
    // A neighbour that has read this rank's output must not succeed if that was no longer in the shared pages.
    exposure.check()?;
    neighbours::barrier(exchange, task.call).await?;
    // A GPU goes on writing the pages that a failed rank has detached. So no rank succeeds until it has heard
    // that every other was still sound after all the reading was done.
    if exchange.plan.wants_gpu || !is_local && task.needs_closing_round() {
        agree(exchange, task.call).await?;
    }
    exposure.check().map(|()| true)
}

/// Runs the ordinary algorithm, with its steps within this host in the neighbours' buffers.
async fn run_across_hosts<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    method: Method,
    algorithm: Algorithm,
    neighbours: &Neighbours<'_>,
) -> Result<bool> {
    match algorithm {
        Algorithm::Scheduled(route) => {
            pipeline::run(exchange, task, &Fold::if_any(task)?, route, Some(neighbours)).await
        }
        Algorithm::Broadcast if neighbours.reach(Side::Recv) => {
            broadcast::run(exchange, task, Some(neighbours)).await.map(|()| true)
        }
        Algorithm::Direct(_) if matches!(method, Method::Pull | Method::Swap) && method.is_possible(neighbours) => {
            movement::direct(exchange, task, Some(neighbours)).await?;
            Work { exchange, task, neighbours }.run(method).map(|()| true)
        }
        Algorithm::Broadcast | Algorithm::Direct(_) | Algorithm::Relay => Ok(false),
    }
}

/// One rank's work. Every method gives each byte that is written to one rank, which alone reads it too.
struct Work<'a, 'e> {
    exchange: &'a Exchange<'e>,
    task: &'a Task<'e>,
    neighbours: &'a Neighbours<'a>,
}

impl Work<'_, '_> {
    fn run(&self, method: Method) -> Result<()> {
        match method {
            Method::FoldAndPush => self.fold(self.share(), true),
            Method::Fold => self.fold(self.own_block(), false),
            Method::Push => self.push(),
            Method::Pull => self.pull(),
            Method::Swap => self.swap(),
        }
    }

    /// This rank's share of a whole buffer, in whole cache lines and elements.
    fn share(&self) -> Range<usize> {
        let (len, World { rank, ranks }) = (self.task.recv.len(), self.task.world);
        let share = len.div_ceil(ranks).next_multiple_of(64).next_multiple_of(self.task.call.unit().size);
        (rank * share).min(len)..((rank + 1) * share).min(len)
    }

    /// Where this rank's block lies in every rank's input.
    fn own_block(&self) -> Range<usize> {
        self.task.blocks(self.task.world.rank).send.range_in(self.task.send)
    }

    /// Calls `each` for the parts of `range`, which are up to `len` long, with the way to the peers open.
    fn in_parts(
        &self,
        range: Range<usize>,
        len: usize,
        mut each: impl FnMut(&Access, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let cut =
            |range: Range<usize>, len| range.clone().step_by(len).map(move |start| start..(start + len).min(range.end));
        cut(range, STRETCH / len * len).try_for_each(|stretch| {
            self.exchange.note_progress()?;
            let access = self.neighbours.enter()?;
            cut(stretch, len).try_for_each(|part| each(&access, part))
        })
    }

    fn fold(&self, range: Range<usize>, pushes: bool) -> Result<()> {
        let (fold, world, scratch) = (Fold::new(self.task)?, self.task.world, self.exchange.scratch);
        let (len, skipped) = (fold.whole(block(world)), if pushes { 0 } else { range.start });
        let output = |part: &Range<usize>| self.task.recv.part(part.start - skipped, part.len());
        let push = |access: &Access, part: &Range<usize>| {
            if pushes {
                for peer in world.peers() {
                    self.neighbours.output(access, peer, part)?.copy_from(*output(part));
                }
            }
            Ok(())
        };
        if fold.reads_inputs_in_place() {
            // The fold has no way to refuse an operand, so the whole range is asked for first.
            let access = self.neighbours.enter()?;
            world.peers().try_for_each(|peer| self.neighbours.input(&access, peer, &range).map(drop))?;
            drop(access);
            return self.in_parts(range, len, |access, part| {
                let operand = |rank| self.neighbours.input(access, rank, &part).unwrap_or(Span::EMPTY);
                fold.run_on(scratch, output(&part), world.ranks, &operand)?;
                fold.conclude(output(&part), world.ranks);
                push(access, &part)
            });
        }
        // The caller's code may take any time, so it works on copies, and a peer that fails need not wait for it.
        let copies = scratch.operands.take(world.ranks * block(world));
        for part in range.clone().step_by(len).map(|start| start..(start + len).min(range.end)) {
            let copy = |rank: usize| copies.part(rank * block(world), part.len());
            self.exchange.note_progress()?;
            let access = self.neighbours.enter()?;
            for rank in 0..world.ranks {
                fold.prepare(copy(rank), self.neighbours.input(&access, rank, &part)?);
            }
            drop(access);
            fold.run_on(scratch, output(&part), world.ranks, &|rank| *copy(rank))?;
            push(&self.neighbours.enter()?, &part)?;
        }
        Ok(())
    }

    fn push(&self) -> Result<()> {
        let (world, root) = (self.task.world, self.task.root);
        self.in_parts(self.share(), 4 * BLOCK, |access, part| {
            let own = self.task.recv.part(part.start, part.len());
            if world.rank != root {
                own.copy_from(self.neighbours.input(access, root, &part)?);
            }
            for peer in world.peers().filter(|&peer| peer != root) {
                self.neighbours.output(access, peer, &part)?.copy_from(*own);
            }
            Ok(())
        })
    }

    fn pull(&self) -> Result<()> {
        let start = self.own_block().start;
        self.neighbours.ranks().try_for_each(|rank| {
            let output = self.task.blocks(rank).recv;
            self.in_parts(start..start + output.len(), STRETCH, |access, part| {
                output.part(part.start - start, part.len()).copy_from(self.neighbours.input(access, rank, &part)?);
                Ok(())
            })
        })
    }

    fn swap(&self) -> Result<()> {
        let (world, own) = (self.task.world, self.own_block());
        let (middle, spare) = (own.start + own.len() / 2, self.exchange.scratch.operands.take(BLOCK));
        self.task.blocks(world.rank).recv.copy_from(self.task.blocks(world.rank).send);
        self.neighbours.ranks().skip(1).try_for_each(|peer| {
            let ours = self.task.blocks(peer);
            self.in_parts(if world.rank < peer { own.start..middle } else { middle..own.end }, BLOCK, |access, part| {
                let (offset, spare) = (part.start - own.start, spare.part(0, part.len()));
                spare.copy_from(self.neighbours.input(access, peer, &part)?);
                self.neighbours.output(access, peer, &part)?.copy_from(ours.send.part(offset, part.len()));
                ours.recv.part(offset, part.len()).copy_from(*spare);
                Ok(())
            })
        })
    }
}
