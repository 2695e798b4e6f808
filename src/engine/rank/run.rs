//! Runs a rank's tasks: checks each, takes a turn with the endpoint, numbers the collectives, and records how they end.

use std::sync::atomic::Ordering;

use bytemuck::Pod;
use scopeguard::ScopeGuard;

use super::Engine;
use crate::engine::algorithm;
use crate::engine::endpoint::{self, BufferSupply, Caller, Endpoint, QueuedCalls, block_on};
use crate::engine::stall_watch::StallWatch;
use crate::memory::SpanMut;
use crate::operation::{self, Call, Operation, Reduction, Task, Unit};
use crate::os::{Exclusive, Turn, reentry};
use crate::protocol::UNNUMBERED;
use crate::{Error, Result};

/// Single tasks.
impl Engine {
    /// Runs one task to its end. Its spans are in host memory.
    pub fn run(&self, task: &Task<'_>) -> Result<()> {
        if task.is_point_to_point() {
            return self.run_group(std::slice::from_ref(task), None);
        }
        self.admit(task)?;
        let stamped = self.stamped(task);
        let task = stamped.as_deref().unwrap_or(task);
        let mut turn = self.take_turn(Caller::Alone(None)).map_err(|error| self.control.turned_away(error, task))?;
        let endpoint = &mut *turn;
        // A panic must fail the communicator before the turn ends, or the next call would find the links in mid-message.
        self.fail_on_panic(
            #[inline(always)]
            || {
                endpoint.number = self.control.enter();
                let outcome = algorithm::run(endpoint, task);
                self.conclude(endpoint.number, task, outcome)
            },
        )
    }

    /// Returns when every rank has made `call`.
    pub fn agree(&self, call: Call) -> Result<()> {
        self.run(&Task::barrier(self.world(), call))
    }

    /// Gathers every rank's `own` value, as a step of `operation`.
    pub fn all_gather<T: Pod>(&self, operation: Operation, own: T) -> Result<Vec<T>> {
        let mut all = vec![own; self.world().ranks];
        let task = Task::in_place(operation, self.world(), Unit::of::<T>(), SpanMut::of(&mut all), 0)?;
        self.run(&task)?;
        Ok(all)
    }

    /// Counts a call that this rank will never make, though its peers may. Every later task shows the count, so a peer
    /// that is still in the abandoned call finds a mismatch, and cannot pair that call with this rank's next.
    pub fn abandon_call(&self) {
        // Relaxed: the executor orders this among the calls.
        self.abandoned.fetch_add(1, Ordering::Relaxed);
    }

    /// A copy of `task` that shows how many calls this rank has abandoned, or `None` if it has abandoned none.
    #[inline(always)]
    fn stamped<'a>(&self, task: &Task<'a>) -> Option<Box<Task<'a>>> {
        match self.abandoned.load(Ordering::Relaxed) {
            0 => None,
            calls => Some(task.after_abandoning(calls)),
        }
    }

    /// Refuses, before anything is sent, a task that this engine cannot run.
    #[inline(always)]
    fn admit(&self, task: &Task<'_>) -> Result<()> {
        let size = task.call.unit().size;
        // A closure is given whole elements, so each must fit in one message.
        if let Reduction::Closure(_) = task.reduction
            && size > self.piece
        {
            let operation = task.operation;
            let limit = self.piece;
            return Err(Error::argument(format_args!(
                "{operation}: an element of {size} bytes is over this world's limit of {limit}"
            )));
        }
        if let Reduction::Kernel(_) = task.reduction {
            return Err(Error::argument(format_args!("{}: a kernel can reduce only device buffers", task.operation)));
        }
        Ok(())
    }

    /// Records that the collective with this `number` has finished, or fails the communicator with its error.
    #[inline]
    fn conclude(&self, number: u64, task: &Task<'_>, outcome: Result<()>) -> Result<()> {
        match outcome {
            Ok(()) => {
                self.control.complete(number);
                Ok(())
            }
            Err(error) => Err(self.control.fail_in(error, Some(task))),
        }
    }
}

