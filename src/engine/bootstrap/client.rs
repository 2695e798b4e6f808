//! A rank's side of the rendezvous.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::addressing::Addressing;
use super::connect::{Access, Connected, Network, Origin};
use super::discovery::{Admitted, Discovery, REPLY, check_interrupt};
use super::handshake::{self, Secret};
use super::node::Node;
use super::peer_info::PeerInfo;
use super::progress::{SLOW_JOIN, name_ranks, warn_of_slow_join};
use super::reactor::{Conversation, Reactor, advance};
use super::rendezvous::Rendezvous;
use super::server::{ClientMessage, ServerMessage};
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::operation::World;
use crate::os;
use crate::os::{Socket, Stopwatch};
use crate::{Error, ErrorKind, Result};

/// A rank that the rendezvous has no room for calls again after a pause within this range, which doubles.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(25)..Duration::from_secs(1);

/// Finds the other ranks and connects to its neighbours. It succeeds only once every rank has.
pub fn join(rendezvous: &Rendezvous, world: World, settings: &Settings) -> Result<Connected> {
    join_as(false, rendezvous, world, settings, settings)
}

/// Joins again, to admit replacements. The deadline and the interrupt of `joining` hold only until then.
pub fn rejoin(rendezvous: &Rendezvous, world: World, joining: &Settings, settings: &Settings) -> Result<Connected> {
    join_as(true, rendezvous, world, joining, settings)
}

fn join_as(
    is_survivor: bool,
    rendezvous: &Rendezvous,
    world: World,
    settings: &Settings,
    lasting: &Settings,
) -> Result<Connected> {
    let listen = |addressing: &Addressing, secret: &Arc<Secret>| {
        let node = Node::open(addressing, secret, settings)?;
        let mut info = PeerInfo::behind(node.listeners, addressing, settings)?;
        info.is_survivor = is_survivor;
        Ok((info, node))
    };
    with_roster(
        rendezvous,
        world,
        settings,
        listen,
        |client, Registered { roster, listeners: node, addressing, secret }| {
            let is_replacement = !is_survivor && roster.iter().any(|info| info.is_survivor);
            let origin =
                Some(Origin { ranks: world.ranks, rendezvous: rendezvous.named.as_ref().map(|_| rendezvous.clone()) });
            let network = Network::joined(Access { node, secret, addressing }, world, roster, lasting)?;
            let mut watch = || {
                client.reactor.wait_for(Duration::ZERO);
                client.hear().and_then(|_| check_interrupt(world, settings))
            };
            let connected = Connected { origin, is_replacement, ..network.connect(settings.timeout, &mut watch)? };
            client.send(&ClientMessage::Finished(Vec::new()));
            // The ranks that miss a connection reach their deadline first, and know whom to name.
            let verdict = client.demand(settings.timeout + REPLY);
            // If the rendezvous died while it told the ranks, some have joined, and must not take this one for lost.
            verdict.inspect_err(|error| drop(connected.control.fail(error.clone()))).map(|_| connected)
        },
    )
}

/// What a rank has once all have come to the rendezvous.
pub struct Registered<L> {
    pub roster: Vec<PeerInfo>,
    pub listeners: L,
    pub addressing: Addressing,
    /// What the ranks prove to each other.
    pub secret: Arc<Secret>,
}

