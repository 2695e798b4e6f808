//! A rank's side of a join.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Applicant, ClientMessage, ServerMessage};
use crate::operation::World;
use crate::protocol::deadline::Deadline;
use crate::protocol::timers::Timers;
use crate::{Error, ErrorKind, Result};

/// What a rank waits to hear.
pub enum Answer<I> {
    Roster(Vec<I>),
    /// What each rank had to tell the others when it finished.
    AllFinished(Vec<Vec<u8>>),
}

enum Stage {
    /// It is busy with work that has a deadline of its own.
    Working,
    /// It waits for an answer.
    Waiting(Deadline),
    /// That is overdue, and it has asked the rendezvous whom to name.
    Overdue(Deadline),
    /// It has told the rendezvous of its own `error`, and waits for the first that the rendezvous heard of, so that all
    /// ranks agree.
    Sharing { error: Error, deadline: Deadline },
    /// The rendezvous has reported a failure, or is past reporting any.
    Ended,
}

/// How far a rank is with saying whom it is waiting for.
enum Slowness {
    /// It asks when the join has lasted this long.
    AsksAt(Duration),
    Asked(Deadline),
    HasSaid,
}

pub struct Application<I> {
    world: World,
    /// Runs from the start of the join.
    deadline: Deadline,
    stage: Stage,
    slowness: Slowness,
    hosted_by: Option<usize>,
    is_registered: bool,
    is_readmission: bool,
    outbox: VecDeque<ClientMessage<I>>,
    /// Whom this rank should now say that it has long been waiting for.
    awaited: Option<String>,
}

impl<I> Application<I> {
    /// `deadline` is the join's, of which finding the rendezvous has taken a part.
    pub fn new(now: Instant, world: World, mut deadline: Deadline, hosted_by: Option<usize>) -> Self {
        // If the rendezvous itself came late, the other ranks are only now finding it.
        let waited = deadline.waited(now);
        let asks_at = if waited < Timers::SLOW_JOIN { Timers::SLOW_JOIN } else { waited + Timers::SLOW_JOIN };
        Self {
            world,
            deadline,
            stage: Stage::Working,
            slowness: Slowness::AsksAt(asks_at),
            hosted_by,
            is_registered: false,
            is_readmission: false,
            outbox: VecDeque::new(),
            awaited: None,
        }
    }

