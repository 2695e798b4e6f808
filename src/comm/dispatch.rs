//! Sends each task to the CPU engine or to the device side.

use std::sync::atomic::AtomicBool;

use super::device::Device;
use super::hand_off::Guests;
use super::ledger::Ledger;
use super::place::Heritage;
use super::refusals::Refusals;
use crate::engine::Engine;
use crate::executor::Executor;
use crate::operation::Task;
use crate::{Error, Result, cuda};

/// What a communicator and its background requests share. The fields are dropped in this order.
pub(super) struct Dispatcher {
    pub guests: Guests,
    /// `None` if this rank names no device.
    pub device: Option<Device>,
    pub executor: Executor,
    pub ledger: Ledger,
    pub refusals: Refusals,
    /// Why the backend is what it is.
    pub reason: String,
    pub heritage: Heritage,
    /// Whether a thread is in a call that is made of other collectives.
    pub is_composing: AtomicBool,
}

impl Dispatcher {
    #[inline(always)]
    pub fn engine(&self) -> &Engine {
        &self.executor.engine
    }

    /// Makes a call that is one task.
    #[inline(always)]
    pub fn call(&self, task: &Task<'_>) -> Result<()> {
        self.executor.call(
            task,
            task.operation.is_collective_with_data(),
            #[inline(always)]
            || self.run(task),
        )
    }

    /// Makes a call that is a group.
    pub fn call_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        let may_race = tasks.iter().any(|task| task.operation.is_collective_with_data());
        self.executor.call(&"group", may_race, || self.run_group(tasks))
    }

    /// Runs one step of a call.
    #[inline(always)]
    pub fn run(&self, task: &Task<'_>) -> Result<()> {
        if task.on_device() { self.run_group(std::slice::from_ref(task)) } else { self.executor.run(task) }
    }

    /// Runs a group that is one step of a call.
    pub fn run_group(&self, tasks: &[Task<'_>]) -> Result<()> {
        tasks.iter().try_for_each(|task| self.admit_task(task))?;
        match &self.device {
            Some(device) if tasks.iter().any(Task::on_device) => device.run(&self.executor, tasks),
            _ => self.executor.run_group(tasks),
        }
    }

    /// Refuses a call of several steps on buffers like those of `sample`, before the first is made.
    pub fn admit(&self, sample: &Task<'_>) -> Result<()> {
        self.admit_task(sample)?;
        if sample.on_device() { cuda::refuse_capture(sample.stream, "it takes steps on the host") } else { Ok(()) }
    }

    fn admit_task(&self, task: &Task<'_>) -> Result<()> {
        match &self.device {
            _ if !task.on_device() => Ok(()),
            Some(device) => {
                self.engine().check().map_err(|error| self.engine().turned_away(error, task))?;
                device.admit(task)
            }
            None => Err(Error::argument("a buffer is on a device, but the communicator's Config names none")),
        }
    }

    /// Waits until the device has done all that was enqueued.
    pub fn finish_device_work(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.synchronize(self.engine()))
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.guests.close(&self.executor.engine.share_control());
        self.device.iter().for_each(|device| device.close(&self.executor));
    }
}
