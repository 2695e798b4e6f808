//! Deals with the peers that cannot be reached.
//!
//! A dial that fails makes its peer a *suspect*, and this rank reports the path as cut. A suspect that is alive hears of
//! that through other ranks, and speaks up. A suspect that does not is first reported as gone, and later excluded.

use std::time::Instant;

use super::{Connections, DIALS_AT_ONCE, Dial, DialError, Purpose};
use crate::Error;
use crate::protocol::deadline::Deadline;
use crate::protocol::family::Family;
use crate::protocol::message::Departure;
use crate::protocol::peer::{Ending, Peer, PeerState, SuspectVerdict, Suspicion};
use crate::protocol::rank_set::RankSet;
use crate::protocol::timers::Timers;

impl Connections {
    pub(super) fn dial_failed(&mut self, now: Instant, family: &mut Family, dial: Dial, error: DialError) {
        self.end_dial(dial);
        let peer = self.peer(dial.peer);
        if is_superseded(dial, peer) {
            return;
        }
        // If the dial was to replace a control connection, this is how that connection ended.
        let earlier_ending = match &peer.state {
            PeerState::Dialling { after, .. } if dial.purpose == Purpose::Control => after.clone(),
            _ => None,
        };
        let by = self.world.rank;
        match error {
            // A path check is only a help to a call, which may well end without it.
            DialError::Own(_) if dial.purpose == Purpose::PathCheck => {}
            DialError::Own(error) => {
                self.peer(dial.peer).state = PeerState::Gone;
                family.replica_mut(self.id).fall_short(error);
            }
            DialError::Refused(error) => {
                let departure = match earlier_ending {
                    None | Some(Ending::Silent) => Departure::Closed,
                    Some(Ending::Closed | Ending::Reset | Ending::Corrupt(_)) => {
                        Departure::Reset { entered: u64::MAX, by }
                    }
                };
                self.suspect(now, family, dial.peer, &error, SuspectVerdict { departure, failure: None });
            }
            DialError::Unreachable(error) => {
                let departure = Departure::Silent { by };
                let was_reachable = earlier_ending.is_some() || dial.purpose == Purpose::PathCheck;
                // The dial's own error is the best account of a path that has never worked.
                let failure = if was_reachable { departure.error(dial.peer) } else { error.clone() };
                let if_alive = if was_reachable { Ending::Silent.between_live_ranks(by, dial.peer) } else { error };
                self.suspect(now, family, dial.peer, &if_alive, SuspectVerdict { departure, failure: Some(failure) });
            }
        }
    }

    /// Makes `peer` a suspect. If it speaks up, the communicator fails with `if_alive`, and otherwise `verdict` holds.
    fn suspect(&mut self, now: Instant, family: &mut Family, peer: usize, if_alive: &Error, verdict: SuspectVerdict) {
        family.replica_mut(self.id).report_cut(peer, if_alive);
        family.note_unreached(self.id, peer);
        let suspicion = Suspicion { exclusion: Deadline::after(now, self.timers.exclusion), verdict: Some(verdict) };
        self.peer(peer).state = PeerState::Suspect(suspicion);
        self.misses += 1;
    }

    pub(super) fn judge_suspects(&mut self, now: Instant, family: &mut Family) {
        let suspects = self.peers_where(|peer| matches!(peer.state, PeerState::Suspect(_)));
        for rank in suspects.iter() {
            self.judge_suspect(now, family, rank);
        }
    }

    /// Reports the suspect `rank` as gone, or excludes it, if the time for that has come.
    fn judge_suspect(&mut self, now: Instant, family: &mut Family, rank: usize) {
        let replica = family.replica_mut(self.id);
        let state = &mut self.peer(rank).state;
        let PeerState::Suspect(suspicion) = state else { return };
        // A suspect that speaks up has one of the pair excluded. So while both are members, it has not spoken up.
        let members = replica.membership().members();
        if !members.contains(rank) || !members.contains(replica.rank()) {
            *state = PeerState::Gone;
            return;
        }
        let waited = suspicion.exclusion.waited(now);
        if waited >= Timers::CONFIRMATION
            && let Some(verdict) = suspicion.verdict.take()
        {
            replica.report_departure(rank, verdict.departure);
            if let Some(error) = &verdict.failure {
                replica.fail(error);
            }
        }
        if suspicion.exclusion.has_passed(now) {
            replica.exclude(RankSet::of(rank));
            *state = PeerState::Gone;
            return;
        }
        let next_look = match suspicion.verdict {
            Some(_) => now + (Timers::CONFIRMATION - waited),
            None => suspicion.exclusion.next_reading(),
        };
        self.wake_at(next_look);
    }

    /// Starts the path checks that stalled calls have asked for, a few at a time.
    pub(super) fn check_paths(&mut self, family: &mut Family) {
        let replica = family.replica_mut(self.id);
        let wanted = replica.take_paths_to_check();
        // A control connection, or the dial for one, shows a cut by itself.
        let unwatched = wanted.for_cuts - self.contacted();
        let under_way = self.peers_where(|peer| peer.is_path_being_checked);
        let possible = (self.remote & replica.present()) - self.unreachable() - under_way;
        self.paths_to_check = (self.paths_to_check | unwatched | wanted.for_large_packets) & possible;
        let spare_dials = DIALS_AT_ONCE.saturating_sub(under_way.len());
        for peer in self.paths_to_check.iter().take(spare_dials) {
            self.paths_to_check.remove(peer);
            self.peer(peer).is_path_being_checked = true;
            self.dial(family, peer, Purpose::PathCheck, self.timers.dial);
        }
    }
}

/// Whether the failure of `dial` means nothing any more: the peer's own dial has got through meanwhile, a later dial has
/// begun, or the peer is known to be unreachable already.
fn is_superseded(dial: Dial, peer: &Peer) -> bool {
    if let PeerState::Suspect(_) | PeerState::Gone = peer.state {
        return true;
    }
    match dial.purpose {
        Purpose::Control => !matches!(peer.state, PeerState::Dialling { number, .. } if number == dial.number),
        Purpose::Data(lane) => peer.link(lane).is_made,
        Purpose::PathCheck => matches!(peer.state, PeerState::Connected),
    }
}
