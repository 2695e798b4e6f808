//! Who gets into a rendezvous, and the caller's side of getting in. The rendezvous's side is in `authenticator`.
//!
//! A caller proves that it has the job's *ticket*, which follows from the job's identity and a [`Credential`]. Where
//! the credential is being the same user, the rendezvous also has a *ticket socket*: a local socket at which it hands
//! the ticket to any process that the kernel says is its user's. So only callers on other hosts need the key file.

use std::cell::Cell;
use std::fmt;
use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::handshake::{self, ListenerSecret, RendezvousNotice};
use super::reactor::Reactor;
use super::secret::Secret;
use crate::Result;
use crate::config::credential::{self, Credential, REMEDY};
use crate::config::{Hidden, Settings};
use crate::os::{self, Socket};

/// What a notice holds if the rendezvous has no ticket socket.
const NO_TICKET_SOCKET: [u8; 16] = [0; 16];
const TOKEN_DIFFERS: &str = "it belongs to another job, or NCCL_STUB_TOKEN differs";

/// What the rendezvous and its callers prove to each other that they hold.
#[derive(Clone, Copy)]
pub struct JobTicket([u8; 32]);

impl JobTicket {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The secret of a handshake with the rendezvous. It differs from the job's, so that a rank's listener on a
    /// candidate port cannot pass for the rendezvous.
    ///
    /// Any user of the host can take a candidate port that comes before the rendezvous's, pass a rank's handshake on,
    /// and keep the connection. So `notice` can tie the secret to the `listener`'s address, on which the ends then
    /// differ.
    pub fn rendezvous_secret(&self, notice: &RendezvousNotice, listener: SocketAddr) -> Secret {
        let port = if notice.binds_port != 0 { listener.port().to_string() } else { String::new() };
        let ip = if notice.binds_ip != 0 { listener.ip().to_canonical().to_string() } else { String::new() };
        Secret::from_text(&["rendezvous", &port, &ip]).derive(&self.0)
    }

    /// The secret of a handshake between two ranks. Their token counts here even if the rendezvous asked for none.
    pub fn job_secret(&self, settings: &Settings) -> Secret {
        Secret::from_text(&["job", settings.token_or_empty()]).derive(&self.0).encrypting(settings.encryption)
    }
}

/// What it takes to get into one job's rendezvous.
#[derive(Clone)]
pub struct AdmissionPolicy {
    /// Tells the job from others. It can be guessed, unless it comes from an id.
    pub(super) identity: Secret,
    pub(super) credential: Credential,
    /// Whether the rendezvous is on whichever of several ports was free.
    pub(super) is_on_candidate_port: bool,
}

/// What a caller knows once the rendezvous has let it in.
pub struct GrantedEntry {
    pub ticket: JobTicket,
    pub is_stand_in: bool,
}

/// The ticket that a caller is about to try.
struct TicketGuess {
    /// It is `None` if the caller could get no ticket.
    ticket: Option<JobTicket>,
    /// What it would mean if the rendezvous refused the caller.
    refusal_cause: String,
}

impl AdmissionPolicy {
    /// The ticket of those who hold `key`.
    pub fn ticket_for(&self, key: &[u8]) -> JobTicket {
        JobTicket(self.identity.derive(b"ticket").derive(key).prefix())
    }

    /// The ticket, unless it must come from the ticket socket or the key file.
    pub fn ticket_from_credential(&self) -> Option<JobTicket> {
        match &self.credential {
            Credential::Token(Hidden(key)) | Credential::LauncherKey(Hidden(key)) => {
                Some(self.ticket_for(key.as_bytes()))
            }
            Credential::Id => Some(self.ticket_for(&[])),
            Credential::User => None,
        }
    }

    /// A ticket that no other process can work out. It stays the same from one join to the next, because a rank that
    /// comes early for the next join may be handed it by the last join's ticket socket.
    pub fn private_ticket(&self) -> Result<JobTicket> {
        static RANDOM: OnceCell<[u8; 32]> = OnceCell::new();
        let random = RANDOM.get_or_try_init(os::random)?;
        // A forked child inherits the random bytes, so the process id is mixed in.
        Ok(self.ticket_for(&[&random[..], &std::process::id().to_ne_bytes()].concat()))
    }

    /// The name by which the rendezvous tells anyone which job it is of.
    pub fn public_name(&self) -> [u8; 16] {
        self.identity.derive(b"tag").prefix()
    }

    /// The job's public name is a part of this, so that a false notice cannot send a caller to another job's socket.
    pub fn ticket_socket_name(&self, notice: &RendezvousNotice) -> String {
        format!("{}-{}", hex::encode(self.public_name()), hex::encode(notice.ticket_socket))
    }

