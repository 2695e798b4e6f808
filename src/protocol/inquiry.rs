//! Decides whether a stalled call can still finish.
//!
//! One fact carries the reasoning: no rank finishes a collective before every rank has entered it.

use std::time::{Duration, Instant};

use super::blame::Evidence;
use super::census::{Probed, Probing};
use super::deadline::Deadline;
use super::family::{CommunicatorId, Family};
use super::message::AbsenceCause;
use super::peer::Ending;
use super::progress::UNNUMBERED;
use super::rank_set::RankSet;
use super::replica::{PathsToCheck, Replica};
use super::timers::Timers;
use crate::{Error, ErrorKind, Result};

/// A call that can do nothing until a peer acts.
pub struct Stalled {
    pub number: u64,
    /// The count of alarms as it stood before the call last looked at its links.
    pub alarms: u64,
    /// The peers that the call waits on, and the one that it names to others.
    pub awaited: RankSet,
    pub first_awaited: Option<usize>,
    /// Those from which something may still be on its way.
    pub undrained: RankSet,
    /// One whose data link has ended.
    pub broken: Option<(usize, Ending)>,
}

impl Stalled {
    /// A wait that uses no data link.
    pub fn on_ranks(awaited: RankSet) -> Self {
        let first_awaited = awaited.first();
        Self { number: UNNUMBERED, alarms: 0, awaited, first_awaited, undrained: RankSet::default(), broken: None }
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
    /// The rank and the version of an absence that holds it up.
    absence: Option<((usize, u64), Deadline)>,
    /// Runs from when it first waited on a peer that had gone.
    departed: Option<Deadline>,
    /// Runs from when it first saw a data link ended.
    broken: Option<Deadline>,
    /// How often its deadline has been put off.
    extensions: u64,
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

    pub fn extensions(&self) -> u64 {
        self.extensions
    }

    /// Fails if the call will never finish, or is overdue. Otherwise returns how soon to poll again. That may be up to
    /// [`Timers::LONGEST_SLEEP`] later if nothing is amiss, and must be after one more attempt when an alarm comes.
    pub fn poll(&mut self, now: Instant, family: &mut Family, call: &Stalled) -> Result<Duration> {
        let replica = family.replica(self.id);
        let is_graceless = self.grace.has_passed(now);
        if let Some(failure) = replica.failure()
            && is_graceless
        {
            return Err(failure.error.clone());
        }
        // A rank that has gone since the call last looked may have sent what it needs.
        if replica.alarms() == call.alarms {
            self.check_departures(now, replica, call)?;
            self.check_absences(now, replica, call)?;
            self.check_losses(now, replica, call)?;
            self.check_link(now, family, call)?;
        }
        self.check_paths(now, family, call);
        self.check_deadline(now, family, call)
    }

    fn check_departures(&mut self, now: Instant, replica: &Replica, call: &Stalled) -> Result<()> {
        // What a departed peer sent may still be on its way, unless the path has been cut since.
        if !replica.present().includes(&call.awaited) {
            self.departed.get_or_insert(Deadline::after(now, replica.timers.silence));
        }
        let is_overdue = self.departed.as_mut().is_some_and(|departed| departed.has_passed(now));
        let drained = if is_overdue { call.awaited } else { call.awaited - call.undrained };
        let missed = replica.departures().filter_map(|(departure, ranks)| {
            let is_too_late = call.number != UNNUMBERED && call.number > departure.last_collective();
            let missed = if is_too_late { ranks } else { ranks & drained };
            Some((departure, missed.first()?))
        });
        match missed.min_by_key(|(departure, _)| !departure.is_loss()) {
            Some((departure, peer)) => Err(departure.error(peer)),
            None => Ok(()),
        }
    }

    pub(super) fn check_absences(&mut self, now: Instant, replica: &Replica, call: &Stalled) -> Result<()> {
        let found = replica.absences().find_map(|(rank, absence)| {
            let is_needed =
                if call.number == UNNUMBERED { call.awaited.contains(rank) } else { call.number > absence.entered };
            (is_needed && rank != replica.world.rank).then_some(((rank, absence.version), absence.cause?))
        });
        let Some((key, cause)) = found else { return Ok(()) };
        self.absence.take_if(|(seen, _)| *seen != key);
        let (_, returns_by) = self.absence.get_or_insert((key, Deadline::after(now, Timers::RETURN)));
        if !returns_by.has_passed(now) {
            return Ok(());
        }
        Err(match cause {
            AbsenceCause::Shrinking => {
                Error::of_rank(ErrorKind::Aborted, key.0, "has left to shrink the parent communicator")
            }
            AbsenceCause::Lost(original) => match replica.lineage.rank_of(original) {
                Some(rank) => replica.departure(rank).unwrap_or_else(|| {
                    Error::of_rank(ErrorKind::RankLost, rank, "is lost, as a related communicator has seen")
                }),
                // It is no rank of this communicator, so the error has no number to give.
                None => {
                    let lost = replica.lineage.name_outsider(original);
                    let message = format_args!("{lost} is lost, and this call waits for a rank that failed with it");
                    Error::new(ErrorKind::RankLost, message)
                }
            },
        })
    }

    /// For a send or a receive that waits for no lost rank itself. A collective goes on waiting: the lost rank may just have
    /// exited after this very one, and any running rank that had not entered it would have said so.
    fn check_losses(&mut self, now: Instant, replica: &Replica, call: &Stalled) -> Result<()> {
        let (Some(lost), UNNUMBERED) = (replica.lost(), call.number) else { return Ok(()) };
        // The rank that a receive waits for may have sent it, and then exited.
        let is_on_its_way = !(call.undrained - replica.present()).is_empty();
        if self.grace.waited(now) > Timers::SUSPICION && !is_on_its_way { Err(lost) } else { Ok(()) }
    }

    /// A data link has ended: its peer has gone, which the control channel will tell, or only the connection has.
    fn check_link(&mut self, now: Instant, family: &mut Family, call: &Stalled) -> Result<()> {
        let Some((peer, ending)) = &call.broken else { return Ok(()) };
        let replica = family.replica_mut(self.id);
        let rank = replica.world.rank;
        if let Ending::Corrupt(_) = ending {
            // Only this end can see that bytes were altered.
            return Err(ending.between_live_ranks(rank, *peer));
        }
        if let Some(failure) = replica.failure() {
            return Err(failure.error.clone());
        }
        let limit = Timers::LINK_EXPLANATION + replica.timers.answer;
        let broken = self.broken.get_or_insert_with(|| {
            // No rank may have a control connection to the peer, if its neighbours have left.
            replica.check_paths(PathsToCheck { for_cuts: RankSet::of(*peer), ..PathsToCheck::default() });
            Deadline::after(now, limit)
        });
        if broken.waited(now) >= Timers::LINK_EXPLANATION {
            replica.report_path_fault(*peer, false, &ending.between_live_ranks(rank, *peer));
        }
        if broken.has_passed(now) { Err(ending.between(rank, *peer)) } else { Ok(()) }
    }

    fn check_paths(&mut self, now: Instant, family: &mut Family, call: &Stalled) {
        let mut paths = PathsToCheck::default();
        if self.next_path_check.has_passed(now) {
            self.next_path_check.restart(now);
            paths.for_cuts = call.awaited;
        }
        let timeout = family.replica(self.id).timers.timeout;
        if !self.has_checked_large_packets && self.probing.waited(now) >= timeout / 2 {
            self.has_checked_large_packets = true;
            paths.for_large_packets = call.first_awaited.into_iter().collect();
        }
        if !(paths.for_cuts | paths.for_large_packets).is_empty() {
            family.replica_mut(self.id).check_paths(paths);
        }
    }

    /// Fails at the deadline, unless the call waits behind data that is still moving.
    pub(super) fn check_deadline(&mut self, now: Instant, family: &mut Family, call: &Stalled) -> Result<Duration> {
        let rounds = match self.probing.poll(now, family, self.id) {
            Probed::Waiting(left) => return Ok(left),
            Probed::Answered(rounds) => rounds,
        };
        let timeout = family.replica(self.id).timers.timeout;
        let evidence =
            Evidence { family, id: self.id, rounds, number: call.number, awaited: call.first_awaited, timeout };
        if let Some(error) = evidence.verdict() {
            return Err(error);
        }
        self.probing.restart(now);
        self.has_checked_large_packets = false;
        self.extensions += 1;
        Ok(timeout / 2)
    }
}
