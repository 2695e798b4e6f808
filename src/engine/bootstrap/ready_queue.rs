//! Tells the background thread which communicators have work, so that idle ones cost it nothing.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::reactor::TaskId;
use crate::engine::transport::MonitorWaker;
use crate::os::{Doorbell, lock};

/// The tasks that the background thread should advance. Each communicator is one task, and any thread may add it.
pub struct ReadyQueue {
    /// Wakes the background thread.
    pub(super) doorbell: Doorbell,
    state: Mutex<ReadyQueueState>,
}

#[derive(Default)]
struct ReadyQueueState {
    ready: BTreeSet<TaskId>,
    /// The last id that was given out. Ids start at 1, since the reactor keeps 0 for the thread's own loop.
    last_task: TaskId,
    /// Whether the thread will not look at `ready` again until the doorbell rings.
    is_asleep: bool,
}

/// A communicator's task on the background thread.
pub struct BackgroundTask {
    pub id: TaskId,
    /// Adds the task to the queue.
    pub nudge: MonitorWaker,
}

impl ReadyQueue {
    pub fn new(doorbell: Doorbell) -> Arc<Self> {
        Arc::new(Self { doorbell, state: Mutex::default() })
    }

    pub fn new_task(self: &Arc<Self>) -> BackgroundTask {
        let mut state = lock(&self.state);
        state.last_task += 1;
        let id = state.last_task;
        let queue = self.clone();
        BackgroundTask { id, nudge: Arc::new(move || queue.add(id)) }
    }

    fn add(&self, task: TaskId) {
        let mut state = lock(&self.state);
        state.ready.insert(task);
        let was_asleep = std::mem::take(&mut state.is_asleep);
        drop(state);
        if was_asleep {
            self.doorbell.ring();
        }
    }

    /// Empties the queue, for the background thread, which is therefore awake.
    pub fn take_ready(&self) -> BTreeSet<TaskId> {
        let mut state = lock(&self.state);
        state.is_asleep = false;
        std::mem::take(&mut state.ready)
    }

    /// Returns whether the queue is empty. If so the thread may sleep, because the next addition rings the doorbell.
    pub fn prepare_to_sleep(&self) -> bool {
        let mut state = lock(&self.state);
        state.is_asleep = state.ready.is_empty();
        state.is_asleep
    }
}
