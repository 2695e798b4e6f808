//! The operations that need device scratch, which run a window at a time so that the scratch stays bounded.
#![allow(unsafe_code)]

use crate::cuda::{self, Capture, Context, DeviceMemory, Event};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{Blocks, Operation, Pattern, Reduction, Task};
use crate::reduce::Pairing;
use crate::{Error, Result};

const SCRATCH_BYTES: usize = 8 << 20;
/// What CUDA aligns allocations to, and so what a kernel may expect of its operands.
const ALIGNMENT: usize = 256;

/// Runs one step in which this rank sends and receives the blocks listed for each rank, itself included.
pub(super) type Step<'a> = &'a dyn Fn(Vec<Blocks>) -> Result<()>;

/// Device memory that is made at first use.
#[derive(Default)]
pub(super) struct Scratch(Option<Made>);

struct Made {
    memory: DeviceMemory,
    last_use: Event,
}

impl Drop for Made {
    fn drop(&mut self) {
        // The stream may be destroyed with its work still to run. After an error the context runs nothing more.
        let _ = self.last_use.wait(&|_| Ok(()));
    }
}

impl Scratch {
    pub fn lend(&mut self, context: &Context, stream: Stream, work: impl FnOnce(SpanMut) -> Result<()>) -> Result<()> {
        let _ignoring = cuda::ignore_captures();
        let Made { memory, last_use } = match &mut self.0 {
            Some(made) => made,
            absent => absent
                .insert(Made { memory: DeviceMemory::new(context, SCRATCH_BYTES)?, last_use: Event::new(context)? }),
        };
        // SAFETY: the event keeps other streams off the memory, and it is freed only after that event.
        let memory = unsafe { memory.span() };
        if Capture::of(stream)?.is_some() {
            last_use.hold_back_at_launch(stream)?;
            return work(memory).and(last_use.record_at_launch(stream));
        }
        last_use.hold_back(stream)?;
        work(memory).and(last_use.record(stream))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(cuda::release);
    }
}

/// Whether `task` is an all-to-all in place, which NCCL lacks.
pub(super) fn is_swap(task: &Task<'_>) -> bool {
    task.operation == Operation::AllToAll && task.send == *task.recv
}

/// Each rank's part of the scratch.
pub(super) fn stride(task: &Task<'_>) -> usize {
    SCRATCH_BYTES / task.world.ranks / ALIGNMENT * ALIGNMENT
}

pub(super) fn admit_kernel(task: &Task<'_>) -> Result<()> {
    let (size, limit) = (task.call.unit().size, stride(task));
    if !task.is_wholly_on_device() {
        return Err(Error::argument("a kernel can reduce only device buffers"));
    }
    if size > limit {
        return Err(Error::argument(format_args!("an element of {size} bytes is over this world's limit of {limit}")));
    }
    Ok(())
}

pub(super) fn run(task: &Task<'_>, scratch: SpanMut, exchange: Step<'_>) -> Result<()> {
    let stride = stride(task);
    let slot = |rank: usize, len: usize| scratch.part(rank * stride, len);
    match task.reduction {
        Reduction::Kernel(kernel) => reduce(task, kernel, &slot, exchange),
        _ => swap(task, &slot, exchange),
    }
}

fn swap<'a>(task: &Task<'a>, slot: &dyn Fn(usize, usize) -> SpanMut<'a>, exchange: Step<'_>) -> Result<()> {
    let (world, piece) = (task.world, stride(task));
    for offset in (0..task.send.len() / world.ranks).step_by(piece) {
        let mut blocks = vec![Blocks::EMPTY; world.ranks];
        for peer in world.peers() {
            let recv = task.blocks(peer).recv.part(offset, piece);
            blocks[peer] = Blocks { send: *slot(peer, recv.len()), recv };
            cuda::copy(slot(peer, recv.len()), *recv, task.stream)?;
        }
        exchange(blocks)?;
    }
    Ok(())
}

/// Each rank collects every rank's operand for its own share, folds them in the fixed order, and hands out the result.
fn reduce<'a>(
    task: &Task<'a>,
    kernel: &dyn Fn(SpanMut, Span, usize, Stream) -> Result<()>,
    slot: &dyn Fn(usize, usize) -> SpanMut<'a>,
    exchange: Step<'_>,
) -> Result<()> {
    let (world, size) = (task.world, task.call.unit().size);
    let (piece, share) = (stride(task) / size * size, (task.send.len() / size).div_ceil(world.ranks) * size);
    let description = task.operation.describe();
    let scatters = description.pattern == Pattern::ScatteredReduction;
    let input = |rank| if scatters { task.blocks(rank).send } else { task.send.part(rank * share, share) };
    let longest = (0..world.ranks).map(|rank| input(rank).len()).max().unwrap_or(0);
    for offset in (0..longest).step_by(piece) {
        let len = input(world.rank).part(offset, piece).len();
        let operands = |rank| Blocks { send: input(rank).part(offset, piece), recv: slot(rank, len) };
        exchange((0..world.ranks).map(operands).collect())?;
        for &(left, right) in
            Pairing::new(world.ranks).levels().collect::<Vec<_>>().iter().flatten().filter(|_| len > 0)
        {
            kernel(slot(left, len), *slot(right, len), len / size, task.stream)?;
        }
        let results = |rank| Blocks {
            send: *slot(0, if !description.has_root() || rank == task.root { len } else { 0 }),
            recv: task.recv.part(rank * share, share).part(offset, piece),
        };
        match scatters {
            true => cuda::copy(task.recv.part(offset, len), *slot(0, len), task.stream)?,
            false => exchange((0..world.ranks).map(results).collect())?,
        }
    }
    Ok(())
}
