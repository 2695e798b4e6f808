//! The rendezvous: it collects the ranks' peer info, sends out the roster, and passes on any failure until
//! every rank is connected.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::admission::{Desk, Doorkeeper};
use super::handshake::Acceptor;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor};
use super::rendezvous::Rendezvous;
use crate::config::Settings;
use crate::engine::wire::{self, Framed};
use crate::error::WireError;
use crate::operation::World;
use crate::os::JoinHandle;
use crate::os::Stopwatch;
use crate::os::{self, Socket};
use crate::{Error, ErrorKind, Result};

/// How long a join that has found a mismatch stays open, so that the ranks just behind are shown it too.
pub const MISMATCH_LINGER: Duration = Duration::from_secs(1);
/// The same where two jobs have one identity. Their ranks were not started together, so they may be further behind.
const DUPLICATE_LINGER: Duration = Duration::from_secs(5);
/// The same for an id, whose maker does not wait for it.
const ID_LINGER: Duration = Duration::from_secs(10);

/// How long the ranks that call again are waited for, after the last one came, to be told how the join ended.
const CALL_LINGER: Duration = Duration::from_secs(5);

/// What a rank says to the rendezvous.
#[derive(Debug, Serialize, Deserialize)]
pub enum ClientMessage {
    Join {
        rank: usize,
        ranks: usize,
        process: u64,
        /// Follows from the secret that this rank will prove to the others.
        fingerprint: [u8; 16],
        info: PeerInfo,
    },
    /// This rank has waited long, and asks for whom.
    WhoIsAwaited,
    /// This rank's deadline has come. Only the rendezvous knows whom to name.
    Overdue(Duration),
    /// This rank has done what it does with the roster, and has this to tell the others.
    Finished(Vec<u8>),
    Failed(WireError),
    /// The caller was about to open the same job's rendezvous.
    Duplicate(WireError),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ServerMessage {
    /// The rendezvous runs in this rank's process, so if it goes, so has that rank.
    HostedBy(usize),
    Roster(Vec<PeerInfo>),
    AllFinished(Vec<Vec<u8>>),
    Awaited(Vec<usize>),
    /// There is no descriptor to spare for this connection: hang up, and call again for the next answer.
    CallAgain,
    Failed(WireError),
}

/// Runs the rendezvous of an id, which may outlive any use of it.
pub fn serve_detached(listener: Socket, rendezvous: &Rendezvous, settings: &Settings) -> Result<()> {
    spawn(listener, rendezvous, settings, Arc::default()).map(drop)
}

fn spawn(listener: Socket, rendezvous: &Rendezvous, settings: &Settings, flags: Arc<Flags>) -> Result<JoinHandle<()>> {
    let state = State {
        is_for_id: rendezvous.named.is_none(),
        rank_variable: rendezvous.named.as_ref().and_then(|named| named.rank_variable),
        requires_encryption: rendezvous.named.is_none() && settings.encrypt,
        room: (os::descriptor_limit() / 4).max(os::descriptor_limit().saturating_sub(512)),
        ..State::default()
    };
    let keeps_to_this_host = rendezvous.is_private && settings.advertise.is_none();
    let (doorkeeper, desk) = Doorkeeper::new(&rendezvous.admission, keeps_to_this_host)?;
    let settings = settings.clone();
    os::spawn("nccl-stub-serve", move || serve(listener, &doorkeeper, desk, state, &settings, &flags))
}

/// The rendezvous that a rank runs. Dropping it frees the port for the next job.
pub struct Server {
    flags: Arc<Flags>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Flags {
    /// The rank that runs the server is no longer joining.
    has_given_up: AtomicBool,
    must_stop: AtomicBool,
}

impl Server {
    pub fn start(listener: Socket, rendezvous: &Rendezvous, settings: &Settings) -> Result<Self> {
        let flags = Arc::<Flags>::default();
        Ok(Self { thread: Some(spawn(listener, rendezvous, settings, flags.clone())?), flags })
    }

