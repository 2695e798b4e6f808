//! The rendezvous's side of admission: it chooses the job's ticket, hands it to its own user, and checks each caller.

use std::cell::Cell;
use std::io::{self, ErrorKind as IoKind};

use bytemuck::Zeroable;

use super::acceptor;
use super::admission::{AdmissionPolicy, JobTicket};
use super::handshake::{self, RendezvousNotice};
use super::reactor::Reactor;
use super::server::ServerRole;
use crate::config::Hidden;
use crate::config::credential::{self, REMEDY};
use crate::os::{self, Socket};
use crate::{Error, Result, warning};

/// Where a job's ranks may be.
#[derive(Clone, Copy, PartialEq)]
pub enum JobReach {
    ThisHost,
    AnyHost,
}

/// The two parts of a rendezvous that deal with tickets.
pub struct Authentication {
    pub authenticator: Authenticator,
    /// It is present if being the same user is the credential, and the system can tell who a local caller is.
    pub ticket_listener: Option<TicketListener>,
}

/// Checks that callers hold the job's ticket.
pub struct Authenticator {
    ticket: JobTicket,
    notice: RendezvousNotice,
    /// Why callers from other hosts cannot get in, if they cannot.
    key_trouble: Option<String>,
    has_warned: Cell<bool>,
}

/// Hands the ticket to the processes of this user on this host.
pub struct TicketListener {
    listener: Socket,
    ticket: JobTicket,
}

impl Authentication {
    /// Chooses the job's ticket, and opens the ticket socket if there is to be one.
    pub fn open(policy: &AdmissionPolicy, reach: JobReach, role: ServerRole) -> Result<Self> {
        let mut notice = RendezvousNotice {
            job: policy.public_name(),
            // A port that the user named may be behind a forwarder, and between hosts an address may be translated.
            binds_port: policy.is_on_candidate_port.into(),
            binds_ip: (policy.is_on_candidate_port && reach == JobReach::ThisHost).into(),
            is_stand_in: (role == ServerRole::StandIn).into(),
            ..RendezvousNotice::zeroed()
        };
        if let Some(ticket) = policy.ticket_from_credential() {
            let authenticator = Authenticator { ticket, notice, key_trouble: None, has_warned: Cell::new(false) };
            return Ok(Self { authenticator, ticket_listener: None });
        }

        notice.ticket_socket = os::random()?;
        let listener = match os::listen_locally(&policy.ticket_socket_name(&notice)) {
            Ok(listener) if os::can_recognise_user() => Some(listener),
            Err(cause) if os::is_out_of_descriptors(&cause) => return Err(acceptor::out_of_descriptors(cause)),
            _ => None,
        };
        let mut key_trouble = None;
        let ticket = if reach == JobReach::ThisHost && listener.is_some() {
            // Every rank can use the ticket socket, so the home folder is left alone.
            policy.private_ticket()?
        } else {
            match credential::user_key() {
                Ok(Hidden(key)) => {
                    notice.takes_key_file = 1;
                    policy.ticket_for(key.as_bytes())
                }
                // All the ranks may yet turn out to be on this host.
                Err(trouble) if listener.is_some() => {
                    key_trouble = Some(trouble);
                    policy.private_ticket()?
                }
                Err(trouble) => {
                    return Err(Error::config(format_args!("the job has no secret: {trouble}. Or {REMEDY}")));
                }
            }
        };
        Ok(Self {
            authenticator: Authenticator { ticket, notice, key_trouble, has_warned: Cell::new(false) },
            ticket_listener: listener.map(|listener| TicketListener { listener, ticket }),
        })
    }
}

impl Authenticator {
    /// Succeeds if the caller on `socket` has the ticket. A caller that does not encrypt is let in too, so that all the
    /// ranks can be told of the mismatch.
    pub async fn check(&self, reactor: &Reactor, socket: &Socket) -> io::Result<()> {
        let caller = socket.peer()?.ip().to_canonical();
        let secret = self.ticket.rendezvous_secret(&self.notice, socket.local()?);
        let Err(cause) = handshake::accept_with::<()>(reactor, socket, &self.notice, &[secret]).await else {
            return Ok(());
        };
        if cause.kind() == IoKind::PermissionDenied && !self.has_warned.get() {
            self.has_warned.set(true);
            let trouble = self.key_trouble.as_ref().map(|trouble| format!(" Here {trouble}.")).unwrap_or_default();
            warning::warn(format_args!(
                "the rendezvous turned away a caller from {caller} that lacks the job's secret, and goes on \
                 waiting.{trouble} If that caller is one of the job's ranks, {REMEDY}"
            ));
        }
        Err(cause)
    }
}

impl TicketListener {
    /// A flood of callers must leave the rendezvous time for its other work.
    const MOST_AT_ONCE: usize = 64;

    /// Answers the callers that are waiting. The only error is that the process is out of descriptors.
    pub fn serve(&self, reactor: &Reactor) -> Result<()> {
        for _ in 0..Self::MOST_AT_ONCE {
            match reactor.attempt(self.listener.interest(false), || self.listener.accept()) {
                // A new socket's buffer has space for the ticket, so the write fails only if the caller has gone.
                Some(Ok(caller)) if os::is_same_user(&caller) => _ = caller.write(self.ticket.as_bytes(), &[]),
                Some(Err(cause)) if os::is_out_of_descriptors(&cause) => {
                    return Err(acceptor::out_of_descriptors(cause));
                }
                Some(_) => {}
                None => return Ok(()),
            }
        }
        // More callers may be waiting, so the loop must not sleep.
        reactor.wake_at(os::now());
        Ok(())
    }
}
