//! Polls the engine's futures on the calling thread. There is no runtime.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::wait::YIELDING;
use crate::{Result, os};

/// A nap is this many times shorter than the wait so far, so it delays the end of the wait only a little.
const WAIT_PER_NAP: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// Runs an operation on an endpoint that is not cooperative. Such an operation waits inside its poll.
#[inline]
pub fn block_on<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    loop {
        if let Poll::Ready(output) = operation.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}

/// A waker that only records that some operation has asked to be polled again at once.
struct FlagWaker {
    is_woken: AtomicBool,
}

impl Wake for FlagWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Relaxed);
    }
}

/// Runs operations on several cooperative endpoints to their ends, and returns the first error.
pub fn drive_together(mut operations: Vec<Pin<Box<dyn Future<Output = Result<()>> + '_>>>) -> Result<()> {
    let flag = Arc::new(FlagWaker { is_woken: AtomicBool::new(false) });
    let waker = Waker::from(flag.clone());
    let mut outcome = Ok(());
    let mut nap = Duration::ZERO;
    loop {
        operations.retain_mut(|operation| match operation.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => {
                if outcome.is_ok() {
                    outcome = result;
                }
                false
            }
            Poll::Pending => true,
        });
        if operations.is_empty() {
            return outcome;
        }
        let is_woken = flag.is_woken.swap(false, Ordering::Relaxed);
        if is_woken {
            nap = Duration::ZERO;
            os::yield_or_nap();
        } else {
            // No one wakeup serves all the endpoints, so a long wait naps. It has lasted for `YIELDING` at the first
            // nap, and each nap adds to its length.
            nap = (nap + nap / WAIT_PER_NAP).clamp(YIELDING / WAIT_PER_NAP, LONGEST_NAP);
            os::sleep(nap);
        }
    }
}