/// Registers what `listen` opens with the rendezvous, and runs `work` once all ranks have. A failure reaches them all.
pub fn with_roster<L, T>(
    rendezvous: &Rendezvous,
    world: World,
    settings: &Settings,
    listen: impl FnOnce(&Addressing, &Arc<Secret>) -> Result<(PeerInfo, L)>,
    work: impl FnOnce(&mut Client, Registered<L>) -> Result<T>,
) -> Result<T> {
    let (reactor, mut server, mut waited) = (&Reactor::default(), None, Stopwatch::start());
    let Admitted { socket, ticket } =
        Discovery { reactor, rendezvous, world, settings }.connect(&mut server, &mut waited)?;
    let secret = Arc::new(ticket.job_secret(settings));
    let addressing = Addressing::new(&socket, rendezvous.is_private, settings);
    let mut client = Client::new(Discovery { reactor, rendezvous, world, settings }, socket, waited)?;
    let patience = settings.timeout.saturating_sub(waited.read());
    let registered = addressing.and_then(|addressing| {
        let (info, listeners) = listen(&addressing, &secret)?;
        Ok(Registered { roster: client.register(info, &secret, patience)?, listeners, addressing, secret })
    });
    registered.and_then(|registered| work(&mut client, registered)).map_err(|error| {
        let error = client.share(error);
        server.inspect(|server| server.wait_for_latecomers(settings));
        error
    })
}

pub struct Client<'a> {
    pub reactor: &'a Reactor,
    discovery: Discovery<'a>,
    address: SocketAddr,
    contact: Contact<'a>,
    /// What opens each call, and what has been said since the last one ended.
    introduction: Vec<u8>,
    unsent: Vec<u8>,
    pause: Duration,
    has_roster: bool,
    world: World,
    settings: &'a Settings,
    hosted_by: Option<usize>,
    /// Whether the rendezvous has reported a failure, or is past reporting any.
    has_verdict: bool,
    /// Runs from the start of the join.
    waited: Stopwatch,
    slowness: Slowness,
}

/// How far a rank is with saying whom it is waiting for.
enum Slowness {
    AsksAt(Duration),
    AskedAt(Duration),
    HasSaid,
}

/// A rendezvous with too few descriptors for a connection to every rank has some of them call now and then.
enum Contact<'a> {
    Open(Framed),
    Paused { until: Instant },
    Calling(Conversation<'a, io::Result<Socket>>),
}

impl<'a> Client<'a> {
    fn new(discovery: Discovery<'a>, socket: Socket, mut waited: Stopwatch) -> Result<Self> {
        let Discovery { reactor, rendezvous, world, settings } = discovery;
        // If the rendezvous itself came late, the other ranks are only now finding it.
        let asks_at = if waited.read() < SLOW_JOIN { SLOW_JOIN } else { waited.read() + SLOW_JOIN };
        Ok(Self {
            reactor,
            discovery,
            address: socket.peer().map_err(|cause| Error::system("read a socket's address", cause))?,
            contact: Contact::Open(Framed::new(socket)),
            introduction: Vec::new(),
            unsent: Vec::new(),
            pause: PAUSES.start,
            has_roster: false,
            world,
            settings,
            hosted_by: rendezvous.opener(),
            has_verdict: false,
            waited,
            slowness: Slowness::AsksAt(asks_at),
        })
    }

    fn register(&mut self, info: PeerInfo, secret: &Secret, patience: Duration) -> Result<Vec<PeerInfo>> {
        let World { rank, ranks } = self.world;
        let fingerprint = secret.derive(b"fingerprint").prefix();
        let message = ClientMessage::Join { rank, ranks, process: os::process_token(), fingerprint, info };
        self.introduction = wire::encode(&message);
        self.send(&message);
        match self.demand(patience)? {
            ServerMessage::Roster(roster) if roster.len() == ranks => {
                self.has_roster = true;
                Ok(roster)
            }
            _ => Err(self.blame_host(ErrorKind::Protocol, "sent no proper roster")),
        }
    }

    /// The next answer. If that takes longer than `patience`, the rendezvous is asked whom to name.
    fn demand(&mut self, patience: Duration) -> Result<ServerMessage> {
        if let Some(answer) = self.next(patience)? {
            return Ok(answer);
        }
        self.send(&ClientMessage::Overdue(self.settings.timeout));
        let silent = "does not answer: it is stopped or cannot be reached";
        self.next(REPLY)?.ok_or_else(|| self.blame_host(ErrorKind::Timeout, silent))
    }

