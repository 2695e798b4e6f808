//! Calls the rendezvous until it answers. Its name may not be published yet, and its port may not be open yet.
//!
//! Two things go on side by side. The host's name is looked up again and again, and *attempts* are made on the latest
//! addresses. One attempt calls every candidate port at every address, and ends when one call is admitted or all have
//! failed. Times here are durations since the join began.

use std::io::{self, ErrorKind as IoKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::admission::RefusalStreak;
use super::client::{check_interrupt, warn_of_slow_join};
use super::discovery::{Admitted, Discovery};
use super::handshake;
use super::lookup::{self, Host};
use super::reactor::{Conversation, Reactor, advance, advance_all};
use super::server::{Server, ServerRole};
use super::stand_in::StandInCandidate;
use crate::config::launcher::{self, StandIn};
use crate::protocol::{Deadline, Timers};
use crate::{Error, ErrorKind, Result, os, warning};

/// A Slurm node's name that resolves may still be another machine's. After this long, Slurm is asked too.
const ASK_SLURM_AFTER: Duration = Duration::from_secs(10);
/// An error message lists no more of an attempt's failed calls than this.
const MOST_FAILURES_SHOWN: usize = 4;

/// Calls until the rendezvous admits this rank, or `deadline` passes.
///
/// A rank that has opened the rendezvous gives the `own_addresses` of its `server`. A rank that has not may still
/// start one, as a stand-in for rank 0, and leaves it in `server`.
pub fn find(
    discovery: Discovery<'_>,
    own_addresses: Option<Vec<SocketAddr>>,
    server: &mut Option<Server>,
    deadline: &mut Deadline,
) -> Result<Admitted> {
    let refusals = RefusalStreak::default();
    let mut search = RendezvousSearch::new(discovery, &refusals, own_addresses);
    loop {
        let waited = deadline.waited(os::now());
        search.turn_to_own_server_if_due(server.as_ref(), waited);
        search.advance_lookup(waited);
        search.start_attempt_if_due(waited);
        if let Some(admitted) = search.advance_attempts(server, waited)? {
            return Ok(admitted);
        }
        if let Some(cause) = refusals.take_cause_to_give_up() {
            return Err(unusable_rendezvous(&cause));
        }
        if waited >= discovery.settings.timeout {
            return Err(search.timeout_error());
        }
        search.warn_if_slow(waited);
        check_interrupt(discovery.world, discovery.settings)?;
        discovery.reactor.wait();
    }
}

/// The state of [`find`].
struct RendezvousSearch<'a> {
    discovery: Discovery<'a>,
    refusals: &'a RefusalStreak,
    /// The attempts under way, oldest first. Two may overlap, so that a silent stranger on one candidate port does not
    /// stop this rank from trying the others again.
    attempts: Vec<Conversation<'a, Result<Admitted, Vec<FailedCall>>>>,
    newest_attempt_at: Option<Duration>,
    /// The lookup under way. It is `None` once this rank calls its own server.
    lookup: Option<Conversation<'a, HostLookup>>,
    /// Where the next attempt calls.
    addresses: Vec<SocketAddr>,
    /// The addresses of this rank's own server, until it turns to them. While another rank may be standing in for it,
    /// this rank calls the named host like any other rank, to see which server is reached there.
    own_addresses: Option<Vec<SocketAddr>>,
    may_have_stand_in: bool,
    /// Present while this rank may itself become the stand-in.
    candidate: Option<StandInCandidate>,
    /// What went wrong in the last lookup, and in the last attempt that ended.
    lookup_failures: Vec<String>,
    attempt_failure: Option<String>,
    has_warned: bool,
}

struct FailedCall {
    address: SocketAddr,
    cause: io::Error,
}

impl<'a> RendezvousSearch<'a> {
    fn new(discovery: Discovery<'a>, refusals: &'a RefusalStreak, own_addresses: Option<Vec<SocketAddr>>) -> Self {
        let stand_in = discovery.rendezvous.stand_in();
        let may_stand_in = own_addresses.is_none() && stand_in == StandIn::ThisProcess;
        let first_lookup = look_up(discovery, discovery.rendezvous.hosts.clone(), Duration::ZERO, Duration::ZERO);
        Self {
            discovery,
            refusals,
            attempts: Vec::new(),
            newest_attempt_at: None,
            lookup: Some(Box::pin(first_lookup)),
            addresses: Vec::new(),
            own_addresses,
            may_have_stand_in: stand_in != StandIn::Nobody,
            candidate: may_stand_in.then(StandInCandidate::default),
            lookup_failures: Vec::new(),
            attempt_failure: None,
            has_warned: false,
        }
    }

