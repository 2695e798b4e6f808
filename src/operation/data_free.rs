//! The data-free copy of a call that NCCL carries, by which the CPU engine checks that the ranks agree on it.

use super::call::Call;
use super::description::{Checked, Operation, Primitive};
use super::task::{PairCounts, Task};
use super::world::World;

/// A call's fingerprint, and the shape of the messages that check it. It holds no span, and so may outlive the call
/// and go to another thread.
pub(crate) struct DataFreeCall {
    /// The operation whose messages the engine sends. It need not be the one that `call` names.
    operation: Operation,
    call: Call,
    world: World,
    root: usize,
    pair_counts: Vec<PairCounts>,
}

impl DataFreeCall {
    pub fn of(task: &Task<'_>) -> Self {
        use Primitive::*;
        let description = task.operation.describe();
        let operation = match description.on_nccl {
            _ if description.checked == Checked::PairCounts => task.operation,
            Some(Transfer) => task.operation,
            None | Some(AllReduce | Reduce | Broadcast | AllGather | ReduceScatter) => Operation::Barrier,
            // These are sends underneath, so each pair of ranks must know that no other send is ahead.
            Some(AllToAll | Gather | Scatter | Reduces | Transfers) => Operation::AllToAll,
        };
        let Task { world, root, .. } = *task;
        Self { operation, call: task.call.on_nccl(), world, root, pair_counts: task.pair_counts().to_vec() }
    }

    /// The task that the engine runs for the check.
    pub fn task(&self) -> Task<'static> {
        Task::without_data(self.operation, self.call, self.world, self.root, self.pair_counts.clone())
    }
}
