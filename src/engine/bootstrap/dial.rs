//! Finds the one of a peer's TCP addresses that works from here.
//!
//! A dial has three nested loops. The outer one looks the peer's addresses up again until the deadline. The middle one
//! goes through those addresses until the right listener answers. The inner one makes attempts to connect to one
//! address.

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use super::addressing::Addressing;
use super::handshake;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance, to_poll};
use crate::os::{self, Socket};
use crate::protocol::Deadline;

/// How many times a crowded listener may hang up and be called again. With the first call, that makes five.
const MOST_REDIALS: usize = 4;
/// A proxy hangs up in the name of a process that has died. So that such a death shows in time on a long link, a call
/// that was never greeted is repeated for only this long, and at least once.
const UNGREETED_REDIALS_FOR: Duration = Duration::from_millis(100);
/// The pause before a name that does not resolve, or a host with no route, is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Once one address has refused, the peer is likely to be gone, and its other addresses get only this long.
const LIMIT_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// How many attempts to connect to one address are under way at most.
const ATTEMPTS_AT_ONCE: usize = 4;

/// How long and how often to try to connect.
#[derive(Clone, Copy)]
pub struct DialOptions {
    /// How long looking up and connecting may take.
    pub limit: Duration,
    /// How often to start another attempt. The kernel repeats its own ever more rarely, and may miss the end of an
    /// outage.
    pub attempt_period: Duration,
    /// Whether a connection counts as made only once the far end has spoken, since a proxy accepts any connection.
    pub is_proxied: bool,
}

/// A connection to the right listener, and what greeting it gave.
pub struct Greeted<A> {
    pub socket: Socket,
    pub answer: A,
}

/// Connects to `peer`, and runs `greet` on the connection, with no time limit. An `InvalidData` error from `greet`
/// means that some other listener answered. This function's error reads "at \[addresses\]: cause".
pub async fn peer<A>(
    reactor: &Reactor,
    peer: &PeerInfo,
    addressing: &Addressing,
    options: DialOptions,
    greet: impl AsyncFn(&Socket) -> io::Result<A>,
) -> io::Result<Greeted<A>> {
    let address = peer.address.as_ref().ok_or_else(|| io::Error::other("by TCP: it is set to share memory"))?;
    let dialler = Dialler { reactor, options, deadline: Cell::new(Deadline::after(os::now(), options.limit)) };
    let mut candidates = Vec::new();
    let mut previous_cause = None;
    let cause = loop {
        let outcome = match reactor.until(&dialler.deadline, addressing.candidates(reactor, address)).await {
            Ok(found) => {
                candidates = found;
                dialler.try_addresses(candidates.clone(), &greet).await
            }
            Err(cause) => Err(cause),
        };
        match outcome {
            Ok(greeted) => return Ok(greeted),
            // Callers recognise this error by its code, which added text would hide.
            Err(cause) if os::is_out_of_descriptors(&cause) => return Err(cause),
            Err(cause) if was_host_reached(&cause) => break cause,
            // A try that the deadline cut short says less than the one before.
            Err(cause) if dialler.deadline.get().has_passed(os::now()) => break previous_cause.unwrap_or(cause),
            Err(cause) => previous_cause = Some(cause),
        }
        reactor.pause(RETRY_PAUSE).await;
    };
    Err(io::Error::new(cause.kind(), format!("at {candidates:?}: {cause}")))
}

/// Whether `cause` shows that a host answered, so that waiting for the network to mend is of no use.
pub fn was_host_reached(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData) || handshake::was_hung_up(cause)
}

/// What all the connection attempts of one dial share.
struct Dialler<'a> {
    reactor: &'a Reactor,
    options: DialOptions,
    /// A refusal at one address brings the deadline forward for all of them.
    deadline: Cell<Deadline>,
}

/// A connection that has yet to be greeted.
struct ReachedAddress {
    address: SocketAddr,
    socket: Socket,
}

impl Dialler<'_> {
    /// Returns a connection to the first of `addresses` at which `greet` succeeds.
    ///
    /// The addresses race only to connect, and are greeted one at a time. If two connections finished the handshake,
    /// the two ends might keep different ones.
    async fn try_addresses<A>(
        &self,
        mut addresses: Vec<SocketAddr>,
        greet: &impl AsyncFn(&Socket) -> io::Result<A>,
    ) -> io::Result<Greeted<A>> {
        let mut greeting_failures = Vec::new();
        let mut redials = 0;
        let mut ungreeted_limit = Deadline::after(os::now(), UNGREETED_REDIALS_FOR);
        loop {
            let may_redial = redials < MOST_REDIALS;
            let reached = match self.reactor.first_of(addresses.iter().map(|&address| self.reach(address))).await {
                Ok(reached) => reached,
                Err(failures) if may_redial && failures.iter().any(handshake::was_hung_up) => {
                    if redials > 0 && ungreeted_limit.has_passed(os::now()) {
                        return Err(most_telling(greeting_failures.into_iter().chain(failures)));
                    }
                    redials += 1;
                    continue;
                }
                Err(failures) => return Err(most_telling(greeting_failures.into_iter().chain(failures))),
            };
            match greet(&reached.socket).await {
                Ok(answer) => return Ok(Greeted { socket: reached.socket, answer }),
                Err(cause) if may_redial && handshake::was_hung_up(&cause) => redials += 1,
                Err(cause) => {
                    addresses.retain(|&address| address != reached.address);
                    greeting_failures.push(cause);
                }
            }
        }
    }

    /// Connects to `address` before the deadline.
    async fn reach(&self, address: SocketAddr) -> io::Result<ReachedAddress> {
        let outcome = self.reactor.until(&self.deadline, self.overlap_attempts(address)).await;
        if outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused) {
            let now = os::now();
            let left = self.deadline.get().left(now).min(LIMIT_AFTER_REFUSAL);
            self.deadline.set(Deadline::after(now, left));
        }
        Ok(ReachedAddress { address, socket: outcome? })
    }

    /// Starts an attempt in each period, until one of the attempts succeeds or fails.
    async fn overlap_attempts(&self, address: SocketAddr) -> io::Result<Socket> {
        // The newest attempt is at the front.
        let mut attempts = VecDeque::<Conversation<'_, io::Result<Socket>>>::new();
        let mut next_start = os::now();
        poll_fn(|_| {
            if os::now() >= next_start {
                attempts.truncate(ATTEMPTS_AT_ONCE - 1);
                attempts.push_front(Box::pin(self.attempt(address)));
                next_start = os::now() + self.options.attempt_period;
            }
            self.reactor.wake_at(next_start);
            to_poll(attempts.iter_mut().find_map(advance))
        })
        .await
    }

    async fn attempt(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = self.reactor.dial(address).await?;
        if self.options.is_proxied {
            self.reactor.readable(&socket).await;
            socket.peek_byte()?;
        }
        Ok(socket)
    }
}

/// Picks the error to report: a shortage of descriptors, or else an answer from a host, or else the first.
fn most_telling(causes: impl Iterator<Item = io::Error>) -> io::Error {
    // `false` sorts before `true`, and of equal keys the first wins.
    let best = causes.min_by_key(|cause| (!os::is_out_of_descriptors(cause), !was_host_reached(cause)));
    best.unwrap_or_else(|| ErrorKind::AddrNotAvailable.into())
}
