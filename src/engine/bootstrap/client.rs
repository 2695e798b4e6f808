//! A rank's side of the rendezvous.

use std::time::Duration;

use super::addressing::Addressing;
pub use super::discovery::check_interrupt;
use super::discovery::{Discovery, REPLY};
use super::peer_info::{Listeners, PeerInfo};
use super::reactor::Reactor;
use super::rendezvous::Rendezvous;
use super::server::{ClientMessage, ServerMessage, process_token};
use super::{Connected, mesh};
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::operation::World;
use crate::os::Stopwatch;
use crate::{Error, ErrorKind, Result};

/// Finds the other ranks and connects to each. It succeeds only once every rank is connected.
pub fn join(rendezvous: &Rendezvous, world: World, settings: &Settings) -> Result<Connected> {
    with_roster(rendezvous, world, settings, |client, Registered { roster, listeners, addressing }| {
        let invitation =
            mesh::Invitation { world, cards: &roster, listeners, secret: rendezvous.secret, site: addressing };
        let connected = mesh::connect(client.reactor, invitation, settings, &mut || client.hear().map(drop))?;
        client.send(&ClientMessage::Finished(Vec::new()));
        // The ranks that miss a connection reach their deadline first, and know whom to name.
        let verdict = client.demand(settings.timeout + REPLY);
        // If the rendezvous died while it told the ranks, some have joined, and must not take this one for lost.
        verdict.inspect_err(|error| drop(connected.control.fail(error.clone()))).map(|_| connected)
    })
}

/// What a rank has once all have come to the rendezvous.
pub struct Registered {
    pub roster: Vec<PeerInfo>,
    pub listeners: Listeners,
    pub addressing: Addressing,
}

/// Registers with the rendezvous, and runs `work` once all ranks have. A failure reaches them all.
pub fn with_roster<T>(
    rendezvous: &Rendezvous,
    world: World,
    settings: &Settings,
    work: impl FnOnce(&mut Client, Registered) -> Result<T>,
) -> Result<T> {
    let (reactor, mut server, mut waited) = (&Reactor::default(), None, Stopwatch::start());
    let socket = Discovery { reactor, rendezvous, world, settings }.connect(&mut server, &mut waited)?;
    let (connection, hosted_by) = (Framed::new(socket), rendezvous.opener());
    let mut client = Client { reactor, connection, world, settings, hosted_by, has_verdict: false };
    let registered = client.register(rendezvous, settings.timeout.saturating_sub(waited.read()));
    registered.and_then(|registered| work(&mut client, registered)).map_err(|error| {
        let error = client.share(error);
        server.inspect(|server| server.wait_for_latecomers(settings));
        error
    })
}

pub struct Client<'a> {
    pub reactor: &'a Reactor,
    connection: Framed,
    world: World,
    settings: &'a Settings,
    hosted_by: Option<usize>,
    /// Whether the rendezvous has reported a failure, or is past reporting any.
    has_verdict: bool,
}

impl Client<'_> {
    fn register(&mut self, rendezvous: &Rendezvous, patience: Duration) -> Result<Registered> {
        let (World { rank, ranks }, settings) = (self.world, self.settings);
        let addressing = Addressing::new(self.connection.socket(), rendezvous.is_private, settings)?;
        let (info, listeners) = PeerInfo::new(Some(&addressing), settings)?;
        self.send(&ClientMessage::Join { rank, ranks, process: process_token(), info });
        match self.demand(patience)? {
            ServerMessage::Roster(roster) if roster.len() == ranks => Ok(Registered { roster, listeners, addressing }),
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
        self.connection.send(&wire::encode(message));
    }

    /// An answer that has arrived, other than a failure.
    pub fn hear(&mut self) -> Result<Option<ServerMessage>> {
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
