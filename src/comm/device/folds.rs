//! The built-in reductions that NCCL lacks: bitwise operators, 16-bit integers and scans. NCCL moves, and our kernel
//! folds.

use std::sync::Arc;

use super::chunked::{self, ExchangeFn, ReductionShares, scratch_for};
use crate::cuda::{self, Context, FoldKernel, KernelJob};
use crate::engine::Engine;
use crate::executor::await_stream;
use crate::memory::SpanMut;
use crate::operation::{Blocks, Operation, Pattern, Task};
use crate::{DataType, Result};

/// Shares start at multiples of what one of the kernel's threads loads at once.
const SHARE_ALIGNMENT: usize = 16;

/// Runs those reductions, if every rank has the kernel.
pub(super) struct Folds {
    kernel: Option<Arc<FoldKernel>>,
}

impl Folds {
    pub const NONE: Self = Self { kernel: None };

    /// Every rank calls this, before NCCL has any work, behind which loading the kernel could wait.
    pub fn agree(engine: &Engine, ordinal: usize) -> Result<Self> {
        if engine.world().ranks > KernelJob::MOST_OPERANDS {
            return Ok(Self::NONE);
        }
        let kernel = FoldKernel::of(&Context::primary(ordinal)?);
        // However this function ends, the last reference to the kernel is then dropped through `cuda::release`.
        let folds = Self { kernel: Some(kernel.clone()) };
        let loaded = cuda::poll_until(&|waited| await_stream(engine, waited), || kernel.is_loaded());
        drop(kernel);
        if let Err(reason) = &loaded {
            tracing::info!(rank = engine.world().rank, %reason, "the reductions that NCCL lacks are staged");
        }
        let are_loaded = engine.all_gather(Operation::Join, u8::from(loaded.is_ok()))?;
        Ok(if are_loaded.contains(&0) { Self::NONE } else { folds })
    }

    /// Whether `task` is one of the reductions that NCCL lacks, and can be [run](Self::run) here.
    pub fn cover(&self, task: &Task<'_>) -> bool {
        let Some((data_type, op)) = task.arithmetic() else { return false };
        let is_scan = task.operation.describe().pattern == Pattern::Prefix;
        let is_lacking = is_scan || op.is_bitwise() || matches!(data_type, DataType::I16 | DataType::U16);
        is_lacking && self.kernel.is_some() && task.is_wholly_on_device()
    }

    /// Each rank collects every rank's operand for its own share, folds them, and hands out the results.
    pub fn run(&self, task: &Task<'_>, scratch: SpanMut, exchange: ExchangeFn<'_>) -> Result<()> {
        debug_assert!(self.cover(task));
        let Some(kernel) = &self.kernel else { return Ok(()) };
        let Some((data_type, op)) = task.arithmetic() else { return Ok(()) };
        let world = task.world;
        let description = task.operation.describe();
        let share_len = task.send.len().div_ceil(world.ranks).next_multiple_of(SHARE_ALIGNMENT);
        let shares = ReductionShares::new(task, share_len, chunked::stride(task));
        for offset in shares.offsets() {
            let len = shares.collect(offset, scratch, exchange)?;
            let operand_of = |rank| scratch_for(task, scratch, rank, len);
            let operands = Vec::from_iter((0..world.ranks).map(|rank| *operand_of(rank)));
            match description.pattern {
                Pattern::ScatteredReduction => {
                    // This rank's share is its whole result, so there is nothing to hand out.
                    let output = task.recv.part(offset, len);
                    kernel.launch(&KernelJob::reduce(data_type, op, &operands, &[output]), task.stream)?;
                    continue;
                }
                Pattern::Prefix => {
                    // This is 1 if a rank's result takes in its own operand, and 0 in an exclusive scan.
                    let own_operands = task.prefix_len() - world.rank;
                    // From the last rank down, since each result replaces an operand that only the later ranks need.
                    for rank in (0..world.ranks).rev() {
                        let prefix = &operands[..rank + own_operands];
                        kernel.launch(&KernelJob::prefix(data_type, op, prefix, operand_of(rank)), task.stream)?;
                    }
                }
                _ => kernel.launch(&KernelJob::reduce(data_type, op, &operands, &[operand_of(0)]), task.stream)?,
            }
            let blocks = (0..world.ranks).map(|rank| {
                let result = match description.pattern {
                    Pattern::Prefix => operand_of(rank),
                    _ if description.has_root() && rank != task.root => SpanMut::EMPTY,
                    _ => operand_of(0),
                };
                Blocks { send: *result, recv: shares.output(rank, offset) }
            });
            exchange(blocks.collect())?;
        }
        Ok(())
    }
}

impl Drop for Folds {
    fn drop(&mut self) {
        if let Some(kernel) = self.kernel.take() {
            cuda::release(kernel);
        }
    }
}
