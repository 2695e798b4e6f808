//! Calls whose data stays on the GPU, where all the ranks share one.
//!
//! [Threads](table) work in each other's buffers. [Processes](passage) copy to scratch areas that they have
//! [agreed](ballot) to share. Either way the engine carries each call without its data, which checks it and bounds its waits.

mod areas;
mod ballot;
mod loans;
mod passage;
mod scratch;
mod table;

pub(super) use loans::{Loan, Loans};
pub(super) use passage::Passage;
pub(super) use table::Outcome;

use std::sync::Arc;

use self::ballot::Ballot;
use self::table::Table;
use super::chunks;
use crate::cuda::{Context, Job};
use crate::engine::Engine;
use crate::operation::{Operation, Pattern, Reduction, Task};
use crate::reduce::Pairing;
use crate::{Result, Transport};

/// Processes take turns on a GPU, so a call that runs kernels costs a turn of each. Below this much for each rank, that
/// takes longer than staging, whose copies wait for no turn.
const WORTH_A_TURN: u64 = 2 << 20;

/// A shorter send is staged, and so need not wait for its receive.
const WORTH_A_LOAN: u64 = 256 << 10;

pub(super) struct Card {
    /// The length of the shortest all-reduce that stays on the GPU.
    least_bytes: u64,
    sharers: Sharers,
    /// Whether every rank has named the same device.
    has_one_device: bool,
}

enum Sharers {
    Threads(Arc<Table>),
    Processes(Box<Ballot>),
}

impl Card {
    /// Every rank calls this, if all have a GPU and they are all in one process or all apart. It touches no GPU.
    pub fn agree(engine: &Engine, is_one_process: bool) -> Result<Option<Self>> {
        let ranks = engine.world().ranks;
        if !(2..=Job::MOST_OPERANDS).contains(&ranks) || !engine.pairs().into_iter().eq(Pairing::new(ranks).levels()) {
            return Ok(None);
        }
        let default = if is_one_process { 0 } else { WORTH_A_TURN * ranks as u64 };
        let wishes = engine.all_gather(Operation::Join, engine.settings().on_gpu_from.unwrap_or(default))?;
        let least_bytes = wishes.into_iter().fold(0, u64::max);
        let devices = engine.all_gather(Operation::Join, engine.settings().device.unwrap_or(0))?;
        let has_one_device = devices.iter().all(|&device| device == devices[0]);
        let sharers = match is_one_process {
            true => Table::meet(engine)?.map(Sharers::Threads),
            false => Ballot::new(engine)?.map(Box::new).map(Sharers::Processes),
        };
        Ok(sharers.map(|sharers| Self { least_bytes, sharers, has_one_device }))
    }

    /// The table at which threads are to make `task`, if they are.
    pub fn table(&self, task: &Task<'_>) -> Option<&Table> {
        match &self.sharers {
            Sharers::Threads(table) if self.takes(task) => Some(table),
            _ => None,
        }
    }

    /// Where threads lend their buffers, if `transfer` is a send that does, or a receive whose peer may.
    pub fn loans(&self, transfer: &Task<'_>, engine: &Engine) -> Option<&Loans> {
        let Sharers::Threads(table) = &self.sharers else { return None };
        let is_long = transfer.bytes() as u64 >= self.least_bytes.max(WORTH_A_LOAN);
        // A receiver wakes a sender that waits for its buffer only through shared memory.
        let can_lend = || transfer.on_device() && engine.transport(transfer.root) != Some(Transport::Tcp);
        (self.has_one_device && is_long && (transfer.operation == Operation::Recv || can_lend()))
            .then_some(&table.loans)
    }

    /// The way through the processes' scratch, if `task` is to take it. Each rank asks once in every call, and gives
    /// the primary `context` that holds all its buffers, if one does.
    pub fn passage<'a>(&self, task: &Task<'a>, context: Option<&Context>, is_captured: bool) -> Option<Passage<'a>> {
        match &self.sharers {
            Sharers::Processes(ballot) if self.takes(task) => {
                Some(Passage::new(task.clone(), ballot.vote(context, is_captured)?.clone(), context))
            }
            _ => None,
        }
    }

    /// Whether the processes have agreed to work in another context than this.
    pub fn is_elsewhere_than(&self, context: &Context) -> bool {
        let Sharers::Processes(ballot) = &self.sharers else { return false };
        ballot.agreed().is_some_and(|scratch| scratch.context() != context)
    }

    /// Whether `task` is one that stays on the GPU, if its buffers are there. Ranks that made the same call answer alike.
    #[inline]
    pub fn takes(&self, task: &Task<'_>) -> bool {
        let description = task.operation.describe();
        let is_plain = !matches!(description.pattern, Pattern::Agreement | Pattern::PointToPoint)
            && matches!(task.reduction, Reduction::None | Reduction::BuiltIn(_))
            && task.call.is(task.operation)
            && !chunks::is_uneven(task);
        if !is_plain {
            return false;
        }
        let blocks = if chunks::has_blocks(task) { task.world.ranks } else { 1 };
        let bytes = (chunks::longest_block(task) as u64).saturating_mul(blocks as u64);
        // Staging costs about half as much where a rank's long buffer goes only one way.
        let weighed = if description.send == description.recv { bytes } else { bytes / 2 };
        bytes > 0 && weighed >= self.least_bytes
    }
}
