//! Who gets into a rendezvous.
//!
//! A caller proves that it has the job's ticket, which follows from the job's identity and a [`Credential`]. Where the
//! credential is being the same user, the rendezvous also has a desk: a local socket at which it hands the ticket to
//! any process that the kernel says is its user's. So only callers on other hosts need the key file.

use std::cell::Cell;
use std::fmt;
use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use once_cell::sync::OnceCell;

use super::handshake::{self, Notice, Secret};
use super::reactor::Reactor;
use crate::config::credential::{self, Credential, REMEDY};
use crate::config::{Hidden, Settings};
use crate::os::{self, Socket};
use crate::{Error, Result, warning};

/// What the rendezvous and its callers prove to each other.
#[derive(Clone, Copy)]
pub struct Ticket([u8; 32]);

impl Ticket {
    /// A rank's listener on a candidate port has another secret, and so cannot pass for the rendezvous.
    ///
    /// Any user of the host can take a candidate port that comes before the rendezvous's, pass a rank's handshake on, and
    /// keep the connection. So `notice` can tie the secret to the `listener`'s address, on which the ends then differ.
    fn rendezvous_secret(&self, notice: &Notice, listener: SocketAddr) -> Secret {
        let port = if notice.binds_port != 0 { listener.port().to_string() } else { String::new() };
        let ip = if notice.binds_ip != 0 { listener.ip().to_canonical().to_string() } else { String::new() };
        Secret::from_text(&["rendezvous", &port, &ip]).derive(&self.0)
    }

    /// What ranks prove to each other. Their token counts here even if the rendezvous asked for none.
    pub fn job_secret(&self, settings: &Settings) -> Secret {
        let token = settings.token.as_ref().map_or("", |token| &token.0);
        Secret::from_text(&["job", token]).derive(&self.0).encrypting(settings.encryption)
    }
}

/// One job's terms of entry.
#[derive(Clone)]
pub struct Admission {
    /// Tells the job from others. Only an id's cannot be guessed.
    pub identity: Secret,
    pub credential: Credential,
    /// Whether the rendezvous is on whichever of several ports was free.
    pub is_on_candidate_port: bool,
}

impl Admission {
    fn ticket(&self, key: &[u8]) -> Ticket {
        Ticket(self.identity.derive(b"ticket").derive(key).prefix())
    }

    /// The ticket, unless it must come from the desk or the key file.
    fn own_ticket(&self) -> Option<Ticket> {
        match &self.credential {
            Credential::Token(Hidden(key)) | Credential::LauncherKey(Hidden(key)) => Some(self.ticket(key.as_bytes())),
            Credential::Id => Some(self.ticket(&[])),
            Credential::User => None,
        }
    }

    /// A ticket that no other process can work out. It stays the same from one join to the next, because a rank that
    /// comes early for the next join may be handed it by the last one's desk.
    fn private_ticket(&self) -> Result<Ticket> {
        static RANDOM: OnceCell<[u8; 32]> = OnceCell::new();
        let random = RANDOM.get_or_try_init(os::random)?;
        Ok(self.ticket(&[&random[..], &std::process::id().to_ne_bytes()].concat()))
    }

    /// The public name of the job.
    fn tag(&self) -> [u8; 16] {
        self.identity.derive(b"tag").prefix()
    }

    /// The tag in the name keeps a false notice from sending a caller to another job's desk.
    fn desk_name(&self, notice: &Notice) -> String {
        format!("{}-{}", hex::encode(self.tag()), hex::encode(notice.desk))
    }

    /// The caller's side. `InvalidData` means that the listener is not of this job, or holds a [`Refusal`].
    pub async fn enter(&self, reactor: &Reactor, socket: &Socket, settings: &Settings) -> io::Result<(Ticket, Notice)> {
        let opening = handshake::hear_opening(reactor, socket).await?;
        let notice = opening.notice;
        if notice.job != self.tag() {
            return Err(io::Error::new(IoKind::InvalidData, "it belongs to another job"));
        }
        let (ticket, doubt) = self.find_ticket(reactor, &notice).await?;
        // A rank with no ticket goes through with it too, since only the answer shows that the rendezvous is still open.
        let ticket = ticket.unwrap_or(Ticket(os::random().map_err(io::Error::other)?));
        let secret = ticket.rendezvous_secret(&notice, socket.peer()?).encrypting(settings.encryption);
        if handshake::prove(reactor, socket, &opening, &secret, ()).await? {
            return Ok((ticket, notice));
        }
        Err(io::Error::new(IoKind::InvalidData, Refusal(doubt)))
    }

