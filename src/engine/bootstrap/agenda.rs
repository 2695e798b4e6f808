//! Tells the background thread which communicators to look at, so that idle ones cost it nothing.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::reactor::TaskId;
use crate::engine::transport::Nudge;
use crate::os::{Doorbell, lock};

pub struct Agenda {
    pub doorbell: Doorbell,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    due: BTreeSet<TaskId>,
    last_task: TaskId,
    /// Whether the thread will not look at `due` again until the doorbell rings.
    is_asleep: bool,
}

/// A communicator's place on the agenda.
pub struct Seat {
    pub task: TaskId,
    pub nudge: Nudge,
}

impl Agenda {
    pub fn new(doorbell: Doorbell) -> Arc<Self> {
        Arc::new(Self { doorbell, state: Mutex::default() })
    }

    pub fn new_seat(self: &Arc<Self>) -> Seat {
        let mut state = lock(&self.state);
        state.last_task += 1;
        let task = state.last_task;
        let agenda = self.clone();
        Seat { task, nudge: Arc::new(move || agenda.add(task)) }
    }

    fn add(&self, task: TaskId) {
        let mut state = lock(&self.state);
        state.due.insert(task);
        let was_asleep = std::mem::take(&mut state.is_asleep);
        drop(state);
        if was_asleep {
            self.doorbell.ring();
        }
    }

    pub fn take_due(&self) -> BTreeSet<TaskId> {
        let mut state = lock(&self.state);
        state.is_asleep = false;
        std::mem::take(&mut state.due)
    }

    /// Says whether nothing is due, in which case the next addition rings the doorbell.
    pub fn may_sleep(&self) -> bool {
        let mut state = lock(&self.state);
        state.is_asleep = state.due.is_empty();
        state.is_asleep
    }
}
