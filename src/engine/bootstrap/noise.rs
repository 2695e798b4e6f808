//! Agrees on fresh keys for one connection, with the Noise protocol framework.

use std::io;

use super::reactor::Reactor;
use crate::os::Socket;

/// New Diffie-Hellman keys on both sides, which only holders of the shared key can combine.
const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// Each side's message: its public key, and the tag of an empty payload.
const MESSAGE: usize = 32 + 16;

/// Encrypts all that follows on `socket`. Both ends give the same `key`, and as `prologue` all they have said so far.
pub async fn encrypt(
    reactor: &Reactor,
    socket: &Socket,
    key: &[u8; 32],
    prologue: &[u8],
    is_caller: bool,
) -> io::Result<()> {
    let failed = |cause| io::Error::new(io::ErrorKind::InvalidData, format!("the key exchange failed: {cause}"));
    let start = || {
        let builder = snow::Builder::new(PATTERN.parse()?).psk(0, key)?.prologue(prologue)?;
        if is_caller { builder.build_initiator() } else { builder.build_responder() }
    };
    let mut noise = start().map_err(failed)?;
    while !noise.is_handshake_finished() {
        let mut message = [0; MESSAGE];
        if noise.is_my_turn() {
            noise.write_message(&[], &mut message).map_err(failed)?;
            reactor.write(socket, &message).await?;
        } else {
            message = reactor.read(socket).await?;
            noise.read_message(&message, &mut []).map_err(failed)?;
        }
    }
    noise.into_transport_mode().map(|keys| socket.encrypt(keys)).map_err(failed)
}
