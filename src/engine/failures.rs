//! How the layers above the engine fail a communicator, and learn of its failure.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::control::Control;
use super::rank::Engine;
use crate::{Error, Result};

impl Engine {
    /// Fails the communicator on every rank, unless it has failed already. Returns the first failure.
    pub fn fail(&self, error: Error) -> Error {
        self.control.fail(error)
    }

    /// Like [`fail`](Self::fail), for an error that has ended `operation`. See [`Control::fail_in`].
    pub fn fail_in(&self, error: Error, operation: Option<&dyn Display>) -> Error {
        self.control.fail_in(error, operation)
    }

    /// The error for an `operation` that `error` kept from starting. See [`Control::turned_away`].
    pub fn turned_away(&self, error: Error, operation: &dyn Display) -> Error {
        self.control.turned_away(error, operation)
    }

    /// The error that says that this rank gave up for `reason`. Making it fails nothing.
    pub fn aborted(&self, reason: &str) -> Error {
        self.control.aborted(reason)
    }

    /// Fails if the host program wants the current wait to end.
    pub fn check_interrupt(&self) -> Result<()> {
        self.control.check_interrupt()
    }

    /// Has `watcher` called with the first failure. See [`Control::on_failure`].
    pub fn on_failure(&self, watcher: impl Fn(&Error) + Send + Sync + 'static) {
        self.control.on_failure(watcher);
    }

    /// Tells the peers that this rank is done.
    pub fn leave(&self) {
        self.control.leave();
    }

    /// Ends this rank's calls as an abort does, but tells the peers only that the rank has left.
    pub fn leave_at_once(&self, reason: &str) {
        self.control.leave_at_once(reason);
    }

    /// A number that grows for as long as this rank's calls, or the calls that they wait behind, make progress.
    pub fn progress_count(&self) -> u64 {
        self.control.progress_count()
    }

    /// Names the rank that holds up this rank's present call. See [`Control::late_rank`].
    pub fn late_rank(&self, timeout: Duration) -> Option<Error> {
        self.control.late_rank(timeout)
    }

    /// The number that `rank` had in the join that this communicator comes from.
    pub fn original_rank(&self, rank: usize) -> usize {
        self.control.original_rank(rank)
    }

    /// A handle with which a watchdog, or another build of this crate, can watch and fail the communicator without
    /// keeping its links open.
    pub fn share_control(&self) -> Arc<Control> {
        self.control.clone()
    }
}
