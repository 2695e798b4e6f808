//! Runs a group's sends and receives on the caller's thread. Each peer and direction advances by itself, in the order
//! that the peers decide, and has its own part of the staging buffer.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use super::Executor;
use super::pipeline::{StagedTask, StagingBuffer, StagingPipeline};
use super::shared_gpu::{DirectSend, DirectSends};
use super::stream_wait::{await_host_copy, await_stream};
use crate::Result;
use crate::cuda::{self, Context};
use crate::engine::{BufferSupply, Caller, Delivery, Engine};
use crate::memory::ALIGNMENT;
use crate::operation::{self, Operation, Task};

/// Names the sends to one peer, or the receives from one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PeerDirection {
    peer: usize,
    is_send: bool,
}

impl PeerDirection {
    pub fn of(transfer: &Task<'_>) -> Self {
        debug_assert!(transfer.is_point_to_point());
        Self { peer: transfer.root, is_send: transfer.operation == Operation::Send }
    }
}

/// One of the caller's sends or receives, before it has a part of the staging buffer.
struct PlannedTransfer<'a> {
    task: &'a Task<'a>,
    /// `None` if its buffer is on the host, or is sent directly.
    staged: Option<StagedTask<'a>>,
}

/// One of the caller's sends or receives, which the engine runs as one or more steps.
struct ActiveTransfer<'a> {
    task: &'a Task<'a>,
    unfinished_steps: usize,
    /// Set if its buffer is to be staged.
    pipeline: Option<StagingPipeline<'a>>,
    /// Set if it is a direct send, or a receive that may have to take one.
    direct_sends: Option<&'a DirectSends>,
    /// Set once a direct send has begun.
    direct_send: Option<DirectSend<'a>>,
}

/// Makes each step's buffer ready when the engine comes to that step.
struct ActiveTransfers<'a> {
    engine: &'a Engine,
    /// The unfinished transfers, in order.
    queues: RefCell<BTreeMap<PeerDirection, VecDeque<ActiveTransfer<'a>>>>,
}

impl Executor {
    pub(super) async fn run_transfers(&self, transfers: &[&Task<'_>], caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if let Some(shared_gpu) = self.shared_gpu.get() {
            shared_gpu.decline_scratch_transfers(transfers.iter().copied());
        }
        let has_device_buffers = transfers.iter().any(|task| task.on_device());
        if !has_device_buffers && transfers.iter().all(|task| self.direct_sends_for(task).is_none()) {
            let steps = Vec::from_iter(transfers.iter().flat_map(|task| self.host_steps(task)));
            return engine.advance(&steps, caller, None).await;
        }
        let owned = Vec::from_iter(transfers.iter().map(|&task| task.clone()));
        for (send, recv) in operation::sends_to_self(&owned)? {
            self.send_to_self(transfers[send], transfers[recv])?;
        }

        let planned = self.plan_transfers(transfers)?;
        let even_len = StagingBuffer::BYTES / planned.len().max(1) / ALIGNMENT * ALIGNMENT;
        let turn = if has_device_buffers {
            let total_len = planned.values().map(|transfers| staging_len(transfers, even_len)).sum();
            Some(self.take_staging_buffer(total_len)?)
        } else {
            None
        };
        let buffer = turn.as_ref().and_then(|turn| turn.as_ref());

        let mut queues = BTreeMap::<_, VecDeque<_>>::new();
        let mut steps = Vec::new();
        let mut offset = 0;
        for (direction, transfers) in planned {
            let len = staging_len(&transfers, even_len);
            for PlannedTransfer { task, staged } in transfers {
                let pipeline = staged
                    .zip(buffer)
                    .map(|(staged, buffer)| StagingPipeline::new(staged, buffer, offset, len, engine));
                let transfer = self.activate(task, pipeline, &mut steps);
                queues.entry(direction).or_default().push_back(transfer);
            }
            offset += len;
        }
        let caller = match caller {
            // A call that holds the staging buffer cannot let later ones pass.
            Caller::Alone(_) if has_device_buffers => Caller::Alone(None),
            _ => caller,
        };
        let active = ActiveTransfers { engine, queues: RefCell::new(queues) };
        engine.advance(&steps, caller, Some(&active)).await
    }

