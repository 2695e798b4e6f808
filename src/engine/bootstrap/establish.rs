//! Establishes one connection between two ranks: by a local socket if they can share memory, and otherwise by TCP.
//!
//! The caller runs [`dial`], and the listener runs [`accept`]. A local socket that is meant for data only passes the
//! shared memory and the doorbells, and is then closed. Any other socket is itself the connection.

use std::io::{self, ErrorKind as IoKind};

use super::dial::{self, DialOptions};
use super::mesh::Mesh;
use super::peer_request::{PeerAnswer, PeerCaller, PeerRequest, SocketKind};
use super::reactor::Reactor;
use super::{acceptor, handshake, tcp};
use crate::engine::transport::MadeLinks;
use crate::engine::wire::Framed;
use crate::os::{self, Doorbell, Socket};
use crate::protocol::{ConnectionRoute, ControlMessage, Dial, DialError, Lane, Purpose};
use crate::{Error, ErrorKind};

/// Which end of a pair's shared memory each rank takes.
const LISTENERS_SIDE: usize = 0;
const CALLERS_SIDE: usize = 1;

/// What came of a call that reached the right listener.
pub enum Established {
    Control {
        framed: Framed,
        route: ConnectionRoute,
    },
    Links {
        links: Box<MadeLinks>,
        lane: Lane,
        route: ConnectionRoute,
    },
    /// A connection for a path check, on which small packets have passed.
    OpenPath(Socket),
    /// The listener declined, because the pair has or is making another such connection.
    Duplicate,
    /// The listener has closed the communicator, and these are its last messages.
    Closed(Vec<ControlMessage>),
}

/// The listener's side, once it has chosen to accept `caller`.
pub async fn accept(reactor: &Reactor, mesh: &Mesh, caller: PeerCaller, purpose: Purpose) -> io::Result<Established> {
    let PeerCaller { socket, kind, request, .. } = caller;
    let peer = request.from as usize;
    debug_assert!(peer < mesh.roster.len() && peer != mesh.own_rank(), "the monitor drops other callers");
    let mut answer = PeerAnswer::Accepted;
    let mut route = ConnectionRoute::Local;
    if kind == SocketKind::Tcp {
        tune(mesh, &socket, peer, purpose)?;
        if !request.has_ends_of(&socket)? {
            answer = PeerAnswer::AcceptedViaProxy;
        }
        route = route_of(&socket, answer);
    }
    answer.send(reactor, &socket).await?;
    match purpose {
        // A path check can come by either kind of socket, since ranks that count as being on different hosts may still
        // reach each other's local sockets.
        Purpose::PathCheck => swap_large_packets(reactor, &socket).await?,
        Purpose::Data(_) if kind == SocketKind::Local => return offer_memory(reactor, mesh, &socket, peer).await,
        Purpose::Data(_) | Purpose::Control => {}
    }
    Ok(over_socket(mesh, socket, peer, purpose, route))
}

/// Takes the caller's doorbell, and gives it this rank's and the memory. The memory goes last, so that the caller
/// cannot use the link and leave before this end has it.
async fn offer_memory(reactor: &Reactor, mesh: &Mesh, socket: &Socket, peer: usize) -> io::Result<Established> {
    let peers_doorbell = reactor.retry(socket.interest(false), || os::receive_doorbell(socket)).await?;
    let layout = mesh.plan.layout(mesh.own_rank(), peer);
    let own_doorbell = own_doorbell(mesh)?;
    let mapping = reactor.retry_each_tick(|| os::offer_memory(socket, layout.bytes(), own_doorbell)).await?;
    Ok(in_memory(MadeLinks::in_mapping(mapping, LISTENERS_SIDE, layout, peers_doorbell)))
}

/// The caller's counterpart of [`offer_memory`].
async fn accept_memory(reactor: &Reactor, mesh: &Mesh, socket: &Socket, peer: usize) -> io::Result<Established> {
    let layout = mesh.plan.layout(mesh.own_rank(), peer);
    let own_doorbell = own_doorbell(mesh)?;
    reactor.retry_each_tick(|| os::send_doorbell(socket, own_doorbell)).await?;
    let offer = reactor.retry(socket.interest(false), || os::accept_memory(socket, layout.bytes()));
    let (mapping, peers_doorbell) = offer.await?;
    Ok(in_memory(MadeLinks::in_mapping(mapping, CALLERS_SIDE, layout, peers_doorbell)))
}

