//! Runs the rendezvous's [`Registry`] for processes, on a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::acceptor::Acceptor;
use super::authenticator::{Authentication, Authenticator, JobReach, TicketListener};
use super::peer_info::PeerInfo;
use super::reactor::Reactor;
use super::rendezvous::Rendezvous;
use super::tcp;
use crate::Result;
use crate::config::{Encryption, Settings};
use crate::engine::wire::{self, Framed};
use crate::os::{self, JoinHandle, Socket};
use crate::protocol::rendezvous::{CallerId, Registry, RegistryAction, Terms};

/// The descriptors that connections to ranks leave for the rest of the process, where its limit is high enough.
const SPARE_DESCRIPTORS: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum ServerRole {
    /// The process that was meant to open the rendezvous runs it.
    Regular,
    /// Another rank runs the rendezvous in the place of rank 0, which is not on the named host.
    StandIn,
}

/// Runs the rendezvous of an id, which may outlive any use of it.
pub fn serve_detached(listener: Socket, rendezvous: &Rendezvous, settings: &Settings) -> Result<()> {
    spawn(listener, rendezvous, settings, ServerRole::Regular, Arc::default())?;
    Ok(())
}

/// The rendezvous that a rank runs. Dropping it frees the port for the next job.
pub struct Server {
    flags: Arc<ServerFlags>,
    thread: Option<JoinHandle<()>>,
}

/// What a rank and its server's thread tell each other. The flags guard no data, so every access is relaxed.
#[derive(Default)]
struct ServerFlags {
    /// The rank that runs the server is no longer joining.
    has_given_up: AtomicBool,
    must_stop: AtomicBool,
    has_had_caller: AtomicBool,
}

impl Server {
    pub fn start(listener: Socket, rendezvous: &Rendezvous, settings: &Settings, role: ServerRole) -> Result<Self> {
        let flags = Arc::<ServerFlags>::default();
        let thread = spawn(listener, rendezvous, settings, role, flags.clone())?;
        Ok(Self { flags, thread: Some(thread) })
    }

    /// Whether any caller has proved that it belongs to the job.
    pub fn has_had_caller(&self) -> bool {
        self.flags.has_had_caller.load(Ordering::Relaxed)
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
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

fn spawn(
    listener: Socket,
    rendezvous: &Rendezvous,
    settings: &Settings,
    role: ServerRole,
    flags: Arc<ServerFlags>,
) -> Result<JoinHandle<()>> {
    let terms = Terms {
        timeout: settings.timeout,
        process: Some(os::process_token()),
        is_for_id: rendezvous.is_of_id(),
        is_readmission: rendezvous.is_readmission,
        requires_encryption: rendezvous.is_of_id() && settings.encryption == Encryption::Always,
        rank_variable: rendezvous.rank_variable(),
        max_attached: most_kept_connections(),
    };
    let keeps_to_this_host = rendezvous.is_private && settings.advertise.is_none();
    let reach = if keeps_to_this_host { JobReach::ThisHost } else { JobReach::AnyHost };
    let Authentication { authenticator, ticket_listener } = Authentication::open(&rendezvous.admission, reach, role)?;
    let settings = settings.clone();
    os::spawn("nccl-stub-serve", move || {
        let reactor = Reactor::default();
        let server = ServerLoop {
            reactor: &reactor,
            authenticator: &authenticator,
            ticket_listener: ticket_listener.as_ref(),
            settings: &settings,
            flags: &flags,
            callers: BTreeMap::new(),
            next_caller: 0,
            registry: Registry::new(os::now(), terms),
            acceptor: Some(Acceptor::new(listener)),
            most_passing_callers: (os::descriptor_limit() / 8).max(1),
            is_crowded: false,
        };
        server.run();
    })
}

/// How many ranks may stay connected: as many as leave the spare descriptors, but at least a quarter of the limit.
fn most_kept_connections() -> usize {
    (os::descriptor_limit() / 4).max(os::descriptor_limit().saturating_sub(SPARE_DESCRIPTORS))
}

/// The state of the server's thread.
struct ServerLoop<'a> {
    reactor: &'a Reactor,
    authenticator: &'a Authenticator,
    ticket_listener: Option<&'a TicketListener>,
    settings: &'a Settings,
    flags: &'a ServerFlags,
    /// The connections of the callers that have proved themselves.
    callers: BTreeMap<CallerId, Framed>,
    next_caller: CallerId,
    /// It is `None` once the registry has stopped listening. A rank that the acceptor turns away calls again.
    acceptor: Option<Acceptor<'a, Framed>>,
    registry: Registry<PeerInfo>,
    /// How many callers may hold a descriptor in passing, such as those that were told to hang up and call again.
    most_passing_callers: usize,
    /// Whether some of those callers must hang up before more are accepted.
    is_crowded: bool,
}

impl ServerLoop<'_> {
    fn run(mut self) {
        loop {
            self.is_crowded = self.registry.passing_callers() >= self.most_passing_callers;
            self.admit_callers();

            let must_stop = self.flags.must_stop.load(Ordering::Relaxed);
            let has_given_up = must_stop || self.flags.has_given_up.load(Ordering::Relaxed);
            self.hear_callers();
            if has_given_up {
                self.registry.give_up(os::now());
            }
            let is_done = self.registry.poll(os::now());
            self.carry_out_orders();
            if is_done || must_stop {
                return;
            }

            for connection in self.callers.values_mut() {
                self.reactor.flush(connection);
            }
            if self.is_crowded {
                // The listener was not polled, so a new caller would not end the wait.
                self.reactor.wake_at(os::now() + Duration::from_millis(1));
            }
            self.reactor.wait();
        }
    }

