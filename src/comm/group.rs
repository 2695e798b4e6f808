//! Operations that run together.

use std::fmt;

use super::buffer::Guard;
use super::prepared::Prepared;
use super::{Communicator, Reducer};
use crate::operation::{Reduction, Task, World};
use crate::{Error, Op, Result};

/// Collects the operations of [`Communicator::group`]. Their buffers stay borrowed until it returns.
pub struct Group<'a> {
    comm: &'a Communicator,
    tasks: Vec<Task<'a>>,
    /// The guards of the tasks' buffers, kept until the group has run.
    guards: Vec<Box<dyn Guard + 'a>>,
}

impl Communicator {
    /// Runs the operations that `add` lists, together: the collectives in order, then all the sends and
    /// receives at once. If `add` fails, none is run. If it panics, the communicator fails too.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let next = (comm.rank() + 1) % comm.ranks();
    /// let previous = (comm.rank() + comm.ranks() - 1) % comm.ranks();
    /// let outbox = [comm.rank() as u64];
    /// let mut inbox = [0];
    /// comm.group(|group| {
    ///     group.send(&outbox, next)?;
    ///     group.recv(&mut inbox, previous)
    /// })?;
    /// assert_eq!(inbox, [previous as u64]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    ///
    /// A buffer must outlive the group:
    ///
    /// ```compile_fail,E0597
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new()).unwrap();
    /// comm.group(|group| {
    ///     let mut inbox = [0u8; 8];
    ///     group.recv(&mut inbox, 0)
    /// });
    /// ```
    ///
    /// A buffer that one operation writes cannot be given to another operation of the same group:
    ///
    /// ```compile_fail,E0502
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new()).unwrap();
    /// let mut data = [0u8; 8];
    /// let data = &mut data;
    /// comm.group(|group| {
    ///     group.recv(data, 0)?;
    ///     group.send(data, 0)
    /// });
    /// ```
    pub fn group<'a>(&'a self, add: impl FnOnce(&mut Group<'a>) -> Result<()>) -> Result<()> {
        let mut group = Group { comm: self, tasks: Vec::new(), guards: Vec::new() };
        self.dispatcher.engine().fail_on_panic(|| add(&mut group))?;
        // `add` can swap the group with another communicator's, whose tasks were checked for another world.
        if !std::ptr::eq(group.comm, self) {
            return Err(Error::argument("group: the group was exchanged for one of another communicator"));
        }
        let parts = group.tasks.iter().map(|task| (task.operation, task.bytes()));
        self.dispatcher.ledger.measure_parts(&self.account, "group", parts, || self.dispatcher.call_group(&group.tasks))
    }
}

impl<'a> Group<'a> {
    pub(super) fn world(&self) -> World {
        self.comm.world()
    }

    /// Adds a task to the group, with the communicator's label.
    pub(super) fn submit(&mut self, Prepared { mut task, guards }: Prepared<'a>) -> Result<()> {
        task.call = task.call.with_label(self.comm.account.label);
        self.tasks.push(task);
        self.guards.extend(guards.into_iter().flatten());
        Ok(())
    }

    /// Adds a task that reduces elements of type `T` with a built-in operator.
    pub(super) fn submit_reduction<T, R>(&mut self, mut prepared: Prepared<'a>, op: R) -> Result<()>
    where
        R: Reducer<T> + Into<Op>,
    {
        prepared.task.call = prepared.task.call.flattened(R::LANE);
        prepared.task.reduce_with(Reduction::BuiltIn(op.into()))?;
        self.submit(prepared)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tasks.iter().map(Task::to_string)).finish()
    }
}
