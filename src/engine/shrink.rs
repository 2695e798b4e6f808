//! Goes on with the ranks that survive a failure, by the protocol of `docs/membership.md`.

use std::sync::atomic::Ordering;

use scopeguard::ScopeGuard;

use super::bootstrap::{Connected, Network};
use super::rank::Engine;
use crate::protocol::forming::{Quorum, Survivors};
use crate::{Error, Result, os};

impl Engine {
    /// Fails this communicator if it has not failed, and returns one of the ranks that call this too.
    pub fn shrink(&self) -> Result<Self> {
        self.shrink_or_keep(None)
    }

    /// Has the ranks keep `proposal`, which each has connected already, unless one of them is excluded.
    pub(super) fn shrink_or_keep(&self, proposal: Option<Network>) -> Result<Self> {
        if self.is_inherited() {
            self.check()?;
        }
        if self.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(Error::argument("shrink was called on this communicator already"));
        }
        let control = &self.control;
        let quorum = match self.settings().min_survivors {
            Some(least) => Quorum::AtLeast(least),
            None if self.network.may_split() => Quorum::Majority,
            None => Quorum::AtLeast(1),
        };
        // The others need not wait for a rank that has given up, whether by an error or a panic.
        let leave = scopeguard::guard((), |()| control.leave());
        let proposed = proposal.as_ref().map(|network| network.control.id);
        let mut survivors =
            control.relatives.update(|family| Survivors::new(os::now(), family, control.id, quorum, proposed));
        let outcome = self.form(&mut survivors, proposal, self.settings());
        control.end_absences();
        let network = outcome.map_err(|error| error.or_of_rank(control.world.rank).context("shrink failed"))?;
        ScopeGuard::into_inner(leave);
        Ok(Self::start(Connected { network, origin: self.origin.clone(), is_replacement: false }))
    }
}