    /// Serves both listeners, and tells the registry of each caller that has proved itself.
    fn admit_callers(&mut self) {
        let Self { reactor, authenticator, settings, .. } = *self;
        let mut admitted = Vec::new();
        let mut failures = Vec::new();
        if !self.is_crowded
            && let Some(acceptor) = &mut self.acceptor
        {
            let outcome = acceptor
                .admit(reactor, &mut admitted, |socket| Box::pin(greet(reactor, authenticator, settings, socket)));
            failures.extend(outcome.err());
        }
        if let Some(ticket_listener) = self.ticket_listener {
            failures.extend(ticket_listener.serve(reactor).err());
        }
        for error in failures {
            self.registry.fail(os::now(), error.context("the rendezvous failed"));
        }
        for connection in admitted {
            let id = self.next_caller;
            self.next_caller += 1;
            self.flags.has_had_caller.store(true, Ordering::Relaxed);
            self.callers.insert(id, connection);
            self.registry.handle_connected(id);
        }
    }

    /// Gives the registry every message that has arrived, and drops the callers that have hung up.
    fn hear_callers(&mut self) {
        self.callers.retain(|&id, connection| {
            while let Some(outcome) = self.reactor.receive(connection) {
                let Ok(message) = outcome else {
                    self.registry.handle_hang_up(os::now(), id);
                    return false;
                };
                self.registry.handle_message(os::now(), id, message);
            }
            true
        });
    }

    fn carry_out_orders(&mut self) {
        while let Some(action) = self.registry.poll_action() {
            match action {
                RegistryAction::Send { to, message } => {
                    let frame = wire::encode(&message);
                    for id in to {
                        if let Some(connection) = self.callers.get_mut(&id) {
                            connection.send(&frame);
                        }
                    }
                }
                RegistryAction::HangUp(id) => drop(self.callers.remove(&id)),
                RegistryAction::StopListening => self.acceptor = None,
            }
        }
    }
}

/// Sets a new connection up, and checks that its caller belongs to the job.
async fn greet(
    reactor: &Reactor,
    authenticator: &Authenticator,
    settings: &Settings,
    socket: Socket,
) -> io::Result<Framed> {
    tcp::tune_for_rendezvous(&socket, settings)?;
    authenticator.check(reactor, &socket).await?;
    Ok(Framed::new(socket))
}
