//! Proves, both ways, that the two ends of a connection hold the job's secret, and encrypts it where it should be.
//!
//! | From | Message | Says |
//! |---|---|---|
//! | The listener | [`Opening`] | Its version, a nonce, and which job's rendezvous it is, if any |
//! | The caller | [`ProvenClaim`] | A nonce, its request, whether it encrypts, and its proof |
//! | The listener | [`ListenerVerdict`] | Its own proof, or zeros if the caller's was wrong |
//!
//! The listener speaks first, so a caller that has reached some other service sends it nothing. The caller's request
//! travels with its proof, which saves a round trip. Flags are bytes, because a `bool` is not [`Pod`].

use std::io::{self, ErrorKind as IoKind};

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::noise::{self, KeyExchange, KeyShare};
use super::reactor::Reactor;
use super::secret::Secret;
use super::tcp;
use crate::config::Encryption;
use crate::os::{self, Socket};

/// Opens every connection and every id.
pub const MARK: [u8; 8] = *b"ncclstub";
/// Changes with any change to the wire. It is sent in native byte order, as data is, so it checks the byte order too.
pub const VERSION: u32 = 6;

/// Each proof starts with a label for what it states, so that none can be passed off as another.
type ProofLabel = &'static [u8; 6];
const CALLER_HOLDS_SECRET: ProofLabel = b"caller";
const LISTENER_ACCEPTS: ProofLabel = b"answer";
const LISTENER_REQUIRES_ENCRYPTION: ProofLabel = b"cannot";

/// The first bytes on a connection. The layout is the same in every version, so that another can be refused by name.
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
pub struct RendezvousNotice {
    /// The job's public name.
    pub job: [u8; 16],
    /// Names the local socket at which the same user can get the job's ticket. It is zeros if there is none.
    pub ticket_socket: [u8; 16],
    /// Whether the ticket comes from the user's key file.
    pub takes_key_file: u8,
    /// Whether a proof holds only for the port at which the listener was reached.
    pub binds_port: u8,
    /// Whether a proof holds only for the IP address at which the listener was reached.
    pub binds_ip: u8,
    /// Whether another rank runs the rendezvous in the place of rank 0.
    pub is_stand_in: u8,
}

/// All that the listener says first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Opening {
    greeting: Greeting,
    pub notice: RendezvousNotice,
    /// The listener's [`host_tag`].
    host: [u8; 16],
}

/// All that the caller says, apart from its proof.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct CallerClaim<R> {
    nonce: [u8; 16],
    /// Whether the caller has found that the connection leaves its host.
    crosses_hosts: u8,
    encrypts: u8,
    /// Zeros unless the caller encrypts.
    key_share: KeyShare,
    /// What the caller wants. Its bytes are encrypted if the connection is to be.
    request: R,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct ProvenClaim<R> {
    claim: CallerClaim<R>,
    proof: [u8; 32],
}

/// The listener's last message. It is all zeros if the caller's proof was wrong.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ListenerVerdict {
    proof: [u8; 32],
    key_share: KeyShare,
}

/// The two messages that every proof covers. Neither can be changed on the way, so nobody there can talk the ends out
/// of encrypting, and with a nonce from each end, no proof can be replayed.
struct Transcript<'a, R> {
    opening: &'a Opening,
    claim: &'a CallerClaim<R>,
}

impl<R: Pod> Transcript<'_, R> {
    fn sign(&self, secret: &Secret, label: ProofLabel) -> [u8; 32] {
        self.mac(secret, label).finalize().into_bytes().into()
    }

    /// Checks `proof` in constant time.
    fn verifies(&self, secret: &Secret, label: ProofLabel, proof: &[u8; 32]) -> bool {
        self.mac(secret, label).verify_slice(proof).is_ok()
    }

    fn mac(&self, secret: &Secret, label: ProofLabel) -> Hmac<Sha256> {
        let mut mac = secret.mac();
        mac.update(label);
        mac.update(bytemuck::bytes_of(self.opening));
        mac.update(bytemuck::bytes_of(self.claim));
        mac
    }
}

/// What a caller learns of the listener's secret.
pub enum ListenerSecret {
    Same,
    Different,
}

/// A caller that has proved itself.
pub struct Accepted<R> {
    /// The one of the listener's secrets that the caller holds.
    pub secret: Secret,
    pub request: R,
}

/// The caller's first step. `InvalidData` means that the listener is not of this library, or not of this version.
pub async fn hear_opening(reactor: &Reactor, socket: &Socket) -> io::Result<Opening> {
    let greeting: Greeting = reactor.read(socket).await?;
    if greeting.mark != MARK {
        return Err(refusal("another program listens there"));
    }
    if greeting.version != VERSION {
        let version = greeting.version;
        return Err(refusal(&format!("it speaks wire protocol version {version}, and this build version {VERSION}")));
    }
    let notice = reactor.read(socket).await?;
    let host = reactor.read(socket).await?;
    Ok(Opening { greeting, notice, host })
}

/// The caller's second step, which delivers `request`. `InvalidData` means that the listener is not of this job.
pub async fn connect<R: Pod>(
    reactor: &Reactor,
    socket: &Socket,
    opening: &Opening,
    secret: &Secret,
    request: R,
) -> io::Result<()> {
    match prove(reactor, socket, opening, secret, request).await? {
        ListenerSecret::Same => Ok(()),
        ListenerSecret::Different => Err(refusal("it belongs to another job, or NCCL_STUB_TOKEN differs")),
    }
}

