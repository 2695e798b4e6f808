//! Calls whose data stays on the GPU, where all the ranks share one.
//!
//! [Threads](table) work in each other's buffers. [Processes](passage) copy to scratch areas that they have
//! [agreed](ballot) to share, and [hand](handover) long sends over there. Either way the engine carries each call without
//! its data, which checks it and bounds its waits.

mod areas;
mod ballot;
mod board;
mod handover;
mod lanes;
mod loans;
mod passage;
mod scratch;
mod table;

pub(super) use handover::Handover;
pub(super) use loans::{Loan, Loans};
pub(super) use passage::Passage;
pub(super) use scratch::Scratch;
pub(super) use table::Outcome;

use std::sync::Arc;

use self::ballot::Ballot;
use self::board::Board;
use self::lanes::Lanes;
use self::table::Table;
use super::chunks;
use crate::cuda::{Context, Job};
use crate::engine::Engine;
use crate::operation::{Operation, Pattern, Reduction, Task, World};
use crate::os::Turn;
use crate::reduce::Pairing;
use crate::{Result, Transport};

/// Processes take turns on a GPU, so a call that runs kernels costs a turn of each. Below this much for each rank, that
/// takes longer than staging, whose copies wait for no turn.
const WORTH_A_TURN: u64 = 2 << 20;

/// A shorter send is staged, and so need not wait for its receive.
const WORTH_A_LOAN: u64 = 256 << 10;

/// A shorter send between processes is staged. A pipe and its reader hold half as much, so a longer one waits for its
/// receive either way.
const WORTH_A_HANDOVER: u64 = 4 << 20;

pub(super) struct Card {
    /// The length of the shortest all-reduce that stays on the GPU.
    least_bytes: u64,
    sharers: Sharers,
    /// Whether every rank has named the same device.
    has_one_device: bool,
}

enum Sharers {
    Threads(Arc<Table>),
    Processes(Box<Processes>),
}

struct Processes {
    board: Arc<Board>,
    ballot: Ballot,
    lanes: Lanes,
}

impl Processes {
    fn new(board: Board, world: World) -> Self {
        let board = Arc::new(board);
        Self { ballot: Ballot::new(board.clone(), world), lanes: Lanes::new(board.clone(), world.ranks), board }
    }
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
            false => {
                Board::new(engine)?.map(|board| Sharers::Processes(Box::new(Processes::new(board, engine.world()))))
            }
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
            Sharers::Processes(processes) if self.takes(task) => {
                Some(Passage::new(task.clone(), processes.ballot.vote(context, is_captured)?.clone(), context))
            }
            _ => None,
        }
    }

    /// The handover of a queued group's send or receive, if the group has only that one and its other end is able too.
    /// The caller keeps the turn until the handover is on its stream.
    ///
    /// Every group's `transfers` come either here or to [`stage_transfers`](Self::stage_transfers).
    pub fn handover(
        &self,
        transfers: &[Task<'static>],
        engine: &Engine,
        is_captured: bool,
    ) -> Option<(Handover, Turn<'_, ()>)> {
        let Sharers::Processes(processes) = &self.sharers else { return None };
        if is_captured {
            transfers.iter().filter(|task| self.is_long_transfer(task)).for_each(|task| processes.lanes.close(task));
            return None;
        }
        match (transfers, processes.ballot.agreed()) {
            ([transfer], Some(scratch)) if self.is_long_transfer(transfer) => {
                let turn = scratch.turn().try_turn();
                // A receiver wakes a sender that waits for it only through shared memory.
                let is_able = turn.is_some() && engine.transport(transfer.root) != Some(Transport::Tcp);
                if !processes.lanes.choose(transfer, is_able) {
                    return None;
                }
                tracing::debug!(rank = transfer.world.rank, call = %transfer.call, "a transfer stays on the GPU");
                Some((Handover::new(transfer.clone(), scratch.clone(), processes.board.clone()), turn?))
            }
            _ => {
                self.stage_transfers(transfers);
                None
            }
        }
    }

    /// Tells the other ends that these sends and receives are not handed over.
    pub fn stage_transfers<'a, 'b: 'a>(&self, transfers: impl IntoIterator<Item = &'a Task<'b>>) {
        let Sharers::Processes(processes) = &self.sharers else { return };
        for transfer in transfers.into_iter().filter(|task| self.is_long_transfer(task)) {
            processes.lanes.choose(transfer, false);
        }
    }

    /// The two ends of a send answer alike.
    fn is_long_transfer(&self, transfer: &Task<'_>) -> bool {
        transfer.bytes() as u64 >= self.least_bytes.max(WORTH_A_HANDOVER)
            && transfer.root != transfer.world.rank
            && !transfer.call.is_on_nccl()
    }

    /// Whether the processes have agreed to work in another context than this.
    pub fn is_elsewhere_than(&self, context: &Context) -> bool {
        let Sharers::Processes(processes) = &self.sharers else { return false };
        processes.ballot.agreed().is_some_and(|scratch| scratch.context() != context)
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
