//! Calls whose data stays on the GPU, where all the ranks share one.
//!
//! - Among threads of one process, one rank [launches](threads) a collective for all, and the receiver of a long send
//!   copies it [directly](direct_send).
//! - Among processes, [collectives](scratch_collective) and [long sends](scratch_transfer) go through device [scratch]
//!   that all have mapped.
//!
//! Processes first [agree](agreement) to share their scratch. In every case the engine carries each call without its
//! data, which checks the call and bounds its waits.

mod agreement;
mod direct_send;
mod flags;
mod scratch;
mod scratch_collective;
mod scratch_transfer;
mod segments;
mod threads;
mod transfer_choice;

pub(super) use direct_send::{DirectSend, DirectSends};
pub(super) use scratch::SharedScratch;
pub(super) use scratch_collective::ScratchCollective;
pub(super) use scratch_transfer::ScratchTransfer;
pub(super) use threads::GpuOutcome;

use std::sync::Arc;

use self::agreement::ScratchAgreement;
use self::flags::SharedFlags;
use self::threads::GpuThreads;
use self::transfer_choice::{TransferChooser, TransferWay};
use super::chunks;
use crate::cuda::{Capture, Context, KernelJob};
use crate::engine::Engine;
use crate::operation::{Operation, Pattern, Reduction, Task, World};
use crate::os::Turn;
use crate::reduce::Pairing;
use crate::{Result, Transport};

/// Processes take turns on a GPU, so a call that runs kernels costs a time slice of each. Below this many bytes for
/// each rank, that takes longer than staging, whose copies wait for no time slice.
const MIN_BYTES_PER_PROCESS: u64 = 2 << 20;

/// A shorter send between threads is staged, and so need not wait for its receive.
const MIN_DIRECT_SEND_BYTES: u64 = 256 << 10;

/// A shorter send between processes is staged. A pipe and its reader hold half as much, so a longer one waits for its
/// receive either way.
const MIN_SCRATCH_TRANSFER_BYTES: u64 = 4 << 20;

/// What the ranks have set up at the join, in case they turn out to be on one GPU.
pub(super) struct SharedGpu {
    /// The length of the shortest all-reduce that stays on the GPU.
    min_bytes: u64,
    sharers: GpuSharers,
    /// Whether every rank has named the same device.
    has_one_device: bool,
}

enum GpuSharers {
    Threads(Arc<GpuThreads>),
    Processes(Box<GpuProcesses>),
}

struct GpuProcesses {
    flags: Arc<SharedFlags>,
    agreement: ScratchAgreement,
    chooser: TransferChooser,
}

impl GpuProcesses {
    fn new(flags: SharedFlags, world: World) -> Self {
        let flags = Arc::new(flags);
        let agreement = ScratchAgreement::new(flags.clone(), world);
        let chooser = TransferChooser::new(flags.clone(), world.ranks);
        Self { flags, agreement, chooser }
    }
}

impl SharedGpu {
    /// Every rank calls this, if all have a GPU and all are in one process. It touches no GPU.
    pub fn among_threads(engine: &Engine) -> Result<Option<Self>> {
        Self::agree(engine, 0, || Ok(GpuThreads::join(engine)?.map(GpuSharers::Threads)))
    }

    /// Every rank calls this, if all have a GPU and no two are in one process. It touches no GPU.
    pub fn among_processes(engine: &Engine) -> Result<Option<Self>> {
        let world = engine.world();
        Self::agree(engine, MIN_BYTES_PER_PROCESS * world.ranks as u64, || {
            let Some(flags) = SharedFlags::new(engine)? else { return Ok(None) };
            Ok(Some(GpuSharers::Processes(Box::new(GpuProcesses::new(flags, world)))))
        })
    }

    fn agree(
        engine: &Engine,
        default_min_bytes: u64,
        connect: impl FnOnce() -> Result<Option<GpuSharers>>,
    ) -> Result<Option<Self>> {
        let ranks = engine.world().ranks;
        if !(2..=KernelJob::MOST_OPERANDS).contains(&ranks) {
            return Ok(None);
        }
        // The kernel knows only the plain fixed order, and must give the same bits as the engine.
        if !engine.pairs().into_iter().eq(Pairing::new(ranks).levels()) {
            return Ok(None);
        }
        let own_min_bytes = engine.settings().on_gpu_from.unwrap_or(default_min_bytes);
        let min_bytes = engine.all_gather(Operation::Join, own_min_bytes)?.into_iter().fold(0, u64::max);
        let devices = engine.all_gather(Operation::Join, engine.settings().device.unwrap_or(0))?;
        let has_one_device = devices.iter().all(|&device| device == devices[0]);
        Ok(connect()?.map(|sharers| Self { min_bytes, sharers, has_one_device }))
    }

    /// What the ranks share, if they are threads of one process.
    pub fn threads(&self) -> Option<&GpuThreads> {
        match &self.sharers {
            GpuSharers::Threads(threads) => Some(threads),
            GpuSharers::Processes(_) => None,
        }
    }

    fn processes(&self) -> Option<&GpuProcesses> {
        match &self.sharers {
            GpuSharers::Threads(_) => None,
            GpuSharers::Processes(processes) => Some(processes),
        }
    }

