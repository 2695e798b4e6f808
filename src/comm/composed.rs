//! Calls that are made of other collectives.

use std::sync::atomic::Ordering::Relaxed;

use super::Communicator;
use crate::{Error, ErrorKind, Result};

impl Communicator {
    /// Runs `steps`, which are the collectives of the call `name`, on a view that has `name` added to its label.
    ///
    /// The label makes the steps pair only with those of the same call on other ranks, and makes errors and statistics
    /// say which call a step belongs to.
    ///
    /// If two threads made composed calls at once, their steps could alternate without ever overlapping, and the
    /// executor's check for races would miss them. So a second composed call fails the communicator.
    pub(super) fn composed<T>(&self, name: &str, steps: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let engine = self.dispatcher.engine();
        // Relaxed: the flag guards no data.
        let is_racing = if self.ranks() > 1 { self.dispatcher.is_composing.swap(true, Relaxed) } else { false };
        if is_racing {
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
