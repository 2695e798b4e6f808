//! The rendezvous's side of a join.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Applicant, ClientMessage, ServerMessage};
use crate::operation::World;
use crate::protocol::deadline::Deadline;
use crate::protocol::timers::Timers;
use crate::{Error, ErrorKind, Result};

/// Tells one connection to the rendezvous from the others.
pub type CallerId = u64;

/// What the rendezvous is opened with.
#[derive(Default)]
pub struct Terms {
    pub timeout: Duration,
    /// The token of the process in which it runs. It is `None` among threads, of which none hosts it.
    pub process: Option<u64>,
    /// Whether an id's maker runs it, and not a rank that waits for it.
    pub is_for_id: bool,
    /// Whether a survivor runs it. A replacement must hear that at once, since the survivor may die before it applies.
    pub is_readmission: bool,
    /// Whether the maker of the id asked for encryption. If not, the ranks may still all do so.
    pub requires_encryption: bool,
    /// The variable that gave the ranks their numbers.
    pub rank_variable: Option<&'static str>,
    /// How many ranks may keep their connections. The others call now and then.
    pub room: usize,
}

/// What the driver does for a [`Registry`].
pub enum Order<I> {
    Send {
        to: Vec<CallerId>,
        message: ServerMessage<I>,
    },
    HangUp(CallerId),
    /// A quick rank's next job must not reach this one's listener.
    StopListening,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Caller {
    /// It has proved itself, and said nothing yet.
    Unknown,
    /// It is told all that happens. One that failed before it could register has no rank.
    Attached(Option<usize>),
    /// It has been told to call again, so the end of this connection means nothing.
    Dismissed(Option<usize>),
}

enum Stage {
    /// No rank has come.
    Unused(Deadline),
    Gathering,
    /// The roster is out, and the ranks connect to each other.
    Connecting,
    Finished,
    /// It stays open for a while, to tell the ranks that are yet to come.
    Failed {
        error: Error,
        since: Instant,
        had_roster: bool,
    },
}

pub struct Registry<I> {
    terms: Terms,
    stage: Stage,
    callers: BTreeMap<CallerId, Caller>,
    /// By rank. It is empty until the first rank says how large the world is.
    roster: Vec<Option<Applicant<I>>>,
    first_rank: usize,
    hosted_by: Option<usize>,
    /// Whether the rank that runs it has stopped joining.
    has_host_given_up: bool,
    is_readmission: bool,
    arrivals: usize,
    has_duplicate: bool,
    finished: BTreeMap<usize, Vec<u8>>,
    /// The ranks that call now and then, each with whether it has the roster, until they are told how the join ended.
    visitors: BTreeMap<usize, bool>,
    /// When the last of them was told that, or else when the join ended.
    last_told: Option<Instant>,
    orders: VecDeque<Order<I>>,
}

impl<I: Clone> Registry<I> {
    pub fn new(now: Instant, terms: Terms) -> Self {
        Self {
            stage: Stage::Unused(Deadline::after(now, terms.timeout)),
            is_readmission: terms.is_readmission,
            terms,
            callers: BTreeMap::new(),
            roster: Vec::new(),
            first_rank: 0,
            hosted_by: None,
            has_host_given_up: false,
            arrivals: 0,
            has_duplicate: false,
            finished: BTreeMap::new(),
            visitors: BTreeMap::new(),
            last_told: None,
            orders: VecDeque::new(),
        }
    }

    pub fn poll_order(&mut self) -> Option<Order<I>> {
        self.orders.pop_front()
    }

    /// How many connections are of callers that will soon hang up, or have yet to say who they are.
    pub fn passing_callers(&self) -> usize {
        self.callers.values().filter(|caller| !matches!(caller, Caller::Attached(_))).count()
    }

    pub fn handle_connected(&mut self, caller: CallerId) {
        self.callers.insert(caller, Caller::Unknown);
    }

    pub fn handle_hang_up(&mut self, now: Instant, caller: CallerId) {
        if let Some(Caller::Attached(Some(rank))) = self.callers.remove(&caller) {
            let predicate = "is lost while joining: it died, or the connection between it and the rendezvous broke";
            self.fail(now, Error::of_rank(ErrorKind::RankLost, rank, predicate));
        }
    }

