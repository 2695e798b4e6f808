//! The rendezvous's side of a join.
//!
//! A rank that has applied is *attached* if it keeps its connection, and is then told all that happens. In a large world
//! there are too few descriptors for that, so the rest are *dismissed*: they hang up, and poll by calling again.
//!
//! This file takes the events and moves through the states. `applicants.rs` registers the ranks, and `waiting.rs` says
//! for whom the join waits.

mod applicants;
#[cfg(test)]
mod tests;
mod waiting;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Applicant, ClientMessage, ServerMessage};
use crate::protocol::deadline::Deadline;
use crate::{Error, ErrorKind};

/// Tells one connection to the rendezvous from the others.
pub type CallerId = u64;

/// What the rendezvous is opened with.
#[derive(Default)]
pub struct Terms {
    pub timeout: Duration,
    /// The token of the process in which the rendezvous runs. It is `None` among threads, of which none is the host.
    pub process: Option<u64>,
    /// Whether the maker of an id runs the rendezvous. If not, a rank runs it, and waits for it to close.
    pub is_for_id: bool,
    /// Whether a survivor runs the rendezvous. A replacement must hear that at once, since the survivor may die before it
    /// applies.
    pub is_readmission: bool,
    /// Whether the maker of the id asked for encryption. If not, the ranks may still all do so.
    pub requires_encryption: bool,
    /// The environment variable that gave the ranks their numbers.
    pub rank_variable: Option<&'static str>,
    /// How many ranks may keep their connections. The others call now and then.
    pub max_attached: usize,
}

/// What the driver does for a [`Registry`].
pub enum RegistryAction<I> {
    /// Send the message to each of these callers, in this order.
    Send { to: Vec<CallerId>, message: ServerMessage<I> },
    /// Close this caller's connection.
    HangUp(CallerId),
    /// Close the listener, so that a quick rank's next job cannot reach this job's rendezvous.
    StopListening,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CallerState {
    /// The caller has passed the handshake, and said nothing yet.
    Unknown,
    /// The caller is told all that happens. It has no rank if it failed before it could register.
    Attached { rank: Option<usize> },
    /// The caller has been told to call again, so the end of its connection means nothing. It has no rank if it belongs
    /// to the next job.
    Dismissed { rank: Option<usize> },
}

impl CallerState {
    fn rank(self) -> Option<usize> {
        match self {
            Self::Unknown => None,
            Self::Attached { rank } | Self::Dismissed { rank } => rank,
        }
    }

    fn is_attached(self) -> bool {
        matches!(self, Self::Attached { .. })
    }
}

/// A rank that has been dismissed, and has yet to be told how the join ended.
struct PollingRank {
    has_roster: bool,
}

enum RegistryState {
    /// No rank has come. The rendezvous closes if none has by the deadline.
    Unused(Deadline),
    /// Some ranks have come.
    Gathering,
    /// The roster is out, and the ranks connect to each other.
    Connecting,
    /// All the ranks have connected.
    Finished,
    /// The rendezvous stays open for a while, to tell the ranks that are yet to come.
    Failed(JoinFailure),
}

#[derive(Clone)]
struct JoinFailure {
    error: Error,
    since: Instant,
    /// Whether the roster had gone out, so that all the ranks had come.
    had_roster: bool,
}

pub struct Registry<I> {
    terms: Terms,
    state: RegistryState,
    callers: BTreeMap<CallerId, CallerState>,
    /// How many more ranks may keep their connections.
    spare_connections: usize,
    /// Each rank's application. This is empty until the first rank says how large the world is.
    roster: Vec<Option<Applicant<I>>>,
    /// The rank that came first. All the others must agree with it.
    first_rank: usize,
    /// The *host*, once it has applied: the rank in whose process the rendezvous runs.
    hosted_by: Option<usize>,
    /// Whether the host has stopped joining.
    has_host_given_up: bool,
    /// Whether survivors take part, so that the other ranks are replacements.
    is_readmission: bool,
    /// How many ranks have come, including the ranks that were refused or had failed.
    arrivals: usize,
    /// Whether a second job with the same identity has shown itself.
    has_duplicate: bool,
    /// The ranks that have finished, each with what it has to tell the others.
    finished: BTreeMap<usize, Vec<u8>>,
    polling_ranks: BTreeMap<usize, PollingRank>,
    /// When a polling rank was last told how the join ended, or if none has been, when the join ended.
    last_told: Option<Instant>,
    actions: VecDeque<RegistryAction<I>>,
}

impl<I: Clone> Registry<I> {
    pub fn new(now: Instant, terms: Terms) -> Self {
        Self {
            state: RegistryState::Unused(Deadline::after(now, terms.timeout)),
            callers: BTreeMap::new(),
            spare_connections: terms.max_attached,
            roster: Vec::new(),
            first_rank: 0,
            hosted_by: None,
            has_host_given_up: false,
            is_readmission: terms.is_readmission,
            arrivals: 0,
            has_duplicate: false,
            finished: BTreeMap::new(),
            polling_ranks: BTreeMap::new(),
            last_told: None,
            actions: VecDeque::new(),
            terms,
        }
    }

