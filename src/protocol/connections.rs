//! Decides whom a rank dials for one communicator, whose calls it takes, and what the end of a connection means.
//!
//! The end of a control connection is never a verdict by itself, unless the peer's own kernel closed it. The rank dials
//! again, and only a dial that fails makes the peer a suspect.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::deadline::Deadline;
use super::family::{CommunicatorId, Family};
use super::message::{ControlMessage, Departure};
use super::overlay;
use super::peer::{Connection, ConnectionId, Ending, Lane, Link, Peer, Route, State, Suspicion, Verdict};
use super::rank_set::RankSet;
use super::timers::Timers;
use crate::Error;
use crate::operation::World;

/// How many data links a rank dials at once, and how many paths it checks.
const DIALS_AT_ONCE: usize = 8;
/// The most ranks that a rank dials to mend the overlay.
const MOST_SUCCESSORS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Control messages have connections of their own, so that they never queue behind data.
    Control,
    Data(Lane),
    /// Shows whether the peer's host can be reached, and then whether large packets pass.
    PathCheck,
}

/// One call to a peer.
#[derive(Clone, Copy, Debug)]
pub struct Dial {
    pub peer: usize,
    pub purpose: Purpose,
    /// How long to go on trying.
    pub patience: Duration,
    /// Whether a connection that has been made may have reached only a proxy.
    pub is_proxied: bool,
    number: u64,
}

/// A listener's answer to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accepted,
    /// The listener's own call will make the link.
    Duplicate,
    /// The listener has that link to the caller, and makes no second one.
    Linked,
}

pub enum DialError {
    /// The fault is this rank's own, or lies in the settings.
    Own(Error),
    /// The peer's host answered, and nothing there took the call.
    Refused(Error),
    Unreachable(Error),
}

pub enum Event {
    /// Either end's call has made a control connection.
    Connected {
        peer: usize,
        connection: ConnectionId,
        route: Route,
    },
    Heard {
        peer: usize,
        connection: ConnectionId,
        messages: Vec<ControlMessage>,
    },
    Ended {
        peer: usize,
        connection: ConnectionId,
        ending: Ending,
    },
    /// A call of this rank's needs a data link.
    LinkWanted {
        peer: usize,
        lane: Lane,
    },
    /// A data link is made. Over a local socket, both lanes are.
    Linked {
        peer: usize,
        lane: Lane,
        route: Route,
    },
    /// The making of a data link that this rank accepted has ended, with the link or without.
    AcceptEnded {
        peer: usize,
        lane: Lane,
    },
    /// A dial has ended without failing. It follows the event that says what the dial made, if anything.
    DialEnded {
        dial: Dial,
        reply: Reply,
    },
    DialFailed {
        dial: Dial,
        error: DialError,
    },
    /// The peer had closed the communicator, and these were its last words.
    Closed {
        peer: usize,
        messages: Vec<ControlMessage>,
    },
    SmallPacketsPassed {
        peer: usize,
    },
    LargePacketsPassed {
        peer: usize,
    },
}

#[derive(Debug)]
pub enum Action {
    Dial(Dial),
    Send {
        connection: ConnectionId,
        messages: Vec<ControlMessage>,
    },
    Close {
        connection: ConnectionId,
    },
    /// The link cannot be made. The control channel says why.
    GiveUp {
        peer: usize,
        lane: Lane,
    },
    /// Send the neighbours what has changed.
    Relay,
}

pub struct Connections {
    id: CommunicatorId,
    world: World,
    timers: Timers,
    /// The peers on other hosts.
    remote: RankSet,
    /// Those with which there has been any dealing.
    peers: BTreeMap<usize, Peer>,
    actions: VecDeque<Action>,
    dials: u64,
    /// How many peers have proved unreachable since one was last reached.
    misses: usize,
    paths_to_check: RankSet,
    repair_at: Option<Instant>,
    heartbeat_at: Option<Instant>,
    relayed_at: Option<Instant>,
    timeout: Option<Instant>,
}

