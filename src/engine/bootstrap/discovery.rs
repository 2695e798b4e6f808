//! Opens the rendezvous, or finds it: its name may not be published yet, and its port not be open.

use std::io::{self, ErrorKind as IoKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::admission::{Refusals, Ticket};
use super::client::warn_of_slow_join;
use super::handshake;
use super::lookup::{self, Host};
use super::network;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance, advance_all};
use super::rendezvous::Rendezvous;
use super::server::Server;
use super::stand_in::Understudy;
use crate::config::Settings;
use crate::config::launcher::{self, StandIn};
use crate::engine::wire::{self, Framed};
use crate::operation::World;
use crate::os::{self, Socket};
use crate::protocol::rendezvous::ClientMessage;
use crate::protocol::{Deadline, Timers};
use crate::{Error, ErrorKind, Result, warning};

/// A Slurm node's name that resolves may still be another machine's. After this long, Slurm is asked too.
const DOUBT: Duration = Duration::from_secs(10);

pub fn check_interrupt(world: World, settings: &Settings) -> Result<()> {
    if settings.interrupted() {
        return Err(Error::of_rank(ErrorKind::Aborted, world.rank, "aborted while joining: interrupted"));
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Discovery<'a> {
    pub reactor: &'a Reactor,
    pub rendezvous: &'a Rendezvous,
    pub world: World,
    pub settings: &'a Settings,
}

/// A connection to the rendezvous, and what let it in.
pub struct Admitted {
    pub socket: Socket,
    pub ticket: Ticket,
    is_stand_in: bool,
}

/// What is known of the rendezvous's host.
struct Lookup {
    hosts: Vec<Host>,
    addresses: Vec<IpAddr>,
    failures: Vec<String>,
}

impl Discovery<'_> {
    /// Connects to the rendezvous. If this rank is the one to open it, it is put in `server`.
    pub fn connect(&self, server: &mut Option<Server>, deadline: &mut Deadline) -> Result<Admitted> {
        network::family()?;
        if !self.rendezvous.is_opened_by(self.world.rank) {
            return self.find(None, server, deadline);
        }
        // Beside a stand-in, a second rendezvous would draw some of the ranks.
        if self.rendezvous.stand_in() != StandIn::Nobody
            && let Some(open) = self.call_taken(&self.rendezvous.taken_addresses(None)?)?
            && open.is_stand_in
        {
            return Ok(open);
        }
        let opened = self.rendezvous.listen();
        // This comes before the server starts, and so before this job's own ranks can take any port.
        let taken = self.rendezvous.taken_addresses(opened.as_ref().ok().map(|(_, reached)| reached[0].port()))?;
        let reached = opened.and_then(|(listener, reached)| {
            *server = Some(Server::start(listener, self.rendezvous, self.settings, false)?);
            Ok(reached)
        });
        let admitted = match self.call_taken(&taken)? {
            Some(duplicate) if !duplicate.is_stand_in => return Err(self.refuse_duplicate(duplicate)),
            Some(stand_in) => stand_in,
            None => self.find(Some(reached?), server, deadline)?,
        };
        server.take_if(|_| admitted.is_stand_in);
        Ok(admitted)
    }

    pub async fn call(&self, address: SocketAddr) -> io::Result<Admitted> {
        let socket = self.reactor.dial(address).await?;
        network::tune_for_rendezvous(&socket, self.settings)?;
        let (ticket, notice) = self.rendezvous.admission.enter(self.reactor, &socket, self.settings).await?;
        Ok(Admitted { socket, ticket, is_stand_in: notice.is_stand_in != 0 })
    }

    /// This job's rendezvous, if it is open already at one of `taken`.
    fn call_taken(&self, taken: &[SocketAddr]) -> Result<Option<Admitted>> {
        let call = |&address| Box::pin(self.reactor.within(Timers::REPLY, self.call(address))) as Conversation<'_, _>;
        let mut calls: Vec<Conversation<'_, io::Result<Admitted>>> = taken.iter().map(call).collect();
        loop {
            let first = advance_all(&mut calls).into_iter().find_map(Result::ok);
            if first.is_some() || calls.is_empty() {
                return Ok(first);
            }
            check_interrupt(self.world, self.settings)?;
            self.reactor.wait();
        }
    }

    /// Nothing tells the other ranks of two jobs with one rendezvous apart, so both must fail.
    fn refuse_duplicate(&self, duplicate: Admitted) -> Error {
        let variable = self.rendezvous.named.as_ref().and_then(|named| named.rank_variable).unwrap_or("the rank");
        let predicate = format_args!(
            "joined twice: a second rank {} was started for the same job. Give each job its own port or \
             NCCL_STUB_TOKEN, and check that {variable} differs between a job's processes",
            self.world.rank
        );
        let error = Error::of_rank(ErrorKind::Mismatch, self.world.rank, predicate);
        Framed::new(duplicate.socket).send(&wire::encode(&ClientMessage::<PeerInfo>::Duplicate((&error).into())));
        error
    }

    /// Looks `hosts` up after a `pause`. For a Slurm node, the address that Slurm has is added to them if need be.
    async fn look_up(&self, mut hosts: Vec<Host>, pause: Duration, is_in_doubt: bool) -> Lookup {
        self.reactor.pause(pause).await;
        let (mut addresses, mut failures, mut next) = (Vec::new(), Vec::new(), 0);
        while let Some(host) = hosts.get(next) {
            match host.resolve(self.reactor).await {
                Ok(found) => addresses.extend(found),
                Err(cause) => failures.push(cause.to_string()),
            }
            next += 1;
            let node = self.rendezvous.named.as_ref().filter(|named| named.is_slurm_node && hosts.len() == 1);
            if let Some(node) = node.filter(|_| addresses.is_empty() || is_in_doubt).map(|it| it.host.host.clone()) {
                match lookup::in_background(self.reactor, move || launcher::slurm_node_address(&node)).await {
                    Ok(address) => hosts.push(Host::new(&address)),
                    Err(cause) => failures.push(cause.to_string()),
                }
            }
        }
        Lookup { hosts, addresses, failures }
    }

    /// Tries `addresses` after a `pause`.
    async fn round(
        &self,
        addresses: Vec<SocketAddr>,
        pause: Duration,
        refusals: &Refusals,
    ) -> Result<Admitted, Vec<(SocketAddr, io::Error)>> {
        self.reactor.pause(pause).await;
        let call = |address| -> Conversation<'_, _> {
            Box::pin(async move {
                let outcome = self.call(address).await;
                outcome.inspect_err(|cause| refusals.note(address, cause)).map_err(|cause| (address, cause))
            })
        };
        self.reactor.first_of(addresses.into_iter().map(call)).await
    }

    /// Calls until the rendezvous answers, at `own` if this rank has opened it.
    ///
    /// Where there may be a stand-in, such a rank calls the named host like any other, until its own `server` proves to
    /// be the one that is reached there.
    fn find(
        &self,
        mut own: Option<Vec<SocketAddr>>,
        server: &mut Option<Server>,
        deadline: &mut Deadline,
    ) -> Result<Admitted> {
        let Self { reactor, rendezvous, world, settings } = *self;
        let refusals = Refusals::default();
        let mut has_warned = false;
        let look_up = |hosts, pause, now| Box::pin(self.look_up(hosts, pause, now > DOUBT)) as Conversation<'_, Lookup>;
        let mut lookup = Some(look_up(rendezvous.hosts.clone(), Duration::ZERO, Duration::ZERO));
        let (mut addresses, mut unresolved, mut causes) = (Vec::new(), Vec::new(), None);
        let mut may_have_stand_in = rendezvous.stand_in() != StandIn::Nobody;
        let mut understudy = (own.is_none() && rendezvous.stand_in() == StandIn::ThisProcess).then(Understudy::default);
        // Rounds overlap, so that a silent stranger on one candidate port does not stop us trying the others.
        let (mut rounds, mut newest) = (Vec::<Conversation<'_, _>>::new(), None);
        loop {
            let now = deadline.waited(os::now());
            may_have_stand_in &= !server.as_ref().is_some_and(Server::has_had_caller);
            // At the deadline only the rendezvous knows whom to name.
            may_have_stand_in &= now + Timers::REPLY < settings.timeout;
            if let Some(own) = own.take_if(|_| !may_have_stand_in) {
                (addresses, lookup, newest) = (own, None, None);
                rounds.clear();
            }
            if let Some(found) = lookup.as_mut().and_then(advance) {
                if unresolved.is_empty() && found.addresses.is_empty() && own.is_none() {
                    warning::warn(format_args!("waiting for the rendezvous's name: {}", found.failures.join("; ")));
                }
                (addresses, unresolved) = (rendezvous.addresses(&found.addresses), found.failures);
                // A name may also move, as when the pod behind it is started again.
                let pause = (now / 4).clamp(Duration::from_millis(100), Duration::from_secs(5));
                lookup = Some(look_up(found.hosts, pause, now));
            }
            if !addresses.is_empty()
                && (rounds.is_empty() || newest.is_some_and(|newest| now > newest + 2 * Timers::REPLY))
            {
                let pause = (now / 8).clamp(Duration::from_micros(500), Duration::from_millis(100));
                rounds.truncate(1);
                rounds.push(Box::pin(self.round(
                    addresses.clone(),
                    newest.map_or(Duration::ZERO, |_| pause),
                    &refusals,
                )));
                newest = Some(now);
            }
            for outcome in advance_all(&mut rounds) {
                match outcome {
                    Ok(admitted) if own.is_some() && !admitted.is_stand_in => may_have_stand_in = false,
                    Ok(admitted) => return Ok(admitted),
                    Err(failures) => {
                        causes = Some(self.judge(&failures, &unresolved)?);
                        // Only now is it known that no candidate port holds a rendezvous that is merely slow.
                        if let Some(listener) = understudy.as_mut().and_then(|it| it.poll(rendezvous, &addresses, now))
                        {
                            *server = Some(Server::start(listener, rendezvous, settings, true)?);
                            understudy = None;
                        }
                    }
                }
                reactor.wake_at(os::now());
            }
            if let Some(cause) = refusals.verdict() {
                return Err(unusable(&cause));
            }
            let all_causes = || {
                let silence = if addresses.is_empty() { "the lookup of its name has not ended" } else { "no answer" };
                let known = unresolved.iter().chain(&causes).cloned().reduce(|all, cause| format!("{all}; {cause}"));
                known.unwrap_or_else(|| silence.to_owned())
            };
            if now >= settings.timeout {
                return Err(self.timed_out(&all_causes()));
            }
            if now >= Timers::SLOW_JOIN && !has_warned {
                has_warned = true;
                let awaited = match own {
                    Some(_) => "every other rank".to_owned(),
                    None => format!("{} to open the rendezvous ({})", self.opener_name(), all_causes()),
                };
                warn_of_slow_join(world.rank, awaited, settings.timeout);
            }
            check_interrupt(world, settings)?;
            reactor.wait();
        }
    }

    /// Describes a round's `failures`, or gives an error if no later round can do better.
    fn judge(&self, failures: &[(SocketAddr, io::Error)], unresolved: &[String]) -> Result<String> {
        let any = |test: fn(&io::Error) -> bool| failures.iter().any(|(_, cause)| test(cause));
        let is_refusal = |cause: &io::Error| cause.kind() == IoKind::InvalidData;
        let shown = failures.iter().filter(|(_, cause)| is_refusal(cause) || !any(is_refusal)).take(4);
        let causes = shown.map(|(address, cause)| format!("{address}: {cause}")).collect::<Vec<_>>().join("; ");
        if any(os::is_out_of_descriptors) {
            Err(Error::new(ErrorKind::System, format_args!("cannot reach the rendezvous: {causes}")))
        } else if any(is_refusal) && self.rendezvous.ports.len() == 1 {
            Err(unusable(&causes))
        } else if self.rendezvous.named.is_none() && unresolved.is_empty() && !any(handshake::was_hung_up) {
            let why = "the id was used already, or its maker has exited or cannot be reached";
            Err(Error::new(ErrorKind::RankLost, format_args!("{why}: {causes}")))
        } else {
            Ok(causes)
        }
    }

    fn timed_out(&self, causes: &str) -> Error {
        let timeout = self.settings.timeout;
        let predicate = format!("opened no rendezvous that answers (timed out after {timeout:?}): {causes}");
        match self.rendezvous.opener() {
            Some(rank) => Error::of_rank(ErrorKind::Timeout, rank, predicate),
            None => Error::new(ErrorKind::Timeout, format_args!("{} {predicate}", self.opener_name())),
        }
    }

    fn opener_name(&self) -> String {
        match (self.rendezvous.opener(), &self.rendezvous.named) {
            (Some(rank), _) => format!("rank {rank}"),
            (None, Some(named)) => format!("the first task on {}", named.host),
            (None, None) => "the id's maker".into(),
        }
    }
}

fn unusable(causes: &str) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the rendezvous cannot be used: {causes}"))
}
