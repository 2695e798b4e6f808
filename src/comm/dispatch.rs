//! Sends each task to the CPU engine or to the device side.

use std::sync::atomic::AtomicBool;

use super::device::Device;
use super::hand_off::Guests;
use super::ledger::Ledger;
use super::position::ParentInfo;
use super::refusals::RefusedRequests;
use crate::engine::Engine;
use crate::executor::Executor;
use crate::operation::Task;
use crate::{Error, Result, cuda};

/// The state that a communicator shares with its views and its background requests.
///
/// The fields are dropped in the order written: guests and the device side go before the executor that they use.
pub(super) struct Dispatcher {
    pub(super) guests: Guests,
    /// The device side, or `None` if this rank names no device.
    pub(super) device: Option<Device>,
    pub(super) executor: Executor,
    pub(super) ledger: Ledger,
    pub(super) refusals: RefusedRequests,
    /// Why the backend was chosen, for people to read.
    pub(super) backend_reason: String,
    pub(super) parent_info: ParentInfo,
    /// Whether a thread is in a call that is made of other collectives.
    pub(super) is_composing: AtomicBool,
}

impl Dispatcher {
    #[inline(always)]
    pub fn engine(&self) -> &Engine {
        &self.executor.engine
    }

    /// Makes a user's call that consists of one task.
    #[inline(always)]
    pub fn call(&self, task: &Task<'_>) -> Result<()> {
        self.executor.call(
            task,
            task.operation.is_collective_with_data(),
            #[inline(always)]
            || self.run(task),
        )
    }

    /// Makes a user's call that consists of a group of tasks.
    pub fn call_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        let may_race = tasks.iter().any(|task| task.operation.is_collective_with_data());
        self.executor.call(&"group", may_race, || self.run_group(tasks))
    }

    /// Runs `task` as one step of a call that has begun already.
    #[inline(always)]
    pub fn run(&self, task: &Task<'_>) -> Result<()> {
        if task.on_device() { self.run_group(std::slice::from_ref(task)) } else { self.executor.run(task) }
    }

    /// Runs a group of `tasks` as one step of a call that has begun already.
    pub fn run_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        for task in tasks {
            self.admit_task(task)?;
        }
        match &self.device {
            Some(device) if tasks.iter().any(Task::on_device) => device.run(&self.executor, tasks),
            _ => self.executor.run_group(tasks),
        }
    }

    /// Checks that a call of several steps can run on buffers like those of `sample`. Asking before the first step lets
    /// the call be refused while the communicator is still usable.
    pub fn admit(&self, sample: &Task<'_>) -> Result<()> {
        self.admit_task(sample)?;
        if sample.on_device() {
            cuda::refuse_capture(sample.stream, "it takes steps on the host")?;
        }
        Ok(())
    }

    /// Checks that this communicator can take the device buffers of `task`, if it has any.
    fn admit_task(&self, task: &Task<'_>) -> Result<()> {
        if !task.on_device() {
            return Ok(());
        }
        let Some(device) = &self.device else {
            return Err(Error::argument("a buffer is on a device, but the communicator's Config names none"));
        };
        self.engine().check().map_err(|error| self.engine().turned_away(error, task))?;
        device.admit(task)
    }

    /// Waits until the device has done all that was enqueued.
    pub fn finish_device_work(&self) -> Result<()> {
        match &self.device {
            Some(device) => device.synchronize(self.engine()),
            None => Ok(()),
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.guests.close(&self.executor.engine.share_control());
        if let Some(device) = &self.device {
            device.close(&self.executor);
        }
    }
}
