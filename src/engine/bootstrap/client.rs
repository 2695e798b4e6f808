//! Drives a rank's [`Application`], over any channel to the rendezvous.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use crate::config::Settings;
use crate::engine::control::Control;
use crate::operation::World;
use crate::protocol::rendezvous::{Applicant, Application, ClientMessage, RendezvousAnswer, ServerMessage};
use crate::protocol::{Timers, UNNUMBERED};
use crate::{Error, ErrorKind, Result, os, warning};

/// Carries messages between a rank and the rendezvous. Only `wait` blocks.
pub trait RendezvousChannel {
    /// What a rank tells the others of itself.
    type Info;

    fn send(&mut self, message: ClientMessage<Self::Info>);

    /// Returns a message that has arrived, or the error with which the channel has ended.
    fn receive(&mut self) -> Option<io::Result<ServerMessage<Self::Info>>>;

    /// Waits a short while for a message.
    fn wait(&mut self);
}

/// A rank's side of the rendezvous: the protocol's state machine, and the channel that carries its messages.
pub struct Client<'a, C: RendezvousChannel> {
    pub(super) channel: C,
    pub(super) application: Application<C::Info>,
    pub(super) world: World,
    pub(super) settings: &'a Settings,
}

impl<C: RendezvousChannel> Client<'_, C> {
    /// Applies to join, and returns the roster once all the ranks have come.
    pub fn register(&mut self, applicant: Applicant<C::Info>) -> Result<Vec<C::Info>> {
        self.application.apply(applicant);
        match self.next_answer()? {
            RendezvousAnswer::Roster(roster) => Ok(roster),
            RendezvousAnswer::AllFinished(_) => Err(out_of_turn()),
        }
    }

    /// Says that this rank is done with the roster, and returns every rank's `findings` once all are. Findings are any
    /// bytes that a rank wants the others to have.
    pub fn finish(&mut self, findings: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.application.finish(os::now(), findings, self.settings.timeout);
        match self.next_answer()? {
            RendezvousAnswer::AllFinished(all) => Ok(all),
            RendezvousAnswer::Roster(_) => Err(out_of_turn()),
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
    pub fn agree_on_failure(&mut self, error: Error) -> Error {
        let outcome = self.application.fail(os::now(), error);
        self.transmit();
        if let Err(error) = outcome {
            return error;
        }
        // Answers that were on their way are of no use now. The wait ends with the rendezvous's error, or a timeout.
        loop {
            if let Err(error) = self.next_answer() {
                return error;
            }
        }
    }

    /// Returns an answer if one has arrived, without blocking. It fails if the join has failed, or is interrupted.
    pub fn poll_answer(&mut self) -> Result<Option<RendezvousAnswer<C::Info>>> {
        self.transmit();
        while let Some(message) = self.channel.receive() {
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
        check_interrupt(self.world, self.settings)?;
        Ok(None)
    }

    fn transmit(&mut self) {
        while let Some(message) = self.application.poll_transmit() {
            self.channel.send(message);
        }
    }

    fn next_answer(&mut self) -> Result<RendezvousAnswer<C::Info>> {
        loop {
            if let Some(answer) = self.poll_answer()? {
                return Ok(answer);
            }
            self.channel.wait();
        }
    }
}

fn out_of_turn() -> Error {
    Error::new(ErrorKind::Protocol, "the rendezvous answered out of turn")
}

/// Fails if the host program wants the join to end.
pub fn check_interrupt(world: World, settings: &Settings) -> Result<()> {
    if settings.interrupted() {
        return Err(Error::of_rank(ErrorKind::Aborted, world.rank, "aborted while joining: interrupted"));
    }
    Ok(())
}

pub fn warn_of_slow_join(rank: usize, awaited: impl Display, timeout: Duration) {
    warning::warn(format_args!(
        "rank {rank} has waited {} s to join, and is still waiting for {awaited}. The timeout is {timeout:?}",
        Timers::SLOW_JOIN.as_secs()
    ));
}
