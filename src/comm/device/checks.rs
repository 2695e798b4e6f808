//! Has the ranks compare the calls that NCCL carries, which NCCL does not do.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::session::Session;
use crate::Result;
use crate::cuda::Capture;
use crate::executor::{Executor, Order, Plan};
use crate::operation::{DataFreeCall, Task};

/// When the ranks compare a group.
pub(crate) enum Check {
    /// There is no other rank, or the caller has compared it.
    Needless,
    /// On the background thread, while NCCL works.
    Beside,
    /// When the stream gets there. With graphs, only the stream knows where a call comes among the replays.
    InStream(Plan),
    /// On the caller's thread, before NCCL is given anything.
    First,
}

impl Check {
    pub(super) fn of(executor: &Executor, session: &Session, tasks: &[Task<'_>]) -> Result<Self> {
        if executor.graphs().is_some() || Capture::of(tasks[0].stream)?.is_some() {
            let mut shadows = Vec::from_iter(tasks.iter().map(|task| DataFreeCall::of(task).task()));
            shadows.iter_mut().zip(tasks).for_each(|(shadow, task)| shadow.stream = task.stream);
            return Ok(executor.plan(&shadows, &[])?.map_or(Self::First, Self::InStream));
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
        let comparison = || {
            let engine = executor.engine.clone();
            let shadows = Vec::from_iter(tasks.iter().map(DataFreeCall::of));
            move || engine.run_group(&Vec::from_iter(shadows.iter().map(DataFreeCall::task)), None)
        };
        match self {
            Self::Needless => {}
            Self::InStream(plan) => return executor.enqueue(plan, launch),
            Self::First => executor.catch_up().and_then(|()| comparison()())?,
            Self::Beside => {
                let compare = AssertUnwindSafe(comparison());
                executor.queue.start()?;
                // An error or a panic has failed the communicator, which is where it is read.
                executor.queue.push(Order::Overtakable, move || catch_unwind(compare).ok().and(None));
            }
        }
        launch()
    }
}
