//! What ranks tell each other on the control channel. Each message is the current state of one topic, so
//! hearing it twice, or by two paths, does no harm.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::ballot::Ballot;
use super::census::CensusMessage;
use super::peer::Lane;
use super::rank_set::RankSet;
use crate::error::WireError;
use crate::{Error, ErrorKind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    /// The communicator has failed. Every rank that found out had finished at least `completed` collectives.
    Failed { error: WireError, completed: u64 },
    /// The sender's copy of the ballot by which survivors agree on who they are.
    Ballot(Box<Ballot>),
    /// Which ranks have called `subgroup` with this list of `members`.
    Subgroup { members: Vec<usize>, calls: SubgroupCalls },
    /// A probe or an answer. Unlike the other messages, it concerns all the communicators of one join.
    Census(CensusMessage),
    /// The part of a rank's answer to a probe that concerns this communicator.
    Status { rank: usize, status: RankStatus },
    /// A rank is kept away by trouble in a related communicator, or has come back.
    Absence { rank: usize, absence: Absence },
    /// A connection broke or could not be made. If the rank at the far end hears this, it is alive, and fails the
    /// communicator with `error`.
    PathFault { path: PathFault, error: WireError },
    /// These ranks have gone, all in the same way.
    Departed { departure: Departure, ranks: RankSet },
    /// Asks the neighbour that hears this to dial a link to the sender. It is not passed on.
    DialBack(Lane),
}

/// How a rank went. Where reports differ, the earlier variant is the better informed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Departure {
    /// The rank closed its communicator after `completed` collectives.
    Left { completed: u64 },
    /// The rank's own host closed its control connection, and the rank had not said that it leaves. Some rank had then
    /// entered only `entered` collectives, so the lost rank cannot have finished more.
    Died { entered: u64 },
    /// The rank's connection to rank `by` was reset, or closed on a proxied path, and new connections are refused. A
    /// firewall or a proxy can do that to a rank that lives on. `entered` is as in [`Died`](Self::Died).
    Reset { entered: u64, by: usize },
    /// The rank's host stopped answering rank `by`, and the rank did not speak up through another rank.
    Silent { by: usize },
    /// The rank refuses new connections, and nobody saw how it went.
    Closed,
}

impl Departure {
    /// Whether the rank was seen to go without closing its communicator.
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

    /// The error of a call that needs `rank`, which went in this way.
    pub fn error(self, rank: usize) -> Error {
        match self {
            Self::Left { completed } => {
                let predicate = format!("left: it closed its communicator after {}", collectives(completed));
                Error::of_rank(ErrorKind::RankLeft, rank, predicate)
            }
            Self::Died { .. } => lost(rank, "its process died, or exited without closing its communicator"),
            Self::Reset { by, .. } => {
                let how = format_args!(
                    "its process died or is cut off: its connection to rank {by} was reset, and new ones are refused"
                );
                lost(rank, how)
            }
            Self::Silent { by } => lost(rank, format_args!("its host went silent, as rank {by} saw")),
            Self::Closed => lost(rank, "it refuses connections, so its process has ended or a firewall is in the way"),
        }
    }
}

fn lost(rank: usize, how: impl Display) -> Error {
    Error::of_rank(ErrorKind::RankLost, rank, format_args!("is lost: {how}"))
}

/// The error for a member whose loss this communicator has not seen for itself.
pub(super) fn lost_in_related_communicator(rank: usize) -> Error {
    Error::of_rank(ErrorKind::RankLost, rank, "is lost, as a related communicator has seen")
}

/// Words a count for an error's message: "1 collective", "2 collectives".
pub fn collectives(count: u64) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} collective{plural}")
}

/// A connection between two ranks that broke, or could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathFault {
    /// The rank that saw the fault.
    pub by: usize,
    /// The rank at the far end.
    pub to: usize,
    /// Whether the two cannot connect again, and so cannot both be members after a shrink.
    pub is_lasting: bool,
}

impl PathFault {
    /// The higher of the two ranks. If both are alive and the fault lasts, a shrink leaves this rank out.
    pub fn higher_end(self) -> usize {
        self.by.max(self.to)
    }
}

/// How many collectives a rank had entered and completed in this communicator when it answered a probe.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    /// The number of the probe.
    pub probe: u64,
    pub entered: u64,
    pub completed: u64,
}

/// Whether a rank is kept from this communicator by trouble in a related one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Absence {
    /// Only the rank itself changes its absence, and counts the changes.
    pub version: u64,
    /// How many collectives the rank had entered at that change.
    pub entered: u64,
    /// `None` if the rank is present.
    pub cause: Option<AbsenceCause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum AbsenceCause {
    /// The rank with this number in the original join is lost.
    Lost(usize),
    /// The absent rank has gone to shrink a communicator that holds all the members of this one.
    Shrinking,
}

/// The latest use of one list of members in `subgroup`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SubgroupCalls {
    /// Counts the uses of the list, from 1.
    pub number: u64,
    /// The ranks that have made this use.
    pub callers: RankSet,
}
