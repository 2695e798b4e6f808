//! Gives NVIDIA's library the transfers of communicators whose ranks have agreed on it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::time::Duration;

use super::launch::{Preparation, Transfers};
use super::outcome::{DONE, Outcome, caught};
use crate::comm::device::{Check, Live, Share, launch_together};
use crate::cuda::{Locator, Place};
use crate::executor::Order;
use crate::memory::Stream;
use crate::nccl::abi::{CallConfig, OpCode, RawComm, RawStream, RedOp, Residence, ResultCode};
use crate::nccl::config::Tuning;
use crate::nccl::stub::Status;
use crate::operation::{Call, DataFreeCall, Reduction, Task};
use crate::{DataType, Result};

/// How long a call on a non-blocking communicator waits for NCCL to put its work on the stream. Only a first call,
/// which connects to peers that may be late, takes longer, and so returns `ncclInProgress`.
const PATIENCE: Duration = Duration::from_secs(1);

/// A collective that goes to NCCL's entry point for it that takes a config.
pub(super) struct Tuned {
    pub symbol: &'static str,
    pub function: NonNull<c_void>,
    pub tuning: Tuning,
    /// Calls `function` with the caller's arguments, and with NCCL's own operator for a pre-multiplied sum.
    pub call: Box<TunedCall>,
}

type TunedCall = dyn Fn(NonNull<c_void>, Option<OpCode>, RawComm, RawStream, *const CallConfig) -> ResultCode;

/// A one-sided call, which has no counterpart on its peer.
pub(super) struct Unpaired {
    pub symbol: &'static str,
    /// What stands for it in errors.
    pub described: Call,
    pub stream: Stream,
    pub call: Box<dyn Fn(RawComm, RawStream) -> ResultCode>,
}

impl Transfers {
    /// Whether all of these go to NCCL, and have a stream to go on.
    pub fn are_for_nccl(&self) -> bool {
        let has_stream = !self.unpaired.is_empty() || self.tasks.iter().any(Task::on_device);
        has_stream && self.preparations.iter().all(|first| first.is_on_nccl)
    }

    /// Takes out the calls that NCCL carries, and leaves their shadows in their places.
    pub fn take_for_nccl(&mut self) -> Option<Self> {
        let mut taken = Self::new(self.comm.clone());
        taken.unpaired = std::mem::take(&mut self.unpaired);
        for (task, first) in self.tasks.iter_mut().zip(&mut self.preparations).filter(|(_, first)| first.is_on_nccl) {
            let shadow = DataFreeCall::of(task).task();
            taken.tasks.push(std::mem::replace(task, shadow));
            taken.preparations.push(std::mem::take(first));
        }
        taken.are_for_nccl().then_some(taken)
    }

    fn share(&self) -> Outcome<Share<'_>> {
        Ok(Share {
            nccl: self.comm.forwarding()?,
            tasks: &self.tasks,
            unpaired: self.unpaired.iter().map(|each| (each.described, each.stream)).collect(),
            queue: Box::new(|live| self.queue(live)),
        })
    }

    fn queue(&self, live: &Live) -> Result<()> {
        Live::order_of(&self.tasks).try_for_each(|index| queue(live, &self.tasks[index], &self.preparations[index]))?;
        self.unpaired.iter().try_for_each(|Unpaired { symbol, stream, call, .. }| {
            live.stub.call(symbol, &live.comm, |comm| call(comm, Live::stream_for(*stream)))
        })
    }

    fn settle(&self) {
        let _ = caught(|| Ok(self.share()?.settle()?)).map_err(|failure| self.comm.note(failure));
    }
}

fn queue(live: &Live, task: &Task<'_>, first: &Preparation) -> Result<()> {
    let scaled_sum = scaled_sum(live, task, first)?;
    match first.tuned.as_deref() {
        Some(Tuned { symbol, function, tuning, call }) => live.stub.call(symbol, &live.comm, |comm| {
            let op = scaled_sum.map(|op| OpCode(op.0));
            call(*function, op, comm, Live::stream_for(task.stream), tuning.as_ptr())
        })?,
        None => live.queue(task, scaled_sum)?,
    }
    // NCCL has copied what it needs of the operator.
    scaled_sum.map_or(Ok(()), |op| live.stub.red_op_destroy(op, &live.comm))
}

/// NCCL's operator for one call. The caller's own must serve host buffers too, and may be destroyed by now.
fn scaled_sum(live: &Live, task: &Task<'_>, first: &Preparation) -> Result<Option<RedOp>> {
    let Reduction::PreMulSum(factor) = &task.reduction else { return Ok(None) };
    let scalar = first.factor.map_or(factor.as_ptr().cast(), |span| ptr::with_exposed_provenance(span.address()));
    let residence = match first.factor.map(|span| Locator::new().place(span.address())) {
        Some(Place::Device | Place::Pinned) => Residence::DEVICE,
        Some(Place::Host) | None => Residence::HOST_IMMEDIATE,
    };
    let data_type = task.call.unit().data_type.unwrap_or(DataType::U8);
    // SAFETY: the scalar is the task's own, or the one that the operator's maker vouched for.
    unsafe { live.stub.red_op_create_pre_mul_sum(scalar, data_type, residence, &live.comm) }.map(Some)
}

/// Launches `batch` as one of NCCL's groups, each entry compared as its check says. It leaves the communicators in
/// progress only if it `may_go_on`.
pub(super) fn launch(batch: Vec<Transfers>, checks: Vec<Check>, may_go_on: bool) -> Outcome {
    if batch.is_empty() {
        return DONE;
    }
    let shares = batch.iter().map(Transfers::share).collect::<Outcome<Vec<_>>>()?;
    let outcome = launch_together(&shares, checks, may_go_on.then_some(PATIENCE));
    drop(shares);
    let status = outcome.map_err(|error| batch.iter().fold(error.into(), |failure, each| each.comm.note(failure)))?;
    if status == Status::Success {
        return DONE;
    }
    for transfers in batch {
        let queue = transfers.comm.queue.clone();
        match queue.start() {
            Ok(()) => queue.push(Order::Strict, move || {
                transfers.settle();
                None
            }),
            Err(_) => transfers.settle(),
        }
    }
    Ok(ResultCode::IN_PROGRESS)
}