/// The caller's side. It tries the peer's local socket first, and then TCP.
pub async fn dial(reactor: &Reactor, mesh: &Mesh, dial: Dial) -> Result<Established, DialError> {
    let Dial { peer, purpose, .. } = dial;
    let rank = mesh.own_rank();
    let own = &mesh.roster[rank];
    let theirs = &mesh.roster[peer];
    let request = PeerRequest::new(mesh, peer, purpose);

    let mut local_failure = None;
    // A pair that needs a connection for transfers has found that it shares no memory.
    if own.profile.allows_shm && theirs.profile.allows_shm && purpose != Purpose::Data(Lane::Transfers) {
        match dial_locally(reactor, mesh, dial, request).await {
            Ok(established) => return Ok(established),
            Err(cause) if os::is_out_of_descriptors(&cause) => {
                return Err(DialError::Own(acceptor::out_of_descriptors(cause)));
            }
            Err(cause) => {
                tracing::debug!(rank, peer, %cause, "no shared memory with this peer");
                local_failure = Some(cause.to_string());
            }
        }
    }
    if !own.allows_tcp || !theirs.allows_tcp {
        return Err(shared_memory_error(rank, peer, local_failure));
    }
    dial_tcp(reactor, mesh, dial, request).await.map_err(|cause| tcp_error(rank, peer, cause))
}

/// The error for a pair that may not use TCP. With no `local_failure`, their settings ruled shared memory out too.
fn shared_memory_error(rank: usize, peer: usize, local_failure: Option<String>) -> DialError {
    let why = local_failure.as_deref().unwrap_or("one of them is set to use TCP, or cannot share memory");
    let predicate = format!("cannot share memory with rank {rank}, though the shm transport is required: {why}");
    let error = Error::of_rank(ErrorKind::Unavailable, peer, predicate);
    if local_failure.is_some() { DialError::Refused(error) } else { DialError::Own(error) }
}

fn tcp_error(rank: usize, peer: usize, cause: io::Error) -> DialError {
    if os::is_out_of_descriptors(&cause) {
        return DialError::Own(acceptor::out_of_descriptors(cause));
    }
    let error = Error::of_rank(ErrorKind::RankLost, peer, format_args!("cannot be reached by rank {rank} {cause}"));
    if dial::was_host_reached(&cause) { DialError::Refused(error) } else { DialError::Unreachable(error) }
}

async fn dial_locally(reactor: &Reactor, mesh: &Mesh, dial: Dial, request: PeerRequest) -> io::Result<Established> {
    let socket = reactor.retry_each_tick(|| os::dial_locally(&mesh.roster[dial.peer].local_name())).await?;
    let opening = handshake::hear_opening(reactor, &socket).await?;
    handshake::connect(reactor, &socket, &opening, &mesh.secret, request).await?;
    let answer = PeerAnswer::receive(reactor, &socket).await?;
    if answer != PeerAnswer::Accepted {
        return follow_answer(reactor, mesh, socket, dial, answer).await;
    }
    match dial.purpose {
        Purpose::Data(_) => accept_memory(reactor, mesh, &socket, dial.peer).await,
        Purpose::Control | Purpose::PathCheck => {
            Ok(over_socket(mesh, socket, dial.peer, dial.purpose, ConnectionRoute::Local))
        }
    }
}

async fn dial_tcp(reactor: &Reactor, mesh: &Mesh, dial: Dial, request: PeerRequest) -> io::Result<Established> {
    let options = DialOptions {
        limit: dial.timeout,
        attempt_period: mesh.control.timers.dial_attempt,
        is_proxied: dial.is_proxied,
    };
    let greet = async |socket: &Socket| send_request_by_tcp(reactor, mesh, socket, dial, request).await;
    let greeted = dial::peer(reactor, &mesh.roster[dial.peer], &mesh.addressing, options, greet).await?;
    follow_answer(reactor, mesh, greeted.socket, dial, greeted.answer).await
}

async fn send_request_by_tcp(
    reactor: &Reactor,
    mesh: &Mesh,
    socket: &Socket,
    dial: Dial,
    request: PeerRequest,
) -> io::Result<PeerAnswer> {
    socket.set_tcp_nodelay(true)?;
    tune(mesh, socket, dial.peer, dial.purpose)?;
    let request = request.with_ends_of(socket)?;
    let hearing = handshake::hear_opening(reactor, socket);
    let opening = if dial.is_proxied {
        reactor.within(mesh.control.timers.quiet, hearing).await?
    } else {
        // On a direct path the kernel tells a silent host from a stopped process, which may take as long as it likes.
        hearing.await?
    };
    // From here on the dial has no limit, since the listener may take the connection as soon as it has the request.
    handshake::connect(reactor, socket, &opening, &mesh.secret, request).await?;
    PeerAnswer::receive(reactor, socket).await
}

