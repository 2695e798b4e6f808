//! Joins a job of processes: finds the rendezvous, registers, and connects to the neighbours.

use std::sync::Arc;
use std::time::Duration;

use super::addressing::Addressing;
use super::client::Client;
use super::discovery::{Admitted, Discovery};
use super::network::{Connected, JobAccess, Network, Origin};
use super::peer_info::{PeerInfo, check_wire_settings};
use super::reactor::Reactor;
use super::rendezvous::Rendezvous;
use super::secret::Secret;
use super::service::ConnectionService;
use super::socket_channel::SocketChannel;
use crate::config::{Encryption, Settings};
use crate::operation::World;
use crate::protocol::forming::Joining;
use crate::protocol::rendezvous::{Applicant, Application};
use crate::protocol::{Deadline, Family};
use crate::{Error, ErrorKind, Result, os};

/// One rank's try at a join.
pub struct JoinAttempt<'a> {
    rendezvous: &'a Rendezvous,
    world: World,
    settings: &'a Settings,
    deadline: Deadline,
    /// Whether this rank may have come before the rendezvous that is meant for it. The one that it reached was closing,
    /// or was opened by survivors, who may call it off and open another.
    may_be_early: bool,
}

/// What a rank listens with, and the peer info that tells the others of it.
pub struct Listening<L> {
    pub info: PeerInfo,
    pub listeners: L,
}

/// What a rank has once all have come to the rendezvous.
pub struct Registered<L> {
    pub roster: Vec<PeerInfo>,
    pub listeners: L,
    pub addressing: Addressing,
    /// What the ranks prove to each other.
    pub secret: Arc<Secret>,
}

/// Finds the other ranks, connects to this rank's neighbours, and gives the result to `start`. Connecting succeeds only
/// once every rank has connected.
///
/// A replacement has a deadline of its own, until which it applies again whenever the survivors go on without it.
pub fn join<T>(
    rendezvous: &Rendezvous,
    world: World,
    settings: &Settings,
    start: impl Fn(Connected) -> Result<T>,
) -> Result<T> {
    let mut attempt = JoinAttempt::new(rendezvous, world, settings);
    loop {
        match attempt.connect(settings).and_then(&start) {
            Err(error) if attempt.may_try_again(&error) => os::sleep(Settings::INTERRUPT_PERIOD),
            outcome => return outcome,
        }
    }
}

/// Has a survivor join again, to admit replacements. The join runs under the deadline and the interrupt of `joining`,
/// and the new communicator gets `settings`.
pub fn rejoin(rendezvous: &Rendezvous, world: World, joining: &Settings, settings: &Settings) -> Result<Connected> {
    let rendezvous = Rendezvous { is_readmission: true, ..rendezvous.clone() };
    JoinAttempt::new(&rendezvous, world, joining).connect(settings)
}

impl<'a> JoinAttempt<'a> {
    pub fn new(rendezvous: &'a Rendezvous, world: World, settings: &'a Settings) -> Self {
        let deadline = Deadline::after(os::now(), settings.timeout);
        Self { rendezvous, world, settings, deadline, may_be_early: false }
    }

    /// Whether a try that failed with `error` should be followed by another.
    fn may_try_again(&mut self, error: &Error) -> bool {
        let may_be_transient = match error.kind() {
            ErrorKind::Timeout | ErrorKind::RankLost => true,
            ErrorKind::Mismatch => false,
            _ => error.rank() != Some(self.world.rank),
        };
        // An id serves one join.
        let may_reopen = !self.rendezvous.is_of_id();
        may_be_transient && may_reopen && self.may_be_early && !self.deadline.has_passed(os::now())
    }

    /// Joins, and makes a communicator that has `lasting_settings`.
    fn connect(&mut self, lasting_settings: &Settings) -> Result<Connected> {
        let Self { rendezvous, settings, .. } = *self;
        self.with_roster(
            |addressing, secret| {
                let service = ConnectionService::open(addressing, secret, settings)?;
                let mut info = PeerInfo::behind(service.listeners(), addressing, settings)?;
                info.is_survivor = rendezvous.is_readmission;
                Ok(Listening { info, listeners: service })
            },
            |client, registered| connect_to_neighbours(client, registered, rendezvous, lasting_settings),
        )
    }