impl Connections {
    /// At the start the higher rank of each pair of neighbours dials.
    pub fn new(family: &Family, id: CommunicatorId, remote: RankSet) -> Self {
        let replica = family.replica(id);
        let world = replica.world;
        let mut this = Self {
            id,
            world,
            timers: replica.timers,
            remote,
            peers: BTreeMap::new(),
            actions: VecDeque::new(),
            dials: 0,
            misses: 0,
            paths_to_check: RankSet::default(),
            repair_at: None,
            heartbeat_at: None,
            relayed_at: None,
            timeout: None,
        };
        for peer in overlay::neighbours(world).iter().filter(|&peer| peer < world.rank) {
            this.dial_control(family, peer, None);
            this.link(peer, Lane::Collectives).is_wanted = world.ranks <= overlay::FULLY_CONNECTED;
        }
        this
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout), if no event comes and nothing else changes.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    pub fn has_link(&self, peer: usize, lane: Lane) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.links[lane as usize].is_made)
    }

    /// Decides on a call from `peer`.
    pub fn answer(&mut self, peer: usize, purpose: Purpose) -> Reply {
        let Purpose::Data(lane) = purpose else { return Reply::Accepted };
        let is_higher = self.world.rank > peer;
        let link = self.link(peer, lane);
        if link.is_made {
            return Reply::Linked;
        }
        // If both ends dial at once, the higher rank's call wins.
        if link.is_accepting || link.is_dialling && is_higher {
            return Reply::Duplicate;
        }
        link.is_accepting = true;
        Reply::Accepted
    }

    /// [`handle_timeout`](Self::handle_timeout) must follow the last of some events.
    pub fn handle_event(&mut self, now: Instant, family: &mut Family, event: Event) {
        match event {
            Event::Connected { peer, connection, route } => self.take_up(now, family, peer, connection, route),
            Event::Heard { peer, connection, messages } => {
                for heard in self.peer(peer).connections.iter_mut().filter(|each| each.id == connection) {
                    heard.has_spoken = true;
                    heard.quiet.restart(now);
                }
                self.hear(now, family, peer, messages);
            }
            Event::Ended { peer, connection, ending } => self.connection_ended(family, peer, connection, ending),
            Event::LinkWanted { peer, lane } => self.want_link(peer, lane),
            Event::Linked { peer, lane, route } => {
                family.note_route(self.id, peer, route);
                self.link(peer, lane).is_made = true;
                self.link(peer, Lane::Transfers).is_made |= route == Route::Local;
            }
            Event::AcceptEnded { peer, lane } => self.link(peer, lane).is_accepting = false,
            Event::DialEnded { dial, reply } => {
                self.end_dial(dial);
                if let (Purpose::Data(lane), Reply::Duplicate) = (dial.purpose, reply) {
                    self.link(dial.peer, lane).deferred_until = Some(now + Timers::REDIAL_DELAY);
                }
            }
            Event::DialFailed { dial, error } => self.dial_failed(now, family, dial, error),
            Event::Closed { peer, messages } => {
                self.hear(now, family, peer, messages);
                self.peer(peer).state = State::Gone;
            }
            Event::SmallPacketsPassed { peer } => {
                family.replica_mut(self.id).large_packets_missing.entry(peer).or_insert(now);
            }
            Event::LargePacketsPassed { peer } => _ = family.replica_mut(self.id).large_packets_missing.remove(&peer),
        }
    }

    /// Does all that is due. It also takes in what other threads have changed in the family.
    pub fn handle_timeout(&mut self, now: Instant, family: &mut Family) {
        self.timeout = None;
        self.keep_proxied_alive(now, family);
        self.judge_suspects(now, family);
        self.dial_required(family);
        self.note_connected(family);
        self.repair_overlay(now, family);
        self.make_links(now, family);
        self.check_paths(family);
        self.relay(now, family);
    }

    fn peer(&mut self, peer: usize) -> &mut Peer {
        debug_assert!(peer < self.world.ranks && peer != self.world.rank);
        self.peers.entry(peer).or_default()
    }

    fn link(&mut self, peer: usize, lane: Lane) -> &mut Link {
        &mut self.peer(peer).links[lane as usize]
    }

    fn peers_where(&self, test: impl Fn(&Peer) -> bool) -> RankSet {
        self.peers.iter().filter(|(_, peer)| test(peer)).map(|(&rank, _)| rank).collect()
    }

    fn unreachable(&self) -> RankSet {
        self.peers_where(|peer| matches!(peer.state, State::Suspect(_) | State::Gone))
    }

    fn wake_at(&mut self, instant: Instant) {
        self.timeout = Some(self.timeout.map_or(instant, |earlier| earlier.min(instant)));
    }

    fn dial(&mut self, family: &Family, peer: usize, purpose: Purpose, patience: Duration) -> u64 {
        self.dials += 1;
        let is_proxied = self.remote.contains(peer) && family.route(self.id, peer) == Route::Proxied;
        self.actions.push_back(Action::Dial(Dial { peer, purpose, patience, is_proxied, number: self.dials }));
        self.dials
    }

    fn end_dial(&mut self, dial: Dial) {
        match dial.purpose {
            Purpose::Control => {}
            Purpose::Data(lane) => self.link(dial.peer, lane).is_dialling = false,
            Purpose::PathCheck => self.peer(dial.peer).is_path_being_checked = false,
        }
    }

    fn relay(&mut self, now: Instant, family: &Family) {
        if !family.has_unsent() {
            return;
        }
        match self.relayed_at.map(|last| last + self.timers.relay) {
            Some(due) if now < due => self.wake_at(due),
            _ => {
                self.relayed_at = Some(now);
                self.actions.push_back(Action::Relay);
            }
        }
    }
}

