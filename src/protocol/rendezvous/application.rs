//! A rank's side of a join.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Applicant, ClientMessage, ServerMessage};
use crate::operation::World;
use crate::protocol::deadline::Deadline;
use crate::protocol::timers::Timers;
use crate::{Error, ErrorKind, Result};

/// What a rank waits to hear.
pub enum RendezvousAnswer<I> {
    /// What each rank has said of itself.
    Roster(Vec<I>),
    /// What each rank had to tell the others when it finished.
    AllFinished(Vec<Vec<u8>>),
}

enum ApplicationState {
    /// The rank is busy with work that has a deadline of its own.
    Working,
    /// The rank waits for an answer.
    Waiting(Deadline),
    /// The answer is overdue, and the rank has asked the rendezvous whom to name.
    Overdue(Deadline),
    /// The rank has told the rendezvous of its own `error`. It waits for the first error that the rendezvous heard of, so
    /// that all ranks agree.
    Sharing { error: Error, deadline: Deadline },
    /// The rendezvous has reported a failure, or is past reporting any.
    Ended,
}

/// How far a rank has come with its one warning that the join is slow, which names the ranks that it waits for.
enum SlowJoinWarning {
    /// The rank will ask the rendezvous which ranks are awaited when the join has lasted this long.
    AsksAt(Duration),
    /// The rank has asked. If no answer comes by the deadline, it names the rendezvous itself.
    Asked(Deadline),
    /// The rank has warned, or leaves that to other ranks.
    Done,
}

pub struct Application<I> {
    world: World,
    /// Runs from the start of the join.
    deadline: Deadline,
    state: ApplicationState,
    warning: SlowJoinWarning,
    /// The rank in whose process the rendezvous runs, if that is known.
    hosted_by: Option<usize>,
    is_registered: bool,
    is_readmission: bool,
    outbox: VecDeque<ClientMessage<I>>,
    /// The words for whom this rank has long been waiting, until the driver takes them for its warning.
    awaited: Option<String>,
}

impl<I> Application<I> {
    /// `deadline` is for the whole join, and finding the rendezvous has used up a part of it.
    pub fn new(now: Instant, world: World, mut deadline: Deadline, hosted_by: Option<usize>) -> Self {
        // If the rendezvous itself came late, the other ranks are only now finding it.
        let waited = deadline.waited(now);
        let asks_at = if waited < Timers::SLOW_JOIN { Timers::SLOW_JOIN } else { waited + Timers::SLOW_JOIN };
        Self {
            world,
            deadline,
            state: ApplicationState::Working,
            warning: SlowJoinWarning::AsksAt(asks_at),
            hosted_by,
            is_registered: false,
            is_readmission: false,
            outbox: VecDeque::new(),
            awaited: None,
        }
    }

    /// The next message for the driver to send to the rendezvous.
    pub fn poll_transmit(&mut self) -> Option<ClientMessage<I>> {
        self.outbox.pop_front()
    }

    /// Whom the driver should now warn that this rank is waiting for. This gives a value at most once.
    pub fn take_awaited(&mut self) -> Option<String> {
        self.awaited.take()
    }

    /// The join's deadline, for a rank that applies again.
    pub fn deadline(&self) -> Deadline {
        self.deadline
    }

    /// The rank whose process runs the rendezvous, if that is known and is another rank.
    pub fn other_host(&self) -> Option<usize> {
        self.hosted_by.filter(|&host| host != self.world.rank && host < self.world.ranks)
    }

    /// Whether survivors have come to the rendezvous.
    pub fn is_readmission(&self) -> bool {
        self.is_readmission
    }

    /// Whether the rendezvous has shown that it knows of this rank.
    pub fn is_registered(&self) -> bool {
        self.is_registered
    }

    /// Asks for the roster.
    pub fn apply(&mut self, applicant: Applicant<I>) {
        self.outbox.push_back(ClientMessage::Join(applicant));
        self.state = ApplicationState::Waiting(self.deadline);
    }

    /// Says that this rank is done with the roster, and asks to hear that all are. Their work may take `limit`.
    pub fn finish(&mut self, now: Instant, findings: Vec<u8>, limit: Duration) {
        self.outbox.push_back(ClientMessage::Finished(findings));
        // The ranks that miss a connection reach their deadline first, and know whom to name.
        self.state = ApplicationState::Waiting(Deadline::after(now, limit + Timers::REPLY));
    }

    /// Tells the rendezvous of this rank's own `error`. Gives the error back if there is no answer to wait for. Otherwise
    /// the driver goes on, until a later call fails with the error that all the ranks agree on.
    pub fn fail(&mut self, now: Instant, error: Error) -> Result<()> {
        if let ApplicationState::Ended = self.state {
            return Err(error);
        }
        let error = error.or_of_rank(self.world.rank);
        self.outbox.push_back(ClientMessage::Failed((&error).into()));
        // A rank that is interrupted does not stay for the answer.
        if error.kind() == ErrorKind::Aborted {
            return self.end(error);
        }
        self.state = ApplicationState::Sharing { error, deadline: Deadline::after(now, Timers::REPLY) };
        Ok(())
    }

