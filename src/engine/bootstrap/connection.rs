//! Makes one connection between two ranks: by a local socket if they can share memory, and otherwise by TCP.
//!
//! After the handshake the caller sends a [`Request`], and the listener answers with a [`Reply`].

use std::cell::Cell;
use std::io::{self, ErrorKind as IoKind};

use bytemuck::{Pod, Zeroable};

use super::dial;
use super::handshake::{self, Secret};
use super::mesh::{CommunicatorId, Mesh};
use super::peer_info::ListenerId;
use super::reactor::Reactor;
use crate::engine::control::ControlMessage;
use crate::engine::transport::{Link, Wakeup};
use crate::engine::wire::Framed;
use crate::os::{self, Doorbell, Socket, lock};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// Control messages have connections of their own, so that they never queue behind data.
    Control,
    Data,
    PathTest,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub listener: ListenerId,
    pub id: CommunicatorId,
    pub from: u32,
    pub to: u32,
    purpose: u32,
    /// How many control connections the pair has lost, so that a late request cannot replace a good one.
    pub generation: u32,
}

impl Request {
    pub fn purpose(&self) -> Option<Purpose> {
        [Purpose::Control, Purpose::Data, Purpose::PathTest].get(self.purpose as usize).copied()
    }
}

#[derive(Clone, Copy)]
pub enum Reply {
    Accepted,
    /// The pair has this control connection, or the listener's own call will make what is asked for.
    Duplicate,
    /// The listener has a data link to the caller, and makes no second one.
    Linked,
    /// The listener has closed the communicator. Its last control messages follow.
    Closed,
    /// The address leads to another of the job's processes.
    WrongListener,
}

/// A caller that has proved itself and said what it wants.
pub struct Caller {
    pub socket: Socket,
    pub is_local: bool,
    pub request: Request,
    /// The job that it belongs to.
    pub secret: Secret,
}

/// How a conversation ended, if the connection itself worked.
pub enum Made {
    Control { connection: Framed, is_local: bool, generation: u32 },
    Link(Link),
    Duplicate,
    Closed(Vec<ControlMessage>),
    Nothing,
}

pub enum DialError {
    /// The fault is this rank's own, or lies in the settings.
    Own(Error),
    /// The peer's host answered, and nothing there took the call.
    Refused(Error),
    Unreachable(Error),
}

pub async fn greet(reactor: &Reactor, socket: Socket, is_local: bool, secrets: Vec<Secret>) -> io::Result<Caller> {
    if !is_local {
        socket.set_tcp_nodelay(true)?;
    }
    let secret = secrets[handshake::accept(reactor, &socket, &secrets).await?];
    Ok(Caller { request: reactor.read(&socket).await?, socket, is_local, secret })
}

pub async fn reply(reactor: &Reactor, socket: &Socket, reply: Reply) -> io::Result<()> {
    reactor.write(socket, &(reply as u8)).await
}

/// The listener's side, once it has chosen to accept.
pub async fn accept(reactor: &Reactor, mesh: &Mesh, caller: Caller, purpose: Purpose) -> io::Result<Made> {
    let Caller { socket, is_local, request: Request { from, generation, .. }, .. } = caller;
    let peer = from as usize;
    if !is_local {
        tune(mesh, &socket, peer, purpose)?;
    }
    reply(reactor, &socket, Reply::Accepted).await?;
    Ok(match purpose {
        Purpose::Control => Made::Control { connection: Framed::new(socket), is_local, generation },
        Purpose::Data if is_local => {
            // The memory goes last, so that the caller cannot use the link and leave before this end has it.
            let doorbell = reactor.retry(socket.interest(false), || os::receive_doorbell(&socket)).await?;
            let (layout, own) = (mesh.plan.layout(mesh.control.world.rank, peer), own_doorbell(mesh)?);
            let mapping = reactor.insist(|| os::offer_memory(&socket, layout.bytes(), own)).await?;
            Made::Link(Link::in_mapping(mapping, 0, layout, doorbell))
        }
        Purpose::Data => tcp_link(mesh, socket, peer),
        Purpose::PathTest => {
            test_path(reactor, &socket).await?;
            Made::Nothing
        }
    })
}

/// The caller's side.
pub async fn dial(
    reactor: &Reactor,
    mesh: &Mesh,
    peer: usize,
    purpose: Purpose,
    generation: u32,
) -> Result<Made, DialError> {
    let rank = mesh.control.world.rank;
    let (own, theirs) = (&mesh.roster[rank], &mesh.roster[peer]);
    let request = Request {
        listener: theirs.listener,
        id: mesh.id,
        from: rank as u32,
        to: peer as u32,
        purpose: purpose as u32,
        generation,
    };
    let shortage = |cause| DialError::Own(handshake::out_of_descriptors(cause));
    let mut obstacle = None;
    if own.profile.allows_shm && theirs.profile.allows_shm {
        match dial_locally(reactor, mesh, request).await {
            Ok(made) => return Ok(made),
            Err(cause) if os::is_out_of_descriptors(&cause) => return Err(shortage(cause)),
            Err(cause) => {
                tracing::debug!(rank, peer, %cause, "no shared memory with this peer");
                obstacle = Some(cause.to_string());
            }
        }
    }
    if !(own.allows_tcp && theirs.allows_tcp) {
        let why = obstacle.as_deref().unwrap_or("one of them is set to use TCP, or cannot share memory");
        let predicate = format!("cannot share memory with rank {rank}, though the shm transport is required: {why}");
        let error = Error::of_rank(ErrorKind::Unavailable, peer, predicate);
        return Err(if obstacle.is_some() { DialError::Refused(error) } else { DialError::Own(error) });
    }
    dial_tcp(reactor, mesh, request).await.map_err(|cause| {
        let error = Error::of_rank(ErrorKind::RankLost, peer, format_args!("cannot be reached by rank {rank} {cause}"));
        match cause.kind() {
            _ if os::is_out_of_descriptors(&cause) => shortage(cause),
            IoKind::ConnectionRefused | IoKind::InvalidData => DialError::Refused(error),
            _ if handshake::was_hung_up(&cause) => DialError::Refused(error),
            _ => DialError::Unreachable(error),
        }
    })
}

