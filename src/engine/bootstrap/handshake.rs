//! Proves, both ways, that the two ends of a connection hold the job's secret, and encrypts it where it should be.
//!
//! The listener speaks first, so a caller that has reached some other service sends it nothing. The caller's request
//! travels with its proof, which saves a round trip.

use std::collections::VecDeque;
use std::io::{self, ErrorKind as IoKind};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::network;
use super::noise::{self, KeyExchange, KeyShare};
use super::reactor::{Conversation, Reactor, advance};
use crate::config::Encryption;
use crate::os::{self, Socket};
use crate::{Error, Result};

/// Opens every connection and every id.
pub const MARK: [u8; 8] = *b"ncclstub";
/// Changes with any change to the wire. It is sent in native order, as data is, so it checks that too.
pub const VERSION: u32 = 6;

#[derive(Clone, Copy, PartialEq)]
pub struct Secret {
    key: [u8; 32],
    /// Which of the connections that this admits must be encrypted. Derived secrets inherit it.
    encryption: Encryption,
}

impl Secret {
    /// A secret that is as hard to guess as `parts` are.
    pub fn from_text(parts: &[&str]) -> Self {
        let root = Self { key: [0; 32], encryption: Encryption::Never };
        parts.iter().fold(root, |secret, part| secret.derive(part.as_bytes()))
    }

    pub fn encrypting(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    pub fn derive(&self, bytes: &[u8]) -> Self {
        Self { key: self.mac().chain_update(bytes).finalize().into_bytes().into(), ..*self }
    }

    /// The first bytes, for a value that was derived to be shown.
    pub fn prefix<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|index| self.key[index])
    }

    fn encrypts_on(&self, socket: &Socket, crosses_hosts: bool) -> bool {
        match self.encryption {
            Encryption::Never => false,
            Encryption::BetweenHosts => crosses_hosts,
            Encryption::Always => is_tcp(socket),
        }
    }

    fn noise_key(&self) -> [u8; 32] {
        self.derive(b"noise key").key
    }

    fn mac(&self) -> Hmac<Sha256> {
        // HMAC pads a key with zeros to a block, and the form that takes a whole block cannot fail.
        Hmac::new(&std::array::from_fn::<u8, 64, _>(|index| self.key.get(index).copied().unwrap_or(0)).into())
    }

    /// It covers all that both ends have said, so nobody on the way can talk them out of encrypting.
    fn proof<R: Pod>(&self, speaker: &[u8; 6], opening: &Opening, claim: &Claim<R>) -> Hmac<Sha256> {
        let mac = self.mac().chain_update(speaker).chain_update(bytemuck::bytes_of(opening));
        mac.chain_update(bytemuck::bytes_of(claim))
    }
}

/// This layout stays the same in every version, so that a different one can be refused by name.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    mark: [u8; 8],
    version: u32,
    nonce: [u8; 16],
}

/// What a rendezvous says of itself to anyone, after the greeting. From any other listener it is all zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Notice {
    /// The job's public name.
    pub job: [u8; 16],
    /// Names the local socket at which the same user can get the secret. It is zeros if there is none.
    pub desk: [u8; 16],
    /// Whether the secret comes from the user's key file.
    pub takes_key_file: u8,
    /// Whether a proof holds only for the port, and for the IP address, at which the listener was reached.
    pub binds_port: u8,
    pub binds_ip: u8,
    /// Whether another rank runs it in the place of rank 0.
    pub is_stand_in: u8,
}

/// All that the listener says first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Opening {
    greeting: Greeting,
    pub notice: Notice,
    /// See [`host_tag`].
    host: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Claim<R> {
    nonce: [u8; 16],
    /// Whether the caller has found that the connection leaves its host.
    crosses_hosts: u8,
    encrypts: u8,
    /// Zeros unless it encrypts.
    key_share: KeyShare,
    /// What the caller wants. Its bytes are encrypted if the connection is to be.
    request: R,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Proven<R> {
    claim: Claim<R>,
    proof: [u8; 32],
}

/// The listener's last word. It is all zeros if the caller's proof was wrong.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Verdict {
    proof: [u8; 32],
    key_share: KeyShare,
}

/// A caller that has proved itself.
pub struct Accepted<R> {
    /// The index of the secret that the caller holds.
    pub secret: usize,
    pub request: R,
}