    /// The threads' direct sends, if `transfer` is a direct send, or a receive whose peer may send directly.
    pub fn direct_sends(&self, transfer: &Task<'_>, engine: &Engine) -> Option<&DirectSends> {
        let threads = self.threads()?;
        let is_long = transfer.bytes() as u64 >= self.min_bytes.max(MIN_DIRECT_SEND_BYTES);
        if !self.has_one_device || !is_long {
            return None;
        }
        let may_be_direct =
            transfer.operation == Operation::Recv || (transfer.on_device() && can_wake_sender(transfer, engine));
        if may_be_direct { Some(threads.direct_sends()) } else { None }
    }

    /// How `task` goes through the processes' scratch, if it is to. Each rank asks once in every call, and gives the
    /// primary `context` that holds all its buffers, if one does.
    pub fn scratch_collective<'a>(
        &self,
        task: &Task<'a>,
        context: Option<&Context>,
        capture: Option<Capture>,
    ) -> Option<ScratchCollective<'a>> {
        let processes = self.processes()?;
        if !self.takes(task) {
            return None;
        }
        let scratch = processes.agreement.vote(context, capture)?;
        Some(ScratchCollective::new(task.clone(), scratch.clone(), context))
    }

    /// How a queued group's send or receive goes through the scratch, if the group has only that one and its other end
    /// is able too. The caller keeps the turn until the transfer is on its stream.
    ///
    /// Every group's `transfers` come either here or to [`decline_scratch_transfers`](Self::decline_scratch_transfers).
    pub fn scratch_transfer(
        &self,
        transfers: &[Task<'static>],
        engine: &Engine,
        capture: Option<Capture>,
    ) -> Option<(ScratchTransfer, Turn<'_, ()>)> {
        let processes = self.processes()?;
        if capture.is_some() {
            for transfer in transfers.iter().filter(|task| self.is_long_transfer(task)) {
                processes.chooser.stage_from_now_on(transfer);
            }
            return None;
        }
        if let Some(scratch) = processes.agreement.agreed()
            && let [transfer] = transfers
            && self.is_long_transfer(transfer)
        {
            let turn = scratch.turn().try_turn();
            let is_able = turn.is_some() && can_wake_sender(transfer, engine);
            let wanted = if is_able { TransferWay::Scratch } else { TransferWay::Staged };
            let chosen = processes.chooser.choose(transfer, wanted);
            if chosen == TransferWay::Staged {
                return None;
            }
            tracing::debug!(rank = transfer.world.rank, call = %transfer.call, "a transfer stays on the GPU");
            return Some((ScratchTransfer::new(transfer.clone(), scratch.clone(), processes.flags.clone()), turn?));
        }
        self.decline_scratch_transfers(transfers);
        None
    }

    /// Tells the other ends that these sends and receives are staged.
    pub fn decline_scratch_transfers<'a, 'b: 'a>(&self, transfers: impl IntoIterator<Item = &'a Task<'b>>) {
        let Some(processes) = self.processes() else { return };
        for transfer in transfers.into_iter().filter(|task| self.is_long_transfer(task)) {
            processes.chooser.choose(transfer, TransferWay::Staged);
        }
    }

    /// Whether `transfer` is worth taking through the scratch. The two ends of a send answer alike.
    fn is_long_transfer(&self, transfer: &Task<'_>) -> bool {
        transfer.bytes() as u64 >= self.min_bytes.max(MIN_SCRATCH_TRANSFER_BYTES)
            && transfer.root != transfer.world.rank
            && !transfer.call.is_on_nccl()
    }

    /// Whether the processes have agreed on scratch that is not in `context`.
    pub fn has_agreed_on_another_context(&self, context: &Context) -> bool {
        let Some(processes) = self.processes() else { return false };
        processes.agreement.agreed().is_some_and(|scratch| scratch.context() != context)
    }

    /// Whether `task` is a collective that stays on the GPU, if its buffers are there. Ranks that made the same call
    /// answer alike.
    #[inline]
    pub fn takes(&self, task: &Task<'_>) -> bool {
        let description = task.operation.describe();
        let is_supported = !matches!(description.pattern, Pattern::Agreement | Pattern::PointToPoint)
            && matches!(task.reduction, Reduction::None | Reduction::BuiltIn(_))
            && task.call.is(task.operation)
            && !chunks::is_uneven(task);
        if !is_supported {
            return false;
        }
        let blocks = if chunks::has_blocks(task) { task.world.ranks } else { 1 };
        let bytes = (chunks::longest_block(task) as u64).saturating_mul(blocks as u64);
        // Staging costs about half as much where a rank's long buffer goes only one way.
        let staging_cost = if description.send == description.recv { bytes } else { bytes / 2 };
        bytes > 0 && staging_cost >= self.min_bytes
    }
}

/// Whether the receiver of `transfer` can wake a sender that waits for it, which it does only through shared memory.
fn can_wake_sender(transfer: &Task<'_>, engine: &Engine) -> bool {
    engine.transport(transfer.root) != Some(Transport::Tcp)
}
