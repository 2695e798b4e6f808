//! Tests the link between each pair of a job's hosts, with the addresses and the handshake that a join would use.
//!
//! The findings go through the rendezvous, so a link that does not work hides nothing about the others.

use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::addressing::{Addressing, PeerAddress};
use super::dial::{self, Patience};
use super::handshake::{self, Acceptor, Secret};
use super::join::{Attempt, Registered};
use super::network;
use super::peer_info::{Listeners, PeerInfo};
use super::reactor::{Conversation, Reactor, advance_all};
use super::rendezvous::Rendezvous;
use crate::config::Settings;
use crate::config::launcher::Placement;
use crate::operation::World;
use crate::os::{self, Socket};
use crate::protocol::Deadline;
use crate::protocol::rendezvous::Answer;
use crate::{Error, ErrorKind, Result};

/// How long a link may take to connect, or to carry one block.
const PATIENCE: Duration = Duration::from_secs(4);
/// Many packets of any MTU. It is sent and echoed `BLOCKS` times.
type Block = [u8; 32 << 10];
const BLOCKS: usize = 8;
/// Keeps all findings within one frame. Past this, each host tests only the hosts just before it.
const MOST_LINKS: usize = 4096;

/// What the first rank on a host found.
#[derive(Serialize, Deserialize)]
pub struct HostFindings {
    pub name: String,
    pub ranks: Vec<usize>,
    pub addresses: Vec<String>,
    /// The links to earlier hosts.
    pub links: Vec<LinkFindings>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct LinkFindings {
    /// An index among the hosts.
    pub to: usize,
    /// This end's address and the other's, if they connected.
    pub ends: Option<[String; 2]>,
    /// The least time that one byte took there and back.
    pub round_trip_microseconds: Option<u64>,
    pub large_messages_pass: bool,
    pub failure: Option<String>,
}

/// Every rank calls this, and gets the findings of all hosts, in the order of their first ranks.
pub fn probe_network(placement: &Placement, settings: &Settings) -> Result<Vec<HostFindings>> {
    let (rendezvous, world) =
        (Rendezvous::at(&placement.address, settings), World::new(placement.rank, placement.ranks)?);
    let listen = |addressing: &Addressing, _: &_| {
        let listeners = Listeners::open(addressing, settings)?;
        Ok((PeerInfo::behind(listeners.info, addressing, settings)?, listeners))
    };
    Attempt::new(&rendezvous, world, settings).with_roster(
        listen,
        |client, Registered { roster, listeners, addressing, secret }| {
            let secret_of = |rank: usize| secret.derive(format!("probe {rank}").as_bytes());
            let (reactor, hosts) = (client.line.reactor, ranks_by_host(&roster));
            let mut deadline = Deadline::after(os::now(), settings.timeout + 4 * PATIENCE);
            let own = hosts.iter().position(|ranks| ranks[0] == world.rank);
            let test = |to: usize| -> Conversation<'_, LinkFindings> {
                let (peer, secret, addressing) = (&roster[hosts[to][0]], secret_of(hosts[to][0]), &addressing);
                Box::pin(async move {
                    let greet = async |socket: &Socket| {
                        socket.set_tcp_nodelay(true)?;
                        let opening = patiently(reactor, handshake::hear_opening(reactor, socket)).await?;
                        patiently(reactor, handshake::connect(reactor, socket, &opening, &secret, ())).await
                    };
                    let mut link = LinkFindings { to, ..Default::default() };
                    let patience = Patience { limit: PATIENCE, attempt: PATIENCE, is_proxied: false };
                    link.failure = match dial::peer(reactor, peer, addressing, patience, greet).await {
                        Ok(socket) => exercise(reactor, &socket, &mut link).await.err(),
                        Err(cause) => Some(format!("cannot connect {cause}").chars().take(160).collect()),
                    };
                    link
                })
            };
            let mut tests: Vec<_> = (0..own.unwrap_or(0)).rev().take(MOST_LINKS / hosts.len()).map(test).collect();
            let mut acceptor = listeners.tcp.map(Acceptor::new);
            let mut links = Some(Vec::new());
            loop {
                if let Some(acceptor) = &mut acceptor {
                    let secret = secret_of(world.rank);
                    acceptor.admit(reactor, &mut Vec::new(), |socket| Box::pin(echo(reactor, socket, secret)))?;
                }
                links.iter_mut().for_each(|links| links.extend(advance_all(&mut tests)));
                if let Some(mut links) = links.take_if(|_| tests.is_empty()) {
                    links.sort_by_key(|link| link.to);
                    let findings = own.map(|own| describe(hosts[own].clone(), links)).transpose()?;
                    let findings = postcard::to_stdvec(&findings).unwrap_or_default();
                    client.application.finish(os::now(), findings, settings.timeout + 4 * PATIENCE);
                }
                if let Some(Answer::AllFinished(all)) = client.hear()? {
                    return Ok(all.iter().filter_map(|findings| postcard::from_bytes(findings).ok()?).collect());
                }
                if deadline.has_passed(os::now()) {
                    return Err(Error::new(ErrorKind::Timeout, "some ranks did not finish testing the network"));
                }
                reactor.wait();
            }
        },
    )
}