    pub fn handle_message(&mut self, now: Instant, id: CallerId, message: ClientMessage<I>) {
        let Some(&caller) = self.callers.get(&id) else { return };
        match (message, caller) {
            (ClientMessage::Join(applicant), Caller::Unknown) => self.apply(now, id, applicant),
            (ClientMessage::WhoIsAwaited, Caller::Attached(Some(rank)) | Caller::Dismissed(Some(rank))) => {
                self.send(id, ServerMessage::Awaited(self.awaited_by(rank)));
            }
            (ClientMessage::Overdue(timeout), Caller::Attached(Some(rank)) | Caller::Dismissed(Some(rank))) => {
                if let Some(error) = self.straggler(rank, timeout) {
                    self.fail(now, error);
                }
            }
            (ClientMessage::Finished(findings), Caller::Attached(Some(rank)) | Caller::Dismissed(Some(rank))) => {
                self.finished.insert(rank, findings);
            }
            (ClientMessage::Duplicate(error), Caller::Unknown) => {
                self.has_duplicate = true;
                self.arrivals += 1;
                self.fail(now, error.into());
            }
            (ClientMessage::Failed(error), _) => {
                if caller == Caller::Unknown {
                    self.callers.insert(id, Caller::Attached(None));
                    self.arrivals += 1;
                }
                self.fail(now, error.into());
            }
            _ => {
                self.handle_hang_up(now, id);
                self.orders.push_back(Order::HangUp(id));
            }
        }
    }

    /// The rank that runs the rendezvous is no longer joining.
    pub fn give_up(&mut self, now: Instant) {
        self.has_host_given_up = true;
        self.fail(now, Error::of_rank(ErrorKind::Aborted, self.hosted_by.unwrap_or(0), "gave up joining"));
    }

    /// Only the first failure counts, and none once all ranks have finished.
    pub fn fail(&mut self, now: Instant, error: Error) {
        if let Stage::Unused(_) | Stage::Gathering | Stage::Connecting = self.stage {
            self.stage = Stage::Failed { error, since: now, had_roster: matches!(self.stage, Stage::Connecting) };
        }
    }

    /// Does what is due after some events, and says whether the rendezvous can close once its orders are carried out.
    pub fn poll(&mut self, now: Instant) -> bool {
        match &mut self.stage {
            Stage::Unused(deadline) => deadline.has_passed(now),
            Stage::Gathering if self.roster.iter().all(Option::is_some) => {
                if self.visitors.is_empty() {
                    self.orders.push_back(Order::StopListening);
                }
                self.announce(self.roster_message());
                self.stage = Stage::Connecting;
                false
            }
            Stage::Connecting if self.finished.len() == self.roster.len() => {
                self.stage = Stage::Finished;
                self.poll(now)
            }
            Stage::Gathering | Stage::Connecting => false,
            // The ranks that wait here hear last, since once the host's own rank has heard, its process may exit.
            Stage::Finished => {
                if self.awaits_visitors(now) {
                    return false;
                }
                self.orders.push_back(Order::StopListening);
                self.announce(ServerMessage::AllFinished(self.finished.values().cloned().collect()));
                true
            }
            Stage::Failed { error, since, had_roster } => {
                let (error, since, had_roster) = (error.clone(), *since, *had_roster);
                self.announce(ServerMessage::Failed((&error).into()));
                let told = self.callers.iter().filter(|(_, caller)| matches!(caller, Caller::Attached(_)));
                self.orders.extend(told.map(|(&id, _)| Order::HangUp(id)));
                self.callers.retain(|_, caller| !matches!(caller, Caller::Attached(_)));
                let has_lingered = now >= since + self.linger(&error, had_roster).min(self.terms.timeout);
                has_lingered && !self.awaits_host() && !self.awaits_visitors(now)
            }
        }
    }

    fn send(&mut self, to: CallerId, message: ServerMessage<I>) {
        self.orders.push_back(Order::Send { to: vec![to], message });
    }

    fn announce(&mut self, message: ServerMessage<I>) {
        let mut attached: Vec<_> = self.callers.iter().filter(|(_, it)| matches!(it, Caller::Attached(_))).collect();
        attached.sort_by_key(|&(_, &caller)| caller == Caller::Attached(self.hosted_by));
        if !attached.is_empty() {
            self.orders.push_back(Order::Send { to: attached.into_iter().map(|(&id, _)| id).collect(), message });
        }
    }

