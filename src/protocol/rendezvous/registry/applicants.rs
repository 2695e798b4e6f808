//! Registers the ranks that apply, and refuses a rank that does not fit the others.

use std::time::Instant;

use super::{CallerId, CallerState, PollingRank, Registry, RegistryState};
use crate::operation::World;
use crate::protocol::rendezvous::{Applicant, ServerMessage};
use crate::{Error, ErrorKind, Result};

impl<I: Clone> Registry<I> {
    /// Takes the application that the caller `id` has sent, and attaches or dismisses the caller.
    pub(super) fn apply(&mut self, now: Instant, id: CallerId, applicant: Applicant<I>) {
        let rank = applicant.rank;
        let is_calling_again = self.applicant(rank).is_some_and(|known| known.nonce == applicant.nonce);
        if is_calling_again {
            self.dismiss(now, id, rank);
            return;
        }
        if let RegistryState::Finished = self.state {
            // The caller belongs to the next job at this address.
            self.callers.insert(id, CallerState::Dismissed { rank: None });
            self.send(id, ServerMessage::CallAgain);
            return;
        }

        self.arrivals += 1;
        let is_host = self.hosted_by.is_none() && Some(applicant.process) == self.terms.process;
        if is_host {
            self.hosted_by = Some(rank);
        }
        let starts_readmission = applicant.is_survivor && !self.is_readmission;
        if starts_readmission {
            self.is_readmission = true;
        }
        if let Err(error) = self.register(applicant) {
            self.fail(now, error);
        }
        if is_host || starts_readmission {
            self.announce(self.registered_message());
        }

        if self.spare_connections == 0 && !is_host {
            self.dismiss(now, id, rank);
            return;
        }
        self.spare_connections = self.spare_connections.saturating_sub(1);
        self.callers.insert(id, CallerState::Attached { rank: Some(rank) });
        self.send(id, self.registered_message());
    }

    /// The application of `rank`, if it has been registered.
    fn applicant(&self, rank: usize) -> Option<&Applicant<I>> {
        self.roster.get(rank)?.as_ref()
    }

    /// Puts `applicant` on the roster, unless it does not fit.
    fn register(&mut self, applicant: Applicant<I>) -> Result<()> {
        let world = World::new(applicant.rank, applicant.ranks)?;
        if self.terms.requires_encryption && !applicant.always_encrypts {
            let predicate = "joined without NCCL_STUB_ENCRYPT=1, which the id's maker asked for";
            return Err(Error::of_rank(ErrorKind::Mismatch, world.rank, predicate));
        }
        match self.applicant(self.first_rank) {
            Some(first) => {
                check_security(first, &applicant)?;
                self.check_numbers(first, &applicant)?;
            }
            None => {
                self.roster = vec![None; world.ranks];
                self.first_rank = world.rank;
            }
        }
        if let RegistryState::Unused(_) = self.state {
            self.state = RegistryState::Gathering;
        }
        debug_assert!(self.roster.len() == world.ranks && self.roster[world.rank].is_none());
        self.roster[world.rank] = Some(applicant);
        Ok(())
    }

    /// Refuses `next` if it disagrees with the `first` rank to come on the size of the world, or its number is taken.
    fn check_numbers(&self, first: &Applicant<I>, next: &Applicant<I>) -> Result<()> {
        let error = if next.ranks != first.ranks {
            mismatch(first, next, |applicant| format!("join with a world size of {}", applicant.ranks))
        } else if self.roster[next.rank].is_some() {
            Error::of_rank(ErrorKind::Mismatch, next.rank, "joined twice: two callers gave that same rank")
        } else {
            return Ok(());
        };
        match self.terms.rank_variable {
            Some(variable) => Err(error.context(format_args!("ranks are numbered by {variable}"))),
            None => Err(error),
        }
    }

    /// Gives the caller `id` the answer that `rank` is due, and has it call again.
    fn dismiss(&mut self, now: Instant, id: CallerId, rank: usize) {
        self.callers.insert(id, CallerState::Dismissed { rank: Some(rank) });
        self.send(id, self.registered_message());
        let outcome = match &self.state {
            RegistryState::Failed(failure) => Some(ServerMessage::Failed((&failure.error).into())),
            RegistryState::Finished => Some(self.all_finished_message()),
            RegistryState::Unused(_) | RegistryState::Gathering | RegistryState::Connecting => None,
        };
        if let Some(outcome) = outcome {
            self.send(id, outcome);
            self.polling_ranks.remove(&rank);
            self.last_told = Some(now);
        } else {
            let had_roster = self.polling_ranks.get(&rank).is_some_and(|polling| polling.has_roster);
            let has_roster = self.is_roster_full();
            self.polling_ranks.insert(rank, PollingRank { has_roster });
            if has_roster && !had_roster {
                self.send(id, self.roster_message());
            }
        }
        self.send(id, ServerMessage::CallAgain);
    }
}

/// Refuses `next` if it disagrees with the `first` rank to come on encryption or on the secret.
fn check_security<I>(first: &Applicant<I>, next: &Applicant<I>) -> Result<()> {
    if next.always_encrypts != first.always_encrypts {
        return Err(mismatch(first, next, |applicant| {
            let with = if applicant.always_encrypts { "with" } else { "without" };
            format!("join {with} NCCL_STUB_ENCRYPT=1")
        }));
    }
    if next.fingerprint != first.fingerprint {
        let first_call = "join with one NCCL_STUB_TOKEN, or none";
        return Err(Error::mismatch((first.rank, first_call), (next.rank, "join with another")));
    }
    Ok(())
}

/// The error for two ranks that disagree, whose calls `describe` puts into words.
fn mismatch<I>(first: &Applicant<I>, next: &Applicant<I>, describe: impl Fn(&Applicant<I>) -> String) -> Error {
    Error::mismatch((first.rank, describe(first)), (next.rank, describe(next)))
}