    /// The next thing for the driver to do.
    pub fn poll_action(&mut self) -> Option<RegistryAction<I>> {
        self.actions.pop_front()
    }

    /// How many callers will soon hang up, or have yet to say who they are.
    pub fn passing_callers(&self) -> usize {
        self.callers.values().filter(|caller| !caller.is_attached()).count()
    }

    pub fn handle_connected(&mut self, caller: CallerId) {
        let earlier = self.callers.insert(caller, CallerState::Unknown);
        debug_assert!(earlier.is_none(), "two connections have one id");
    }

    pub fn handle_hang_up(&mut self, now: Instant, caller: CallerId) {
        let state = self.callers.remove(&caller);
        if let Some(CallerState::Attached { rank: Some(rank) }) = state {
            let predicate = "is lost while joining: it died, its host went silent, \
                or the connection between it and the rendezvous broke";
            self.fail(now, Error::of_rank(ErrorKind::RankLost, rank, predicate));
        }
    }

    pub fn handle_message(&mut self, now: Instant, id: CallerId, message: ClientMessage<I>) {
        let Some(&caller) = self.callers.get(&id) else { return };
        let is_first_message = caller == CallerState::Unknown;
        match (message, caller.rank()) {
            (ClientMessage::Join(applicant), _) if is_first_message => self.apply(now, id, applicant),
            (ClientMessage::Duplicate(error), _) if is_first_message => {
                self.has_duplicate = true;
                self.arrivals += 1;
                self.fail(now, error.into());
            }
            (ClientMessage::Failed(error), _) => {
                if is_first_message {
                    self.callers.insert(id, CallerState::Attached { rank: None });
                    self.arrivals += 1;
                }
                self.fail(now, error.into());
            }
            (ClientMessage::WhoIsAwaited, Some(rank)) => self.send(id, ServerMessage::Awaited(self.awaited_by(rank))),
            (ClientMessage::Overdue(timeout), Some(rank)) => {
                if let Some(error) = self.name_straggler(rank, timeout) {
                    self.fail(now, error);
                }
            }
            (ClientMessage::Finished(findings), Some(rank)) => {
                self.finished.insert(rank, findings);
            }
            // The caller has spoken out of turn.
            _ => {
                self.handle_hang_up(now, id);
                self.actions.push_back(RegistryAction::HangUp(id));
            }
        }
    }

    /// Fails the join because the rank that runs the rendezvous is no longer joining.
    pub fn give_up(&mut self, now: Instant) {
        self.has_host_given_up = true;
        self.fail(now, Error::of_rank(ErrorKind::Aborted, self.hosted_by.unwrap_or(0), "gave up joining"));
    }

