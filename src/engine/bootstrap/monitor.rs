//! Drives one communicator's [`Connections`] on its rank's background thread. So a rank answers even while it computes.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::connection::{self, Caller, Made};
use super::handshake;
use super::mesh::Mesh;
use super::reactor::{Conversation, Reactor, advance_all};
use crate::engine::control::State;
use crate::engine::wire;
use crate::protocol::{Action, ConnectionId, Connections, Dial, DialError, Event, Purpose, Reply};
use crate::{Transport, os};

/// How a conversation ended.
enum Outcome {
    Dialled(Dial, Result<Made, DialError>),
    Answered { peer: usize, purpose: Purpose, made: io::Result<Made> },
    LargePacketsTried { dial: Dial, have_passed: bool },
    Declined,
}

pub struct Monitor<'a> {
    reactor: &'a Reactor,
    pub mesh: Arc<Mesh>,
    machine: Connections,
    conversations: Vec<Conversation<'a, Outcome>>,
    last_connection: ConnectionId,
}

impl<'a> Monitor<'a> {
    pub fn new(reactor: &'a Reactor, mesh: Arc<Mesh>) -> Self {
        let control = &mesh.control;
        let remote = control.world.peers().filter(|&peer| mesh.links.transport(peer) == Some(Transport::Tcp)).collect();
        let machine = control.relatives.locally(|family| Connections::new(family, control.id, remote));
        Self { reactor, mesh, machine, conversations: Vec::new(), last_connection: 0 }
    }

    /// [`advance`](Self::advance) must follow.
    pub fn answer(&mut self, caller: Caller) {
        let (reactor, mesh) = (self.reactor, self.mesh.clone());
        let peer = caller.request.from as usize;
        let is_peer = peer < mesh.control.world.ranks && peer != mesh.control.world.rank;
        let (Some(purpose), true) = (caller.request.purpose(), is_peer) else { return };
        self.conversations.push(match self.machine.answer(peer, purpose) {
            Reply::Accepted => Box::pin(async move {
                Outcome::Answered { peer, purpose, made: connection::accept(reactor, &mesh, caller, purpose).await }
            }),
            refusal => Box::pin(async move {
                _ = connection::reply(reactor, &caller.socket, refusal.into()).await;
                Outcome::Declined
            }),
        });
    }

    pub fn advance(&mut self) {
        let outcomes = advance_all(&mut self.conversations);
        let mesh = self.mesh.clone();
        mesh.control.relatives.with_state(|state| {
            let now = os::now();
            let mut events = Vec::new();
            for outcome in outcomes {
                self.conclude(state, outcome, &mut events);
                self.handle(now, state, &mut events);
            }
            events.extend(mesh.links.take_unheard().into_iter().map(|(peer, lane)| Event::LinkWanted { peer, lane }));
            self.read_control_connections(state, &mut events);
            self.handle(now, state, &mut events);
            self.machine.handle_timeout(now, &mut state.family);
            while let Some(action) = self.machine.poll_action() {
                self.act(state, action);
            }
            state.connections(mesh.control.id).values_mut().for_each(|(_, framed)| self.reactor.flush(framed));
        });
        if let Some(timeout) = self.machine.poll_timeout() {
            self.reactor.wake_at(timeout);
        }
    }

    fn handle(&mut self, now: Instant, state: &mut State, events: &mut Vec<Event>) {
        events.drain(..).for_each(|event| self.machine.handle_event(now, &mut state.family, event));
    }

    fn start(&mut self, conversation: impl Future<Output = Outcome> + 'a) {
        self.conversations.push(Box::pin(conversation));
        self.reactor.wake_at(os::now());
    }

    fn act(&mut self, state: &mut State, action: Action) {
        let (reactor, mesh) = (self.reactor, self.mesh.clone());
        let connections = state.connections(mesh.control.id);
        match action {
            Action::Dial(dial) => {
                self.start(async move { Outcome::Dialled(dial, connection::dial(reactor, &mesh, dial).await) });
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

    /// Takes up what a conversation made, and adds the events that say so.
    fn conclude(&mut self, state: &mut State, outcome: Outcome, events: &mut Vec<Event>) {
        match outcome {
            Outcome::Dialled(dial, Ok(Made::OpenPath(socket))) => {
                events.push(Event::SmallPacketsPassed { peer: dial.peer });
                let reactor = self.reactor;
                self.start(async move {
                    let have_passed = connection::swap_large_packets(reactor, &socket).await.is_ok();
                    Outcome::LargePacketsTried { dial, have_passed }
                });
            }
            Outcome::Dialled(dial, Ok(made)) => {
                let reply = if let Made::Duplicate = made { Reply::Duplicate } else { Reply::Accepted };
                events.extend(self.take_up(state, dial.peer, made));
                events.push(Event::DialEnded { dial, reply });
            }
            Outcome::Dialled(dial, Err(error)) => events.push(Event::DialFailed { dial, error }),
            Outcome::LargePacketsTried { dial, have_passed } => {
                events.extend(have_passed.then_some(Event::LargePacketsPassed { peer: dial.peer }));
                events.push(Event::DialEnded { dial, reply: Reply::Accepted });
            }
            Outcome::Answered { peer, purpose, made } => {
                match made {
                    Ok(made) => events.extend(self.take_up(state, peer, made)),
                    Err(cause) if os::is_out_of_descriptors(&cause) => {
                        state.family.replica_mut(self.mesh.control.id).fall_short(handshake::out_of_descriptors(cause));
                    }
                    Err(cause) => tracing::debug!(peer, %cause, "could not accept a connection"),
                }
                if let Purpose::Data(lane) = purpose {
                    events.push(Event::AcceptEnded { peer, lane });
                }
            }
            Outcome::Declined => {}
        }
    }

    fn take_up(&mut self, state: &mut State, peer: usize, made: Made) -> Option<Event> {
        match made {
            Made::Control { framed, route } => {
                self.last_connection += 1;
                state.connections(self.mesh.control.id).insert(self.last_connection, (peer, framed));
                Some(Event::Connected { peer, connection: self.last_connection, route })
            }
            Made::Links { links, lane, route } if !self.machine.has_link(peer, lane) => {
                links.deliver(&self.mesh.links, peer);
                Some(Event::Linked { peer, lane, route })
            }
            Made::Closed(messages) => Some(Event::Closed { peer, messages }),
            Made::Links { .. } | Made::OpenPath(_) | Made::Duplicate => None,
        }
    }

    fn read_control_connections(&self, state: &mut State, events: &mut Vec<Event>) {
        state.connections(self.mesh.control.id).retain(|&connection, &mut (peer, ref mut framed)| {
            while let Some(outcome) = self.reactor.receive(framed) {
                match outcome {
                    Ok(messages) => events.push(Event::Heard { peer, connection, messages }),
                    Err(cause) => {
                        // A plain close would tell the peer that this process has died.
                        framed.socket().reset_on_close();
                        events.push(Event::Ended { peer, connection, ending: (&cause).into() });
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
        control.relatives.with_state(|state| state.connections(control.id).clear());
    }
}
