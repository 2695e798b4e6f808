//! Makes the data links. Either end of a pair may want a link, and the two must end up with the same one.

use std::time::Instant;

use super::{Action, Connections, DIALS_AT_ONCE, Purpose, Reply};
use crate::protocol::family::Family;
use crate::protocol::message::ControlMessage;
use crate::protocol::peer::{ConnectionRoute, Lane};

impl Connections {
    pub fn has_link(&self, peer: usize, lane: Lane) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.link(lane).is_made)
    }

    /// Decides whether to accept a dial from `peer`. Only a dial for a data link is ever refused.
    pub fn answer(&mut self, peer: usize, purpose: Purpose) -> Reply {
        let Purpose::Data(lane) = purpose else { return Reply::Accepted };
        let is_higher = self.world.rank > peer;
        let link = self.link(peer, lane);
        if link.is_made {
            return Reply::Linked;
        }
        // If both ends dial at once, the higher rank's dial wins.
        if link.is_accepting || (link.is_dialling && is_higher) {
            return Reply::Duplicate;
        }
        link.is_accepting = true;
        Reply::Accepted
    }

    pub(super) fn want_link(&mut self, peer: usize, lane: Lane) {
        // Only the making of the first lane shows whether the pair shares memory, and so needs no second connection.
        self.link(peer, Lane::Collectives).is_wanted = true;
        self.link(peer, lane).is_wanted = true;
    }

    pub(super) fn note_linked(&mut self, family: &mut Family, peer: usize, lane: Lane, route: ConnectionRoute) {
        family.note_route(self.id, peer, route);
        self.link(peer, lane).is_made = true;
        // A pair's shared memory holds both lanes.
        if route == ConnectionRoute::Local {
            self.link(peer, Lane::Transfers).is_made = true;
        }
    }

    /// Takes the next step towards each link that is wanted and not made.
    pub(super) fn make_links(&mut self, now: Instant, family: &Family) {
        let lacking = self.peers_where(|peer| peer.first_lacking_lane().is_some());
        let hopeless = (lacking - family.replica(self.id).present()) | self.unreachable();
        let mut dials_under_way = self.peers_where(|peer| peer.links.iter().any(|link| link.is_dialling)).len();
        for rank in lacking.iter() {
            let is_lower = self.world.rank < rank;
            let peer = self.peer(rank);
            let Some(lane) = peer.first_lacking_lane() else { continue };
            let control_connection = peer.connections.last().map(|connection| connection.id);
            let link = peer.link_mut(lane);
            if link.is_dialling || link.is_accepting {
                continue;
            }
            if hopeless.contains(rank) {
                self.give_up_links(rank);
            } else if let Some(until) = link.deferred_until
                && now < until
            {
                self.wake_at(until);
            } else if is_lower && let Some(connection) = control_connection {
                // The higher of two neighbours is known to reach the lower, which may not hold the other way round.
                if !link.has_asked_peer {
                    link.has_asked_peer = true;
                    self.actions.push_back(Action::Send { connection, messages: vec![ControlMessage::DialBack(lane)] });
                }
            } else if dials_under_way < DIALS_AT_ONCE {
                dials_under_way += 1;
                link.is_dialling = true;
                self.dial(family, rank, Purpose::Data(lane), self.timers.dial);
            }
        }
    }

    fn give_up_links(&mut self, peer: usize) {
        for lane in Lane::ALL {
            self.link(peer, lane).is_wanted = false;
            self.actions.push_back(Action::GiveUp { peer, lane });
        }
    }
}
