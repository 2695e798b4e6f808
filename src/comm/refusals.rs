//! The errors of requests that left the communicator usable, kept until someone has seen them.

use std::sync::{Arc, Mutex};

use crate::os::lock;
use crate::{Error, Result};

/// Past this many, a refusal is not kept. [`RefusedRequests::report`] then fails with an earlier one.
const MAX_KEPT: usize = 1024;

/// A communicator's refused requests. `synchronize` reports those whose owners never took the outcome.
#[derive(Default)]
pub(super) struct RefusedRequests {
    kept: Mutex<Vec<Arc<RefusedRequest>>>,
}

/// One refusal, shared by the request and its communicator.
pub(super) struct RefusedRequest {
    /// The error, until the request's owner or `synchronize` has seen it.
    unseen: Mutex<Option<Error>>,
}

impl RefusedRequest {
    pub fn mark_seen(&self) {
        *lock(&self.unseen) = None;
    }
}

impl RefusedRequests {
    /// Keeps `error` to be reported, unless the refusal that this returns is marked as seen first.
    pub fn add(&self, error: Error) -> Arc<RefusedRequest> {
        let refusal = Arc::new(RefusedRequest { unseen: Mutex::new(Some(error)) });
        let mut kept = lock(&self.kept);
        kept.retain(|earlier| lock(&earlier.unseen).is_some());
        if kept.len() < MAX_KEPT {
            kept.push(refusal.clone());
        }
        refusal
    }

    /// Fails with the first refusal that nobody has seen, and forgets them all.
    pub fn report(&self) -> Result<()> {
        let kept = std::mem::take(&mut *lock(&self.kept));
        match kept.iter().find_map(|refusal| lock(&refusal.unseen).take()) {
            Some(error) => Err(error.context("a request that nobody has waited for was refused")),
            None => Ok(()),
        }
    }
}
