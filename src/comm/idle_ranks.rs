//! Warns when the ranks of [`Communicator::local`](super::Communicator::local) wait for one that nothing is running.
//!
//! A pool with fewer threads than ranks never starts the last ranks, since the first ones wait for them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use crate::config::Settings;
use crate::engine::{Control, Engine};
use crate::os::{self, lock};
use crate::protocol::Deadline;
use crate::warning;

/// How long a rank may take to make its first call once another waits.
const FIRST_CALL_LIMIT: Duration = Duration::from_secs(5);

/// Looks once, some time after the first long wait, for a rank that has not made any call.
///
/// The flags are relaxed, since they guard no data.
pub(super) struct IdleRanks {
    /// Each rank's control state, once the engines exist.
    controls: OnceLock<Vec<Weak<Control>>>,
    /// Whether each rank has been in a long wait.
    has_waited: Vec<AtomicBool>,
    /// Whether some rank has looked for idle ranks already.
    has_looked: AtomicBool,
    /// When to look. The first long wait of any rank sets it.
    look_at: Mutex<Option<Deadline>>,
}

impl IdleRanks {
    pub fn new(ranks: usize) -> Arc<Self> {
        Arc::new(Self {
            controls: OnceLock::new(),
            has_waited: (0..ranks).map(|_| false.into()).collect(),
            has_looked: false.into(),
            look_at: Mutex::default(),
        })
    }

    /// Returns `settings` with an interrupt that never fires, but that tells this watcher of each long wait of `rank`.
    pub fn added_to(self: &Arc<Self>, settings: Settings, rank: usize) -> Settings {
        let idle = self.clone();
        settings.also_interrupted_by(move || {
            idle.note_wait(rank);
            false
        })
    }

    /// Gives the watcher the ranks' `engines`, which can only be made after their settings.
    pub fn watch(&self, engines: &[Engine]) {
        self.controls.get_or_init(|| engines.iter().map(|engine| Arc::downgrade(&engine.share_control())).collect());
    }

    fn note_wait(&self, rank: usize) {
        self.has_waited[rank].store(true, Ordering::Relaxed);
        let now = os::now();
        if self.has_looked.load(Ordering::Relaxed) {
            return;
        }
        let is_due = lock(&self.look_at).get_or_insert(Deadline::after(now, FIRST_CALL_LIMIT)).has_passed(now);
        if !is_due {
            return;
        }
        let another_was_first = self.has_looked.swap(true, Ordering::Relaxed);
        if !another_was_first {
            self.warn_of_idle_rank(rank);
        }
    }

    /// Whether `rank` still exists, but has neither made progress in a call nor waited in one.
    fn is_idle(&self, rank: usize, control: &Weak<Control>) -> bool {
        let has_progressed = control.upgrade().is_none_or(|control| control.progress_count() > 0);
        !has_progressed && !self.has_waited[rank].load(Ordering::Relaxed)
    }

    /// Warns of the first idle rank, if there is one. `rank` is the rank that has been waiting.
    fn warn_of_idle_rank(&self, rank: usize) {
        let Some(controls) = self.controls.get() else { return };
        debug_assert_eq!(controls.len(), self.has_waited.len());
        if let Some(idle) = (0..controls.len()).find(|&other| self.is_idle(other, &controls[other])) {
            let ranks = controls.len();
            warning::warn(format_args!(
                "rank {idle} of Communicator::local({ranks}) has made no call, and rank {rank} has waited {} s. All \
                 {ranks} ranks must run at once, so a pool with fewer threads never finishes: give each rank a thread",
                FIRST_CALL_LIMIT.as_secs()
            ));
        }
    }
}
