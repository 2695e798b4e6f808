//! What ranks tell each other on the control channel. Each message is the current state of one topic, so
//! hearing it twice, or by two paths, does no harm.

use serde::{Deserialize, Serialize};

use super::ballot::Ballot;
use super::census::CensusMessage;
use super::peer::Lane;
use super::rank_set::RankSet;
use super::replica::collectives;
use crate::error::WireError;
use crate::{Error, ErrorKind};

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
    /// It concerns all the communicators of one join.
    Census(CensusMessage),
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
    /// Asks the neighbour that hears it to dial a link to the sender. It is not passed on.
    DialBack(Lane),
}

/// How a rank went. Where reports differ, the earlier variant is the better informed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Departure {
    /// It closed its communicator after this many collectives.
    Left { completed: u64 },
    /// Its own host closed its control connection without a word. Some rank had then entered only this many
    /// collectives.
    Died { entered: u64 },
    /// The same, but the connection to rank `by` was reset, or closed on a proxied path. A firewall or a proxy can do
    /// that to a rank that lives on.
    Reset { entered: u64, by: usize },
    /// Its host stopped answering rank `by`, and it did not speak up through another rank.
    Silent { by: usize },
    /// It refuses new connections, and nobody saw how it went.
    Closed,
}

impl Departure {
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Died { .. } | Self::Reset { .. } | Self::Silent { .. })
    }

    /// Whether the rank is certain to take no further part.
    pub fn is_proven(self) -> bool {
        matches!(self, Self::Left { .. } | Self::Died { .. })
    }

    /// The last collective that the rank can have finished.
    pub fn last_collective(self) -> u64 {
        match self {
            Self::Left { completed: last } | Self::Died { entered: last } | Self::Reset { entered: last, .. } => last,
            Self::Silent { .. } | Self::Closed => u64::MAX,
        }
    }

    pub fn error(self, rank: usize) -> Error {
        let lost = |how: &str| Error::of_rank(ErrorKind::RankLost, rank, format_args!("is lost: {how}"));
        match self {
            Self::Left { completed } => {
                let predicate = format!("left: it closed its communicator after {}", collectives(completed));
                Error::of_rank(ErrorKind::RankLeft, rank, predicate)
            }
            Self::Died { .. } => lost("its process died, or exited without closing its communicator"),
            Self::Reset { by, .. } => lost(&format!(
                "its process died or is cut off: its connection to rank {by} was reset, and new ones are refused"
            )),
            Self::Silent { by } => lost(&format!("its host went silent, as rank {by} saw")),
            Self::Closed => lost("it refuses connections, so its process has ended or a firewall is in the way"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathFault {
    /// The rank that saw it.
    pub by: usize,
    pub to: usize,
    /// Whether the two cannot connect again, and so cannot both be members after a shrink.
    pub is_lasting: bool,
}

/// How many collectives a rank had entered and completed in this communicator when it answered a round of probing.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub round: u64,
    pub entered: u64,
    pub completed: u64,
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