    pub fn send(&mut self, message: &ClientMessage) {
        match &mut self.contact {
            Contact::Open(connection) => connection.send(&wire::encode(message)),
            Contact::Paused { until } => {
                *until = os::now();
                self.unsent.extend(wire::encode(message));
            }
            Contact::Calling(_) => self.unsent.extend(wire::encode(message)),
        }
        self.pause = PAUSES.start;
    }

    fn receive(&mut self) -> Option<io::Result<ServerMessage>> {
        loop {
            self.contact = match &mut self.contact {
                Contact::Open(connection) => match self.reactor.receive(connection)? {
                    Ok(ServerMessage::CallAgain) => {
                        // The ranks that keep their connections say who is awaited.
                        self.slowness = Slowness::HasSaid;
                        self.paused()
                    }
                    answer => return Some(answer),
                },
                Contact::Paused { until } if os::now() < *until => return None,
                Contact::Paused { .. } => {
                    let (discovery, address) = (self.discovery, self.address);
                    Contact::Calling(Box::pin(
                        async move { discovery.call(address).await.map(|admitted| admitted.socket) },
                    ))
                }
                Contact::Calling(call) => match advance(call)? {
                    Ok(socket) => {
                        let mut connection = Framed::new(socket);
                        connection.send(&[self.introduction.clone(), std::mem::take(&mut self.unsent)].concat());
                        Contact::Open(connection)
                    }
                    // The call may have come between one job's rendezvous and the next one's.
                    Err(_) if !self.has_roster && self.discovery.rendezvous.named.is_some() => self.paused(),
                    Err(cause) if handshake::was_hung_up(&cause) => self.paused(),
                    Err(cause) => return Some(Err(cause)),
                },
            };
        }
    }

    fn paused(&mut self) -> Contact<'a> {
        self.pause = (2 * self.pause).min(PAUSES.end);
        Contact::Paused { until: os::now() + self.pause }
    }

    /// An answer that has arrived, other than a failure.
    pub fn hear(&mut self) -> Result<Option<ServerMessage>> {
        while let Some(answer) = self.receive() {
            match answer {
                Ok(ServerMessage::HostedBy(rank)) => self.hosted_by = Some(rank),
                Ok(ServerMessage::Awaited(ranks)) if ranks.is_empty() => self.slowness = Slowness::HasSaid,
                Ok(ServerMessage::Awaited(ranks)) => self.say_awaited(&name_ranks(&ranks)),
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
        self.watch_slowness();
        Ok(None)
    }

    /// Asks who is awaited once the join has become slow.
    fn watch_slowness(&mut self) {
        let now = self.waited.read();
        match self.slowness {
            Slowness::AsksAt(due) if now >= due => {
                self.send(&ClientMessage::WhoIsAwaited);
                self.slowness = Slowness::AskedAt(now);
            }
            Slowness::AskedAt(asked) if now >= asked + 2 * REPLY => {
                let holder = self.hosted_by.map_or("the rendezvous".to_owned(), |rank| format!("rank {rank}"));
                self.say_awaited(&format!("{holder}, which does not answer"));
            }
            _ => {}
        }
    }

    fn say_awaited(&mut self, awaited: &str) {
        if !matches!(self.slowness, Slowness::HasSaid) {
            warn_of_slow_join(self.world.rank, awaited, self.settings.timeout);
        }
        self.slowness = Slowness::HasSaid;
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
            None => Error::new(kind, format_args!("the process that holds the rendezvous {predicate}")),
        }
    }

    /// Tells the rendezvous of a failure, and returns the first that it heard of, so that all ranks agree.
    fn share(&mut self, error: Error) -> Error {
        if self.has_verdict {
            return error;
        }
        let error = error.or_of_rank(self.world.rank);
        self.send(&ClientMessage::Failed((&error).into()));
        if error.kind() == ErrorKind::Aborted {
            return error;
        }
        self.next(REPLY).err().unwrap_or(error)
    }
}
