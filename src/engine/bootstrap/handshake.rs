//! Proves, both ways, that the two ends of a connection hold the job's secret, and encrypts it if asked to.
//!
//! The listener speaks first, so a caller that has reached some other service sends it nothing.

use std::collections::VecDeque;
use std::io::{self, ErrorKind as IoKind};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::reactor::{Conversation, Reactor, advance};
use crate::os::{self, Socket};
use crate::{Error, Result};

/// Opens every connection and every id.
pub const MARK: [u8; 8] = *b"ncclstub";
/// Changes with any change to the wire. It is sent in native order, as data is, so it checks that too.
pub const VERSION: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub struct Secret {
    key: [u8; 32],
    /// Whether the TCP connections that this admits must be encrypted. Derived secrets inherit it.
    encrypts: bool,
}

impl Secret {
    /// A secret that is as hard to guess as `parts` are.
    pub fn from_text(parts: &[&str]) -> Self {
        parts.iter().fold(Self { key: [0; 32], encrypts: false }, |secret, part| secret.derive(part.as_bytes()))
    }

    pub fn encrypting(self, encrypts: bool) -> Self {
        Self { encrypts, ..self }
    }

    pub fn derive(&self, bytes: &[u8]) -> Self {
        Self { key: self.mac().chain_update(bytes).finalize().into_bytes().into(), ..*self }
    }

    /// The first bytes, for a value that was derived to be shown.
    pub fn prefix<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|index| self.key[index])
    }

    /// A local socket never leaves the kernel.
    fn encrypts_on(&self, socket: &Socket) -> bool {
        self.encrypts && socket.local().is_ok()
    }

    fn mac(&self) -> Hmac<Sha256> {
        // HMAC pads a key with zeros to a block, and the form that takes a whole block cannot fail.
        Hmac::new(&std::array::from_fn::<u8, 64, _>(|index| self.key.get(index).copied().unwrap_or(0)).into())
    }

    fn proof(&self, speaker: &[u8; 6], challenge: &Greeting, claim: &Claim) -> Hmac<Sha256> {
        self.mac().chain_update(speaker).chain_update(challenge.nonce).chain_update(bytemuck::bytes_of(claim))
    }
}

/// This layout stays the same in every version, so that a different one can be refused by name.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Greeting {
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Claim {
    nonce: [u8; 16],
    encrypts: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Proven {
    claim: Claim,
    proof: [u8; 32],
}

/// The caller's side. `InvalidData` means that the listener is not of this job.
pub async fn connect(reactor: &Reactor, socket: &Socket, secret: &Secret) -> io::Result<()> {
    let (greeting, _) = hear_greeting(reactor, socket).await?;
    if prove(reactor, socket, &greeting, secret).await? {
        return Ok(());
    }
    refused("it belongs to another job, or NCCL_STUB_TOKEN differs")
}

/// The first half of [`connect`].
pub async fn hear_greeting(reactor: &Reactor, socket: &Socket) -> io::Result<(Greeting, Notice)> {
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
    Ok((greeting, reactor.read(socket).await?))
}

/// The second half of [`connect`]. It returns whether the listener holds `secret` too.
pub async fn prove(reactor: &Reactor, socket: &Socket, greeting: &Greeting, secret: &Secret) -> io::Result<bool> {
    let claim = Claim { nonce: os::random().map_err(io::Error::other)?, encrypts: secret.encrypts_on(socket).into() };
    let proof = secret.proof(b"caller", greeting, &claim).finalize().into_bytes().into();
    reactor.write(socket, &Proven { claim, proof }).await?;
    let answer: [u8; 32] = reactor.read(socket).await?;
    let says = |word| secret.proof(word, greeting, &claim).verify_slice(&answer).is_ok();
    if says(b"answer") {
        encrypt_if_claimed(reactor, socket, secret, greeting, &claim, true).await.map(|()| true)
    } else if says(b"cannot") && claim.encrypts != 0 {
        refused("it was built without the `encrypt` feature, which NCCL_STUB_ENCRYPT needs")
    } else if says(b"cannot") {
        refused("it requires encryption: set NCCL_STUB_ENCRYPT alike on all ranks")
    } else {
        Ok(false)
    }
}

fn refused<T>(why: &str) -> io::Result<T> {
    Err(io::Error::new(IoKind::InvalidData, why))
}

/// The listener's side. It returns the index of the one of `secrets` that the caller holds.
pub async fn accept(reactor: &Reactor, socket: &Socket, secrets: &[Secret]) -> io::Result<usize> {
    accept_with(reactor, socket, &Notice::zeroed(), secrets).await
}

/// Like [`accept`], for a listener that has a `notice` to give.
pub async fn accept_with(reactor: &Reactor, socket: &Socket, notice: &Notice, secrets: &[Secret]) -> io::Result<usize> {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Opening(Greeting, Notice);

    let greeting = Greeting { mark: MARK, version: VERSION, nonce: os::random().map_err(io::Error::other)? };
    reactor.write(socket, &Opening(greeting, *notice)).await?;
    let Proven { claim, proof } = reactor.read(socket).await?;
    let is_proven = |secret: &Secret| secret.proof(b"caller", &greeting, &claim).verify_slice(&proof).is_ok();
    let Some(index) = secrets.iter().position(is_proven) else {
        // A plain no lets a rank with the wrong token say so, rather than try until its deadline.
        reactor.write(socket, &[0u8; 32]).await?;
        return Err(IoKind::PermissionDenied.into());
    };
    let secret = &secrets[index];
    let is_possible = if claim.encrypts == 0 { !secret.encrypts_on(socket) } else { cfg!(feature = "encrypt") };
    let word = if is_possible { b"answer" } else { b"cannot" };
    reactor.write(socket, &<[u8; 32]>::from(secret.proof(word, &greeting, &claim).finalize().into_bytes())).await?;
    if !is_possible {
        return Err(IoKind::Unsupported.into());
    }
    encrypt_if_claimed(reactor, socket, secret, &greeting, &claim, false).await.map(|()| index)
}

#[cfg_attr(not(feature = "encrypt"), expect(unused_variables, reason = "no end agrees to what it cannot do"))]
async fn encrypt_if_claimed(
    reactor: &Reactor,
    socket: &Socket,
    secret: &Secret,
    greeting: &Greeting,
    claim: &Claim,
    is_caller: bool,
) -> io::Result<()> {
    #[cfg(feature = "encrypt")]
    if claim.encrypts != 0 {
        let prologue = [bytemuck::bytes_of(greeting), bytemuck::bytes_of(claim)].concat();
        super::noise::encrypt(reactor, socket, &secret.derive(b"noise key").key, &prologue, is_caller).await?;
    }
    Ok(())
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
