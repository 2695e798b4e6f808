//! Decides whom a rank dials for one communicator, whose dials it accepts, and what the end of a connection means.
//!
//! The end of a control connection is never a verdict by itself, unless the peer's own kernel closed it. The rank dials
//! again, and only a dial that fails makes the peer a suspect.
//!
//! This file takes the events and the time. `control.rs` keeps the control connections, `links.rs` makes the data links,
//! and `suspects.rs` deals with the peers that cannot be reached.

mod control;
mod interface;
mod links;
mod suspects;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub use self::interface::{Action, ConnectionEvent, Dial, DialError, Purpose, Reply};
use super::family::{CommunicatorId, Family};
use super::overlay;
use super::peer::{ConnectionRoute, Lane, LinkState, Peer, PeerState};
use super::rank_set::RankSet;
use super::timers::Timers;
use crate::operation::World;

/// How many data links a rank dials at once, and how many paths it checks at once.
const DIALS_AT_ONCE: usize = 8;

pub struct Connections {
    id: CommunicatorId,
    world: World,
    timers: Timers,
    /// The peers on other hosts.
    remote: RankSet,
    /// The peers that this rank has had anything to do with. Any other peer is in the default state.
    peers: BTreeMap<usize, Peer>,
    actions: VecDeque<Action>,
    /// How many dials have been started, which is the number of the latest.
    dials: u64,
    /// How many peers have proved unreachable since a control connection was last made.
    misses: usize,
    /// The peers whose path checks wait for earlier checks to end.
    paths_to_check: RankSet,
    /// Since when this rank has lacked a connection to one of its successors in the overlay.
    lacking_since: Option<Instant>,
    /// When to send the next heartbeat on the proxied connections.
    heartbeat_at: Option<Instant>,
    /// When the neighbours were last sent what had changed.
    relayed_at: Option<Instant>,
    /// The earliest time at which something is due.
    timeout: Option<Instant>,
}

impl Connections {
    /// Starts connecting the communicator `id`, whose `remote` peers are on other hosts. The higher rank of each pair of
    /// neighbours dials.
    pub fn new(family: &Family, id: CommunicatorId, remote: RankSet) -> Self {
        let replica = family.replica(id);
        let world = replica.world;
        let mut connections = Self {
            id,
            world,
            timers: replica.timers,
            remote,
            peers: BTreeMap::new(),
            actions: VecDeque::new(),
            dials: 0,
            misses: 0,
            paths_to_check: RankSet::default(),
            lacking_since: None,
            heartbeat_at: None,
            relayed_at: None,
            timeout: None,
        };
        for peer in overlay::neighbours(world).iter().filter(|&peer| peer < world.rank) {
            connections.dial_control(family, peer, None);
            connections.link(peer, Lane::Collectives).is_wanted = world.ranks <= overlay::FULLY_CONNECTED;
        }
        connections
    }

    /// The next thing for the driver to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout), if no event comes and nothing else changes.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    /// Takes in one event. The driver must call [`handle_timeout`](Self::handle_timeout) after each batch of events.
    pub fn handle_event(&mut self, now: Instant, family: &mut Family, event: ConnectionEvent) {
        match event {
            ConnectionEvent::Connected { peer, connection, route } => {
                self.add_connection(now, family, peer, connection, route)
            }
            ConnectionEvent::Heard { peer, connection, messages } => {
                self.note_spoken(now, peer, connection);
                self.hear(now, family, peer, messages);
            }
            ConnectionEvent::Ended { peer, connection, ending } => {
                self.connection_ended(family, peer, connection, ending)
            }
            ConnectionEvent::LinkWanted { peer, lane } => self.want_link(peer, lane),
            ConnectionEvent::Linked { peer, lane, route } => self.note_linked(family, peer, lane, route),
            ConnectionEvent::AcceptEnded { peer, lane } => self.link(peer, lane).is_accepting = false,
            ConnectionEvent::DialEnded { dial, reply } => {
                self.end_dial(dial);
                if let Purpose::Data(lane) = dial.purpose
                    && reply == Reply::Duplicate
                {
                    self.link(dial.peer, lane).deferred_until = Some(now + Timers::REDIAL_DELAY);
                }
            }
            ConnectionEvent::DialFailed { dial, error } => self.dial_failed(now, family, dial, error),
            ConnectionEvent::Closed { peer, messages } => {
                self.hear(now, family, peer, messages);
                self.peer(peer).state = PeerState::Gone;
            }
            ConnectionEvent::SmallPacketsPassed { peer } => {
                family.replica_mut(self.id).note_small_packets_passed(now, peer)
            }
            ConnectionEvent::LargePacketsPassed { peer } => family.replica_mut(self.id).note_large_packets_passed(peer),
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

    fn link(&mut self, peer: usize, lane: Lane) -> &mut LinkState {
        self.peer(peer).link_mut(lane)
    }

    fn peers_where(&self, test: impl Fn(&Peer) -> bool) -> RankSet {
        self.peers.iter().filter(|(_, peer)| test(peer)).map(|(&rank, _)| rank).collect()
    }

    /// The peers to which this rank has a control connection, is dialling one, or has had or tried one.
    fn contacted(&self) -> RankSet {
        self.peers_where(|peer| !matches!(peer.state, PeerState::Idle))
    }

    /// The peers that this rank dials no more.
    fn unreachable(&self) -> RankSet {
        self.peers_where(|peer| matches!(peer.state, PeerState::Suspect(_) | PeerState::Gone))
    }

    /// Has the driver call [`handle_timeout`](Self::handle_timeout) no later than `instant`.
    fn wake_at(&mut self, instant: Instant) {
        self.timeout = Some(self.timeout.map_or(instant, |earlier| earlier.min(instant)));
    }

    /// Starts a dial that goes on for up to `timeout`, and returns its number.
    fn dial(&mut self, family: &Family, peer: usize, purpose: Purpose, timeout: Duration) -> u64 {
        self.dials += 1;
        let number = self.dials;
        let is_proxied = self.remote.contains(peer) && family.route(self.id, peer) == ConnectionRoute::Proxied;
        self.actions.push_back(Action::Dial(Dial { peer, purpose, timeout, is_proxied, number }));
        number
    }

    fn end_dial(&mut self, dial: Dial) {
        match dial.purpose {
            // The peer's state changes when the connection is added, or when the failure is judged.
            Purpose::Control => {}
            Purpose::Data(lane) => self.link(dial.peer, lane).is_dialling = false,
            Purpose::PathCheck => self.peer(dial.peer).is_path_being_checked = false,
        }
    }

    /// Has the neighbours sent what has changed, but no more often than [`Timers::relay`] allows.
    fn relay(&mut self, now: Instant, family: &Family) {
        if !family.has_unsent() {
            return;
        }
        let due = self.relayed_at.map_or(now, |last| last + self.timers.relay);
        if now < due {
            self.wake_at(due);
        } else {
            self.relayed_at = Some(now);
            self.actions.push_back(Action::Relay);
        }
    }
}
