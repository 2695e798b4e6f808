//! Finds the one of a peer's addresses that works from here.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::addressing::Addressing;
use super::handshake;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor};
use crate::os::{self, Socket};

/// How often a listener may hang up on us before we give up.
const TRIES: usize = 5;
/// The pause before a name that does not resolve, or a host with no route, is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// Once one address has refused, the peer is likely to be gone, and its other addresses get only this long.
const AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// Connects to `peer`, and runs `greet`, whose `InvalidData` means that some other listener answered.
///
/// Looking up and connecting give up after `patience`; `greet` has no limit. An error reads "at [addresses]: cause".
pub async fn peer(
    reactor: &Reactor,
    peer: &PeerInfo,
    addressing: &Addressing,
    patience: Duration,
    greet: impl AsyncFn(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let address = peer.address.as_ref().ok_or_else(|| io::Error::other("by TCP: it is set to share memory"))?;
    let deadline = Cell::new(os::now() + patience);
    let (mut candidates, mut last) = (Vec::new(), None);
    let cause = loop {
        let outcome = match until(reactor, &deadline, addressing.candidates(reactor, address)).await {
            Ok(found) => {
                candidates = found;
                try_all(reactor, candidates.clone(), &deadline, &greet).await
            }
            Err(cause) => Err(cause),
        };
        match outcome {
            Ok(socket) => return Ok(socket),
            Err(cause) if os::is_out_of_descriptors(&cause) => return Err(cause),
            Err(cause) if is_answer(&cause) => break cause,
            // A try that the deadline cut short says less than the one before.
            Err(cause) if os::now() >= deadline.get() => break last.unwrap_or(cause),
            Err(cause) => last = Some(cause),
        }
        reactor.pause(RETRY).await;
    };
    Err(io::Error::new(cause.kind(), format!("at {candidates:?}: {cause}")))
}

/// Whether a host was reached, so that waiting for the network to mend is of no use.
fn is_answer(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData) || handshake::was_hung_up(cause)
}

/// Addresses race only to connect. If two finished the handshake, the ends might keep different ones.
async fn try_all(
    reactor: &Reactor,
    mut addresses: Vec<SocketAddr>,
    deadline: &Cell<Instant>,
    greet: &impl AsyncFn(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let connect = |address| -> Conversation<'_, _> {
        Box::pin(async move {
            let outcome = until(reactor, deadline, reactor.dial(address)).await;
            if outcome.as_ref().is_err_and(is_answer) {
                deadline.set(deadline.get().min(os::now() + AFTER_REFUSAL));
            }
            outcome.map(|socket| (address, socket))
        })
    };
    let (mut causes, mut tries) = (Vec::new(), 1);
    loop {
        let (address, socket) = match reactor.first_of(addresses.iter().copied().map(connect)).await {
            Ok(connected) => connected,
            Err(failures) => {
                let weight = |cause: &io::Error| (!os::is_out_of_descriptors(cause), !is_answer(cause));
                let likeliest = causes.into_iter().chain(failures).min_by_key(weight);
                return Err(likeliest.unwrap_or_else(|| ErrorKind::AddrNotAvailable.into()));
            }
        };
        let began = os::now();
        match greet(&socket).await {
            Ok(()) => return Ok(socket),
            Err(cause) if tries < TRIES && handshake::was_hung_up(&cause) => tries += 1,
            Err(cause) => {
                addresses.retain(|&other| other != address);
                causes.push(cause);
            }
        }
        deadline.set(deadline.get() + (os::now() - began));
    }
}

/// Gives `work` until `deadline`, which may move meanwhile.
pub async fn until<T>(
    reactor: &Reactor,
    deadline: &Cell<Instant>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let mut work = pin!(work);
    poll_fn(|context| {
        reactor.wake_at(deadline.get());
        match work.as_mut().poll(context) {
            Poll::Pending if os::now() >= deadline.get() => Poll::Ready(Err(ErrorKind::TimedOut.into())),
            outcome => outcome,
        }
    })
    .await
}