    /// Reaches the rendezvous, registers the listeners that `listen` opens, and runs `work` once all ranks have
    /// registered. A failure of any rank reaches them all.
    pub fn with_roster<L, T>(
        &mut self,
        listen: impl FnOnce(&Addressing, &Arc<Secret>) -> Result<Listening<L>>,
        work: impl FnOnce(&mut Client<'_, SocketChannel<'_>>, Registered<L>) -> Result<T>,
    ) -> Result<T> {
        let Self { rendezvous, world, settings, .. } = *self;
        self.may_be_early = false;
        let reactor = &Reactor::default();
        let discovery = Discovery { reactor, rendezvous, world, settings };
        let mut server = None;
        let Admitted { socket, ticket, .. } = discovery.connect(&mut server, &mut self.deadline)?;
        let secret = Arc::new(ticket.job_secret(settings));
        // An error here is held back until there is a client, through which the other ranks can be told.
        let addressing = Addressing::new(&socket, rendezvous, settings);
        let application = Application::new(os::now(), world, self.deadline, rendezvous.opener());
        let mut client = Client { channel: SocketChannel::new(discovery, socket)?, application, world, settings };

        let outcome = addressing.and_then(|addressing| {
            let Listening { info, listeners } = listen(&addressing, &secret)?;
            let roster = client.register(applicant(info, &secret, world, settings))?;
            check_wire_settings(&roster)?;
            work(&mut client, Registered { roster, listeners, addressing, secret })
        });
        let outcome = outcome.map_err(|error| client.agree_on_failure(error));
        if let Some(server) = &server
            && outcome.is_err()
        {
            server.wait_for_latecomers(settings);
        }
        // The server stops, and frees its port, before this rank's own connection to it closes.
        drop(server);

        let application = &client.application;
        self.deadline = application.deadline();
        let was_lost = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::RankLost);
        let was_closing = was_lost && !application.is_registered();
        self.may_be_early = application.is_readmission() || was_closing;
        outcome
    }
}

fn applicant(info: PeerInfo, secret: &Secret, world: World, settings: &Settings) -> Applicant<PeerInfo> {
    Applicant {
        rank: world.rank,
        ranks: world.ranks,
        nonce: info.nonce,
        process: os::process_token(),
        is_survivor: info.is_survivor,
        always_encrypts: settings.encryption == Encryption::Always,
        fingerprint: secret.derive(b"fingerprint").prefix(),
        info,
    }
}

/// Opens the communicator, and waits until this rank's neighbours are connected, and then until every rank's are.
fn connect_to_neighbours(
    client: &mut Client<'_, SocketChannel<'_>>,
    registered: Registered<Arc<ConnectionService>>,
    rendezvous: &Rendezvous,
    lasting_settings: &Settings,
) -> Result<Connected> {
    let Client { world, settings, .. } = *client;
    let Registered { roster, listeners: service, addressing, secret } = registered;
    let is_replacement = !rendezvous.is_readmission && roster.iter().any(|info| info.is_survivor);
    let network = Network::of_processes(JobAccess { service, secret, addressing }, world, roster, lasting_settings)?;

    let control = &network.control;
    let mut joining = Joining::new(os::now(), control.id, settings.timeout);
    control.await_machine(
        Settings::INTERRUPT_PERIOD,
        |now, family: &mut Family| {
            let is_connected = joining.poll(now, family)?;
            Ok(is_connected.then_some(()))
        },
        || {
            // Until the ranks are connected, news of another rank's failure comes only through the rendezvous.
            client.channel.reactor().wait_for(Duration::ZERO);
            client.poll_answer()?;
            Ok(())
        },
    )?;
    client.finish_joining(control)?;

    // An id serves one join, so the ranks cannot meet at its rendezvous again.
    let rendezvous = if rendezvous.is_of_id() { None } else { Some(rendezvous.clone()) };
    Ok(Connected { network, origin: Some(Origin { ranks: world.ranks, rendezvous }), is_replacement })
}
