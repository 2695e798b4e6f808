//! Makes one connection between two ranks: by a local socket if they can share memory, and otherwise by TCP.
//!
//! The caller's [`Request`] travels in the handshake, after which the listener gives an [`Answer`].

use std::cell::Cell;
use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;

use bytemuck::{Pod, Zeroable};

use super::dial::{self, Patience};
use super::handshake::{self, Secret};
use super::mesh::Mesh;
use super::network;
use super::peer_info::ListenerId;
use super::reactor::Reactor;
use crate::engine::transport::MadeLinks;
use crate::engine::wire::Framed;
use crate::os::{self, Doorbell, Socket};
use crate::protocol::{CommunicatorId, ControlMessage, Dial, DialError, Lane, Purpose, Reply, Route};
use crate::{Error, ErrorKind};

const PURPOSES: [Purpose; 4] =
    [Purpose::Control, Purpose::Data(Lane::Collectives), Purpose::Data(Lane::Transfers), Purpose::PathCheck];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub listener: ListenerId,
    pub id: CommunicatorId,
    pub from: u32,
    pub to: u32,
    /// An index into [`PURPOSES`].
    purpose: u32,
    /// The caller's end and the listener's, as the caller sees them. It is zeros on a local socket.
    ends: [End; 2],
}

/// An IPv6 address, or a mapped IPv4 one, and a port.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct End {
    address: [u8; 16],
    port: u16,
}

impl From<SocketAddr> for End {
    fn from(end: SocketAddr) -> Self {
        let address = match end {
            SocketAddr::V4(end) => end.ip().to_ipv6_mapped(),
            SocketAddr::V6(end) => *end.ip(),
        };
        Self { address: address.octets(), port: end.port() }
    }
}

impl Request {
    pub fn purpose(&self) -> Option<Purpose> {
        PURPOSES.get(self.purpose as usize).copied()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Accepted,
    /// It is accepted, and the listener sees other addresses than the caller does.
    AcceptedViaProxy,
    Duplicate,
    Linked,
    /// The listener has closed the communicator. Its last control messages follow.
    Closed,
    /// The address leads to another of the job's processes.
    WrongListener,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Accepted => Self::Accepted,
            Reply::Duplicate => Self::Duplicate,
            Reply::Linked => Self::Linked,
        }
    }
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
    Control {
        framed: Framed,
        route: Route,
    },
    Links {
        links: Box<MadeLinks>,
        lane: Lane,
        route: Route,
    },
    /// Small packets pass on it.
    OpenPath(Socket),
    Duplicate,
    Closed(Vec<ControlMessage>),
}

pub async fn greet(reactor: &Reactor, socket: Socket, is_local: bool, secrets: Vec<Secret>) -> io::Result<Caller> {
    if !is_local {
        socket.set_tcp_nodelay(true)?;
    }
    let accepted = handshake::accept(reactor, &socket, &secrets).await?;
    Ok(Caller { socket, is_local, request: accepted.request, secret: secrets[accepted.secret] })
}

pub async fn reply(reactor: &Reactor, socket: &Socket, answer: Answer) -> io::Result<()> {
    reactor.write(socket, &(answer as u8)).await
}

/// The listener's side, once it has chosen to accept.
pub async fn accept(reactor: &Reactor, mesh: &Mesh, caller: Caller, purpose: Purpose) -> io::Result<Made> {
    let Caller { socket, is_local, request, .. } = caller;
    let peer = request.from as usize;
    let mut answer = Answer::Accepted;
    if !is_local {
        tune(mesh, &socket, peer, purpose)?;
        if request.ends != [socket.peer()?.into(), socket.local()?.into()] {
            answer = Answer::AcceptedViaProxy;
        }
    }
    let route = if is_local { Route::Local } else { route(&socket, answer) };
    reply(reactor, &socket, answer).await?;
    match purpose {
        // Ranks that count as being on different hosts may still reach each other's local sockets.
        Purpose::PathCheck => swap_large_packets(reactor, &socket).await?,
        Purpose::Data(_) if is_local => return offer_memory(reactor, mesh, &socket, peer).await,
        Purpose::Data(_) | Purpose::Control => {}
    }
    Ok(made(mesh, socket, peer, purpose, route))
}

