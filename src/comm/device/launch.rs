//! Turns tasks into NCCL's calls.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use super::session::LiveNccl;
use crate::memory::{Span, Stream};
use crate::nccl::abi::{RawStream, RedOp};
use crate::nccl::stub::Status;
use crate::operation::{Blocks, Primitive, Reduction, Task};
use crate::{DataType, Error, Result, cuda};

impl LiveNccl {
    /// Puts `tasks` on their streams as one group. After an error the communicator must be aborted.
    pub fn launch(&self, tasks: &[Task<'_>]) -> Result<()> {
        self.stub.group_start()?;
        let queued = Self::order_of(tasks).try_for_each(|index| self.queue(&tasks[index], None));
        // The group is ended even after an error, or it would stay open on this thread.
        let ended = self.stub.group_end();
        queued?;
        match ended? {
            Status::Success => Ok(()),
            Status::InProgress => self.await_ready(&self.comm),
        }
    }

    /// The indices of `tasks`, in the order in which to queue them. Some collectives are made of sends, which must come
    /// before the caller's own on every rank.
    pub fn order_of(tasks: &[Task<'_>]) -> impl Iterator<Item = usize> {
        let collectives = (0..tasks.len()).filter(|&index| !tasks[index].is_point_to_point());
        let transfers = (0..tasks.len()).filter(|&index| tasks[index].is_point_to_point());
        collectives.chain(transfers)
    }

    /// The stream that NCCL is given for `stream`. NCCL launches from a thread of its own, and so cannot use the
    /// caller's per-thread stream. The legacy stream stands in, since it waits for, and holds back, the per-thread one.
    pub fn stream_for(stream: Stream) -> RawStream {
        let stream = if stream == Stream::PER_THREAD { Stream::default() } else { stream };
        RawStream(ptr::with_exposed_provenance_mut(stream.0))
    }

    /// Adds `task` to the group that is open. A pre-multiplied sum comes with NCCL's operator for it.
    pub fn queue(&self, task: &Task<'_>, scaled_sum: Option<RedOp>) -> Result<()> {
        let Self { stub, comm, .. } = self;
        let root = task.root;
        let unit = task.call.unit();
        let stream = Self::stream_for(task.stream);
        let (data_type, op) = type_and_operator(task, scaled_sum)?;
        // A call with a count for each rank has no single one, and goes by the lengths of its blocks.
        let elements = if task.call.has_hashed_counts() { 0 } else { task.call.count as usize };
        let count = elements * unit.size / data_type.size();
        let send = address(task.send);
        let recv = address(*task.recv);
        let primitive = task.operation.describe().on_nccl;
        let primitive = primitive.ok_or_else(|| Error::argument(format_args!("NCCL has no {}", task.operation)))?;
        let has_exchanges = self.abilities.has_exchanges;
        // SAFETY: a task's spans have the lengths that its operation needs, and are valid in its stream's order.
        let status = unsafe {
            use Primitive::*;
            match primitive {
                Transfer => return self.queue_transfer(root, Blocks { send: task.send, recv: task.recv }, stream),
                AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | AllToAll | Gather | Scatter
                    if count == 0 =>
                {
                    return Ok(());
                }
                AllReduce => stub.all_reduce(send, recv, count, data_type, op, comm, stream),
                Reduce => stub.reduce(send, recv, count, data_type, op, root, comm, stream),
                Broadcast => stub.broadcast(send, recv, count, data_type, root, comm, stream),
                AllGather => stub.all_gather(send, recv, count, data_type, comm, stream),
                ReduceScatter => stub.reduce_scatter(send, recv, count, data_type, op, comm, stream),
                AllToAll if has_exchanges => stub.all_to_all(send, recv, count, data_type, comm, stream),
                Gather if has_exchanges => stub.gather(send, recv, count, data_type, root, comm, stream),
                Scatter if has_exchanges => stub.scatter(send, recv, count, data_type, root, comm, stream),
                Reduces => {
                    for root in 0..task.world.ranks {
                        let block = task.blocks(root).send;
                        if !block.is_empty() {
                            let count = block.len() / unit.size;
                            let _ = stub.reduce(address(block), recv, count, data_type, op, root, comm, stream)?;
                        }
                    }
                    return Ok(());
                }
                AllToAll | Gather | Scatter | Transfers => {
                    let own = task.blocks(task.world.rank);
                    cuda::copy(own.recv, own.send, task.stream)?;
                    for peer in task.world.peers() {
                        self.queue_transfer(peer, task.blocks(peer), stream)?;
                    }
                    return Ok(());
                }
            }
        };
        status.map(drop)
    }

    /// Adds a send to `peer` and a receive from it to the open group, each unless it is empty. `blocks` are a task's.
    fn queue_transfer(&self, peer: usize, blocks: Blocks<'_>, stream: RawStream) -> Result<()> {
        let Blocks { send, recv } = blocks;
        // SAFETY: a task's spans are valid in its stream's order.
        unsafe {
            if !send.is_empty() {
                let _ = self.stub.send(address(send), send.len(), DataType::U8, peer, &self.comm, stream)?;
            }
            if !recv.is_empty() {
                let _ = self.stub.recv(address(*recv), recv.len(), DataType::U8, peer, &self.comm, stream)?;
            }
        }
        Ok(())
    }
}

/// The type and the operator that NCCL is given for `task`.
fn type_and_operator(task: &Task<'_>, scaled_sum: Option<RedOp>) -> Result<(DataType, RedOp)> {
    Ok(match (&task.reduction, task.call.unit().data_type, scaled_sum) {
        // One rank's reduction is a copy, and NCCL refuses one rank's average of fp8.
        (&Reduction::BuiltIn(_), Some(data_type), _) if task.world.ranks == 1 => (data_type, RedOp::SUM),
        (&Reduction::BuiltIn(op), Some(data_type), _) => (data_type, RedOp::try_from(op)?),
        (_, Some(data_type), Some(scaled_sum)) => (data_type, scaled_sum),
        // Data that is only moved goes as bytes, and the operator is not used.
        _ => (DataType::U8, RedOp::SUM),
    })
}

/// The pointer that NCCL is given for `span`, which is null if the span is empty.
fn address(span: Span<'_>) -> *mut c_void {
    ptr::with_exposed_provenance_mut(if span.is_empty() { 0 } else { span.address() })
}
