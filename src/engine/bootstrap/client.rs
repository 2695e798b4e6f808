//! A rank's side of the rendezvous.

use std::io::{self, ErrorKind as IoKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::handshake::{self, Route};
use super::peer_info::{Addressing, PeerInfo};
use super::reactor::{Job, Reactor, advance_all};
use super::rendezvous::Rendezvous;
use super::server::{ClientMessage, Server, ServerMessage, process_token};
use super::{Connected, mesh, network};
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::operation::World;
use crate::os::Stopwatch;
use crate::os::{self, Socket};
use crate::{Error, ErrorKind, Result};

/// How long a running rendezvous can take to answer.
const REPLY: Duration = Duration::from_secs(1);

/// Finds the other ranks and connects to each. It succeeds only once every rank is connected.
pub fn join(rendezvous: &Rendezvous, world: World, settings: &Settings) -> Result<Connected> {
    let (reactor, mut waited) = (&Reactor::default(), Stopwatch::start());
    let (_server, addresses) = if world.rank == 0 && !rendezvous.is_open {
        let (listener, addresses) = rendezvous.listen()?;
        (Some(Server::start(listener, rendezvous.secret, settings)?), addresses)
    } else {
        (None, rendezvous.addresses()?)
    };
    let hosted_by = (!rendezvous.is_open).then_some(0);
    let connection = Framed::new(find(reactor, rendezvous, &addresses, world, settings, &mut waited)?);
    let mut client = Client { reactor, connection, world, settings, hosted_by, has_verdict: false };
    client.run(rendezvous, settings.timeout.saturating_sub(waited.read())).map_err(|error| client.share(error))
}

/// Reaches the rendezvous, waiting for rank 0 to open it if need be.
fn find(
    reactor: &Reactor,
    rendezvous: &Rendezvous,
    addresses: &[SocketAddr],
    world: World,
    settings: &Settings,
    waited: &mut Stopwatch,
) -> Result<Socket> {
    let mut causes = String::from("no answer");
    let call = |&address: &SocketAddr| -> Job<'_, _> {
        Box::pin(async move {
            let connect = async {
                let socket = reactor.dial(address).await?;
                socket.set_tcp_nodelay(true).and_then(|()| socket.watch_host(settings.host_timeout))?;
                handshake::call(reactor, &socket, &rendezvous.secret, Route::RENDEZVOUS).await.map(|()| socket)
            };
            connect.await.map_err(|cause: io::Error| (address, cause))
        })
    };
    let round = |pause| -> Job<'_, _> {
        Box::pin(async move {
            reactor.pause(pause).await;
            reactor.first_of(addresses.iter().map(call)).await
        })
    };
    // Rounds overlap, so that a silent stranger on one candidate port does not stop us trying the others.
    let (mut rounds, mut newest) = (vec![round(Duration::ZERO)], Duration::ZERO);
    loop {
        for outcome in advance_all(&mut rounds) {
            let failures: Vec<(SocketAddr, io::Error)> = match outcome {
                Ok(socket) => return Ok(socket),
                Err(failures) => failures,
            };
            let any = |test: fn(&io::Error) -> bool| failures.iter().any(|(_, cause)| test(cause));
            let is_refusal = |cause: &io::Error| cause.kind() == IoKind::InvalidData;
            let shown = failures.iter().filter(|(_, cause)| is_refusal(cause) || !any(is_refusal)).take(4);
            causes = shown.map(|(address, cause)| format!("{address}: {cause}")).collect::<Vec<_>>().join("; ");
            if any(os::is_out_of_descriptors) {
                return Err(Error::new(ErrorKind::System, format_args!("cannot reach the rendezvous: {causes}")));
            } else if any(is_refusal) && rendezvous.ports.len() == 1 {
                return Err(Error::new(ErrorKind::Protocol, format_args!("the rendezvous cannot be used: {causes}")));
            } else if rendezvous.is_open && !any(handshake::was_hung_up) {
                let why = "the id was used already, or its maker has exited or cannot be reached";
                return Err(Error::new(ErrorKind::RankLost, format_args!("{why}: {causes}")));
            }
        }
        let now = waited.read();
        if now >= settings.timeout {
            let predicate =
                format!("opened no rendezvous that answers (timed out after {:?}): {causes}", settings.timeout);
            return Err(match rendezvous.is_open {
                true => Error::new(ErrorKind::Timeout, format_args!("the id's maker {predicate}")),
                false => Error::of_rank(ErrorKind::Timeout, 0, predicate),
            });
        }
        check_interrupt(world, settings)?;
        if rounds.is_empty() || now > newest + 2 * REPLY {
            rounds.truncate(1);
            rounds.push(round((now / 8).clamp(Duration::from_micros(500), Duration::from_millis(100))));
            newest = now;
        } else {
            reactor.wait();
        }
    }
}

pub fn check_interrupt(world: World, settings: &Settings) -> Result<()> {
    if settings.interrupted() {
        return Err(Error::of_rank(ErrorKind::Aborted, world.rank, "aborted while joining: interrupted"));
    }
    Ok(())
}

