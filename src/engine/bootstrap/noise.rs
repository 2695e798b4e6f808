//! Agrees on fresh keys for one connection, with the Noise protocol framework. Its two messages travel with the
//! handshake's proofs, so it costs no round trip.

use std::io;

use snow::{Builder, HandshakeState};

use crate::os::Keys;

/// New Diffie-Hellman keys on both sides, which only holders of the shared key can combine.
const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// Each side's message: its public key, and the tag of an empty payload.
pub type KeyShare = [u8; 32 + 16];

/// The caller's side, between its message and the listener's.
pub struct KeyExchange(HandshakeState);

impl KeyExchange {
    /// Both ends give the same `key`, and as `prologue` what the listener has said so far.
    pub fn start(key: &[u8; 32], prologue: &[u8]) -> io::Result<(Box<Self>, KeyShare)> {
        let mut state = builder(key, prologue)?.build_initiator().map_err(failed)?;
        let mut share = [0; _];
        state.write_message(&[], &mut share).map_err(failed)?;
        Ok((Box::new(Self(state)), share))
    }

    pub fn finish(mut self, listeners_share: &KeyShare) -> io::Result<Keys> {
        self.0.read_message(listeners_share, &mut []).map_err(failed)?;
        let (sending, receiving) = self.0.dangerously_get_raw_split();
        Ok(Keys { sending, receiving })
    }
}

/// The listener's side.
pub fn respond(key: &[u8; 32], prologue: &[u8], callers_share: &KeyShare) -> io::Result<(Keys, KeyShare)> {
    let mut state = builder(key, prologue)?.build_responder().map_err(failed)?;
    state.read_message(callers_share, &mut []).map_err(failed)?;
    let mut share = [0; _];
    state.write_message(&[], &mut share).map_err(failed)?;
    let (receiving, sending) = state.dangerously_get_raw_split();
    Ok((Keys { sending, receiving }, share))
}

fn builder<'a>(key: &'a [u8; 32], prologue: &'a [u8]) -> io::Result<Builder<'a>> {
    let builder = Builder::new(PATTERN.parse().map_err(failed)?);
    builder.psk(0, key).and_then(|builder| builder.prologue(prologue)).map_err(failed)
}

fn failed(cause: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the key exchange failed: {cause}"))
}
