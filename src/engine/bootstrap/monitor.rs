//! Looks after one communicator's connections, on its rank's background thread: makes them, reads the control
//! connections, and reports those that break. So a rank answers even while it computes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind as IoKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{self, Caller, DialError, Made, Purpose, Reply};
use super::handshake;
use super::mesh::Mesh;
use super::reactor::{Conversation, Reactor, advance_all};
use crate::engine::control::{ControlMessage, Departure, PathFault, RankSet, overlay};
use crate::os::{self, lock};
use crate::{Error, Transport};

/// How many data links a rank dials at once.
const DATA_DIALS: usize = 8;
/// A peer that cannot be reached has this long to speak up through other ranks before it counts as lost.
const CONFIRMATION: Duration = Duration::from_millis(200);
/// Ranks mostly leave together, so their places in the overlay are not filled at once.
const REPAIR_DELAY: Duration = Duration::from_millis(200);
/// When both ends dial, the loser waits this long for the winner's call.
const REDIAL_DELAY: Duration = Duration::from_millis(200);
/// For each rank in the world, the least time between two rounds of relaying, so that changes travel together.
const RELAY_PERIOD: Duration = Duration::from_micros(40);

type Key = (usize, Purpose);

enum Event {
    Dialled(Key, Result<Made, DialError>),
    Accepted(Key, io::Result<Made>),
    MayRedial(Key),
    Declined,
}

#[derive(Clone, Copy, Default)]
struct Neighbour {
    generation: u32,
    is_attached: bool,
    is_local: bool,
    /// Until the peer has sent something it may not have taken up the connection, whose end then means nothing.
    has_spoken: bool,
    was_reset: bool,
}

/// A peer that this rank cannot reach.
struct Suspect {
    peer: usize,
    since: Instant,
    /// What to report if the peer does not speak up, until that has been done.
    verdict: Option<(Departure, Option<Error>)>,
}

pub struct Monitor<'a> {
    reactor: &'a Reactor,
    pub mesh: Arc<Mesh>,
    conversations: Vec<Conversation<'a, Event>>,
    dialling: BTreeSet<Key>,
    accepting: BTreeSet<Key>,
    neighbours: BTreeMap<usize, Neighbour>,
    /// The peers to dial for a control connection.
    wanted: RankSet,
    linked: RankSet,
    unreachable: RankSet,
    suspects: Vec<Suspect>,
    /// How many peers have proved unreachable since one was last reached.
    misses: usize,
    repair_at: Option<Instant>,
    relayed_at: Option<Instant>,
}

impl<'a> Monitor<'a> {
    /// At the start the higher rank of each pair dials.
    pub fn new(reactor: &'a Reactor, mesh: Arc<Mesh>) -> Self {
        let world = mesh.control.world;
        let wanted: RankSet = overlay::neighbours(world).iter().filter(|&peer| peer < world.rank).collect();
        if world.ranks <= overlay::FULLY_CONNECTED {
            wanted.iter().for_each(|peer| mesh.links.request(peer));
        }
        let (dialling, accepting, neighbours, linked, unreachable) = Default::default();
        let (conversations, suspects, misses, repair_at, relayed_at) = Default::default();
        Self {
            reactor,
            mesh,
            conversations,
            dialling,
            accepting,
            neighbours,
            wanted,
            linked,
            unreachable,
            suspects,
            misses,
            repair_at,
            relayed_at,
        }
    }

    pub fn advance(&mut self) {
        for event in advance_all(&mut self.conversations) {
            self.handle(event);
        }
        self.read_control_connections();
        self.judge_suspects();
        self.note_missing();
        self.repair_overlay();
        self.start_dials();
        self.relay();
    }