    /// After a failure, waits for as long as the server stays open to tell the ranks that are yet to come.
    pub fn wait_for_latecomers(&self, settings: &Settings) {
        self.flags.has_given_up.store(true, Ordering::Relaxed);
        while self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) && !settings.interrupted() {
            os::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.flags.must_stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Registration {
    connection: Framed,
    rank: Option<usize>,
    /// Whether the rank has been told to call again, so that the end of this connection means nothing.
    is_dismissed: bool,
}

#[derive(Default)]
struct State {
    is_for_id: bool,
    /// Whether the maker of the id asked for encryption. If not, the ranks may still all do so.
    requires_encryption: bool,
    is_first_encrypted: bool,
    first_fingerprint: [u8; 16],
    rank_variable: Option<&'static str>,
    /// Empty until the first rank says how large the world is.
    roster: Vec<Option<PeerInfo>>,
    first_rank: usize,
    hosted_by: Option<usize>,
    arrivals: usize,
    finished: BTreeMap<usize, Vec<u8>>,
    failure: Option<(Error, Instant)>,
    has_duplicate: bool,
    /// How many more ranks may keep their connections.
    room: usize,
    /// The others, each with whether it has the roster, until they have been told how the join ended.
    callers: BTreeMap<usize, bool>,
    last_told: Option<Instant>,
}

fn serve(
    listener: Socket,
    doorkeeper: &Doorkeeper,
    desk: Option<Desk>,
    mut state: State,
    settings: &Settings,
    flags: &Flags,
) {
    let (reactor, mut unused) = (&Reactor::default(), Stopwatch::start());
    // A rank that is turned away here calls again, so none needs a place kept for it.
    let mut acceptor = Some(Acceptor::new(listener));
    let (mut clients, mut has_sent_roster) = (Vec::<Registration>::new(), false);
    let most_passing = (os::descriptor_limit() / 8).max(1);
    let greet = |socket: Socket| -> Conversation<'_, _> {
        Box::pin(async move {
            socket.set_tcp_nodelay(true).and_then(|()| super::network::watch_host(&socket, settings.host_timeout))?;
            doorkeeper.check(reactor, &socket).await?;
            Ok(Registration { connection: Framed::new(socket), rank: None, is_dismissed: false })
        })
    };
    loop {
        // Those who were told to call again must hang up before more come.
        let has_room =
            clients.iter().filter(|client| client.rank.is_none() || client.is_dismissed).count() < most_passing;
        if let Some(Err(error)) =
            acceptor.as_mut().filter(|_| has_room).map(|acceptor| acceptor.admit(reactor, &mut clients, greet))
        {
            state.fail(error.context("the rendezvous failed"));
        }
        if let Some(Err(error)) = desk.as_ref().map(|desk| desk.serve(reactor)) {
            state.fail(error.context("the rendezvous failed"));
        }
        let must_stop = flags.must_stop.load(Ordering::Relaxed);
        let has_given_up = must_stop || flags.has_given_up.load(Ordering::Relaxed);
        let hosted_by = state.hosted_by;
        clients.retain_mut(|client| state.attend(reactor, client));
        if has_given_up {
            state.fail(Error::of_rank(ErrorKind::Aborted, state.hosted_by.unwrap_or(0), "gave up joining"));
        }

        // The host's own rank hears last: once it has heard, its process may exit.
        clients.sort_by_key(|client| client.rank == state.hosted_by);
        if let (None, Some(rank)) = (hosted_by, state.hosted_by) {
            announce(&mut clients, &ServerMessage::HostedBy(rank));
        }
        if let Some((error, since)) = &state.failure.clone() {
            announce(&mut clients, &ServerMessage::Failed(error.into()));
            clients.retain(|client| client.rank.is_none() || client.is_dismissed);
            let linger = state.linger(error, !has_sent_roster).min(settings.timeout);
            if must_stop || (os::now() - *since) >= linger && !state.awaits_callers() {
                return;
            }
        } else if state.roster.is_empty() {
            if unused.read() > settings.timeout {
                return;
            }
        } else if !has_sent_roster && state.is_full() {
            // Closing first keeps a quick rank's next job from reaching this one's listener.
            acceptor.take_if(|_| state.callers.is_empty());
            has_sent_roster = true;
            announce(&mut clients, &ServerMessage::Roster(state.roster.iter().flatten().cloned().collect()));
            reactor.wake_at(os::now());
        } else if state.finished.len() == state.roster.len() && !state.awaits_callers() {
            drop(acceptor);
            return announce(&mut clients, &ServerMessage::AllFinished(state.finished.into_values().collect()));
        }
        if !has_room {
            reactor.wake_at(os::now() + Duration::from_millis(1));
        }
        reactor.wait();
    }
}

fn announce(clients: &mut [Registration], answer: &ServerMessage) {
    let frame = wire::encode(answer);
    clients
        .iter_mut()
        .filter(|client| client.rank.is_some() && !client.is_dismissed)
        .for_each(|client| client.connection.send(&frame));
}

impl State {
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert((error, os::now()));
    }