/// Control connections.
impl Connections {
    fn dial_control(&mut self, family: &Family, peer: usize, after: Option<Ending>) {
        let patience = if after == Some(Ending::Silent) { self.timers.redial } else { self.timers.dial };
        let number = self.dial(family, peer, Purpose::Control, patience);
        self.peer(peer).state = State::Dialling { number, after };
    }

    fn take_up(&mut self, now: Instant, family: &mut Family, rank: usize, id: ConnectionId, route: Route) {
        family.note_route(self.id, rank, route);
        // The last heartbeat may have come a period before an outage began.
        let quiet = Deadline::after(now, self.timers.quiet + self.timers.heartbeat);
        let peer = self.peer(rank);
        peer.connections.push(Connection { id, route, has_spoken: false, quiet });
        if let State::Idle | State::Dialling { .. } = peer.state {
            peer.state = State::Connected;
        }
        self.misses = 0;
        self.actions.push_back(Action::Send { connection: id, messages: family.everything(self.id) });
    }

    fn hear(&mut self, now: Instant, family: &mut Family, peer: usize, messages: Vec<ControlMessage>) {
        for message in messages {
            match message {
                ControlMessage::DialBack(lane) => self.want_link(peer, lane),
                message => family.hear(now, self.id, peer, message),
            }
        }
    }

    fn connection_ended(&mut self, family: &mut Family, rank: usize, id: ConnectionId, ending: Ending) {
        let own = self.world.rank;
        let peer = self.peer(rank);
        let Some(index) = peer.connections.iter().position(|connection| connection.id == id) else { return };
        let Connection { route, has_spoken, .. } = peer.connections.swap_remove(index);
        // A request to dial back may have been lost with it.
        peer.links.iter_mut().for_each(|link| link.has_asked_peer = false);
        let has_lost_last = peer.connections.is_empty() && matches!(peer.state, State::Connected);
        let replica = family.replica_mut(self.id);
        match (&ending, route) {
            (Ending::Corrupt(_), _) => replica.fail(&ending.between_live_ranks(own, rank)),
            // A rank never closes such a connection while it lives, unless it has said that it leaves. That alone is
            // no failure: it may have finished its work.
            (Ending::Closed, Route::Loopback | Route::Direct) | (_, Route::Local)
                if has_spoken && !replica.ended().contains(rank) =>
            {
                let departure = Departure::Died { entered: u64::MAX };
                replica.publish(ControlMessage::Departed { departure, ranks: RankSet::of(rank) });
            }
            _ => {}
        }
        if !has_lost_last {
            return;
        }
        if replica.ended().contains(rank) {
            self.peer(rank).state = State::Gone;
        } else {
            // A process that dies with unread messages resets its connections too. Calling again tells which it was.
            self.dial_control(family, rank, Some(ending));
        }
    }

