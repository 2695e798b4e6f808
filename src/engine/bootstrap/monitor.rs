//! Drives one communicator's [`Connections`] on its rank's background thread, so that a rank answers even while it
//! computes.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::acceptor;
use super::establish::{self, Established};
use super::mesh::Mesh;
use super::peer_request::{PeerAnswer, PeerCaller};
use super::reactor::{Conversation, Reactor, advance_all};
use crate::engine::control::FamilyState;
use crate::engine::wire;
use crate::protocol::{Action, ConnectionEvent, ConnectionId, Connections, Dial, DialError, Purpose, Reply};
use crate::{Transport, os};

/// How a conversation ended.
enum ConversationEnd {
    /// This rank called a peer.
    Dialled(Dial, Result<Established, DialError>),
    /// A peer called, and this rank accepted.
    Answered { peer: usize, purpose: Purpose, established: io::Result<Established> },
    /// The second half of a path check has ended.
    LargePacketsTried { dial: Dial, have_passed: bool },
    /// A peer called, and this rank declined.
    Declined,
}

/// Does the I/O that one communicator's [`Connections`] machine asks for, and gives the machine the events that follow.
pub struct Monitor<'a> {
    reactor: &'a Reactor,
    mesh: Arc<Mesh>,
    machine: Connections,
    conversations: Vec<Conversation<'a, ConversationEnd>>,
    /// The id of the newest control connection.
    last_connection: ConnectionId,
}

impl<'a> Monitor<'a> {
    pub fn new(reactor: &'a Reactor, mesh: Arc<Mesh>) -> Self {
        let control = &mesh.control;
        let remote = control.world.peers().filter(|&peer| mesh.links.transport(peer) == Some(Transport::Tcp)).collect();
        let machine = control.shared_family.locally(|family| Connections::new(family, control.id, remote));
        Self { reactor, mesh, machine, conversations: Vec::new(), last_connection: 0 }
    }

    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Starts to answer `caller`, or drops it if its request makes no sense. [`advance`](Self::advance) must follow.
    pub fn answer(&mut self, caller: PeerCaller) {
        let Some(purpose) = caller.request.purpose() else { return };
        let peer = caller.request.from as usize;
        let world = self.mesh.control.world;
        if peer >= world.ranks || peer == world.rank {
            return;
        }
        let reactor = self.reactor;
        let mesh = self.mesh.clone();
        match self.machine.answer(peer, purpose) {
            Reply::Accepted => self.conversations.push(Box::pin(async move {
                let established = establish::accept(reactor, &mesh, caller, purpose).await;
                ConversationEnd::Answered { peer, purpose, established }
            })),
            refusal => self.conversations.push(Box::pin(async move {
                _ = PeerAnswer::from(refusal).send(reactor, &caller.socket).await;
                ConversationEnd::Declined
            })),
        }
    }

    /// Does all that can be done without blocking. The conversations run first, outside the control plane's lock.
    pub fn advance(&mut self) {
        let outcomes = advance_all(&mut self.conversations);
        let mesh = self.mesh.clone();
        mesh.control.shared_family.with_state(|state| {
            let now = os::now();
            let mut events = Vec::new();
            for outcome in outcomes {
                self.conclude(state, outcome, &mut events);
                self.handle(now, state, &mut events);
            }
            for (peer, lane) in mesh.links.take_new_requests() {
                events.push(ConnectionEvent::LinkWanted { peer, lane });
            }
            self.read_control_connections(state, &mut events);
            self.handle(now, state, &mut events);
            self.machine.handle_timeout(now, &mut state.family);
            while let Some(action) = self.machine.poll_action() {
                self.act(state, action);
            }
            for (_, framed) in state.connections(mesh.control.id).values_mut() {
                self.reactor.flush(framed);
            }
        });
        if let Some(timeout) = self.machine.poll_timeout() {
            self.reactor.wake_at(timeout);
        }
    }

    /// Gives the machine all `events`, and leaves the list empty.
    fn handle(&mut self, now: Instant, state: &mut FamilyState, events: &mut Vec<ConnectionEvent>) {
        for event in events.drain(..) {
            self.machine.handle_event(now, &mut state.family, event);
        }
    }

    /// Adds a conversation, and has the next wait end at once so that it is advanced.
    fn start(&mut self, conversation: impl Future<Output = ConversationEnd> + 'a) {
        self.conversations.push(Box::pin(conversation));
        self.reactor.wake_at(os::now());
    }

