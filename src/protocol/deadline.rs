//! The one rule by which every wait reaches its deadline.

use std::time::{Duration, Instant};

use super::timers::Timers;

/// The end of a wait, by a clock that leaves out the time for which this process was suspended. A scheduler or Ctrl-Z
/// suspends a whole job at once, and its ranks must not wake up to blame each other.
///
/// A gap between two readings counts for no more than [`Timers::LONGEST_GAP`], so a deadline's owner must read it
/// more often than that. Each method that takes `now` is a reading.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    limit: Duration,
    waited: Duration,
    last_read: Instant,
}

impl Deadline {
    pub fn after(now: Instant, limit: Duration) -> Self {
        Self { limit, waited: Duration::ZERO, last_read: now }
    }

    /// A deadline that never passes, and serves only to tell how long the wait has lasted.
    pub fn never(now: Instant) -> Self {
        Self::after(now, Duration::MAX)
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// How long the wait has lasted, without the time for which the process was suspended.
    pub fn waited(&mut self, now: Instant) -> Duration {
        self.waited += now.saturating_duration_since(self.last_read).min(Timers::LONGEST_GAP);
        self.last_read = self.last_read.max(now);
        self.waited
    }

    pub fn left(&mut self, now: Instant) -> Duration {
        self.limit.saturating_sub(self.waited(now))
    }

    pub fn has_passed(&mut self, now: Instant) -> bool {
        self.left(now).is_zero()
    }

    pub fn restart(&mut self, now: Instant) {
        *self = Self::after(now, self.limit);
    }

    /// The latest time at which the owner should read the deadline again.
    pub fn next_reading(&self) -> Instant {
        self.last_read + self.limit.saturating_sub(self.waited).min(Timers::LONGEST_SLEEP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "an instant can only come from the clock")]
    fn a_suspension_does_not_count() {
        let start = Instant::now();
        let mut deadline = Deadline::after(start, Duration::from_secs(1));
        assert!(!deadline.has_passed(start + Duration::from_secs(3600)));
        let mut readings = 0;
        while !deadline.has_passed(deadline.next_reading()) {
            readings += 1;
        }
        assert_eq!(readings, 3);
    }
}
