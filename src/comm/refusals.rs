//! The errors of requests that left the communicator usable, kept until someone has seen them.

use std::sync::{Arc, Mutex};

use crate::os::lock;
use crate::{Error, Result};

/// Past this many, a refusal is not kept. [`Refusals::report`] then fails with an earlier one.
const MAX_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Refusals(Mutex<Vec<Arc<Refusal>>>);

/// A request and its communicator share it. It is empty once the request's owner has had the outcome.
pub(super) struct Refusal(Mutex<Option<Error>>);

impl Refusal {
    pub fn mark_seen(&self) {
        *lock(&self.0) = None;
    }
}

impl Refusals {
    pub fn add(&self, error: Error) -> Arc<Refusal> {
        let refusal = Arc::new(Refusal(Mutex::new(Some(error))));
        let mut unseen = lock(&self.0);
        unseen.retain(|earlier| lock(&earlier.0).is_some());
        if unseen.len() < MAX_KEPT {
            unseen.push(refusal.clone());
        }
        refusal
    }

    /// Fails with the first refusal that nobody has seen, and forgets them all.
    pub fn report(&self) -> Result<()> {
        let kept = std::mem::take(&mut *lock(&self.0));
        match kept.iter().find_map(|refusal| lock(&refusal.0).take()) {
            Some(error) => Err(error.context("a request that nobody has waited for was refused")),
            None => Ok(()),
        }
    }
}
