//! Turns tasks into NCCL's calls.
#![allow(unsafe_code)]

use std::ptr;

use super::session::Live;
use crate::memory::{Span, Stream};
use crate::nccl::abi::{RawStream, RedOp};
use crate::nccl::stub::Status;
use crate::operation::{Blocks, Primitive, Reduction, Task};
use crate::{DataType, Error, Result, cuda};

impl Live {
    /// Puts `tasks` on their streams as one group. After an error the communicator must be aborted.
    pub fn launch(&self, tasks: &[Task<'_>]) -> Result<()> {
        self.stub.group_start()?;
        let queued = Self::order_of(tasks).try_for_each(|index| self.queue(&tasks[index], None));
        match queued.and(self.stub.group_end())? {
            Status::Success => Ok(()),
            Status::InProgress => self.await_ready(&self.comm),
        }
    }

    /// The indices of `tasks`, in the order in which to queue them. Some collectives are made of sends, which must come
    /// before the caller's own on every rank.
    pub fn order_of(tasks: &[Task<'_>]) -> impl Iterator<Item = usize> {
        let kind = |is_transfer| (0..tasks.len()).filter(move |&at| tasks[at].is_point_to_point() == is_transfer);
        kind(false).chain(kind(true))
    }

    /// NCCL launches from a thread of its own. The legacy stream waits for, and holds back, the per-thread one.
    pub fn stream_for(stream: Stream) -> RawStream {
        let stream = if stream == Stream::PER_THREAD { Stream::default() } else { stream };
        RawStream(ptr::with_exposed_provenance_mut(stream.0))
    }

    /// Adds `task` to the group that is open. A pre-multiplied sum comes with NCCL's operator for it.
    pub fn queue(&self, task: &Task<'_>, scaled_sum: Option<RedOp>) -> Result<()> {
        let (stub, comm, root, unit) = (&self.stub, &self.comm, task.root, task.call.unit());
        let stream = Self::stream_for(task.stream);
        let (data_type, op) = match (&task.reduction, unit.data_type) {
            // One rank's reduction is a copy, and NCCL refuses one rank's average of fp8.
            (&Reduction::BuiltIn(_), Some(data_type)) if task.world.ranks == 1 => (data_type, RedOp::SUM),
            (&Reduction::BuiltIn(op), Some(data_type)) => (data_type, RedOp::try_from(op)?),
            (_, data_type) => data_type.zip(scaled_sum).unwrap_or((DataType::U8, RedOp::SUM)),
        };
        let elements = if task.call.has_hashed_counts() { 0 } else { task.call.count as usize };
        let count = elements * unit.size / data_type.size();
        let address = |span: Span| ptr::with_exposed_provenance_mut(if span.is_empty() { 0 } else { span.address() });
        let (send, recv) = (address(task.send), address(*task.recv));
        // SAFETY: a task's spans have the lengths that its operation needs, and are valid in its stream's order.
        let transfer = |peer, Blocks { send, recv }| unsafe {
            if !send.is_empty() {
                let _ = stub.send(address(send), send.len(), DataType::U8, peer, comm, stream)?;
            }
            if !recv.is_empty() {
                let _ = stub.recv(address(*recv), recv.len(), DataType::U8, peer, comm, stream)?;
            }
            Ok(())
        };
        let primitive = task.operation.describe().on_nccl;
        let primitive = primitive.ok_or_else(|| Error::argument(format_args!("NCCL has no {}", task.operation)))?;
        let has_exchanges = self.abilities.has_exchanges;
        // SAFETY: as above.
        let status = unsafe {
            use Primitive::*;
            match primitive {
                Transfer => return transfer(root, Blocks { send: task.send, recv: task.recv }),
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
                    let blocks = (0..task.world.ranks).map(|root| (root, task.blocks(root).send));
                    return blocks.filter(|(_, block)| !block.is_empty()).try_for_each(|(root, block)| {
                        let count = block.len() / unit.size;
                        stub.reduce(address(block), recv, count, data_type, op, root, comm, stream).map(drop)
                    });
                }
                AllToAll | Gather | Scatter | Transfers => {
                    let own = task.blocks(task.world.rank);
                    cuda::copy(own.recv, own.send, task.stream)?;
                    return task.world.peers().try_for_each(|peer| transfer(peer, task.blocks(peer)));
                }
            }
        };
        status.map(drop)
    }
}