/// Containers under one kernel count as hosts of their own if their addresses differ.
fn ranks_by_host(roster: &[PeerInfo]) -> Vec<Vec<usize>> {
    let identity = |rank: usize| (roster[rank].profile.host, roster[rank].address.as_ref().map(PeerAddress::offered));
    let mut hosts = Vec::<Vec<usize>>::new();
    for rank in 0..roster.len() {
        match hosts.iter_mut().find(|ranks| identity(ranks[0]) == identity(rank)) {
            Some(ranks) => ranks.push(rank),
            None => hosts.push(vec![rank]),
        }
    }
    hosts
}

fn describe(ranks: Vec<usize>, links: Vec<LinkFindings>) -> Result<HostFindings> {
    let mut interfaces = network::interfaces()?;
    if !interfaces[0].address.is_loopback() {
        interfaces.retain(|interface| !interface.address.is_loopback());
    }
    let addresses = interfaces.iter().take(16).map(|it| format!("{} {}", it.name, it.address)).collect();
    Ok(HostFindings { name: gethostname::gethostname().to_string_lossy().into_owned(), ranks, addresses, links })
}

async fn patiently<T>(reactor: &Reactor, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    reactor.within(PATIENCE, work).await
}

async fn exercise(reactor: &Reactor, socket: &Socket, link: &mut LinkFindings) -> Result<(), String> {
    let host = |end: io::Result<SocketAddr>| end.map(|end| end.ip().to_string()).unwrap_or_default();
    link.ends = Some([socket.local(), socket.peer()].map(host));
    for _ in 0..5 {
        let began = Instant::now();
        let trip = async {
            reactor.write(socket, &0u8).await?;
            reactor.read::<u8>(socket).await
        };
        patiently(reactor, trip).await.map_err(|cause| format!("small messages do not pass: {cause}"))?;
        let time = began.elapsed().as_micros() as u64;
        link.round_trip_microseconds = Some(link.round_trip_microseconds.map_or(time, |least| least.min(time)));
    }
    let block = Box::new(std::array::from_fn(|index| (index % 251) as u8));
    for _ in 0..BLOCKS {
        let trip = async {
            reactor.write(socket, &1u8).await?;
            reactor.write::<Block>(socket, &block).await?;
            reactor.read::<Block>(socket).await
        };
        match patiently(reactor, trip).await {
            Ok(echoed) if echoed == *block => {}
            Ok(_) => return Err("large messages arrive altered".into()),
            Err(cause) if cause.kind() == IoKind::TimedOut => {
                return Err("small messages pass and large ones do not: check the MTU of both hosts and between".into());
            }
            Err(cause) => return Err(format!("large messages do not pass: {cause}")),
        }
    }
    link.large_messages_pass = true;
    Ok(())
}

/// Answers a 0 with a 0, and a 1 and a block with that block, until the caller hangs up.
async fn echo(reactor: &Reactor, socket: Socket, secret: Secret) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    handshake::accept::<()>(reactor, &socket, &[secret]).await?;
    loop {
        match reactor.read::<u8>(&socket).await? {
            0 => reactor.write(&socket, &0u8).await?,
            _ => reactor.write(&socket, &reactor.read::<Block>(&socket).await?).await?,
        }
    }
}