    /// Sorts the transfers with other ranks by peer and direction, and cuts those that are staged into chunks.
    fn plan_transfers<'a>(
        &self,
        transfers: &[&'a Task<'a>],
    ) -> Result<BTreeMap<PeerDirection, Vec<PlannedTransfer<'a>>>> {
        let mut planned = BTreeMap::<_, Vec<_>>::new();
        for &task in transfers.iter().filter(|task| task.root != task.world.rank) {
            let is_direct_send = task.operation == Operation::Send && self.direct_sends_for(task).is_some();
            let is_staged = task.on_device() && !is_direct_send;
            let staged = if is_staged { Some(StagedTask::new(task, self.chunks(task))?) } else { None };
            planned.entry(PeerDirection::of(task)).or_default().push(PlannedTransfer { task, staged });
        }
        Ok(planned)
    }

    /// Adds to `steps` what the engine is to run for `task`.
    fn activate<'a>(
        &'a self,
        task: &'a Task<'a>,
        pipeline: Option<StagingPipeline<'a>>,
        steps: &mut Vec<Task<'a>>,
    ) -> ActiveTransfer<'a> {
        let earlier_steps = steps.len();
        match &pipeline {
            Some(pipeline) => steps.extend(pipeline.host_tasks()),
            // For a direct send the engine carries only the call, and no data.
            None if task.on_device() => steps.push(task.relocated(|send| send.part(0, 0), |recv| recv)),
            None => steps.extend(self.host_steps(task)),
        }
        ActiveTransfer {
            task,
            unfinished_steps: steps.len() - earlier_steps,
            pipeline,
            direct_sends: self.direct_sends_for(task),
            direct_send: None,
        }
    }

    fn direct_sends_for(&self, transfer: &Task<'_>) -> Option<&DirectSends> {
        self.shared_gpu.get()?.direct_sends(transfer, &self.engine)
    }

    /// The steps of a transfer on host memory. It is cut into chunks all the same, since the peer's may be staged.
    fn host_steps<'a>(&self, transfer: &Task<'a>) -> impl Iterator<Item = Task<'a>> + use<'a> {
        self.chunks(transfer).into_iter().map(|chunk| chunk.task)
    }

    #[allow(unsafe_code)]
    fn send_to_self(&self, send: &Task<'_>, recv: &Task<'_>) -> Result<()> {
        let on_device = Vec::from_iter([send, recv].into_iter().filter(|task| task.on_device()));
        let Some(carrier) = on_device.last() else {
            recv.recv.copy_from(send.send);
            return Ok(());
        };
        // A copy with memory that is not pinned would wait for the stream with no deadline.
        for task in &on_device {
            cuda::finish(task.stream, task.device_buffer(), &|waited| await_stream(&self.engine, waited))?;
        }
        let _entered = Context::of_stream(carrier.stream, carrier.device_buffer(), None)?.enter()?;
        // SAFETY: the stream is idle, and the copy is waited for here.
        unsafe { cuda::copy_with_host(recv.recv, send.send, carrier.stream) }?;
        cuda::finish(carrier.stream, carrier.device_buffer(), &|waited| await_host_copy(&self.engine, waited))
    }
}

/// How much of the staging buffer the `transfers` of one peer and direction get: `even_len`, unless a chunk needs more.
fn staging_len(transfers: &[PlannedTransfer<'_>], even_len: usize) -> usize {
    let staged = transfers.iter().filter_map(|transfer| transfer.staged.as_ref());
    staged.map(StagedTask::bytes).fold(even_len, usize::max)
}

impl<'a> ActiveTransfers<'a> {
    /// Calls `action` on the transfer of which `step` is a part, and forgets the transfer once it has no steps left.
    fn with_transfer<T>(&self, step: &Task<'_>, action: impl FnOnce(&mut ActiveTransfer<'a>) -> T) -> T {
        let mut queues = self.queues.borrow_mut();
        let queue = queues.entry(PeerDirection::of(step)).or_default();
        let outcome = action(&mut queue[0]);
        if queue[0].unfinished_steps == 0 {
            queue.pop_front();
        }
        outcome
    }
}

impl BufferSupply for ActiveTransfers<'_> {
    fn begin(&self, step: &Task<'_>) -> Result<Delivery> {
        self.with_transfer(step, |transfer| {
            if let Some(pipeline) = &mut transfer.pipeline {
                pipeline.load()?;
            } else if let Some(direct_sends) = transfer.direct_sends
                && step.operation == Operation::Send
            {
                transfer.direct_send = Some(direct_sends.begin(transfer.task)?);
                return Ok(Delivery::Direct);
            }
            Ok(Delivery::Data)
        })
    }

    fn is_taken(&self, step: &Task<'_>) -> bool {
        self.with_transfer(step, |transfer| transfer.direct_send.as_ref().is_some_and(DirectSend::is_received))
    }

    fn take_direct(&self, step: &Task<'_>) -> Result<Option<usize>> {
        self.with_transfer(step, |transfer| {
            let Some(direct_sends) = transfer.direct_sends else { return Ok(None) };
            direct_sends.receive(transfer.task, self.engine)?;
            // The whole buffer has come at once, so this step is the transfer's last.
            transfer.pipeline = None;
            let skipped_steps = transfer.unfinished_steps - 1;
            transfer.unfinished_steps = 1;
            Ok(Some(skipped_steps))
        })
    }

    fn end(&self, step: &Task<'_>) -> Result<()> {
        self.with_transfer(step, |transfer| {
            transfer.unfinished_steps -= 1;
            if let Some(direct_send) = &transfer.direct_send {
                direct_send.end()?;
            }
            if let Some(pipeline) = &mut transfer.pipeline {
                pipeline.store()?;
            }
            Ok(())
        })
    }
}
