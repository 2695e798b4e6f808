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

use super::lane::Lane;
use super::plan::Method;
use crate::Result;
use crate::call::{Call, Operation};
use crate::span::Span;
use crate::task::{Reduction, Task};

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
pub async fn collective(lane: &mut Lane, task: &mut Task<'_>) -> Result<()> {
    use Operation::*;
    lane.memory.stream = task.stream;
    match task.operation {
        AllReduce | Reduce | ReduceScatter | ReduceScatterV => reduction(lane, task).await,
        Barrier => agree(lane, task.call).await,
        Broadcast if !lane.plan.is_small() => movement::broadcast(lane, task).await,
        _ => movement::direct(lane, task).await,
    }?;
    lane.check_nccl_order(task.call)
}

#[inline]
async fn reduction(lane: &mut Lane, task: &mut Task<'_>) -> Result<()> {
    let (call, buffers) = (task.call, Buffers { send: task.send, recv: task.recv });
    let mut reduction = std::mem::replace(&mut task.reduction, Reduction::None);
    let fold = &mut Fold::new(&mut reduction, call.unit(), lane.seat.ranks)?;
    let targets = if task.operation == Operation::Reduce { Targets::Root(task.root) } else { Targets::All };
    match lane.plan.method(buffers.send.len()) {
        _ if matches!(task.operation, Operation::ReduceScatter | Operation::ReduceScatterV) => {
            direct::reduce_scatter(lane, call, fold, |rank| task.blocks(rank).send, buffers.recv).await?;
        }
        Method::Flat => direct::flat(lane, call, fold, buffers, targets).await?,
        Method::Tree => tree::reduce(lane, call, fold, buffers).await?,
        Method::Shares => direct::shares(lane, call, fold, buffers, targets).await?,
    }
    if task.needs_closing_round() { agree(lane, call).await } else { Ok(()) }
}

/// Returns when every rank has made `call`.
async fn agree(lane: &mut Lane, call: Call) -> Result<()> {
    let (mut fold, nothing) = (Fold::NONE, Buffers { send: Span::EMPTY, recv: Span::EMPTY });
    match lane.plan.is_small() {
        true => direct::flat(lane, call, &mut fold, nothing, Targets::All).await,
        false => tree::reduce(lane, call, &mut fold, nothing).await,
    }
}