    fn keep_proxied_alive(&mut self, now: Instant, family: &mut Family) {
        let mut quiet = Vec::new();
        let mut live = Vec::new();
        for (&rank, peer) in &mut self.peers {
            for connection in peer.connections.iter_mut().filter(|each| each.route == Route::Proxied) {
                match connection.quiet.has_passed(now) {
                    true => quiet.push((rank, connection.id)),
                    false => live.push((connection.id, connection.quiet.next_reading())),
                }
            }
        }
        for (rank, connection) in quiet {
            self.actions.push_back(Action::Close { connection });
            self.connection_ended(family, rank, connection, Ending::Silent);
        }
        let is_due = self.heartbeat_at.is_none_or(|due| now >= due);
        let heartbeat_at = if is_due { now + self.timers.heartbeat } else { self.heartbeat_at.unwrap_or(now) };
        self.heartbeat_at = Some(heartbeat_at);
        for (connection, next_reading) in live {
            if is_due {
                self.actions.push_back(Action::Send { connection, messages: Vec::new() });
            }
            self.wake_at(next_reading.min(heartbeat_at));
        }
    }

    fn dial_required(&mut self, family: &Family) {
        for rank in family.replica(self.id).required().iter() {
            if let State::Idle = self.peer(rank).state {
                self.dial_control(family, rank, None);
            }
        }
    }

    fn note_connected(&mut self, family: &mut Family) {
        let needs_link = self.world.ranks <= overlay::FULLY_CONNECTED;
        for rank in family.replica(self.id).unconnected().iter() {
            let peer = self.peer(rank);
            let has_spoken = peer.connections.iter().any(|connection| connection.has_spoken);
            if has_spoken && (!needs_link || peer.links[Lane::Collectives as usize].is_made) {
                family.replica_mut(self.id).note_connected(rank);
            }
        }
    }

    /// Keeps connections to the next few ranks round the ring that remain.
    fn repair_overlay(&mut self, now: Instant, family: &Family) {
        let replica = family.replica(self.id);
        // While the first connections are being made, a successor is only missing if a neighbour has gone.
        if !(replica.unconnected() & replica.present()).is_empty() {
            return;
        }
        let candidates = replica.membership.members() - self.unreachable();
        // Behind one rank that cannot be reached there are often many, and each may take a while to show it.
        let successors = overlay::successors(self.world, candidates).take((2 + self.misses).min(MOST_SUCCESSORS));
        let lacking = successors.collect::<RankSet>() - self.peers_where(|peer| !matches!(peer.state, State::Idle));
        let due = self.repair_at.take().unwrap_or(now + Timers::REPAIR_DELAY);
        if self.misses > 0 || now >= due {
            lacking.iter().for_each(|peer| self.dial_control(family, peer, None));
        } else if !lacking.is_empty() {
            self.repair_at = Some(due);
            self.wake_at(due);
        }
    }
}

/// Peers that cannot be reached.
impl Connections {
    fn dial_failed(&mut self, now: Instant, family: &mut Family, dial: Dial, error: DialError) {
        self.end_dial(dial);
        let by = self.world.rank;
        let exclusion = self.timers.exclusion;
        let peer = self.peer(dial.peer);
        // The peer's own call may have got through meanwhile.
        let after = match (&peer.state, dial.purpose) {
            (State::Suspect(_) | State::Gone, _) => return,
            (State::Dialling { number, after }, Purpose::Control) if *number == dial.number => after.clone(),
            (_, Purpose::Control) => return,
            (State::Connected, Purpose::PathCheck) => return,
            (_, Purpose::Data(lane)) if peer.links[lane as usize].is_made => return,
            (_, Purpose::Data(_) | Purpose::PathCheck) => None,
        };
        let replica = family.replica_mut(self.id);
        let silent = Departure::Silent { by };
        let (error, verdict) = match (error, after) {
            // A check is a help to a call that may well end without it.
            (DialError::Own(_), _) if dial.purpose == Purpose::PathCheck => return,
            (DialError::Own(error), _) => {
                self.peer(dial.peer).state = State::Gone;
                return replica.fall_short(error);
            }
            (DialError::Refused(error), None | Some(Ending::Silent)) => {
                (error, Verdict { departure: Departure::Closed, failure: None })
            }
            (DialError::Refused(error), Some(_)) => {
                (error, Verdict { departure: Departure::Reset { entered: u64::MAX, by }, failure: None })
            }
            (DialError::Unreachable(error), None) if dial.purpose != Purpose::PathCheck => {
                (error.clone(), Verdict { departure: silent, failure: Some(error) })
            }
            // The two had been connected.
            (DialError::Unreachable(_), _) => {
                let error = Ending::Silent.between_live_ranks(by, dial.peer);
                (error, Verdict { departure: silent, failure: Some(silent.error(dial.peer)) })
            }
        };
        replica.report_path_fault(dial.peer, true, &error);
        family.note_unreached(self.id, dial.peer);
        let suspicion = Suspicion { since: Deadline::after(now, exclusion), verdict: Some(verdict) };
        self.peer(dial.peer).state = State::Suspect(suspicion);
        self.misses += 1;
    }

