//! Gets a rank its first connection to the rendezvous, and opens the rendezvous if that falls to this rank.

use std::io;
use std::net::SocketAddr;

use super::admission::JobTicket;
use super::client::check_interrupt;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor, advance_all};
use super::rendezvous::{Rendezvous, RendezvousListener};
use super::server::{Server, ServerRole};
use super::{interface_choice, search, tcp};
use crate::config::Settings;
use crate::config::launcher::StandIn;
use crate::engine::wire::{self, Framed};
use crate::operation::World;
use crate::os::Socket;
use crate::protocol::rendezvous::ClientMessage;
use crate::protocol::{Deadline, Timers};
use crate::{Error, ErrorKind, Result};

/// All that a rank needs to call its rendezvous.
#[derive(Clone, Copy)]
pub struct Discovery<'a> {
    pub(super) reactor: &'a Reactor,
    pub(super) rendezvous: &'a Rendezvous,
    pub(super) world: World,
    pub(super) settings: &'a Settings,
}

/// A connection that the rendezvous has accepted.
pub struct Admitted {
    pub socket: Socket,
    /// The ticket that both ends proved they hold.
    pub ticket: JobTicket,
    /// Whether another rank runs this rendezvous in the place of rank 0.
    pub is_stand_in: bool,
}

impl Discovery<'_> {
    /// Connects to the rendezvous. If this rank opens the rendezvous, the running server is left in `server`, even when
    /// connecting fails.
    pub fn connect(&self, server: &mut Option<Server>, deadline: &mut Deadline) -> Result<Admitted> {
        // Name lookups ignore a bad NCCL_SOCKET_FAMILY, so it is refused before the first of them.
        interface_choice::family_filter()?;
        if !self.rendezvous.is_opened_by(self.world.rank) {
            return search::find(*self, None, server, deadline);
        }
        // If a stand-in has opened the rendezvous already, a second one would draw some of the ranks away from it.
        if let Some(stand_in) = self.call_stand_in_on_this_host()? {
            return Ok(stand_in);
        }
        self.open_and_connect(server, deadline)
    }

    fn call_stand_in_on_this_host(&self) -> Result<Option<Admitted>> {
        if self.rendezvous.stand_in() == StandIn::Nobody {
            return Ok(None);
        }
        let taken = self.rendezvous.taken_addresses(None)?;
        let admitted = self.call_each_once(&taken)?;
        Ok(admitted.filter(|admitted| admitted.is_stand_in))
    }

    /// Opens the rendezvous, checks that no other process on this host has opened it too, and connects.
    fn open_and_connect(&self, server: &mut Option<Server>, deadline: &mut Deadline) -> Result<Admitted> {
        // A failure to listen is held back. The port may be held by this job's own rendezvous, which the calls below
        // find, and which is the better thing to report.
        let listener = self.rendezvous.listen();
        let own_port = listener.as_ref().ok().map(RendezvousListener::port);
        // The taken ports are listed before the server starts, and so before this job's own ranks can take any.
        let taken = self.rendezvous.taken_addresses(own_port)?;
        let own_addresses = listener.and_then(|listener| {
            *server = Some(Server::start(listener.socket, self.rendezvous, self.settings, ServerRole::Regular)?);
            Ok(listener.addresses)
        });

        let admitted = match self.call_each_once(&taken)? {
            Some(duplicate) if !duplicate.is_stand_in => return Err(self.refuse_duplicate(duplicate)),
            Some(stand_in) => stand_in,
            None => search::find(*self, Some(own_addresses?), server, deadline)?,
        };
        if admitted.is_stand_in {
            // The other ranks go to the stand-in, so this rank's own server is of no use.
            *server = None;
        }
        Ok(admitted)
    }

    /// Connects to `address`, and goes through the rendezvous's handshake there.
    pub async fn call(&self, address: SocketAddr) -> io::Result<Admitted> {
        let socket = self.reactor.dial(address).await?;
        tcp::tune_for_rendezvous(&socket, self.settings)?;
        let entry = self.rendezvous.admission.enter(self.reactor, &socket, self.settings).await?;
        Ok(Admitted { socket, ticket: entry.ticket, is_stand_in: entry.is_stand_in })
    }

    /// Calls all `addresses` at once. Returns the first connection to this job's rendezvous, or `None` if it is at none
    /// of them.
    fn call_each_once(&self, addresses: &[SocketAddr]) -> Result<Option<Admitted>> {
        let mut calls: Vec<Conversation<'_, io::Result<Admitted>>> = Vec::new();
        for &address in addresses {
            calls.push(Box::pin(self.reactor.within(Timers::REPLY, self.call(address))));
        }
        loop {
            let admitted = advance_all(&mut calls).into_iter().find_map(Result::ok);
            if admitted.is_some() || calls.is_empty() {
                return Ok(admitted);
            }
            check_interrupt(self.world, self.settings)?;
            self.reactor.wait();
        }
    }

    /// Tells a rendezvous that goes by this job's name that it has been opened twice, and returns the same error for
    /// this rank. The other ranks of two such jobs cannot be told apart, so both jobs must fail.
    fn refuse_duplicate(&self, duplicate: Admitted) -> Error {
        let variable = self.rendezvous.rank_variable().unwrap_or("the rank");
        let predicate = format_args!(
            "joined twice: a second rank {} was started for the same job. Give each job its own port or \
             NCCL_STUB_TOKEN, and check that {variable} differs between a job's processes",
            self.world.rank
        );
        let error = Error::of_rank(ErrorKind::Mismatch, self.world.rank, predicate);
        let message = ClientMessage::<PeerInfo>::Duplicate((&error).into());
        Framed::new(duplicate.socket).send(&wire::encode(&message));
        error
    }
}