struct Client<'a> {
    reactor: &'a Reactor,
    connection: Framed,
    world: World,
    settings: &'a Settings,
    hosted_by: Option<usize>,
    /// Whether the rendezvous has reported a failure, or is past reporting any.
    has_verdict: bool,
}

impl Client<'_> {
    fn run(&mut self, rendezvous: &Rendezvous, patience: Duration) -> Result<Connected> {
        let (World { rank, ranks }, settings) = (self.world, self.settings);
        let addressing = self.addressing(rendezvous)?;
        let (info, listeners) = PeerInfo::new(Some(&addressing), settings)?;
        self.report(&ClientMessage::Join { rank, ranks, process: process_token(), info });
        let roster = match self.demand(patience)? {
            ServerMessage::Roster(roster) if roster.len() == ranks => roster,
            _ => return Err(self.blame_host(ErrorKind::Protocol, "sent no proper roster")),
        };
        let (reactor, world) = (self.reactor, self.world);
        let invitation =
            mesh::Invitation { world, cards: &roster, listeners, secret: rendezvous.secret, site: addressing };
        let connected = mesh::connect(reactor, invitation, settings, &mut || self.hear().map(drop))?;
        self.report(&ClientMessage::Connected);
        // The ranks that miss a connection reach their deadline first, and know whom to name.
        let verdict = self.demand(settings.timeout + REPLY);
        // If the rendezvous died while it told the ranks, some have joined, and must not take this one for lost.
        verdict.inspect_err(|error| drop(connected.control.fail(error.clone()))).map(|_| connected)
    }

    /// The next answer. If that takes longer than `patience`, the rendezvous is asked whom to name.
    fn demand(&mut self, patience: Duration) -> Result<ServerMessage> {
        if let Some(answer) = self.next(patience)? {
            return Ok(answer);
        }
        self.report(&ClientMessage::Overdue(self.settings.timeout));
        let silent = "does not answer: it is stopped or cannot be reached";
        self.next(REPLY)?.ok_or_else(|| self.blame_host(ErrorKind::Timeout, silent))
    }

    /// Peers are given the address by which this rank reached the rendezvous, since that one is known to work.
    fn addressing(&self, rendezvous: &Rendezvous) -> Result<Addressing> {
        let socket = self.connection.socket();
        let ends = socket.local().and_then(|own| Ok((own.ip(), socket.peer()?.ip())));
        let (own, server) = ends.map_err(|cause| Error::system("read a socket's address", cause))?;
        let bind = match network::chosen_addresses()? {
            _ if self.settings.advertise.is_some() => None,
            _ if rendezvous.is_loopback() => Some(own),
            Some(chosen) => {
                // Rank 0 came by loopback, but the address that it is known by works for the others.
                let known = || rendezvous.addresses().unwrap_or_default().into_iter().map(|address| address.ip());
                let fits = |address: &IpAddr| chosen.contains(address) && !address.is_loopback();
                Some(own).filter(fits).or_else(|| known().find(fits)).or(chosen.first().copied())
            }
            // On the rendezvous's host, any address would have worked. Each peer uses the one that it knows.
            None if own.is_loopback() || own == server => None,
            None => Some(own),
        };
        Ok(Addressing { bind, rendezvous: server })
    }

    fn report(&mut self, report: &ClientMessage) {
        self.connection.send(&wire::encode(report));
    }

    /// An answer that has arrived, other than a failure.
    fn hear(&mut self) -> Result<Option<ServerMessage>> {
        while let Some(answer) = self.reactor.receive(&mut self.connection) {
            match answer {
                Ok(ServerMessage::HostedBy(rank)) => self.hosted_by = Some(rank),
                Ok(ServerMessage::Failed(error)) => {
                    self.has_verdict = true;
                    return Err(error.into());
                }
                Ok(answer) => return Ok(Some(answer)),
                Err(cause) => {
                    return Err(self.blame_host(ErrorKind::RankLost, &format!("is lost while joining: {cause}")));
                }
            }
        }
        Ok(None)
    }

    fn next(&mut self, patience: Duration) -> Result<Option<ServerMessage>> {
        let mut waited = Stopwatch::start();
        loop {
            let answer = self.hear()?;
            if answer.is_some() || waited.read() >= patience {
                return Ok(answer);
            }
            check_interrupt(self.world, self.settings)?;
            self.reactor.wait();
        }
    }

    fn blame_host(&mut self, kind: ErrorKind, predicate: &str) -> Error {
        self.has_verdict = true;
        match self.hosted_by {
            Some(rank) => Error::of_rank(kind, rank, predicate),
            None => Error::new(kind, format_args!("the process that made the id {predicate}")),
        }
    }

    /// Tells the rendezvous of a failure, and returns the first that it heard of, so that all ranks agree.
    fn share(&mut self, error: Error) -> Error {
        if self.has_verdict {
            return error;
        }
        let error = error.or_of_rank(self.world.rank);
        self.report(&ClientMessage::Failed((&error).into()));
        if error.kind() == ErrorKind::Aborted {
            return error;
        }
        self.next(REPLY).err().unwrap_or(error)
    }
}
