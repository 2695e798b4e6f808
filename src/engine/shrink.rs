//! Goes on with the ranks that survive a failure, by the protocol of `docs/membership.md`.

use std::sync::atomic::Ordering;

use scopeguard::ScopeGuard;

use super::bootstrap::{Connected, Network};
use super::rank::Engine;
use crate::protocol::forming::{Quorum, Survivors};
use crate::{Error, Result, os};

impl Engine {
    /// Fails this communicator if it has not failed, and returns a communicator of the ranks that call this too.
    pub fn shrink(&self) -> Result<Self> {
        self.shrink_or_keep(None)
    }

    /// Like [`shrink`](Self::shrink), but the ranks keep `proposal` unless one of them is excluded. Each rank has
    /// connected the proposal already.
    pub(super) fn shrink_or_keep(&self, proposal: Option<Network>) -> Result<Self> {
        if self.is_inherited() {
            self.check()?;
        }
        let had_shrunk = self.has_shrunk.swap(true, Ordering::Relaxed);
        if had_shrunk {
            return Err(Error::argument("shrink was called on this communicator already"));
        }
        let control = &self.control;
        let quorum = self.quorum();
        // The others need not wait for a rank that has given up, whether by an error or a panic.
        let leave_on_failure = scopeguard::guard((), |()| control.leave());
        let proposed = proposal.as_ref().map(|network| network.control.id);
        let mut survivors =
            control.shared_family.update(|family| Survivors::new(os::now(), family, control.id, quorum, proposed));
        let outcome = self.form(&mut survivors, proposal, self.settings());
        // Starting the shrink made this rank absent from this communicator's children.
        control.end_absences();
        let network = outcome.map_err(|error| error.or_of_rank(control.world.rank).context("shrink failed"))?;
        ScopeGuard::into_inner(leave_on_failure);
        Ok(Self::start(Connected { network, origin: self.origin.clone(), is_replacement: false }))
    }

    /// How many survivors may go on. By default any number may, unless a network could split them into two sides.
    fn quorum(&self) -> Quorum {
        match self.settings().min_survivors {
            Some(least) => Quorum::AtLeast(least),
            None if self.network.may_split() => Quorum::Majority,
            None => Quorum::AtLeast(1),
        }
    }
}
