//! The state of one communicator's connections to one peer.

use std::io;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::deadline::Deadline;
use super::message::Departure;
use crate::{Error, ErrorKind};

/// The advice in an error about a path that may be losing large packets.
pub(super) const MTU_ADVICE: &str =
    "check that the MTU of both hosts is no larger than that of the switches between them";

/// Tells one of a communicator's control connections from the others.
pub type ConnectionId = u64;

/// Whether this rank has a control connection to a peer, and if not, what it is doing about that.
#[derive(Default)]
pub(super) enum PeerState {
    /// This rank has no connection to the peer, and needs none.
    #[default]
    Idle,
    /// This rank has no connection, and is dialling. Only the failure of the dial with this `number` counts. `after` is
    /// how the pair's last connection ended, if they have had one.
    Dialling { number: u64, after: Option<Ending> },
    /// This rank has at least one connection to the peer.
    Connected,
    /// This rank could not reach the peer, and has said so. A peer that is alive and hears of that speaks up.
    Suspect(Suspicion),
    /// This rank has given up on the peer.
    Gone,
}

pub(super) struct Suspicion {
    /// Runs from when the dial failed, to when the peer is excluded.
    pub exclusion: Deadline,
    /// What to report if the peer has not spoken up in time. It is `None` once it has been reported.
    pub verdict: Option<SuspectVerdict>,
}

/// What is concluded about a suspect that does not speak up.
pub(super) struct SuspectVerdict {
    pub departure: Departure,
    /// The error with which the communicator fails, whether or not a call misses the peer. Only a silent host has one,
    /// since silence is never how a process ends after it has finished its work.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub state: PeerState,
    /// The control connections. Either end may dial, and neither refuses the other, so there may be several. Each
    /// carries every message.
    pub connections: Vec<Connection>,
    /// The data links, in the order of [`Lane::ALL`].
    pub links: [LinkState; Lane::ALL.len()],
    pub is_path_being_checked: bool,
}

impl Peer {
    pub fn link(&self, lane: Lane) -> &LinkState {
        &self.links[lane as usize]
    }

    pub fn link_mut(&mut self, lane: Lane) -> &mut LinkState {
        &mut self.links[lane as usize]
    }

    /// The first lane whose link is wanted and not made.
    pub fn first_lacking_lane(&self) -> Option<Lane> {
        Lane::ALL.into_iter().find(|&lane| self.link(lane).is_wanted && !self.link(lane).is_made)
    }
}

/// One control connection.
pub(super) struct Connection {
    pub id: ConnectionId,
    pub route: ConnectionRoute,
    /// Whether the peer has sent anything. Until then it may not have started using the connection, whose end then means
    /// nothing.
    pub has_spoken: bool,
    /// Runs from when the peer last spoke. It matters only on a proxied route.
    pub quiet: Deadline,
}

/// What lies between the two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionRoute {
    /// Nothing: the connection is a local socket, which only the end of its process can break.
    Local,
    /// One host's loopback interface.
    Loopback,
    /// A network. The peer's own kernel answers for it, even while the peer is stopped.
    Direct,
    /// The two ends see different addresses. A proxy may be answering for the peer, and closing in its name.
    Proxied,
}

/// One of a pair's two data links. Each has its own flow control.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// The link for collectives.
    Collectives,
    /// The link for sends and receives. In shared memory it comes with the other lane.
    Transfers,
}

impl Lane {
    pub const ALL: [Self; 2] = [Self::Collectives, Self::Transfers];
}

/// How far the making of one data link has come. Once made, a link serves for the life of the communicator.
#[derive(Clone, Copy, Default)]
pub(super) struct LinkState {
    pub is_wanted: bool,
    pub is_made: bool,
    /// Whether this rank's dial for the link is under way.
    pub is_dialling: bool,
    /// Whether this rank has accepted the peer's dial, and is making the link.
    pub is_accepting: bool,
    /// Whether the peer has been asked to dial, on the control connection that the pair has now.
    pub has_asked_peer: bool,
    /// After the peer has said that its own dial will make the link, this rank does not dial again until then.
    pub deferred_until: Option<Instant>,
}

/// How a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The far end, or a proxy, closed the connection in good order.
    Closed,
    /// The far end, or something on the path, reset the connection.
    Reset,
    /// The far end stopped answering.
    Silent,
    /// The connection carried bytes that fail their check, as the text says.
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
    /// The failure when the connection of `rank` to `peer` has ended in this way, and `peer` has not been heard from
    /// since. Only `rank` is known to be alive, so the error is about `peer`.
    pub(super) fn between(&self, rank: usize, peer: usize) -> Error {
        self.describe(rank, peer, "", peer)
    }

    /// The failure when the connection has ended in this way, and both ranks are known to be alive. Both ends word the
    /// error alike, and blame the higher rank.
    pub(super) fn between_live_ranks(&self, rank: usize, peer: usize) -> Error {
        self.describe(rank, peer, ", though both are alive", rank.max(peer))
    }

    /// `remark` follows the words on what happened to the connection.
    fn describe(&self, rank: usize, peer: usize, remark: &str, blamed: usize) -> Error {
        let connection = format!("the connection between rank {} and rank {}", rank.min(peer), rank.max(peer));
        let message = match self {
            Self::Closed => format!("{connection} was closed{remark}"),
            Self::Reset => format!("{connection} was reset{remark}"),
            Self::Silent => format!("{connection} went silent{remark}: check the route, and {MTU_ADVICE}"),
            Self::Corrupt(cause) => {
                let message = format_args!("{connection} carried bad data: {cause}");
                return Error::new(ErrorKind::Protocol, message).blaming(rank);
            }
        };
        Error::new(ErrorKind::RankLost, message).blaming(blamed)
    }
}
