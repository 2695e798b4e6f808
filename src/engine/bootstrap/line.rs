//! A rank's connection to the rendezvous.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::client::Line;
use super::discovery::Discovery;
use super::handshake;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance};
use crate::engine::wire::{self, Framed};
use crate::os::{self, Socket};
use crate::protocol::rendezvous::{ClientMessage, ServerMessage};
use crate::{Error, Result};

/// A rank that the rendezvous has no room for calls again after a pause within this range, which doubles.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(25)..Duration::from_secs(1);

pub struct SocketLine<'a> {
    pub reactor: &'a Reactor,
    discovery: Discovery<'a>,
    address: SocketAddr,
    contact: Contact<'a>,
    /// What opens each call, and what has been said since the last one ended.
    introduction: Vec<u8>,
    unsent: Vec<u8>,
    pause: Duration,
    has_roster: bool,
}

/// A rendezvous with too few descriptors for a connection to every rank has some of them call now and then.
enum Contact<'a> {
    Open(Framed),
    Paused { until: Instant },
    Calling(Conversation<'a, io::Result<Socket>>),
}

impl<'a> SocketLine<'a> {
    pub fn new(discovery: Discovery<'a>, socket: Socket) -> Result<Self> {
        Ok(Self {
            reactor: discovery.reactor,
            discovery,
            address: socket.peer().map_err(|cause| Error::system("read a socket's address", cause))?,
            contact: Contact::Open(Framed::new(socket)),
            introduction: Vec::new(),
            unsent: Vec::new(),
            pause: PAUSES.start,
            has_roster: false,
        })
    }

    fn paused(&mut self) -> Contact<'a> {
        self.pause = (2 * self.pause).min(PAUSES.end);
        Contact::Paused { until: os::now() + self.pause }
    }
}

impl Line for SocketLine<'_> {
    type Info = PeerInfo;

    fn send(&mut self, message: ClientMessage<PeerInfo>) {
        let frame = wire::encode(&message);
        match &mut self.contact {
            Contact::Open(connection) => connection.send(&frame),
            Contact::Paused { until } => {
                *until = os::now();
                self.unsent.extend(&frame);
            }
            Contact::Calling(_) => self.unsent.extend(&frame),
        }
        if let ClientMessage::Join(_) = message {
            self.introduction = frame;
        }
        self.pause = PAUSES.start;
    }

    fn receive(&mut self) -> Option<io::Result<ServerMessage<PeerInfo>>> {
        loop {
            self.contact = match &mut self.contact {
                Contact::Open(connection) => {
                    let message = self.reactor.receive(connection)?;
                    match message {
                        Ok(ServerMessage::CallAgain) => self.contact = self.paused(),
                        Ok(ServerMessage::Roster(_)) => self.has_roster = true,
                        _ => {}
                    }
                    return Some(message);
                }
                Contact::Paused { until } if os::now() < *until => return None,
                Contact::Paused { .. } => {
                    let (discovery, address) = (self.discovery, self.address);
                    Contact::Calling(Box::pin(async move { Ok(discovery.call(address).await?.socket) }))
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

    fn wait(&mut self) {
        self.reactor.wait();
    }
}
