//! Finds the one of a peer's addresses that works from here.

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use super::addressing::Addressing;
use super::handshake;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance};
use crate::os::{self, Socket};
use crate::protocol::Deadline;

/// How often a listener may hang up on us before we give up.
const TRIES: usize = 5;
/// The pause before a name that does not resolve, or a host with no route, is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// Once one address has refused, the peer is likely to be gone, and its other addresses get only this long.
const AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// How many attempts to connect to one address are under way at most.
const ATTEMPTS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
pub struct Patience {
    /// How long looking up and connecting may take.
    pub limit: Duration,
    /// How often to start another attempt. The kernel's own come ever more rarely, and may miss the end of an outage.
    pub attempt: Duration,
    /// Whether a connection counts as made only once the far end has spoken, since a proxy takes any.
    pub is_proxied: bool,
}

/// Connects to `peer`, and runs `greet`, which has no limit, and whose `InvalidData` means that some other listener
/// answered. An error reads "at [addresses]: cause".
pub async fn peer(
    reactor: &Reactor,
    peer: &PeerInfo,
    addressing: &Addressing,
    patience: Patience,
    greet: impl AsyncFn(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let address = peer.address.as_ref().ok_or_else(|| io::Error::other("by TCP: it is set to share memory"))?;
    let deadline = Cell::new(Deadline::after(os::now(), patience.limit));
    let (mut candidates, mut last) = (Vec::new(), None);
    let cause = loop {
        let outcome = match reactor.until(&deadline, addressing.candidates(reactor, address)).await {
            Ok(found) => {
                candidates = found;
                try_all(reactor, candidates.clone(), patience, &deadline, &greet).await
            }
            Err(cause) => Err(cause),
        };
        match outcome {
            Ok(socket) => return Ok(socket),
            Err(cause) if os::is_out_of_descriptors(&cause) => return Err(cause),
            Err(cause) if is_answer(&cause) => break cause,
            // A try that the deadline cut short says less than the one before.
            Err(cause) if deadline.get().has_passed(os::now()) => break last.unwrap_or(cause),
            Err(cause) => last = Some(cause),
        }
        reactor.pause(RETRY).await;
    };
    Err(io::Error::new(cause.kind(), format!("at {candidates:?}: {cause}")))
}

/// Whether a host was reached, so that waiting for the network to mend is of no use.
pub fn is_answer(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData) || handshake::was_hung_up(cause)
}

/// Addresses race only to connect. If two finished the handshake, the ends might keep different ones.
async fn try_all(
    reactor: &Reactor,
    mut addresses: Vec<SocketAddr>,
    patience: Patience,
    deadline: &Cell<Deadline>,
    greet: &impl AsyncFn(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let reach = |address| -> Conversation<'_, _> {
        Box::pin(async move {
            let outcome = reactor.until(deadline, connect(reactor, address, patience)).await;
            if outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused) {
                let now = os::now();
                deadline.set(Deadline::after(now, deadline.get().left(now).min(AFTER_REFUSAL)));
            }
            outcome.map(|socket| (address, socket))
        })
    };
    let (mut causes, mut tries) = (Vec::new(), 1);
    loop {
        let (address, socket) = match reactor.first_of(addresses.iter().copied().map(reach)).await {
            Ok(connected) => connected,
            Err(failures) if tries < TRIES && failures.iter().any(handshake::was_hung_up) => {
                tries += 1;
                continue;
            }
            Err(failures) => {
                let weight = |cause: &io::Error| (!os::is_out_of_descriptors(cause), !is_answer(cause));
                let likeliest = causes.into_iter().chain(failures).min_by_key(weight);
                return Err(likeliest.unwrap_or_else(|| ErrorKind::AddrNotAvailable.into()));
            }
        };
        match greet(&socket).await {
            Ok(()) => return Ok(socket),
            Err(cause) if tries < TRIES && handshake::was_hung_up(&cause) => tries += 1,
            Err(cause) => {
                addresses.retain(|&other| other != address);
                causes.push(cause);
            }
        }
    }
}

/// Makes overlapping attempts, until one of them ends.
async fn connect(reactor: &Reactor, address: SocketAddr, patience: Patience) -> io::Result<Socket> {
    let attempt = async || {
        let socket = reactor.dial(address).await?;
        if patience.is_proxied {
            reactor.readable(&socket).await;
        }
        Ok(socket)
    };
    let mut attempts = VecDeque::<Conversation<'_, _>>::new();
    let mut next_start = os::now();
    poll_fn(|_| {
        if os::now() >= next_start {
            attempts.truncate(ATTEMPTS_AT_ONCE - 1);
            attempts.push_front(Box::pin(attempt()));
            next_start = os::now() + patience.attempt;
        }
        reactor.wake_at(next_start);
        attempts.iter_mut().find_map(advance).map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