/// Turns the listener's `answer` into the dial's result.
async fn follow_answer(
    reactor: &Reactor,
    mesh: &Mesh,
    socket: Socket,
    dial: Dial,
    answer: PeerAnswer,
) -> io::Result<Established> {
    match answer {
        PeerAnswer::Closed => reactor.next_message(&mut Framed::new(socket)).await.map(Established::Closed),
        PeerAnswer::Duplicate | PeerAnswer::WrongListener => Ok(Established::Duplicate),
        // After `Linked` the listener closes this connection. If this rank has the link too, the monitor drops the
        // connection. If not, the link broke as it was made, and the closed connection stands for the broken link.
        PeerAnswer::Linked | PeerAnswer::Accepted | PeerAnswer::AcceptedViaProxy => {
            let route = route_of(&socket, answer);
            Ok(over_socket(mesh, socket, dial.peer, dial.purpose, route))
        }
    }
}

fn route_of(socket: &Socket, answer: PeerAnswer) -> ConnectionRoute {
    if answer == PeerAnswer::AcceptedViaProxy {
        ConnectionRoute::Proxied
    } else if tcp::leaves_host(socket) {
        ConnectionRoute::Direct
    } else {
        ConnectionRoute::Loopback
    }
}

/// Wraps a `socket` that itself carries the traffic of `purpose`.
fn over_socket(mesh: &Mesh, socket: Socket, peer: usize, purpose: Purpose, route: ConnectionRoute) -> Established {
    let lane = match purpose {
        Purpose::Control => return Established::Control { framed: Framed::new(socket), route },
        Purpose::PathCheck => return Established::OpenPath(socket),
        Purpose::Data(lane) => lane,
    };
    let rank = mesh.own_rank();
    if mesh.roster[rank].packs_for(&mesh.roster[peer]) {
        socket.records.pack();
    }
    socket.records.limit(mesh.plan.record_limit(lane));
    let links = match lane {
        Lane::Transfers => MadeLinks::pipe_over_tcp(socket),
        Lane::Collectives => MadeLinks::link_over_tcp(socket, mesh.plan.link_piece(rank, peer), mesh.plan.piece()),
    };
    Established::Links { links: Box::new(links), lane, route }
}

fn in_memory(links: MadeLinks) -> Established {
    Established::Links { links: Box::new(links), lane: Lane::Collectives, route: ConnectionRoute::Local }
}

/// Both ends swap what nearly fills an ordinary packet, then a jumbo one, and then more than either. A virtual
/// network may pass a burst whole, and yet drop a lone large packet.
pub async fn swap_large_packets(reactor: &Reactor, socket: &Socket) -> io::Result<()> {
    async fn swap<const BYTES: usize>(reactor: &Reactor, socket: &Socket) -> io::Result<()> {
        reactor.write(socket, &[0u8; BYTES]).await?;
        reactor.read::<[u8; BYTES]>(socket).await?;
        Ok(())
    }
    // The boxes keep these large buffers out of the future of every connection that is accepted.
    Box::pin(swap::<1400>(reactor, socket)).await?;
    Box::pin(swap::<8000>(reactor, socket)).await?;
    Box::pin(swap::<16_000>(reactor, socket)).await
}

fn own_doorbell(mesh: &Mesh) -> io::Result<&Doorbell> {
    mesh.control.wakeup.doorbell().ok_or_else(|| IoKind::Unsupported.into())
}

/// Sets a TCP socket's options, above all those by which the kernel notices that the peer's host has vanished.
fn tune(mesh: &Mesh, socket: &Socket, peer: usize, purpose: Purpose) -> io::Result<()> {
    if mesh.roster[peer].profile.host == mesh.roster[mesh.own_rank()].profile.host {
        socket.stop_pacing();
    }
    if !tcp::leaves_host(socket) {
        return Ok(());
    }
    let timers = &mesh.control.timers;
    match purpose {
        // A data connection may stay full for as long as its reader computes, so it is watched only while idle.
        Purpose::Data(_) => socket.keep_alive(timers.keep_alive, timers.silence),
        Purpose::Control | Purpose::PathCheck => socket.watch_host(timers.keep_alive, timers.quiet),
    }
}
