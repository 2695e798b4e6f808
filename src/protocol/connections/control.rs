//! Makes and keeps the control connections.

use std::time::Instant;

use super::{Action, Connections, Purpose};
use crate::protocol::deadline::Deadline;
use crate::protocol::family::Family;
use crate::protocol::message::{ControlMessage, Departure};
use crate::protocol::overlay;
use crate::protocol::peer::{Connection, ConnectionId, ConnectionRoute, Ending, Lane, PeerState};
use crate::protocol::rank_set::RankSet;
use crate::protocol::timers::Timers;

/// How many of the next ranks round the ring a rank stays connected to, while all of them can be reached.
const FEWEST_SUCCESSORS: usize = 2;
/// The most ranks that a rank dials to mend the overlay.
const MOST_SUCCESSORS: usize = 32;

impl Connections {
    /// Dials a control connection to `peer`. `after` is how the pair's last connection ended, if they have had one.
    pub(super) fn dial_control(&mut self, family: &Family, peer: usize, after: Option<Ending>) {
        let timeout = if after == Some(Ending::Silent) { self.timers.redial } else { self.timers.dial };
        let number = self.dial(family, peer, Purpose::Control, timeout);
        self.peer(peer).state = PeerState::Dialling { number, after };
    }

    /// Starts using a new control connection to `rank`, by sending it all that this rank knows.
    pub(super) fn add_connection(
        &mut self,
        now: Instant,
        family: &mut Family,
        rank: usize,
        id: ConnectionId,
        route: ConnectionRoute,
    ) {
        family.note_route(self.id, rank, route);
        // The last heartbeat may have come a period before an outage began.
        let quiet = Deadline::after(now, self.timers.quiet + self.timers.heartbeat);
        let peer = self.peer(rank);
        debug_assert!(peer.connections.iter().all(|connection| connection.id != id));
        peer.connections.push(Connection { id, route, has_spoken: false, quiet });
        if let PeerState::Idle | PeerState::Dialling { .. } = peer.state {
            peer.state = PeerState::Connected;
        }
        self.misses = 0;
        self.actions.push_back(Action::Send { connection: id, messages: family.everything(self.id) });
    }

    /// Notes that `peer` has sent something on the connection `id`.
    pub(super) fn note_spoken(&mut self, now: Instant, peer: usize, id: ConnectionId) {
        if let Some(connection) = self.peer(peer).connections.iter_mut().find(|connection| connection.id == id) {
            connection.has_spoken = true;
            connection.quiet.restart(now);
        }
    }

    pub(super) fn hear(&mut self, now: Instant, family: &mut Family, peer: usize, messages: Vec<ControlMessage>) {
        for message in messages {
            match message {
                ControlMessage::DialBack(lane) => self.want_link(peer, lane),
                message => family.hear(now, self.id, peer, message),
            }
        }
    }

    pub(super) fn connection_ended(&mut self, family: &mut Family, rank: usize, id: ConnectionId, ending: Ending) {
        let peer = self.peer(rank);
        let Some(index) = peer.connections.iter().position(|connection| connection.id == id) else { return };
        let connection = peer.connections.swap_remove(index);
        // A request to dial back may have been lost with the connection.
        for link in &mut peer.links {
            link.has_asked_peer = false;
        }
        let has_lost_last = peer.connections.is_empty() && matches!(peer.state, PeerState::Connected);

        let replica = family.replica_mut(self.id);
        if let Ending::Corrupt(_) = ending {
            replica.fail(&ending.between_live_ranks(self.world.rank, rank));
        } else if was_closed_by_peers_host(&connection, &ending) && !replica.ended().contains(rank) {
            // A rank never closes a control connection while it lives, unless it has said that it leaves. Its death
            // alone is no failure, since it may have finished its work.
            replica.report_departure(rank, Departure::Died { entered: u64::MAX });
        }

        if !has_lost_last {
            return;
        }
        if replica.ended().contains(rank) {
            self.peer(rank).state = PeerState::Gone;
        } else {
            // Both a firewall and a process that dies with unread messages reset a connection. Dialling again tells
            // which it was.
            self.dial_control(family, rank, Some(ending));
        }
    }

