//! Decides whether a stalled call can still finish.
//!
//! One fact carries the reasoning: no rank finishes a collective before every rank has entered it.

use std::time::{Duration, Instant};

use super::blame::Evidence;
use super::deadline::Deadline;
use super::family::{CommunicatorId, Family};
use super::message::{AbsenceCause, lost_in_related_communicator};
use super::peer::Ending;
use super::probing::{Probed, Probing};
use super::progress::UNNUMBERED;
use super::rank_set::RankSet;
use super::replica::{PathsToCheck, Replica};
use super::timers::Timers;
use crate::{Error, ErrorKind, Result};

/// A call that can do nothing until a peer acts.
pub struct Stalled {
    /// The number of the collective, or [`UNNUMBERED`] for any other call.
    pub number: u64,
    /// [`Replica::alarms`] as it stood before the call last looked at its links.
    pub alarms: u64,
    /// The peers that the call waits on.
    pub awaited: RankSet,
    /// The awaited peer that the call names to other ranks.
    pub first_awaited: Option<usize>,
    /// The awaited peers from which something may still be on its way.
    pub undrained: RankSet,
    /// An awaited peer whose data link has ended, and how the link ended.
    pub broken: Option<(usize, Ending)>,
}

impl Stalled {
    /// A wait that uses no data link.
    pub fn on_ranks(awaited: RankSet) -> Self {
        let first_awaited = awaited.first();
        Self { number: UNNUMBERED, alarms: 0, awaited, first_awaited, undrained: RankSet::default(), broken: None }
    }

    fn is_collective(&self) -> bool {
        self.number != UNNUMBERED
    }
}

/// What one stalled call has asked and seen.
pub struct Inquiry {
    id: CommunicatorId,
    probing: Probing,
    /// Runs from when the call stalled, whether or not its deadline has been put off.
    grace: Deadline,
    next_path_check: Deadline,
    has_checked_large_packets: bool,
    /// The last absence that was seen to hold up the call.
    absence: Option<WatchedAbsence>,
    /// Runs from when the call first waited on a peer that had gone.
    departed: Option<Deadline>,
    /// Runs from when the call first saw that a data link had ended.
    broken: Option<Deadline>,
    extensions: u64,
}

/// The absence of a rank that a call needs.
struct WatchedAbsence {
    rank: usize,
    /// Tells this absence from the rank's later absences.
    version: u64,
    /// The call fails if the rank has not come back by then.
    returns_by: Deadline,
}

impl Inquiry {
    pub fn new(now: Instant, id: CommunicatorId, timers: &Timers) -> Self {
        Self {
            id,
            probing: Probing::new(now, timers.timeout),
            grace: Deadline::after(now, Timers::GRACE),
            next_path_check: Deadline::after(now, timers.path_check),
            has_checked_large_packets: false,
            absence: None,
            departed: None,
            broken: None,
            extensions: 0,
        }
    }

    /// How often the call's deadline has been put off, because other ranks were still moving data.
    pub fn extensions(&self) -> u64 {
        self.extensions
    }

    /// Fails if the call will never finish, or is overdue. Otherwise returns how soon to poll again.
    ///
    /// The next poll may come up to [`Timers::LONGEST_SLEEP`] late if nothing is amiss. After an alarm, the call must
    /// look at its links once more and then poll.
    pub fn poll(&mut self, now: Instant, family: &mut Family, call: &Stalled) -> Result<Duration> {
        let replica = family.replica(self.id);
        let is_past_grace = self.grace.has_passed(now);
        if is_past_grace && let Some(failure) = replica.failure() {
            return Err(failure.error.clone());
        }
        // A rank that has gone since the call last looked at its links may have sent what the call needs.
        if replica.alarms() == call.alarms {
            self.check_departures(now, family, call)?;
            self.check_absences(now, replica, call)?;
            self.check_losses(now, replica, call)?;
            self.check_link(now, family, call)?;
        }
        self.request_path_checks(now, family, call);
        self.check_deadline(now, family, call)
    }

    /// Fails if the call needs something from a rank that has gone. A lost rank is named before a rank that left.
    fn check_departures(&mut self, now: Instant, family: &Family, call: &Stalled) -> Result<()> {
        let replica = family.replica(self.id);
        // What a departed peer sent may still be on its way, unless the path has been cut since.
        let mut undrained = call.undrained;
        if !replica.present().includes(&call.awaited) {
            self.departed.get_or_insert(Deadline::after(now, replica.timers.silence));
            undrained = undrained - family.cut_peers(self.id);
        }
        let is_overdue = self.departed.as_mut().is_some_and(|departed| departed.has_passed(now));
        let drained = if is_overdue { call.awaited } else { call.awaited - undrained };
        let missed = replica.departures().filter_map(|(departure, ranks)| {
            // A collective needs even the ranks that it does not wait on directly.
            let went_before_call = call.is_collective() && call.number > departure.last_collective();
            let needed = if went_before_call { ranks } else { ranks & drained };
            Some((departure, needed.first()?))
        });
        match missed.min_by_key(|(departure, _)| !departure.is_loss()) {
            Some((departure, peer)) => Err(departure.error(peer)),
            None => Ok(()),
        }
    }

