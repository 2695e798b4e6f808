//! Connects every pair of ranks on a roster: by shared memory if that works, and otherwise by TCP.
//!
//! The higher rank dials. A pair that shares memory keeps the local socket that carried it as its control
//! line. Any other pair has two TCP connections, so that control notes never queue behind data.

use std::io::{self, ErrorKind as IoKind};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Connected;
use super::client::check_interrupt;
use super::handshake::{self, Acceptor, Route, Secret};
use super::peer_info::{Listeners, PeerInfo, Site};
use super::reactor::{Job, Reactor, advance_all};
use crate::config::Settings;
use crate::engine::control::{Control, Line};
use crate::engine::plan::Plan;
use crate::engine::transport::{Layout, Link, ShmLink, TcpLink, Wakeup};
use crate::engine::wire::Framed;
use crate::operation::World;
use crate::os::Stopwatch;
use crate::os::{self, Doorbell, Socket};
use crate::{Error, ErrorKind, Result};

/// How many peers a rank dials at once.
const DIALS: usize = 4;
/// How often a listener may hang up on us before its rank counts as lost.
const TRIES: usize = 5;
/// A peer that turns us away may only be giving up because of another rank. The true cause has this long to arrive.
const EXPLANATION: Duration = Duration::from_millis(500);

/// What a rank needs to connect.
pub struct Invitation<'a> {
    pub world: World,
    pub cards: &'a [PeerInfo],
    pub listeners: Listeners,
    pub secret: Secret,
    pub site: Site,
}

/// What one conversation gave for a pair.
struct Part {
    peer: usize,
    line: Option<Socket>,
    link: Option<Link>,
}

struct Mesh<'a> {
    reactor: &'a Reactor,
    world: World,
    cards: &'a [PeerInfo],
    secret: Secret,
    site: &'a Site,
    settings: &'a Settings,
    layout: Layout,
    doorbell: &'a Doorbell,
}

/// `watch` is called as this waits, and can end the wait with an error.
pub fn connect(
    reactor: &Reactor,
    Invitation { world, cards, listeners, secret, site }: Invitation<'_>,
    settings: &Settings,
    watch: &mut dyn FnMut() -> Result<()>,
) -> Result<Connected> {
    let (plan, doorbell) = (Plan::new(cards, world.rank), Doorbell::new().map_err(handshake::out_of_descriptors)?);
    let mesh = Mesh { reactor, world, cards, secret, site: &site, settings, layout: plan.layout, doorbell: &doorbell };
    let (lines, links) = mesh.run(listeners, watch)?.into_iter().unzip();
    let control = Control::new(world, settings.clone(), Wakeup::Polled(doorbell));
    control.connect(lines);
    Ok(Connected { control, plan, links, secret, site: Some(site) })
}

