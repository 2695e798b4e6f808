//! Agrees on fresh keys for one connection, with the Noise protocol framework. Its two messages travel with the
//! handshake's proofs, so it costs no round trip.

use std::io;

use snow::{Builder, HandshakeState};

use crate::os::Keys;

/// This pattern draws new Diffie-Hellman keys on both sides, which only holders of the shared key can combine.
const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

const PUBLIC_KEY_BYTES: usize = 32;
const TAG_BYTES: usize = 16;

/// Each side's message without its payload: its public key, and the payload's tag.
pub type KeyShare = [u8; PUBLIC_KEY_BYTES + TAG_BYTES];

/// The caller's side, between its message and the listener's.
pub struct KeyExchange {
    state: HandshakeState,
    callers_share: KeyShare,
}

/// The listener's result: the connection's keys, and the message from which the caller gets them too.
pub struct KeyResponse {
    pub keys: Keys,
    pub listeners_share: KeyShare,
}

impl KeyExchange {
    /// Starts an exchange. Both ends give the same `key`, and as `prologue` what the listener has said so far.
    ///
    /// `payload` is encrypted in place. The prologue holds the listener's nonce, so the payload cannot be replayed.
    pub fn start(key: &[u8; 32], prologue: &[u8], payload: &mut [u8]) -> io::Result<Box<Self>> {
        let mut state = builder(key, prologue)?.build_initiator().map_err(failed)?;
        let mut message = vec![0; size_of::<KeyShare>() + payload.len()];
        state.write_message(payload, &mut message).map_err(failed)?;

        let (public_key, rest) = message.split_at(PUBLIC_KEY_BYTES);
        let (encrypted, tag) = rest.split_at(payload.len());
        payload.copy_from_slice(encrypted);
        let mut share = [0; _];
        share[..PUBLIC_KEY_BYTES].copy_from_slice(public_key);
        share[PUBLIC_KEY_BYTES..].copy_from_slice(tag);
        Ok(Box::new(Self { state, callers_share: share }))
    }

    /// What the caller sends to the listener, beside the payload.
    pub fn callers_share(&self) -> KeyShare {
        self.callers_share
    }

    /// Works the connection's keys out from the listener's answer.
    pub fn finish(mut self, listeners_share: &KeyShare) -> io::Result<Keys> {
        self.state.read_message(listeners_share, &mut []).map_err(failed)?;
        let (sending, receiving) = self.state.dangerously_get_raw_split();
        Ok(Keys { sending, receiving })
    }
}

/// The listener's side. It decrypts the caller's `payload` in place.
pub fn respond(
    key: &[u8; 32],
    prologue: &[u8],
    callers_share: &KeyShare,
    payload: &mut [u8],
) -> io::Result<KeyResponse> {
    let mut state = builder(key, prologue)?.build_responder().map_err(failed)?;
    let (public_key, tag) = callers_share.split_at(PUBLIC_KEY_BYTES);
    let message = [public_key, payload, tag].concat();
    state.read_message(&message, payload).map_err(failed)?;
    let mut share = [0; _];
    state.write_message(&[], &mut share).map_err(failed)?;
    let (receiving, sending) = state.dangerously_get_raw_split();
    Ok(KeyResponse { keys: Keys { sending, receiving }, listeners_share: share })
}

fn builder<'a>(key: &'a [u8; 32], prologue: &'a [u8]) -> io::Result<Builder<'a>> {
    let builder = Builder::new(PATTERN.parse().map_err(failed)?);
    builder.psk(0, key).and_then(|builder| builder.prologue(prologue)).map_err(failed)
}

fn failed(cause: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the key exchange failed: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: [u8; 32] = [7; 32];
    const REQUEST: [u8; 24] = *b"rank 3 wants a data link";

    #[test]
    fn the_callers_payload_travels_encrypted_and_holds_for_one_prologue() {
        let mut sent = REQUEST;
        let exchange = KeyExchange::start(&KEY, b"nonce", &mut sent).unwrap();
        let callers_share = exchange.callers_share();
        assert_ne!(sent, REQUEST);
        assert!(respond(&KEY, b"a later nonce", &callers_share, &mut sent.clone()).is_err());

        let mut damaged = sent;
        damaged[5] ^= 1;
        assert!(respond(&KEY, b"nonce", &callers_share, &mut damaged).is_err());

        let response = respond(&KEY, b"nonce", &callers_share, &mut sent).unwrap();
        assert_eq!(sent, REQUEST);
        assert_eq!(exchange.finish(&response.listeners_share).unwrap().sending, response.keys.receiving);
    }
}