/// The memory goes last, so that the caller cannot use the link and leave before this end has it.
async fn offer_memory(reactor: &Reactor, mesh: &Mesh, socket: &Socket, peer: usize) -> io::Result<Made> {
    let doorbell = reactor.retry(socket.interest(false), || os::receive_doorbell(socket)).await?;
    let layout = mesh.plan.layout(mesh.control.world.rank, peer);
    let own = own_doorbell(mesh)?;
    let mapping = reactor.insist(|| os::offer_memory(socket, layout.bytes(), own)).await?;
    Ok(in_memory(MadeLinks::in_mapping(mapping, 0, layout, doorbell)))
}

/// The caller's side.
pub async fn dial(reactor: &Reactor, mesh: &Mesh, dial: Dial) -> Result<Made, DialError> {
    let Dial { peer, purpose, .. } = dial;
    let rank = mesh.control.world.rank;
    let (own, theirs) = (&mesh.roster[rank], &mesh.roster[peer]);
    let request = Request {
        listener: theirs.listener,
        id: mesh.control.id,
        from: rank as u32,
        to: peer as u32,
        purpose: PURPOSES.iter().take_while(|&&other| other != purpose).count() as u32,
        ends: Default::default(),
    };
    let shortage = |cause| DialError::Own(handshake::out_of_descriptors(cause));
    let mut obstacle = None;
    // A pair that needs a connection for transfers has found that it shares no memory.
    if own.profile.allows_shm && theirs.profile.allows_shm && purpose != Purpose::Data(Lane::Transfers) {
        match dial_locally(reactor, mesh, dial, request).await {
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
    dial_tcp(reactor, mesh, dial, request).await.map_err(|cause| {
        let error = Error::of_rank(ErrorKind::RankLost, peer, format_args!("cannot be reached by rank {rank} {cause}"));
        match cause.kind() {
            _ if os::is_out_of_descriptors(&cause) => shortage(cause),
            _ if dial::is_answer(&cause) => DialError::Refused(error),
            _ => DialError::Unreachable(error),
        }
    })
}

async fn dial_locally(reactor: &Reactor, mesh: &Mesh, dial: Dial, request: Request) -> io::Result<Made> {
    let socket = reactor.insist(|| os::dial_locally(&mesh.roster[dial.peer].local_name())).await?;
    let opening = handshake::hear_opening(reactor, &socket).await?;
    handshake::connect(reactor, &socket, &opening, &mesh.secret, request).await?;
    let answer = hear_answer(reactor, &socket).await?;
    if answer != Answer::Accepted {
        return answered(reactor, mesh, socket, dial, answer).await;
    }
    if !matches!(dial.purpose, Purpose::Data(_)) {
        return Ok(made(mesh, socket, dial.peer, dial.purpose, Route::Local));
    }
    let layout = mesh.plan.layout(mesh.control.world.rank, dial.peer);
    let own = own_doorbell(mesh)?;
    reactor.insist(|| os::send_doorbell(&socket, own)).await?;
    let (mapping, doorbell) =
        reactor.retry(socket.interest(false), || os::accept_memory(&socket, layout.bytes())).await?;
    Ok(in_memory(MadeLinks::in_mapping(mapping, 1, layout, doorbell)))
}

async fn dial_tcp(reactor: &Reactor, mesh: &Mesh, dial: Dial, request: Request) -> io::Result<Made> {
    let timers = &mesh.control.timers;
    let answer = Cell::new(Answer::Duplicate);
    let greet = async |socket: &Socket| {
        socket.set_tcp_nodelay(true)?;
        tune(mesh, socket, dial.peer, dial.purpose)?;
        let ends = [socket.local()?.into(), socket.peer()?.into()];
        let hearing = handshake::hear_opening(reactor, socket);
        // On a direct path the kernel tells a silent host from a stopped process, which may take as long as it likes.
        let opening = if dial.is_proxied { reactor.within(timers.quiet, hearing).await? } else { hearing.await? };
        // From here on the dial has no limit, since the listener may take the connection as soon as it has the request.
        handshake::connect(reactor, socket, &opening, &mesh.secret, Request { ends, ..request }).await?;
        answer.set(hear_answer(reactor, socket).await?);
        Ok(())
    };
    let patience = Patience { limit: dial.patience, attempt: timers.dial_attempt, is_proxied: dial.is_proxied };
    let socket = dial::peer(reactor, &mesh.roster[dial.peer], &mesh.addressing, patience, greet).await?;
    answered(reactor, mesh, socket, dial, answer.get()).await
}

async fn hear_answer(reactor: &Reactor, socket: &Socket) -> io::Result<Answer> {
    const USABLE: [Answer; 5] =
        [Answer::Accepted, Answer::AcceptedViaProxy, Answer::Duplicate, Answer::Linked, Answer::Closed];
    let code = reactor.read::<u8>(socket).await?;
    let answer = USABLE.into_iter().find(|&answer| answer as u8 == code);
    answer.ok_or_else(|| io::Error::new(IoKind::InvalidData, "another rank listens there"))
}

async fn answered(reactor: &Reactor, mesh: &Mesh, socket: Socket, dial: Dial, answer: Answer) -> io::Result<Made> {
    match answer {
        Answer::Closed => reactor.next_message(&mut Framed::new(socket)).await.map(Made::Closed),
        Answer::Duplicate | Answer::WrongListener => Ok(Made::Duplicate),
        // Unless this rank has the link too, it broke as it was made. This connection is closed, and stands for it.
        Answer::Linked | Answer::Accepted | Answer::AcceptedViaProxy => {
            let route = route(&socket, answer);
            Ok(made(mesh, socket, dial.peer, dial.purpose, route))
        }
    }
}

fn route(socket: &Socket, answer: Answer) -> Route {
    match answer {
        Answer::AcceptedViaProxy => Route::Proxied,
        _ if network::leaves_host(socket) => Route::Direct,
        _ => Route::Loopback,
    }
}

/// What `socket` itself serves as.
fn made(mesh: &Mesh, socket: Socket, peer: usize, purpose: Purpose, route: Route) -> Made {
    let rank = mesh.control.world.rank;
    if let Purpose::Data(_) = purpose {
        if mesh.roster[rank].packs_for(&mesh.roster[peer]) {
            socket.records.pack();
        }
        socket.records.limit(mesh.plan.record_limit());
    }
    match purpose {
        Purpose::Control => Made::Control { framed: Framed::new(socket), route },
        Purpose::PathCheck => Made::OpenPath(socket),
        Purpose::Data(lane @ Lane::Transfers) => {
            Made::Links { links: Box::new(MadeLinks::pipe_over_tcp(socket)), lane, route }
        }
        Purpose::Data(lane @ Lane::Collectives) => {
            let piece = mesh.plan.link_piece(rank, peer);
            Made::Links { links: Box::new(MadeLinks::link_over_tcp(socket, piece, mesh.plan.piece())), lane, route }
        }
    }
}

fn in_memory(links: MadeLinks) -> Made {
    Made::Links { links: Box::new(links), lane: Lane::Collectives, route: Route::Local }
}

/// Both ends swap what nearly fills an ordinary packet, then a jumbo one, and then more than either. A virtual
/// network may pass a burst whole, and yet drop a lone large packet.
pub async fn swap_large_packets(reactor: &Reactor, socket: &Socket) -> io::Result<()> {
    async fn swap<const BYTES: usize>(reactor: &Reactor, socket: &Socket) -> io::Result<()> {
        reactor.write(socket, &[0u8; BYTES]).await?;
        reactor.read::<[u8; BYTES]>(socket).await.map(drop)
    }
    Box::pin(swap::<1400>(reactor, socket)).await?;
    Box::pin(swap::<8000>(reactor, socket)).await?;
    Box::pin(swap::<16_000>(reactor, socket)).await
}

fn own_doorbell(mesh: &Mesh) -> io::Result<&Doorbell> {
    mesh.control.wakeup.doorbell().ok_or_else(|| IoKind::Unsupported.into())
}

fn tune(mesh: &Mesh, socket: &Socket, peer: usize, purpose: Purpose) -> io::Result<()> {
    if mesh.roster[peer].profile.host == mesh.roster[mesh.control.world.rank].profile.host {
        socket.stop_pacing();
    }
    let timers = &mesh.control.timers;
    match purpose {
        _ if !network::leaves_host(socket) => Ok(()),
        // It may stay full for as long as its reader computes, so only an idle one is watched.
        Purpose::Data(_) => socket.keep_alive(timers.keep_alive, timers.silence),
        Purpose::Control | Purpose::PathCheck => socket.watch_host(timers.keep_alive, timers.quiet),
    }
}