    /// The ticket to try, if there is any, and what it would mean if that were refused.
    async fn find_ticket(&self, reactor: &Reactor, notice: &Notice) -> io::Result<(Option<Ticket>, String)> {
        const TOKEN_DIFFERS: &str = "it belongs to another job, or NCCL_STUB_TOKEN differs";

        if let Some(ticket) = self.own_ticket() {
            return Ok((Some(ticket), TOKEN_DIFFERS.into()));
        }
        if notice.desk == NO_DESK && notice.takes_key_file == 0 {
            return Ok((None, TOKEN_DIFFERS.into()));
        }
        if let Some(ticket) = self.ask_at_desk(reactor, notice).await? {
            return Ok((Some(ticket), TOKEN_DIFFERS.into()));
        }
        Ok(match (notice.takes_key_file != 0, credential::key_file()) {
            (false, path) => {
                let own_trouble = path.filter(|path| path.exists()).and_then(|_| credential::user_key().err());
                let cause = "it runs as another user or on another host, and uses no key file";
                (None, own_trouble.map_or(cause.into(), |trouble| format!("{cause}; here {trouble}")))
            }
            (true, path) => match credential::user_key() {
                Ok(key) => {
                    let path = path.unwrap_or_default();
                    let doubt = format!("its key file differs from {}, as where hosts share no home", path.display());
                    (Some(self.ticket(key.0.as_bytes())), doubt)
                }
                Err(trouble) => (None, trouble),
            },
        })
    }

    /// The ticket from the desk in `notice`, if that is on this host and is this user's.
    async fn ask_at_desk(&self, reactor: &Reactor, notice: &Notice) -> io::Result<Option<Ticket>> {
        let name = self.desk_name(notice);
        match reactor.insist(|| os::dial_locally(&name)).await {
            Ok(desk) if os::is_same_user(&desk) => Ok(Some(Ticket(reactor.read(&desk).await?))),
            Err(cause) if os::is_out_of_descriptors(&cause) => Err(cause),
            _ => Ok(None),
        }
    }
}

const NO_DESK: [u8; 16] = [0; 16];

/// The rendezvous's side.
pub struct Doorkeeper {
    ticket: Ticket,
    notice: Notice,
    /// Why callers from other hosts cannot get in, if they cannot.
    key_trouble: Option<String>,
    has_warned: Cell<bool>,
}

/// Hands the ticket to the processes of this user on this host.
pub struct Desk {
    listener: Socket,
    ticket: Ticket,
}

impl Doorkeeper {
    /// A job that `keeps_to_this_host` leaves the home folder alone, if it can have a desk.
    pub fn new(admission: &Admission, keeps_to_this_host: bool, is_stand_in: bool) -> Result<(Self, Option<Desk>)> {
        let mut notice = Notice {
            job: admission.tag(),
            // A port that the user named may be behind a forwarder, and between hosts an address may be translated.
            binds_port: admission.is_on_candidate_port.into(),
            binds_ip: (admission.is_on_candidate_port && keeps_to_this_host).into(),
            is_stand_in: is_stand_in.into(),
            ..Notice::zeroed()
        };
        if let Some(ticket) = admission.own_ticket() {
            return Ok((Self { ticket, notice, key_trouble: None, has_warned: Cell::new(false) }, None));
        }
        notice.desk = os::random()?;
        let listener = match os::listen_locally(&admission.desk_name(&notice)) {
            Ok(listener) if os::can_recognise_user() => Some(listener),
            Err(cause) if os::is_out_of_descriptors(&cause) => return Err(handshake::out_of_descriptors(cause)),
            _ => None,
        };
        let mut key_trouble = None;
        let ticket = if keeps_to_this_host && listener.is_some() {
            admission.private_ticket()?
        } else {
            match credential::user_key() {
                Ok(key) => {
                    notice.takes_key_file = 1;
                    admission.ticket(key.0.as_bytes())
                }
                // All the ranks may yet turn out to be on this host.
                Err(trouble) if listener.is_some() => {
                    key_trouble = Some(trouble);
                    admission.private_ticket()?
                }
                Err(trouble) => {
                    return Err(Error::config(format_args!("the job has no secret: {trouble}. Or {REMEDY}")));
                }
            }
        };
        let desk = listener.map(|listener| Desk { listener, ticket });
        Ok((Self { ticket, notice, key_trouble, has_warned: Cell::new(false) }, desk))
    }

