//! The state of one end of a connection, over TCP or a local socket.

use std::any::Any;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use super::HostPair;
use crate::os::simulated::descriptors::{Fd, Object};
use crate::os::simulated::kernel::Kernel;

/// How the kernel watches the far host.
#[derive(Clone, Copy)]
pub struct KeepAlive {
    /// The time between two probes.
    pub period: Duration,
    /// How long the far host may be silent before the connection breaks.
    pub limit: Duration,
    /// Whether the limit holds for data that is not acknowledged, too, as with `TCP_USER_TIMEOUT`.
    pub limits_sending: bool,
}

/// The two ends of a TCP connection, as one of them sees them.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

/// What one packet of an open connection carries.
pub(super) enum Payload {
    Data(Vec<u8>),
    /// The sender has closed its end, as TCP's FIN says.
    End,
}

/// A payload that has been sent and has not arrived.
pub(super) struct SentPayload {
    /// When the payload arrives, unless it is lost.
    pub due: Duration,
    pub payload: Payload,
}

/// One end of a connection.
pub struct Stream {
    /// `None` for a local socket.
    pub(super) addresses: Option<Addresses>,
    /// What was passed to this end of a local socket in place of descriptors.
    pub(super) parcels: VecDeque<Box<dyn Any>>,
    pub(super) host: usize,
    pub(super) far_host: usize,
    /// The other end, or `None` until the connection is made.
    pub(super) peer: Option<Fd>,
    /// Whether a proxy stands between the ends, and answers for the far one.
    pub(super) is_proxied: bool,
    /// The most bytes that this end may have written and the peer not read.
    pub(super) capacity: usize,
    /// The bytes that have arrived and have not been read.
    pub(super) inbox: VecDeque<u8>,
    /// Whether the peer's close has arrived.
    pub(super) has_ended: bool,
    /// Whether a reset or a timeout has ended the connection at this end.
    pub(super) is_broken: bool,
    /// The error that the next call gets, once.
    pub(super) error: Option<ErrorKind>,
    /// What this end has sent, oldest first.
    pub(super) in_flight: VecDeque<SentPayload>,
    /// The sum of the data's lengths in `in_flight`.
    pub(super) bytes_in_flight: usize,
    /// Since when nothing sent from here has been answered.
    pub(super) silent_since: Option<Duration>,
    /// The latest pause before a lost packet was sent again.
    pub(super) retransmission: Duration,
    pub(super) keep_alive: Option<KeepAlive>,
    /// Since when no keep-alive probe has been answered, while probes are being followed.
    pub(super) unanswered_since: Option<Duration>,
    /// When a packet last passed in either direction.
    pub(super) last_packet: Duration,
    /// Whether a firewall has forgotten the connection, and so drops all its packets.
    pub(super) is_forgotten: bool,
}

impl Stream {
    pub(super) fn new(
        addresses: Option<Addresses>,
        host: usize,
        far_host: usize,
        capacity: usize,
        now: Duration,
    ) -> Self {
        Self {
            addresses,
            parcels: VecDeque::new(),
            host,
            far_host,
            peer: None,
            is_proxied: false,
            capacity,
            inbox: VecDeque::new(),
            has_ended: false,
            is_broken: false,
            error: None,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            silent_since: None,
            retransmission: Duration::ZERO,
            keep_alive: None,
            unanswered_since: None,
            last_packet: now,
            is_forgotten: false,
        }
    }

    pub fn is_readable(&self) -> bool {
        !self.inbox.is_empty() || self.has_ended || self.is_broken
    }

    /// A proxy accepts a connection at once, before it has reached the far end.
    pub(super) fn is_connected(&self) -> bool {
        self.peer.is_some() || self.is_proxied
    }

    pub(super) fn hosts(&self) -> HostPair {
        HostPair::new(self.host, self.far_host)
    }
}

impl Kernel {
    pub(super) fn stream(&self, fd: Fd) -> &Stream {
        match &self.descriptors.table[fd].object {
            Object::Stream(stream) => stream,
            _ => panic!("descriptor {fd} is no stream"),
        }
    }

    pub(super) fn stream_mut(&mut self, fd: Fd) -> &mut Stream {
        match &mut self.descriptors.table[fd].object {
            Object::Stream(stream) => stream,
            _ => panic!("descriptor {fd} is no stream"),
        }
    }
}