    /// Fails the join, unless it has failed already or all the ranks have finished.
    pub fn fail(&mut self, now: Instant, error: Error) {
        let had_roster = match self.state {
            RegistryState::Unused(_) | RegistryState::Gathering => false,
            RegistryState::Connecting => true,
            RegistryState::Finished | RegistryState::Failed(_) => return,
        };
        self.state = RegistryState::Failed(JoinFailure { error, since: now, had_roster });
    }

    /// Does what is due after a batch of events. Returns whether the rendezvous can close, once the driver has done what
    /// is now asked of it.
    pub fn poll(&mut self, now: Instant) -> bool {
        match &mut self.state {
            RegistryState::Unused(deadline) => deadline.has_passed(now),
            RegistryState::Gathering => {
                if self.is_roster_full() {
                    self.send_out_roster();
                }
                false
            }
            RegistryState::Connecting => {
                if self.finished.len() != self.roster.len() {
                    return false;
                }
                self.state = RegistryState::Finished;
                self.poll_finished(now)
            }
            RegistryState::Finished => self.poll_finished(now),
            RegistryState::Failed(failure) => {
                let failure = failure.clone();
                self.poll_failed(now, &failure)
            }
        }
    }

    fn send_out_roster(&mut self) {
        if self.polling_ranks.is_empty() {
            self.actions.push_back(RegistryAction::StopListening);
        }
        self.announce(self.roster_message());
        self.state = RegistryState::Connecting;
    }

    /// Tells the ranks that all have finished, and returns whether the rendezvous can close.
    fn poll_finished(&mut self, now: Instant) -> bool {
        // The attached ranks hear last, since once the host has heard, its process may exit.
        if self.awaits_polling_ranks(now) {
            return false;
        }
        self.actions.push_back(RegistryAction::StopListening);
        self.announce(self.all_finished_message());
        true
    }

    /// Tells the attached callers of `failure` and hangs up on them. Returns whether the rendezvous can close.
    fn poll_failed(&mut self, now: Instant, failure: &JoinFailure) -> bool {
        self.announce(ServerMessage::Failed((&failure.error).into()));
        for id in self.attached_callers() {
            self.actions.push_back(RegistryAction::HangUp(id));
            self.callers.remove(&id);
        }
        let has_lingered = now >= failure.since + self.linger(failure).min(self.terms.timeout);
        has_lingered && !self.awaits_host() && !self.awaits_polling_ranks(now)
    }

    fn is_roster_full(&self) -> bool {
        self.roster.iter().all(Option::is_some)
    }

    fn attached_callers(&self) -> Vec<CallerId> {
        self.callers.iter().filter(|(_, caller)| caller.is_attached()).map(|(&id, _)| id).collect()
    }

    fn send(&mut self, to: CallerId, message: ServerMessage<I>) {
        self.actions.push_back(RegistryAction::Send { to: vec![to], message });
    }

    /// Sends `message` to all the attached callers. The host comes last, since its process may exit once it has heard.
    fn announce(&mut self, message: ServerMessage<I>) {
        let host = CallerState::Attached { rank: self.hosted_by };
        let mut to = self.attached_callers();
        to.sort_by_key(|id| self.callers[id] == host);
        if !to.is_empty() {
            self.actions.push_back(RegistryAction::Send { to, message });
        }
    }

    fn registered_message(&self) -> ServerMessage<I> {
        ServerMessage::Registered { hosted_by: self.hosted_by, is_readmission: self.is_readmission }
    }

    fn roster_message(&self) -> ServerMessage<I> {
        debug_assert!(self.is_roster_full());
        ServerMessage::Roster(self.roster.iter().flatten().map(|applicant| applicant.info.clone()).collect())
    }

    fn all_finished_message(&self) -> ServerMessage<I> {
        ServerMessage::AllFinished(self.finished.values().cloned().collect())
    }
}
