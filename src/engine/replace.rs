//! Gives a job back its size: the survivors join again at the rendezvous, where new processes take the lost numbers.

use std::time::Duration;

use super::bootstrap::{self, Network, Rendezvous, UniqueId};
use super::control::Control;
use super::rank::Engine;
use crate::config::LONGEST_WAIT;
use crate::operation::{Call, Operation, World};
use crate::protocol::RankSet;
use crate::{Error, ErrorKind, Result, warning};

impl Engine {
    /// Shrinks, and waits up to `wait` for all the lost ranks to join again. Returns the whole job if they do, and
    /// otherwise the survivors. All the survivors get the same one of the two.
    pub fn replace(&self, wait: Duration, id: Option<&UniqueId>) -> Result<Self> {
        let Some(origin) = &self.origin else {
            return Err(Error::argument("replace: this is a sub-communicator: call it on the one that was joined"));
        };
        let rendezvous = if let Some(id) = id {
            id.rendezvous(self.settings())?
        } else if let Some(rendezvous) = &origin.rendezvous {
            rendezvous.clone()
        } else if origin.ranks == 1 {
            return self.shrink();
        } else {
            return Err(Error::argument("replace: no launcher started this job, so it needs a new id"));
        };
        let survivors = self.shrink()?;
        if survivors.world().ranks == origin.ranks {
            return Ok(survivors);
        }

        // The caller never sees the communicator of the survivors, which the ballot below ends.
        survivors.control.mute_failure_warning();
        let whole_world = World::new(self.original_rank(self.world().rank), origin.ranks)?;
        let whole = self.rejoin(&survivors, &rendezvous, whole_world, wait)?;
        // The join may have succeeded on only some of the survivors, so they hold a ballot on whether to keep it.
        let new = survivors.shrink_or_keep(whole)?;
        if new.world().ranks == origin.ranks {
            // This barrier lets the replacements in. If it fails, so has the communicator, on every survivor alike.
            _ = new.agree(Call::bare(Operation::Join));
        }
        Ok(new)
    }

    /// Joins `world` as a survivor, and returns its connections. If the join fails, this tells the other `survivors` and
    /// returns `None`. Only an interrupt from the host program is an error.
    fn rejoin(
        &self,
        survivors: &Self,
        rendezvous: &Rendezvous,
        world: World,
        wait: Duration,
    ) -> Result<Option<Network>> {
        let control = survivors.control.clone();
        let mut joining = self.settings().clone().also_interrupted_by(move || is_called_off(&control));
        joining.timeout = wait.min(LONGEST_WAIT);
        let error = match bootstrap::rejoin(rendezvous, world, &joining, self.settings()) {
            Ok(connected) => return Ok(Some(connected.network)),
            Err(error) => error,
        };
        let was_interrupted = error.kind() == ErrorKind::Aborted && error.rank() == Some(world.rank);
        if was_interrupted && !is_called_off(&survivors.control) {
            return Err(self.aborted("interrupted").context("replace failed"));
        }
        warning::warn(format_args!("going on without replacements: {error}"));
        // The number after the last rank stands for the replacements, and any survivor can exclude it.
        let replacements = RankSet::of(survivors.world().ranks);
        survivors.control.update(|replica| replica.exclude(replacements));
        Ok(None)
    }
}

/// Whether the whole job can no longer be kept, because a survivor has gone or has given up on the replacements.
fn is_called_off(survivors: &Control) -> bool {
    survivors.with_replica(|replica| !replica.excluded().is_empty())
}