    fn registered(&self) -> ServerMessage<I> {
        ServerMessage::Registered { hosted_by: self.hosted_by, is_readmission: self.is_readmission }
    }

    fn roster_message(&self) -> ServerMessage<I> {
        ServerMessage::Roster(self.roster.iter().flatten().map(|applicant| applicant.info.clone()).collect())
    }

    fn apply(&mut self, now: Instant, id: CallerId, applicant: Applicant<I>) {
        let rank = applicant.rank;
        let known = self.roster.get(rank).and_then(Option::as_ref);
        if known.is_some_and(|known| known.nonce == applicant.nonce) {
            return self.dismiss(now, id, rank);
        }
        if let Stage::Finished = self.stage {
            // It belongs to the next job at this address.
            self.callers.insert(id, Caller::Dismissed(None));
            return self.send(id, ServerMessage::CallAgain);
        }
        self.arrivals += 1;
        let is_host = self.hosted_by.is_none() && Some(applicant.process) == self.terms.process;
        let is_news = is_host || applicant.is_survivor && !self.is_readmission;
        self.hosted_by = if is_host { Some(rank) } else { self.hosted_by };
        self.is_readmission |= applicant.is_survivor;
        if let Err(error) = self.register(applicant) {
            self.fail(now, error);
        }
        if is_news {
            self.announce(self.registered());
        }
        if self.terms.room == 0 && !is_host {
            return self.dismiss(now, id, rank);
        }
        self.terms.room = self.terms.room.saturating_sub(1);
        self.callers.insert(id, Caller::Attached(Some(rank)));
        self.send(id, self.registered());
    }

    fn register(&mut self, applicant: Applicant<I>) -> Result<()> {
        let world = World::new(applicant.rank, applicant.ranks)?;
        if self.terms.requires_encryption && !applicant.always_encrypts {
            let predicate = "joined without NCCL_STUB_ENCRYPT=1, which the id's maker asked for";
            return Err(Error::of_rank(ErrorKind::Mismatch, world.rank, predicate));
        }
        match self.roster.get(self.first_rank).and_then(Option::as_ref) {
            Some(first) => self.compare(first, &applicant)?,
            None => {
                self.roster = vec![None; world.ranks];
                self.first_rank = world.rank;
            }
        }
        if let Stage::Unused(_) = self.stage {
            self.stage = Stage::Gathering;
        }
        self.roster[world.rank] = Some(applicant);
        Ok(())
    }

    /// Refuses a rank that disagrees with the `first` to come, or whose number is taken.
    fn compare(&self, first: &Applicant<I>, next: &Applicant<I>) -> Result<()> {
        let differ = |call: &dyn Fn(&Applicant<I>) -> String| {
            Error::mismatch((first.rank, call(first)), (next.rank, call(next)))
        };
        if next.always_encrypts != first.always_encrypts {
            let with = |each: &Applicant<I>| if each.always_encrypts { "with" } else { "without" };
            return Err(differ(&|each| format!("join {} NCCL_STUB_ENCRYPT=1", with(each))));
        }
        if next.fingerprint != first.fingerprint {
            let first = (first.rank, "join with one NCCL_STUB_TOKEN, or none");
            return Err(Error::mismatch(first, (next.rank, "join with another")));
        }
        let error = if next.ranks != first.ranks {
            differ(&|each| format!("join with a world size of {}", each.ranks))
        } else if self.roster[next.rank].is_some() {
            Error::of_rank(ErrorKind::Mismatch, next.rank, "joined twice: two callers gave that same rank")
        } else {
            return Ok(());
        };
        Err(match self.terms.rank_variable {
            Some(variable) => error.context(format_args!("ranks are numbered by {variable}")),
            None => error,
        })
    }

    /// Gives the caller the answer that `rank` is due, and has it call again.
    fn dismiss(&mut self, now: Instant, id: CallerId, rank: usize) {
        self.callers.insert(id, Caller::Dismissed(Some(rank)));
        self.send(id, self.registered());
        let outcome = match &self.stage {
            Stage::Failed { error, .. } => Some(ServerMessage::Failed(error.into())),
            Stage::Finished => Some(ServerMessage::AllFinished(self.finished.values().cloned().collect())),
            _ => None,
        };
        if let Some(outcome) = outcome {
            self.send(id, outcome);
            self.visitors.remove(&rank);
            self.last_told = Some(now);
        } else {
            let is_full = self.roster.iter().all(Option::is_some);
            if self.visitors.insert(rank, is_full) != Some(true) && is_full {
                self.send(id, self.roster_message());
            }
        }
        self.send(id, ServerMessage::CallAgain);
    }

