//! The checks that end a wait for a rank's own stream. Each is given how long the wait has lasted.

use std::time::Duration;

use crate::config::Settings;
use crate::engine::Engine;
use crate::{Error, ErrorKind, Result};

/// Fails if a wait for a copy with the caller's host memory has timed out. The communicator's failure does not end such
/// a wait, since the copy would then outlast the call.
pub(super) fn await_host_copy(engine: &Engine, waited: Duration) -> Result<()> {
    let timeout = engine.settings().timeout;
    if waited > timeout {
        let predicate = format_args!("waited {timeout:?} for earlier work on its CUDA stream");
        return Err(Error::of_rank(ErrorKind::Timeout, engine.world().rank, predicate));
    }
    Ok(())
}

/// Fails if a wait for this rank's own stream has timed out or been interrupted, or the communicator has failed.
pub(crate) fn await_stream(engine: &Engine, waited: Duration) -> Result<()> {
    await_host_copy(engine, waited)?;
    // A copy takes less than this period, so a call that the peers have finished is not failed by what befalls them
    // later.
    if waited > Settings::INTERRUPT_PERIOD {
        engine.check()?;
        engine.check_interrupt()?;
    }
    Ok(())
}