impl Mesh<'_> {
    fn run(&self, listeners: Listeners, watch: &mut dyn FnMut() -> Result<()>) -> Result<Vec<(Line, Link)>> {
        let (World { rank, ranks }, timeout, mut waited) = (self.world, self.settings.timeout, Stopwatch::start());
        let mut pairs: Vec<_> = (0..ranks).map(|_| (Line::None, Link::None)).collect();
        let [mut local, mut tcp] =
            [listeners.local, listeners.tcp].map(|door| Some(Acceptor::new(door?, ranks - rank)));
        let (mut to_dial, mut dials) = ((0..rank).rev(), Vec::<Job<'_, _>>::new());
        loop {
            let mut parts = Vec::new();
            if let Some(door) = &mut local {
                door.admit(self.reactor, &mut parts, |socket| Box::pin(self.answer_locally(socket)))?;
            }
            if let Some(door) = &mut tcp {
                door.admit(self.reactor, &mut parts, |socket| Box::pin(self.answer_tcp(socket)))?;
            }
            for peer in to_dial.by_ref().take(DIALS - dials.len()) {
                dials.push(Box::pin(self.dial_or_explain(peer)));
            }
            for part in advance_all(&mut dials) {
                parts.push(part?);
                // There is room for the next dial.
                self.reactor.wake_at(Instant::now());
            }
            for Part { peer, line, link } in parts {
                line.into_iter().for_each(|line| pairs[peer].0 = Line::Socket(Mutex::new(Framed::new(line))));
                link.into_iter().for_each(|link| pairs[peer].1 = link);
            }

            // Nearest first, as they are dialled, so that a rank that is not yet dialled is not blamed.
            let is_missing = |&peer: &usize| matches!(pairs[peer], (Line::None, _) | (_, Link::None));
            let Some(missing) = (0..rank).rev().chain(rank + 1..ranks).find(is_missing) else { return Ok(pairs) };
            watch().and_then(|()| check_interrupt(self.world, self.settings))?;
            if waited.read() >= timeout {
                let predicate = format_args!(
                    "did not connect to rank {rank}: it is stopped or cannot be reached (timed out after {timeout:?})"
                );
                return Err(Error::of_rank(ErrorKind::Timeout, missing, predicate));
            }
            self.reactor.wait();
        }
    }

    async fn dial_or_explain(&self, peer: usize) -> Result<Part> {
        let outcome = self.dial(peer).await;
        if outcome.as_ref().is_err_and(|error| error.rank().is_some()) {
            self.reactor.pause(EXPLANATION).await;
        }
        outcome
    }

    async fn dial(&self, peer: usize) -> Result<Part> {
        let (own, theirs, rank) = (&self.cards[self.world.rank], &self.cards[peer], self.world.rank);
        let mut obstacle = io::Error::other("one of them is set to use TCP, or cannot share memory");
        if own.allows_shm && theirs.allows_shm {
            match self.dial_locally(peer).await {
                Ok(part) => return Ok(part),
                Err(cause) if os::is_out_of_descriptors(&cause) => return Err(handshake::out_of_descriptors(cause)),
                Err(cause) => obstacle = cause,
            }
            tracing::debug!(rank, peer, cause = %obstacle, "no shared memory with this peer");
        }
        if !(own.allows_tcp && theirs.allows_tcp) {
            let predicate =
                format_args!("cannot share memory with rank {rank}, though the shm transport is required: {obstacle}");
            return Err(Error::of_rank(ErrorKind::Unavailable, peer, predicate));
        }
        let (line, data) = (self.dial_tcp(peer, false).await?, self.dial_tcp(peer, true).await?);
        Ok(Part { peer, line: Some(line), link: Some(Link::Tcp(TcpLink::new(data, self.layout.piece))) })
    }

    async fn dial_locally(&self, peer: usize) -> io::Result<Part> {
        let socket = self.reactor.insist(|| os::dial_locally(&self.cards[peer].local_name())).await?;
        handshake::call(self.reactor, &socket, &self.secret, self.route(peer, false)).await?;
        let accept = || os::accept_memory(&socket, self.layout.bytes());
        let (mapping, wakeup) = self.reactor.retry(socket.interest(false), accept).await?;
        self.reactor.insist(|| os::send_doorbell(&socket, self.doorbell)).await?;
        let link = ShmLink::mapped(mapping, 1, self.layout, Wakeup::Polled(wakeup));
        Ok(Part { peer, line: Some(socket), link: Some(Link::Shm(link)) })
    }

    async fn answer_locally(&self, socket: Socket) -> io::Result<Part> {
        let (peer, _) = self.answer(&socket).await?;
        let mapping = self.reactor.insist(|| os::offer_memory(&socket, self.layout.bytes(), self.doorbell)).await?;
        let wakeup = self.reactor.retry(socket.interest(false), || os::receive_doorbell(&socket)).await?;
        let link = ShmLink::mapped(mapping, 0, self.layout, Wakeup::Polled(wakeup));
        Ok(Part { peer, line: Some(socket), link: Some(Link::Shm(link)) })
    }

    async fn dial_tcp(&self, peer: usize, is_data: bool) -> Result<Socket> {
        let addresses = self.cards[peer].addresses(self.site)?;
        // Addresses race only to connect. If two finished the handshake, the ends might keep different ones.
        let call = async || {
            let dials = addresses.iter().map(|&address| Box::pin(self.reactor.dial(address)) as Job<'_, _>);
            let last = |mut causes: Vec<io::Error>| causes.pop().unwrap_or_else(|| IoKind::AddrNotAvailable.into());
            let socket = self.reactor.first_of(dials).await.map_err(last)?;
            self.tune(&socket, peer, is_data)?;
            handshake::call(self.reactor, &socket, &self.secret, self.route(peer, is_data)).await.map(|()| socket)
        };
        let mut tries = 1;
        let cause = loop {
            match call().await {
                Ok(socket) => return Ok(socket),
                Err(cause) if tries < TRIES && handshake::was_hung_up(&cause) => tries += 1,
                Err(cause) => break cause,
            }
        };
        if os::is_out_of_descriptors(&cause) {
            return Err(handshake::out_of_descriptors(cause));
        }
        let predicate = format_args!("cannot be reached by rank {} at {addresses:?}: {cause}", self.world.rank);
        Err(Error::of_rank(ErrorKind::RankLost, peer, predicate))
    }

    async fn answer_tcp(&self, socket: Socket) -> io::Result<Part> {
        let (peer, is_data) = self.answer(&socket).await?;
        self.tune(&socket, peer, is_data)?;
        Ok(match is_data {
            true => Part { peer, line: None, link: Some(Link::Tcp(TcpLink::new(socket, self.layout.piece))) },
            false => Part { peer, line: Some(socket), link: None },
        })
    }

    async fn answer(&self, socket: &Socket) -> io::Result<(usize, bool)> {
        let route = handshake::answer(self.reactor, socket, &self.secret, self.world.rank as u32).await?;
        let (peer, dialers) = (route.from as usize, self.world.rank + 1..self.world.ranks);
        if dialers.contains(&peer) { Ok((peer, route.is_data != 0)) } else { Err(IoKind::InvalidData.into()) }
    }

    fn route(&self, peer: usize, is_data: bool) -> Route {
        Route { from: self.world.rank as u32, to: peer as u32, is_data: is_data.into() }
    }

    fn tune(&self, socket: &Socket, peer: usize, is_data: bool) -> io::Result<()> {
        socket.set_tcp_nodelay(true)?;
        if self.cards[peer].host == self.cards[self.world.rank].host {
            socket.stop_pacing();
        }
        // A data connection may stay full for as long as its reader computes, so only the line is watched.
        if is_data { Ok(()) } else { socket.watch_host(self.settings.host_timeout) }
    }
}
