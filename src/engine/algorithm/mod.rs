//! The collectives, as resumable steps over bytes that know nothing of transports.
//!
//! Every collective opens in one of two ways: with a message to every peer, or by climbing the tree.
//! Each message carries its call, so ranks that disagree find out whichever ways they chose, and no rank
//! finishes before it has heard, at first or second hand, that all ranks made the same call.

mod direct;
mod fold;
mod movement;
mod pair;
#[cfg(test)]
mod tests;
mod tree;

use fold::Fold;
pub use movement::point_to_point;
pub use pair::try_pair;

use super::endpoint::Endpoint;
use super::plan::Method;
use crate::Result;
use crate::memory::Span;
use crate::operation::{Call, Operation};
use crate::operation::{Reduction, Task};

/// A reduction's input, and its output if this rank wants it.
#[derive(Clone, Copy)]
struct Buffers {
    send: Span,
    recv: Span,
}

/// The ranks that want a reduction's result.
#[derive(Clone, Copy)]
enum Targets {
    All,
    Root(usize),
}

impl Targets {
    #[inline]
    fn include(self, rank: usize) -> bool {
        !matches!(self, Self::Root(root) if root != rank)
    }
}

#[inline]
pub async fn collective(endpoint: &mut Endpoint, task: &mut Task<'_>) -> Result<()> {
    use Operation::*;
    endpoint.memory.stream = task.stream;
    match task.operation {
        AllReduce | Reduce | ReduceScatter | ReduceScatterV => reduction(endpoint, task).await,
        Barrier => agree(endpoint, task.call).await,
        Broadcast if !endpoint.plan.is_small() => movement::broadcast(endpoint, task).await,
        _ => movement::direct(endpoint, task).await,
    }?;
    endpoint.check_nccl_order(task.call)
}

#[inline]
async fn reduction(endpoint: &mut Endpoint, task: &mut Task<'_>) -> Result<()> {
    let (call, buffers) = (task.call, Buffers { send: task.send, recv: task.recv });
    let mut reduction = std::mem::replace(&mut task.reduction, Reduction::None);
    let fold = &mut Fold::new(&mut reduction, call.unit(), endpoint.world.ranks)?;
    let targets = if task.operation == Operation::Reduce { Targets::Root(task.root) } else { Targets::All };
    match endpoint.plan.method(buffers.send.len()) {
        _ if matches!(task.operation, Operation::ReduceScatter | Operation::ReduceScatterV) => {
            direct::reduce_scatter(endpoint, call, fold, |rank| task.blocks(rank).send, buffers.recv).await?;
        }
        Method::Flat => direct::flat(endpoint, call, fold, buffers, targets).await?,
        Method::Tree => tree::reduce(endpoint, call, fold, buffers).await?,
        Method::Shares => direct::shares(endpoint, call, fold, buffers, targets).await?,
    }
    if task.needs_closing_round() { agree(endpoint, call).await } else { Ok(()) }
}

/// Returns when every rank has made `call`.
async fn agree(endpoint: &mut Endpoint, call: Call) -> Result<()> {
    let (mut fold, nothing) = (Fold::NONE, Buffers { send: Span::EMPTY, recv: Span::EMPTY });
    match endpoint.plan.is_small() {
        true => direct::flat(endpoint, call, &mut fold, nothing, Targets::All).await,
        false => tree::reduce(endpoint, call, &mut fold, nothing).await,
    }
}