/// The caller's first step. `InvalidData` means that the listener is not of this library, or not of this version.
pub async fn hear_opening(reactor: &Reactor, socket: &Socket) -> io::Result<Opening> {
    let greeting: Greeting = reactor.read(socket).await?;
    if greeting.mark != MARK {
        return refused("another program listens there");
    }
    if greeting.version != VERSION {
        return refused(&format!(
            "it speaks wire protocol version {}, and this build version {VERSION}",
            greeting.version
        ));
    }
    Ok(Opening { greeting, notice: reactor.read(socket).await?, host: reactor.read(socket).await? })
}

/// The caller's second step, which delivers `request`. `InvalidData` means that the listener is not of this job.
pub async fn connect<R: Pod>(
    reactor: &Reactor,
    socket: &Socket,
    opening: &Opening,
    secret: &Secret,
    request: R,
) -> io::Result<()> {
    if prove(reactor, socket, opening, secret, request).await? {
        return Ok(());
    }
    refused("it belongs to another job, or NCCL_STUB_TOKEN differs")
}

/// Like [`connect`], but returns whether the listener holds `secret` too.
pub async fn prove<R: Pod>(
    reactor: &Reactor,
    socket: &Socket,
    opening: &Opening,
    secret: &Secret,
    mut request: R,
) -> io::Result<bool> {
    // A loopback address can lead to another host too, through a tunnel or a proxy.
    let crosses_hosts = network::leaves_host(socket) || opening.host != host_tag(socket, &opening.greeting);
    let mut exchange = None;
    let mut key_share = KeyShare::zeroed();
    if secret.encrypts_on(socket, crosses_hosts) {
        let prologue = bytemuck::bytes_of(opening);
        let (started, share) = KeyExchange::start(&secret.noise_key(), prologue, bytemuck::bytes_of_mut(&mut request))?;
        exchange = Some(started);
        key_share = share;
    }
    let claim = Claim {
        nonce: os::random().map_err(io::Error::other)?,
        crosses_hosts: crosses_hosts.into(),
        encrypts: exchange.is_some().into(),
        key_share,
        request,
    };
    let proof = secret.proof(b"caller", opening, &claim).finalize().into_bytes().into();
    reactor.write(socket, &Proven { claim, proof }).await?;

    let verdict: Verdict = reactor.read(socket).await?;
    let says = |word| secret.proof(word, opening, &claim).verify_slice(&verdict.proof).is_ok();
    if says(b"answer") {
        if let Some(exchange) = exchange {
            socket.records.encrypt(exchange.finish(&verdict.key_share)?);
        }
        Ok(true)
    } else if says(b"cannot") {
        refused("it requires encryption: set NCCL_STUB_ENCRYPT alike on all ranks")
    } else {
        Ok(false)
    }
}

fn refused<T>(why: &str) -> io::Result<T> {
    Err(io::Error::new(IoKind::InvalidData, why))
}

/// A local socket never leaves the kernel.
fn is_tcp(socket: &Socket) -> bool {
    socket.local().is_ok()
}

/// The same at both ends only if they are on one host. It differs for each greeting, so it tells strangers nothing.
fn host_tag(socket: &Socket, greeting: &Greeting) -> [u8; 16] {
    if !is_tcp(socket) {
        return [0; 16];
    }
    Secret::from_text(&[&os::kernel_identity()]).derive(&greeting.nonce).prefix()
}

/// The listener's side, for callers that hold one of `secrets`.
pub async fn accept<R: Pod>(reactor: &Reactor, socket: &Socket, secrets: &[Secret]) -> io::Result<Accepted<R>> {
    accept_with(reactor, socket, &Notice::zeroed(), secrets).await
}

