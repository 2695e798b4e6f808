//! Tests the link between each pair of a job's hosts, with the addresses and the handshake that a join would use.
//!
//! The findings go through the rendezvous, so a link that does not work hides nothing about the others.

use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::acceptor::Acceptor;
use super::addressing::{Addressing, PeerAddress};
use super::client::Client;
use super::dial::{self, DialOptions};
use super::join::{JoinAttempt, Listening, Registered};
use super::listeners::Listeners;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance_all};
use super::rendezvous::Rendezvous;
use super::secret::Secret;
use super::socket_channel::SocketChannel;
use super::{handshake, interface_choice};
use crate::config::Settings;
use crate::config::launcher::Placement;
use crate::operation::World;
use crate::os::{self, Socket};
use crate::protocol::Deadline;
use crate::protocol::rendezvous::RendezvousAnswer;
use crate::{Error, ErrorKind, Result};

/// How long a link may take to connect, or to carry one message there and back.
const STEP_LIMIT: Duration = Duration::from_secs(4);
/// The byte that is a whole small message, and the byte that announces a large one.
const SMALL: u8 = 0;
const LARGE: u8 = 1;
/// A large message fills many packets of any MTU.
type LargeMessage = [u8; 32 << 10];
const SMALL_ROUND_TRIPS: usize = 5;
const LARGE_ROUND_TRIPS: usize = 8;
/// These limits keep all findings within one frame. Past the first, each host tests only the hosts just before it.
const MOST_LINKS: usize = 4096;
const MOST_ADDRESSES_SHOWN: usize = 16;
const MOST_FAILURE_CHARACTERS: usize = 160;

/// What the first rank on a host found.
#[derive(Serialize, Deserialize)]
pub struct HostFindings {
    pub name: String,
    pub ranks: Vec<usize>,
    pub addresses: Vec<String>,
    /// The links to earlier hosts.
    pub links: Vec<LinkFindings>,
}

/// What a host found of its link to another.
#[derive(Default, Serialize, Deserialize)]
pub struct LinkFindings {
    /// The other host's index among the hosts.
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
    let rendezvous = Rendezvous::at(&placement.address, settings);
    let world = World::new(placement.rank, placement.ranks)?;
    JoinAttempt::new(&rendezvous, world, settings).with_roster(
        |addressing, _secret| {
            let listeners = Listeners::open(addressing, settings)?;
            let info = PeerInfo::behind(listeners.info, addressing, settings)?;
            Ok(Listening { info, listeners })
        },
        test_links,
    )
}

/// Tests this host's links while it echoes for other hosts' tests, until the rendezvous has every rank's findings.
fn test_links(
    client: &mut Client<'_, SocketChannel<'_>>,
    registered: Registered<Listeners>,
) -> Result<Vec<HostFindings>> {
    let Client { world, settings, .. } = *client;
    let Registered { roster, listeners, addressing, secret } = registered;
    let reactor = client.channel.reactor();
    let limit = settings.timeout + 4 * STEP_LIMIT;
    let mut deadline = Deadline::after(os::now(), limit);

    // The first rank on each host tests the links to the hosts before it. The other ranks test nothing.
    let hosts = ranks_by_host(&roster);
    let own_host = hosts.iter().position(|ranks| ranks[0] == world.rank);
    let mut tests: Vec<Conversation<'_, LinkFindings>> = Vec::new();
    for host in (0..own_host.unwrap_or(0)).rev().take(MOST_LINKS / hosts.len()) {
        let peer = hosts[host][0];
        tests.push(Box::pin(test_link(reactor, &addressing, host, &roster[peer], listeners_secret(&secret, peer))));
    }

    let own_secret = listeners_secret(&secret, world.rank);
    let mut acceptor = listeners.tcp.map(Acceptor::new);
    let mut links = Vec::new();
    let mut has_reported = false;
    loop {
        if let Some(acceptor) = &mut acceptor {
            acceptor.admit(reactor, &mut Vec::new(), |socket| Box::pin(echo(reactor, socket, own_secret)))?;
        }
        links.extend(advance_all(&mut tests));
        if tests.is_empty() && !has_reported {
            has_reported = true;
            let findings = match own_host {
                Some(host) => Some(describe_host(hosts[host].clone(), std::mem::take(&mut links))?),
                None => None,
            };
            client.application.finish(os::now(), postcard::to_stdvec(&findings).unwrap_or_default(), limit);
        }
        if let Some(RendezvousAnswer::AllFinished(all)) = client.poll_answer()? {
            return Ok(all.iter().filter_map(|bytes| decode_findings(bytes)).collect());
        }
        if deadline.has_passed(os::now()) {
            return Err(Error::new(ErrorKind::Timeout, "some ranks did not finish testing the network"));
        }
        reactor.wait();
    }
}

/// Each rank's listener has a secret of its own, so that an address which leads to the wrong rank fails the test.
fn listeners_secret(job_secret: &Secret, rank: usize) -> Secret {
    job_secret.derive(format!("probe {rank}").as_bytes())
}