/// Does what [`connect`] does, for a caller that words its own error when the secrets differ.
pub async fn prove<R: Pod>(
    reactor: &Reactor,
    socket: &Socket,
    opening: &Opening,
    secret: &Secret,
    mut request: R,
) -> io::Result<ListenerSecret> {
    // A loopback address can lead to another host too, through a tunnel or a proxy.
    let crosses_hosts = tcp::leaves_host(socket) || opening.host != host_tag(socket, &opening.greeting);
    let crosses_hosts = u8::from(crosses_hosts);
    let mut exchange = None;
    let mut key_share = KeyShare::zeroed();
    if must_encrypt(secret, socket, crosses_hosts) {
        let prologue = bytemuck::bytes_of(opening);
        let started = KeyExchange::start(&secret.noise_key(), prologue, bytemuck::bytes_of_mut(&mut request))?;
        key_share = started.callers_share();
        exchange = Some(started);
    }
    let claim = CallerClaim {
        nonce: os::random().map_err(io::Error::other)?,
        crosses_hosts,
        encrypts: exchange.is_some().into(),
        key_share,
        request,
    };
    let transcript = Transcript { opening, claim: &claim };
    let proof = transcript.sign(secret, CALLER_HOLDS_SECRET);
    reactor.write(socket, &ProvenClaim { claim, proof }).await?;

    let verdict: ListenerVerdict = reactor.read(socket).await?;
    if transcript.verifies(secret, LISTENER_ACCEPTS, &verdict.proof) {
        if let Some(exchange) = exchange {
            socket.records.encrypt(exchange.finish(&verdict.key_share)?);
        }
        Ok(ListenerSecret::Same)
    } else if transcript.verifies(secret, LISTENER_REQUIRES_ENCRYPTION, &verdict.proof) {
        Err(refusal("it requires encryption: set NCCL_STUB_ENCRYPT alike on all ranks"))
    } else {
        Ok(ListenerSecret::Different)
    }
}

/// The whole handshake of a rank's listener, for callers that hold one of `secrets`.
pub async fn accept<R: Pod>(reactor: &Reactor, socket: &Socket, secrets: &[Secret]) -> io::Result<Accepted<R>> {
    accept_with(reactor, socket, &RendezvousNotice::zeroed(), secrets).await
}

/// The whole handshake of a listener that has a `notice` to give. `PermissionDenied` means that the caller holds none
/// of `secrets`.
pub async fn accept_with<R: Pod>(
    reactor: &Reactor,
    socket: &Socket,
    notice: &RendezvousNotice,
    secrets: &[Secret],
) -> io::Result<Accepted<R>> {
    let greeting = Greeting { mark: MARK, version: VERSION, nonce: os::random().map_err(io::Error::other)? };
    let opening = Opening { greeting, notice: *notice, host: host_tag(socket, &greeting) };
    reactor.write(socket, &opening).await?;

    let ProvenClaim::<R> { claim, proof } = reactor.read(socket).await?;
    let transcript = Transcript { opening: &opening, claim: &claim };
    let mut verdict = ListenerVerdict::zeroed();
    let Some(secret) = secrets.iter().find(|secret| transcript.verifies(secret, CALLER_HOLDS_SECRET, &proof)) else {
        // A plain no lets a rank with the wrong token say so, rather than try until its deadline.
        reactor.write(socket, &verdict).await?;
        return Err(IoKind::PermissionDenied.into());
    };
    if claim.encrypts == 0 && must_encrypt(secret, socket, claim.crosses_hosts) {
        verdict.proof = transcript.sign(secret, LISTENER_REQUIRES_ENCRYPTION);
        reactor.write(socket, &verdict).await?;
        return Err(IoKind::Unsupported.into());
    }

    let mut request = claim.request;
    let mut keys = None;
    if claim.encrypts != 0 {
        let prologue = bytemuck::bytes_of(&opening);
        let payload = bytemuck::bytes_of_mut(&mut request);
        let response = noise::respond(&secret.noise_key(), prologue, &claim.key_share, payload)?;
        verdict.key_share = response.listeners_share;
        keys = Some(response.keys);
    }
    verdict.proof = transcript.sign(secret, LISTENER_ACCEPTS);
    // The caller needs the verdict to work the keys out, so encryption starts only after it.
    reactor.write(socket, &verdict).await?;
    if let Some(keys) = keys {
        socket.records.encrypt(keys);
    }
    Ok(Accepted { secret: *secret, request })
}

/// Whether a listener hung up during the handshake, as a crowded or closing one does. Another try may work.
pub fn was_hung_up(error: &io::Error) -> bool {
    matches!(error.kind(), IoKind::UnexpectedEof | IoKind::ConnectionReset | IoKind::BrokenPipe)
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(IoKind::InvalidData, why)
}

/// Applies the rule of `secret` to a connection. `crosses_hosts` is the flag of that name in the [`CallerClaim`].
fn must_encrypt(secret: &Secret, socket: &Socket, crosses_hosts: u8) -> bool {
    match secret.encryption() {
        Encryption::Never => false,
        Encryption::BetweenHosts => crosses_hosts != 0,
        // What is sent on a local socket never leaves the kernel.
        Encryption::Always => is_tcp(socket),
    }
}

/// A local socket has no IP address.
fn is_tcp(socket: &Socket) -> bool {
    socket.local().is_ok()
}

/// A value that both ends work out alike only if they are on one host. It differs for each greeting, so it tells
/// strangers nothing.
fn host_tag(socket: &Socket, greeting: &Greeting) -> [u8; 16] {
    if !is_tcp(socket) {
        return [0; 16];
    }
    Secret::from_text(&[&os::kernel_identity()]).derive(&greeting.nonce).prefix()
}