    pub fn answer(&mut self, caller: Caller) {
        let (reactor, mesh, peer) = (self.reactor, self.mesh.clone(), caller.request.from as usize);
        let world = mesh.control.world;
        let Some(purpose) = caller.request.purpose().filter(|_| peer < world.ranks && peer != world.rank) else {
            return;
        };
        let (key, known) = ((peer, purpose), self.neighbours.get(&peer).copied().unwrap_or_default());
        let generation = caller.request.generation;
        // If both ends dial at once, the higher rank's call wins, unless it has missed a lost connection and is refused.
        let own_call_wins = self.dialling.contains(&key) && world.rank > peer && known.generation >= generation;
        let refusal = match purpose {
            Purpose::PathTest => None,
            Purpose::Data if self.linked.contains(peer) => Some(Reply::Linked),
            Purpose::Control if generation < known.generation + u32::from(known.is_attached) => Some(Reply::Duplicate),
            _ => (self.accepting.contains(&key) || own_call_wins).then_some(Reply::Duplicate),
        };
        if let Some(refusal) = refusal {
            return self.start(async move {
                _ = connection::reply(reactor, &caller.socket, refusal).await;
                Event::Declined
            });
        }
        self.accepting.insert(key);
        self.start(async move { Event::Accepted(key, connection::accept(reactor, &mesh, caller, purpose).await) });
    }

    fn start(&mut self, conversation: impl Future<Output = Event> + 'a) {
        self.conversations.push(Box::pin(conversation));
        self.reactor.wake_at(os::now());
    }

    fn start_dials(&mut self) {
        let (mesh, present) = (self.mesh.clone(), self.mesh.control.knowledge().present());
        let is_free = |this: &Self, key| !this.dialling.contains(&key) && !this.accepting.contains(&key);
        for peer in self.wanted.iter() {
            if is_free(self, (peer, Purpose::Control)) {
                self.dial(peer, Purpose::Control);
            }
        }
        let mut data_dials = self.dialling.iter().filter(|(_, purpose)| *purpose == Purpose::Data).count();
        for peer in mesh.links.requested() {
            if !is_free(self, (peer, Purpose::Data)) {
                continue;
            } else if !present.contains(peer) || self.unreachable.contains(peer) {
                mesh.links.give_up(peer);
            } else if data_dials < DATA_DIALS {
                data_dials += 1;
                self.dial(peer, Purpose::Data);
            }
        }
        let tested = lock(&mesh.control.path_test).wanted.take();
        let is_remote = |&peer: &usize| mesh.links.transport(peer) == Some(Transport::Tcp);
        if let Some(peer) = tested.filter(is_remote).filter(|&peer| !self.dialling.contains(&(peer, Purpose::PathTest)))
        {
            self.dial(peer, Purpose::PathTest);
        }
    }