    fn is_full(&self) -> bool {
        !self.roster.is_empty() && self.roster.iter().all(Option::is_some)
    }

    /// Once the join has ended: whether a rank is still expected to call for the outcome.
    fn awaits_callers(&mut self) -> bool {
        !self.callers.is_empty() && self.last_told.get_or_insert_with(os::now).to_owned() + CALL_LINGER > os::now()
    }

    /// Gives `client` the answer that `rank` is due, if it is one of this join's, and has it call again.
    fn dismiss(&mut self, client: &mut Registration, rank: Option<usize>) {
        let answer = rank.and_then(|rank| {
            let outcome = match &self.failure {
                Some((error, _)) => ServerMessage::Failed(error.into()),
                None if self.finished.len() == self.roster.len() => {
                    ServerMessage::AllFinished(self.finished.values().cloned().collect())
                }
                None => {
                    let is_full = self.is_full();
                    let is_due = is_full && self.callers.insert(rank, is_full) != Some(true);
                    self.callers.entry(rank).or_default();
                    return is_due.then(|| ServerMessage::Roster(self.roster.iter().flatten().cloned().collect()));
                }
            };
            self.callers.remove(&rank);
            self.last_told = Some(os::now());
            Some(outcome)
        });
        let answers =
            self.hosted_by.map(ServerMessage::HostedBy).into_iter().chain(answer).chain([ServerMessage::CallAgain]);
        client.connection.send(&answers.flat_map(|answer| wire::encode(&answer)).collect::<Vec<_>>());
        (client.rank, client.is_dismissed) = (rank, true);
    }

    /// How long after `error` a rank that comes is still told of it.
    fn linger(&self, error: &Error, is_listening: bool) -> Duration {
        let have_come = |jobs: usize| (1..=self.arrivals).contains(&(jobs * self.roster.len()));
        match error.kind() {
            _ if self.has_duplicate && have_come(2) => Duration::ZERO,
            _ if self.has_duplicate => DUPLICATE_LINGER,
            // A rank that runs the server waits for it, so it stays only where others are likely to be just behind.
            ErrorKind::Mismatch if !self.is_for_id => MISMATCH_LINGER,
            ErrorKind::Mismatch => ID_LINGER,
            _ if self.is_for_id && is_listening && !have_come(1) => ID_LINGER,
            _ => Duration::ZERO,
        }
    }

