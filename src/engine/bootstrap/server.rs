//! The rendezvous: it collects the ranks' peer info, sends out the roster, and passes on any failure until
//! every rank is connected.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::handshake::{self, Acceptor, Route, Secret};
use super::peer_info::PeerInfo;
use super::reactor::{Job, Reactor};
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::error::WireError;
use crate::operation::World;
use crate::os::Stopwatch;
use crate::os::{self, Socket};
use crate::{Error, ErrorKind, Result};

/// How long a join that has found a mismatch stays open, so that the ranks just behind are shown it too.
pub const MISMATCH_LINGER: Duration = Duration::from_secs(1);

/// What a rank says to the rendezvous.
#[derive(Debug, Serialize, Deserialize)]
pub enum ClientMessage {
    Join {
        rank: usize,
        ranks: usize,
        process: u64,
        info: PeerInfo,
    },
    /// This rank's deadline has come. Only the rendezvous knows whom to name.
    Overdue(Duration),
    Connected,
    Failed(WireError),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ServerMessage {
    /// The rendezvous runs in this rank's process, so if it goes, so has that rank.
    HostedBy(usize),
    Roster(Vec<PeerInfo>),
    AllConnected,
    Failed(WireError),
}

/// Tells this process from any other, on any host.
pub fn process_token() -> u64 {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| handshake::random().map_or(0, u64::from_ne_bytes));
    *RANDOM ^ u64::from(std::process::id())
}

/// Runs the rendezvous of an id, which may outlive any use of it.
pub fn serve_detached(listener: Socket, secret: Secret, settings: &Settings) -> Result<()> {
    let (linger, settings) = (settings.timeout.min(Duration::from_secs(10)), settings.clone());
    os::spawn("nccl-stub-meet", move || serve(listener, &secret, &settings, &|_| linger, &AtomicBool::new(false)))
        .map(drop)
}

