//! Gives a job back its size: the survivors join again at the rendezvous, where new processes take the lost numbers.

use std::time::Duration;

use super::bootstrap::{self, UniqueId};
use super::rank::Engine;
use crate::config::LONGEST_WAIT;
use crate::operation::{Call, Operation, World};
use crate::protocol::RankSet;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Shrinks, and waits up to `wait` for all the lost ranks to join again. Returns the whole job if they do, and
    /// otherwise the survivors, who agree on which.
    pub fn replace(&self, wait: Duration, id: Option<&UniqueId>) -> Result<Self> {
        let Some(origin) = &self.origin else {
            return Err(Error::argument("replace: this is a sub-communicator: call it on the one that was joined"));
        };
        let rendezvous = match (id, &origin.rendezvous) {
            (Some(id), _) => id.rendezvous(self.settings())?,
            (None, Some(rendezvous)) => rendezvous.clone(),
            (None, None) if origin.ranks == 1 => return self.shrink(),
            (None, None) => return Err(Error::argument("replace: no launcher started this job, so it needs a new id")),
        };
        let survivors = self.shrink()?;
        if survivors.world().ranks == origin.ranks {
            return Ok(survivors);
        }

        let world = World::new(self.control.original_rank(self.world().rank), origin.ranks)?;
        let control = survivors.control.clone();
        let is_called_off = move || control.with_replica(|replica| !replica.excluded().is_empty());
        let mut joining = self.settings().clone().also_interrupted_by(is_called_off.clone());
        joining.timeout = wait.min(LONGEST_WAIT);
        let whole = match bootstrap::rejoin(&rendezvous, world, &joining, self.settings()) {
            Ok(connected) => Some(connected.network),
            Err(error)
                if (error.kind(), error.rank()) == (ErrorKind::Aborted, Some(world.rank)) && !is_called_off() =>
            {
                return Err(self.control.aborted("interrupted").context("replace failed"));
            }
            Err(error) => {
                crate::warning::warn(format_args!("going on without replacements: {error}"));
                // The number after the last rank stands for the replacements, and any survivor can exclude it.
                let replacements = RankSet::of(survivors.world().ranks);
                survivors.control.update(|replica| replica.exclude(replacements));
                None
            }
        };
        let new = survivors.shrink_or_keep(whole)?;
        if new.world().ranks == origin.ranks {
            // This lets the replacements in. If it fails, so has the communicator, on every survivor alike.
            _ = new.agree(Call::bare(Operation::Join));
        }
        Ok(new)
    }
}