    /// Hears all that `client` has to say, and returns whether it is still there.
    fn attend(&mut self, reactor: &Reactor, client: &mut Registration) -> bool {
        while let Some(report) = reactor.receive(&mut client.connection) {
            match (report, client.rank) {
                (Ok(ClientMessage::Join { rank, info, .. }), None)
                    if self
                        .roster
                        .get(rank)
                        .and_then(Option::as_ref)
                        .is_some_and(|known| known.nonce == info.nonce) =>
                {
                    self.dismiss(client, Some(rank));
                }
                // It belongs to the next job at this address.
                (Ok(ClientMessage::Join { .. }), None)
                    if self.finished.len() == self.roster.len() && self.is_full() =>
                {
                    self.dismiss(client, None)
                }
                (Ok(ClientMessage::Join { rank, ranks, process, fingerprint, info }), None) => {
                    (client.rank, self.arrivals) = (Some(rank), self.arrivals + 1);
                    World::new(rank, ranks)
                        .and_then(|world| {
                            self.register(world, info, fingerprint, client.connection.socket().is_encrypted())
                        })
                        .unwrap_or_else(|error| self.fail(error));
                    match self.hosted_by {
                        Some(host) => client.connection.send(&wire::encode(&ServerMessage::HostedBy(host))),
                        None => self.hosted_by = (process == os::process_token()).then_some(rank),
                    }
                    match self.room.checked_sub(1) {
                        Some(room) => self.room = room,
                        None if self.hosted_by == Some(rank) => {}
                        None => self.dismiss(client, Some(rank)),
                    }
                }
                (Ok(ClientMessage::WhoIsAwaited), Some(rank)) => {
                    client.connection.send(&wire::encode(&ServerMessage::Awaited(self.awaited_by(rank))));
                }
                (Ok(ClientMessage::Overdue(timeout)), Some(rank)) => {
                    self.straggler(rank, timeout).into_iter().for_each(|error| self.fail(error));
                }
                (Ok(ClientMessage::Finished(findings)), Some(rank)) => _ = self.finished.insert(rank, findings),
                (Ok(ClientMessage::Duplicate(error)), None) => {
                    (self.has_duplicate, self.arrivals) = (true, self.arrivals + 1);
                    self.fail(error.into());
                }
                (Ok(ClientMessage::Failed(error)), rank) => {
                    (client.rank, self.arrivals) =
                        (rank.or(Some(usize::MAX)), self.arrivals + usize::from(rank.is_none()));
                    self.fail(error.into());
                }
                (_, rank) => {
                    if let Some(rank) = rank.filter(|_| !client.is_dismissed) {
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

    /// The ranks that have yet to come, or if all have, the others that have yet to connect to their peers.
    fn awaited_by(&self, waiter: usize) -> Vec<usize> {
        let ranks = 0..self.roster.len();
        if self.is_full() {
            ranks.filter(|rank| *rank != waiter && !self.finished.contains_key(rank)).collect()
        } else {
            ranks.filter(|&rank| self.roster[rank].is_none()).collect()
        }
    }

    /// Names the rank that `waiter` is waiting for, unless its answer is already on its way.
    fn straggler(&self, waiter: usize, timeout: Duration) -> Option<Error> {
        let mut ranks = 0..self.roster.len();
        if !self.finished.contains_key(&waiter) {
            let absent: Vec<_> = ranks.filter(|&rank| self.roster[rank].is_none()).collect();
            return (!absent.is_empty()).then(|| never_joined(&absent, timeout));
        }
        let predicate = format!("did not finish joining: it is stopped (timed out after {timeout:?})");
        ranks
            .find(|rank| !self.finished.contains_key(rank))
            .map(|rank| Error::of_rank(ErrorKind::Timeout, rank, predicate))
    }

    fn register(&mut self, world: World, info: PeerInfo, fingerprint: [u8; 16], is_encrypted: bool) -> Result<()> {
        if self.roster.is_empty() {
            (self.roster, self.first_rank) = (vec![None; world.ranks], world.rank);
            self.is_first_encrypted = is_encrypted;
            self.first_fingerprint = fingerprint;
        }
        if fingerprint != self.first_fingerprint {
            let first = (self.first_rank, "join with one NCCL_STUB_TOKEN, or none".to_owned());
            return Err(Error::mismatch(first, (world.rank, "join with another".to_owned())));
        }
        if self.requires_encryption && !is_encrypted {
            let predicate = "joined without encryption (NCCL_STUB_ENCRYPT), which the id's maker asked for";
            return Err(Error::of_rank(ErrorKind::Mismatch, world.rank, predicate));
        }
        if is_encrypted != self.is_first_encrypted {
            let call = |encrypts: bool| format!("join with NCCL_STUB_ENCRYPT={}", u8::from(encrypts));
            return Err(Error::mismatch((self.first_rank, call(!is_encrypted)), (world.rank, call(is_encrypted))));
        }
        let first = World { rank: self.first_rank, ranks: self.roster.len() };
        check_rank(first, world, |rank| self.roster[rank].is_some()).map_err(|error| match self.rank_variable {
            Some(variable) => error.context(format_args!("ranks are numbered by {variable}")),
            None => error,
        })?;
        self.roster[world.rank] = Some(info);
        Ok(())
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