/// Groups of tasks.
impl Engine {
    /// Runs the collectives among `tasks` in order, and then all the sends and receives at once. If a task is refused,
    /// none is run.
    pub fn run_group(&self, tasks: &[Task<'_>], others: Option<&dyn QueuedCalls>) -> Result<()> {
        block_on(self.advance(tasks, Caller::Alone(others), None))
    }

    /// Like [`run_group`](Self::run_group), as a part of a longer operation. The future is pending only for a cooperative
    /// `caller`. For any other it waits inside its first poll.
    pub async fn advance(
        &self,
        tasks: &[Task<'_>],
        caller: Caller<'_>,
        supply: Option<&dyn BufferSupply>,
    ) -> Result<()> {
        self.admit_group(tasks)?;
        let turn = match self.take_turn_for(tasks, caller) {
            Ok(turn) => turn,
            Err(error) => return Err(self.group_turned_away(error, tasks)),
        };
        self.run_admitted_group(turn, tasks, caller, supply).await
    }

    /// Refuses, before anything is sent, a group that this engine cannot run.
    pub fn admit_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        for task in tasks {
            self.admit(task)?;
        }
        // This refuses a send to this rank itself that has no matching receive, and the reverse.
        operation::sends_to_self(tasks)?;
        Ok(())
    }

    /// Drives several ranks on one thread.
    #[cfg(test)]
    pub(in crate::engine) fn run_together(groups: &mut [(&Self, &[Task<'_>])]) -> Result<()> {
        let operations =
            groups.iter().map(|(engine, tasks)| Box::pin(engine.advance(tasks, Caller::Cooperative, None)) as _);
        endpoint::drive_together(operations.collect())
    }

    /// The error for a group that `error` kept from starting. It goes by the name of the group's first task.
    fn group_turned_away(&self, error: Error, tasks: &[Task<'_>]) -> Error {
        match tasks.first() {
            Some(first) => self.control.turned_away(error, first),
            None => error,
        }
    }

    /// Runs a group, which has a `turn` if any of its tasks is a collective.
    ///
    /// A group may span several communicators. A panic in another of them drops this future unfinished, which fails this
    /// communicator too.
    async fn run_admitted_group(
        &self,
        mut turn: Option<Turn<'_, Endpoint>>,
        tasks: &[Task<'_>],
        caller: Caller<'_>,
        supply: Option<&dyn BufferSupply>,
    ) -> Result<()> {
        debug_assert_eq!(turn.is_none(), tasks.iter().all(Task::is_point_to_point));
        // Unless a call has been abandoned, this stops at the first task and allocates nothing.
        let stamped: Option<Vec<_>> = tasks.iter().map(|task| self.stamped(task).map(|task| *task)).collect();
        let tasks = stamped.as_deref().unwrap_or(tasks);
        let guard = self.panic_guard();
        // The block keeps an early return from passing the guard, which must then be disarmed.
        let run = async {
            if let Some(endpoint) = &mut turn {
                for task in tasks.iter().filter(|task| !task.is_point_to_point()) {
                    endpoint.number = self.control.enter();
                    let outcome = algorithm::collective(endpoint, task).await;
                    self.conclude(endpoint.number, task, outcome)?;
                }
            }
            let Some(first) = tasks.iter().find(|task| task.is_point_to_point()) else { return Ok(()) };
            // Other threads' collectives can go on beside the sends and receives.
            turn = None;
            let outcome = endpoint::transfer(&self.control, &self.pipes, supply, tasks, caller).await;
            outcome.map_err(|error| self.control.fail_in(error, Some(first)))
        };
        let outcome = run.await;
        ScopeGuard::into_inner(guard);
        outcome
    }
}

/// Taking turns among this rank's threads.
impl Engine {
    /// Takes the turn with the endpoint, unless `tasks` are all sends and receives, which need none.
    fn take_turn_for(&self, tasks: &[Task<'_>], caller: Caller<'_>) -> Result<Option<Turn<'_, Endpoint>>> {
        if tasks.iter().all(Task::is_point_to_point) {
            self.check()?;
            self.refuse_reentry()?;
            return Ok(None);
        }
        self.take_turn(caller).map(Some)
    }

    #[inline(always)]
    fn take_turn(&self, caller: Caller<'_>) -> Result<Turn<'_, Endpoint>> {
        if self.is_inherited() {
            self.check()?;
        }
        if self.control.is_thread_waiting() {
            return Err(reentry());
        }
        let mut endpoint = self.await_turn(&self.endpoint)?;
        // This check must follow the wait: the last holder may have failed, and left a message of its call on a link.
        self.control.check(UNNUMBERED)?;
        endpoint.is_cooperative = matches!(caller, Caller::Cooperative);
        Ok(endpoint)
    }

    /// Fails if this thread is inside a call already, as it is in a reduction's closure or in a signal handler.
    pub fn refuse_reentry(&self) -> Result<()> {
        if self.control.is_thread_waiting() { Err(reentry()) } else { self.endpoint.refuse_reentry() }
    }

    /// Waits until no other thread of this rank holds `lock`. A failure, an interrupt or the deadline ends the wait.
    #[inline(always)]
    pub fn await_turn<'a, T>(&self, lock: &'a Exclusive<T>) -> Result<Turn<'a, T>> {
        // The watch reads the clock, so it is made only if there is a wait.
        let mut watch = None;
        lock.take_turn(|| {
            self.check()?;
            watch.get_or_insert_with(|| StallWatch::new(self, "another thread's call")).check()
        })
    }

    #[cfg(test)]
    pub(in crate::engine) fn endpoint(&self) -> Turn<'_, Endpoint> {
        self.endpoint.take_turn(|| Ok(())).unwrap()
    }
}
