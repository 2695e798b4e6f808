//! Has the ranks compare the calls that NCCL carries, which NCCL does not do.
//!
//! The engine runs a [data-free copy](DataFreeCall) of each call, and finds a mismatch as it does in its own calls.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::session::Session;
use crate::Result;
use crate::cuda::Capture;
use crate::engine::Engine;
use crate::executor::{Executor, GatedPlan, JobOrder};
use crate::operation::{DataFreeCall, Task};

/// When the ranks compare a group.
pub(crate) enum CallComparison {
    /// There is no other rank, or the caller has compared the group.
    Needless,
    /// On the background thread, while NCCL works.
    Beside,
    /// When the stream gets there. With graphs, only the stream knows where a call comes among the replays.
    InStream(GatedPlan),
    /// On the caller's thread, before NCCL is given anything.
    First,
}

impl CallComparison {
    /// Chooses when `tasks` are compared. It refuses a capture that cannot be made.
    pub(super) fn of(executor: &Executor, session: &Session, tasks: &[Task<'_>]) -> Result<Self> {
        if executor.graphs().is_some() || Capture::of(tasks[0].stream)?.is_some() {
            let data_free = Vec::from_iter(tasks.iter().map(|task| {
                let mut copy = DataFreeCall::of(task).task();
                copy.stream = task.stream;
                copy
            }));
            return Ok(executor.plan(&data_free, &[])?.map_or(Self::First, Self::InStream));
        }
        if executor.engine.world().ranks == 1 {
            return Ok(Self::Needless);
        }
        // Where NCCL writes straight into a peer's buffer, a mismatch could overrun it.
        let comes_first = executor.queue.is_current() || session.abilities.writes_directly;
        Ok(if comes_first { Self::First } else { Self::Beside })
    }

    /// Compares `tasks`, which `launch` gives to NCCL.
    pub(super) fn around(
        self,
        executor: &Executor,
        tasks: &[Task<'_>],
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Needless => {}
            Self::InStream(plan) => return executor.enqueue(plan, launch),
            Self::First => {
                executor.catch_up()?;
                compare(&executor.engine, &Vec::from_iter(tasks.iter().map(DataFreeCall::of)))?;
            }
            Self::Beside => {
                let engine = executor.engine.clone();
                let calls = Vec::from_iter(tasks.iter().map(DataFreeCall::of));
                executor.queue.start()?;
                executor.queue.push(JobOrder::Overtakable, move || {
                    // An error or a panic has failed the communicator, which is where it is read.
                    let _ = catch_unwind(AssertUnwindSafe(move || compare(&engine, &calls)));
                    None
                });
            }
        }
        launch()
    }
}

/// Runs `calls` on the engine as one group, which fails if a peer has made other calls.
fn compare(engine: &Engine, calls: &[DataFreeCall]) -> Result<()> {
    engine.run_group(&Vec::from_iter(calls.iter().map(DataFreeCall::task)), None)
}