    /// Goes through the caller's side of the handshake. `InvalidData` means that the listener is not of this job, or
    /// that it refused the ticket, in which case the error holds a [`TicketRefusal`].
    pub async fn enter(&self, reactor: &Reactor, socket: &Socket, settings: &Settings) -> io::Result<GrantedEntry> {
        let opening = handshake::hear_opening(reactor, socket).await?;
        let notice = opening.notice;
        if notice.job != self.public_name() {
            return Err(io::Error::new(IoKind::InvalidData, "it belongs to another job"));
        }
        let guess = self.find_ticket(reactor, &notice).await?;
        // A rank with no ticket tries a random one, since only the answer shows that the rendezvous is still open.
        let random_ticket = JobTicket(os::random().map_err(io::Error::other)?);
        let ticket = guess.ticket.unwrap_or(random_ticket);
        let secret = ticket.rendezvous_secret(&notice, socket.peer()?).encrypting(settings.encryption);
        match handshake::prove(reactor, socket, &opening, &secret, ()).await? {
            ListenerSecret::Same => Ok(GrantedEntry { ticket, is_stand_in: notice.is_stand_in != 0 }),
            ListenerSecret::Different => {
                Err(io::Error::new(IoKind::InvalidData, TicketRefusal { cause: guess.refusal_cause }))
            }
        }
    }

    /// Takes the ticket from the first source that has one: the credential, the ticket socket, or the key file.
    async fn find_ticket(&self, reactor: &Reactor, notice: &RendezvousNotice) -> io::Result<TicketGuess> {
        let takes_key_file = notice.takes_key_file != 0;
        let admits_by_user = notice.ticket_socket != NO_TICKET_SOCKET || takes_key_file;
        let ticket = self.ticket_from_credential();
        if ticket.is_some() || !admits_by_user {
            return Ok(TicketGuess { ticket, refusal_cause: TOKEN_DIFFERS.into() });
        }
        let ticket = self.ask_ticket_socket(reactor, notice).await?;
        if ticket.is_some() {
            return Ok(TicketGuess { ticket, refusal_cause: TOKEN_DIFFERS.into() });
        }
        if takes_key_file {
            return Ok(self.ticket_from_key_file());
        }
        Ok(TicketGuess { ticket: None, refusal_cause: why_key_file_is_of_no_use() })
    }

    /// Gets the ticket from the socket that `notice` names, if that is on this host and is this user's.
    async fn ask_ticket_socket(&self, reactor: &Reactor, notice: &RendezvousNotice) -> io::Result<Option<JobTicket>> {
        let name = self.ticket_socket_name(notice);
        match reactor.retry_each_tick(|| os::dial_locally(&name)).await {
            Ok(socket) if os::is_same_user(&socket) => Ok(Some(JobTicket(reactor.read(&socket).await?))),
            Err(cause) if os::is_out_of_descriptors(&cause) => Err(cause),
            _ => Ok(None),
        }
    }

    fn ticket_from_key_file(&self) -> TicketGuess {
        let path = credential::key_file().unwrap_or_default();
        match credential::user_key() {
            Ok(Hidden(key)) => TicketGuess {
                ticket: Some(self.ticket_for(key.as_bytes())),
                refusal_cause: format!("its key file differs from {}, as where hosts share no home", path.display()),
            },
            Err(trouble) => TicketGuess { ticket: None, refusal_cause: trouble },
        }
    }
}

/// Explains a rendezvous that takes no key file. If this user's file cannot be read here, the rendezvous may have had
/// the same trouble, so that is added.
fn why_key_file_is_of_no_use() -> String {
    let cause = "it runs as another user or on another host, and uses no key file";
    // Asking for the key would make the file if there were none.
    let has_key_file = credential::key_file().is_some_and(|path| path.exists());
    if has_key_file && let Err(trouble) = credential::user_key() {
        return format!("{cause}; here {trouble}");
    }
    cause.into()
}

/// A rendezvous that goes by this job's name did not accept this rank's ticket.
#[derive(Debug, thiserror::Error)]
struct TicketRefusal {
    /// The likely reason.
    cause: String,
}

impl fmt::Display for TicketRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it shares no secret with this rank ({}): {REMEDY}", self.cause)
    }
}

/// Decides when a caller whose ticket keeps being refused should give up.
///
/// Another user's job may go by the same name and hold one of the candidate ports, so the job's own rendezvous gets
/// some time to open on another.
#[derive(Default)]
pub struct RefusalStreak {
    times: Cell<Option<StreakTimes>>,
    cause_to_give_up: Cell<Option<String>>,
}

#[derive(Clone, Copy)]
struct StreakTimes {
    first: Instant,
    last: Instant,
}

impl RefusalStreak {
    /// A caller gives up once it has been refused for this long.
    const LIMIT: Duration = Duration::from_secs(10);
    /// After this long with no refusal, the rendezvous that refused has closed, and the streak ends.
    const LONGEST_GAP: Duration = Duration::from_secs(5);

    /// Counts a call to `address` that failed, if its `cause` is a refused ticket.
    pub fn note(&self, address: SocketAddr, cause: &io::Error) {
        if !cause.get_ref().is_some_and(|inner| inner.is::<TicketRefusal>()) {
            return;
        }
        let now = os::now();
        let first = match self.times.get() {
            Some(times) if now - times.last < Self::LONGEST_GAP => times.first,
            _ => now,
        };
        self.times.set(Some(StreakTimes { first, last: now }));
        if now - first >= Self::LIMIT {
            self.cause_to_give_up.set(Some(format!("{address}: {cause}")));
        }
    }

    /// Returns the latest refusal, once the streak has lasted too long.
    pub fn take_cause_to_give_up(&self) -> Option<String> {
        self.cause_to_give_up.take()
    }
}
