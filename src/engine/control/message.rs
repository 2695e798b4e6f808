//! What ranks tell each other on the control channel. Each message is the current state of one topic, so
//! hearing it twice, or by two paths, does no harm.

use serde::{Deserialize, Serialize};

use super::membership::Ballot;
use super::rank_set::RankSet;
use crate::error::WireError;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    /// The communicator has failed. Every rank that found out had finished at least this many collectives.
    Failed {
        error: WireError,
        completed: u64,
    },
    Ballot(Box<Ballot>),
    Subgroup {
        members: Vec<usize>,
        calls: SubgroupCalls,
    },
    /// Asks every rank for its status.
    Probe {
        round: u64,
    },
    Status {
        rank: usize,
        status: Status,
    },
    Absence {
        rank: usize,
        absence: Absence,
    },
    /// A connection broke or could not be made. If the rank at the far end hears this, it is alive, and fails the
    /// communicator with `error`.
    PathFault {
        path: PathFault,
        error: WireError,
    },
    Departed {
        departure: Departure,
        ranks: RankSet,
    },
}

/// How a rank went. Where reports differ, the earlier variant is the better informed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Departure {
    /// It closed its communicator after this many collectives.
    Left { completed: u64 },
    /// Its control connection ended without a word. Some rank had then entered only this many collectives.
    Died { entered: u64 },
    /// The same, but the connection to rank `by` was reset, which a firewall can do too.
    Reset { entered: u64, by: usize },
    /// Its host stopped answering rank `by`, and it did not speak up through another rank.
    Silent { by: usize },
    /// It refuses new connections, and nobody saw how it went.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathFault {
    /// The rank that saw it.
    pub by: usize,
    pub to: usize,
    /// Whether the two cannot connect again, and so cannot both be members after a shrink.
    pub is_lasting: bool,
}

/// Where a rank is, as its answer to a probe.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub round: u64,
    pub entered: u64,
    /// The rank has moved data since it answered this round.
    pub moved_after: u64,
    /// The peer for which it has long been waiting.
    pub awaited: Option<usize>,
    /// Whether small packets pass between it and that peer, while large ones do not.
    pub loses_large_packets: bool,
}

/// Whether a rank is kept from this communicator by trouble in a related one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Absence {
    /// Only the rank itself changes its absence, and counts the changes.
    pub version: u64,
    pub entered: u64,
    pub cause: Option<AbsenceCause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum AbsenceCause {
    /// The rank with this number in the original join is lost.
    Lost(usize),
    Shrinking,
}

/// The latest use of one list of members in `subgroup`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SubgroupCalls {
    /// Counts the uses of the list, from 1.
    pub number: u64,
    pub callers: RankSet,
}
