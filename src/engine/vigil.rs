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

pub(crate) struct Vigil<'a> {
    engine: &'a Engine,
    /// What the other thread is in, for the message.
    place: &'static str,
    clock: Deadline,
    /// The clock's reading at the last look for an interrupt.
    polled_at: Duration,
    headway: u64,
    /// The clock's reading when `headway` last changed.
    moved_at: Duration,
}

impl<'a> Vigil<'a> {
    pub fn new(engine: &'a Engine, place: &'static str) -> Self {
        let headway = engine.control.headway();
        Self {
            engine,
            place,
            clock: Deadline::never(os::now()),
            polled_at: Duration::ZERO,
            headway,
            moved_at: Duration::ZERO,
        }
    }

    /// Fails the communicator if the host program interrupts the wait, or the other thread has long got nowhere.
    pub fn look(&mut self) -> Result<()> {
        let control = &self.engine.control;
        let now = self.clock.waited(os::now());
        if now - self.polled_at >= Settings::INTERRUPT_PERIOD {
            self.polled_at = now;
            self.engine.fail_on_panic(|| control.check_interrupt()).map_err(|error| control.fail(error))?;
        }
        if control.headway() != self.headway {
            self.headway = control.headway();
            self.moved_at = now;
        }
        if now - self.moved_at <= 2 * control.settings.timeout + MARGIN {
            return Ok(());
        }
        let predicate = format_args!("is stuck in {}", self.place);
        Err(control.fail(Error::of_rank(ErrorKind::Timeout, control.world.rank, predicate)))
    }
}