    /// Takes a message from the rendezvous, and returns the answer that it holds, if any. Fails if the join has failed.
    pub fn handle_message(&mut self, message: ServerMessage<I>) -> Result<Option<RendezvousAnswer<I>>> {
        let answer = match message {
            ServerMessage::Registered { hosted_by, is_readmission } => {
                self.is_registered = true;
                self.hosted_by = hosted_by.or(self.hosted_by);
                self.is_readmission |= is_readmission;
                return Ok(None);
            }
            ServerMessage::Awaited(ranks) => {
                self.finish_warning(name_ranks(&ranks));
                return Ok(None);
            }
            ServerMessage::CallAgain => {
                // The ranks that keep their connections say who is awaited.
                self.warning = SlowJoinWarning::Done;
                return Ok(None);
            }
            ServerMessage::Failed(error) => return self.end(error.into()),
            // A rank that has failed has no use for an answer.
            _ if matches!(self.state, ApplicationState::Sharing { .. }) => return Ok(None),
            ServerMessage::Roster(roster) if roster.len() == self.world.ranks => RendezvousAnswer::Roster(roster),
            ServerMessage::Roster(_) => return self.blame_host(ErrorKind::Protocol, "sent no proper roster"),
            ServerMessage::AllFinished(findings) => RendezvousAnswer::AllFinished(findings),
        };
        self.state = ApplicationState::Working;
        Ok(Some(answer))
    }

    /// Fails because the connection to the rendezvous has ended, for the `cause` that the system gives.
    pub fn handle_hang_up<T>(&mut self, cause: impl std::fmt::Display) -> Result<T> {
        let rank = self.world.rank;
        let predicate =
            format!("is lost while joining: it died, or the connection between it and rank {rank} broke ({cause})");
        self.blame_host(ErrorKind::RankLost, &predicate)
    }

    /// Does what is due by `now`, and fails if the rendezvous has not answered in time.
    pub fn handle_timeout(&mut self, now: Instant) -> Result<()> {
        self.advance_warning(now);
        match &mut self.state {
            ApplicationState::Waiting(deadline) => {
                if deadline.has_passed(now) {
                    self.outbox.push_back(ClientMessage::Overdue(self.deadline.limit()));
                    self.state = ApplicationState::Overdue(Deadline::after(now, Timers::REPLY));
                }
            }
            ApplicationState::Overdue(deadline) => {
                if deadline.has_passed(now) {
                    return self.blame_host(ErrorKind::Timeout, "does not answer: it is stopped or cannot be reached");
                }
            }
            ApplicationState::Sharing { error, deadline } => {
                if deadline.has_passed(now) {
                    let error = error.clone();
                    return self.end(error);
                }
            }
            ApplicationState::Working | ApplicationState::Ended => {}
        }
        Ok(())
    }

    fn end<T>(&mut self, error: Error) -> Result<T> {
        self.state = ApplicationState::Ended;
        Err(error)
    }

    /// Ends the application with an error about the process that runs the rendezvous.
    fn blame_host<T>(&mut self, kind: ErrorKind, predicate: &str) -> Result<T> {
        let error = match self.hosted_by {
            Some(rank) => Error::of_rank(kind, rank, predicate),
            None => Error::new(kind, format_args!("the process that holds the rendezvous {predicate}")),
        };
        self.end(error)
    }

    /// Asks who is awaited once the join has become slow.
    fn advance_warning(&mut self, now: Instant) {
        let waited = self.deadline.waited(now);
        match &mut self.warning {
            SlowJoinWarning::AsksAt(due) => {
                if waited >= *due && waited < self.deadline.limit() {
                    self.outbox.push_back(ClientMessage::WhoIsAwaited);
                    self.warning = SlowJoinWarning::Asked(Deadline::after(now, 2 * Timers::REPLY));
                }
            }
            SlowJoinWarning::Asked(answer_due) => {
                if answer_due.has_passed(now) {
                    let host = self.hosted_by.map_or("the rendezvous".to_owned(), |rank| format!("rank {rank}"));
                    self.finish_warning(Some(format!("{host}, which does not answer")));
                }
            }
            SlowJoinWarning::Done => {}
        }
    }

    /// Has the driver warn that this rank waits for `awaited`, unless the rank has not asked or has warned already.
    fn finish_warning(&mut self, awaited: Option<String>) {
        if let SlowJoinWarning::Asked(_) = self.warning {
            self.awaited = awaited;
        }
        self.warning = SlowJoinWarning::Done;
    }
}

/// Names the first few of `ranks`, if there are any, and counts the rest.
fn name_ranks(ranks: &[usize]) -> Option<String> {
    const MOST_NAMED: usize = 8;

    if ranks.is_empty() {
        return None;
    }
    let named: Vec<_> = ranks.iter().take(MOST_NAMED).map(|rank| format!("rank {rank}")).collect();
    match ranks.len() - named.len() {
        0 => Some(named.join(", ")),
        others => Some(format!("{} and {others} more", named.join(", "))),
    }
}
