//! Keeps a rank's recent schedules, so that a repeated call builds none.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Route, Schedule};
use crate::engine::topology::Topology;

/// How many schedules a rank keeps.
const MAX_CACHED: usize = 16;

/// One rank's topology, and the schedules that the rank used last.
pub struct Schedules {
    topology: Topology,
    rank: usize,
    /// The most recently used comes first.
    cached: RefCell<Vec<CachedSchedule>>,
}

struct CachedSchedule {
    route: Route,
    schedule: Arc<Schedule>,
}

impl Schedules {
    pub fn new(topology: Topology, rank: usize) -> Self {
        Self { topology, rank, cached: RefCell::default() }
    }

    #[inline(always)]
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// This rank's schedule for `route`. If it has to be built, it displaces the least recently used.
    pub fn get(&self, route: Route) -> Arc<Schedule> {
        let mut cached = self.cached.borrow_mut();
        if let Some(index) = cached.iter().position(|entry| entry.route == route) {
            cached[..=index].rotate_right(1);
        } else {
            cached.truncate(MAX_CACHED - 1);
            let schedule = Arc::new(Schedule::new(&self.topology, route, self.rank));
            cached.insert(0, CachedSchedule { route, schedule });
        }
        cached[0].schedule.clone()
    }
}