    fn act(&mut self, state: &mut FamilyState, action: Action) {
        let reactor = self.reactor;
        let mesh = self.mesh.clone();
        let connections = state.connections(mesh.control.id);
        match action {
            Action::Dial(dial) => {
                self.start(async move { ConversationEnd::Dialled(dial, establish::dial(reactor, &mesh, dial).await) });
            }
            Action::Send { connection, messages } => {
                if let Some((_, framed)) = connections.get_mut(&connection) {
                    framed.send(&wire::encode(&messages));
                }
            }
            Action::Close { connection } => drop(connections.remove(&connection)),
            Action::GiveUp { peer, lane } => mesh.links.close_request(peer, lane),
            Action::Relay => state.transmit(),
        }
    }

    /// Takes up what a conversation has established, and adds the events that say so.
    fn conclude(&mut self, state: &mut FamilyState, outcome: ConversationEnd, events: &mut Vec<ConnectionEvent>) {
        match outcome {
            ConversationEnd::Dialled(dial, Ok(Established::OpenPath(socket))) => {
                events.push(ConnectionEvent::SmallPacketsPassed { peer: dial.peer });
                let reactor = self.reactor;
                self.start(async move {
                    let have_passed = establish::swap_large_packets(reactor, &socket).await.is_ok();
                    ConversationEnd::LargePacketsTried { dial, have_passed }
                });
            }
            ConversationEnd::Dialled(dial, Ok(established)) => {
                let reply = if let Established::Duplicate = established { Reply::Duplicate } else { Reply::Accepted };
                events.extend(self.take_up(state, dial.peer, established));
                events.push(ConnectionEvent::DialEnded { dial, reply });
            }
            ConversationEnd::Dialled(dial, Err(error)) => events.push(ConnectionEvent::DialFailed { dial, error }),
            ConversationEnd::LargePacketsTried { dial, have_passed } => {
                if have_passed {
                    events.push(ConnectionEvent::LargePacketsPassed { peer: dial.peer });
                }
                events.push(ConnectionEvent::DialEnded { dial, reply: Reply::Accepted });
            }
            ConversationEnd::Answered { peer, purpose, established } => {
                match established {
                    Ok(established) => events.extend(self.take_up(state, peer, established)),
                    Err(cause) if os::is_out_of_descriptors(&cause) => {
                        state.family.replica_mut(self.mesh.control.id).fall_short(acceptor::out_of_descriptors(cause));
                    }
                    Err(cause) => tracing::debug!(peer, %cause, "could not accept a connection"),
                }
                if let Purpose::Data(lane) = purpose {
                    events.push(ConnectionEvent::AcceptEnded { peer, lane });
                }
            }
            ConversationEnd::Declined => {}
        }
    }

    /// Puts a new connection or link to use, and returns the event that says so. A second link to `peer` is dropped.
    fn take_up(&mut self, state: &mut FamilyState, peer: usize, established: Established) -> Option<ConnectionEvent> {
        match established {
            Established::Control { framed, route } => {
                self.last_connection += 1;
                state.connections(self.mesh.control.id).insert(self.last_connection, (peer, framed));
                Some(ConnectionEvent::Connected { peer, connection: self.last_connection, route })
            }
            Established::Links { links, lane, route } if !self.machine.has_link(peer, lane) => {
                links.deliver(&self.mesh.links, peer);
                Some(ConnectionEvent::Linked { peer, lane, route })
            }
            Established::Closed(messages) => Some(ConnectionEvent::Closed { peer, messages }),
            Established::Links { .. } | Established::OpenPath(_) | Established::Duplicate => None,
        }
    }

    /// Adds an event for each message that has arrived, and for each connection that has ended, which is dropped.
    fn read_control_connections(&self, state: &mut FamilyState, events: &mut Vec<ConnectionEvent>) {
        state.connections(self.mesh.control.id).retain(|&connection, &mut (peer, ref mut framed)| {
            while let Some(outcome) = self.reactor.receive(framed) {
                match outcome {
                    Ok(messages) => events.push(ConnectionEvent::Heard { peer, connection, messages }),
                    Err(cause) => {
                        // A plain close would tell the peer that this process has died.
                        framed.socket().reset_on_close();
                        events.push(ConnectionEvent::Ended { peer, connection, ending: (&cause).into() });
                        return false;
                    }
                }
            }
            true
        });
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        let control = &self.mesh.control;
        control.shared_family.with_state(|state| state.connections(control.id).clear());
    }
}