    /// Has a rank with a `server` of its own call that directly, once no stand-in is to be expected.
    fn turn_to_own_server_if_due(&mut self, server: Option<&Server>, waited: Duration) {
        // A caller shows that this rank's server is the one that the other ranks reach.
        let has_had_caller = server.is_some_and(Server::has_had_caller);
        // Only the rendezvous knows which ranks are missing, so this rank must be connected to it by the deadline.
        let is_near_deadline = waited + Timers::REPLY >= self.discovery.settings.timeout;
        if has_had_caller || is_near_deadline {
            self.may_have_stand_in = false;
        }
        if self.may_have_stand_in {
            return;
        }
        if let Some(own_addresses) = self.own_addresses.take() {
            self.addresses = own_addresses;
            self.lookup = None;
            self.newest_attempt_at = None;
            self.attempts.clear();
        }
    }

    /// Takes the addresses from a lookup that has ended, and starts the next. Lookups go on even after one succeeds,
    /// because a name may move, as when the pod behind it is started again.
    fn advance_lookup(&mut self, waited: Duration) {
        let Some(found) = self.lookup.as_mut().and_then(advance) else { return };
        let starts_to_fail = self.lookup_failures.is_empty() && found.addresses.is_empty();
        if starts_to_fail && self.own_addresses.is_none() {
            warning::warn(format_args!("waiting for the rendezvous's name: {}", found.failures.join("; ")));
        }
        self.addresses = self.discovery.rendezvous.addresses(&found.addresses);
        self.lookup_failures = found.failures;

        // The pause grows with the wait, so that a long wait does not load the name server.
        let pause = (waited / 4).clamp(Duration::from_millis(100), Duration::from_secs(5));
        self.lookup = Some(Box::pin(look_up(self.discovery, found.hosts, pause, waited)));
    }

    /// Starts an attempt if none is under way, or if the newest seems to hang.
    fn start_attempt_if_due(&mut self, waited: Duration) {
        if self.addresses.is_empty() {
            return;
        }
        let is_newest_slow = self.newest_attempt_at.is_some_and(|began| waited > began + 2 * Timers::REPLY);
        if !self.attempts.is_empty() && !is_newest_slow {
            return;
        }
        // The pause grows with the wait, so that ranks which start together join quickly and a long wait costs little.
        let pause = match self.newest_attempt_at {
            None => Duration::ZERO,
            Some(_) => (waited / 8).clamp(Duration::from_micros(500), Duration::from_millis(100)),
        };
        // The oldest attempt stays, since it may have reached a rendezvous that is merely slow.
        self.attempts.truncate(1);
        self.attempts.push(Box::pin(attempt(self.discovery, self.addresses.clone(), pause, self.refusals)));
        self.newest_attempt_at = Some(waited);
    }

    /// Returns the connection to use, if an attempt has made it.
    fn advance_attempts(&mut self, server: &mut Option<Server>, waited: Duration) -> Result<Option<Admitted>> {
        for outcome in advance_all(&mut self.attempts) {
            match outcome {
                // The named host leads to a regular server, so nobody stands in, and this rank can turn to its own.
                Ok(admitted) if self.own_addresses.is_some() && !admitted.is_stand_in => self.may_have_stand_in = false,
                Ok(admitted) => return Ok(Some(admitted)),
                Err(failures) => {
                    let description = describe_failures(&failures);
                    self.check_worth_retrying(&failures, &description)?;
                    self.attempt_failure = Some(description);
                    // Only now is it known that no candidate port holds a rendezvous that is merely slow.
                    self.stand_in_if_due(server, waited)?;
                }
            }
            // The next attempt should start without a sleep.
            self.discovery.reactor.wake_at(os::now());
        }
        Ok(None)
    }

    fn stand_in_if_due(&mut self, server: &mut Option<Server>, waited: Duration) -> Result<()> {
        let Discovery { rendezvous, settings, .. } = self.discovery;
        let Some(candidate) = &mut self.candidate else { return Ok(()) };
        if let Some(listener) = candidate.poll(rendezvous, &self.addresses, waited) {
            *server = Some(Server::start(listener, rendezvous, settings, ServerRole::StandIn)?);
            self.candidate = None;
        }
        Ok(())
    }

    /// Fails if an attempt's `failures` show that no later attempt can do better.
    fn check_worth_retrying(&self, failures: &[FailedCall], description: &str) -> Result<()> {
        let rendezvous = self.discovery.rendezvous;
        if failures.iter().any(|call| os::is_out_of_descriptors(&call.cause)) {
            return Err(Error::new(ErrorKind::System, format_args!("cannot reach the rendezvous: {description}")));
        }
        // Where there are several candidate ports, the job's rendezvous may still open on another.
        if rendezvous.ports.len() == 1 && failures.iter().any(FailedCall::is_refusal) {
            return Err(unusable_rendezvous(description));
        }
        // An id's rendezvous is open before the id exists, so if nothing listens there now, nothing will.
        let was_hung_up = failures.iter().any(|call| handshake::was_hung_up(&call.cause));
        if rendezvous.is_of_id() && self.lookup_failures.is_empty() && !was_hung_up {
            let why = "the id was used already, or its maker has exited or cannot be reached";
            return Err(Error::new(ErrorKind::RankLost, format_args!("{why}: {description}")));
        }
        Ok(())
    }