    fn judge_suspects(&mut self, now: Instant, family: &mut Family) {
        let own = self.world.rank;
        let id = self.id;
        for rank in self.peers_where(|peer| matches!(peer.state, State::Suspect(_))).iter() {
            let replica = family.replica_mut(id);
            let state = &mut self.peer(rank).state;
            let State::Suspect(Suspicion { since, verdict }) = state else { continue };
            // A suspect that speaks up has one of the pair excluded, so while both are members it has not.
            let members = replica.membership.members();
            if !members.contains(rank) || !members.contains(own) {
                *state = State::Gone;
                continue;
            }
            let waited = since.waited(now);
            if let Some(Verdict { departure, failure }) = verdict.take_if(|_| waited >= Timers::CONFIRMATION) {
                replica.publish(ControlMessage::Departed { departure, ranks: RankSet::of(rank) });
                failure.iter().for_each(|error| replica.fail(error));
            }
            if since.has_passed(now) {
                replica.exclude(RankSet::of(rank));
                *state = State::Gone;
                continue;
            }
            let next = if verdict.is_some() { now + (Timers::CONFIRMATION - waited) } else { since.next_reading() };
            self.wake_at(next);
        }
    }

    fn check_paths(&mut self, family: &mut Family) {
        let replica = family.replica_mut(self.id);
        let wanted = replica.take_paths_to_check();
        let unwatched = wanted.for_cuts - self.peers_where(|peer| !matches!(peer.state, State::Idle));
        let under_way = self.peers_where(|peer| peer.is_path_being_checked);
        let possible = (self.remote & replica.present()) - self.unreachable() - under_way;
        self.paths_to_check = (self.paths_to_check | unwatched | wanted.for_large_packets) & possible;
        for peer in self.paths_to_check.iter().take(DIALS_AT_ONCE.saturating_sub(under_way.len())) {
            self.paths_to_check.remove(peer);
            self.peer(peer).is_path_being_checked = true;
            self.dial(family, peer, Purpose::PathCheck, self.timers.dial);
        }
    }
}

/// Data links.
impl Connections {
    /// Only the making of the first lane shows whether the pair shares memory, and so needs no second connection.
    fn want_link(&mut self, peer: usize, lane: Lane) {
        self.link(peer, Lane::Collectives).is_wanted = true;
        self.link(peer, lane).is_wanted = true;
    }

    fn make_links(&mut self, now: Instant, family: &Family) {
        let is_lacking = |link: &Link| link.is_wanted && !link.is_made;
        let lacking = self.peers_where(|peer| peer.links.iter().any(is_lacking));
        let hopeless = (lacking - family.replica(self.id).present()) | self.unreachable();
        let mut dialling = self.peers_where(|peer| peer.links.iter().any(|link| link.is_dialling)).len();
        for rank in lacking.iter() {
            let is_lower = self.world.rank < rank;
            let peer = self.peer(rank);
            let Some(lane) = Lane::ALL.into_iter().find(|&lane| is_lacking(&peer.links[lane as usize])) else {
                continue;
            };
            let link = &mut peer.links[lane as usize];
            if link.is_dialling || link.is_accepting {
                continue;
            }
            if hopeless.contains(rank) {
                peer.links.iter_mut().for_each(|link| link.is_wanted = false);
                self.actions.extend(Lane::ALL.map(|lane| Action::GiveUp { peer: rank, lane }));
            } else if let Some(until) = link.deferred_until.filter(|&until| now < until) {
                self.wake_at(until);
            } else if is_lower && let Some(connection) = peer.connections.last().map(|connection| connection.id) {
                // The higher of two neighbours is known to reach the lower, which may not hold the other way round.
                if !std::mem::replace(&mut link.has_asked_peer, true) {
                    self.actions.push_back(Action::Send { connection, messages: vec![ControlMessage::DialBack(lane)] });
                }
            } else if dialling < DIALS_AT_ONCE {
                dialling += 1;
                link.is_dialling = true;
                self.dial(family, rank, Purpose::Data(lane), self.timers.dial);
            }
        }
    }
}