/// The rendezvous that rank 0 runs. Dropping it frees the port for the next job.
pub struct Server {
    dismissed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(listener: Socket, secret: Secret, settings: &Settings) -> Result<Self> {
        let dismissed = Arc::new(AtomicBool::new(false));
        let (flag, settings) = (dismissed.clone(), settings.clone());
        // Rank 0 waits for this thread, so it stays on only where the others are likely to be just behind.
        let linger = |error: &Error| if error.kind() == ErrorKind::Mismatch { MISMATCH_LINGER } else { Duration::ZERO };
        let thread = os::spawn("nccl-stub-meet", move || serve(listener, &secret, &settings, &linger, &flag))?;
        Ok(Self { dismissed, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.dismissed.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Registration {
    connection: Framed,
    rank: Option<usize>,
}

#[derive(Default)]
struct State {
    /// Empty until the first rank says how large the world is.
    roster: Vec<Option<PeerInfo>>,
    first_rank: usize,
    hosted_by: Option<usize>,
    arrivals: usize,
    connected: BTreeSet<usize>,
    failure: Option<(Error, Instant)>,
}

/// After a failure, ranks that come within `linger` are told of it too.
fn serve(
    listener: Socket,
    secret: &Secret,
    settings: &Settings,
    linger: &dyn Fn(&Error) -> Duration,
    dismissed: &AtomicBool,
) {
    let (reactor, mut unused) = (&Reactor::default(), Stopwatch::start());
    // A rank that is turned away here calls again, so none needs a place kept for it.
    let mut acceptor = Some(Acceptor::new(listener, 0));
    let (mut state, mut clients) = (State::default(), Vec::<Registration>::new());
    let greet = |socket: Socket| -> Job<'_, _> {
        Box::pin(async move {
            socket.set_tcp_nodelay(true).and_then(|()| socket.watch_host(settings.host_timeout))?;
            handshake::answer(reactor, &socket, secret, Route::RENDEZVOUS.to).await?;
            Ok(Registration { connection: Framed::new(socket), rank: None })
        })
    };
    loop {
        if let Some(Err(error)) = acceptor.as_mut().map(|acceptor| acceptor.admit(reactor, &mut clients, greet)) {
            state.fail(error.context("the rendezvous failed"));
        }
        let is_dismissed = dismissed.load(Ordering::Relaxed);
        let hosted_by = state.hosted_by;
        clients.retain_mut(|client| state.attend(reactor, client));
        if is_dismissed {
            state.fail(Error::of_rank(ErrorKind::Aborted, 0, "gave up joining"));
        }

        // The host's own rank hears last: once it has heard, its process may exit.
        clients.sort_by_key(|client| client.rank == state.hosted_by);
        if let (None, Some(rank)) = (hosted_by, state.hosted_by) {
            announce(&mut clients, &ServerMessage::HostedBy(rank));
        }
        if let Some((error, since)) = &state.failure {
            announce(&mut clients, &ServerMessage::Failed(error.into()));
            clients.retain(|client| client.rank.is_none());
            let all_know = acceptor.is_none() || (1..=state.arrivals).contains(&state.roster.len());
            if all_know && error.kind() != ErrorKind::Mismatch || since.elapsed() >= linger(error) {
                return;
            }
        } else if state.roster.is_empty() {
            if unused.read() > settings.timeout {
                return;
            }
        } else if acceptor.is_some() && state.arrivals == state.roster.len() {
            // Closing first keeps a quick rank's next job from reaching this one's listener.
            acceptor = None;
            announce(&mut clients, &ServerMessage::Roster(state.roster.iter().flatten().cloned().collect()));
            reactor.wake_at(Instant::now());
        } else if state.connected.len() == state.roster.len() {
            return announce(&mut clients, &ServerMessage::AllConnected);
        }
        reactor.wait();
    }
}

fn announce(clients: &mut [Registration], answer: &ServerMessage) {
    let frame = wire::encode(answer);
    clients.iter_mut().filter(|client| client.rank.is_some()).for_each(|client| client.connection.send(&frame));
}

impl State {
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert((error, Instant::now()));
    }

    /// Hears all that `client` has to say, and returns whether it is still there.
    fn attend(&mut self, reactor: &Reactor, client: &mut Registration) -> bool {
        while let Some(report) = reactor.receive(&mut client.connection) {
            match (report, client.rank) {
                (Ok(ClientMessage::Join { rank, ranks, process, info }), None) => {
                    (client.rank, self.arrivals) = (Some(rank), self.arrivals + 1);
                    World::new(rank, ranks)
                        .and_then(|world| self.register(world, info))
                        .unwrap_or_else(|error| self.fail(error));
                    match self.hosted_by {
                        Some(host) => client.connection.send(&wire::encode(&ServerMessage::HostedBy(host))),
                        None => self.hosted_by = (process == process_token()).then_some(rank),
                    }
                }
                (Ok(ClientMessage::Overdue(timeout)), Some(rank)) => {
                    self.straggler(rank, timeout).into_iter().for_each(|error| self.fail(error));
                }
                (Ok(ClientMessage::Connected), Some(rank)) => _ = self.connected.insert(rank),
                (Ok(ClientMessage::Failed(error)), rank) => {
                    (client.rank, self.arrivals) =
                        (rank.or(Some(usize::MAX)), self.arrivals + usize::from(rank.is_none()));
                    self.fail(error.into());
                }
                (_, rank) => {
                    if let Some(rank) = rank {
                        self.fail(Error::of_rank(
                            ErrorKind::RankLost,
                            rank,
                            "is lost: it died or its host went silent while joining",
                        ));
                    }
                    return false;
                }
            }
        }
        true
    }

    /// Names the rank that `waiter` is waiting for, unless its answer is already on its way.
    fn straggler(&self, waiter: usize, timeout: Duration) -> Option<Error> {
        let mut ranks = 0..self.roster.len();
        if !self.connected.contains(&waiter) {
            let absent: Vec<_> = ranks.filter(|&rank| self.roster[rank].is_none()).collect();
            return (!absent.is_empty()).then(|| never_joined(&absent, timeout));
        }
        let predicate = format!("did not finish joining: it is stopped (timed out after {timeout:?})");
        ranks
            .find(|rank| !self.connected.contains(rank))
            .map(|rank| Error::of_rank(ErrorKind::Timeout, rank, predicate))
    }

    fn register(&mut self, world: World, info: PeerInfo) -> Result<()> {
        if self.roster.is_empty() {
            (self.roster, self.first_rank) = (vec![None; world.ranks], world.rank);
        }
        let first = World { rank: self.first_rank, ranks: self.roster.len() };
        check_rank(first, world, |rank| self.roster[rank].is_some()).map(|()| self.roster[world.rank] = Some(info))
    }
}

/// Refuses a rank that disagrees with the first to come on the world's size, or whose number is taken.
pub fn check_rank(first: World, world: World, is_taken: impl FnOnce(usize) -> bool) -> Result<()> {
    if world.ranks != first.ranks {
        let call = |world: World| (world.rank, format!("join with a world size of {}", world.ranks));
        return Err(Error::mismatch(call(first), call(world)));
    }
    if is_taken(world.rank) {
        return Err(Error::of_rank(ErrorKind::Mismatch, world.rank, "joined twice: two callers gave that same rank"));
    }
    Ok(())
}

/// Names the first of the `absent` ranks, and counts the rest.
pub fn never_joined(absent: &[usize], timeout: Duration) -> Error {
    let others = match absent {
        [] | [_] => String::new(),
        [_, second] => format!(", nor did rank {second}"),
        [_, rest @ ..] => format!(", nor did {} later ranks", rest.len()),
    };
    let predicate = format_args!("did not join{others} (timed out after {timeout:?})");
    Error::of_rank(ErrorKind::Timeout, absent.first().copied().unwrap_or_default(), predicate)
}

pub use check_rank as check_seat;
#[cfg(test)]
pub use {ClientMessage as Report, ServerMessage as Answer};
