//! The state of one communicator's connections to one peer.

use std::io;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::deadline::Deadline;
use super::message::Departure;
use crate::{Error, ErrorKind};

pub(super) const MTU: &str = "check that the MTU of both hosts is no larger than that of the switches between them";

/// Tells one of a communicator's control connections from the others.
pub type ConnectionId = u64;

/// Whether a rank has a control connection to a peer, and if not, what it is doing about that.
#[derive(Default)]
pub(super) enum State {
    /// It has none, and needs none.
    #[default]
    Idle,
    /// It has none, and is dialling. Only the failure of the dial with this `number` counts.
    Dialling { number: u64, after: Option<Ending> },
    /// It has at least one.
    Connected,
    /// It could not reach the peer, and has said so. A peer that is alive and hears of that speaks up.
    Suspect(Suspicion),
    /// It has given up on the peer.
    Gone,
}

pub(super) struct Suspicion {
    /// Its limit is the time of the exclusion.
    pub since: Deadline,
    /// What to report if the peer has not spoken up in time, until that has been done.
    pub verdict: Option<Verdict>,
}

pub(super) struct Verdict {
    pub departure: Departure,
    /// No process ends in silence, so then the communicator fails with this, whether or not the peer is missed.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub state: State,
    /// Either end may dial, and neither refuses the other, so there may be several. Each carries every message.
    pub connections: Vec<Connection>,
    /// By [`Lane`].
    pub links: [Link; 2],
    pub is_path_being_checked: bool,
}

pub(super) struct Connection {
    pub id: ConnectionId,
    pub route: Route,
    /// Until the peer has sent something it may not have taken up the connection, whose end then means nothing.
    pub has_spoken: bool,
    /// On a proxied route, runs from when the peer last spoke.
    pub quiet: Deadline,
}

/// What lies between the two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Nothing: it is a local socket, which only the end of its process can break.
    Local,
    /// One host's loopback interface.
    Loopback,
    /// A network. The peer's own kernel answers for it, even while it is stopped.
    Direct,
    /// The two ends see different addresses. A proxy may be answering for the peer, and closing in its name.
    Proxied,
}

/// A pair's data links. Each has its own flow control.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    Collectives,
    /// For sends and receives. In shared memory it comes with the other lane.
    Transfers,
}

impl Lane {
    pub const ALL: [Self; 2] = [Self::Collectives, Self::Transfers];
}

/// A pair has one data link in each lane, for the life of the communicator.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    pub is_wanted: bool,
    pub is_made: bool,
    pub is_dialling: bool,
    pub is_accepting: bool,
    /// Whether the peer has been asked to dial, on the control connection that the pair has now.
    pub has_asked_peer: bool,
    /// After the peer has said that its own call will make the link, no other is made until then.
    pub deferred_until: Option<Instant>,
}

/// How a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Closed,
    Reset,
    Silent,
    /// It carried bytes that fail their check, as the text says.
    Corrupt(String),
}

impl From<&io::Error> for Ending {
    fn from(cause: &io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::InvalidData => Self::Corrupt(cause.to_string()),
            io::ErrorKind::UnexpectedEof => Self::Closed,
            io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted | io::ErrorKind::BrokenPipe => {
                Self::Reset
            }
            _ => Self::Silent,
        }
    }
}

impl Ending {
    /// The failure when the connection of `rank` to `peer` has ended so, and `peer` has not been heard from since. Only
    /// `rank` is known to be alive, so the error is about `peer`.
    pub(super) fn between(&self, rank: usize, peer: usize) -> Error {
        self.describe(rank, peer, "", peer)
    }

    /// The same, for when both are known to be alive. Both ends word it alike.
    pub(super) fn between_live_ranks(&self, rank: usize, peer: usize) -> Error {
        self.describe(rank, peer, ", though both are alive", rank.max(peer))
    }

    fn describe(&self, rank: usize, peer: usize, alive: &str, blamed: usize) -> Error {
        let high = rank.max(peer);
        let connection = format!("the connection between rank {} and rank {high}", rank.min(peer));
        let lost = |what: String| Error::new(ErrorKind::RankLost, format_args!("{connection} {what}")).blaming(blamed);
        match self {
            Self::Closed => lost(format!("was closed{alive}")),
            Self::Reset => lost(format!("was reset{alive}")),
            Self::Silent => lost(format!("went silent{alive}: check the route, and {MTU}")),
            Self::Corrupt(cause) => {
                Error::new(ErrorKind::Protocol, format_args!("{connection} carried bad data: {cause}")).blaming(rank)
            }
        }
    }
}
