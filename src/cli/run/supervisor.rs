//! Waits for a job's ranks, ends the rest when one fails, and decides the job's exit status.

use std::ops::RangeInclusive;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::event::RunEvent;
use super::system::Processes;
use super::{RankStarter, RunOptions};
use crate::cli::text::complain;

/// After a rank fails, the others have this long to say what they saw before they are asked to end.
const TIME_TO_REPORT: Duration = Duration::from_secs(1);

/// A process that a signal ended has the status 128 plus the signal's number, here and from a shell.
const KILLED: RangeInclusive<u8> = 129..=192;

/// The state of a job whose ranks have all been started.
pub(super) struct Supervisor<'a> {
    options: &'a RunOptions,
    starter: &'a RankStarter<'a>,
    processes: &'a mut Processes,
    running: usize,
    restarts: usize,
    /// Whether the ranks have been asked to end. Their statuses then say nothing of the job.
    is_ending: bool,
    /// When to ask the ranks to end, or if they have been asked, when to kill them.
    deadline: Option<Instant>,
    /// The status of the first failure or interrupt.
    failure: Option<u8>,
    /// With `--keep-going`, the status of the first rank that was killed before any had finished. That is no failure of
    /// the job if the survivors then finish.
    first_loss: Option<u8>,
    has_any_finished: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(options: &'a RunOptions, starter: &'a RankStarter<'a>, processes: &'a mut Processes) -> Self {
        Self {
            options,
            starter,
            processes,
            running: options.ranks,
            restarts: 0,
            is_ending: false,
            deadline: None,
            failure: None,
            first_loss: None,
            has_any_finished: false,
        }
    }

    /// Returns the job's exit status, when all ranks have ended or the rest are to be killed.
    pub fn supervise(mut self, events: &Receiver<RunEvent>) -> u8 {
        while self.running > 0 {
            let timeout = match self.deadline {
                Some(deadline) => deadline.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            match events.recv_timeout(timeout) {
                Ok(RunEvent::Ended { rank, status, how }) => self.on_rank_ended(rank, status, &how),
                // The grace is over, or a second interrupt cuts it short. Dropping the processes kills them.
                Ok(RunEvent::Interrupted { .. }) | Err(_) if self.is_ending => {
                    complain(format_args!("killing the {} remaining of {} ranks", self.running, self.options.ranks));
                    break;
                }
                // The signal has been passed on to the ranks, which asks them to end.
                Ok(RunEvent::Interrupted { status }) => {
                    self.failure.get_or_insert(status);
                    self.begin_grace();
                }
                Err(_) => {
                    self.processes.ask_to_end();
                    self.begin_grace();
                }
            }
        }
        self.exit_status()
    }

    fn on_rank_ended(&mut self, rank: usize, status: u8, how: &str) {
        let has_failed = status != 0 && !self.is_ending;
        if has_failed && self.may_restart() {
            self.restarts += 1;
            let limit = self.options.max_restarts;
            complain(format_args!("rank {rank} {how}: starting it again ({} of {limit})", self.restarts));
            let restarted = self.starter.start(self.processes, rank);
            if restarted.is_ok() {
                return;
            }
        }
        self.running -= 1;
        self.has_any_finished |= status == 0;
        if has_failed {
            complain(format_args!("rank {rank} {how}"));
            self.note_failure(status);
        }
    }

    /// A replacement can be admitted only while every other rank is still there.
    fn may_restart(&self) -> bool {
        self.running == self.options.ranks && self.restarts < self.options.max_restarts
    }

    fn note_failure(&mut self, status: u8) {
        let is_survivable = self.options.keep_going && KILLED.contains(&status) && !self.has_any_finished;
        if is_survivable {
            self.first_loss.get_or_insert(status);
        } else {
            self.failure.get_or_insert(status);
        }
        if !self.options.keep_going && self.deadline.is_none() {
            self.deadline = Some(Instant::now() + TIME_TO_REPORT);
        }
    }

    /// Starts the time that ranks which have been asked to end have before they are killed.
    fn begin_grace(&mut self) {
        debug_assert!(!self.is_ending);
        self.deadline = Some(Instant::now() + self.options.grace);
        self.is_ending = true;
    }

    fn exit_status(&self) -> u8 {
        if self.failure.is_none() && self.has_any_finished {
            return 0;
        }
        // An interrupt has a status of its own, whatever was lost before it.
        if self.is_ending {
            return self.failure.unwrap_or(0);
        }
        // The survivors may have failed because of the loss, so the loss comes first.
        self.first_loss.or(self.failure).unwrap_or(0)
    }
}
