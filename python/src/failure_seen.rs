//! Remembers whether the user has learned that a communicator has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nccl_stub::{ErrorKind, Result};

/// Whether the user knows that the communicator has failed, so that leaving its `with` block need not say so again.
/// A communicator shares this flag with its views and its requests.
#[derive(Clone, Default)]
pub struct FailureSeen(Arc<AtomicBool>);

impl FailureSeen {
    pub fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Passes on an outcome that is about to reach the user, and sets the flag if it is an error. A refused argument
    /// does not count, since it leaves the communicator healthy.
    #[inline]
    pub fn note<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if error.kind() != ErrorKind::InvalidArgument {
                self.set();
            }
        })
    }
}