/// Like [`accept`], for a listener that has a `notice` to give.
pub async fn accept_with<R: Pod>(
    reactor: &Reactor,
    socket: &Socket,
    notice: &Notice,
    secrets: &[Secret],
) -> io::Result<Accepted<R>> {
    let greeting = Greeting { mark: MARK, version: VERSION, nonce: os::random().map_err(io::Error::other)? };
    let opening = Opening { greeting, notice: *notice, host: host_tag(socket, &greeting) };
    reactor.write(socket, &opening).await?;

    let Proven::<R> { claim, proof } = reactor.read(socket).await?;
    let is_proven = |secret: &Secret| secret.proof(b"caller", &opening, &claim).verify_slice(&proof).is_ok();
    let Some(index) = secrets.iter().position(is_proven) else {
        // A plain no lets a rank with the wrong token say so, rather than try until its deadline.
        reactor.write(socket, &Verdict::zeroed()).await?;
        return Err(IoKind::PermissionDenied.into());
    };
    let secret = &secrets[index];
    let saying = |word| Verdict {
        proof: secret.proof(word, &opening, &claim).finalize().into_bytes().into(),
        ..Verdict::zeroed()
    };
    let mut request = claim.request;
    if claim.encrypts != 0 {
        let prologue = bytemuck::bytes_of(&opening);
        let payload = bytemuck::bytes_of_mut(&mut request);
        let (keys, key_share) = noise::respond(&secret.noise_key(), prologue, &claim.key_share, payload)?;
        reactor.write(socket, &Verdict { key_share, ..saying(b"answer") }).await?;
        socket.records.encrypt(keys);
    } else if secret.encrypts_on(socket, claim.crosses_hosts != 0) {
        reactor.write(socket, &saying(b"cannot")).await?;
        return Err(IoKind::Unsupported.into());
    } else {
        reactor.write(socket, &saying(b"answer")).await?;
    }
    Ok(Accepted { secret: index, request })
}

/// Whether a listener hung up during the handshake, as a crowded or closing one does. Another try may work.
pub fn was_hung_up(error: &io::Error) -> bool {
    matches!(error.kind(), IoKind::UnexpectedEof | IoKind::ConnectionReset | IoKind::BrokenPipe)
}

/// A listener, and the callers that have yet to prove themselves.
pub struct Acceptor<'a, T> {
    listener: Socket,
    callers: VecDeque<(Instant, Conversation<'a, io::Result<T>>)>,
    capacity: usize,
}

impl<'a, T> Acceptor<'a, T> {
    /// Callers that have yet to prove themselves hold no more descriptors than this, or than an eighth of the limit.
    const STRANGERS: usize = 128;
    /// When the queue is full, a caller that has had this long makes way for the next.
    const TURN: Duration = Duration::from_millis(500);

    pub fn new(listener: Socket) -> Self {
        Self { listener, callers: VecDeque::new(), capacity: (os::descriptor_limit() / 8).clamp(1, Self::STRANGERS) }
    }

    /// Starts `greet` on each new caller, and adds the results that are in to `admitted`. Callers that fail are
    /// dropped.
    pub fn admit(
        &mut self,
        reactor: &Reactor,
        admitted: &mut Vec<T>,
        greet: impl Fn(Socket) -> Conversation<'a, io::Result<T>>,
    ) -> Result<()> {
        let mut failures = Vec::new();
        while failures.is_empty() && (self.callers.len() < self.capacity || os::now() - self.callers[0].0 > Self::TURN)
        {
            match reactor.attempt(self.listener.interest(false), || self.listener.accept()) {
                Some(Ok(socket)) => self.callers.push_back((os::now(), greet(socket))),
                Some(Err(cause)) => failures.push(cause),
                None => break,
            }
            if self.callers.len() > self.capacity {
                self.callers.pop_front();
            }
        }
        let was_full = self.callers.len() == self.capacity;
        self.callers.retain_mut(|(_, job)| {
            match advance(job) {
                Some(Ok(one)) => admitted.push(one),
                Some(Err(cause)) => failures.push(cause),
                None => return true,
            }
            false
        });
        if was_full && self.callers.len() < self.capacity {
            reactor.wake_at(os::now());
        }
        if let Some((oldest, _)) = self.callers.front().filter(|_| self.callers.len() == self.capacity) {
            reactor.wake_at((*oldest + Self::TURN).max(os::now() + Self::TURN / 10));
        }
        for cause in failures {
            if os::is_out_of_descriptors(&cause) {
                return Err(out_of_descriptors(cause));
            }
            tracing::debug!(%cause, "dropped a caller");
        }
        Ok(())
    }
}

pub fn out_of_descriptors(cause: io::Error) -> Error {
    Error::system("connect to its peers, which takes a descriptor for each link (see `ulimit -n`)", cause)
}
