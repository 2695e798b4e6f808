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
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct IdleRanks {
    controls: OnceLock<Vec<Weak<Control>>>,
    /// Whether each rank has been in a long wait. Relaxed, as is the next, since neither guards any data.
    has_waited: Vec<AtomicBool>,
    has_looked: AtomicBool,
    since_first_wait: Mutex<Option<Deadline>>,
}

impl IdleRanks {
    pub fn new(ranks: usize) -> Arc<Self> {
        Arc::new(Self {
            controls: OnceLock::new(),
            has_waited: (0..ranks).map(|_| false.into()).collect(),
            has_looked: false.into(),
            since_first_wait: Mutex::default(),
        })
    }

    /// `settings`, with which the waits of `rank` look out for idle ranks.
    pub fn added_to(self: &Arc<Self>, settings: Settings, rank: usize) -> Settings {
        let idle = self.clone();
        settings.also_interrupted_by(move || {
            idle.note_wait(rank);
            false
        })
    }

    pub fn watch(&self, engines: &[Engine]) {
        self.controls.get_or_init(|| engines.iter().map(|engine| Arc::downgrade(&engine.share_control())).collect());
    }

    fn note_wait(&self, rank: usize) {
        self.has_waited[rank].store(true, Ordering::Relaxed);
        let now = os::now();
        if self.has_looked.load(Ordering::Relaxed)
            || !lock(&self.since_first_wait).get_or_insert(Deadline::after(now, PATIENCE)).has_passed(now)
            || self.has_looked.swap(true, Ordering::Relaxed)
        {
            return;
        }
        let Some(controls) = self.controls.get() else { return };
        let is_idle = |&other: &usize| {
            let has_made_headway = controls[other].upgrade().is_none_or(|control| control.headway() > 0);
            !has_made_headway && !self.has_waited[other].load(Ordering::Relaxed)
        };
        if let Some(idle) = (0..controls.len()).find(is_idle) {
            let ranks = controls.len();
            warning::warn(format_args!(
                "rank {idle} of Communicator::local({ranks}) has made no call, and rank {rank} has waited {} s. All \
                 {ranks} ranks must run at once, so a pool with fewer threads never finishes: give each rank a thread",
                PATIENCE.as_secs()
            ));
        }
    }
}