    fn dial(&mut self, peer: usize, purpose: Purpose) {
        let (reactor, mesh) = (self.reactor, self.mesh.clone());
        let known = self.neighbours.get(&peer).filter(|_| purpose == Purpose::Control);
        let generation = known.map_or(0, |neighbour| neighbour.generation);
        self.dialling.insert((peer, purpose));
        self.start(async move {
            Event::Dialled((peer, purpose), connection::dial(reactor, &mesh, peer, purpose, generation).await)
        });
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Dialled(key, Ok(Made::Duplicate)) => {
                let reactor = self.reactor;
                self.start(async move {
                    reactor.pause(REDIAL_DELAY).await;
                    Event::MayRedial(key)
                });
            }
            Event::Dialled(key, outcome) => {
                self.dialling.remove(&key);
                match outcome {
                    _ if key.1 == Purpose::PathTest => {}
                    Ok(made) => self.take_up(key.0, made),
                    Err(error) => self.dial_failed(key, error),
                }
            }
            Event::Accepted(key, outcome) => {
                self.accepting.remove(&key);
                match outcome {
                    Ok(made) => self.take_up(key.0, made),
                    Err(cause) if os::is_out_of_descriptors(&cause) => {
                        self.fall_short(handshake::out_of_descriptors(cause))
                    }
                    Err(cause) => tracing::debug!(peer = key.0, %cause, "could not accept a connection"),
                }
            }
            Event::MayRedial(key) => _ = self.dialling.remove(&key),
            Event::Declined => {}
        }
    }

    fn take_up(&mut self, peer: usize, made: Made) {
        match made {
            Made::Control { connection, is_local, generation } => {
                let neighbour =
                    Neighbour { generation, is_attached: true, is_local, has_spoken: false, was_reset: false };
                self.neighbours.insert(peer, neighbour);
                self.mesh.control.attach(peer, connection);
                (self.wanted, self.misses) = (self.wanted - RankSet::of(peer), 0);
            }
            Made::Link(link) if !self.linked.contains(peer) => {
                self.linked |= RankSet::of(peer);
                let transport = link.transport();
                self.mesh.links.deliver(peer, link, transport);
            }
            Made::Closed(messages) => {
                self.mesh.control.hear(peer, messages);
                self.wanted = self.wanted - RankSet::of(peer);
            }
            Made::Link(_) | Made::Duplicate | Made::Nothing => {}
        }
    }

    /// Fails the communicator for something that this rank lacks.
    pub fn fall_short(&self, error: Error) {
        let error = error.or_of_rank(self.mesh.control.world.rank);
        self.mesh.shortage.get_or_init(|| error.clone());
        self.mesh.control.fail(error);
    }

    fn dial_failed(&mut self, (peer, purpose): Key, error: DialError) {
        let (by, known) = (self.mesh.control.world.rank, self.neighbours.get(&peer).copied().unwrap_or_default());
        // The peer's own call may have got through meanwhile.
        let exists = if purpose == Purpose::Control { known.is_attached } else { self.linked.contains(peer) };
        if exists {
            return;
        }
        self.wanted = self.wanted - RankSet::of(peer);
        match (error, known.was_reset) {
            (DialError::Own(error), _) => {
                self.unreachable |= RankSet::of(peer);
                self.fall_short(error);
            }
            (DialError::Refused(error), true) => {
                let departure = Departure::Reset { entered: u64::MAX, by };
                self.suspect(peer, error, (departure, None));
            }
            (DialError::Refused(error), false) => self.suspect(peer, error, (Departure::Closed, None)),
            (DialError::Unreachable(error), _) => {
                self.suspect(peer, error.clone(), (Departure::Silent { by }, Some(error)))
            }
        }
    }

    /// Reports that `peer` cannot be reached. If it hears of that, it fails the communicator with `error`.
    fn suspect(&mut self, peer: usize, error: Error, verdict: (Departure, Option<Error>)) {
        if !self.unreachable.contains(peer) {
            (self.unreachable, self.misses) = (self.unreachable | RankSet::of(peer), self.misses + 1);
            self.suspects.push(Suspect { peer, since: os::now(), verdict: Some(verdict) });
            self.report_path_fault(peer, true, &error);
        }
    }

    fn report_path_fault(&self, to: usize, is_lasting: bool, error: &Error) {
        let control = &self.mesh.control;
        if control.knowledge().membership.members().contains(to) {
            let path = PathFault { by: control.world.rank, to, is_lasting };
            control.publish(ControlMessage::PathFault { path, error: error.into() });
        }
    }

    /// A suspect that speaks up has one of the pair excluded, so while both are members it has not.
    fn judge_suspects(&mut self) {
        let (control, now) = (&self.mesh.control, os::now());
        self.suspects.retain_mut(|Suspect { peer, since, verdict }| {
            let (ranks, members) = (RankSet::of(*peer), control.knowledge().membership.members());
            // Being wrong about a member costs more than naming it in an error, so that waits longer.
            let due = *since + if verdict.is_some() { CONFIRMATION } else { 2 * control.patience() };
            if !members.includes(&(ranks | RankSet::of(control.world.rank))) {
                return false;
            } else if now < due {
                self.reactor.wake_at(due);
                return true;
            }
            let Some((departure, failure)) = verdict.take() else {
                control.update(|knowledge| knowledge.membership.exclude(ranks));
                return false;
            };
            control.publish(ControlMessage::Departed { departure, ranks });
            // No process ends this way, so there is no need to wait and see whether the rank is missed.
            failure.into_iter().for_each(|error| _ = control.fail(error));
            self.reactor.wake_at(now);
            true
        });
    }

    fn read_control_connections(&mut self) {
        let mut received = Vec::new();
        self.mesh.control.connections().retain(|&peer, connection| {
            while let Some(outcome) = self.reactor.receive::<Vec<ControlMessage>>(connection) {
                let has_ended = outcome.is_err();
                received.push((peer, outcome));
                if has_ended {
                    return false;
                }
            }
            true
        });
        for (peer, outcome) in received {
            match outcome {
                Ok(messages) => {
                    self.neighbours.entry(peer).or_default().has_spoken = true;
                    self.mesh.control.hear(peer, messages);
                }
                Err(cause) => self.connection_ended(peer, &cause),
            }
        }
    }

    fn connection_ended(&mut self, peer: usize, cause: &io::Error) {
        let (control, neighbour) = (self.mesh.control.clone(), self.neighbours.entry(peer).or_default());
        let old =
            std::mem::replace(neighbour, Neighbour { generation: neighbour.generation + 1, ..Neighbour::default() });
        let is_closed = old.is_local || matches!(cause.kind(), IoKind::UnexpectedEof | IoKind::BrokenPipe);
        if cause.kind() == IoKind::InvalidData {
            control.fail(control.broken_connection(peer, cause));
            self.wanted |= RankSet::of(peer);
        } else if !control.knowledge().present().contains(peer) {
            // It has said why.
        } else if !old.has_spoken {
            self.wanted |= RankSet::of(peer);
        } else if is_closed {
            // That alone is no failure: it may have finished its work.
            let (departure, ranks) = (Departure::Died { entered: u64::MAX }, RankSet::of(peer));
            control.change(|knowledge| knowledge.publish(ControlMessage::Departed { departure, ranks }));
        } else if os::is_reset(cause) {
            // A process that dies with unread messages resets its connections too. Calling again tells which it was.
            neighbour.was_reset = true;
            self.wanted |= RankSet::of(peer);
            self.report_path_fault(peer, false, &control.broken_connection(peer, cause));
        } else {
            let departure = Departure::Silent { by: control.world.rank };
            self.suspect(peer, control.broken_connection(peer, cause), (departure, Some(departure.error(peer))));
        }
    }

    fn note_missing(&self) {
        let (mesh, mut missing) = (&self.mesh, lock(&self.mesh.missing));
        let needs_links = mesh.control.world.ranks <= overlay::FULLY_CONNECTED;
        let is_missing = |&peer: &usize| {
            !self.neighbours.get(&peer).is_some_and(|neighbour| neighbour.has_spoken)
                || needs_links && !self.linked.contains(peer)
        };
        if !missing.is_empty() {
            *missing = missing.iter().filter(is_missing).collect();
            if missing.is_empty() {
                drop(missing);
                mesh.control.change(|_| ());
            }
        }
    }

    fn repair_overlay(&mut self) {
        let (control, now) = (&self.mesh.control, os::now());
        if !lock(&self.mesh.missing).is_empty() {
            return;
        }
        let candidates = control.knowledge().membership.members() - self.unreachable;
        self.wanted = self.wanted - (self.wanted - candidates);
        // Behind one rank that cannot be reached there are often many, and each may take a while to show it.
        let successors = overlay::successors(control.world, candidates).take((2 + self.misses).min(32));
        let is_attached = |peer: &usize| self.neighbours.get(peer).is_some_and(|neighbour| neighbour.is_attached);
        let lacking = successors.filter(|peer| !is_attached(peer)).collect::<RankSet>() - self.wanted;
        let due = self.repair_at.take().unwrap_or(now + REPAIR_DELAY);
        if self.misses > 0 || now >= due {
            self.wanted |= lacking;
        } else if !lacking.is_empty() {
            self.repair_at = Some(due);
            self.reactor.wake_at(due);
        }
    }

    fn relay(&mut self) {
        let (control, now) = (&self.mesh.control, os::now());
        if !control.knowledge().has_unsent() {
            return;
        }
        match self.relayed_at.map(|last| last + RELAY_PERIOD * control.world.ranks as u32) {
            Some(due) if now < due => self.reactor.wake_at(due),
            _ => {
                control.send_unsent();
                self.relayed_at = Some(now);
                // A connection may have taken only a part.
                self.reactor.wake_at(now);
            }
        }
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        self.mesh.control.connections().clear();
    }
}
