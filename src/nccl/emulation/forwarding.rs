//! Gives NVIDIA's library the transfers of communicators whose ranks have agreed on it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::time::Duration;

use super::launch::{CommTransfers, Preparation, note_on_all};
use super::outcome::{DONE, Outcome, caught};
use crate::comm::device::{CallComparison, GroupPart, LiveNccl, launch_together};
use crate::cuda::{Locator, Place};
use crate::executor::JobOrder;
use crate::memory::Stream;
use crate::nccl::abi::{CallConfig, OpCode, RawComm, RawStream, RedOp, Residence, ResultCode};
use crate::nccl::config::Tuning;
use crate::nccl::stub::Status;
use crate::operation::{Call, DataFreeCall, Reduction, Task};
use crate::{DataType, Result};

/// How long a call on a non-blocking communicator waits for NCCL to put its work on the stream. Only a first call,
/// which connects to peers that may be late, takes longer, and so returns `ncclInProgress`.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(1);

/// A collective that the caller gave a config, and that goes to NCCL's entry point that takes one.
pub(super) struct TunedCollective {
    pub symbol: &'static str,
    pub function: NonNull<c_void>,
    pub tuning: Tuning,
    /// Calls `function` with the caller's arguments, and with NCCL's own operator for a pre-multiplied sum.
    pub call: Box<TunedCall>,
}

type TunedCall = dyn Fn(NonNull<c_void>, Option<OpCode>, RawComm, RawStream, *const CallConfig) -> ResultCode;

/// A one-sided call, which has no counterpart on its peer.
pub(super) struct OneSidedCall {
    pub symbol: &'static str,
    /// The send or receive that stands for this call in errors.
    pub described: Call,
    pub stream: Stream,
    pub call: Box<dyn Fn(RawComm, RawStream) -> ResultCode>,
}

impl CommTransfers {
    /// Whether all of these calls go to NCCL, and have a stream to go on.
    pub fn are_for_nccl(&self) -> bool {
        let has_stream = !self.one_sided.is_empty() || self.tasks.iter().any(Task::on_device);
        has_stream && self.preparations.iter().all(|preparation| preparation.is_on_nccl)
    }

    /// Takes out the calls that NCCL carries, if there are any. Each leaves a [`DataFreeCall`] in its place, with which
    /// the engine checks that the ranks make the same call.
    pub fn take_for_nccl(&mut self) -> Option<Self> {
        let mut taken = Self::new(self.comm.clone());
        taken.one_sided = std::mem::take(&mut self.one_sided);
        for (task, preparation) in self.tasks.iter_mut().zip(&mut self.preparations) {
            if preparation.is_on_nccl {
                let data_free = DataFreeCall::of(task).task();
                taken.push(std::mem::replace(task, data_free), std::mem::take(preparation));
            }
        }
        taken.are_for_nccl().then_some(taken)
    }

    /// Describes these calls as one communicator's part of an NCCL group.
    fn share(&self) -> Outcome<GroupPart<'_>> {
        Ok(GroupPart {
            nccl: self.comm.forwarding()?,
            tasks: &self.tasks,
            unpaired: self.one_sided.iter().map(|each| (each.described, each.stream)).collect(),
            queue: Box::new(|live| self.queue(live)),
        })
    }

    /// Gives these calls to NCCL, inside the group that is open.
    fn queue(&self, live: &LiveNccl) -> Result<()> {
        debug_assert_eq!(self.tasks.len(), self.preparations.len());
        for index in LiveNccl::order_of(&self.tasks) {
            queue_task(live, &self.tasks[index], &self.preparations[index])?;
        }
        for OneSidedCall { symbol, stream, call, .. } in &self.one_sided {
            live.stub.call(symbol, &live.comm, |comm| call(comm, LiveNccl::stream_for(*stream)))?;
        }
        Ok(())
    }

    /// Waits for NCCL to finish a launch that was left in progress. A failure becomes the communicator's state.
    fn settle(&self) {
        if let Err(failure) = caught(|| Ok(self.share()?.settle()?)) {
            self.comm.note(failure);
        }
    }
}

fn queue_task(live: &LiveNccl, task: &Task<'_>, preparation: &Preparation) -> Result<()> {
    let scaled_sum = scaled_sum(live, task, preparation)?;
    match preparation.tuned.as_deref() {
        Some(TunedCollective { symbol, function, tuning, call }) => live.stub.call(symbol, &live.comm, |comm| {
            let op = scaled_sum.map(|op| OpCode(op.0));
            call(*function, op, comm, LiveNccl::stream_for(task.stream), tuning.as_ptr())
        })?,
        None => live.queue(task, scaled_sum)?,
    }
    if let Some(op) = scaled_sum {
        // NCCL has copied what it needs of the operator.
        live.stub.red_op_destroy(op, &live.comm)?;
    }
    Ok(())
}

/// Makes NCCL's operator for one call, if that is a pre-multiplied sum. The caller's operator is not one of NCCL's,
/// because it must serve host buffers too, and the caller may have destroyed it by now.
fn scaled_sum(live: &LiveNccl, task: &Task<'_>, preparation: &Preparation) -> Result<Option<RedOp>> {
    let Reduction::PreMulSum(factor) = &task.reduction else { return Ok(None) };
    let scalar = preparation.factor.map_or(factor.as_ptr().cast(), |span| ptr::with_exposed_provenance(span.address()));
    let residence = match preparation.factor.map(|span| Locator::new().place(span.address())) {
        Some(Place::Device | Place::Pinned) => Residence::DEVICE,
        Some(Place::Host) | None => Residence::HOST_IMMEDIATE,
    };
    let data_type = task.call.unit().data_type.unwrap_or(DataType::U8);
    // SAFETY: the scalar is the task's own, or the one that the operator's maker vouched for.
    unsafe { live.stub.red_op_create_pre_mul_sum(scalar, data_type, residence, &live.comm) }.map(Some)
}

/// Whether a launch may return before NCCL has put the work on the streams.
#[derive(Clone, Copy)]
pub(super) enum LaunchWait {
    UntilQueued,
    /// After [`LAUNCH_TIMEOUT`], the communicators are left in progress.
    Briefly,
}

/// Launches `batch` as one of NCCL's groups. `checks` says for each entry when the ranks compare its calls.
pub(super) fn launch(batch: Vec<CommTransfers>, checks: Vec<CallComparison>, wait: LaunchWait) -> Outcome {
    debug_assert_eq!(batch.len(), checks.len());
    if batch.is_empty() {
        return DONE;
    }
    let timeout = match wait {
        LaunchWait::UntilQueued => None,
        LaunchWait::Briefly => Some(LAUNCH_TIMEOUT),
    };
    let shares = batch.iter().map(CommTransfers::share).collect::<Outcome<Vec<_>>>()?;
    let outcome = launch_together(&shares, checks, timeout);
    drop(shares);
    let status = outcome.map_err(|error| note_on_all(&batch, error.into()))?;
    if status == Status::Success {
        return DONE;
    }
    for transfers in batch {
        let queue = transfers.comm.queue.clone();
        match queue.start() {
            Ok(()) => queue.push(JobOrder::Strict, move || {
                transfers.settle();
                None
            }),
            Err(_) => transfers.settle(),
        }
    }
    Ok(ResultCode::IN_PROGRESS)
}