    /// Fails if the call needs a rank that is absent for trouble in a related communicator, and is slow to come back.
    pub(super) fn check_absences(&mut self, now: Instant, replica: &Replica, call: &Stalled) -> Result<()> {
        for (rank, absence) in replica.absences() {
            let Some(cause) = absence.cause else { continue };
            let is_needed =
                if call.is_collective() { call.number > absence.entered } else { call.awaited.contains(rank) };
            if !is_needed || rank == replica.rank() {
                continue;
            }
            // Only the first such rank is watched.
            let returns_by = self.watch_absence(now, rank, absence.version);
            if returns_by.has_passed(now) {
                return Err(absence_error(replica, rank, cause));
            }
            break;
        }
        Ok(())
    }

    /// The deadline for `rank` to come back from this `version` of its absence. It runs from the first such call.
    fn watch_absence(&mut self, now: Instant, rank: usize, version: u64) -> &mut Deadline {
        if self.absence.as_ref().is_some_and(|watched| watched.rank != rank || watched.version != version) {
            self.absence = None;
        }
        let returns_by = Deadline::after(now, Timers::RETURN);
        &mut self.absence.get_or_insert(WatchedAbsence { rank, version, returns_by }).returns_by
    }

    /// Fails a send or a receive soon after any rank is lost, even a rank that it does not wait for.
    fn check_losses(&mut self, now: Instant, replica: &Replica, call: &Stalled) -> Result<()> {
        // A collective goes on waiting. The lost rank may just have exited after this very collective, and any running
        // rank that had not entered it would have said so.
        if call.is_collective() {
            return Ok(());
        }
        let Some(lost) = replica.lost() else { return Ok(()) };
        // The rank that a receive waits for may have sent the data, and then exited.
        let is_on_its_way = !(call.undrained - replica.present()).is_empty();
        let waited = self.grace.waited(now);
        if waited > Timers::SUSPICION && !is_on_its_way { Err(lost) } else { Ok(()) }
    }

    /// Deals with a data link that has ended. Either its peer has gone, which the control channel will tell, or only the
    /// connection has broken.
    fn check_link(&mut self, now: Instant, family: &mut Family, call: &Stalled) -> Result<()> {
        let Some((peer, ref ending)) = call.broken else { return Ok(()) };
        let replica = family.replica_mut(self.id);
        let rank = replica.rank();
        if let Ending::Corrupt(_) = ending {
            // Only this end can see that bytes were altered.
            return Err(ending.between_live_ranks(rank, peer));
        }
        if let Some(failure) = replica.failure() {
            return Err(failure.error.clone());
        }
        if self.broken.is_none() {
            // It may be that no rank has a control connection to the peer, if the peer's neighbours have left.
            replica.check_paths(PathsToCheck { for_cuts: RankSet::of(peer), ..PathsToCheck::default() });
        }
        let limit = Timers::LINK_EXPLANATION + replica.timers.answer;
        let broken = self.broken.get_or_insert(Deadline::after(now, limit));
        if broken.waited(now) >= Timers::LINK_EXPLANATION {
            replica.report_broken_link(peer, &ending.between_live_ranks(rank, peer));
        }
        if broken.has_passed(now) { Err(ending.between(rank, peer)) } else { Ok(()) }
    }

    /// Has the paths to the awaited peers checked: now and then for cuts, and half-way to the deadline for large packets.
    fn request_path_checks(&mut self, now: Instant, family: &mut Family, call: &Stalled) {
        let mut paths = PathsToCheck::default();
        if self.next_path_check.has_passed(now) {
            self.next_path_check.restart(now);
            paths.for_cuts = call.awaited;
        }
        let timeout = family.replica(self.id).timers.timeout;
        if !self.has_checked_large_packets && self.probing.waited(now) >= timeout / 2 {
            self.has_checked_large_packets = true;
            if let Some(peer) = call.first_awaited {
                paths.for_large_packets.insert(peer);
            }
        }
        if !paths.for_cuts.is_empty() || !paths.for_large_packets.is_empty() {
            family.replica_mut(self.id).check_paths(paths);
        }
    }

    /// Fails at the deadline, unless the call waits behind data that is still moving. Returns how soon to poll again.
    pub(super) fn check_deadline(&mut self, now: Instant, family: &mut Family, call: &Stalled) -> Result<Duration> {
        let probes = match self.probing.poll(now, family, self.id) {
            Probed::Waiting(left) => return Ok(left),
            Probed::Answered(probes) => probes,
        };
        let timeout = family.replica(self.id).timers.timeout;
        let evidence =
            Evidence { family, id: self.id, probes, number: call.number, awaited: call.first_awaited, timeout };
        if let Some(error) = evidence.verdict() {
            return Err(error);
        }
        self.probing.restart(now);
        self.has_checked_large_packets = false;
        self.extensions += 1;
        // The next probe is due half-way to the new deadline.
        Ok(timeout / 2)
    }
}

/// The error of a call that needs the rank `absent`, which `cause` keeps away.
fn absence_error(replica: &Replica, absent: usize, cause: AbsenceCause) -> Error {
    let original = match cause {
        AbsenceCause::Lost(original) => original,
        AbsenceCause::Shrinking => {
            return Error::of_rank(ErrorKind::Aborted, absent, "has left to shrink the parent communicator");
        }
    };
    match replica.lineage.rank_of(original) {
        Some(lost) => replica.departure(lost).unwrap_or_else(|| lost_in_related_communicator(lost)),
        // The lost rank is no member of this communicator, so the error has no number to give.
        None => {
            let lost = replica.lineage.name_outsider(original);
            let message = format_args!("{lost} is lost, and this call waits for a rank that failed with it");
            Error::new(ErrorKind::RankLost, message)
        }
    }
}