async fn dial_locally(reactor: &Reactor, mesh: &Mesh, request: Request) -> io::Result<Made> {
    let socket = reactor.insist(|| os::dial_locally(&mesh.roster[request.to as usize].local_name())).await?;
    let reply = ask(reactor, mesh, &socket, request).await?;
    if reply != Reply::Accepted as u8 {
        return declined(reactor, mesh, socket, request, reply).await;
    }
    if request.purpose() != Some(Purpose::Data) {
        return Ok(control(socket, true, request));
    }
    let (layout, own) = (mesh.plan.layout(mesh.control.world.rank, request.to as usize), own_doorbell(mesh)?);
    reactor.insist(|| os::send_doorbell(&socket, own)).await?;
    let (mapping, doorbell) =
        reactor.retry(socket.interest(false), || os::accept_memory(&socket, layout.bytes())).await?;
    Ok(Made::Link(Link::in_mapping(mapping, 1, layout, doorbell)))
}

async fn dial_tcp(reactor: &Reactor, mesh: &Mesh, request: Request) -> io::Result<Made> {
    let (peer, purpose) = (request.to as usize, request.purpose().unwrap_or(Purpose::Control));
    let reply = Cell::new(0);
    let greet = async |socket: &Socket| {
        socket.set_tcp_nodelay(true).and_then(|()| tune(mesh, socket, peer, purpose))?;
        ask(reactor, mesh, socket, request).await.map(|answer| reply.set(answer))
    };
    // A dial outlasts any outage that an open connection would.
    let patience = mesh.control.settings.host_timeout * 9 / 20;
    let socket = dial::peer(reactor, &mesh.roster[peer], &mesh.addressing, patience, greet).await?;
    if reply.get() != Reply::Accepted as u8 {
        return declined(reactor, mesh, socket, request, reply.get()).await;
    }
    Ok(match purpose {
        Purpose::Control => control(socket, false, request),
        Purpose::Data => tcp_link(mesh, socket, peer),
        Purpose::PathTest => {
            lock(&mesh.control.path_test).pending = Some((peer, os::now()));
            test_path(reactor, &socket).await?;
            lock(&mesh.control.path_test).pending = None;
            Made::Nothing
        }
    })
}

/// Both ends swap what nearly fills an ordinary packet, then a jumbo one, and then more than either. A virtual
/// network may pass a burst whole, and yet drop a lone large packet.
async fn test_path(reactor: &Reactor, socket: &Socket) -> io::Result<()> {
    async fn swap<const BYTES: usize>(reactor: &Reactor, socket: &Socket) -> io::Result<()> {
        reactor.write(socket, &[0u8; BYTES]).await?;
        reactor.read::<[u8; BYTES]>(socket).await.map(drop)
    }
    swap::<1400>(reactor, socket).await?;
    Box::pin(swap::<8000>(reactor, socket)).await?;
    Box::pin(swap::<16_000>(reactor, socket)).await
}

fn control(socket: Socket, is_local: bool, request: Request) -> Made {
    Made::Control { connection: Framed::new(socket), is_local, generation: request.generation }
}

/// Returns the listener's [`Reply`].
async fn ask(reactor: &Reactor, mesh: &Mesh, socket: &Socket, request: Request) -> io::Result<u8> {
    handshake::connect(reactor, socket, &mesh.secret).await?;
    reactor.write(socket, &request).await?;
    match reactor.read::<u8>(socket).await? {
        reply if reply == Reply::WrongListener as u8 => {
            Err(io::Error::new(IoKind::InvalidData, "another rank listens there"))
        }
        reply => Ok(reply),
    }
}

async fn declined(reactor: &Reactor, mesh: &Mesh, socket: Socket, request: Request, reply: u8) -> io::Result<Made> {
    match reply {
        _ if reply == Reply::Closed as u8 => reactor.next_message(&mut Framed::new(socket)).await.map(Made::Closed),
        // Unless this rank has the link too, it broke as it was made. This connection is closed, and stands for it.
        _ if reply == Reply::Linked as u8 => Ok(tcp_link(mesh, socket, request.to as usize)),
        _ => Ok(Made::Duplicate),
    }
}

fn tcp_link(mesh: &Mesh, socket: Socket, peer: usize) -> Made {
    Made::Link(Link::over_tcp(socket, mesh.plan.link_piece(mesh.control.world.rank, peer)))
}

fn own_doorbell(mesh: &Mesh) -> io::Result<&Doorbell> {
    match &*mesh.control.wakeup {
        Wakeup::Polled(doorbell) => Ok(doorbell),
        Wakeup::Threads { .. } => Err(IoKind::Unsupported.into()),
    }
}

fn tune(mesh: &Mesh, socket: &Socket, peer: usize, purpose: Purpose) -> io::Result<()> {
    if mesh.roster[peer].profile.host == mesh.roster[mesh.control.world.rank].profile.host {
        socket.stop_pacing();
    }
    // A data connection may stay full for as long as its reader computes, so it is not watched.
    if purpose == Purpose::Control {
        super::network::watch_host(socket, mesh.control.settings.host_timeout)
    } else {
        Ok(())
    }
}
