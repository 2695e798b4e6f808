//! Calls that are made of other collectives.

use std::sync::atomic::Ordering::Relaxed;

use super::Communicator;
use crate::{Error, ErrorKind, Result};

impl Communicator {
    /// Runs `steps` on a view that has `name` added to its label. So they pair only with the steps of such a call, and
    /// errors and statistics say which call they belong to.
    ///
    /// The steps of two such calls could take turns without ever meeting, so two at once fail the communicator.
    pub(super) fn composed<T>(&self, name: &str, steps: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let engine = self.dispatcher.engine();
        // Relaxed: the flag guards no data.
        if self.ranks() > 1 && self.dispatcher.is_composing.swap(true, Relaxed) {
            engine.check()?;
            let predicate = "made collectives on one communicator from two threads at once, which the ranks may pair \
                wrongly: order the calls, or ask for all the columns in one";
            return Err(engine.fail_in(Error::of_rank(ErrorKind::Mismatch, self.rank(), predicate), Some(&name)));
        }
        scopeguard::defer!(self.dispatcher.is_composing.store(false, Relaxed));
        let view = match self.account.label.text() {
            Some(label) => self.labelled(&format!("{label}: {name}")),
            None => self.labelled(name),
        };
        engine.fail_on_panic(|| steps(&view))
    }
}
