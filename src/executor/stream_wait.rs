//! The deadline of a wait for a rank's own stream.

use std::time::Duration;

use crate::config::Settings;
use crate::engine::Engine;
use crate::{Error, ErrorKind, Result};

/// Whether a wait for a copy with the caller's host memory may go on. No failure ends it, since the copy would outlast
/// the call.
pub(super) fn await_host_copy(engine: &Engine, waited: Duration) -> Result<()> {
    let timeout = engine.settings().timeout;
    if waited > timeout {
        let predicate = format_args!("waited {timeout:?} for earlier work on its CUDA stream");
        return Err(Error::of_rank(ErrorKind::Timeout, engine.world().rank, predicate));
    }
    Ok(())
}

/// Whether a wait for this rank's own stream may go on.
pub(crate) fn await_stream(engine: &Engine, waited: Duration) -> Result<()> {
    await_host_copy(engine, waited)?;
    // A copy takes less than this, so a call that others have finished is not failed for their later news.
    if waited > Settings::INTERRUPT_PERIOD {
        engine.check()?;
        engine.check_interrupt()?;
    }
    Ok(())
}
