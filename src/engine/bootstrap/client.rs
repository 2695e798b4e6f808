//! Drives a rank's [`Application`], over any line to the rendezvous.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use super::discovery::check_interrupt;
use crate::config::Settings;
use crate::engine::control::Control;
use crate::operation::World;
use crate::protocol::rendezvous::{Answer, Applicant, Application, ClientMessage, ServerMessage};
use crate::protocol::{Timers, UNNUMBERED};
use crate::{Error, ErrorKind, Result, os, warning};

/// Carries messages between a rank and the rendezvous. Only `wait` blocks.
pub trait Line {
    /// What a rank tells the others of itself.
    type Info;

    fn send(&mut self, message: ClientMessage<Self::Info>);

    fn receive(&mut self) -> Option<io::Result<ServerMessage<Self::Info>>>;

    /// Waits a short while for a message.
    fn wait(&mut self);
}

pub struct Client<'a, L: Line> {
    pub line: L,
    pub application: Application<L::Info>,
    pub world: World,
    pub settings: &'a Settings,
}

impl<L: Line> Client<'_, L> {
    /// Returns the roster, once all the ranks have come.
    pub fn register(&mut self, applicant: Applicant<L::Info>) -> Result<Vec<L::Info>> {
        self.application.apply(applicant);
        match self.next_answer()? {
            Answer::Roster(roster) => Ok(roster),
            Answer::AllFinished(_) => Err(out_of_turn()),
        }
    }

    /// Says that this rank is done with the roster, and returns every rank's findings once all are.
    pub fn finish(&mut self, findings: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.application.finish(os::now(), findings, self.settings.timeout);
        match self.next_answer()? {
            Answer::AllFinished(all) => Ok(all),
            Answer::Roster(_) => Err(out_of_turn()),
        }
    }

    /// Ends a join that has made the communicator of `control`.
    ///
    /// The rendezvous may fail after it has told some of the ranks. Those have joined, and must hear why this one goes.
    pub fn finish_joining(&mut self, control: &Control) -> Result<()> {
        // Ranks that have joined may wait for this one, and must be able to see whom it waits for in turn.
        let mut wait = control.begin_long_wait(UNNUMBERED);
        wait.set_awaited(self.application.other_host());
        if let Err(error) = self.finish(Vec::new()) {
            control.fail(error.clone());
            return Err(error);
        }
        Ok(())
    }

    /// Tells the rendezvous of a failure, and returns the first that it heard of, so that all ranks agree.
    pub fn share(&mut self, error: Error) -> Error {
        let mut outcome = self.application.fail(os::now(), error);
        self.transmit();
        loop {
            match outcome {
                Ok(()) => outcome = self.next_answer().map(drop),
                Err(error) => return error,
            }
        }
    }

    /// An answer that has arrived. It fails if the join has failed, or is interrupted.
    pub fn hear(&mut self) -> Result<Option<Answer<L::Info>>> {
        self.transmit();
        while let Some(message) = self.line.receive() {
            let answer = match message {
                Ok(message) => self.application.handle_message(message)?,
                Err(cause) => self.application.handle_hang_up(cause)?,
            };
            if answer.is_some() {
                return Ok(answer);
            }
        }
        self.application.handle_timeout(os::now())?;
        self.transmit();
        if let Some(awaited) = self.application.take_awaited() {
            warn_of_slow_join(self.world.rank, awaited, self.settings.timeout);
        }
        check_interrupt(self.world, self.settings).map(|()| None)
    }

    fn transmit(&mut self) {
        while let Some(message) = self.application.poll_transmit() {
            self.line.send(message);
        }
    }

    fn next_answer(&mut self) -> Result<Answer<L::Info>> {
        loop {
            if let Some(answer) = self.hear()? {
                return Ok(answer);
            }
            self.line.wait();
        }
    }
}

fn out_of_turn() -> Error {
    Error::new(ErrorKind::Protocol, "the rendezvous answered out of turn")
}

pub fn warn_of_slow_join(rank: usize, awaited: impl Display, timeout: Duration) {
    warning::warn(format_args!(
        "rank {rank} has waited {} s to join, and is still waiting for {awaited}. The timeout is {timeout:?}",
        Timers::SLOW_JOIN.as_secs()
    ));
}
