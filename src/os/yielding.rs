//! Finds out whether yielding the processor pays.
//!
//! On an idle host a yield returns at once, and saves the tens of microseconds that waking a sleeper takes. On a busy
//! host it gives a whole time slice away, where a sleeper would be woken as soon as its message came.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{lock, now, sleep, yield_now};

/// A yield that lasts this long has given a time slice away. With two cores or more, Linux's slices are 1.4 ms or
/// longer, and end at the next tick. Shorter absences are mostly the work of other ranks.
const SLICE: Duration = Duration::from_micros(1500);
/// Ranks that outnumber the cores lose a slice to each other now and then, among many yields that pay. Only two within
/// this many yields show a busy host.
const STREAK: u32 = 8;
/// The first pause is this many times as long as the yield that lost a slice.
const FIRST_PAUSE: u32 = 2;
/// No pause is more than this many times as long as that yield.
const LONGEST_PAUSE: u32 = 128;
/// Each pause is this many times as long as the last, while the host stays busy.
const GROWTH: u32 = 8;
/// The host is still busy if another slice is lost soon after a pause: within this many times the slice's length.
const SOON: u32 = 32;
/// No pause is longer than this, so a host that has become idle is noticed within this time.
const LIMIT: Duration = Duration::from_secs(1);

/// Yields on behalf of one rank or thread, and remembers how that went.
#[derive(Debug, Default)]
pub(crate) struct Yielding(Mutex<History>);

#[derive(Debug, Default)]
struct History {
    last_pause: Option<Pause>,
    /// How many more yields may pass before a lost slice counts as a lone one.
    suspicion: u32,
}

/// A time in which waits sleep and do not yield.
#[derive(Clone, Copy, Debug)]
struct Pause {
    length: Duration,
    end: Instant,
}

impl Yielding {
    /// Yields, unless that has not paid of late. Returns whether it did.
    pub fn try_yield(&self) -> bool {
        let began = now();
        if lock(&self.0).last_pause.is_some_and(|pause| began < pause.end) {
            return false;
        }
        yield_now();
        lock(&self.0).record(began, now());
        true
    }
}

/// Lets other threads run for a moment, in a wait that no peer can end with a wakeup. On a busy host it takes the
/// shortest nap, from which the scheduler returns sooner than from a yield.
pub(crate) fn yield_or_nap() {
    thread_local!(static YIELDING: Yielding = Yielding::default());
    if !YIELDING.with(Yielding::try_yield) {
        sleep(Duration::from_micros(1));
    }
}

impl History {
    /// Takes in one yield, and starts a pause if it is the second of a streak to lose a slice.
    fn record(&mut self, began: Instant, ended: Instant) {
        if ended - began < SLICE {
            self.suspicion = self.suspicion.saturating_sub(1);
            return;
        }
        if self.suspicion > 0 {
            self.last_pause = Some(Pause::after_lost_slice(self.last_pause, began, ended));
        }
        self.suspicion = STREAK;
    }
}

impl Pause {
    fn after_lost_slice(last: Option<Self>, began: Instant, ended: Instant) -> Self {
        let lost = ended - began;
        let length = match last {
            Some(last) if began < last.end + SOON * lost => (GROWTH * last.length).min(LONGEST_PAUSE * lost),
            _ => FIRST_PAUSE * lost,
        };
        let length = length.min(LIMIT);
        Self { length, end: ended + length }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOST: Duration = Duration::from_millis(3);

    /// The pauses of a rank that loses a slice `gap` after each pause has ended.
    fn pauses(gap: Duration) -> [Duration; 6] {
        let mut last = None::<Pause>;
        std::array::from_fn(|_| {
            let began = last.map_or_else(Instant::now, |pause| pause.end + gap);
            last.insert(Pause::after_lost_slice(last, began, began + LOST)).length
        })
    }

    #[test]
    fn a_busy_host_soon_loses_under_a_hundredth_to_yields() {
        assert!(pauses(Duration::from_millis(1))[2..].iter().all(|&pause| pause > 100 * LOST));
    }

    #[test]
    fn a_rare_long_yield_on_an_idle_host_is_soon_forgotten() {
        assert_eq!(pauses(Duration::from_secs(1)), [2 * LOST; 6]);
    }

    #[test]
    fn slices_that_are_lost_among_many_quick_yields_start_no_pause() {
        let start = Instant::now();
        for (quick_yields, pauses) in [(STREAK, false), (STREAK - 1, true)] {
            let mut history = History::default();
            history.record(start, start + LOST);
            (0..quick_yields).for_each(|_| history.record(start, start));
            history.record(start, start + LOST);
            assert_eq!(history.last_pause.is_some(), pauses);
        }
    }

    #[test]
    fn a_paused_rank_does_not_yield() {
        let pause = Pause { length: LIMIT, end: Instant::now() + Duration::from_secs(3600) };
        assert!(!Yielding(Mutex::new(History { last_pause: Some(pause), suspicion: 0 })).try_yield());
        assert!(Yielding::default().try_yield());
    }
}
