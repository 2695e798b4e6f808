//! Joins a job of processes: finds the rendezvous, registers, and connects to the neighbours.

use std::sync::Arc;
use std::time::Duration;

use super::addressing::Addressing;
use super::client::Client;
use super::connect::{Access, Connected, Network, Origin};
use super::discovery::{Admitted, Discovery};
use super::handshake::Secret;
use super::line::SocketLine;
use super::node::Node;
use super::peer_info::{PeerInfo, check_wire_settings};
use super::reactor::Reactor;
use super::rendezvous::Rendezvous;
use crate::config::{Encryption, Settings};
use crate::operation::World;
use crate::protocol::forming::Joining;
use crate::protocol::rendezvous::{Applicant, Application};
use crate::protocol::{Deadline, Family};
use crate::{Error, ErrorKind, Result, os};

/// One rank's try at a join.
pub struct Attempt<'a> {
    rendezvous: &'a Rendezvous,
    world: World,
    settings: &'a Settings,
    deadline: Deadline,
    /// Whether the rendezvous that it reached was not for this rank: it was closing, or survivors had opened it, who
    /// may call it off and open another.
    may_be_early: bool,
}

/// What a rank has once all have come to the rendezvous.
pub struct Registered<L> {
    pub roster: Vec<PeerInfo>,
    pub listeners: L,
    pub addressing: Addressing,
    /// What the ranks prove to each other.
    pub secret: Arc<Secret>,
}

/// Finds the other ranks, connects to its neighbours, and gives that to `start`. It succeeds only once every rank has.
///
/// A replacement has a deadline of its own, until which it applies again whenever the survivors go on without it.
pub fn join<T>(
    rendezvous: &Rendezvous,
    world: World,
    settings: &Settings,
    start: impl Fn(Connected) -> Result<T>,
) -> Result<T> {
    let mut attempt = Attempt::new(rendezvous, world, settings);
    loop {
        match attempt.connect(settings).and_then(&start) {
            Err(error) if attempt.may_try_again(&error) => os::sleep(Settings::INTERRUPT_PERIOD),
            outcome => return outcome,
        }
    }
}

/// Joins again, to admit replacements. The deadline and the interrupt of `joining` hold only until then.
pub fn rejoin(rendezvous: &Rendezvous, world: World, joining: &Settings, settings: &Settings) -> Result<Connected> {
    let rendezvous = Rendezvous { is_readmission: true, ..rendezvous.clone() };
    Attempt::new(&rendezvous, world, joining).connect(settings)
}

impl<'a> Attempt<'a> {
    pub fn new(rendezvous: &'a Rendezvous, world: World, settings: &'a Settings) -> Self {
        let deadline = Deadline::after(os::now(), settings.timeout);
        Self { rendezvous, world, settings, deadline, may_be_early: false }
    }

    fn may_try_again(&mut self, error: &Error) -> bool {
        let may_pass = match error.kind() {
            ErrorKind::Timeout | ErrorKind::RankLost => true,
            ErrorKind::Mismatch => false,
            _ => error.rank() != Some(self.world.rank),
        };
        // An id serves one join.
        let may_reopen = self.rendezvous.named.is_some();
        may_pass && may_reopen && self.may_be_early && !self.deadline.has_passed(os::now())
    }

    /// The communicator gets the settings `lasting`.
    fn connect(&mut self, lasting: &Settings) -> Result<Connected> {
        let Self { rendezvous, world, settings, .. } = *self;
        let is_survivor = rendezvous.is_readmission;
        let listen = |addressing: &Addressing, secret: &Arc<Secret>| {
            let node = Node::open(addressing, secret, settings)?;
            let mut info = PeerInfo::behind(node.listeners, addressing, settings)?;
            info.is_survivor = is_survivor;
            Ok((info, node))
        };
        self.with_roster(listen, |client, Registered { roster, listeners: node, addressing, secret }| {
            let is_replacement = !is_survivor && roster.iter().any(|info| info.is_survivor);
            let network = Network::of_processes(Access { node, secret, addressing }, world, roster, lasting)?;
            let control = &network.control;
            let mut joining = Joining::new(os::now(), control.id, settings.timeout);
            let poll = |now, family: &mut Family| Ok(joining.poll(now, family)?.then_some(()));
            control.await_machine(Settings::INTERRUPT_PERIOD, poll, || {
                client.line.reactor.wait_for(Duration::ZERO);
                client.hear().map(drop)
            })?;
            client.finish_joining(control)?;
            let origin =
                Origin { ranks: world.ranks, rendezvous: rendezvous.named.as_ref().map(|_| rendezvous.clone()) };
            Ok(Connected { network, origin: Some(origin), is_replacement })
        })
    }

    /// Registers what `listen` opens, and runs `work` once all ranks have registered. A failure reaches them all.
    pub fn with_roster<L, T>(
        &mut self,
        listen: impl FnOnce(&Addressing, &Arc<Secret>) -> Result<(PeerInfo, L)>,
        work: impl FnOnce(&mut Client<'_, SocketLine<'_>>, Registered<L>) -> Result<T>,
    ) -> Result<T> {
        let Self { rendezvous, world, settings, .. } = *self;
        self.may_be_early = false;
        let reactor = &Reactor::default();
        let discovery = Discovery { reactor, rendezvous, world, settings };
        let mut server = None;
        let Admitted { socket, ticket, .. } = discovery.connect(&mut server, &mut self.deadline)?;
        let secret = Arc::new(ticket.job_secret(settings));
        let addressing = Addressing::new(&socket, rendezvous.is_private, settings);
        let application = Application::new(os::now(), world, self.deadline, rendezvous.opener());
        let mut client = Client { line: SocketLine::new(discovery, socket)?, application, world, settings };
        let outcome = addressing.and_then(|addressing| {
            let (info, listeners) = listen(&addressing, &secret)?;
            let roster = client.register(Applicant {
                rank: world.rank,
                ranks: world.ranks,
                nonce: info.nonce,
                process: os::process_token(),
                is_survivor: info.is_survivor,
                always_encrypts: settings.encryption == Encryption::Always,
                fingerprint: secret.derive(b"fingerprint").prefix(),
                info,
            })?;
            check_wire_settings(&roster)?;
            work(&mut client, Registered { roster, listeners, addressing, secret })
        });
        let outcome = outcome.map_err(|error| client.share(error));
        if let (Err(_), Some(server)) = (&outcome, server) {
            server.wait_for_latecomers(settings);
        }
        let application = &client.application;
        self.deadline = application.deadline();
        let was_closing =
            !application.is_registered() && outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::RankLost);
        self.may_be_early = application.is_readmission() || was_closing;
        outcome
    }
}