    pub fn poll_transmit(&mut self) -> Option<ClientMessage<I>> {
        self.outbox.pop_front()
    }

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
        self.stage = Stage::Waiting(self.deadline);
    }

    /// Says that this rank is done with the roster, and asks to hear that all are. Their work may take `limit`.
    pub fn finish(&mut self, now: Instant, findings: Vec<u8>, limit: Duration) {
        self.outbox.push_back(ClientMessage::Finished(findings));
        // The ranks that miss a connection reach their deadline first, and know whom to name.
        self.stage = Stage::Waiting(Deadline::after(now, limit + Timers::REPLY));
    }

    /// Takes an error of this rank's. Gives it back if it is final. Otherwise the application goes on until it fails.
    pub fn fail(&mut self, now: Instant, error: Error) -> Result<()> {
        if let Stage::Ended = self.stage {
            return Err(error);
        }
        let error = error.or_of_rank(self.world.rank);
        self.outbox.push_back(ClientMessage::Failed((&error).into()));
        // A rank that is interrupted does not stay for the answer.
        if error.kind() == ErrorKind::Aborted {
            return self.end(error);
        }
        self.stage = Stage::Sharing { error, deadline: Deadline::after(now, Timers::REPLY) };
        Ok(())
    }

    pub fn handle_message(&mut self, message: ServerMessage<I>) -> Result<Option<Answer<I>>> {
        let answer = match message {
            ServerMessage::Registered { hosted_by, is_readmission } => {
                self.is_registered = true;
                self.hosted_by = hosted_by.or(self.hosted_by);
                self.is_readmission |= is_readmission;
                return Ok(None);
            }
            ServerMessage::Awaited(ranks) => {
                self.say_awaited(name_ranks(&ranks));
                return Ok(None);
            }
            ServerMessage::CallAgain => {
                // The ranks that keep their connections say who is awaited.
                self.slowness = Slowness::HasSaid;
                return Ok(None);
            }
            ServerMessage::Failed(error) => return self.end(error.into()),
            _ if matches!(self.stage, Stage::Sharing { .. }) => return Ok(None),
            ServerMessage::Roster(roster) if roster.len() == self.world.ranks => Answer::Roster(roster),
            ServerMessage::Roster(_) => return self.blame_host(ErrorKind::Protocol, "sent no proper roster"),
            ServerMessage::AllFinished(findings) => Answer::AllFinished(findings),
        };
        self.stage = Stage::Working;
        Ok(Some(answer))
    }

    /// The connection to the rendezvous has ended, for the `cause` that the system gives.
    pub fn handle_hang_up<T>(&mut self, cause: impl std::fmt::Display) -> Result<T> {
        let rank = self.world.rank;
        let predicate =
            format!("is lost while joining: it died, or the connection between it and rank {rank} broke ({cause})");
        self.blame_host(ErrorKind::RankLost, &predicate)
    }

    pub fn handle_timeout(&mut self, now: Instant) -> Result<()> {
        self.watch_slowness(now);
        match &mut self.stage {
            Stage::Waiting(deadline) => {
                if deadline.has_passed(now) {
                    self.outbox.push_back(ClientMessage::Overdue(self.deadline.limit()));
                    self.stage = Stage::Overdue(Deadline::after(now, Timers::REPLY));
                }
            }
            Stage::Overdue(deadline) => {
                if deadline.has_passed(now) {
                    return self.blame_host(ErrorKind::Timeout, "does not answer: it is stopped or cannot be reached");
                }
            }
            Stage::Sharing { error, deadline } => {
                if deadline.has_passed(now) {
                    let error = error.clone();
                    return self.end(error);
                }
            }
            Stage::Working | Stage::Ended => {}
        }
        Ok(())
    }

    fn end<T>(&mut self, error: Error) -> Result<T> {
        self.stage = Stage::Ended;
        Err(error)
    }

    fn blame_host<T>(&mut self, kind: ErrorKind, predicate: &str) -> Result<T> {
        self.end(match self.hosted_by {
            Some(rank) => Error::of_rank(kind, rank, predicate),
            None => Error::new(kind, format_args!("the process that holds the rendezvous {predicate}")),
        })
    }

    /// Asks who is awaited once the join has become slow.
    fn watch_slowness(&mut self, now: Instant) {
        let waited = self.deadline.waited(now);
        match &mut self.slowness {
            Slowness::AsksAt(due) if waited >= *due && waited < self.deadline.limit() => {
                self.outbox.push_back(ClientMessage::WhoIsAwaited);
                self.slowness = Slowness::Asked(Deadline::after(now, 2 * Timers::REPLY));
            }
            &mut Slowness::Asked(mut answer_due) => match answer_due.has_passed(now) {
                false => self.slowness = Slowness::Asked(answer_due),
                true => {
                    let holder = self.hosted_by.map_or("the rendezvous".to_owned(), |rank| format!("rank {rank}"));
                    self.say_awaited(Some(format!("{holder}, which does not answer")));
                }
            },
            _ => {}
        }
    }

    fn say_awaited(&mut self, awaited: Option<String>) {
        if let Slowness::Asked(_) = std::mem::replace(&mut self.slowness, Slowness::HasSaid) {
            self.awaited = awaited;
        }
    }
}

/// Names the first few of `ranks`, if there are any, and counts the rest.
fn name_ranks(ranks: &[usize]) -> Option<String> {
    const MOST_NAMED: usize = 8;

    let named: Vec<_> = ranks.iter().take(MOST_NAMED).map(|rank| format!("rank {rank}")).collect();
    match ranks.len() - named.len() {
        _ if ranks.is_empty() => None,
        0 => Some(named.join(", ")),
        others => Some(format!("{} and {others} more", named.join(", "))),
    }
}
