//! A process's connection to the rendezvous.
//!
//! A rendezvous with too few descriptors for a connection to every rank has some of them hang up and call again now and
//! then. This channel makes those calls, so that its user sees one unbroken connection.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::client::RendezvousChannel;
use super::discovery::Discovery;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance};
use super::{handshake, tcp};
use crate::Result;
use crate::engine::wire::{self, Framed};
use crate::os::{self, Socket};
use crate::protocol::rendezvous::{ClientMessage, ServerMessage};

/// The pause before another call starts from the shortest, and doubles each time up to the longest.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct SocketChannel<'a> {
    discovery: Discovery<'a>,
    /// Where the first connection reached the rendezvous.
    address: SocketAddr,
    state: ChannelState<'a>,
    /// The encoded `Join` message, which opens each new call so that the rendezvous knows the caller.
    introduction: Vec<u8>,
    /// The encoded messages that were sent while there was no connection.
    unsent: Vec<u8>,
    pause: Duration,
    has_roster: bool,
}

enum ChannelState<'a> {
    Open(Framed),
    Paused { until: Instant },
    Calling(Conversation<'a, io::Result<Socket>>),
}

impl<'a> SocketChannel<'a> {
    pub fn new(discovery: Discovery<'a>, socket: Socket) -> Result<Self> {
        Ok(Self {
            discovery,
            address: socket.peer().map_err(tcp::unreadable_address)?,
            state: ChannelState::Open(Framed::new(socket)),
            introduction: Vec::new(),
            unsent: Vec::new(),
            pause: SHORTEST_PAUSE,
            has_roster: false,
        })
    }

    pub fn reactor(&self) -> &'a Reactor {
        self.discovery.reactor
    }

    /// Hangs up, and sets the time of the next call.
    fn pause(&mut self) {
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
        self.state = ChannelState::Paused { until: os::now() + self.pause };
    }

    fn start_call(&mut self) {
        let Self { discovery, address, .. } = *self;
        self.state = ChannelState::Calling(Box::pin(async move { Ok(discovery.call(address).await?.socket) }));
    }

    /// Takes up a new connection, and sends what the rendezvous has missed.
    fn resume(&mut self, socket: Socket) {
        let mut frames = self.introduction.clone();
        frames.append(&mut self.unsent);
        let mut connection = Framed::new(socket);
        connection.send(&frames);
        self.state = ChannelState::Open(connection);
    }

    /// Whether a later call may succeed where one has failed with `cause`.
    fn may_call_again(&self, cause: &io::Error) -> bool {
        // At a named address, the call may have come between one job's rendezvous and the next one's.
        let may_reopen = !self.has_roster && !self.discovery.rendezvous.is_of_id();
        may_reopen || handshake::was_hung_up(cause)
    }
}

impl RendezvousChannel for SocketChannel<'_> {
    type Info = PeerInfo;

    fn send(&mut self, message: ClientMessage<PeerInfo>) {
        let frame = wire::encode(&message);
        match &mut self.state {
            ChannelState::Open(connection) => connection.send(&frame),
            ChannelState::Paused { until } => {
                // A rank with something to say calls at once.
                *until = os::now();
                self.unsent.extend(&frame);
            }
            ChannelState::Calling(_) => self.unsent.extend(&frame),
        }
        if let ClientMessage::Join(_) = message {
            self.introduction = frame;
        }
        self.pause = SHORTEST_PAUSE;
    }

    fn receive(&mut self) -> Option<io::Result<ServerMessage<PeerInfo>>> {
        loop {
            match &mut self.state {
                ChannelState::Open(connection) => {
                    let message = self.discovery.reactor.receive(connection)?;
                    match message {
                        Ok(ServerMessage::CallAgain) => self.pause(),
                        Ok(ServerMessage::Roster(_)) => self.has_roster = true,
                        _ => {}
                    }
                    return Some(message);
                }
                ChannelState::Paused { until } if os::now() < *until => return None,
                ChannelState::Paused { .. } => self.start_call(),
                ChannelState::Calling(call) => match advance(call)? {
                    Ok(socket) => self.resume(socket),
                    Err(cause) if self.may_call_again(&cause) => self.pause(),
                    Err(cause) => return Some(Err(cause)),
                },
            }
        }
    }

    fn wait(&mut self) {
        self.reactor().wait();
    }
}
