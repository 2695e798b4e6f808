//! Sends each task to the CPU engine or to the device side, after whatever runs in the background.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::device::Device;
use super::worker::{Job, Worker, await_background};
use crate::engine::Engine;
use crate::operation::Task;
use crate::{Error, Result};

/// How far the host may run ahead of the checks on its NCCL calls.
const MAX_UNCHECKED_CALLS: usize = 1024;

/// What a communicator and its background requests share. The fields are dropped in this order.
pub(super) struct Shared {
    /// `None` if this rank names no device.
    pub device: Option<Device>,
    pub worker: Worker,
    /// How many of the worker's jobs are requests. The others check calls that NCCL carries.
    pub requests: Arc<AtomicUsize>,
    pub engine: Arc<Engine>,
    /// Why the backend is what it is.
    pub reason: String,
}

impl Shared {
    #[inline(always)]
    pub fn run(&self, task: &mut Task<'_>) -> Result<()> {
        if task.on_device() {
            return self.run_group(std::slice::from_mut(task));
        }
        self.catch_up()?;
        self.engine.run(task)
    }

    pub fn run_group(&self, tasks: &mut [Task<'_>]) -> Result<()> {
        tasks.iter().try_for_each(|task| self.admit(task))?;
        match &self.device {
            Some(device) if tasks.iter().any(Task::on_device) => device.run(self, tasks),
            _ => self.run_on_cpu(tasks),
        }
    }

    pub fn run_on_cpu(&self, tasks: &mut [Task<'_>]) -> Result<()> {
        self.catch_up()?;
        Engine::run_together(&mut [(&self.engine, tasks)])
    }

    pub fn admit(&self, task: &Task<'_>) -> Result<()> {
        match &self.device {
            _ if !task.on_device() => Ok(()),
            Some(device) => {
                self.engine.check().map_err(|error| self.engine.control.turned_away(error, task))?;
                device.admit(task)
            }
            None => Err(Error::argument("a buffer is on a device, but the communicator's Config names none")),
        }
    }

    /// Waits for the background jobs, so that ranks make their calls in the order that the caller did.
    #[inline]
    pub fn catch_up(&self) -> Result<()> {
        if self.worker.is_drained() {
            return Ok(());
        }
        self.engine.check()?;
        // A request that is busy with the caller's own code would not notice an abort.
        let is_over = |timeout| self.worker.drain_within(timeout) || self.engine.check().is_err();
        await_background(&self.engine.control, is_over)?;
        if self.worker.is_drained() { Ok(()) } else { self.engine.check() }
    }

    /// Like [`catch_up`](Self::catch_up), for a call that need not wait for the checks on earlier ones.
    pub fn await_requests(&self) -> Result<()> {
        // Acquire: pairs with the end of the last request.
        let may_overtake = self.requests.load(Ordering::Acquire) == 0 && self.worker.pending() < MAX_UNCHECKED_CALLS;
        if may_overtake { Ok(()) } else { self.catch_up() }
    }

    pub fn push_request(&self, job: Job) {
        let requests = self.requests.clone();
        requests.fetch_add(1, Ordering::Relaxed);
        self.worker.push(Box::new(move || {
            let sequel = job();
            requests.fetch_sub(1, Ordering::Release);
            sequel
        }));
    }

    /// Waits until the device has done all that was enqueued.
    pub fn finish_device_work(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.synchronize(self))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.device.iter().for_each(|device| device.close(self));
    }
}
