//! Calls that are made of other collectives.

use super::Communicator;
use crate::Result;

impl Communicator {
    /// Runs `steps` as one call of the user's, so that no other thread's collective can come between them.
    ///
    /// Their view has `name` added to its label. So they pair only with the steps of the same call, and errors and
    /// statistics say which call they belong to.
    pub(super) fn composed<T>(&self, name: &str, steps: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let view = match self.account.label.text() {
            Some(label) => self.labelled(&format!("{label}: {name}")),
            None => self.labelled(name),
        };
        self.dispatcher.executor.call(&name, true, || steps(&view))
    }
}