    fn warn_if_slow(&mut self, waited: Duration) {
        if waited < Timers::SLOW_JOIN || self.has_warned {
            return;
        }
        self.has_warned = true;
        let awaited = match self.own_addresses {
            Some(_) => "every other rank".to_owned(),
            None => format!("{} to open the rendezvous ({})", self.opener_name(), self.known_causes()),
        };
        warn_of_slow_join(self.discovery.world.rank, awaited, self.discovery.settings.timeout);
    }

    fn timeout_error(&self) -> Error {
        let timeout = self.discovery.settings.timeout;
        let causes = self.known_causes();
        let predicate = format!("opened no rendezvous that answers (timed out after {timeout:?}): {causes}");
        match self.discovery.rendezvous.opener() {
            Some(rank) => Error::of_rank(ErrorKind::Timeout, rank, predicate),
            None => Error::new(ErrorKind::Timeout, format_args!("{} {predicate}", self.opener_name())),
        }
    }

    /// Says why the rendezvous has not been reached so far.
    fn known_causes(&self) -> String {
        let mut causes = self.lookup_failures.clone();
        causes.extend(self.attempt_failure.clone());
        if !causes.is_empty() {
            causes.join("; ")
        } else if self.addresses.is_empty() {
            "the lookup of its name has not ended".to_owned()
        } else {
            "no answer".to_owned()
        }
    }

    fn opener_name(&self) -> String {
        let rendezvous = self.discovery.rendezvous;
        if let Some(rank) = rendezvous.opener() {
            return format!("rank {rank}");
        }
        match &rendezvous.named {
            Some(named) => format!("the first task on {}", named.host),
            None => "the id's maker".into(),
        }
    }
}

/// Makes one attempt on `addresses`, after a `pause`.
async fn attempt(
    discovery: Discovery<'_>,
    addresses: Vec<SocketAddr>,
    pause: Duration,
    refusals: &RefusalStreak,
) -> Result<Admitted, Vec<FailedCall>> {
    discovery.reactor.pause(pause).await;
    let calls = addresses.into_iter().map(|address| call(discovery, address, refusals));
    discovery.reactor.first_of(calls).await
}

/// Calls one address. A refusal is noted at once, since the attempt's other calls may never end.
async fn call(discovery: Discovery<'_>, address: SocketAddr, refusals: &RefusalStreak) -> Result<Admitted, FailedCall> {
    discovery.call(address).await.map_err(|cause| {
        refusals.note(address, &cause);
        FailedCall { address, cause }
    })
}

impl FailedCall {
    /// Whether a listener answered, and is of another program, version or job.
    fn is_refusal(&self) -> bool {
        self.cause.kind() == IoKind::InvalidData
    }
}

/// Lists an attempt's failed calls. If there are refusals it lists only those, which say more than closed ports do.
fn describe_failures(failures: &[FailedCall]) -> String {
    let has_refusal = failures.iter().any(FailedCall::is_refusal);
    let shown = failures.iter().filter(|call| call.is_refusal() || !has_refusal).take(MOST_FAILURES_SHOWN);
    shown.map(|call| format!("{}: {}", call.address, call.cause)).collect::<Vec<_>>().join("; ")
}

fn unusable_rendezvous(causes: &str) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the rendezvous cannot be used: {causes}"))
}

/// What one lookup of the rendezvous's host found.
#[derive(Default)]
struct HostLookup {
    /// The names that were looked up, which the next lookup starts from.
    hosts: Vec<Host>,
    addresses: Vec<IpAddr>,
    failures: Vec<String>,
}

impl HostLookup {
    async fn resolve(&mut self, reactor: &Reactor, host: Host) {
        match host.resolve(reactor).await {
            Ok(found) => self.addresses.extend(found),
            Err(cause) => self.failures.push(cause.to_string()),
        }
        self.hosts.push(host);
    }
}

/// Looks `hosts` up after a `pause`. If a Slurm node's name does not resolve, or the join has `waited` long for it, the
/// address that Slurm has for the node is added as a second host.
async fn look_up(discovery: Discovery<'_>, hosts: Vec<Host>, pause: Duration, waited: Duration) -> HostLookup {
    let reactor = discovery.reactor;
    reactor.pause(pause).await;
    let mut found = HostLookup::default();
    for host in hosts {
        found.resolve(reactor, host).await;
    }

    let lacks_slurm_address = found.hosts.len() == 1;
    let is_name_in_doubt = found.addresses.is_empty() || waited > ASK_SLURM_AFTER;
    if let Some(named) = &discovery.rendezvous.named
        && named.is_slurm_node
        && lacks_slurm_address
        && is_name_in_doubt
    {
        let node = named.host.host.clone();
        match lookup::in_background(reactor, move || launcher::slurm_node_address(&node)).await {
            Ok(address) => found.resolve(reactor, Host::new(&address)).await,
            Err(cause) => found.failures.push(cause.to_string()),
        }
    }
    found
}