    /// Succeeds if the caller on `socket` has the ticket. One that does not encrypt is let in, so that all the ranks can
    /// be told of the mismatch.
    pub async fn check(&self, reactor: &Reactor, socket: &Socket) -> io::Result<()> {
        let caller = socket.peer()?.ip().to_canonical();
        let secret = self.ticket.rendezvous_secret(&self.notice, socket.local()?);
        let outcome = handshake::accept_with::<()>(reactor, socket, &self.notice, &[secret]).await;
        let is_refused = outcome.as_ref().is_err_and(|cause| cause.kind() == IoKind::PermissionDenied);
        if is_refused && !self.has_warned.replace(true) {
            let trouble = self.key_trouble.as_ref().map(|trouble| format!(" Here {trouble}.")).unwrap_or_default();
            warning::warn(format_args!(
                "the rendezvous turned away a caller from {caller} that lacks the job's secret, and goes on \
                 waiting.{trouble} If that caller is one of the job's ranks, {REMEDY}"
            ));
        }
        outcome.map(drop)
    }
}

impl Desk {
    /// A flood of callers must leave the rendezvous time for its other work.
    const MOST_AT_ONCE: usize = 64;

    pub fn serve(&self, reactor: &Reactor) -> Result<()> {
        for _ in 0..Self::MOST_AT_ONCE {
            match reactor.attempt(self.listener.interest(false), || self.listener.accept()) {
                // A new socket has room for the ticket, so the write fails only if the caller has gone.
                Some(Ok(caller)) if os::is_same_user(&caller) => _ = caller.write(&self.ticket.0, &[]),
                Some(Err(cause)) if os::is_out_of_descriptors(&cause) => {
                    return Err(handshake::out_of_descriptors(cause));
                }
                Some(_) => {}
                None => return Ok(()),
            }
        }
        reactor.wake_at(os::now());
        Ok(())
    }
}

/// A rendezvous that goes by this job's name did not accept this rank's ticket. The text says what that may mean.
#[derive(Debug, thiserror::Error)]
pub struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it shares no secret with this rank ({}): {REMEDY}", self.0)
    }
}

/// Decides when a caller that is being refused should give up.
///
/// Another user's job may go by the same name and hold one of the candidate ports, so the job's own rendezvous gets
/// some time to open on another.
#[derive(Default)]
pub struct Refusals {
    /// When the present run of refusals began, and when its last one came.
    run: Cell<Option<(Instant, Instant)>>,
    verdict: Cell<Option<String>>,
}

impl Refusals {
    const PATIENCE: Duration = Duration::from_secs(10);
    /// After this long with no refusal, the rendezvous that refused has closed.
    const LONGEST_GAP: Duration = Duration::from_secs(5);

    pub fn note(&self, address: impl fmt::Display, cause: &io::Error) {
        if !cause.get_ref().is_some_and(|inner| inner.is::<Refusal>()) {
            return;
        }
        let now = os::now();
        let began = match self.run.get() {
            Some((began, last)) if now - last < Self::LONGEST_GAP => began,
            _ => now,
        };
        self.run.set(Some((began, now)));
        if now - began >= Self::PATIENCE {
            self.verdict.set(Some(format!("{address}: {cause}")));
        }
    }

    /// The cause to give up with, once it is time to.
    pub fn verdict(&self) -> Option<String> {
        self.verdict.take()
    }
}
