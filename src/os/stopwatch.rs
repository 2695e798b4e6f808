//! The clock by which waits reach their deadlines.

use std::time::{Duration, Instant};

/// Waiters read the clock several times in this long.
const LONGEST_GAP: Duration = Duration::from_millis(250);

/// Measures a wait, leaving out the time for which this process was suspended. A scheduler or Ctrl-Z suspends
/// a whole job at once, and its ranks must not wake up to blame each other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stopwatch {
    last_read: Instant,
    waited: Duration,
}

impl Default for Stopwatch {
    fn default() -> Self {
        Self::start()
    }
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last_read: super::now(), waited: Duration::ZERO }
    }

    pub fn read(&mut self) -> Duration {
        let now = super::now();
        self.waited += (now - std::mem::replace(&mut self.last_read, now)).min(LONGEST_GAP);
        self.waited
    }
}