    /// Gives up the proxied connections that have gone quiet, and sends heartbeats on the rest. The kernel's own probes
    /// show nothing there, because the proxy answers them.
    pub(super) fn keep_proxied_alive(&mut self, now: Instant, family: &mut Family) {
        let mut quiet = Vec::new();
        let mut live = Vec::new();
        for (&rank, peer) in &mut self.peers {
            for connection in
                peer.connections.iter_mut().filter(|connection| connection.route == ConnectionRoute::Proxied)
            {
                if connection.quiet.has_passed(now) {
                    quiet.push((rank, connection.id));
                } else {
                    live.push((connection.id, connection.quiet.next_reading()));
                }
            }
        }
        for (rank, connection) in quiet {
            self.actions.push_back(Action::Close { connection });
            self.connection_ended(family, rank, connection, Ending::Silent);
        }

        let due = self.heartbeat_at.unwrap_or(now);
        let is_due = now >= due;
        let next_heartbeat = if is_due { now + self.timers.heartbeat } else { due };
        self.heartbeat_at = Some(next_heartbeat);
        for (connection, next_reading) in live {
            if is_due {
                self.actions.push_back(Action::Send { connection, messages: Vec::new() });
            }
            self.wake_at(next_reading.min(next_heartbeat));
        }
    }

    /// Dials the peers that must be connected at the start though they are no neighbours.
    pub(super) fn dial_required(&mut self, family: &Family) {
        for rank in family.replica(self.id).required().iter() {
            if let PeerState::Idle = self.peer(rank).state {
                self.dial_control(family, rank, None);
            }
        }
    }

    /// Tells the replica which peers now have all the connections that they need at the start.
    pub(super) fn note_connected(&mut self, family: &mut Family) {
        let needs_link = self.world.ranks <= overlay::FULLY_CONNECTED;
        for rank in family.replica(self.id).unconnected().iter() {
            let peer = self.peer(rank);
            let has_spoken = peer.connections.iter().any(|connection| connection.has_spoken);
            if has_spoken && (!needs_link || peer.link(Lane::Collectives).is_made) {
                family.replica_mut(self.id).note_connected(rank);
            }
        }
    }

    /// Keeps connections to the next few ranks round the ring that remain.
    pub(super) fn repair_overlay(&mut self, now: Instant, family: &Family) {
        let replica = family.replica(self.id);
        // While the first connections are being made, a successor is only missing if a neighbour has gone.
        let still_connecting = replica.unconnected() & replica.present();
        if !still_connecting.is_empty() {
            return;
        }
        let candidates = replica.membership().members() - self.unreachable();
        // Behind one rank that cannot be reached there are often many, and each may take a while to show it.
        let count = (FEWEST_SUCCESSORS + self.misses).min(MOST_SUCCESSORS);
        let successors: RankSet = overlay::successors(self.world, candidates).take(count).collect();
        let lacking = successors - self.contacted();
        let lacking_since = self.lacking_since.take().unwrap_or(now);
        // A call may be waiting for a rank whose death only that rank's neighbours saw, just before they left.
        let is_in_collective = replica.progress.entered() > replica.progress.completed();
        let is_in_call = is_in_collective || family.main_wait(|wait| wait.communicator == self.id).is_some();
        let due = lacking_since + if is_in_call { Timers::REPAIR_DELAY_IN_CALL } else { Timers::REPAIR_DELAY };
        if self.misses > 0 || now >= due {
            for peer in lacking.iter() {
                self.dial_control(family, peer, None);
            }
        } else if !lacking.is_empty() {
            self.lacking_since = Some(lacking_since);
            self.wake_at(due);
        }
    }
}

/// Whether only the peer's own kernel can have ended `connection` in this way, after the peer had started using it.
fn was_closed_by_peers_host(connection: &Connection, ending: &Ending) -> bool {
    if !connection.has_spoken {
        return false;
    }
    match connection.route {
        ConnectionRoute::Local => true,
        ConnectionRoute::Loopback | ConnectionRoute::Direct => *ending == Ending::Closed,
        ConnectionRoute::Proxied => false,
    }
}
