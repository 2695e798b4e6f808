//! Bounds a wait for another thread of this same rank.
//!
//! That thread's own waits have deadlines, but the caller's code that it runs has none.

use std::time::Duration;

use super::Engine;
use crate::config::Settings;
use crate::protocol::Deadline;
use crate::{Error, ErrorKind, Result, os};

/// Added to twice the timeout, so that the other thread's own deadline, which can name a peer, always comes first.
const MARGIN: Duration = Duration::from_secs(5);

/// Watches for the other thread to stall. The waiting thread calls [`check`](Self::check) between its naps.
pub(crate) struct StallWatch<'a> {
    engine: &'a Engine,
    /// What the other thread is in, for the error's message.
    place: &'static str,
    /// Tells how long the wait has lasted. The times below are its readings.
    clock: Deadline,
    /// When the host program was last asked for an interrupt.
    polled_at: Duration,
    /// [`Engine::progress_count`] as it was last seen.
    progress: u64,
    /// When `progress` last changed.
    moved_at: Duration,
}

impl<'a> StallWatch<'a> {
    pub fn new(engine: &'a Engine, place: &'static str) -> Self {
        Self {
            engine,
            place,
            progress: engine.progress_count(),
            clock: Deadline::never(os::now()),
            polled_at: Duration::ZERO,
            moved_at: Duration::ZERO,
        }
    }

    /// Fails the communicator if the host program interrupts the wait, or the other thread has long made no progress.
    pub fn check(&mut self) -> Result<()> {
        let engine = self.engine;
        let now = self.clock.waited(os::now());
        debug_assert!(now >= self.polled_at && now >= self.moved_at);
        if now - self.polled_at >= Settings::INTERRUPT_PERIOD {
            self.polled_at = now;
            // Asking for an interrupt runs the host program's code, which may panic.
            if let Err(error) = engine.fail_on_panic(|| engine.check_interrupt()) {
                return Err(engine.fail(error));
            }
        }
        let progress = engine.progress_count();
        if progress != self.progress {
            self.progress = progress;
            self.moved_at = now;
        }
        if now - self.moved_at <= 2 * engine.settings().timeout + MARGIN {
            return Ok(());
        }
        let predicate = format_args!("is stuck in {}", self.place);
        Err(engine.fail(Error::of_rank(ErrorKind::Timeout, engine.world().rank, predicate)))
    }
}
