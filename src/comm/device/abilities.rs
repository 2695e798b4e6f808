//! What NCCL can be given to do.

use crate::DataType;
use crate::nccl::abi::TypeCode;
use crate::operation::{Reduction, Task};

/// What every rank's NCCL and GPU can do.
#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    /// Whether the two 8-bit float types can be reduced.
    pub reduces_fp8: bool,
    /// Whether all-to-all, gather and scatter have entry points. Otherwise they are made of sends and receives.
    pub has_exchanges: bool,
    /// Whether a communicator can be split.
    pub has_split: bool,
    /// Whether two ranks are in one process. NCCL then writes straight into the peer's buffer, whatever its length.
    pub writes_directly: bool,
    /// Whether two ranks are also on one GPU, where their streams may share a hardware queue.
    pub shares_a_context: bool,
}

impl Abilities {
    /// Whether NCCL can compute `task`. Any type can be moved, as bytes.
    pub fn cover(self, task: &Task<'_>) -> bool {
        if task.operation.describe().on_nccl.is_none() {
            return false;
        }
        match (&task.reduction, task.call.unit().data_type) {
            (Reduction::None, _) => true,
            (_, Some(DataType::F8E4M3 | DataType::F8E5M2)) if !self.reduces_fp8 => false,
            (&Reduction::BuiltIn(op), Some(data_type)) => !op.is_bitwise() && TypeCode::try_from(data_type).is_ok(),
            // NCCL has no kernel that scales fp8 for a single rank.
            (Reduction::PreMulSum(_), Some(DataType::F8E4M3 | DataType::F8E5M2)) => task.world.ranks > 1,
            (Reduction::PreMulSum(_), Some(_)) => true,
            _ => false,
        }
    }
}
