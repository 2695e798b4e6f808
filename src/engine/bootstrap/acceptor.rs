//! Accepts callers on a listener, with a bound on what those that have not proved themselves can hold.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::reactor::{Conversation, Reactor, advance};
use crate::os::{self, Socket};
use crate::{Error, Result};

/// Callers that have yet to prove themselves hold no more descriptors than this, or than an eighth of the limit.
const MOST_STRANGERS: usize = 128;
/// When the queue is full, a caller that has had this long makes way for the next.
const TURN: Duration = Duration::from_millis(500);

/// A listener, and the callers that have yet to prove themselves. Each caller that does yields a `T`.
pub struct Acceptor<'a, T> {
    listener: Socket,
    /// The oldest is at the front.
    strangers: VecDeque<UnprovenCaller<'a, T>>,
    capacity: usize,
}

struct UnprovenCaller<'a, T> {
    arrived_at: Instant,
    greeting: Conversation<'a, io::Result<T>>,
}

impl<'a, T> Acceptor<'a, T> {
    pub fn new(listener: Socket) -> Self {
        let capacity = (os::descriptor_limit() / 8).clamp(1, MOST_STRANGERS);
        Self { listener, strangers: VecDeque::new(), capacity }
    }

    /// Starts `greet` on each new caller, and adds the results of the greetings that have succeeded to `admitted`.
    ///
    /// Callers that fail are dropped. The only error is that the process is out of descriptors.
    pub fn admit(
        &mut self,
        reactor: &Reactor,
        admitted: &mut Vec<T>,
        greet: impl Fn(Socket) -> Conversation<'a, io::Result<T>>,
    ) -> Result<()> {
        let mut failures = Vec::new();
        if let Err(cause) = self.accept_new(reactor, greet) {
            failures.push(cause);
        }

        let was_full = self.is_full();
        self.strangers.retain_mut(|stranger| {
            let Some(outcome) = advance(&mut stranger.greeting) else { return true };
            match outcome {
                Ok(caller) => admitted.push(caller),
                Err(cause) => failures.push(cause),
            }
            false
        });

        // The listener is not polled while the queue is full, so an alarm must bring the loop back to it.
        if self.is_full() {
            let turn_ends = self.strangers[0].arrived_at + TURN;
            // The floor keeps the loop from spinning when the turn is over and no other caller has come.
            reactor.wake_at(turn_ends.max(os::now() + TURN / 10));
        } else if was_full {
            reactor.wake_at(os::now());
        }

        for cause in failures {
            if os::is_out_of_descriptors(&cause) {
                return Err(out_of_descriptors(cause));
            }
            tracing::debug!(%cause, "dropped a caller");
        }
        Ok(())
    }

    /// Accepts callers for as long as the queue has space, or its oldest caller has had its turn.
    fn accept_new(
        &mut self,
        reactor: &Reactor,
        greet: impl Fn(Socket) -> Conversation<'a, io::Result<T>>,
    ) -> io::Result<()> {
        while !self.is_full() || os::now() - self.strangers[0].arrived_at > TURN {
            let Some(accepted) = reactor.attempt(self.listener.interest(false), || self.listener.accept()) else {
                break;
            };
            let socket = accepted?;
            self.strangers.push_back(UnprovenCaller { arrived_at: os::now(), greeting: greet(socket) });
            if self.strangers.len() > self.capacity {
                self.strangers.pop_front();
            }
        }
        Ok(())
    }

    /// The capacity is at least 1, so a full queue has an oldest caller.
    fn is_full(&self) -> bool {
        debug_assert!(self.strangers.len() <= self.capacity);
        self.strangers.len() == self.capacity
    }
}

/// The error for a rank that has no descriptor left for a connection.
pub fn out_of_descriptors(cause: io::Error) -> Error {
    Error::system("connect to its peers, which takes a descriptor for each link (see `ulimit -n`)", cause)
}
