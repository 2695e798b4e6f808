//! The built-in reductions that NCCL lacks: bitwise operators, 16-bit integers and scans. NCCL moves, and our kernel folds.

use std::sync::Arc;

use super::windows::{self, Step};
use crate::cuda::{self, Context, FoldKernel, Job};
use crate::engine::Engine;
use crate::executor::await_stream;
use crate::memory::SpanMut;
use crate::operation::{Blocks, Operation, Pattern, Task};
use crate::{DataType, Result};

/// Shares start on whole packets of the kernel's.
const GRAIN: usize = 16;

pub(super) struct Folds(Option<Arc<FoldKernel>>);

impl Folds {
    pub const NONE: Self = Self(None);

    /// Every rank calls this, before NCCL has any work, behind which loading the kernel could wait.
    pub fn agree(engine: &Engine, ordinal: usize) -> Result<Self> {
        if engine.world().ranks > Job::MOST_OPERANDS {
            return Ok(Self::NONE);
        }
        let kernel = FoldKernel::of(&Context::primary(ordinal)?);
        let folds = Self(Some(kernel.clone()));
        let loaded = cuda::poll_until(&|waited| await_stream(engine, waited), || kernel.is_loaded());
        drop(kernel);
        if let Err(reason) = &loaded {
            tracing::info!(rank = engine.world().rank, %reason, "the reductions that NCCL lacks are staged");
        }
        let are_loaded = engine.all_gather(Operation::Join, u8::from(loaded.is_ok()))?;
        Ok(if are_loaded.contains(&0) { Self::NONE } else { folds })
    }

    pub fn cover(&self, task: &Task<'_>) -> bool {
        let Some((data_type, op)) = task.arithmetic() else { return false };
        let is_scan = task.operation.describe().pattern == Pattern::Prefix;
        let is_lacking = is_scan || op.is_bitwise() || matches!(data_type, DataType::I16 | DataType::U16);
        is_lacking && self.0.is_some() && task.is_wholly_on_device()
    }

    /// Each rank collects every rank's operand for its own share, folds them, and hands out the results.
    pub fn run(&self, task: &Task<'_>, scratch: SpanMut, exchange: Step<'_>) -> Result<()> {
        let (Some(kernel), Some((data_type, op))) = (&self.0, task.arithmetic()) else { return Ok(()) };
        let world = task.world;
        let description = task.operation.describe();
        let piece = windows::stride(task);
        let share = task.send.len().div_ceil(world.ranks).next_multiple_of(GRAIN);
        let input = |rank| match description.pattern {
            Pattern::ScatteredReduction => task.blocks(rank).send,
            _ => task.send.part(rank * share, share),
        };
        let longest = (0..world.ranks).map(|rank| input(rank).len()).max().unwrap_or(0);
        for offset in (0..longest).step_by(piece) {
            let len = input(world.rank).part(offset, piece).len();
            let slot = |rank: usize| scratch.part(rank * piece, len);
            let collected = |rank| Blocks { send: input(rank).part(offset, piece), recv: slot(rank) };
            exchange((0..world.ranks).map(collected).collect())?;

            let operands = Vec::from_iter((0..world.ranks).map(|rank| *slot(rank)));
            let reduce = |output| kernel.launch(&Job::reduce(data_type, op, &operands, &[output]), task.stream);
            match description.pattern {
                Pattern::ScatteredReduction => {
                    reduce(task.recv.part(offset, len))?;
                    continue;
                }
                // From the last rank down, since each result replaces an operand that only the later ranks need.
                Pattern::Prefix => (0..world.ranks).rev().try_for_each(|rank| {
                    let before = &operands[..rank + task.prefix_len() - world.rank];
                    kernel.launch(&Job::prefix(data_type, op, before, slot(rank)), task.stream)
                })?,
                _ => reduce(slot(0))?,
            }
            let result = |rank| match description.pattern {
                Pattern::Prefix => slot(rank),
                _ if description.has_root() && rank != task.root => SpanMut::EMPTY,
                _ => slot(0),
            };
            let output = |rank: usize| task.recv.part(rank * share, share).part(offset, piece);
            exchange((0..world.ranks).map(|rank| Blocks { send: *result(rank), recv: output(rank) }).collect())?;
        }
        Ok(())
    }
}

impl Drop for Folds {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(cuda::release);
    }
}
