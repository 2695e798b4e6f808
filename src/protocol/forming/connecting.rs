//! Waits for a new communicator's first connections.

use std::time::{Duration, Instant};

use crate::protocol::deadline::Deadline;
use crate::protocol::family::{CommunicatorId, Family};
use crate::protocol::rank_set::RankSet;
use crate::protocol::replica::Replica;
use crate::protocol::timers::Timers;
use crate::{Error, ErrorKind, Result};

/// The wait for the connections that a communicator needs before it can be used. It has no deadline of its own.
pub struct Connecting {
    id: CommunicatorId,
    /// Runs from when a neighbour was first known never to connect.
    refused: Option<Deadline>,
}

impl Connecting {
    pub fn new(id: CommunicatorId) -> Self {
        Self { id, refused: None }
    }

    pub fn id(&self) -> CommunicatorId {
        self.id
    }

    /// Returns the neighbours that are not connected yet. Those, and errors, count in the new communicator's ranks.
    pub fn poll(&mut self, now: Instant, family: &Family) -> Result<RankSet> {
        let replica = family.replica(self.id);
        let missing = replica.unconnected();
        if let Some(shortage) = replica.shortage() {
            return Err(shortage.clone());
        }
        if missing.is_empty() {
            return Ok(missing);
        }
        if let Some(failure) = replica.failure() {
            return Err(failure.error.clone());
        }
        if let Some(error) = missing.iter().find_map(|peer| refusal(replica, peer)) {
            let explanation_due = self.refused.get_or_insert(Deadline::after(now, Timers::REFUSAL_EXPLANATION));
            if explanation_due.has_passed(now) {
                return Err(error);
            }
        }
        Ok(missing)
    }
}

/// Why `peer` will never connect, if it has gone.
fn refusal(replica: &Replica, peer: usize) -> Option<Error> {
    let departure = replica.departure(peer)?;
    // The report of a dial that failed says more than the departure that was concluded from it.
    match replica.cuts().find(|(path, _)| path.to == peer) {
        Some((_, error)) => Some(error),
        None => Some(departure),
    }
}

/// Connects the ranks of a join, which has no parent to ask at its deadline.
pub struct Joining {
    connecting: Connecting,
    deadline: Deadline,
}

impl Joining {
    pub fn new(now: Instant, id: CommunicatorId, timeout: Duration) -> Self {
        Self { connecting: Connecting::new(id), deadline: Deadline::after(now, timeout) }
    }

    /// Returns whether all the neighbours are connected. Fails if one never will be, or at the deadline.
    pub fn poll(&mut self, now: Instant, family: &Family) -> Result<bool> {
        let missing = self.connecting.poll(now, family)?;
        let Some(first) = missing.first() else { return Ok(true) };
        if !self.deadline.has_passed(now) {
            return Ok(false);
        }
        let rank = family.replica(self.connecting.id).world.rank;
        let timeout = self.deadline.limit();
        let predicate = format_args!(
            "did not connect to rank {rank}: it is stopped or cannot be reached (timed out after {timeout:?})"
        );
        Err(Error::of_rank(ErrorKind::Timeout, first, predicate))
    }
}