/// Reads one rank's findings. A rank that is not the first on its host has none.
fn decode_findings(bytes: &[u8]) -> Option<HostFindings> {
    postcard::from_bytes::<Option<HostFindings>>(bytes).unwrap_or(None)
}

/// Lists each host's ranks. Ranks and hosts both come in the order of the ranks' numbers.
fn ranks_by_host(roster: &[PeerInfo]) -> Vec<Vec<usize>> {
    let mut hosts = Vec::<Vec<usize>>::new();
    for (rank, info) in roster.iter().enumerate() {
        match hosts.iter_mut().find(|ranks| is_same_host(&roster[ranks[0]], info)) {
            Some(ranks) => ranks.push(rank),
            None => hosts.push(vec![rank]),
        }
    }
    hosts
}

/// Containers under one kernel count as hosts of their own if their addresses differ.
fn is_same_host(first: &PeerInfo, second: &PeerInfo) -> bool {
    let first_addresses = first.address.as_ref().map(PeerAddress::offered);
    let second_addresses = second.address.as_ref().map(PeerAddress::offered);
    first.profile.host == second.profile.host && first_addresses == second_addresses
}

fn describe_host(ranks: Vec<usize>, mut links: Vec<LinkFindings>) -> Result<HostFindings> {
    links.sort_by_key(|link| link.to);
    let mut interfaces = interface_choice::interfaces()?;
    // Loopback sorts last, and is shown only if there is nothing else.
    if !interfaces[0].address.is_loopback() {
        interfaces.retain(|interface| !interface.address.is_loopback());
    }
    interfaces.truncate(MOST_ADDRESSES_SHOWN);
    let addresses = interfaces.iter().map(|interface| format!("{} {}", interface.name, interface.address)).collect();
    Ok(HostFindings { name: gethostname::gethostname().to_string_lossy().into_owned(), ranks, addresses, links })
}

/// Tests the link to `peer`, which is the first rank on the host with the index `host`.
async fn test_link(
    reactor: &Reactor,
    addressing: &Addressing,
    host: usize,
    peer: &PeerInfo,
    secret: Secret,
) -> LinkFindings {
    let mut link = LinkFindings { to: host, ..Default::default() };
    let options = DialOptions { limit: STEP_LIMIT, attempt_period: STEP_LIMIT, is_proxied: false };
    match dial::peer(reactor, peer, addressing, options, async |socket: &Socket| greet(reactor, socket, &secret).await)
        .await
    {
        Ok(greeted) => link.failure = send_messages(reactor, &greeted.socket, &mut link).await.err(),
        Err(cause) => {
            let failure = format!("cannot connect {cause}");
            link.failure = Some(failure.chars().take(MOST_FAILURE_CHARACTERS).collect());
        }
    }
    link
}

async fn greet(reactor: &Reactor, socket: &Socket, secret: &Secret) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let opening = reactor.within(STEP_LIMIT, handshake::hear_opening(reactor, socket)).await?;
    reactor.within(STEP_LIMIT, handshake::connect(reactor, socket, &opening, secret, ())).await
}

/// Has small and then large messages echoed, and notes in `link` how far that got. An error says what failed.
async fn send_messages(reactor: &Reactor, socket: &Socket, link: &mut LinkFindings) -> Result<(), String> {
    link.ends = Some([ip_as_text(socket.local()), ip_as_text(socket.peer())]);

    let mut quickest = u64::MAX;
    for _ in 0..SMALL_ROUND_TRIPS {
        let began = Instant::now();
        if let Err(cause) = reactor.within(STEP_LIMIT, small_round_trip(reactor, socket)).await {
            return Err(format!("small messages do not pass: {cause}"));
        }
        quickest = quickest.min(began.elapsed().as_micros() as u64);
        link.round_trip_microseconds = Some(quickest);
    }

    // The pattern's period is a prime, so that it does not line up with the size of a packet.
    let message = Box::new(std::array::from_fn(|index| (index % 251) as u8));
    for _ in 0..LARGE_ROUND_TRIPS {
        match reactor.within(STEP_LIMIT, large_round_trip(reactor, socket, &message)).await {
            Ok(echoed) if echoed == *message => {}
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

fn ip_as_text(end: io::Result<SocketAddr>) -> String {
    end.map(|end| end.ip().to_string()).unwrap_or_default()
}

async fn small_round_trip(reactor: &Reactor, socket: &Socket) -> io::Result<u8> {
    reactor.write(socket, &SMALL).await?;
    reactor.read(socket).await
}

async fn large_round_trip(reactor: &Reactor, socket: &Socket, message: &LargeMessage) -> io::Result<LargeMessage> {
    reactor.write(socket, &LARGE).await?;
    reactor.write(socket, message).await?;
    reactor.read(socket).await
}

/// The listener's side of a test. It sends each message back, until the caller hangs up.
async fn echo(reactor: &Reactor, socket: Socket, secret: Secret) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    handshake::accept::<()>(reactor, &socket, &[secret]).await?;
    loop {
        if reactor.read::<u8>(&socket).await? == SMALL {
            reactor.write(&socket, &SMALL).await?;
        } else {
            let message: LargeMessage = reactor.read(&socket).await?;
            reactor.write(&socket, &message).await?;
        }
    }
}
