//! Bounded waits for a GPU, whose own waits have no deadline.

use std::sync::mpsc;
use std::time::Duration;
use std::{hint, mem};

use crate::memory::WaitCheck;
use crate::os;
use crate::protocol::Deadline;
use crate::{Error, Result};

/// A [`WaitCheck`] that lets a wait last for `limit`, and then ends it with the error that `overdue` makes.
pub(crate) fn within(limit: Duration, overdue: impl Fn() -> Error) -> impl Fn(Duration) -> Result<()> {
    move |waited| if waited < limit { Ok(()) } else { Err(overdue()) }
}

/// Asks `is_done` until it says yes: without a pause at first, then with naps that are a small fraction of
/// the time waited, so that they neither slow a short wait nor keep a core busy in a long one.
/// `check_wait` is asked before each nap, and its error ends the wait.
pub(crate) fn poll_until(check_wait: WaitCheck<'_>, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    const SPIN: Duration = Duration::from_micros(30);
    const YIELD: Duration = Duration::from_millis(2);
    const LONGEST_NAP: Duration = Duration::from_millis(4);
    if is_done()? {
        return Ok(());
    }
    let mut clock = Deadline::never(os::now());
    loop {
        let waited = clock.waited(os::now());
        if waited < SPIN {
            hint::spin_loop();
        } else if waited < YIELD {
            os::yield_or_nap();
        } else {
            check_wait(waited)?;
            os::sleep((waited / 64).min(LONGEST_NAP));
        }
        if is_done()? {
            return Ok(());
        }
    }
}

/// Drops something whose release waits for the whole device, on a thread that is left behind if the
/// device is stuck.
pub(crate) fn release(resource: impl Send + 'static) {
    const GRACE: Duration = Duration::from_secs(1);
    let (released, wait) = mpsc::channel::<()>();
    // If no thread can be started, the resource leaks with the closure.
    let resource = mem::ManuallyDrop::new(resource);
    let _ = os::spawn("nccl-stub-free", move || {
        drop(mem::ManuallyDrop::into_inner(resource));
        drop(released);
    });
    if wait.recv_timeout(GRACE) == Err(mpsc::RecvTimeoutError::Timeout) {
        crate::warning::warn("the GPU is still busy: its memory will be released when it finishes");
    }
}
