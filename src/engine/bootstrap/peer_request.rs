//! What one rank asks of another when it connects, and how the other answers.
//!
//! The caller's [`PeerRequest`] travels in the handshake, after which the listener sends a [`PeerAnswer`] of one byte.

use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;

use bytemuck::{Pod, Zeroable};

use super::handshake;
use super::listeners::ListenerId;
use super::mesh::Mesh;
use super::reactor::Reactor;
use super::secret::Secret;
use super::tcp;
use crate::os::Socket;
use crate::protocol::Timers;
use crate::protocol::{CommunicatorId, Lane, Purpose, Reply};

/// Every purpose, in the order of its number on the wire.
const PURPOSES: [Purpose; 4] =
    [Purpose::Control, Purpose::Data(Lane::Collectives), Purpose::Data(Lane::Transfers), Purpose::PathCheck];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PeerRequest {
    /// The listener that the caller means to reach. An address may lead to another.
    pub listener: ListenerId,
    pub communicator: CommunicatorId,
    /// The caller's rank in the communicator.
    pub from: u32,
    /// The listener's rank in the communicator.
    pub to: u32,
    /// An index into [`PURPOSES`].
    purpose: u32,
    /// The two ends of the connection, as the caller sees them. They are zeros on a local socket.
    callers_end: WireAddress,
    listeners_end: WireAddress,
}

/// An IPv6 address, or a mapped IPv4 one, and a port.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct WireAddress {
    ip: [u8; 16],
    port: u16,
}

impl From<SocketAddr> for WireAddress {
    fn from(address: SocketAddr) -> Self {
        let ip = match address {
            SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
            SocketAddr::V6(address) => *address.ip(),
        };
        Self { ip: ip.octets(), port: address.port() }
    }
}

impl PeerRequest {
    /// Makes this rank's request to `peer`, as it is sent on a local socket.
    pub fn new(mesh: &Mesh, peer: usize, purpose: Purpose) -> Self {
        let purpose_index = PURPOSES.iter().take_while(|&&other| other != purpose).count();
        debug_assert!(purpose_index < PURPOSES.len(), "every purpose has a number");
        Self {
            listener: mesh.roster[peer].listener,
            communicator: mesh.control.id,
            from: mesh.own_rank() as u32,
            to: peer as u32,
            purpose: purpose_index as u32,
            callers_end: WireAddress::default(),
            listeners_end: WireAddress::default(),
        }
    }

    /// Adds the addresses of the caller's TCP `socket`.
    pub fn with_ends_of(self, socket: &Socket) -> io::Result<Self> {
        Ok(Self { callers_end: socket.local()?.into(), listeners_end: socket.peer()?.into(), ..self })
    }

    /// Whether the listener's TCP `socket` has the addresses that the caller saw. If not, a proxy stands between them.
    pub fn has_ends_of(&self, socket: &Socket) -> io::Result<bool> {
        let callers_end = WireAddress::from(socket.peer()?);
        let listeners_end = WireAddress::from(socket.local()?);
        Ok(self.callers_end == callers_end && self.listeners_end == listeners_end)
    }

    /// What the connection is for, or `None` if the caller sent a number that stands for nothing.
    pub fn purpose(&self) -> Option<Purpose> {
        PURPOSES.get(self.purpose as usize).copied()
    }
}

/// The order of the variants gives their numbers on the wire.
#[derive(Clone, Copy, PartialEq)]
pub enum PeerAnswer {
    Accepted,
    /// The request is accepted, and the listener sees other addresses than the caller does.
    AcceptedViaProxy,
    /// The listener is calling too, and its own call will make the link.
    Duplicate,
    /// The listener has that link to the caller already, and makes no second one.
    Linked,
    /// The listener has closed the communicator. Its last control messages follow.
    Closed,
    /// The address leads to another of the job's processes.
    WrongListener,
}

impl From<Reply> for PeerAnswer {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Accepted => Self::Accepted,
            Reply::Duplicate => Self::Duplicate,
            Reply::Linked => Self::Linked,
        }
    }
}

impl PeerAnswer {
    pub async fn send(self, reactor: &Reactor, socket: &Socket) -> io::Result<()> {
        reactor.write(socket, &(self as u8)).await
    }

    /// Reads an answer. [`WrongListener`](Self::WrongListener) becomes an `InvalidData` error, so that the caller tries
    /// the peer's other addresses.
    pub async fn receive(reactor: &Reactor, socket: &Socket) -> io::Result<Self> {
        let usable = [Self::Accepted, Self::AcceptedViaProxy, Self::Duplicate, Self::Linked, Self::Closed];
        let code = reactor.read::<u8>(socket).await?;
        let answer = usable.into_iter().find(|&answer| answer as u8 == code);
        answer.ok_or_else(|| io::Error::new(IoKind::InvalidData, "another rank listens there"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum SocketKind {
    /// A Unix socket, over which memory can be shared.
    Local,
    Tcp,
}

/// A caller that has proved itself and said what it wants.
pub struct PeerCaller {
    pub socket: Socket,
    pub kind: SocketKind,
    pub request: PeerRequest,
    /// The secret of the job that the caller belongs to.
    pub secret: Secret,
}

/// Goes through the listener's side of the handshake, with a caller that must hold one of `secrets`.
pub async fn hear_request(
    reactor: &Reactor,
    socket: Socket,
    kind: SocketKind,
    secrets: Vec<Secret>,
    timers: Timers,
) -> io::Result<PeerCaller> {
    if kind == SocketKind::Tcp {
        socket.set_tcp_nodelay(true)?;
        // The caller may be stopped before it has set up its own end. A firewall must not forget the connection
        // meanwhile, or the caller would never learn that it was dropped.
        if tcp::leaves_host(&socket) {
            socket.keep_alive(timers.keep_alive, timers.silence)?;
        }
    }
    let accepted = handshake::accept(reactor, &socket, &secrets).await?;
    Ok(PeerCaller { socket, kind, request: accepted.request, secret: accepted.secret })
}