    /// Whether the rank that runs the rendezvous has yet to call it. It would call a closed one until its deadline.
    fn awaits_host(&self) -> bool {
        let has_host = !self.terms.is_for_id && self.terms.process.is_some();
        has_host && self.hosted_by.is_none() && !self.has_host_given_up
    }

    /// Once the join has ended: whether a rank is still expected to call for the outcome.
    fn awaits_visitors(&mut self, now: Instant) -> bool {
        !self.visitors.is_empty() && now < *self.last_told.get_or_insert(now) + Timers::CALL_LINGER
    }

    /// How long after `error` a rank that comes is still told of it.
    fn linger(&self, error: &Error, had_roster: bool) -> Duration {
        let have_come = |jobs: usize| (1..=self.arrivals).contains(&(jobs * self.roster.len()));
        match error.kind() {
            _ if self.has_duplicate && have_come(2) => Duration::ZERO,
            _ if self.has_duplicate => Timers::DUPLICATE_LINGER,
            // A rank that runs the rendezvous waits for it, so it stays only where others are likely to be just behind.
            ErrorKind::Mismatch if !self.terms.is_for_id => Timers::MISMATCH_LINGER,
            ErrorKind::Mismatch => Timers::ID_LINGER,
            _ if self.terms.is_for_id && !had_roster && !have_come(1) => Timers::ID_LINGER,
            _ => Duration::ZERO,
        }
    }

    fn absent(&self) -> Vec<usize> {
        (0..self.roster.len()).filter(|&rank| self.roster[rank].is_none()).collect()
    }

    /// The ranks that have yet to come, or if all have, the others that have yet to connect to their peers.
    fn awaited_by(&self, waiter: usize) -> Vec<usize> {
        let unfinished = (0..self.roster.len()).filter(|rank| *rank != waiter && !self.finished.contains_key(rank));
        Some(self.absent()).filter(|absent| !absent.is_empty()).unwrap_or_else(|| unfinished.collect())
    }

    /// Names the rank that `waiter` is waiting for, unless its answer is already on its way.
    fn straggler(&self, waiter: usize, timeout: Duration) -> Option<Error> {
        let is_waiting_for_roster = !self.finished.contains_key(&waiter);
        let late = if is_waiting_for_roster { self.absent() } else { self.awaited_by(waiter) };
        let (&first, rest) = late.split_first()?;
        let predicate = match rest {
            _ if !is_waiting_for_roster => "did not finish joining: it is stopped".to_owned(),
            [] => "did not join".to_owned(),
            [second] => format!("did not join, nor did rank {second}"),
            _ => format!("did not join, nor did {} later ranks", rest.len()),
        };
        Some(Error::of_rank(ErrorKind::Timeout, first, format_args!("{predicate} (timed out after {timeout:?})")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "an instant can only come from the clock")]
    fn a_failed_rendezvous_stays_open_until_the_rank_that_runs_it_has_been_told() {
        let now = Instant::now();
        let terms = Terms {
            timeout: Duration::from_secs(60),
            process: Some(0),
            is_for_id: false,
            requires_encryption: false,
            is_readmission: false,
            rank_variable: None,
            room: 10,
        };
        let mut registry = Registry::new(now, terms);
        let come = |registry: &mut Registry<()>, rank: usize| {
            let applicant = Applicant {
                rank,
                ranks: 2,
                nonce: [rank as u8; _],
                process: rank as u64,
                is_survivor: false,
                always_encrypts: false,
                fingerprint: Default::default(),
                info: (),
            };
            registry.handle_connected(rank as CallerId);
            registry.handle_message(now, rank as CallerId, ClientMessage::Join(applicant));
        };
        come(&mut registry, 1);
        registry.handle_hang_up(now, 1);
        assert!(!registry.poll(now));

        come(&mut registry, 0);
        assert!(registry.poll(now));
        let is_news = |order| matches!(order, Order::Send { to, message: ServerMessage::Failed(_) } if to == [0]);
        assert!(std::iter::from_fn(|| registry.poll_order()).any(is_news));
    }
}
