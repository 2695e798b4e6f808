//! What the [`Connections`](super::Connections) machine and its driver say to each other.

use std::time::Duration;

use crate::Error;
use crate::protocol::message::ControlMessage;
use crate::protocol::peer::{ConnectionId, ConnectionRoute, Ending, Lane};

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Control messages have connections of their own, so that they never queue behind data.
    Control,
    Data(Lane),
    /// The connection shows whether the peer's host can be reached, and then whether large packets pass.
    PathCheck,
}

/// A request to connect to a peer.
#[derive(Clone, Copy, Debug)]
pub struct Dial {
    pub peer: usize,
    pub purpose: Purpose,
    /// How long to go on trying.
    pub timeout: Duration,
    /// Whether a connection that has been made may have reached only a proxy.
    pub is_proxied: bool,
    /// Tells this dial from the communicator's other dials.
    pub(super) number: u64,
}

/// A listener's answer to a dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accepted,
    /// The listener's own dial will make the link.
    Duplicate,
    /// The listener has that link to the dialler already, and makes no second link.
    Linked,
}

pub enum DialError {
    /// The fault is this rank's own, or lies in the settings.
    Own(Error),
    /// The peer's host answered, and nothing there accepted the connection.
    Refused(Error),
    /// The peer's host did not answer.
    Unreachable(Error),
}

/// What the driver reports to the machine.
pub enum ConnectionEvent {
    /// A dial from either end has made a control connection.
    Connected { peer: usize, connection: ConnectionId, route: ConnectionRoute },
    /// A frame has arrived on a control connection. A frame with no messages is a heartbeat.
    Heard { peer: usize, connection: ConnectionId, messages: Vec<ControlMessage> },
    /// A control connection has ended.
    Ended { peer: usize, connection: ConnectionId, ending: Ending },
    /// A collective, a send or a receive of this rank's needs a data link.
    LinkWanted { peer: usize, lane: Lane },
    /// A data link is made. Over a local socket, both lanes are.
    Linked { peer: usize, lane: Lane, route: ConnectionRoute },
    /// The making of a data link that this rank accepted has ended, with the link or without.
    AcceptEnded { peer: usize, lane: Lane },
    /// A dial has ended without failing. This follows the event that says what the dial made, if it made anything.
    DialEnded { dial: Dial, reply: Reply },
    /// A dial has failed.
    DialFailed { dial: Dial, error: DialError },
    /// A dial found that the peer had closed the communicator, and these were the peer's final messages.
    Closed { peer: usize, messages: Vec<ControlMessage> },
    /// A path check has connected to the peer.
    SmallPacketsPassed { peer: usize },
    /// A path check has exchanged large packets with the peer.
    LargePacketsPassed { peer: usize },
}

/// What the machine asks the driver to do.
#[derive(Debug)]
pub enum Action {
    /// Connect to a peer, and report how that ends.
    Dial(Dial),
    /// Send one frame on a control connection.
    Send { connection: ConnectionId, messages: Vec<ControlMessage> },
    /// Close a control connection. The machine needs no event for its end.
    Close { connection: ConnectionId },
    /// Tell the calls that want this link that it cannot be made. The control channel tells them why.
    GiveUp { peer: usize, lane: Lane },
    /// Send the neighbours what has changed.
    Relay,
}
